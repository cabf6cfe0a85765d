// Calls whose arguments are nearly right, spelt out by any bytes: seeded ones in the tests, and a fuzzer's in fuzz/.
// None may report a bug, or write anything if it is refused. Each tensor has an allocation of just its size.
#include "check.h"

enum { MOST_TENSORS = 64, MOST_ELEMENTS = 4096 };

static const uint8_t *next, *end;
static millstone_tensor made[MOST_TENSORS];
static size_t made_count;

static size_t below(size_t bound) { return next < end ? *next++ % bound : 0; }
static int one_in(size_t count) { return below(count) == count - 1; }
static size_t huge(void) { return (SIZE_MAX >> below(4) * 11) / (1 + below(2)) + below(2); }
static size_t side(void) { return one_in(16) ? 0 : 1 + below(one_in(4) ? 40 : 4); }

// Seldom another number than the right one.
static size_t about(size_t right) { return !one_in(32) ? right : one_in(2) ? huge() : right + below(3) - 1; }
static millstone_type floats(void) { return one_in(2) ? MILLSTONE_F16 + below(2) : MILLSTONE_F32; }

// Zeros are good indices, and any other type gets small numbers.
static int filling(millstone_type type) { return type >= MILLSTONE_I32 ? 0 : 0x3C; }

// No single change makes a view repeat its elements so often that a call would take long.
static millstone_tensor damaged(millstone_tensor tensor) {
    const size_t axis = below(tensor.rank);
    switch (below(10)) {
    case 0: tensor.type = below(10); break;
    case 1: tensor.rank = one_in(8) ? huge() : below(10); break;
    case 2: tensor.dims[axis] = one_in(2) ? huge() : side(); break;
    case 3: tensor.strides[axis] = one_in(2) ? huge() : below(5) - 2; break;
    case 4: tensor.strides[axis] = -tensor.strides[axis]; break;
    case 5: tensor.bytes -= tensor.bytes > 0; break;
    case 6: tensor.data = NULL; break;
    case 7: tensor.bytes -= tensor.bytes > 0, tensor.data = (char *)tensor.data + 1; break;
    case 8: return made[below(made_count)];
    default: return millstone_transposed(tensor);
    }
    return tensor;
}

static millstone_tensor tensor(millstone_type type, size_t rank, const size_t *dims) {
    static const size_t sizes[] = {0, 4, 8, 2, 2, 1, 1, 4, sizeof(size_t)};
    double elements = 1;
    for (size_t axis = 0; axis < rank; axis++) elements *= dims[axis];
    if (elements > MOST_ELEMENTS || made_count == MOST_TENSORS) return (millstone_tensor){0};
    const size_t bytes = (size_t)elements * sizes[type];
    void *data = memset(malloc(bytes + !bytes), filling(type), bytes);
    const millstone_tensor whole = made[made_count++] = millstone_dense(type, data, bytes, rank, dims);
    return one_in(8) ? damaged(whole) : whole;
}
#define NEW(type, ...) tensor(type, DIMS(__VA_ARGS__))
#define MAYBE(type, ...) (one_in(2) ? NEW(type, __VA_ARGS__) : (millstone_tensor){0})

// The epilogue of an output whose operands have these sizes.
static size_t steps(millstone_step room[2], size_t rows, size_t cols) {
    const size_t count = below(3);
    for (size_t i = 0; i < count; i++) {
        room[i] = (millstone_step){.kind = about(1 + below(10)), .b = 1};
        room[i].operand = one_in(2) ? MAYBE(MILLSTONE_F32, cols) : NEW(floats(), one_in(2) ? 1 : rows, cols);
    }
    return count;
}

static millstone_quantization terms(size_t rows) {
    return (millstone_quantization){MAYBE(MILLSTONE_F32, rows), MAYBE(MILLSTONE_I32, 1)};
}

static millstone_status pack(size_t m, size_t k, millstone_weights **packed) {
    const millstone_quantization quantization = terms(m);
    millstone_nbits nbits = {.features = about(m), .depth = about(k), .bits = about(4), .block_size = about(64)};
    switch (below(7)) {
    case 0: return millstone_pack_integers(NEW(MILLSTONE_U8, m, k), &quantization, packed);
    case 1: return millstone_pack_fp8(NEW(MILLSTONE_U8, m, k), NEW(floats(), m), about(1), about(k), packed);
    case 2: return millstone_pack_quantized(one_in(2) ? "q8_0" : "i8", NEW(MILLSTONE_F32, m, k), packed);
    case 3:
        nbits.quants = NEW(MILLSTONE_U8, m, 32), nbits.scales = NEW(floats(), m);
        nbits.zero_points = MAYBE(MILLSTONE_U8, m);
        return millstone_pack_nbits(&nbits, packed);
    case 4:
        nbits.quants = NEW(MILLSTONE_U8, m, k, 2);
        return millstone_pack_gguf(about(1), nbits.quants.data, nbits.quants.bytes, about(m), about(k), packed);
    default: return millstone_pack(NEW(floats(), m, k), packed);
    }
}

