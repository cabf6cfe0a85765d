// Each way to pack weights, seen through the rows that come back out.
#include "check.h"

static millstone_weights *packed;
static float row[256];

// Checks what `packed` says of itself, reads its last row, and frees it.
static void read_back(const char *format, size_t features, size_t depth) {
    millstone_weights_info info;
    const size_t last[] = {features - 1};
    OK(millstone_describe_weights(packed, &info));
    CHECK(!strcmp(info.format, format) && info.features == features && info.depth == depth);
    CHECK(info.experts == 1 && info.bytes > 0);
    memset(row, 0xFF, sizeof row);
    OK(millstone_read_rows(packed, VECTOR(SIZE, last), MATRIX(F32, row, 1, depth)));
    millstone_weights_free(packed);
}

static void plain_types(void) {
    const float floats[] = {1, 2, 3, 4, 5, 6}, scales[] = {1, 0.5};
    const uint16_t halves[] = {F16_1, F16_3}, brains[] = {BF16_1, BF16_3};
    const uint8_t bytes[] = {0, 0, 10, 255};
    const int32_t zero_points[] = {12};
    const millstone_quantization terms = {VECTOR(F32, scales), VECTOR(I32, zero_points)};
    OK(millstone_pack(millstone_transposed(MATRIX(F32, floats, 2, 3)), &packed));
    read_back("f32", 3, 2);
    EQUAL(row, 3, 6);
    OK(millstone_pack(VECTOR(F16, halves), &packed));
    read_back("f16", 1, 2);
    EQUAL(row, 1, 3);
    OK(millstone_pack(VECTOR(BF16, brains), &packed));
    read_back("bf16", 1, 2);
    EQUAL(row, 1, 3);
    OK(millstone_pack_integers(MATRIX(U8, bytes, 2, 2), &terms, &packed));
    read_back("i8", 2, 2);
    EQUAL(row, -1, 121.5);
    OK(millstone_pack_integers(MATRIX(I8, bytes, 2, 2), NULL, &packed));
    read_back("i8", 2, 2);
    EQUAL(row, 10, -1);

    OK(millstone_pack_transposed_bytes("f32", floats, sizeof floats, 3, 2, &packed));
    read_back("f32", 3, 2);
    EQUAL(row, 3, 6);
    OK(millstone_pack_quantized("i8", VECTOR(BF16, brains), &packed));
    read_back("i8", 1, 2);
    NEAR(row, 42 * 3.0 / 127, 3);

    REFUSED(BUFFER_TOO_SHORT, "24 bytes", millstone_pack_transposed_bytes("f32", floats, 20, 3, 2, &packed));
    REFUSED(UNSUPPORTED, "MILLSTONE_BF16", millstone_pack(VECTOR(U8, bytes), &packed));
    CHECK(packed == NULL);
    REFUSED(NULL_POINTER, "`packed`", millstone_pack(VECTOR(F32, floats), NULL));
    REFUSED(INVALID_ARGUMENT, "has 3 dimensions", millstone_pack(TENSOR(F32, floats, 1, 2, 3), &packed));
    REFUSED(UNSUPPORTED, "MILLSTONE_I8", millstone_pack_integers(VECTOR(F32, floats), NULL, &packed));
    REFUSED(SIZE_MISMATCH, "", millstone_pack_integers(MATRIX(U8, bytes, 4, 1), &terms, &packed));
    // One value that is read 2^56 times.
    millstone_tensor huge = MATRIX(F32, floats, (size_t)1 << 28, (size_t)1 << 28);
    huge.strides[0] = huge.strides[1] = 0;
    REFUSED(OUT_OF_MEMORY, "cannot allocate", millstone_pack(huge, &packed));
}

