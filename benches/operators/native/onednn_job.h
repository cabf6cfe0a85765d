// oneDNN primitives bound to their memory, and the operator's tensors in oneDNN's terms.
#pragma once
#include <dnnl.hpp>
#include <functional>
#include <map>
#include <string>

#include "operator.h"

using namespace dnnl;
using dt = memory::data_type;
using tag = memory::format_tag;
using Arguments = std::unordered_map<int, memory>;

inline const engine cpu(engine::kind::cpu, 0);
constexpr auto INFERENCE = prop_kind::forward_inference;

struct Unsupported {};

// With scratch of its own, so that several threads can each run their calls at once.
inline primitive_attr attributes() {
    primitive_attr attr;
    attr.set_scratchpad_mode(scratchpad_mode::user);
    return attr;
}

class Call {
    primitive code;
    Arguments held;
    std::vector<dnnl_exec_arg_t> arguments;

  public:
    Call(const primitive_desc_base &plan, Arguments given) : held(std::move(given)) {
        if (!plan) throw Unsupported{};
        code = primitive(plan.get());
        held[DNNL_ARG_SCRATCHPAD] = memory(plan.scratchpad_desc(), cpu);
        for (auto &[role, argument] : held) arguments.push_back({role, argument.get()});
    }

    void operator()() const {
        thread_local const stream queue(cpu);
        dnnl_primitive_execute(code.get(), queue.get(), arguments.size(), arguments.data());
    }
};

inline Call copy(const memory &from, const memory &to, const primitive_attr &attr = attributes(), Arguments more = {}) {
    more.insert({{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
    return {reorder::primitive_desc(from, to, attr), more};
}

// `load` and `store` change layouts, outside the timing.
struct Job {
    std::function<void()> run, load, store;
};

inline double setting(const Operator &op, const std::string &name) {
    for (size_t i = 0; i < op.setting_count; i++)
        if (name == op.settings[i].name) return op.settings[i].value;
    return 0;
}

inline dt type_of(const Tensor &t) {
    static const std::map<std::string, dt> types = {
        {"f32", dt::f32}, {"f16", dt::f16}, {"bf16", dt::bf16}, {"u8", dt::u8}, {"i8", dt::s8}};
    return types.at(t.type);
}

inline memory::dims dims_of(const Tensor &t) { return memory::dims(t.dims, t.dims + t.rank); }

inline memory plain(const Tensor &t, const memory::dims &dims) {
    const tag by_rank[] = {tag::a, tag::ab, tag::abc, tag::abcd, tag::abcde};
    return memory({dims, type_of(t), by_rank[dims.size() - 1]}, cpu, t.data);
}

inline memory plain(const Tensor &t) { return plain(t, dims_of(t)); }

inline memory scalar(float value) {
    const memory held({{1}, dt::f32, tag::a}, cpu);
    *static_cast<float *>(held.get_data_handle()) = value;
    return held;
}
