// What netlib's testers leave out: bf16, batches and error handlers.
#include <assert.h>
#include <dirent.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "millstone_blas.h"

enum { ROW_MAJOR = 101, COL_MAJOR, NO_TRANS = 111, TRANS, ELEMENTS = 5000 };

void cblas_sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int, float, float *, int);
void cblas_sgemv(int, int, int, int, float, const float *, int, const float *, int, float, float *, int);

// Small integers, so that every order of summation is exact.
static float a[ELEMENTS], b[ELEMENTS];
static unsigned short a16[ELEMENTS], b16[ELEMENTS];
static int refused_position;

void cblas_xerbla(int position, const char *name, const char *format, ...) {
    assert(strncmp(name, "cblas_", 6) == 0 && format);
    refused_position = position;
}

static int threads_alive(void) {
    int entries = 0;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) entries++;
    closedir(tasks);
    return entries - 2;
}

static void narrow_and_batched_products_equal_plain_ones(void) {
    enum { M = 19, N = 21, K = 33, LD = 40, STRIDE = LD * LD, ITEMS = 3 };
    static float plain[ITEMS * STRIDE], batched[ITEMS * STRIDE], narrow[ITEMS * STRIDE];
    for (int form = 0; form < 32; form++) {
        const int order = ROW_MAJOR + form % 2, ta = NO_TRANS + form / 2 % 2, tb = NO_TRANS + form / 4 % 2;
        const int to_b = form / 8 % 2 * STRIDE, to_c = form / 16 * STRIDE;  // shared inputs, and shared outputs
        memcpy(plain, b, sizeof plain), memcpy(batched, b, sizeof plain), memcpy(narrow, b, sizeof plain);
        for (int item = 0; item < ITEMS; item++)
            cblas_sgemm(order, ta, tb, M, N, K, 2, a + item * STRIDE, LD, b + item * to_b, LD, -1, plain + item * to_c, LD);
        cblas_sgemm_batch_strided(order, ta, tb, M, N, K, 2, a, LD, STRIDE, b, LD, to_b, -1, batched, LD, to_c, ITEMS);
        cblas_sbgemm_batch_strided(order, ta, tb, M, N, K, 2, a16, LD, STRIDE, b16, LD, to_b, -1, narrow, LD, to_c, ITEMS);
        for (int i = 0; i < ITEMS * STRIDE; i++) assert(batched[i] == plain[i] && narrow[i] == plain[i]);
    }
    const double x[] = {1, 2, 3, 4}, y[] = {5, 6, 7, 8};
    double dots[2];
    cblas_dgemm_batch_strided(ROW_MAJOR, NO_TRANS, TRANS, 1, 1, 2, 1, x, 2, 2, y, 2, 2, 0, dots, 1, 1, 2);
    assert(dots[0] == 17 && dots[1] == 53);
}

static void what_is_not_needed_is_not_read(void) {
    float c[] = {1, NAN};
    cblas_sgemm(ROW_MAJOR, NO_TRANS, NO_TRANS, 1, 1, 9, 0, NULL, 9, NULL, 1, 2, c, 1);
    cblas_sbgemm(ROW_MAJOR, NO_TRANS, NO_TRANS, 1, 1, 9, 0, NULL, 9, NULL, 1, 2, c, 1);
    cblas_sgemm(ROW_MAJOR, NO_TRANS, NO_TRANS, 1, 1, 0, 1, NULL, 1, NULL, 1, 0, c + 1, 1);
    cblas_sgemm(ROW_MAJOR, NO_TRANS, NO_TRANS, 0, 0, 5, 1, NULL, 5, NULL, 1, 0, NULL, 1);
    cblas_sgemv(ROW_MAJOR, NO_TRANS, 1, 0, 1, NULL, 1, NULL, 1, 0, c, 1);
    assert(c[0] == 4 && c[1] == 0);
}

static void bad_arguments_reach_the_handler(void) {
    float c = 7;
    cblas_sgemm(ROW_MAJOR, NO_TRANS, NO_TRANS, -1, 1, 1, 1, a, 1, b, 1, 0, &c, 1);
    assert(refused_position == 4);
    cblas_sbgemm(ROW_MAJOR, NO_TRANS, NO_TRANS, 1, 1, 2, 1, a16, 1, b16, 1, 0, &c, 1);
    assert(refused_position == 9);
    cblas_sgemm_batch_strided(COL_MAJOR, NO_TRANS, NO_TRANS, 2, 1, 1, 1, a, 2, 0, b, 1, 0, 0, &c, 1, 0, 1);
    assert(refused_position == 16);
    cblas_sgemm_batch_strided(COL_MAJOR, NO_TRANS, NO_TRANS, 1, 1, 1, 1, a, 1, 0, b, 1, 0, 0, &c, 1, 0, -1);
    assert(refused_position == 18 && c == 7);
}

int main(void) {
    for (int i = 0; i < ELEMENTS; i++) {
        a[i] = i * 7 % 11 - 5, b[i] = i * 5 % 13 - 6;
        memcpy(&a16[i], (char *)&a[i] + 2, 2), memcpy(&b16[i], (char *)&b[i] + 2, 2);
    }

    what_is_not_needed_is_not_read();
    bad_arguments_reach_the_handler();
    narrow_and_batched_products_equal_plain_ones();
    assert(threads_alive() == 1);
    puts("host: passed");
}
