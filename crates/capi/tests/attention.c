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

// Two sequences of 3 keys and 1 in pages of 2, whose values are their numbers. All keys are 0.
static void test_serving(void) {
    const int32_t lengths[] = {3, 1}, starts[] = {0, 3, 4}, table[] = {2, 0, 1, -1}, beyond[] = {2, 3, 1, -1};
    millstone_kv_layout layout = {.key_format = "q4_0", .value_format = "Q8_0", .key_lengths = VECTOR(I32, lengths),
                                  .query_starts = VECTOR(I32, starts), .block_table = MATRIX(I32, table, 2, 2)};
    float zeros[4 * 32] = {0}, rows[4 * 32], results[4 * 32], sums[4];
    uint8_t key_bytes[3 * 2 * 18], value_bytes[3 * 2 * 34];
    for (size_t at = 0; at < COUNT(rows); at++) rows[at] = (float)(127 * (1 + at / 32));
    const millstone_tensor keys = TENSOR(U8, key_bytes, 3, 1, 2, 18), values = TENSOR(U8, value_bytes, 3, 1, 2, 34);
    const millstone_tensor queries = MATRIX(F32, zeros, 4, 32), log_sum_exp = VECTOR(F32, sums);
    const millstone_attention_options options = {.causal = 1, .kv_layout = &layout, .log_sum_exp = &log_sum_exp};
    OK(millstone_append_keys(NULL, queries, keys, &options));
    OK(millstone_append_values(NULL, MATRIX(F32, rows, 4, 32), values, &options));
    OK(millstone_attention(NULL, queries, keys, values, MATRIX(F32, results, 4, 32), &options));
    const float firsts[] = {results[0], results[32], results[64], results[96]};
    NEAR(firsts, 127, 127 * 1.5, 127 * 2, 127 * 4);
    NEAR(sums, 0, log(2), log(3), 0);

    layout.block_table = MATRIX(I32, beyond, 2, 2);
    REFUSED(INVALID_ARGUMENT, "page 3", millstone_append_keys(NULL, queries, keys, &options));
    layout.key_format = NULL;
    REFUSED(NULL_POINTER, "`key_format`", millstone_append_keys(NULL, queries, keys, &options));
}

void test_attention(void) {
    test_serving();
    const float one[] = {1};
    const millstone_tensor ones = VECTOR(F32, one);
    OK(ATTEND(.window = 1, .sinks = &ones));
    NEAR(y, 2 / (1 + exp(1)), 1.5);
    OK(ATTEND(.causal = 1, .alibi_slopes = &ones));
    NEAR(y, (exp(-1) + 2) / (exp(-1) + 1));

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
