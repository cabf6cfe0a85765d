// Times the delta rule, the scan and the short convolution beside ggml's, and checks that they agree.
// Usage: compare [THREADS [MATCH]]
#include <ggml-cpu.h>
#include <millstone.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <random>
#include <string>

#include "../yardstick/native/timing.h"

using Run = std::function<void()>;

constexpr int ROUNDS = 3, TAPS = 4;
// A cold case takes turns among layers with this much state, as decoding does between its weights.
constexpr size_t COLD_BYTES = 128 << 20;

static int threads;
static ggml_threadpool *pool;
static ggml_context *arena;
static millstone_context *context;

struct Shape {
    int64_t heads, key_heads, key_size, value_size;
};

// One layer in both libraries, which share their inputs.
struct Layer {
    Run ours;
    // ggml's operator, and the nodes that llama.cpp has for the same work, which end by copying the state back.
    ggml_tensor *bare;
    std::vector<ggml_tensor *> nodes;
    // Ours and theirs. Their states are the transposes of ours.
    ggml_tensor *outputs[2], *states[2];
};

static void check(millstone_status status) {
    if (status == MILLSTONE_OK) return;
    fprintf(stderr, "%s\n", millstone_last_error());
    exit(1);
}

static ggml_tensor *uniform(float low, float high, int64_t a, int64_t b = 1, int64_t c = 1) {
    static std::minstd_rand random;
    ggml_tensor *tensor = ggml_new_tensor_3d(arena, GGML_TYPE_F32, a, b, c);
    std::uniform_real_distribution<float> value(low, high);
    std::generate_n(ggml_get_data_f32(tensor), ggml_nelements(tensor), [&] { return value(random); });
    return tensor;
}

// The same elements, with the outermost dimension first.
static millstone_tensor view(const ggml_tensor *tensor) {
    const size_t dims[] = {size_t(tensor->ne[2]), size_t(tensor->ne[1]), size_t(tensor->ne[0])};
    return millstone_dense(MILLSTONE_F32, tensor->data, ggml_nbytes(tensor), 3, dims);
}

static ggml_tensor *transposed_copy(const ggml_tensor *from) {
    ggml_tensor *to = ggml_new_tensor_3d(arena, GGML_TYPE_F32, from->ne[1], from->ne[0], from->ne[2]);
    const size_t rows = from->ne[1], cols = from->ne[0];
    const float *source = ggml_get_data_f32(from);
    for (size_t at = 0; at < size_t(ggml_nelements(from)); at++)
        ggml_get_data_f32(to)[at / (rows * cols) * rows * cols + at % cols * rows + at / cols % rows] = source[at];
    return to;
}

// Both recurrences leave their output, and then their new state, in one tensor.
static Layer recurrence(Run ours, ggml_tensor *both, ggml_tensor *y, ggml_tensor *own_state, ggml_tensor *state) {
    ggml_tensor *copy = ggml_cpy(arena, ggml_view_1d(arena, both, ggml_nelements(state), ggml_nbytes(y)), state);
    return {ours, both, {copy}, {y, both}, {own_state, state}};
}

static Layer delta_rule(Shape s, int64_t tokens) {
    const float unit = std::sqrt(3.0f / s.key_size);
    ggml_tensor *q = uniform(-unit, unit, s.key_size, s.key_heads, tokens), *g = uniform(-0.2, 0, s.heads, tokens);
    ggml_tensor *k = uniform(-unit, unit, s.key_size, s.key_heads, tokens), *beta = uniform(0, 1, s.heads, tokens);
    ggml_tensor *v = uniform(-1, 1, s.value_size, s.heads, tokens), *y = ggml_dup_tensor(arena, v);
    ggml_tensor *state = uniform(-1, 1, s.key_size, s.value_size, s.heads), *own = transposed_copy(state);
    auto column = [&](ggml_tensor *gates) { return ggml_reshape_3d(arena, gates, 1, s.heads, tokens); };
    auto ours = [=] {
        millstone_recurrence_options options = {};
        options.tiled_heads = 1;
        check(millstone_gated_delta_rule(context, view(q), view(k), view(v), view(g), view(beta), view(own), view(y),
                                         &options));
    };
    return recurrence(ours, ggml_gated_delta_net(arena, q, k, v, column(g), column(beta), state, 1), y, own, state);
}

