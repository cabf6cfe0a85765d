// Elementwise and row operators.
#include "check.h"

static void each_step(void) {
    const double x = -0.5, a = 0.25, b = 0.75, sigmoid = 1 / (1 + exp(-x));
    const double results[] = {
        [MILLSTONE_ADD] = x + a,
        [MILLSTONE_SUB] = x - a,
        [MILLSTONE_MUL] = x * a,
        [MILLSTONE_DIV] = x / a,
        [MILLSTONE_MIN] = x,
        [MILLSTONE_MAX] = a,
        [MILLSTONE_CLAMP] = a,
        [MILLSTONE_RELU] = 0,
        [MILLSTONE_LEAKY_RELU] = a * x,
        [MILLSTONE_HARD_SIGMOID] = a * x + b,
        [MILLSTONE_HARD_SWISH] = x * (x / 6 + 0.5),
        [MILLSTONE_EXP] = exp(x),
        [MILLSTONE_TANH] = tanh(x),
        [MILLSTONE_SIGMOID] = sigmoid,
        [MILLSTONE_SILU] = x * sigmoid,
        [MILLSTONE_ERF] = erf(x),
        [MILLSTONE_GELU] = x * (1 + erf(x / sqrt(2))) / 2,
        [MILLSTONE_GELU_TANH] = x * (1 + tanh(sqrt(2 / acos(-1)) * (x + 0.044715 * x * x * x))) / 2,
        [MILLSTONE_SOFTPLUS] = log1p(exp(x)),
        [MILLSTONE_LOG] = log(-x),
        [MILLSTONE_SQRT] = sqrt(-x),
        [MILLSTONE_CLAMPED_SWIGLU] = x / (1 + exp(-a * x)) * (b + 1),
        [MILLSTONE_SIN] = sin(x),
        [MILLSTONE_COS] = cos(x),
    };
    const float up[] = {2};
    for (millstone_step_kind kind = 1; kind <= COUNT(results); kind++) {
        float y[] = {kind == MILLSTONE_LOG || kind == MILLSTONE_SQRT ? -x : x};
        millstone_step step = {.kind = kind, .a = a, .b = b};
        if (kind == MILLSTONE_CLAMPED_SWIGLU) {
            REFUSED(NULL_POINTER, "`operand`", millstone_map(NULL, VECTOR(F32, y), VECTOR(F32, y), &step, 1));
            step.operand = VECTOR(F32, up);
        }
        const millstone_status status = millstone_map(NULL, VECTOR(F32, y), VECTOR(F32, y), &step, 1);
        CHECK(status == (kind < COUNT(results) ? MILLSTONE_OK : MILLSTONE_INVALID_ARGUMENT));
        NEAR(y, kind < COUNT(results) ? results[kind] : x);
    }

    const uint16_t halves[] = {F16_1, F16_2}, addend[] = {BF16_1};
    const millstone_step add = {.kind = MILLSTONE_ADD, .operand = VECTOR(BF16, addend)};
    uint16_t brains[2];
    OK(millstone_map(NULL, VECTOR(F16, halves), VECTOR(BF16, brains), &add, 1));
    EQUAL(brains, BF16_2, BF16_3);
    REFUSED(OVERLAP, "`x`", millstone_map(NULL, VECTOR(F16, brains), VECTOR(BF16, brains), NULL, 0));
    REFUSED(UNSUPPORTED, "`y` is MILLSTONE_U8", millstone_map(NULL, VECTOR(F16, halves), VECTOR(U8, brains), NULL, 0));
}

