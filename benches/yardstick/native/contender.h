/* What a shared library exports to be timed by driver.cpp. */
#pragma once
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* y[n][m] = x[n][k] * w[m][k]^T, all row-major. Kinds "sgemm" and "dgemm" store w as [k][m] instead. */
typedef struct {
    const char *contender;
    const char *kind; /* sgemm dgemm f32 f16 bf16 i8, or a GGUF block format such as q4_0 */
    size_t m, k, n, threads;
    const void *w; /* in the kind's own type: f32 for "sgemm", f64 for "dgemm", GGUF blocks for the rest */
    size_t w_bytes;
    const void *x; /* f32; f64 for "dgemm", u8 for "i8" */
    void *y;       /* f32; f64 for "dgemm", i32 for "i8" */
} Case;

/* Untimed: may pack w (never for "sgemm" or "dgemm") but must not read x. NULL when unsupported. */
void *yard_prepare(const Case *c);
/* Timed: everything from x to y, including any packing or quantising of x. */
void yard_run(void *prepared);

#ifdef __cplusplus
}
#endif
