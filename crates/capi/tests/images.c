// Convolution and pooling.
#include "check.h"

static const float ones[] = {1, 1, 1, 1, 1, 1, 1, 1, 1}, x[] = {1, 2, 3, 4, 5, 6};
static float y[16];

// Convolves into `y`, in the dimensions that the library gives.
static void convolve(millstone_tensor weights, millstone_filter_options options, millstone_tensor input,
                     const millstone_product_options *epilogue) {
    millstone_filters *filters;
    size_t dims[4];
    memset(y, 0, sizeof y);
    OK(millstone_pack_filters(weights, &options, &filters));
    OK(millstone_convolved_dims(filters, input.rank, input.dims, dims));
    OK(millstone_convolve(NULL, input, filters, millstone_dense(MILLSTONE_F32, y, sizeof y, input.rank, dims),
                          epilogue));
    millstone_filters_free(filters);
}
#define FILTERS(...)                                                                                                   \
    (millstone_filter_options) { __VA_ARGS__ }

static void convolutions(void) {
    const float bias[] = {-10}, biases[] = {10, 20};
    const millstone_tensor image = TENSOR(F32, x, 1, 1, 2, 3), line = TENSOR(F32, x, 1, 1, 6);
    const millstone_tensor pair = TENSOR(F32, ones, 1, 1, 2);
    millstone_step steps[] = {{.kind = MILLSTONE_ADD, .operand = VECTOR(F32, bias)}, {.kind = MILLSTONE_RELU}};
    const millstone_product_options epilogue = {.steps = steps, .step_count = 2};
    convolve(TENSOR(F32, ones, 1, 1, 2, 2), FILTERS(.window.before = {0, 1}), image, &epilogue);
    EQUAL(y, 0, 2, 6, 0);
    convolve(pair, FILTERS(.window = {.strides = {2}, .dilations = {3}, .after = {2}}), line, NULL);
    EQUAL(y, 5, 9, 5, 0);
    convolve(pair, FILTERS(.window.padding = MILLSTONE_PAD_SAME_LOWER), line, NULL);
    EQUAL(y, 1, 3, 5, 7, 9, 11, 0);
    convolve(TENSOR(F32, ones, 1, 1, 3, 3),
             FILTERS(.kind = MILLSTONE_WINOGRAD, .window.padding = MILLSTONE_PAD_SAME_UPPER), image, NULL);
    EQUAL(y, 12, 21, 16, 12, 21, 16);
    convolve(pair, FILTERS(.kind = MILLSTONE_TRANSPOSED, .window.strides = {2}, .output_padding = {1}),
             TENSOR(F32, x, 1, 1, 2), &(millstone_product_options){.steps = steps, .step_count = 1});
    EQUAL(y, -9, -9, -8, -8, -10, 0);

    // Depthwise in NHWC, with a bias and a residual.
    const millstone_tensor pixels = TENSOR(F32, x, 1, 3, 2);
    steps[0].operand = VECTOR(F32, biases), steps[1] = (millstone_step){.kind = MILLSTONE_ADD, .operand = pixels};
    convolve(TENSOR(F32, x, 2, 1, 1), FILTERS(.groups = 2, .window.channels = MILLSTONE_CHANNELS_LAST), pixels,
             &epilogue);
    EQUAL(y, 12, 26, 16, 32, 20, 38);

    const int8_t bytes[] = {2, -3};
    const int32_t integer_bias[] = {7};
    const millstone_tensor integers = TENSOR(I8, bytes, 1, 1, 2);
    convolve(integers,
             FILTERS(.quantization.scales = MATRIX(F32, biases, 1, 1), .integer_bias = VECTOR(I32, integer_bias)),
             integers, NULL);
    EQUAL(y, 200, 0);
}