static void rows(void) {
    const float x[] = {1, 1, -1, 3}, scale[] = {2, 3}, bias[] = {10, 20};
    float y[4];
    size_t columns[2];
    const millstone_tensor input = MATRIX(F32, x, 2, 2), output = MATRIX(F32, y, 2, 2), pair = MATRIX(F32, y, 1, 2);
    OK(millstone_softmax(NULL, input, output));
    NEAR(y, 0.5, 0.5, 1 / (1 + exp(4)), 1 / (1 + exp(-4)));
    OK(millstone_log_softmax(NULL, pair, pair));
    NEAR(y, log(0.5), log(0.5));
    REFUSED(SIZE_MISMATCH, "rows", millstone_softmax(NULL, input, pair));
    REFUSED(SIZE_MISMATCH, "rows", millstone_log_softmax(NULL, input, pair));

    millstone_norm_options norm = {.epsilon = 12, .scale = VECTOR(F32, scale), .bias = VECTOR(F32, bias)};
    OK(millstone_layer_norm(NULL, input, output, &norm));
    NEAR(y, 10, 20, 9, 21.5);
    OK(millstone_rms_norm(NULL, input, output, NULL));
    NEAR(y, 1, 1, -1 / sqrt(5), 3 / sqrt(5));
    REFUSED(SIZE_MISMATCH, "", millstone_rms_norm(NULL, input, output, (norm.scale = VECTOR(F32, x), &norm)));
    REFUSED(OVERLAP, "`scale`", millstone_layer_norm(NULL, input, output, (norm.scale = pair, &norm)));

    OK(millstone_reduce(NULL, input, pair, MILLSTONE_REDUCE_SUM));
    EQUAL(y, 2, 2);
    OK(millstone_reduce(NULL, input, pair, MILLSTONE_REDUCE_MIN));
    EQUAL(y, 1, -1);
    OK(millstone_reduce(NULL, input, pair, MILLSTONE_REDUCE_MAX));
    EQUAL(y, 1, 3);
    OK(millstone_reduce(NULL, input, VECTOR(SIZE, columns), MILLSTONE_REDUCE_ARGMAX));
    EQUAL(columns, 0, 1);
    REFUSED(UNSUPPORTED, "MILLSTONE_SIZE", millstone_reduce(NULL, input, pair, MILLSTONE_REDUCE_ARGMAX));
    REFUSED(INVALID_ARGUMENT, "millstone_reduction", millstone_reduce(NULL, input, pair, 0));
}

// The tables' second row rotates by 90 degrees.
static void rotary(void) {
    const float x[] = {1, 2, 3, 4}, cos_table[] = {1, 1, 0, 0}, sin_table[] = {0, 0, 1, 1};
    size_t position[] = {1};
    float y[4];
    const millstone_tensor input = VECTOR(F32, x), output = VECTOR(F32, y);
    millstone_tensor cosines = MATRIX(F32, cos_table, 2, 2), sines = MATRIX(F32, sin_table, 2, 2);
    millstone_rotary_options options = {.positions = VECTOR(SIZE, position)};
    OK(millstone_rotary(NULL, input, cosines, sines, output, &options));
    EQUAL(y, -3, -4, 1, 2);
    OK(millstone_rotary(NULL, input, cosines, sines, output, (options.pairing = MILLSTONE_PAIR_ADJACENT, &options)));
    EQUAL(y, -2, 1, -4, 3);
    options.pairing = MILLSTONE_PAIR_HALVES, options.heads = 2, cosines.dims[1] = sines.dims[1] = 1;
    OK(millstone_rotary(NULL, output, cosines, sines, output, &options));
    EQUAL(y, -1, -2, -3, -4);
    REFUSED(INVALID_ARGUMENT, "no row 2",
            millstone_rotary(NULL, input, cosines, sines, output, (*position = 2, &options)));
    REFUSED(INVALID_ARGUMENT, "pairing",
            millstone_rotary(NULL, input, cosines, sines, output, (options.pairing = 2, &options)));
}

