// Two queries of size 1 on three keys, of which only the last scores above 0.
#include "check.h"

static float y[2];

static millstone_status attend(millstone_attention_options options) {
    const float queries[] = {1, 1};
    const uint16_t keys[] = {0, 0, F16_1}, values[] = {F16_1, F16_2, F16_3};
    return millstone_attention(NULL, MATRIX(F32, queries, 2, 1), MATRIX(F16, keys, 3, 1), MATRIX(F16, values, 3, 1),
                               MATRIX(F32, y, 2, 1), &options);
}
#define ATTEND(...) attend((millstone_attention_options){__VA_ARGS__})

// The result of a query that sees all keys.
static double with_last_score(double score) { return (1 + 2 + 3 * exp(score)) / (2 + exp(score)); }

void test_attention(void) {
    const ptrdiff_t start = 0;
    const uint8_t seen[] = {0, 1, 0, 0, 0, 0};
    const float bias[] = {0, 0, -1};
    OK(ATTEND(0));
    NEAR(y, with_last_score(1), with_last_score(1));
    OK(ATTEND(.scale = 3, .soft_cap = 2));
    NEAR(y, with_last_score(2 * tanh(1.5)));
    OK(ATTEND(.causal = 1));
    NEAR(y, 1.5, with_last_score(1));
    OK(ATTEND(.causal = 1, .offset = &start));
    NEAR(y, 1, 1.5);
    OK(ATTEND(.window = 1));
    NEAR(y, 2, 3);
    OK(ATTEND(.mask = MATRIX(U8, seen, 2, 3)));
    NEAR(y, 2, 0);
    OK(ATTEND(.mask = VECTOR(F32, bias)));
    NEAR(y, 2, 2);

    REFUSED(SIZE_MISMATCH, "mask", ATTEND(.mask = VECTOR(U8, seen)));
    REFUSED(OVERLAP, "`mask`", ATTEND(.mask = MATRIX(F32, y, 2, 1)));
    REFUSED(INVALID_ARGUMENT, "cap", ATTEND(.soft_cap = -1));
    const millstone_tensor floats = VECTOR(F32, bias);
    REFUSED(UNSUPPORTED, "`values`",
            millstone_attention(NULL, floats, floats, MATRIX(F16, bias, 1, 2), VECTOR(F32, y), NULL));
}
