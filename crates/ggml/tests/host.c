// A host that uses the back end through ggml's own API, in the ways that llama.cpp's programs do not show.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define CHECK(condition)                                                        \
    do {                                                                        \
        if (!(condition)) {                                                     \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);     \
            exit(1);                                                            \
        }                                                                       \
    } while (0)

enum { K = 256, M = 40, N = 5, MATRICES = 3 };

static ggml_backend_t backend, cpu;
static ggml_backend_buffer_type_t plain, packing;

static void *function(const char *name) {
    return ggml_backend_reg_get_proc_address(ggml_backend_reg_by_name("MILLSTONE"), name);
}

static struct ggml_context *context(void) {
    return ggml_init((struct ggml_init_params){.mem_size = 4 << 20, .no_alloc = true});
}

static float *random_floats(size_t count) {
    float *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++) values[i] = rand() / (float)RAND_MAX - 0.5f;
    return values;
}

static void randomize(struct ggml_tensor *tensor) {
    ggml_backend_tensor_set(tensor, random_floats(ggml_nelements(tensor)), 0, ggml_nbytes(tensor));
}

static void *contents(const struct ggml_tensor *tensor) {
    void *bytes = malloc(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes, 0, ggml_nbytes(tensor));
    return bytes;
}

static struct ggml_cgraph *graph_of(struct ggml_context *ctx, struct ggml_tensor *result) {
    struct ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, result);
    return graph;
}

// Holds a product to sums in double on the weights as ggml dequantises them, within the rounding of its activations.
static void check_product(struct ggml_context *ctx, struct ggml_tensor *y, const char *weights) {
    const struct ggml_tensor *w = y->src[0];
    CHECK(ggml_backend_graph_compute(backend, graph_of(ctx, y)) == GGML_STATUS_SUCCESS);
    float *found = contents(y), *x = contents(y->src[1]), row[K];
    for (int64_t feature = 0; feature < ggml_nrows(w); feature++) {
        if (w->type == GGML_TYPE_F32) memcpy(row, weights + feature * w->nb[1], sizeof row);
        else ggml_get_type_traits(w->type)->to_float(weights + feature * w->nb[1], row, K);
        for (int64_t token = feature / w->ne[1] * N; token < (feature / w->ne[1] + 1) * N; token++) {
            double sum = 0, bound = 0;
            for (int depth = 0; depth < K; depth++) sum += (double)row[depth] * x[token * K + depth], bound += fabs(row[depth]) / 480;
            CHECK(fabs(found[token * w->ne[1] + feature % w->ne[1]] - sum) <= bound);
        }
    }
    free(found), free(x);
}

static void weights_load_in_any_way_and_read_back(enum ggml_type type) {
    struct ggml_context *constants = context(), *ctx = context();
    struct ggml_tensor *w = ggml_new_tensor_3d(constants, type, K, M, MATRICES);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors_from_buft(constants, packing);
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    struct ggml_tensor *x = ggml_new_tensor_3d(ctx, GGML_TYPE_F32, K, N, MATRICES), *y = ggml_mul_mat(ctx, w, x);
    struct ggml_tensor *some_rows = ggml_view_2d(ctx, w, K, 7, w->nb[1], 21 * w->nb[1]);
    struct ggml_tensor *of_view = ggml_mul_mat(ctx, some_rows, ggml_view_2d(ctx, x, K, N, x->nb[1], 0));
    ggml_backend_alloc_ctx_tensors(ctx, backend);
    randomize(x);

    const size_t size = ggml_nbytes(w), row = w->nb[1];
    char *bytes = malloc(size), *part = malloc(size);
    float importance[K];
    for (int depth = 0; depth < K; depth++) importance[depth] = 1;
    ggml_quantize_chunk(type, random_floats(ggml_nelements(w)), bytes, 0, M * MATRICES, K, importance);

    // In pieces that cut blocks, and backwards.
    for (size_t end = size, piece; end > 0; end -= piece) {
        piece = end < 1001 ? end : 1001;
        ggml_backend_tensor_set(w, bytes + end - piece, end - piece, piece);
    }
    check_product(ctx, y, bytes);
    CHECK(memcmp(w->data, bytes, size) != 0);
    CHECK(memcmp(contents(w), bytes, size) == 0);
    CHECK(memcmp(contents(some_rows), bytes + 21 * row, 7 * row) == 0);
    ggml_backend_tensor_get(w, part, (M - 1) * row + 3, 2 * row);
    CHECK(memcmp(part, bytes + (M - 1) * row + 3, 2 * row) == 0);

    // Rows change after it has been packed.
    memcpy(bytes + 17 * row, bytes, row);
    ggml_backend_tensor_set(w, bytes, 17 * row, row);
    check_product(ctx, y, bytes);
    memset(bytes + 2 * row, 0, row);
    ggml_backend_tensor_memset(w, 0, 2 * row, row);
    check_product(ctx, y, bytes);

    ggml_backend_buffer_clear(buffer, 0);
    CHECK(memcmp(contents(w), calloc(size, 1), size) == 0);
    ggml_backend_tensor_set(w, bytes, 0, size);
    check_product(ctx, y, bytes);

    // A view needs ggml's layout, and the whole tensor still works after that.
    check_product(ctx, of_view, bytes + 21 * row);
    check_product(ctx, y, bytes);
    ggml_backend_buffer_free(buffer);
}

