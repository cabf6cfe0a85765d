// oneDNN: primitives made once, on the layouts that it asks for.
#include <omp.h>

#include <cmath>

#include "onednn_job.h"

static Job routine(const Operator &op) {
    static const std::map<std::string, std::tuple<algorithm, float, float>> elementwise = {
        {"exp", {algorithm::eltwise_exp, 0, 0}},
        {"tanh", {algorithm::eltwise_tanh, 0, 0}},
        {"sigmoid", {algorithm::eltwise_logistic, 0, 0}},
        {"gelu", {algorithm::eltwise_gelu_erf, 0, 0}},
        {"gelu-tanh", {algorithm::eltwise_gelu_tanh, 0, 0}},
        {"silu", {algorithm::eltwise_swish, 1, 0}},
        {"hard-swish", {algorithm::eltwise_hardswish, 1.f / 6, 0.5}},
        {"relu", {algorithm::eltwise_relu, 0, 0}},
        {"leaky-relu", {algorithm::eltwise_relu, setting(op, "slope"), 0}}};
    const std::string name = op.name;
    const memory x = plain(op.inputs[0]), y = plain(op.output);
    const memory::desc from = x.get_desc(), to = y.get_desc();
    primitive_attr attr = attributes();
    Arguments args = {{DNNL_ARG_SRC, x}, {DNNL_ARG_DST, y}};

    if (elementwise.count(name)) {
        const auto [kind, alpha, beta] = elementwise.at(name);
        return {Call(eltwise_forward::primitive_desc(cpu, INFERENCE, kind, from, to, alpha, beta, attr), args)};
    }
    if (name == "add" || name == "mul") {
        const memory other = args[DNNL_ARG_SRC_1] = plain(op.inputs[1]);
        const auto kind = name == "add" ? algorithm::binary_add : algorithm::binary_mul;
        return {Call(binary::primitive_desc(cpu, kind, from, other.get_desc(), to, attr), args)};
    }
    if (name == "softmax" || name == "log-softmax") {
        const auto kind = name == "softmax" ? algorithm::softmax_accurate : algorithm::softmax_log;
        return {Call(softmax_forward::primitive_desc(cpu, INFERENCE, kind, from, to, 1, attr), args)};
    }
    if (name == "layer-norm" || name == "rms-norm") {
        const bool centred = name == "layer-norm";
        const auto flags =
            normalization_flags::use_scale | (centred ? normalization_flags::use_shift : normalization_flags::rms_norm);
        args[DNNL_ARG_SCALE] = plain(op.inputs[1]);
        if (centred) args[DNNL_ARG_SHIFT] = plain(op.inputs[2]);
        const float epsilon = setting(op, "epsilon");
        return {
            Call(layer_normalization_forward::primitive_desc(cpu, INFERENCE, from, to, epsilon, flags, attr), args)};
    }
    if (name == "sum" || name == "max") {
        const auto kind = name == "sum" ? algorithm::reduction_sum : algorithm::reduction_max;
        return {Call(reduction::primitive_desc(cpu, kind, from, to, 0, 0, attr), args)};
    }
    if (name == "transpose")
        return {copy(x, memory({from.get_dims(), to.get_data_type(), tag::ba}, cpu, op.output.data))};
    if (name == "convert") return {copy(x, y)};
    if (name == "quantize" || name == "dequantize") {
        const int side = name == "quantize" ? DNNL_ARG_DST : DNNL_ARG_SRC;
        attr.set_scales_mask(side, 0);
        return {copy(x, y, attr, {{DNNL_ARG_ATTR_SCALES | side, scalar(setting(op, "scale"))}})};
    }
    throw Unsupported{};
}

// As oneDNN's graph API takes attention apart on a CPU: threads share the heads, and each runs matmul, softmax, matmul.
// Beyond that, queries go in blocks whose scores stay in cache, and a causal block skips the keys that it cannot see.
static Job attention(const Operator &op) {
    using dim = memory::dim;
    const auto &[q, k, v] = op.inputs;
    const dim queries = q.dims[2], width = q.dims[3], keys = k.dims[2], group = q.dims[1] / k.dims[1];
    const bool causal = setting(op, "causal") && queries > 1;
    // Without a mask, the heads that share keys are the rows of one matrix.
    const dim heads = causal ? q.dims[1] : k.dims[1], rows = causal ? queries : queries * group;
    const dim block = std::min<dim>(rows, std::stoi(op.variant));
    auto view = [](const Tensor &t, dim offset, memory::dims dims, memory::dims strides) {
        void *start = static_cast<char *>(t.data) + offset * memory::data_type_size(type_of(t));
        return memory({dims, type_of(t), strides}, cpu, start);
    };

    std::vector<std::vector<std::function<void()>>> calls(op.threads);
    std::vector<Tensor> scratch;
    for (size_t thread = 0; thread < op.threads; thread++)
        scratch.push_back({aligned_alloc(64, (block * keys + 15) / 16 * 64), "f32"});
    omp_set_num_threads(1);
    for (dim first = 0, task = 0; first < rows; first += block)
        for (dim head = 0; head < heads; head++, task++) {
            const dim count = std::min(block, rows - first), seen = causal ? keys - queries + first + count : keys;
            const dim row = (head * rows + first) * width, key = (causal ? head / group : head) * keys * width;
            const memory scores = view(scratch[task % op.threads], 0, {count, seen}, {seen, 1});
            auto &own = calls[task % op.threads];
            auto multiply = [&](const memory &a, const memory &b, const memory &c, primitive_attr attr,
                                Arguments args) {
                args.insert({{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}});
                const matmul::primitive_desc plan(cpu, a.get_desc(), b.get_desc(), c.get_desc(), attr, true);
                if (!plan || std::string(plan.impl_info_str()).rfind("ref", 0) == 0) throw Unsupported{};
                own.push_back(Call(plan, args));
            };
            primitive_attr scaled = attributes();
            scaled.set_scales_mask(DNNL_ARG_SRC, 0);
            multiply(view(q, row, {count, width}, {width, 1}), view(k, key, {width, seen}, {1, width}), scores, scaled,
                     {{DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC, scalar(1 / std::sqrt(width))}});
            if (causal)
                own.push_back([=, start = static_cast<float *>(scores.get_data_handle())] {
                    for (dim r = 0; r < count; r++)
                        std::fill_n(start + (r + 1) * seen - (count - 1 - r), count - 1 - r, -INFINITY);
                });
            const memory::desc square = scores.get_desc();
            const softmax_forward::primitive_desc softmax(cpu, INFERENCE, algorithm::softmax_accurate, square, square,
                                                          1, attributes());
            own.push_back(Call(softmax, {{DNNL_ARG_SRC, scores}, {DNNL_ARG_DST, scores}}));
            multiply(scores, view(v, key, {seen, width}, {width, 1}), view(op.output, row, {count, width}, {width, 1}),
                     attributes(), {});
        }
    return {[calls] {
#pragma omp parallel num_threads(calls.size())
        for (const auto &call : calls[omp_get_thread_num()]) call();
    }};
}

