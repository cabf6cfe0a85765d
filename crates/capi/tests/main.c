// Calls every function of libmillstone, rightly and wrongly. Its argument is the suite's marking CBLAS.
#include "check.h"

static int checks, failures;

void check(int holds, const char *what, const char *file, int line) {
    checks++;
    if (holds) return;
    failures++;
    fprintf(stderr, "%s:%d: not so: %s\n    the last error: %s\n", file, line, what, millstone_last_error());
}

int main(int count, char **arguments) {
    if (count != 2) return 2;
    CHECK(!strcmp(millstone_last_error(), "") && !strcmp(millstone_version(), VERSION));
    // It goes first, since it needs a process that has never had a pool.
    test_processes();
    test_arguments();
    test_packing();
    test_products();
    test_routines();
    test_attention();
    test_recurrence();
    test_images();
    test_saved();
    test_threads();
    test_dispatch(arguments[1]);
    printf("%d of %d checks passed\n", checks - failures, checks);
    return failures > 0;
}
