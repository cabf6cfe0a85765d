/* What a shared library exports to be timed by ../run. ../README.md lists each operator's tensors and settings. */
#pragma once
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Row-major, on 64 bytes. An unused input has rank 0. */
typedef struct {
    void *data;
    const char *type; /* f32 f16 bf16 u8 i8 */
    size_t rank, dims[4];
} Tensor;

typedef struct {
    const char *name;
    double value;
} Setting;

typedef struct {
    const char *name;
    const char *variant; /* which of the contender's ways to use; images are NHWC for "nhwc", or else NCHW */
    size_t threads;
    Tensor inputs[3], output;
    const Setting *settings; /* one that is absent is 0 */
    size_t setting_count;
} Operator;

/* Untimed: may pack the weights of a convolution, but must not read inputs[0]. NULL when unsupported. */
void *operator_prepare(const Operator *op);
/* Timed. */
void operator_run(void *prepared);
/* Optional and untimed, for a peer that runs on memory of its own: copies the input in, runs, copies the output out. */
void operator_answer(void *prepared);

#ifdef __cplusplus
}
#endif
