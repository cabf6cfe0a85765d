// Times one contender on one case and checks its answer.
// Usage: driver LIB CONTENDER KIND M K N THREADS hot|cold [FORM]
// Prints "SECONDS RELATIVE_ERROR", or exits 3 when the contender lacks the case.
#include <dlfcn.h>

#include <cstdio>

#include "contender.h"
#include "problem.h"
#include "timing.h"

// A cold case cycles through this many bytes of weights, as decoding a real model does.
constexpr size_t COLD_BYTES = 384u << 20;

int main(int argc, char **argv) {
    if (argc != 9 && argc != 10) return 2;
    void *lib = dlopen(argv[1], RTLD_NOW);
    if (!lib) return fprintf(stderr, "%s\n", dlerror()), 2;
    auto prepare = reinterpret_cast<decltype(&yard_prepare)>(dlsym(lib, "yard_prepare"));
    auto run = reinterpret_cast<decltype(&yard_run)>(dlsym(lib, "yard_run"));
    const size_t m = atol(argv[4]), k = atol(argv[5]), n = atol(argv[6]), threads = atol(argv[7]);
    const bool cold = !strcmp(argv[8], "cold");
    Problem problem(argv[3], m, k, n, Form(argc == 10 ? argv[9] : ""));

    std::vector<void *> copies;
    char *w = nullptr;
    for (size_t held = 0; held < (cold ? COLD_BYTES : 1); held += problem.w_bytes) {
        problem.copy_w(w = problem.allocate(problem.w_bytes), copies.size());
        copies.push_back(prepare(new Case{argv[2], argv[3], m, k, n, threads, w, problem.w_bytes, problem.x, problem.y,
                                          problem.w_strides, problem.x_strides, problem.y_strides,
                                          span(problem.x_strides, n, k), span(problem.y_strides, n, m)}));
        if (!copies.back()) return 3;
    }

    // x is drawn after preparing, so no work on it can hide outside the timing.
    problem.draw_x();
    const double seconds = median_seconds(run, copies);

    // One more call, on new activations (and new weights for a BLAS kind); every output is checked.
    const size_t copy = problem.blas ? copies.size() - 1 : problem.rng() % copies.size(), shift = copy + problem.blas;
    if (problem.blas) problem.copy_w(w, shift);
    problem.draw_x();
    run(copies[copy]);
    printf("%.6e %.2e\n", seconds, problem.relative_error(shift));
    fflush(stdout);
    _Exit(0);
}
