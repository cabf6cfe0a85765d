// Saving weights and filters, and borrowing them back.
#include "check.h"

static uint8_t memory[8192];

// The first 64-byte boundary in `memory`.
static uint8_t *aligned(void) { return memory + -(uintptr_t)memory % 64; }

static void weights(void) {
    const int8_t w[] = {1, 2, 3, 4, 5, 6};
    const float x[] = {1, 10, 100};
    float y[2];
    uint8_t *record = aligned();
    millstone_weights *packed, *borrowed, *copy;
    millstone_filters *filters;
    size_t bytes;
    OK(millstone_pack_integers(MATRIX(I8, w, 2, 3), NULL, &packed));
    OK(millstone_saved_weights_bytes(packed, &bytes));
    CHECK(bytes % 64 == 0 && bytes < sizeof memory - 128);
    REFUSED(BUFFER_TOO_SHORT, "record takes", millstone_save_weights(packed, record, bytes - 1));
    CHECK(record[0] == 0);
    REFUSED(NULL_POINTER, "`record`", millstone_save_weights(packed, NULL, bytes));
    OK(millstone_save_weights(packed, record + 1, bytes));
    OK(millstone_verify_weights(record + 1, bytes));
    REFUSED(MISALIGNED, "64-byte", millstone_borrow_weights(record + 1, bytes, &borrowed));
    OK(millstone_save_weights(packed, record, bytes));
    millstone_weights_free(packed);

    REFUSED(BUFFER_TOO_SHORT, "cut off", millstone_borrow_weights(record, bytes - 64, &borrowed));
    CHECK(borrowed == NULL);
    REFUSED(SIZE_MISMATCH, "ends after", millstone_borrow_weights(record, bytes + 64, &borrowed));
    REFUSED(INVALID_ARGUMENT, "holds weights", millstone_borrow_filters(record, bytes, &filters));
    REFUSED(NULL_POINTER, "`record`", millstone_borrow_weights(NULL, bytes, &borrowed));
    record[8]++;
    REFUSED(UNSUPPORTED, "version 2", millstone_borrow_weights(record, bytes, &borrowed));
    record[8]--, record[100]++;
    REFUSED(DAMAGED, "damaged header", millstone_borrow_weights(record, bytes, &borrowed));
    record[100]--, record[300]++;
    REFUSED(DAMAGED, "damaged payload", millstone_verify_weights(record, bytes));
    record[300]--;

    OK(millstone_borrow_weights(record, bytes, &borrowed));
    OK(millstone_linear(NULL, MATRIX(F32, x, 1, 3), borrowed, MATRIX(F32, y, 1, 2), NULL));
    EQUAL(y, 321, 654);
    OK(millstone_copy_weights(borrowed, &copy));
    millstone_weights_free(borrowed);
    memset(memory, 0, sizeof memory);
    memset(y, 0, sizeof y);
    OK(millstone_linear(NULL, MATRIX(F32, x, 1, 3), copy, MATRIX(F32, y, 1, 2), NULL));
    EQUAL(y, 321, 654);
    millstone_weights_free(copy);
}

static void filters(void) {
    const float w[] = {1, 10}, x[] = {1, 2, 3, 4};
    float y[2];
    uint8_t *record = aligned();
    const millstone_filter_options options = {.window.strides = {2}};
    millstone_filters *packed, *borrowed, *copy;
    size_t bytes;
    OK(millstone_pack_filters(TENSOR(F32, w, 1, 1, 2), &options, &packed));
    OK(millstone_saved_filters_bytes(packed, &bytes));
    OK(millstone_save_filters(packed, record, sizeof memory - 64));
    millstone_filters_free(packed);
    OK(millstone_verify_filters(record, bytes));
    REFUSED(INVALID_ARGUMENT, "holds filters", millstone_verify_weights(record, bytes));

    OK(millstone_borrow_filters(record, bytes, &borrowed));
    OK(millstone_convolve(NULL, TENSOR(F32, x, 1, 1, 4), borrowed, TENSOR(F32, y, 1, 1, 2), NULL));
    EQUAL(y, 21, 43);
    OK(millstone_copy_filters(borrowed, &copy));
    millstone_filters_free(borrowed);
    memset(memory, 0, sizeof memory);
    memset(y, 0, sizeof y);
    OK(millstone_convolve(NULL, TENSOR(F32, x, 1, 1, 4), copy, TENSOR(F32, y, 1, 1, 2), NULL));
    EQUAL(y, 21, 43);
    millstone_filters_free(copy);
}

void test_saved(void) {
    weights();
    filters();
}