// Random graphs in the memory that ggml's allocator shares between nodes. Fusion must not change a bit.
static void fused_graphs_equal_their_nodes_run_alone(void) {
    enum { SIZE = 64, WEIGHTS = 4, NODES = 24 };
    struct ggml_context *constants = context(), *small = context();
    struct ggml_tensor *weights[WEIGHTS], *bias = ggml_new_tensor_1d(small, GGML_TYPE_F32, SIZE);
    for (int i = 0; i < WEIGHTS; i++) weights[i] = ggml_new_tensor_2d(constants, GGML_TYPE_F32, SIZE, SIZE);
    ggml_backend_buffer_set_usage(ggml_backend_alloc_ctx_tensors_from_buft(constants, packing), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_buffer_set_usage(ggml_backend_alloc_ctx_tensors_from_buft(small, plain), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    for (int i = 0; i < WEIGHTS; i++) randomize(weights[i]);
    randomize(bias);

    for (int seed = 0; seed < 2000; seed++) {
        void *results[2];
        size_t size = 0;
        for (int is_alone = 0; is_alone < 2; is_alone++) {
            srand(seed);
            struct ggml_context *ctx = context();
            struct ggml_tensor *nodes[NODES] = {ggml_new_tensor_2d(ctx, GGML_TYPE_F32, SIZE, 1 + seed % 19)};
            ggml_set_input(nodes[0]);
            for (int i = 1; i < NODES; i++) {
                struct ggml_tensor *last = nodes[i - 1], *recent = nodes[i - 1 - rand() % (i < 4 ? i : 4)];
                switch (rand() % 12) {
                case 0: nodes[i] = ggml_add(ctx, last, recent); break;
                case 1: nodes[i] = ggml_add(ctx, recent, last); break;
                case 2: nodes[i] = ggml_sub(ctx, recent, last); break;
                case 3: nodes[i] = ggml_mul(ctx, last, bias); break;
                case 4: nodes[i] = ggml_tanh(ctx, recent); break;
                case 5: nodes[i] = ggml_rms_norm(ctx, last, 1e-5f); break;
                case 6: nodes[i] = ggml_swiglu_split(ctx, ggml_tanh(ctx, recent), last); break;
                case 7: nodes[i] = ggml_add(ctx, last, bias); break;
                default: nodes[i] = ggml_mul_mat(ctx, weights[rand() % WEIGHTS], recent);
                }
            }
            struct ggml_tensor *result = ggml_add(ctx, ggml_add(ctx, nodes[NODES - 1], nodes[NODES - 2]), nodes[NODES - 3]);
            struct ggml_cgraph *graph = graph_of(ctx, result);
            ggml_backend_sched_t scheduler = ggml_backend_sched_new((ggml_backend_t[]){backend, cpu}, NULL, 2, 256, false, false);
            // The allocator gives an output memory of its own, so nothing works in place.
            for (int i = 0; i < NODES && is_alone; i++) ggml_set_output(nodes[i]);
            for (int i = 0; i < ggml_graph_n_nodes(graph); i++)
                ggml_backend_sched_set_tensor_backend(scheduler, ggml_graph_node(graph, i), backend);
            ggml_backend_sched_set_tensor_backend(scheduler, nodes[0], backend);
            CHECK(ggml_backend_sched_alloc_graph(scheduler, graph));
            randomize(nodes[0]);
            CHECK(ggml_backend_sched_graph_compute(scheduler, graph) == GGML_STATUS_SUCCESS);
            results[is_alone] = contents(result), size = ggml_nbytes(result);
            ggml_backend_sched_free(scheduler);
            ggml_free(ctx);
        }
        CHECK(memcmp(results[0], results[1], size) == 0);
    }
}

static bool counts_down(void *left) { return --*(int *)left < 0; }

static void the_abort_callback_stops_a_graph(void) {
    struct ggml_context *ctx = context();
    struct ggml_tensor *x = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 1), *last = x;
    for (int i = 0; i < 10; i++) last = ggml_scale_inplace(ctx, last, 2);
    ggml_backend_alloc_ctx_tensors(ctx, backend);
    ggml_backend_tensor_set(x, &(float){1}, 0, sizeof(float));
    ggml_backend_set_abort_callback_t set_callback = function("ggml_backend_set_abort_callback");
    set_callback(backend, counts_down, &(int){3});
    CHECK(ggml_backend_graph_compute(backend, graph_of(ctx, last)) == GGML_STATUS_ABORTED);
    CHECK(*(float *)contents(x) == 8);
    set_callback(backend, NULL, NULL);
    CHECK(ggml_backend_graph_compute(backend, graph_of(ctx, last)) == GGML_STATUS_SUCCESS);
    CHECK(*(float *)contents(x) == 8 * 1024);
}

static long process_status(const char *format) {
    char line[256];
    long value = -1;
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file)) sscanf(line, format, &value);
    fclose(file);
    return value;
}

