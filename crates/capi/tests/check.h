// What the tests share. Macros take arrays, and know their sizes.
#ifndef CHECK_H
#define CHECK_H

#include <math.h>
#include <millstone.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define VECTOR(type, array) millstone_vector(MILLSTONE_##type, array, sizeof array, COUNT(array))
#define MATRIX(type, array, rows, cols) millstone_matrix(MILLSTONE_##type, array, sizeof array, rows, cols)
#define DIMS(...) COUNT(((size_t[]){__VA_ARGS__})), (size_t[]){__VA_ARGS__}
#define TENSOR(type, array, ...) millstone_dense(MILLSTONE_##type, array, sizeof array, DIMS(__VA_ARGS__))

// Small integers as binary16 and bfloat16.
enum { F16_1 = 0x3C00, F16_2 = 0x4000, F16_3 = 0x4200, BF16_1 = 0x3F80, BF16_2 = 0x4000, BF16_3 = 0x4040 };

void check(int holds, const char *what, const char *file, int line);

#define CHECK(condition) check((condition) != 0, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == MILLSTONE_OK)

// The call has this status, and its message holds this text.
#define REFUSED(status, text, call) CHECK((call) == MILLSTONE_##status && strstr(millstone_last_error(), text))

// The array starts with these values, give or take a relative error.
#define CLOSE(error, array, ...)                                                                                       \
    do {                                                                                                               \
        const double wanted[] = {__VA_ARGS__};                                                                         \
        for (size_t at = 0; at < COUNT(wanted); at++)                                                                  \
            check(fabs((array)[at] - wanted[at]) <= (error) * fabs(wanted[at]), #array " is " #__VA_ARGS__, __FILE__,  \
                  __LINE__);                                                                                           \
    } while (0)
#define EQUAL(array, ...) CLOSE(0, array, __VA_ARGS__)
#define NEAR(array, ...) CLOSE(1e-5, array, __VA_ARGS__)

// The status of a call that these bytes spell out, or MILLSTONE_INTERNAL_ERROR if it wrote although it was refused.
millstone_status random_call(const uint8_t *bytes, size_t count);

void test_processes(void);
void test_arguments(void);
void test_packing(void);
void test_products(void);
void test_routines(void);
void test_attention(void);
void test_recurrence(void);
void test_images(void);
void test_saved(void);
void test_threads(void);
void test_dispatch(const char *marked_blas);

#endif
