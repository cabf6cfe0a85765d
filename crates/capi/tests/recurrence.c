// Recurrent layers, on states small enough to follow by hand.
#include "check.h"

static const millstone_tensor absent;

// Two tokens store under one key: 6 in full, and then half of the way from what is left of that to 2.
static void delta_rule(void) {
    const uint16_t keys[] = {F16_1, 0, F16_1, 0};
    const float log_decays[] = {0, -1}, betas[] = {1, 0.5};
    const uint16_t values[] = {0x4600, F16_2};
    const millstone_tensor k = TENSOR(F16, keys, 2, 1, 2), v = TENSOR(F16, values, 2, 1, 1);
    const millstone_tensor g = MATRIX(F32, log_decays, 2, 1), b = MATRIX(F32, betas, 2, 1);
    float state[4] = {0}, y[2];
    const millstone_tensor one = TENSOR(F32, state, 1, 2, 1), pool = TENSOR(F32, state, 2, 1, 2, 1);
    const millstone_tensor output = TENSOR(F32, y, 2, 1, 1);
    OK(millstone_gated_delta_rule(NULL, k, k, v, g, b, one, output, NULL));
    NEAR(y, 6 / sqrt(2), (3 / exp(1) + 1) / sqrt(2));
    NEAR(state, 3 / exp(1) + 1, 0);

    // As two sequences, whose states lie in the other order.
    memset(state, 0, sizeof state);
    int32_t starts[] = {0, 1, 2}, slots[] = {1, 0};
    const millstone_recurrence_options options = {
        .scale = 2, .tiled_heads = 1, .token_starts = VECTOR(I32, starts), .state_slots = VECTOR(I32, slots)};
    OK(millstone_gated_delta_rule(NULL, k, k, v, g, b, pool, output, &options));
    EQUAL(y, 12, 2);
    slots[1] = -1;
    REFUSED(INVALID_ARGUMENT, "pool of 2", millstone_gated_delta_rule(NULL, k, k, v, g, b, pool, output, &options));
    REFUSED(SIZE_MISMATCH, "states", millstone_gated_delta_rule(NULL, k, k, v, g, b, pool, output, NULL));
    REFUSED(OVERLAP, "`state`", millstone_gated_delta_rule(NULL, k, k, v, g, b, one, one, NULL));
    REFUSED(UNSUPPORTED, "`betas`", millstone_gated_delta_rule(NULL, k, k, v, g, v, one, output, NULL));
    EQUAL(state, 1, 0, 6, 0);
}

static void scan(void) {
    const float x[] = {3, 5}, dt[] = {2}, a[] = {-1}, b[] = {7}, c[] = {10}, d[] = {100};
    float state[] = {1, 0}, y[2];
    const millstone_tensor xs = VECTOR(F32, x), dts = VECTOR(F32, dt), bs = VECTOR(F32, b), cs = VECTOR(F32, c);
    const millstone_tensor s = VECTOR(F32, state), output = VECTOR(F32, y);
    OK(millstone_selective_scan(NULL, xs, dts, VECTOR(F32, a), bs, cs, VECTOR(F32, d), s, output, NULL));
    NEAR(state, 42 + exp(-2), 70);
    NEAR(y, 720 + 10 * exp(-2), 1200);
    OK(millstone_selective_scan(NULL, xs, dts, VECTOR(F32, a), bs, cs, absent, s, output, NULL));
    NEAR(y, 10 * state[0], 700 + 700 * exp(-2));
    REFUSED(SIZE_MISMATCH, "values of a", millstone_selective_scan(NULL, xs, dts, xs, bs, cs, absent, s, output, NULL));
}

static void convolution(void) {
    const float x[] = {3, 4}, weights[] = {100, 10, 1};
    const millstone_step bias = {.kind = MILLSTONE_ADD, .a = 1000};
    float state[] = {1, 2}, y[2];
    const millstone_tensor xs = MATRIX(F32, x, 2, 1), s = MATRIX(F32, state, 2, 1), output = MATRIX(F32, y, 2, 1);
    OK(millstone_short_convolution(NULL, xs, MATRIX(F32, weights, 3, 1), &bias, 1, s, output, NULL));
    EQUAL(y, 1123, 1234);
    REFUSED(SIZE_MISMATCH, "taps", millstone_short_convolution(NULL, xs, xs, NULL, 0, s, output, NULL));
    EQUAL(state, 3, 4);
}

void test_recurrence(void) {
    delta_rule();
    scan();
    convolution();
}
