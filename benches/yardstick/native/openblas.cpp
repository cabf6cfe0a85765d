// OpenBLAS: gemm, or gemv for one token.
#include <cblas.h>

#include <string>

#include "contender.h"

template <class T, auto gemv, auto gemm> static void multiply(const Case &c) {
    const auto w = static_cast<const T *>(c.w), x = static_cast<const T *>(c.x);
    const auto y = static_cast<T *>(c.y);
    const bool by_row = c.kind[0] == 'f';
    if (c.n == 1 && by_row) gemv(CblasRowMajor, CblasNoTrans, c.m, c.k, 1, w, c.k, x, 1, 0, y, 1);
    else if (c.n == 1) gemv(CblasRowMajor, CblasTrans, c.k, c.m, 1, w, c.m, x, 1, 0, y, 1);
    else
        gemm(CblasRowMajor, CblasNoTrans, by_row ? CblasTrans : CblasNoTrans, c.n, c.m, c.k, 1, x, c.k, w,
             by_row ? c.k : c.m, 0, y, c.m);
}

void *yard_prepare(const Case *c) {
    openblas_set_num_threads(c->threads);
    const std::string kind = c->kind;
    return kind == "sgemm" || kind == "dgemm" || kind == "f32" ? const_cast<Case *>(c) : nullptr;
}

void yard_run(void *prepared) {
    const Case &c = *static_cast<Case *>(prepared);
    if (c.kind[0] == 'd') multiply<double, cblas_dgemv, cblas_dgemm>(c);
    else multiply<float, cblas_sgemv, cblas_sgemm>(c);
}
