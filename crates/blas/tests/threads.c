// The library's threads, in hosts that limit them, pin their own, and fork.
// With a number as its argument, it only checks that a product has that many threads, none of them pinned.
#define _GNU_SOURCE
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "millstone_blas.h"

enum { ROW_MAJOR = 101, NO_TRANS = 111, SIDE = 200, ELEMENTS = SIDE * SIDE };

void cblas_sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int, float, float *, int);

static float ones[ELEMENTS];
static cpu_set_t all_cpus;
// What a host that asks for two threads gets.
static int two;

static void *large_product(void *unused) {
    float *c = malloc(sizeof ones);
    for (int round = 0; round < 5; round++) {
        cblas_sgemm(ROW_MAJOR, NO_TRANS, NO_TRANS, SIDE, SIDE, SIDE, 1, ones, SIDE, ones, SIDE, 0, c, SIDE);
        for (int i = 0; i < ELEMENTS; i++) assert(c[i] == SIDE);
    }
    free(c);
    return unused;
}

// The caller and the library's workers, each of which must be free to run on several CPUs.
static int threads_alive(void) {
    int threads = 1;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        char path[300], name[20] = "";
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "r");
        if (!file) continue;
        if (fgets(name, sizeof name, file) && !strncmp(name, "millstone-", 10)) {
            cpu_set_t cpus;
            assert(sched_getaffinity(atoi(task->d_name), sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) > 1);
            threads++;
        }
        fclose(file);
    }
    closedir(tasks);
    return threads;
}

static int threads_of_product(void) { return large_product(NULL), threads_alive(); }

// A child that hangs is ended by the alarm.
#define IN_CHILD(condition)                                                                                            \
    do {                                                                                                               \
        int status;                                                                                                    \
        if (fork() == 0) alarm(60), _exit(!(condition));                                                               \
        assert(wait(&status) > 0 && status == 0);                                                                      \
    } while (0)

static int threads_with(char *first, char *second) {
    putenv(first), putenv(second ? second : first);
    return threads_of_product();
}

static void the_limit_of_any_blas_is_kept(void) {
    char *const limits[] = {
        "MILLSTONE_NUM_THREADS=1", "OMP_NUM_THREADS=1", "OMP_NUM_THREADS=1,4", "OMP_THREAD_LIMIT=1",
        "OPENBLAS_NUM_THREADS= 1 ", "OPENBLAS_NUM_THREADS=\"1\"", "OPENBLAS_DEFAULT_NUM_THREADS=1", "GOTO_NUM_THREADS=+1",
        "MKL_NUM_THREADS=1.0", "MKL_DOMAIN_NUM_THREADS=MKL_DOMAIN_ALL=4, MKL_DOMAIN_BLAS=1",
        "MKL_DOMAIN_NUM_THREADS=MKL_DOMAIN_FFT 4 : MKL_DOMAIN_ALL 1", "BLIS_NUM_THREADS=1\r", "BLIS_NT=1",
        "VECLIB_MAXIMUM_THREADS=1", NULL,
    };
    char *const no_limits[] = {
        "MKL_NUM_THREADS=", "MKL_NUM_THREADS=0", "MKL_NUM_THREADS=-1", "MKL_NUM_THREADS=auto",
        "MKL_DOMAIN_NUM_THREADS=MKL_DOMAIN_FFT=1", "OPENBLAS_DEFAULT_NUM_THREADS=1", NULL,
    };
    for (char *const *limit = limits; *limit; limit++) IN_CHILD(threads_with(*limit, NULL) == 1);
    for (char *const *other = no_limits; *other; other++) IN_CHILD(threads_with("OMP_NUM_THREADS=2,1", *other) == two);
    IN_CHILD(threads_with("OMP_NUM_THREADS=2", "MKL_NUM_THREADS=1") == 1);
    IN_CHILD(threads_with("OMP_NUM_THREADS=1", "OPENBLAS_NUM_THREADS=2") == 1);
    IN_CHILD(threads_with("OPENBLAS_NUM_THREADS=2", "GOTO_NUM_THREADS=1") == two);
    IN_CHILD(threads_with("MILLSTONE_NUM_THREADS= 2", "OPENBLAS_NUM_THREADS=1") == two);
    IN_CHILD((millstone_blas_set_num_threads(2), threads_with("MILLSTONE_NUM_THREADS=1", NULL) == two));
    IN_CHILD((millstone_blas_set_num_threads(1), millstone_blas_set_num_threads(0), threads_with("BLIS_NT=2", NULL) == two));
}

static void *product_on_one_cpu(void *unused) {
    cpu_set_t one, after;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert(sched_setaffinity(0, sizeof one, &one) == 0);
    large_product(NULL);
    assert(sched_getaffinity(0, sizeof after, &after) == 0 && CPU_EQUAL(&one, &after));
    return unused;
}

static int a_pinned_first_caller_gets_workers(void) {
    pthread_t caller;
    assert(pthread_create(&caller, NULL, product_on_one_cpu, NULL) == 0 && pthread_join(caller, NULL) == 0);
    return threads_alive() == two;
}

static int a_process_on_one_cpu_has_workers_only_once_it_is_freed(void) {
    product_on_one_cpu(NULL);
    assert(threads_alive() == 1 && sched_setaffinity(0, sizeof all_cpus, &all_cpus) == 0);
    usleep(1000);  // past the interval at which affinity is looked at
    return threads_of_product() == two;
}

static void signals_stay_with_the_host(void) {
    sigset_t set;
    int signal;
    assert(threads_of_product() == two);
    sigemptyset(&set), sigaddset(&set, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    kill(getpid(), SIGUSR1);  // would end the process if a worker took it
    assert(sigwait(&set, &signal) == 0);
}

static atomic_int stop;

static void *products_until_stopped(void *unused) {
    while (!stop) large_product(NULL);
    return unused;
}

static int child_and_grandchild_have_workers(void) {
    assert(threads_of_product() == two);
    IN_CHILD(threads_of_product() == two);
    return 1;
}

// The first fork comes while the callers are still setting the library up, if they are its first.
static int callers_with_small_stacks_overlap_and_fork(int delay) {
    pthread_t callers[3];
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, sysconf(_SC_THREAD_STACK_MIN) + (48 << 10));
    for (int i = 0; i < 3; i++) assert(pthread_create(&callers[i], &small, products_until_stopped, NULL) == 0);
    usleep(delay);
    for (int round = 0; round < 2; round++) IN_CHILD(child_and_grandchild_have_workers());
    stop = 1;
    for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
    return 1;
}

int main(int count, char **arguments) {
    for (int i = 0; i < ELEMENTS; i++) ones[i] = 1;
    if (count > 1) return threads_of_product() != atoi(arguments[1]);

    int status;
    if (fork() == 0) _exit(threads_with("MILLSTONE_NUM_THREADS=2", NULL));
    assert(wait(&status) > 0 && WIFEXITED(status) && sched_getaffinity(0, sizeof all_cpus, &all_cpus) == 0);
    two = WEXITSTATUS(status);
    if (two == 1) puts("SKIPPED the checks of a second thread: this process may use only one CPU");

    the_limit_of_any_blas_is_kept();
    millstone_blas_set_num_threads(2);
    IN_CHILD(a_pinned_first_caller_gets_workers());
    IN_CHILD(a_process_on_one_cpu_has_workers_only_once_it_is_freed());
    for (int delay = 0; delay < 1000; delay += 100) IN_CHILD(callers_with_small_stacks_overlap_and_fork(delay));
    signals_stay_with_the_host();
    callers_with_small_stacks_overlap_and_fork(0);
    printf("%d threads\n", two);
}
