// The ready pool, the host's, and each thread's own message.
#include "check.h"

#include <pthread.h>

enum { SIDE = 200, THREADS = 3 };

// A host's pool that starts only so many of the shares that it is given, each on a new thread.
typedef struct {
    size_t starts, calls;
} Pool;

typedef struct {
    millstone_work work;
    void *job;
    size_t index;
    pthread_t thread;
} Share;

static void *do_share(void *argument) {
    const Share *share = argument;
    share->work(share->job, share->index);
    return NULL;
}

static void run(void *argument, size_t threads, millstone_work work, void *job) {
    Pool *pool = argument;
    Share shares[THREADS];
    const size_t started = threads < pool->starts ? threads : pool->starts;
    pool->calls++;
    CHECK(threads > 1 && threads <= THREADS);
    for (size_t i = 0; i < started; i++) {
        shares[i] = (Share){.work = work, .job = job, .index = i};
        CHECK(!pthread_create(&shares[i].thread, NULL, do_share, &shares[i]));
    }
    for (size_t i = 0; i < started; i++) pthread_join(shares[i].thread, NULL);
}

// Whether a product with beta has the same bits in such a context as in none.
static int agrees(millstone_context_options options) {
    static float a[SIDE * SIDE], c[2][SIDE * SIDE];
    millstone_context *contexts[2] = {NULL};
    const millstone_tensor input = MATRIX(F32, a, SIDE, SIDE);
    for (size_t i = 0; i < COUNT(a); i++) a[i] = c[0][i] = c[1][i] = sinf(i);
    OK(millstone_context_new(&options, &contexts[1]));
    for (int i = 0; i < 2; i++)
        OK(millstone_matmul(contexts[i], input, input, MATRIX(F32, c[i], SIDE, SIDE),
                            &(millstone_product_options){.beta = 1}));
    millstone_context_free(contexts[1]);
    return !memcmp(c[0], c[1], sizeof c[0]) && memcmp(c[0], a, sizeof a);
}

static void *fail_elsewhere(void *unused) {
    CHECK(!strcmp(millstone_last_error(), ""));
    REFUSED(NULL_POINTER, "`visit`", millstone_list_cpus(NULL, NULL));
    return unused;
}

void test_threads(void) {
    CHECK(agrees((millstone_context_options){.threads = 2}));
    CHECK(agrees((millstone_context_options){.threads = MILLSTONE_ALL_THREADS}));
    CHECK(agrees((millstone_context_options){.threads = MILLSTONE_PERFORMANCE_CORES, .pin_workers = 1}));
    for (size_t starts = 0; starts <= THREADS; starts++) {
        Pool pool = {starts, 0};
        CHECK(agrees((millstone_context_options){.threads = THREADS, .run = run, .pool = &pool}) && pool.calls > 0);
    }

    millstone_context *context;
    pthread_t thread;
    REFUSED(INVALID_ARGUMENT, "host's pool", millstone_context_new(&(millstone_context_options){.run = run}, &context));
    CHECK(context == NULL);
    millstone_context_options hosted = {.threads = MILLSTONE_PERFORMANCE_CORES, .run = run, .pin_workers = 1};
    REFUSED(INVALID_ARGUMENT, "host's pool", millstone_context_new(&hosted, &context));
    hosted.threads = 2;
    REFUSED(INVALID_ARGUMENT, "`pin_workers`", millstone_context_new(&hosted, &context));
    REFUSED(NULL_POINTER, "`context`", millstone_context_new(NULL, NULL));
    CHECK(!pthread_create(&thread, NULL, fail_elsewhere, NULL) && !pthread_join(thread, NULL));
    CHECK(!strcmp(millstone_last_error(), "`context` is null"));
}