// ggml's scan takes the softplus of dt itself, so ours is timed with that step.
static Layer scan(Shape s, int64_t tokens) {
    ggml_tensor *b = uniform(-1, 1, s.key_size, s.key_heads, tokens), *dt = uniform(-4, 0, s.heads, tokens);
    ggml_tensor *c = uniform(-1, 1, s.key_size, s.key_heads, tokens), *a = uniform(-2, -0.1, 1, s.heads);
    ggml_tensor *x = uniform(-1, 1, s.value_size, s.heads, tokens), *y = ggml_dup_tensor(arena, x);
    ggml_tensor *state = uniform(-1, 1, s.key_size, s.value_size, s.heads), *own = transposed_copy(state);
    ggml_tensor *steps = ggml_dup_tensor(arena, dt);
    auto ours = [=] {
        const millstone_step softplus = {MILLSTONE_SOFTPLUS};
        auto matrix = [&](ggml_tensor *t) { return millstone_matrix(MILLSTONE_F32, t->data, ggml_nbytes(t), tokens, s.heads); };
        check(millstone_map(context, matrix(dt), matrix(steps), &softplus, 1));
        check(millstone_selective_scan(context, view(x), view(steps), view(a), view(b), view(c), {}, view(own), view(y),
                                       nullptr));
    };
    return recurrence(ours, ggml_ssm_scan(arena, state, x, dt, a, b, c, ggml_new_i32(arena, 0), 1), y, own, state);
}

// With its bias and SiLU, which ggml's bare operator lacks.
static Layer convolution(Shape s, int64_t tokens) {
    const int64_t channels = s.heads * s.value_size + 2 * s.key_heads * s.key_size;
    ggml_tensor *x = uniform(-1, 1, channels, tokens), *y = ggml_dup_tensor(arena, x), *bias = uniform(-1, 1, channels);
    ggml_tensor *weights = uniform(-1, 1, TAPS, channels), *own_weights = transposed_copy(weights);
    ggml_tensor *state = uniform(-1, 1, TAPS - 1, channels), *own = transposed_copy(state);
    auto ours = [=] {
        const millstone_tensor shifts = millstone_vector(MILLSTONE_F32, bias->data, ggml_nbytes(bias), channels);
        const millstone_tensor taps = millstone_matrix(MILLSTONE_F32, own_weights->data, ggml_nbytes(weights), TAPS, channels);
        const millstone_step steps[] = {{MILLSTONE_ADD, 0, 0, shifts}, {MILLSTONE_SILU}};
        check(millstone_short_convolution(context, view(x), taps, steps, 2, view(own), view(y), nullptr));
    };
    ggml_tensor *joined = ggml_concat(arena, state, ggml_transpose(arena, x), 0);
    ggml_tensor *last = ggml_view_2d(arena, joined, TAPS - 1, channels, joined->nb[1], tokens * sizeof(float));
    ggml_tensor *output = ggml_silu(arena, ggml_add(arena, ggml_ssm_conv(arena, joined, weights), bias));
    ggml_tensor *bare = ggml_ssm_conv(arena, uniform(-1, 1, TAPS - 1 + tokens, channels), weights);
    return {ours, bare, {output, ggml_cpy(arena, last, state)}, {y, output}, {own, state}};
}

static Run graph_of(const std::vector<ggml_tensor *> &nodes) {
    ggml_cgraph *graph = ggml_new_graph_custom(arena, 32, false);
    for (ggml_tensor *node : nodes) ggml_build_forward_expand(graph, node);
    ggml_cplan plan = ggml_graph_plan(graph, threads, pool);
    plan.work_data = static_cast<uint8_t *>(ggml_new_buffer(arena, plan.work_size + 1));
    return [=]() mutable { ggml_graph_compute(graph, &plan); };
}