// The weights are not packed beforehand, so the product allocates.
static struct ggml_cgraph *large_product(void) {
    struct ggml_context *ctx = context();
    struct ggml_tensor *y = ggml_mul_mat(ctx, ggml_new_tensor_2d(ctx, GGML_TYPE_F16, 8192, 8192), ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 8192, 4));
    ggml_backend_alloc_ctx_tensors(ctx, backend);
    return graph_of(ctx, y);
}

static void the_thread_count_is_obeyed(void) {
    struct ggml_cgraph *graph = large_product();
    for (int threads = 1; threads <= 2 && threads <= sysconf(_SC_NPROCESSORS_ONLN); threads++) {
        ((ggml_backend_set_n_threads_t)function("ggml_backend_set_n_threads"))(backend, threads);
        CHECK(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
        CHECK(process_status("Threads: %ld") == threads);
    }
}

static void failures_are_statuses(void) {
    CHECK(ggml_backend_buft_alloc_buffer(packing, SIZE_MAX / 2) == NULL);
    struct ggml_cgraph *graph = large_product();
    struct rlimit before, tight;
    getrlimit(RLIMIT_AS, &before);
    tight = before, tight.rlim_cur = (process_status("VmSize: %ld") + 32768) * 1024;
    setrlimit(RLIMIT_AS, &tight);
    CHECK(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_ALLOC_FAILED);
    setrlimit(RLIMIT_AS, &before);

    // A row that the table lacks, and an operator that is not claimed.
    struct ggml_context *ctx = context();
    struct ggml_tensor *table = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, 8, 3), *index = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 1);
    struct ggml_tensor *row = ggml_get_rows(ctx, table, index), *sine = ggml_sin(ctx, table), *from_the_future = ggml_sqr(ctx, table);
    ggml_backend_alloc_ctx_tensors(ctx, backend);
    ggml_backend_tensor_set(index, &(int32_t){3}, 0, sizeof(int32_t));
    CHECK(ggml_backend_graph_compute(backend, graph_of(ctx, row)) == GGML_STATUS_FAILED);
    CHECK(!ggml_backend_supports_op(backend, sine));
    CHECK(ggml_backend_graph_compute(backend, graph_of(ctx, sine)) == GGML_STATUS_FAILED);
    CHECK(ggml_backend_supports_op(backend, from_the_future));
    from_the_future->op_params[2] = 1;
    CHECK(!ggml_backend_supports_op(backend, from_the_future));
    CHECK(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
}

int main(void) {
    ggml_backend_load_all();
    ggml_backend_dev_t device = ggml_backend_dev_by_name("MILLSTONE");
    CHECK(device);
    backend = ggml_backend_dev_init(device, NULL), cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    plain = ggml_backend_dev_buffer_type(device);
    packing = ((ggml_backend_dev_get_extra_bufts_t)function("ggml_backend_dev_get_extra_bufts"))(device)[0];

    the_thread_count_is_obeyed();
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++)
        if (type == GGML_TYPE_F32 || ggml_get_type_traits(type)->to_float) weights_load_in_any_way_and_read_back(type);
    fused_graphs_equal_their_nodes_run_alone();
    the_abort_callback_stops_a_graph();
    failures_are_statuses();
}
