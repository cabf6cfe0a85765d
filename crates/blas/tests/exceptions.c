// A product raises the floating-point exceptions that its sums deserve, and no others.
#define _GNU_SOURCE
#include <assert.h>
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "millstone_blas.h"

enum { ROW_MAJOR = 101, NO_TRANS = 111, LARGE = 203, WATCHED = FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO };

void cblas_sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int, float, float *, int);
void cblas_dgemm(int, int, int, int, int, int, double, const double *, int, const double *, int, double, double *, int);
void cblas_sgemv(int, int, int, int, float, const float *, int, const float *, int, float, float *, int);
void cblas_dgemv(int, int, int, int, double, const double *, int, const double *, int, double, double *, int);

typedef enum { SGEMM, DGEMM, SGEMV, DGEMV, BATCH, SBGEMM, ROUTINES } Routine;

typedef struct {
    Routine routine;
    int m, n, k, trans_a, trans_b;
} Call;

// Each matrix is all ones, but for its first and last elements.
typedef struct {
    const char *name;
    int flags;
    double alpha, beta, a[2], b[2], c[2];
} Case;

// Stands for the largest finite value of the routine's type.
#define MOST 1e38
#define ONES {1, 1}

static const Case CASES[] = {
    {"ones", 0, 1, 0, ONES, ONES, ONES},
    {"an infinity in A", 0, 1, 0, {INFINITY, 1}, ONES, ONES},
    {"an infinity in B", 0, 1, 1, ONES, {1, -INFINITY}, ONES},
    {"infinities in all, scaled", 0, 0.5, 3, {1, INFINITY}, {INFINITY, 1}, {INFINITY, INFINITY}},
    {"an infinite alpha", 0, INFINITY, 0, ONES, ONES, ONES},
    {"an infinite beta", 0, 2, INFINITY, ONES, ONES, ONES},
    {"an infinity and a NaN", 0, 1, 0, {NAN, INFINITY}, ONES, ONES},
    {"an infinity, and a NaN in C", 0, 1, 1, {1, INFINITY}, ONES, {NAN, 1}},
    {"what is not read", 0, 0, 0, {INFINITY, 1}, {0, 0}, {INFINITY, NAN}},
    {"the largest value", 0, 0.5, 0, {1, MOST}, ONES, ONES},
    {"infinity times zero, first", FE_INVALID, 1, 0, {INFINITY, 1}, {0, 1}, ONES},
    {"infinity times zero, last", FE_INVALID, 1, 0, {1, INFINITY}, {1, 0}, ONES},
    {"infinity less infinity", FE_INVALID, 1, 1, {1, INFINITY}, ONES, {1, -INFINITY}},
    {"an overflow, first", FE_OVERFLOW, 1, 0, {MOST, 1}, {MOST, 1}, ONES},
    {"an overflow, last", FE_OVERFLOW, 1, 0, {1, MOST}, {1, MOST}, ONES},
    {"an overflow by alpha", FE_OVERFLOW, 4, 0, {1, MOST}, ONES, ONES},
};

static double a[LARGE * LARGE], b[LARGE * LARGE], c[LARGE * LARGE];

static void put(void *matrix, int bytes, int index, double value) {
    const float single = value == MOST ? FLT_MAX : value;
    if (bytes == 8) ((double *)matrix)[index] = value == MOST ? DBL_MAX : value;
    else memcpy((char *)matrix + index * bytes, (const char *)&single + 4 - bytes, bytes);
}

static void fill(void *matrix, int bytes, int count, const double ends[2]) {
    for (int i = 0; i < count; i++) put(matrix, bytes, i, 1);
    put(matrix, bytes, 0, ends[0]);
    if (ends[1] != 1) put(matrix, bytes, count - 1, ends[1]);
}

// The flags after the call, which starts with those in `before`.
static int flags_after(Call call, Case values, int before) {
    const int m = call.m, n = call.n, k = call.k, ta = NO_TRANS + call.trans_a, tb = NO_TRANS + call.trans_b;
    const int lda = call.trans_a ? m : k, ldb = call.trans_b ? k : n, rows = call.trans_a ? k : m;
    const int bytes = call.routine == DGEMM || call.routine == DGEMV ? 8 : 4, narrow = call.routine == SBGEMM ? 2 : bytes;
    const double alpha = values.alpha, beta = values.beta;
    void *x = a, *w = b, *y = c;
    fill(x, narrow, m * k, values.a), fill(w, narrow, k * n, values.b), fill(y, bytes, m * n, values.c);
    feclearexcept(FE_ALL_EXCEPT), feraiseexcept(before);
    switch (call.routine) {
    case SGEMM: cblas_sgemm(ROW_MAJOR, ta, tb, m, n, k, alpha, x, lda, w, ldb, beta, y, n); break;
    case DGEMM: cblas_dgemm(ROW_MAJOR, ta, tb, m, n, k, alpha, x, lda, w, ldb, beta, y, n); break;
    case SGEMV: cblas_sgemv(ROW_MAJOR, ta, rows, lda, alpha, x, lda, w, 1, beta, y, 1); break;
    case DGEMV: cblas_dgemv(ROW_MAJOR, ta, rows, lda, alpha, x, lda, w, 1, beta, y, 1); break;
    case BATCH: cblas_sgemm_batch_strided(ROW_MAJOR, ta, tb, m, n, k, alpha, x, lda, 0, w, ldb, 0, beta, y, n, 0, 1); break;
    default: cblas_sbgemm(ROW_MAJOR, ta, tb, m, n, k, alpha, x, lda, w, ldb, beta, y, n);
    }
    return fetestexcept(WATCHED);
}

