// ik_llama.cpp's fork of ggml, built for this CPU: "ik" on plain weights, "ik-repack" on its interleaved ones.
#include <cstdlib>
#include <cstring>

#include "contender.h"
#include "formats.h"

extern "C" void iqk_repack_tensor(ggml_tensor *);
// Its attention kernels take minutes to compile and are left out, but the library still refers to them.
extern "C" bool iqk_flash_attn_noalibi() { abort(); }
extern "C" size_t iqk_fa_work_buffer_size() { abort(); }

struct Prepared {
    ggml_cgraph *graph;
    ggml_cplan plan;
};

static uint8_t *lines(size_t bytes) { return static_cast<uint8_t *>(aligned_alloc(64, bytes / 64 * 64 + 128)); }

void *yard_prepare(const Case *c) {
    const auto type = type_named(c->kind);
    if (!type || type == GGML_TYPE_I8) return nullptr;
    // It has few contexts, so all the copies of a cold case share one.
    static ggml_context *context = ggml_init({256 << 20, nullptr, true});
    ggml_tensor *w = ggml_new_tensor_2d(context, *type, c->k, c->m);
    w->data = memcpy(lines(c->w_bytes), c->w, c->w_bytes);
    if (!strcmp(c->contender, "ik-repack")) {
        // Repacking would round these to bf16.
        if (type == GGML_TYPE_F32 || type == GGML_TYPE_F16) return nullptr;
        iqk_repack_tensor(w);
        if (w->type == type) return nullptr;
    }

    ggml_tensor *x = ggml_new_tensor_2d(context, GGML_TYPE_F32, c->k, c->n), *y = ggml_mul_mat(context, w, x);
    x->nb[1] = c->x_strides.row * sizeof(float);
    x->nb[2] = x->nb[3] = x->nb[1] * c->n;
    x->data = const_cast<void *>(c->x);
    y->data = c->y;
    auto p = new Prepared{ggml_new_graph_custom(context, 16, false), {}};
    ggml_build_forward_expand(p->graph, y);
    p->plan = ggml_graph_plan(p->graph, c->threads);
    // The copies share their work area too, as a model's layers do.
    static uint8_t *work = lines(p->plan.work_size);
    p->plan.work_data = work;
    return p;
}

void yard_run(void *prepared) {
    Prepared &p = *static_cast<Prepared *>(prepared);
    ggml_graph_compute(p.graph, &p.plan);
}
