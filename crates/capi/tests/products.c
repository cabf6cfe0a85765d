// Unpacked, batched, packed and grouped products.
#include "check.h"

static void unpacked(void) {
    const float a[] = {1, 2, 3, 4}, b[] = {5, 6, 7, 8}, by_row[] = {100, 200}, nans[] = {NAN, NAN, NAN, NAN};
    const double wide[] = {1, 2, 3, 4}, two = 2, zero = 0;
    float c[] = {NAN, NAN, NAN, NAN};
    double d[] = {1, 1, 1, 1};
    const millstone_tensor left = MATRIX(F32, a, 2, 2), right = MATRIX(F32, b, 2, 2), output = MATRIX(F32, c, 2, 2);
    OK(millstone_matmul(NULL, left, right, output, NULL));
    EQUAL(c, 19, 22, 43, 50);
    millstone_product_options options = {.alpha = &zero, .beta = 2};
    OK(millstone_matmul(NULL, MATRIX(F32, nans, 2, 2), right, output, &options));
    EQUAL(c, 38, 44, 86, 100);

    const uint16_t by_column[] = {F16_1, F16_2};
    const millstone_step steps[] = {{.kind = MILLSTONE_MUL, .operand = VECTOR(F16, by_column)},
                                    {.kind = MILLSTONE_ADD, .operand = MATRIX(F32, by_row, 2, 1)},
                                    {.kind = MILLSTONE_SUB, .operand = left}};
    options = (millstone_product_options){.steps = steps, .step_count = COUNT(steps)};
    OK(millstone_matmul(NULL, left, right, output, &options));
    EQUAL(c, 118, 142, 240, 296);

    const millstone_step clamp = {.kind = MILLSTONE_CLAMP, .a = 20, .b = 40};
    options = (millstone_product_options){.alpha = &two, .beta = 1, .steps = &clamp, .step_count = 1};
    OK(millstone_matmul(NULL, MATRIX(F64, wide, 2, 2), MATRIX(F64, wide, 2, 2), MATRIX(F64, d, 2, 2), &options));
    EQUAL(d, 20, 21, 31, 40);

    // Two items share the right matrix, and each has a value of its own added.
    const millstone_step by_item = {.kind = MILLSTONE_ADD, .operand = TENSOR(F32, by_row, 2, 1, 1)};
    options = (millstone_product_options){.steps = &by_item, .step_count = 1};
    OK(millstone_matmul(NULL, TENSOR(F32, a, 2, 1, 2), right, TENSOR(F32, c, 2, 1, 2), &options));
    EQUAL(c, 119, 122, 243, 250);
    REFUSED(SIZE_MISMATCH, "batch", millstone_matmul(NULL, TENSOR(F32, a, 2, 1, 2), right, MATRIX(F32, c, 1, 2), NULL));
}

static void planned(void) {
    const float a[] = {1, 2, 3, 4}, b[] = {5, 6, 7, 8};
    const double wide[] = {1, 2, 3, 4};
    float c[] = {NAN, NAN, NAN, NAN, NAN};
    double d[4];
    const millstone_tensor square = millstone_matrix(MILLSTONE_F32, NULL, 0, 2, 2);
    millstone_plan *plan;
    OK(millstone_plan_new(NULL, square, millstone_transposed(square), square, &plan));
    OK(millstone_plan_run(plan, a, b, c));
    REFUSED(NULL_POINTER, "`b`", millstone_plan_run(plan, a, NULL, c));
    REFUSED(NULL_POINTER, "`plan`", millstone_plan_run(NULL, a, b, c));
    REFUSED(MISALIGNED, "`c`", millstone_plan_run(plan, a, b, (char *)c + 1));
    REFUSED(OVERLAP, "`a`", millstone_plan_run(plan, c + 1, b, c));
    EQUAL(c, 17, 23, 39, 53);
    millstone_plan_free(plan);

    millstone_tensor doubles = MATRIX(F64, wide, 2, 2), reversed = doubles;
    reversed.strides[0] = -2;
    OK(millstone_plan_new(NULL, reversed, doubles, doubles, &plan));
    OK(millstone_plan_run(plan, wide, wide, d));
    EQUAL(d, 15, 22, 7, 10);
    millstone_plan_free(plan);

    // With no depth, the inputs need no memory and the output is zeros.
    const millstone_tensor empty = millstone_matrix(MILLSTONE_F32, NULL, 0, 2, 0);
    OK(millstone_plan_new(NULL, empty, millstone_transposed(empty), square, &plan));
    OK(millstone_plan_run(plan, NULL, NULL, c));
    EQUAL(c, 0, 0, 0, 0);
    millstone_plan_free(plan);

    REFUSED(SIZE_MISMATCH, "", millstone_plan_new(NULL, empty, square, square, &plan));
    REFUSED(UNSUPPORTED, "`a`", millstone_plan_new(NULL, doubles, square, square, &plan));
    CHECK(plan == NULL);
}