static void bad_convolutions(void) {
    millstone_filters *filters;
    size_t dims[4];
    const millstone_tensor pair = TENSOR(F32, ones, 1, 1, 2), line = TENSOR(F32, x, 1, 1, 6);
    REFUSED(INVALID_ARGUMENT, "3 or 4", millstone_pack_filters(VECTOR(F32, ones), NULL, &filters));
    REFUSED(INVALID_ARGUMENT, "filter_kind", millstone_pack_filters(pair, &FILTERS(.kind = 3), &filters));
    REFUSED(INVALID_ARGUMENT, "channels", millstone_pack_filters(pair, &FILTERS(.window.channels = 2), &filters));
    REFUSED(INVALID_ARGUMENT, "padding", millstone_pack_filters(pair, &FILTERS(.window.padding = 3), &filters));
    REFUSED(INVALID_ARGUMENT, "transposed", millstone_pack_filters(pair, &FILTERS(.output_padding = {1}), &filters));
    REFUSED(INVALID_ARGUMENT, "8-bit", millstone_pack_filters(pair, &FILTERS(.quantization.scales = pair), &filters));
    REFUSED(NULL_POINTER, "`filters`", millstone_convolve(NULL, line, filters, TENSOR(F32, y, 1, 1, 5), NULL));
    OK(millstone_pack_filters(pair, NULL, &filters));
    REFUSED(SIZE_MISMATCH, "", millstone_convolve(NULL, line, filters, TENSOR(F32, y, 1, 1, 6), NULL));
    REFUSED(INVALID_ARGUMENT, "window spans 2", millstone_convolved_dims(filters, DIMS(1, 1, 1), dims));
    REFUSED(INVALID_ARGUMENT, "the most is 4", millstone_convolved_dims(filters, DIMS(1, 1, 1, 1, 1), dims));
    REFUSED(NULL_POINTER, "`output`", millstone_convolved_dims(filters, DIMS(1, 1, 6), NULL));
    millstone_filters_free(filters);
}

static void pool(millstone_pooling_options options) {
    size_t dims[3];
    memset(y, 0, sizeof y);
    OK(millstone_pooled_dims(&options, DIMS(1, 1, 5), dims));
    OK(millstone_pool(NULL, TENSOR(F32, x, 1, 1, 5), millstone_dense(MILLSTONE_F32, y, sizeof y, 3, dims), &options));
}
#define POOL(...) pool((millstone_pooling_options){__VA_ARGS__})

static void poolings(void) {
    POOL(.size = {2}, .window.strides = {2});
    EQUAL(y, 2, 4, 0);
    POOL(.size = {2}, .window.strides = {2}, .ceil_mode = 1);
    EQUAL(y, 2, 4, 5, 0);
    POOL(.kind = MILLSTONE_POOL_AVERAGE, .size = {2}, .window = {.strides = {2}, .before = {1}});
    EQUAL(y, 1, 2.5, 4.5, 0);
    POOL(.kind = MILLSTONE_POOL_AVERAGE, .size = {2}, .window = {.strides = {2}, .before = {1}}, .count_padding = 1);
    EQUAL(y, 0.5, 2.5, 4.5, 0);
    POOL(.kind = MILLSTONE_POOL_AVERAGE);
    NEAR(y, 3, 0);

    const int8_t bytes[] = {-5, -2, -9, -3};
    int8_t greatest[1];
    size_t dims[4];
    OK(millstone_pool(NULL, TENSOR(I8, bytes, 1, 1, 2, 2), TENSOR(I8, greatest, 1, 1, 1, 1), NULL));
    EQUAL(greatest, -2);
    REFUSED(UNSUPPORTED, "`y`", millstone_pool(NULL, TENSOR(I8, bytes, 1, 1, 4), TENSOR(F32, y, 1, 1, 1), NULL));
    REFUSED(INVALID_ARGUMENT, "pooling_kind",
            millstone_pooled_dims(&(millstone_pooling_options){.kind = 2}, DIMS(1, 1, 5), dims));
    REFUSED(NULL_POINTER, "`input`", millstone_pooled_dims(NULL, 4, NULL, dims));
}

void test_images(void) {
    convolutions();
    bad_convolutions();
    poolings();
}
