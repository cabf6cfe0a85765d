// Times libmillstone_blas.so beside OpenBLAS on seeded shapes, and checks that they agree.
// Usage: compare MILLSTONE.so OPENBLAS.so [SEED [FAMILY]]
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { ROW_MAJOR = 101, NO_TRANS = 111, ROUNDS = 5, MOST_ELEMENTS = 1 << 23 };

typedef struct {
    const char *name;
    int shapes, low[3], high[3];  // of m, n and k; n = 1 is a GEMV
} Family;

static const Family FAMILIES[] = {
    {"4x4x4", 1, {4, 4, 4}, {4, 4, 4}},
    {"tiny", 6, {2, 2, 2}, {48, 48, 48}},
    {"few-rows", 2, {2, 128, 128}, {24, 2048, 2048}},
    {"few-cols", 2, {128, 2, 128}, {2048, 24, 2048}},
    {"shallow", 2, {128, 128, 2}, {1024, 1024, 24}},
    {"square", 4, {64, 0, 0}, {1024, 0, 0}},
    {"gemv", 6, {8, 1, 8}, {2800, 1, 2800}},
};

typedef struct {
    int wide, trans_a, trans_b, m, n, k;
    double alpha, beta;
} Call;

static char *a, *b, *c[2];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int log_uniform(int low, int high) { return lround(low * pow((double)high / low, drand48())); }

#define TIMER(name, real, prefix)                                                                                   \
    static double name(void *library, Call p, void *out, long times) {                                              \
        void (*gemm)(int, int, int, int, int, int, real, void *, int, void *, int, real, void *, int) =             \
            dlsym(library, "cblas_" prefix "gemm");                                                                 \
        void (*gemv)(int, int, int, int, real, void *, int, void *, int, real, void *, int) =                       \
            dlsym(library, "cblas_" prefix "gemv");                                                                 \
        const int lda = p.trans_a ? p.m : p.k, ldb = p.trans_b ? p.k : p.n, rows = p.trans_a ? p.k : p.m;           \
        const double start = now();                                                                                 \
        for (long i = 0; i < times; i++)                                                                            \
            if (p.n == 1) gemv(ROW_MAJOR, NO_TRANS + p.trans_a, rows, lda, p.alpha, a, lda, b, 1, p.beta, out, 1);  \
            else                                                                                                    \
                gemm(ROW_MAJOR, NO_TRANS + p.trans_a, NO_TRANS + p.trans_b, p.m, p.n, p.k, p.alpha, a, lda, b, ldb, \
                     p.beta, out, p.n);                                                                             \
        return (now() - start) / times;                                                                             \
    }
TIMER(time_f32, float, "s")
TIMER(time_f64, double, "d")

static double element(const char *matrix, int wide, long index) {
    return wide ? ((const double *)matrix)[index] : ((const float *)matrix)[index];
}

// OpenBLAS's time over millstone's: each one's best of several turns.
static double race(void *libraries[2], Call p, int threaded, double best[2]) {
    double (*timer)(void *, Call, void *, long) = p.wide ? time_f64 : time_f32;
    for (int who = 0; who < 2; who++) {
        memcpy(c[who], b, (size_t)p.m * p.n * sizeof(double));
        timer(libraries[who], p, c[who], 1);
    }
    for (long i = 0; i < (long)p.m * p.n; i++)
        if (!(fabs(element(c[0], p.wide, i) - element(c[1], p.wide, i)) <= p.k * (p.wide ? 1e-14 : 1e-5))) {
            fprintf(stderr, "the answers differ\n");
            exit(1);
        }
    const long times = 1 + 5e-4 / timer(libraries[1], p, c[1], 3);
    best[0] = best[1] = INFINITY;
    for (int turn = 0; turn < 2; turn++)
        for (int who = 0; who < 2; who++) {
            if (threaded) usleep(3000);  // until the other's threads have stopped spinning
            for (int round = 0; round < ROUNDS; round++) best[who] = fmin(best[who], timer(libraries[who], p, c[who], times));
        }
    return best[1] / best[0];
}

int main(int argc, char **argv) {
    void *libraries[2];
    for (int who = 0; who < 2; who++)
        if (argc < 3 || !(libraries[who] = dlopen(argv[1 + who], RTLD_NOW))) return fprintf(stderr, "%s\n", dlerror()), 2;
    const int threaded = ((int (*)(void))dlsym(libraries[1], "openblas_get_num_threads"))() > 1;
    a = malloc(MOST_ELEMENTS * sizeof(double)), b = malloc(MOST_ELEMENTS * sizeof(double));
    c[0] = malloc(MOST_ELEMENTS * sizeof(double)), c[1] = c[0] + MOST_ELEMENTS * sizeof(double) / 2;

    double logs = 0, worst = INFINITY, cases = 0, under = 0;
    printf("%-38s OpenBLAS's time over millstone's (and millstone's Gop/s), for NN, NT, TN and TT\n", "");
    for (int wide = 0; wide < 2; wide++) {
        for (long i = 0; i < MOST_ELEMENTS; i++)
            if (wide) ((double *)a)[i] = drand48() - 0.5, ((double *)b)[i] = drand48() - 0.5;
            else ((float *)a)[i] = drand48() - 0.5, ((float *)b)[i] = drand48() - 0.5;
        for (const Family *family = FAMILIES; family < FAMILIES + sizeof FAMILIES / sizeof *FAMILIES; family++) {
            if (argc > 4 && !strstr(argv[4], family->name)) continue;
            srand48((argc > 3 ? atol(argv[3]) : time(NULL)) * 100 + (family - FAMILIES) * 2 + wide);
            for (int shape = 0; shape < family->shapes; shape++) {
                int size[3];
                for (int side = 0; side < 3; side++)
                    size[side] = family->low[side] ? log_uniform(family->low[side], family->high[side]) : size[0];
                const double alpha = shape % 4 == 3 ? 0.7 : 1, beta = shape % 4 == 3 ? 0.3 : shape % 4 == 1;
                printf("%-8s f%d %4d %4d %4d  %.1f %.1f ", family->name, 32 << wide, size[0], size[1], size[2], alpha, beta);
                for (int form = 0; form < 4; form += size[1] == 1 ? 2 : 1) {
                    const Call call = {wide, form / 2, form % 2, size[0], size[1], size[2], alpha, beta};
                    double best[2];
                    const double ratio = race(libraries, call, threaded, best);
                    printf("  %5.2fx (%5.1f)", ratio, 2e-9 * size[0] * size[1] * size[2] / best[0]);
                    logs += log(ratio), worst = fmin(worst, ratio), cases++, under += ratio < 0.9;
                }
                puts("");
            }
        }
    }
    printf("%.2fx OpenBLAS, worst %.2fx, %.0f of %.0f cases under 0.9x\n", exp(logs / cases), worst, under, cases);
}