static void file_formats(void) {
    // After a byte that spoils the alignment: a Q8_0 block with a scale of 2.
    const uint8_t file[35] = {0, F16_2 & 0xFF, F16_2 >> 8, 1, 0xFD}, *block = file + 1;
    OK(millstone_pack_bytes("Q8_0", block, 34, 1, 32, &packed));
    read_back("q8_0", 1, 32);
    EQUAL(row, 2, -6, 0);
    OK(millstone_pack_gguf(8, block, 34, 1, 32, &packed));
    read_back("q8_0", 1, 32);
    EQUAL(row, 2, -6, 0);

    static const uint8_t zeros[1024];
    const struct {
        uint32_t type;
        const char *name;
        size_t bytes;
    } formats[] = {
        {0, "f32", 1024},  {1, "f16", 512},     {2, "q4_0", 144},   {3, "q4_1", 160},  {6, "q5_0", 176},
        {7, "q5_1", 192},  {10, "q2_k", 84},    {11, "q3_k", 110},  {12, "q4_k", 144}, {13, "q5_k", 176},
        {14, "q6_k", 210}, {20, "iq4_nl", 144}, {24, "i8", 256},    {30, "bf16", 512}, {23, "iq4_xs", 136},
        {34, "tq1_0", 54}, {35, "tq2_0", 66},   {39, "mxfp4", 136}, {19, "iq1_s", 50}, {29, "iq1_m", 56},
        {16, "iq2_xxs", 66}, {17, "iq2_xs", 74}, {22, "iq2_s", 82}, {18, "iq3_xxs", 98}, {21, "iq3_s", 110},
        {40, "nvfp4", 144}, {41, "q1_0", 36}, {42, "q2_0", 72},
    };
    for (size_t i = 0; i < COUNT(formats); i++) {
        OK(millstone_pack_gguf(formats[i].type, zeros, formats[i].bytes, 1, 256, &packed));
        read_back(formats[i].name, 1, 256);
        CHECK(row[0] == 0 && row[255] == 0);
    }

    REFUSED(BUFFER_TOO_SHORT, "take 34 bytes", millstone_pack_bytes("q8_0", block, 33, 1, 32, &packed));
    REFUSED(SIZE_MISMATCH, "expected 34", millstone_pack_bytes("q8_0", file, 35, 1, 32, &packed));
    REFUSED(INVALID_ARGUMENT, "no multiple of 32", millstone_pack_bytes("q8_0", block, 34, 1, 31, &packed));
    REFUSED(INVALID_ARGUMENT, "did you mean `q8_0`", millstone_pack_bytes("q80_0", block, 34, 1, 32, &packed));
    REFUSED(INVALID_ARGUMENT, "UTF-8", millstone_pack_bytes("\xFF", block, 34, 1, 32, &packed));
    REFUSED(NULL_POINTER, "`format`", millstone_pack_bytes(NULL, block, 34, 1, 32, &packed));
    REFUSED(NULL_POINTER, "`data`", millstone_pack_gguf(8, NULL, 34, 1, 32, &packed));
    REFUSED(UNSUPPORTED, "GGUF type 1000", millstone_pack_gguf(1000, block, 34, 1, 32, &packed));
}

static void scaled_formats(void) {
    const uint8_t quants[16] = {0xF3}, zero_point[] = {11}, codes[] = {0x38, 0xC0};
    const float half[] = {0.5}, one[] = {1};
    const uint16_t two[] = {F16_2}, three[] = {BF16_3};
    millstone_nbits nbits = {.features = 1, .depth = 32, .bits = 4, .block_size = 32};
    nbits.quants = TENSOR(U8, quants, 1, 1, 16), nbits.scales = VECTOR(F32, half);
    OK(millstone_pack_nbits(&nbits, &packed));
    read_back("nbits4", 1, 32);
    EQUAL(row, -2.5, 3.5, -4);
    nbits.scales = VECTOR(F16, two), nbits.zero_points = VECTOR(U8, zero_point);
    OK(millstone_pack_nbits(&nbits, &packed));
    read_back("nbits4z", 1, 32);
    EQUAL(row, -16, 8, -22);
    nbits.scales = VECTOR(F32, half), nbits.zero_points = VECTOR(F32, one);
    OK(millstone_pack_nbits(&nbits, &packed));
    read_back("nbits4z", 1, 32);
    EQUAL(row, 1, 7, -0.5);
    REFUSED(INVALID_ARGUMENT, "bits", millstone_pack_nbits((nbits.bits = 3, &nbits), &packed));
    REFUSED(NULL_POINTER, "`weights`", millstone_pack_nbits(NULL, &packed));

    OK(millstone_pack_fp8(VECTOR(U8, codes), VECTOR(BF16, three), 1, 2, &packed));
    read_back("fp8", 1, 2);
    EQUAL(row, 3, -6);
    REFUSED(SIZE_MISMATCH, "", millstone_pack_fp8(MATRIX(U8, codes, 2, 1), VECTOR(F32, one), 1, 1, &packed));
}

static void quantising(void) {
    const float weights[32] = {127, 0.5, 1.5, 2.5, -0.5};
    const size_t past_the_end[] = {1};
    millstone_weights_info info;
    OK(millstone_pack_quantized("q8_0", VECTOR(F32, weights), &packed));
    REFUSED(INVALID_ARGUMENT, "no row 1",
            millstone_read_rows(packed, VECTOR(SIZE, past_the_end), MATRIX(F32, row, 1, 32)));
    REFUSED(NULL_POINTER, "`weights`", millstone_read_rows(NULL, VECTOR(SIZE, past_the_end), VECTOR(F32, row)));
    REFUSED(NULL_POINTER, "`info`", millstone_describe_weights(packed, NULL));
    REFUSED(NULL_POINTER, "`weights`", millstone_describe_weights(NULL, &info));
    read_back("q8_0", 1, 32);
    EQUAL(row, 127, 1, 2, 3, -1);
    REFUSED(INVALID_ARGUMENT, "q4_0", millstone_pack_quantized("f16", VECTOR(F32, weights), &packed));
}

void test_packing(void) {
    plain_types();
    file_formats();
    scaled_formats();
    quantising();
}