static void check_cases(Call call) {
    for (const Case *values = CASES; values < CASES + sizeof CASES / sizeof *CASES; values++) {
        // Where an infinite sum meets a NaN in C, the output cannot show that C was not the opposite infinity.
        if (isnan(values->c[0]) && call.m == 1) continue;
        const int found = flags_after(call, *values, 0);
        // The instructions that multiply bf16 raise nothing.
        if (found == values->flags || (call.routine == SBGEMM && !found)) continue;
        printf("%s: flags %#x, not %#x, from routine %d on %d x %d x %d, transposes %d%d\n", values->name, found,
               values->flags, call.routine, call.m, call.n, call.k, call.trans_a, call.trans_b);
        exit(1);
    }
}

// The cases run in turn, so each also meets the infinities that the ones before left in scratch.
static void each_shape_raises_just_what_it_deserves(void) {
    static const int sides[] = {1, 2, 3, 5, 7, 15, 21, 70, 131}, depths[] = {2, 15, 90};
    for (Routine routine = 0; routine < ROUTINES; routine++)
        for (int shape = 0; shape < 9 * 9 * 3; shape++)
            for (int form = 0; form < 4; form++) {
                const Call call = {routine, sides[shape % 9], sides[shape / 9 % 9], depths[shape / 81], form % 2, form / 2};
                if (call.n == 1 || (routine != SGEMV && routine != DGEMV)) check_cases(call);
            }
}

static const Call TINY = {SGEMM, 3, 3, 3, 0, 0}, SHARED = {SGEMM, LARGE, LARGE, LARGE, 0, 1};

static void the_callers_flags_stay_set(void) {
    for (int index = 0; index < 2; index++) {
        assert(flags_after(TINY, CASES[index], WATCHED) == WATCHED);
        assert(flags_after(SHARED, CASES[index], WATCHED) == WATCHED);
        assert(flags_after(SHARED, CASES[index], FE_OVERFLOW) == FE_OVERFLOW);
    }
}

static void only_deserved_exceptions_trap(Call call, Case values) {
    int status;
    if (fork() == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        feclearexcept(FE_ALL_EXCEPT), feenableexcept(WATCHED);
        _exit(flags_after(call, values, 0) || fegetexcept() != WATCHED);
    }
    assert(wait(&status) > 0 && (values.flags ? WTERMSIG(status) == SIGFPE : status == 0));
}

static void workers_round_as_the_caller_does(void) {
    float *x = (float *)a, *y = (float *)c;
    for (int i = 0; i < LARGE * LARGE; i++) x[i] = 1 + FLT_EPSILON;
    fesetround(FE_UPWARD);
    for (int round = 0; round < 20; round++) {
        cblas_sgemm(ROW_MAJOR, NO_TRANS, NO_TRANS, LARGE, LARGE, LARGE, 1, x, LARGE, x, LARGE, 0, y, LARGE);
        for (int i = 0; i < LARGE * LARGE; i++) assert(y[i] == y[0]);
    }
    fesetround(FE_TONEAREST);
}

int main(void) {
    each_shape_raises_just_what_it_deserves();
    // The last outputs are a worker's, unless it is slow to wake.
    for (int round = 0; round < 5; round++) check_cases(SHARED);
    the_callers_flags_stay_set();
    workers_round_as_the_caller_does();

    feclearexcept(FE_ALL_EXCEPT);
    if (feenableexcept(WATCHED) < 0) return puts("SKIPPED floating-point traps: this CPU has none") < 0;
    fedisableexcept(WATCHED);
    for (size_t index = 0; index < sizeof CASES / sizeof *CASES; index++)
        only_deserved_exceptions_trap(TINY, CASES[index]), only_deserved_exceptions_trap(SHARED, CASES[index]);
}
