// A context's own threads, in hosts that fork or pin their threads.
#define _GNU_SOURCE
#include "check.h"

#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIDE = 200 };

static float ones[SIDE * SIDE];
static millstone_context *inherited;

static millstone_context *threaded(void) {
    millstone_context *context;
    OK(millstone_context_new(&(millstone_context_options){.threads = 2}, &context));
    return context;
}

static int is_right(const millstone_context *context) {
    float c[SIDE * SIDE] = {0};
    const millstone_tensor input = MATRIX(F32, ones, SIDE, SIDE);
    int right = millstone_matmul(context, input, input, MATRIX(F32, c, SIDE, SIDE), NULL) == MILLSTONE_OK;
    for (size_t i = 0; i < COUNT(c); i++) right &= c[i] == SIDE;
    return right;
}

// The threads of the process that may run on several CPUs.
static int unpinned_threads(void) {
    int threads = 0;
    cpu_set_t cpus;
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));)
        threads += atoi(task->d_name) && !sched_getaffinity(atoi(task->d_name), sizeof cpus, &cpus) && CPU_COUNT(&cpus) > 1;
    closedir(tasks);
    return threads;
}

// A child that hangs is ended by the alarm.
static int result_in_child(int (*run)(void)) {
    int status;
    if (fork() == 0) alarm(60), _exit(run());
    return wait(&status) > 0 && WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static int holds_in_child(int (*condition)(void)) { return result_in_child(condition) == 1; }

static int free_it(void) { return millstone_context_free(inherited), 1; }
static int use_and_free_it(void) { return is_right(inherited) && free_it(); }

// The new workers may get the ids that the parent's had.
static int replace_it(void) {
    millstone_context *own = threaded();
    const int right = free_it() && is_right(own);
    return millstone_context_free(own), right;
}

static int pass_it_on(void) {
    return holds_in_child(use_and_free_it) && is_right(inherited) && holds_in_child(replace_it) && use_and_free_it();
}

static void replace_in_handler(void) { free_it(), inherited = threaded(); }

// The host's handler is registered first, so it runs before any of the library's.
static int replace_it_in_a_fork_handler(void) {
    pthread_atfork(NULL, NULL, replace_in_handler);
    inherited = threaded();
    return is_right(inherited) && holds_in_child(use_and_free_it);
}

static int count_threads(void) { return threaded(), unpinned_threads(); }

static void *start_when_pinned(void *unused) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    return threaded(), unused;
}

static int count_threads_of_a_pinned_maker(void) {
    pthread_t maker;
    pthread_create(&maker, NULL, start_when_pinned, NULL), pthread_join(maker, NULL);
    return unpinned_threads();
}

static int pinned_workers_add_no_unpinned_thread(void) {
    const int before = unpinned_threads();
    millstone_context *context;
    OK(millstone_context_new(&(millstone_context_options){.threads = 2, .pin_workers = 1}, &context));
    return is_right(context) && unpinned_threads() == before;
}

void test_processes(void) {
    for (size_t i = 0; i < COUNT(ones); i++) ones[i] = 1;
    CHECK(holds_in_child(replace_it_in_a_fork_handler));
    CHECK(result_in_child(count_threads_of_a_pinned_maker) == result_in_child(count_threads));
    CHECK(holds_in_child(pinned_workers_add_no_unpinned_thread));

    inherited = threaded();
    CHECK(is_right(inherited));
    CHECK(holds_in_child(free_it));
    CHECK(holds_in_child(use_and_free_it));
    CHECK(holds_in_child(replace_it));
    CHECK(holds_in_child(pass_it_on));
    CHECK(use_and_free_it());
}
