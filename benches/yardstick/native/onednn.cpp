// oneDNN: a matmul primitive made once, with weights reordered to the layout it asks for.
#include <immintrin.h>

#include <cstring>
#include <dnnl.hpp>
#include <set>
#include <string>

#include "contender.h"

using namespace dnnl;
using dt = memory::data_type;
using tag = memory::format_tag;

struct Prepared {
    stream queue;
    matmul product;
    reorder narrow; // f32 to bf16 activations
    memory given_x;
    std::unordered_map<int, memory> args;
    std::vector<dnnl_exec_arg_t> c_args;
};

// GGUF blocks of Q4_0 or Q8_0 as [m][k] s4 or s8 values and [k / 32][m] f32 scales.
static void split_blocks(const Case *c, bool four_bits, const memory &w, const memory &scales) {
    auto block = static_cast<const uint8_t *>(c->w);
    auto out = static_cast<uint8_t *>(w.get_data_handle());
    const size_t bytes = four_bits ? 16 : 32;
    for (size_t r = 0; r < c->m; r++)
        for (size_t b = 0; b < c->k / 32; b++, block += 2 + bytes, out += bytes) {
            static_cast<float *>(scales.get_data_handle())[b * c->m + r] = _cvtsh_ss(block[0] | block[1] << 8);
            auto nibble = [&](int i) { return (block[2 + i % 16] >> i / 16 * 4 & 15) ^ 8; };
            if (!four_bits) memcpy(out, block + 2, 32);
            else
                for (int i = 0; i < 16; i++) out[i] = nibble(2 * i) | nibble(2 * i + 1) << 4;
        }
}

void *yard_prepare(const Case *c) {
    static engine cpu(engine::kind::cpu, 0);
    const std::string kind = c->kind;
    static const std::set<std::string> kinds = {"sgemm", "f32", "f16", "bf16", "i8", "q4_0", "q8_0"};
    if (!kinds.count(kind)) return nullptr;
    const memory::dim m = c->m, k = c->k, n = c->n;
    const bool integer = kind == "i8", blocks = kind[0] == 'q', bf16 = blocks || kind == "bf16",
               sgemm = kind == "sgemm";
    const dt w_type = kind == "q4_0"      ? dt::s4
                      : integer || blocks ? dt::s8
                      : bf16              ? dt::bf16
                      : kind == "f16"     ? dt::f16
                                          : dt::f32;
    // Blocks are decompressed to bf16 on the fly, from plain weights: faster for s8, and s4 has no reorder.
    const bool plain = sgemm || blocks;
    primitive_attr attr;
    if (blocks) attr.set_scales(DNNL_ARG_WEIGHTS, 3, {32, 1}, dt::f32), attr.set_fpmath_mode(fpmath_mode::bf16, true);
    const auto dims = [](size_t first, size_t second) { return memory::dims{memory::dim(first), memory::dim(second)}; };
    const memory::desc given_w = sgemm ? memory::desc({k, m}, w_type, dims(c->w_strides.col, c->w_strides.row))
                                       : memory::desc({k, m}, w_type, tag::ba);
    const memory::desc given_x({n, k}, integer ? dt::u8 : dt::f32, dims(c->x_strides.row, c->x_strides.col));
    const memory::desc any_w({k, m}, w_type, tag::any), bf16_x({n, k}, dt::bf16, tag::ab);
    const memory::desc y({n, m}, integer ? dt::s32 : dt::f32, dims(c->y_strides.row, 1));
    const matmul::primitive_desc plan(cpu, bf16 ? bf16_x : given_x, plain ? given_w : any_w, y, attr, true);
    if (!plan || !strncmp(plan.impl_info_str(), "ref", 3)) return nullptr;

    auto p = new Prepared{stream(cpu), matmul(plan), {}, memory(given_x, cpu, const_cast<void *>(c->x)), {}, {}};
    memory w(given_w, cpu, blocks ? DNNL_MEMORY_ALLOCATE : const_cast<void *>(c->w));
    memory packed = plain ? w : memory(plan.weights_desc(), cpu);
    if (!plain) reorder(w, packed).execute(p->queue, w, packed);
    const memory x = bf16 ? memory(bf16_x, cpu) : p->given_x;
    if (bf16) p->narrow = reorder(p->given_x, x);
    p->args = {{DNNL_ARG_SRC, x}, {DNNL_ARG_WEIGHTS, packed}, {DNNL_ARG_DST, memory(y, cpu, c->y)}};
    if (blocks) {
        const memory scales({{k / 32, m}, dt::f32, tag::ab}, cpu);
        split_blocks(c, kind == "q4_0", w, p->args[DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS] = scales);
    }
    for (auto &[role, arg] : p->args) p->c_args.push_back({role, arg.get()});
    return p;
}

void yard_run(void *prepared) {
    Prepared &p = *static_cast<Prepared *>(prepared);
    if (p.narrow) p.narrow.execute(p.queue, p.given_x, p.args[DNNL_ARG_SRC]);
    dnnl_primitive_execute(p.product.get(), p.queue.get(), p.c_args.size(), p.c_args.data());
}