// Convolution and pooling. The variant names the layout that oneDNN works in.
static Job image(const Operator &op) {
    const std::string name = op.name, variant = op.variant;
    const memory x = plain(op.inputs[0]), y = plain(op.output);
    const bool wide = get_effective_cpu_isa() >= cpu_isa::avx512_core && get_effective_cpu_isa() != cpu_isa::avx2_vnni;
    const tag layout = variant == "channels-last" ? tag::nhwc : wide ? tag::nChw16c : tag::nChw8c;
    const bool few_channels = name == "conv" && variant == "blocked" && op.inputs[0].dims[1] < 4;
    const memory from({dims_of(op.inputs[0]), type_of(op.inputs[0]), few_channels ? tag::nchw : layout}, cpu);
    const memory to({dims_of(op.output), type_of(op.output), layout}, cpu);
    auto both = [&](const char *name) { return memory::dims(2, setting(op, name)); };
    const memory::dims strides = both("stride"), pads = both("pad"), gaps(2, setting(op, "dilation") - 1);
    primitive_attr attr = attributes();
    Arguments args = {{DNNL_ARG_SRC, from}, {DNNL_ARG_DST, to}};

    if (name != "conv") {
        const auto kind = name == "max-pool" ? algorithm::pooling_max : algorithm::pooling_avg_exclude_padding;
        const pooling_forward::primitive_desc plan(cpu, INFERENCE, kind, from.get_desc(), to.get_desc(), strides,
                                                   both("kernel"), gaps, pads, pads, attr, true);
        return {Call(plan, args), copy(x, from), copy(to, y)};
    }
    memory::dims dims = dims_of(op.inputs[1]);
    if (const memory::dim groups = setting(op, "groups"); groups > 1)
        dims[0] /= groups, dims.insert(dims.begin(), groups);
    post_ops after;
    if (setting(op, "relu")) after.append_eltwise(algorithm::eltwise_relu, 0, 0);
    if (setting(op, "relu6")) after.append_eltwise(algorithm::eltwise_clip, 0, 6);
    attr.set_post_ops(after);
    if (type_of(op.output) == dt::u8)
        for (auto [role, name] :
             {std::pair{DNNL_ARG_SRC, "x_scale"}, {DNNL_ARG_WEIGHTS, "w_scale"}, {DNNL_ARG_DST, "y_scale"}})
            attr.set_scales_mask(role, 0), args[DNNL_ARG_ATTR_SCALES | role] = scalar(setting(op, name));
    const memory bias = args[DNNL_ARG_BIAS] = plain(op.inputs[2]);
    const convolution_forward::primitive_desc plan(cpu, INFERENCE, algorithm::convolution_auto, from.get_desc(),
                                                   {dims, type_of(op.inputs[1]), tag::any}, bias.get_desc(),
                                                   to.get_desc(), strides, gaps, pads, pads, attr, true);
    if (!plan || std::string(plan.impl_info_str()).rfind("ref", 0) == 0) throw Unsupported{};
    copy(plain(op.inputs[1], dims), args[DNNL_ARG_WEIGHTS] = memory(plan.weights_desc(), cpu))();
    return {Call(plan, args), copy(x, from), copy(to, y)};
}

void *operator_prepare(const Operator *op) try {
    if (op->name == std::string("attention")) return new Job(attention(*op));
    return new Job(op->inputs[0].rank == 4 ? image(*op) : routine(*op));
} catch (Unsupported) {
    return nullptr;
} catch (const error &refusal) {
    if (refusal.status != dnnl_unimplemented) throw;
    return nullptr;
}

void operator_run(void *prepared) { static_cast<Job *>(prepared)->run(); }

void operator_answer(void *prepared) {
    const Job &job = *static_cast<Job *>(prepared);
    for (const auto &step : {job.load, job.run, job.store})
        if (step) step();
}
