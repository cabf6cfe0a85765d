// The yardstick's timing loop for libraries.py, so that no Python runs between a contender's calls.
#include "../../yardstick/native/timing.h"

extern "C" double stopwatch(void (*run)(void *), void **copies, size_t count) {
    return median_seconds(run, std::vector<void *>(copies, copies + count));
}