static millstone_status product(size_t m, size_t k, size_t n) {
    millstone_step room[2];
    millstone_weights *weights;
    millstone_product_options options = {.steps = room, .step_count = steps(room, n, m), .precision = about(below(2))};
    millstone_status status = pack(m, k, &weights);
    if (status != MILLSTONE_OK) return status;
    const millstone_tensor x = NEW(one_in(4) ? MILLSTONE_U8 : floats(), n, k), y = NEW(floats(), n, m);
    const millstone_projection pair[] = {{weights, y, room, options.step_count}, {weights, NEW(floats(), n, m), 0, 0}};
    const millstone_group_options routed = {.route_weights = MAYBE(MILLSTONE_F32, n)};
    switch (below(5)) {
    case 0: status = millstone_matmul(NULL, x, NEW(MILLSTONE_F32, k, m), y, &options); break;
    case 1: status = millstone_grouped(NULL, x, pair, below(3), NULL); break;
    case 2: status = millstone_routed(NULL, x, NEW(MILLSTONE_I32, n, 1), pair, below(3), &routed); break;
    case 3: status = millstone_read_rows(weights, NEW(MILLSTONE_SIZE, n), x); break;
    default:
        if (x.type == MILLSTONE_U8) options.input = terms(n);
        status = millstone_linear(NULL, x, weights, y, &options);
    }
    millstone_weights_free(weights);
    return status;
}

static millstone_status routine(size_t rows, size_t cols) {
    millstone_step room[2];
    const millstone_tensor x = NEW(floats(), rows, cols), y = one_in(3) ? x : NEW(floats(), rows, cols);
    const millstone_tensor bytes = NEW(MILLSTONE_U8, rows, cols), angles = NEW(MILLSTONE_F32, rows, cols / 2);
    const millstone_norm_options norm = {.scale = MAYBE(MILLSTONE_F32, cols), .bias = MAYBE(MILLSTONE_F32, cols)};
    const millstone_rotary_options rotary = {about(below(2)), about(1), MAYBE(MILLSTONE_SIZE, rows), {0}};
    const millstone_quantization quantization = terms(rows);
    const millstone_reduction reduction = about(1 + below(4));
    switch (below(9)) {
    case 0: return millstone_map(NULL, x, y, room, steps(room, rows, cols));
    case 1: return millstone_softmax(NULL, x, y);
    case 2: return millstone_layer_norm(NULL, x, y, &norm);
    case 3: return millstone_rotary(NULL, x, angles, angles, y, &rotary);
    case 4: return millstone_reduce(NULL, x, NEW(reduction == 4 ? MILLSTONE_SIZE : MILLSTONE_F32, rows), reduction);
    case 5: return millstone_lookup(NULL, bytes, NEW(MILLSTONE_U8, 256), bytes);
    case 6: return millstone_transpose(NULL, x, NEW(MILLSTONE_F32, cols, rows));
    case 7: return millstone_quantize(NULL, x, bytes, &quantization);
    default: return millstone_dequantize(NULL, bytes, y, &quantization);
    }
}

static millstone_status attention(size_t tokens, size_t length, size_t size) {
    const ptrdiff_t offset = about(0);
    const millstone_type cache = floats();
    millstone_attention_options options = {.causal = below(2), .window = about(0), .offset = &offset};
    options.mask = MAYBE(one_in(2) ? MILLSTONE_U8 : floats(), tokens, length);
    const millstone_tensor queries = NEW(floats(), 2, tokens, size), output = NEW(floats(), 2, tokens, size);
    return millstone_attention(NULL, queries, NEW(cache, length, size), NEW(cache, length, size), output, &options);
}

static millstone_status images(size_t channels, size_t height, size_t width) {
    millstone_window window = {.channels = about(0), .padding = about(below(3))};
    for (size_t axis = 0; axis < 2; axis++) {
        window.strides[axis] = about(below(3)), window.dilations[axis] = about(1);
        window.before[axis] = about(1), window.after[axis] = about(1);
    }
    const size_t input[] = {1, channels, height, width}, outputs = side();
    const millstone_tensor x = tensor(MILLSTONE_F32, 4, input);
    size_t dims[4];
    if (one_in(3)) {
        const millstone_pooling_options pooling = {about(below(2)), window, {about(2), about(2)}, below(2), 0, {0}};
        const millstone_status status = millstone_pooled_dims(&pooling, about(4), input, memset(dims, 0, sizeof dims));
        return status ? status : millstone_pool(NULL, x, tensor(MILLSTONE_F32, 4, dims), &pooling);
    }
    millstone_step room[2];
    millstone_filters *filters;
    const millstone_filter_options how = {.kind = about(below(3)), .window = window, .groups = about(1)};
    const millstone_product_options options = {.steps = room, .step_count = steps(room, 1, outputs)};
    const size_t first = how.kind == MILLSTONE_TRANSPOSED ? channels : outputs;
    millstone_status status =
        millstone_pack_filters(NEW(MILLSTONE_F32, first, channels + outputs - first, 3, 3), &how, &filters);
    if (!status) status = millstone_convolved_dims(filters, 4, input, dims);
    if (!status) status = millstone_convolve(NULL, x, filters, tensor(floats(), 4, dims), &options);
    millstone_filters_free(filters);
    return status;
}

millstone_status random_call(const uint8_t *bytes, size_t count) {
    next = bytes, end = bytes + count, made_count = 0;
    int broken = 0;
    const size_t kind = below(6), a = side(), b = side(), c = side();
    const millstone_status status = kind < 2    ? product(a, b, c)
                                    : kind < 4  ? routine(a, b)
                                    : kind == 4 ? attention(a, b, c)
                                                : images(a, b, c);
    for (const millstone_tensor *each = made; each < made + made_count; each++) {
        for (size_t at = 0; at < each->bytes && status != MILLSTONE_OK; at++)
            broken |= ((uint8_t *)each->data)[at] != filling(each->type);
        free(each->data);
    }
    return broken ? MILLSTONE_INTERNAL_ERROR : status;
}