// The greatest difference, over the greatest of their values.
static double distance(const ggml_tensor *ours, const ggml_tensor *theirs) {
    double error = 0, size = 0;
    for (int64_t at = 0; at < ggml_nelements(ours); at++) {
        const double value = ggml_get_data_f32(theirs)[at], difference = std::fabs(ggml_get_data_f32(ours)[at] - value);
        error = std::isnan(difference) ? INFINITY : std::max(error, difference);
        size = std::max(size, std::fabs(value));
    }
    return error / size;
}

// Prints a line of the table, and says whether both libraries agree.
static bool compare(const std::string &name, const std::function<Layer()> &make, bool is_cold) {
    constexpr size_t ARENA_BYTES = size_t(2) << 30;
    void *memory = aligned_alloc(64, ARENA_BYTES);
    arena = ggml_init({ARENA_BYTES, memory, false});
    std::vector<Run> runs[3];
    double error = 0;
    for (size_t bytes = 0; bytes < (is_cold ? COLD_BYTES : 1);) {
        const Layer layer = make();
        const Run contenders[] = {layer.ours, graph_of(layer.nodes), graph_of({layer.bare})};
        if (bytes == 0) {
            for (int call = 0; call < 2; call++) contenders[0](), contenders[1]();
            error = std::max(distance(layer.outputs[0], layer.outputs[1]),
                             distance(transposed_copy(layer.states[0]), layer.states[1]));
        }
        for (int side = 0; side < 3; side++) runs[side].push_back(contenders[side]);
        bytes += ggml_nbytes(layer.states[0]);
    }
    double best[] = {INFINITY, INFINITY, INFINITY};
    for (int turn = 0; turn < 3 * ROUNDS; turn++) {
        std::vector<void *> copies;
        for (Run &run : runs[turn % 3]) copies.push_back(&run);
        best[turn % 3] = std::min(best[turn % 3], median_seconds([](void *run) { (*static_cast<Run *>(run))(); }, copies));
        // Its workers would spin through our turn. The next graph wakes them.
        ggml_threadpool_pause(pool);
    }
    printf("%-44s %9.1f %9.1f %5.1fx %9.1f %5.1fx %8.1e\n", name.c_str(), best[0] * 1e6, best[1] * 1e6,
           best[1] / best[0], best[2] * 1e6, best[2] / best[0], error);
    ggml_free(arena);
    free(memory);
    return error < 1e-5;
}

int main(int count, char **arguments) {
    threads = count > 1 ? atoi(arguments[1]) : 1;
    ggml_cpu_init();
    ggml_threadpool_params params = ggml_threadpool_params_default(threads);
    pool = ggml_threadpool_new(&params);
    millstone_context_options options = {uint32_t(threads)};
    check(millstone_context_new(&options, &context));

    const struct {
        const char *name;
        Layer (*make)(Shape, int64_t);
        Shape shape;
    } cases[] = {
        {"delta rule, 32 heads of 128x128", delta_rule, {32, 16, 128, 128}},
        {"delta rule, 16 heads of 128x128", delta_rule, {16, 16, 128, 128}},
        {"scan, 128 heads of 128x64", scan, {128, 8, 128, 64}},
        {"scan, 24 heads of 128x64", scan, {24, 1, 128, 64}},
        {"convolution, 8192 channels", convolution, {32, 16, 128, 128}},
        {"convolution, 1792 channels", convolution, {24, 1, 128, 64}},
    };
    printf("%-44s %9s %9s %6s %9s %6s %8s\n", "microseconds", "millstone", "ggml", "", "bare op", "", "error");
    bool agree = true;
    for (const auto &own : cases)
        for (const auto [tokens, is_cold] : {std::pair{1, true}, {1, false}, {16, false}, {512, false}}) {
            const std::string name = own.name + (", n=" + std::to_string(tokens)) + (is_cold ? " cold" : "");
            if (count > 2 && !strstr(name.c_str(), arguments[2])) continue;
            agree &= compare(name, std::bind(own.make, own.shape, tokens), is_cold);
        }
    return !agree;
}
