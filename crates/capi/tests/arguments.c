// The checks that all functions share.
#include "check.h"

static float a[] = {1, 2, 3, 4}, c[4];

// The product of a tensor and itself transposed.
static millstone_status square(millstone_tensor tensor) {
    return millstone_matmul(NULL, tensor, millstone_transposed(tensor), MATRIX(F32, c, 2, 2), NULL);
}

static void bad_tensors_are_refused(void) {
    const millstone_tensor good = MATRIX(F32, a, 2, 2), absent = {0};
    millstone_tensor bad;
    for (size_t i = 0; i < COUNT(c); i++) c[i] = 7;
    REFUSED(NULL_POINTER, "`a` is absent", square(absent));
    REFUSED(NULL_POINTER, "`a` is null", square((bad = good, bad.data = NULL, bad)));
    REFUSED(MISALIGNED, "4 bytes", square((bad = good, bad.data = (char *)a + 1, bad)));
    REFUSED(BUFFER_TOO_SHORT, "spans 16 bytes, but has 15", square((bad = good, bad.bytes = 15, bad)));
    REFUSED(BUFFER_TOO_SHORT, "spans 20", square((bad = good, bad.strides[0] = -3, bad)));
    REFUSED(INVALID_ARGUMENT, "unknown type 99", square((bad = good, bad.type = 99, bad)));
    REFUSED(INVALID_ARGUMENT, "unknown type 0", square((bad = good, bad.type = 0, bad)));
    REFUSED(UNSUPPORTED, "`a` is MILLSTONE_I32", square(MATRIX(I32, a, 2, 2)));
    REFUSED(INVALID_ARGUMENT, "0 to 8", square((bad = good, bad.rank = 9, bad)));
    REFUSED(INVALID_ARGUMENT, "0 to 8", square(TENSOR(F32, a, 1, 1, 1, 1, 1, 1, 1, 2, 2)));
    REFUSED(INVALID_ARGUMENT, "0 to 8", square(millstone_dense(MILLSTONE_F32, a, sizeof a, 2, NULL)));
    REFUSED(INVALID_ARGUMENT, "overflow", square(MATRIX(F32, a, SIZE_MAX, SIZE_MAX)));
    REFUSED(INVALID_ARGUMENT, "overflow", square((bad = good, bad.strides[0] = PTRDIFF_MIN, bad)));
    REFUSED(SIZE_MISMATCH, "rows of c", square(MATRIX(F32, a, 1, 4)));
    REFUSED(OVERLAP, "`a` overlaps the output `c`", square(MATRIX(F32, c, 2, 2)));
    bad = MATRIX(F32, c, 2, 2), bad.strides[0] = 1;
    REFUSED(OVERLAP, "strides", millstone_matmul(NULL, good, good, bad, NULL));
    REFUSED(BUFFER_TOO_SHORT, "`c`", millstone_matmul(NULL, good, good, MATRIX(F32, c, 2, 3), NULL));
    EQUAL(c, 7, 7, 7, 7);
}

static void unusual_tensors_are_taken(void) {
    millstone_tensor view = MATRIX(F32, a, 2, 2);
    OK(square((view.strides[0] = -2, view)));
    EQUAL(c, 25, 11, 11, 5);
    OK(square((view.strides[0] = 0, view)));
    EQUAL(c, 5, 5, 5, 5);
    OK(square(millstone_matrix(MILLSTONE_F32, NULL, 0, 2, 0)));
    EQUAL(c, 0, 0, 0, 0);

    // An output may touch an input's end, and lie within the bytes that the input does not span.
    float both[] = {1, 2, 0, 0};
    const millstone_tensor first = millstone_vector(MILLSTONE_F32, both, sizeof both, 2);
    OK(millstone_map(NULL, first, millstone_vector(MILLSTONE_F32, both + 2, 8, 2), NULL, 0));
    EQUAL(both, 1, 2, 1, 2);
    REFUSED(OVERLAP, "`x`", millstone_map(NULL, first, millstone_vector(MILLSTONE_F32, both + 1, 8, 2), NULL, 0));
    OK(millstone_matmul(NULL, VECTOR(F32, a), millstone_transposed(VECTOR(F32, a)), MATRIX(F32, c, 1, 1), NULL));
    EQUAL(c, 30);
}

