// The median time of one call, over calls on each copy in turn.
#pragma once
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <vector>

inline const double TOTAL_SECONDS = atof(getenv("YARD_SECONDS") ?: "0.08"), SAMPLE_SECONDS = TOTAL_SECONDS / 40;

inline double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline double median_seconds(void (*run)(void *), const std::vector<void *> &copies) {
    auto sample = [&](size_t passes) {
        const double start = now();
        for (size_t i = 0; i < passes; i++)
            for (void *copy : copies) run(copy);
        return (now() - start) / (passes * copies.size());
    };
    size_t passes = 1;
    sample(passes);
    while (sample(passes) * passes * copies.size() < SAMPLE_SECONDS) passes *= 2;
    std::vector<double> times;
    for (double end = now() + TOTAL_SECONDS; times.size() < 3 || now() < end;) times.push_back(sample(passes));
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}