static void bytes(void) {
    const float x[] = {127, 0.5, 1.5, 2.5, -0.5, -300}, half[] = {0.5}, range[] = {-51, 0, 204};
    const int32_t two[] = {2};
    const millstone_quantization terms = {VECTOR(F32, half), VECTOR(I32, two)};
    int8_t q[6], transposed[6];
    uint8_t u[3], table[256];
    float y[6], scale;
    int32_t zero_point;
    OK(millstone_quantize(NULL, VECTOR(F32, x), VECTOR(I8, q), NULL));
    EQUAL(q, 127, 0, 2, 2, 0, -128);
    OK(millstone_dequantize(NULL, VECTOR(I8, q), VECTOR(F32, y), &terms));
    EQUAL(y, 62.5, -1, 0, 0, -1, -65);
    OK(millstone_quantize(NULL, VECTOR(F32, range), VECTOR(U8, u), &terms));
    EQUAL(u, 0, 2, 255);
    REFUSED(UNSUPPORTED, "`y`", millstone_quantize(NULL, VECTOR(F32, x), VECTOR(F32, y), NULL));
    REFUSED(UNSUPPORTED, "`x`", millstone_dequantize(NULL, VECTOR(F32, x), VECTOR(F32, y), NULL));

    OK(millstone_quantize_dynamic(NULL, VECTOR(F32, range), VECTOR(U8, u), &scale, &zero_point));
    CHECK(scale == 1 && zero_point == 51);
    EQUAL(u, 0, 51, 255);
    REFUSED(NULL_POINTER, "`zero_point`",
            millstone_quantize_dynamic(NULL, VECTOR(F32, range), VECTOR(U8, u), &scale, NULL));

    for (int i = 0; i < 256; i++) table[i] = 255 - i;
    OK(millstone_lookup(NULL, VECTOR(U8, u), VECTOR(U8, table), VECTOR(U8, u)));
    EQUAL(u, 255, 204, 0);
    OK(millstone_lookup(NULL, MATRIX(I8, q, 1, 3), VECTOR(U8, table), VECTOR(U8, u)));
    EQUAL(u, 128, 255, 253);
    REFUSED(SIZE_MISMATCH, "256", millstone_lookup(NULL, VECTOR(U8, u), MATRIX(U8, table, 1, 255), VECTOR(U8, u)));

    OK(millstone_transpose(NULL, MATRIX(I8, q, 2, 3), MATRIX(I8, transposed, 3, 2)));
    EQUAL(transposed, 127, 2, 0, 0, 2, -128);
    REFUSED(OVERLAP, "in place", millstone_transpose(NULL, MATRIX(I8, q, 2, 2), MATRIX(I8, q, 2, 2)));
}

static void tensors(void) {
    float x[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, y[8];
    const float addend[] = {10, 20}, mask[] = {0, 100};
    const millstone_tensor all = TENSOR(F32, x, 2, 3, 2), output = TENSOR(F32, y, 2, 2, 2);
    millstone_tensor part, reversed = VECTOR(F32, x);
    OK(millstone_slice(all, 1, 1, 3, &part));
    OK(millstone_reduce(NULL, part, MATRIX(F32, y, 2, 2), MILLSTONE_REDUCE_SUM));
    EQUAL(y, 7, 11, 19, 23);
    OK(millstone_transpose(NULL, part, output));
    EQUAL(y, 3, 5, 4, 6, 9, 11, 10, 12);
    const millstone_step steps[] = {{.kind = MILLSTONE_ADD, .operand = TENSOR(F32, addend, 2, 1, 1)},
                                    {.kind = MILLSTONE_ADD, .operand = MATRIX(F32, mask, 2, 1)}};
    OK(millstone_map(NULL, part, part, steps, 2));
    EQUAL(x, 1, 2, 13, 14, 115, 116, 7, 8, 29, 30, 131, 132);
    REFUSED(SIZE_MISMATCH, "leading dimension", millstone_softmax(NULL, part, MATRIX(F32, y, 2, 2)));

    reversed.strides[0] = -1;
    OK(millstone_slice(reversed, 0, 1, 3, &part));
    OK(millstone_map(NULL, part, MATRIX(F32, y, 1, 2), NULL, 0));
    EQUAL(y, 131, 30);
    REFUSED(INVALID_ARGUMENT, "2..4 is not within 0..3", millstone_slice(all, 1, 2, 4, &part));
    REFUSED(INVALID_ARGUMENT, "no dimension 3", millstone_slice(all, 3, 0, 0, &part));
}

void test_routines(void) {
    tensors();
    each_step();
    rows();
    rotary();
    bytes();
}
