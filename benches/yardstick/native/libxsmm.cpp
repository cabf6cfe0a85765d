// LIBXSMM: a kernel compiled at run time for the exact shape; small shapes, one thread.
#include <libxsmm.h>

#include <cstring>

#include "contender.h"

struct Prepared {
    libxsmm_xmmfunction kernel;
    const Case *c;
};

template <class T, auto dispatch> static auto compile(const Case *c) {
    const T alpha = 1, beta = 0;
    const int prefetch = LIBXSMM_GEMM_PREFETCH_NONE;
    const libxsmm_blasint w_line = c->w_strides.col, x_line = c->x_strides.row, y_line = c->y_strides.row;
    return dispatch(c->m, c->n, c->k, &w_line, &x_line, &y_line, &alpha, &beta, nullptr, &prefetch);
}

void *yard_prepare(const Case *c) {
    if (c->threads > 1 || c->m * c->k * c->n > 128 * 128 * 128) return nullptr;
    if (c->w_strides.row != 1 || c->w_strides.col < c->m || c->x_strides.col != 1 || c->x_strides.row < c->k)
        return nullptr;
    libxsmm_xmmfunction kernel{};
    if (!strcmp(c->kind, "sgemm")) kernel.smm = compile<float, libxsmm_smmdispatch>(c);
    if (!strcmp(c->kind, "dgemm")) kernel.dmm = compile<double, libxsmm_dmmdispatch>(c);
    return kernel.xmm ? new Prepared{kernel, c} : nullptr;
}

void yard_run(void *prepared) {
    const Prepared &p = *static_cast<Prepared *>(prepared);
    p.kernel.xmm(p.c->w, p.c->x, p.c->y);
}