static void packed(void) {
    const float w[] = {1, 1, 1, -1}, x[] = {2, 1};
    const double wide[] = {0.1, 1};
    const uint16_t brains[] = {BF16_2, BF16_1};
    const size_t first[] = {0};
    uint16_t halves[2];
    float y[2];
    double z[2];
    millstone_weights *weights;
    OK(millstone_pack(MATRIX(F32, w, 2, 2), &weights));
    OK(millstone_linear(NULL, VECTOR(BF16, brains), weights, VECTOR(F16, halves), NULL));
    EQUAL(halves, F16_3, F16_1);
    REFUSED(NULL_POINTER, "`weights`", millstone_linear(NULL, VECTOR(F32, x), NULL, VECTOR(F32, y), NULL));
    REFUSED(SIZE_MISMATCH, "depth", millstone_linear(NULL, VECTOR(F32, w), weights, VECTOR(F32, y), NULL));
    REFUSED(UNSUPPORTED, "no runnable kernel",
            millstone_linear(NULL, VECTOR(F64, wide), weights, VECTOR(F64, z), NULL));
    millstone_weights_free(weights);

    OK(millstone_pack(VECTOR(F64, wide), &weights));
    OK(millstone_linear(NULL, VECTOR(F64, wide), weights, MATRIX(F64, z, 1, 1), NULL));
    CLOSE(1e-15, z, 1.01);
    OK(millstone_read_rows(weights, VECTOR(SIZE, first), VECTOR(F64, z)));
    EQUAL(z, 0.1, 1);
    millstone_weights_free(weights);
}

static void integers(void) {
    const int8_t w[] = {127, -128};
    const uint8_t x[] = {0, 255};
    const int32_t weight_zero[] = {-26}, input_zero[] = {128};
    const float scale[] = {0.5};
    int32_t sum[1];
    int8_t byte[1];
    millstone_weights *weights;
    OK(millstone_pack_integers(VECTOR(I8, w), &(millstone_quantization){.zero_points = VECTOR(I32, weight_zero)},
                               &weights));
    millstone_product_options options = {.input.zero_points = VECTOR(I32, input_zero)};
    OK(millstone_linear(NULL, VECTOR(U8, x), weights, VECTOR(I32, sum), &options));
    EQUAL(sum, -32538);
    REFUSED(INVALID_ARGUMENT, "8-bit output",
            millstone_linear(NULL, VECTOR(U8, x), weights, VECTOR(I8, byte), &options));
    options.input.scales = VECTOR(F32, scale), options.output_scale = 1000, options.output_zero_point = 6;
    OK(millstone_linear(NULL, VECTOR(U8, x), weights, VECTOR(I8, byte), &options));
    EQUAL(byte, -10);
    millstone_weights_free(weights);
}

// Beside 10000, fast precision rounds an activation of 1 to nothing. Fewer features would be multiplied exactly.
static void precisions(void) {
    const float w[16 * 32] = {0, 127}, x[32] = {10000, 1};
    float y[16];
    millstone_weights *weights;
    OK(millstone_pack_quantized("q8_0", MATRIX(F32, w, 16, 32), &weights));
    const millstone_projection projection = {.weights = weights, .y = VECTOR(F32, y)};
    for (millstone_precision precision = MILLSTONE_EXACT; precision <= MILLSTONE_FAST; precision++) {
        OK(millstone_linear(NULL, VECTOR(F32, x), weights, projection.y,
                            &(millstone_product_options){.precision = precision}));
        CHECK(y[0] == (precision == MILLSTONE_EXACT ? 127 : 0));
        y[0] = NAN;
        OK(millstone_grouped(NULL, VECTOR(F32, x), &projection, 1, &(millstone_group_options){.precision = precision}));
        CHECK(y[0] == (precision == MILLSTONE_EXACT ? 127 : 0));
    }
    millstone_weights_free(weights);
}

// Weights of one feature and one depth.
static millstone_weights *times(float factor) {
    millstone_weights *weights;
    OK(millstone_pack(millstone_vector(MILLSTONE_F32, &factor, sizeof factor, 1), &weights));
    return weights;
}

