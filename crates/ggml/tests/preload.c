// Preloaded into llama.cpp, this stands for what the tests lack. A macro chooses which.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

#include <ggml-backend-impl.h>

// For a program that never loads back ends.
#ifdef LOAD
__attribute__((constructor)) static void load(void) { ggml_backend_load_all(); }
#endif

// A real GPU.
#ifdef GPU
static const char *name(ggml_backend_dev_t device) { return "GPU0"; }
static enum ggml_backend_dev_type type(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_GPU; }

// It has its own name and type, and is the CPU in all else.
__attribute__((constructor)) static void add_gpu(void) {
    static struct ggml_backend_device gpu;
    gpu = *ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    gpu.iface.get_name = name, gpu.iface.get_type = type;
    ggml_backend_device_register(&gpu);
}
#endif

// A release of ggml whose devices have one more method.
#ifdef LATER
// A real device keeps its registry, and any other memory is read one word further on.
ggml_backend_reg_t ggml_backend_dev_backend_reg(ggml_backend_dev_t device) {
    return device == ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU) ? device->reg : device->context;
}
#endif

// ggml's tests draw their data from `std::random_device`, whose draws these replace, so that every run has the same data.
#ifdef SEEDED
unsigned _ZNSt13random_device9_M_getvalEv(void *device) {
    static _Atomic unsigned draws;
    return ++draws * 2654435761u;
}

// Searching the codebooks for large tensors would take most of their time. So the blocks, which they pass as rows, repeat
// after a prime number of them, which no two rows of a tensor line up with.
size_t ggml_quantize_chunk(enum ggml_type type, const float *floats, void *blocks, int64_t start, int64_t rows, int64_t len,
                           const float *importance) {
    const int64_t period = 4099;
    __typeof__(ggml_quantize_chunk) *stock = dlsym(RTLD_NEXT, __func__);
    size_t bytes = ggml_row_size(type, len);
    char *first = (char *)blocks + start / len * bytes;
    stock(type, floats, blocks, start, rows < period ? rows : period, len, importance);
    for (int64_t row = period; row < rows; row++) memcpy(first + row * bytes, first + (row - period) * bytes, bytes);
    return rows * bytes;
}
#endif
