// millstone through its C API. Unpacked products on one thread go through a plan.
#include <millstone.h>
#include <stdlib.h>
#include <string.h>

#include "contender.h"

typedef struct {
    millstone_tensor x, w, y;  // w is transposed, and absent if it is packed
    millstone_weights *packed;
    millstone_plan *plan;
    millstone_product_options options;
} Prepared;

static millstone_context *context;  // one pool for all the copies of a cold case

static millstone_tensor strided(millstone_type type, const void *data, size_t bytes, size_t rows, size_t cols,
                                Strides strides) {
    millstone_tensor tensor = millstone_matrix(type, data, bytes, rows, cols);
    tensor.strides[0] = strides.row;
    tensor.strides[1] = strides.col;
    return tensor;
}

void *yard_prepare(const Case *c) {
    if (!context && millstone_context_new(&(millstone_context_options){.threads = c->threads}, &context)) return NULL;
    const int doubles = !strcmp(c->kind, "dgemm"), integers = !strcmp(c->kind, "i8");
    const millstone_type floats = doubles ? MILLSTONE_F64 : MILLSTONE_F32;
    const size_t size = doubles ? 8 : 4;
    Prepared p = {
        .x = strided(integers ? MILLSTONE_U8 : floats, c->x, c->x_len * (integers ? 1 : size), c->n, c->k, c->x_strides),
        .y = strided(integers ? MILLSTONE_I32 : floats, c->y, c->y_len * size, c->n, c->m, c->y_strides),
        .options.precision = integers || !strcmp(c->contender, "exact") ? MILLSTONE_EXACT : MILLSTONE_FAST,
    };
    if (doubles || !strcmp(c->kind, "sgemm"))
        p.w = millstone_transposed(strided(floats, c->w, c->w_bytes, c->m, c->k, c->w_strides));
    else if (millstone_pack_bytes(c->kind, c->w, c->w_bytes, c->m, c->k, &p.packed))
        return NULL;
    if (!p.packed && c->threads == 1 && millstone_plan_new(context, p.x, p.w, p.y, &p.plan)) return NULL;
    Prepared *kept = malloc(sizeof p);
    if (kept) *kept = p;
    return kept;
}

void yard_run(void *prepared) {
    const Prepared *p = prepared;
    if (p->plan     ? millstone_plan_run(p->plan, p->x.data, p->w.data, (void *)p->y.data)
        : p->packed ? millstone_linear(context, p->x, p->packed, p->y, &p->options)
                    : millstone_matmul(context, p->x, p->w, p->y, NULL))
        abort();
}
