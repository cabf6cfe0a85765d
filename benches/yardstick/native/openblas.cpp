// OpenBLAS: gemm, or gemv for one token.
#include <cblas.h>

#include <string>

#include "contender.h"

template <class T, auto gemv, auto gemm> static void multiply(const Case &c) {
    const auto w = static_cast<const T *>(c.w), x = static_cast<const T *>(c.x);
    const auto y = static_cast<T *>(c.y);
    const auto turned = [](bool yes) { return yes ? CblasTrans : CblasNoTrans; };
    const bool w_by_row = c.w_strides.col == 1 && c.w_strides.row >= c.k;
    const bool x_by_row = c.x_strides.col == 1 && c.x_strides.row >= c.k;
    const size_t w_line = w_by_row ? c.w_strides.row : c.w_strides.col;
    const size_t x_line = x_by_row ? c.x_strides.row : c.x_strides.col;
    if (c.n == 1)
        gemv(CblasRowMajor, turned(!w_by_row), w_by_row ? c.m : c.k, w_by_row ? c.k : c.m, 1, w, w_line, x,
             c.x_strides.col, 0, y, 1);
    else
        gemm(CblasRowMajor, turned(!x_by_row), turned(w_by_row), c.n, c.m, c.k, 1, x, x_line, w, w_line, 0, y,
             c.y_strides.row);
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