static millstone_status with(millstone_product_options options) {
    return millstone_matmul(NULL, MATRIX(F32, a, 2, 2), MATRIX(F32, a, 2, 2), MATRIX(F32, c, 2, 2), &options);
}
#define WITH(...) with((millstone_product_options){__VA_ARGS__})

static void bad_options_are_refused(void) {
    millstone_step steps[MILLSTONE_MAX_STEPS + 1] = {{0}};
    REFUSED(UNSUPPORTED, "reserved", WITH(.reserved[7] = 1));
    REFUSED(INVALID_ARGUMENT, "2 is not a millstone_precision", WITH(.precision = 2));
    REFUSED(NULL_POINTER, "`steps`", WITH(.step_count = 1));
    REFUSED(INVALID_ARGUMENT, "0 is not a millstone_step_kind", WITH(.steps = steps, .step_count = 1));
    for (size_t i = 0; i < COUNT(steps); i++) steps[i] = (millstone_step){.kind = MILLSTONE_ADD, .a = 1};
    REFUSED(INVALID_ARGUMENT, "the most is 16", WITH(.steps = steps, .step_count = COUNT(steps)));
    OK(WITH(.steps = steps, .step_count = MILLSTONE_MAX_STEPS));
    EQUAL(c, 23, 26, 31, 38);
    steps[0].operand = MATRIX(F32, c, 2, 2);
    REFUSED(OVERLAP, "`operand`", WITH(.steps = steps, .step_count = 1));
    steps[0].operand = VECTOR(F32, a);
    REFUSED(SIZE_MISMATCH, "columns", WITH(.steps = steps, .step_count = 1));
}

// The library's small allocations come through here.
static __thread int allocations;
void *__libc_malloc(size_t bytes);
void *malloc(size_t bytes) { return allocations++, __libc_malloc(bytes); }

static void checks_allocate_only_to_refuse(void) {
    const millstone_step step = {.kind = MILLSTONE_ADD, .operand = TENSOR(F32, a, 1, 2, 2)};
    OK(WITH(.steps = &step, .step_count = 1));
    allocations = 0;
    OK(WITH(.steps = &step, .step_count = 1));
    CHECK(allocations == 0);
    REFUSED(NULL_POINTER, "`steps`", WITH(.step_count = 1));
    CHECK(allocations > 0);
}

static void random_arguments_find_no_bug(void) {
    enum { CALLS = 20000 };
    size_t counts[MILLSTONE_INTERNAL_ERROR + 1] = {0};
    uint64_t state = 1;
    for (int call = 0; call < CALLS && !counts[MILLSTONE_INTERNAL_ERROR]; call++) {
        uint8_t bytes[200];
        for (size_t i = 0; i < COUNT(bytes); i++) bytes[i] = (state = state * 6364136223846793005u + 1) >> 56;
        counts[random_call(bytes, sizeof bytes)]++;
    }
    CHECK(counts[MILLSTONE_INTERNAL_ERROR] == 0);
    CHECK(counts[MILLSTONE_OK] > CALLS / 5);
    for (millstone_status status = 1; status <= MILLSTONE_UNSUPPORTED; status++) CHECK(counts[status] > 0);
}

void test_arguments(void) {
    random_arguments_find_no_bug();
    bad_tensors_are_refused();
    unusual_tensors_are_taken();
    bad_options_are_refused();
    checks_allocate_only_to_refuse();
    millstone_context_free(NULL);
    millstone_weights_free(NULL);
    millstone_filters_free(NULL);
}
