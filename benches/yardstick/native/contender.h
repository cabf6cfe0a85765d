/* What a shared library exports to be timed by driver.cpp. */
#pragma once
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* In elements. One of the two is 1. */
typedef struct {
    size_t row, col;
} Strides;

/* y[n][m] = x[n][k] * w[m][k]^T. Only the kinds "sgemm" and "dgemm" may have any strides; in the others, only the rows
 * of x may lie apart. */
typedef struct {
    const char *contender;
    const char *kind; /* sgemm dgemm f32 f16 bf16 i8, or a GGUF block format such as q4_0 */
    size_t m, k, n, threads;
    const void *w; /* in the kind's own type: f32 for "sgemm", f64 for "dgemm", GGUF blocks for the rest */
    size_t w_bytes;
    const void *x; /* f32; f64 for "dgemm", u8 for "i8" */
    void *y;       /* f32; f64 for "dgemm", i32 for "i8" */
    Strides w_strides, x_strides, y_strides;
    size_t x_len, y_len; /* the elements that they span */
} Case;

/* Untimed: may pack w (never for "sgemm" or "dgemm") but must not read x. NULL when unsupported. */
void *yard_prepare(const Case *c);
/* Timed: everything from x to y, including any packing or quantising of x. */
void yard_run(void *prepared);

#ifdef __cplusplus
}
#endif