static void grouped(void) {
    const float x[] = {2};
    const millstone_step relu = {.kind = MILLSTONE_RELU};
    float y[MILLSTONE_MAX_PROJECTIONS + 1][1];
    millstone_weights *weights[COUNT(y)];
    millstone_projection projections[COUNT(y)];
    for (size_t i = 0; i < COUNT(y); i++) {
        weights[i] = times(-1.0f - i);
        projections[i] = (millstone_projection){weights[i], VECTOR(F32, y[i]), &relu, i == 1};
    }
    for (size_t count = 1; count <= MILLSTONE_MAX_PROJECTIONS; count++) {
        for (size_t i = 0; i < COUNT(y); i++) y[i][0] = 9;
        OK(millstone_grouped(NULL, VECTOR(F32, x), projections, count, NULL));
        for (size_t i = 0; i < COUNT(y); i++) EQUAL(y[i], i >= count ? 9 : i == 1 ? 0 : -2.0 - 2 * i);
    }
    const millstone_group_options weighted = {.route_weights = VECTOR(F32, x)};
    REFUSED(INVALID_ARGUMENT, "millstone_routed", millstone_grouped(NULL, VECTOR(F32, x), projections, 1, &weighted));
    REFUSED(INVALID_ARGUMENT, "at least one", millstone_grouped(NULL, VECTOR(F32, x), NULL, 0, NULL));
    REFUSED(INVALID_ARGUMENT, "the most is 4", millstone_grouped(NULL, VECTOR(F32, x), projections, COUNT(y), NULL));
    REFUSED(OVERLAP, "`x`", millstone_grouped(NULL, projections[2].y, projections, 3, NULL));
    projections[1].y = projections[0].y;
    REFUSED(OVERLAP, "`y`", millstone_grouped(NULL, VECTOR(F32, x), projections, 2, NULL));
    for (size_t i = 0; i < COUNT(y); i++) millstone_weights_free(weights[i]);
}

static void routed(void) {
    millstone_weights *experts[] = {times(1), times(10), times(100)}, *stack;
    millstone_weights *twice[] = {experts[0], experts[0]}, *missing[] = {experts[0], NULL};
    REFUSED(INVALID_ARGUMENT, "none twice", millstone_stack_experts(twice, 2, &stack));
    REFUSED(NULL_POINTER, "experts[i]", millstone_stack_experts(missing, 2, &stack));
    REFUSED(INVALID_ARGUMENT, "at least one", millstone_stack_experts(experts, 0, &stack));
    REFUSED(OVERLAP, "`stack`", millstone_stack_experts(experts, 3, experts));
    OK(millstone_stack_experts(experts, 3, &stack));
    millstone_weights_info info;
    OK(millstone_describe_weights(stack, &info));
    CHECK(info.experts == 3 && !experts[0] && !experts[2]);

    const float x[] = {2, 4}, factors[] = {0.5, 0.5, 0.75, 0.25};
    int32_t indices[] = {0, 2, 1, 0};
    float y[4];
    const millstone_tensor tokens = MATRIX(F32, x, 2, 1), routes = MATRIX(I32, indices, 2, 2);
    millstone_projection projection = {.weights = stack, .y = MATRIX(F32, y, 4, 1)};
    OK(millstone_routed(NULL, tokens, routes, &projection, 1, NULL));
    EQUAL(y, 2, 200, 40, 4);
    projection.y = MATRIX(F32, y, 2, 1);
    OK(millstone_routed(NULL, tokens, routes, &projection, 1,
                        &(millstone_group_options){.route_weights = VECTOR(F32, factors)}));
    EQUAL(y, 101, 31);
    const float shifts[] = {4, 8, 16};
    millstone_tensor biases = MATRIX(F32, shifts, 3, 1);
    const millstone_group_options biased = {.route_weights = VECTOR(F32, factors), .expert_biases = &biases};
    OK(millstone_routed(NULL, tokens, routes, &projection, 1, &biased));
    EQUAL(y, 111, 38);
    biases = MATRIX(F32, shifts, 2, 1);
    REFUSED(SIZE_MISMATCH, "rows of biases", millstone_routed(NULL, tokens, routes, &projection, 1, &biased));
    REFUSED(INVALID_ARGUMENT, "no gaps",
            millstone_routed(NULL, tokens, millstone_transposed(routes), &projection, 1, NULL));
    indices[3] = -1;
    REFUSED(INVALID_ARGUMENT, "among 3", millstone_routed(NULL, tokens, routes, &projection, 1, NULL));
    REFUSED(INVALID_ARGUMENT, "millstone_routed", millstone_linear(NULL, tokens, stack, projection.y, NULL));
    millstone_weights_free(stack);
}

void test_products(void) {
    unpacked();
    planned();
    packed();
    integers();
    precisions();
    grouped();
    routed();
}
