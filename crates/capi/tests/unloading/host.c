// Loads both libraries as a plugin host does, and closes them while their threads run. Usage: host LIBRARY BLAS
#include <assert.h>
#include <dlfcn.h>
#include <millstone.h>
#include <unistd.h>

enum { ROW_MAJOR = 101, NO_TRANS = 111, SIDE = 200 };

#define CALL(name) ((__typeof__(&name))dlsym(library, #name))

void cblas_sgemm(int, int, int, int, int, int, float, const float *, int, const float *, int, float, float *, int);

static float a[SIDE * SIDE], c[SIDE * SIDE];

// The context is never freed, so its workers are still spinning when the library is closed.
static void multiply_in_a_context(void *library) {
    millstone_context *context;
    const millstone_tensor input = CALL(millstone_matrix)(MILLSTONE_F32, a, sizeof a, SIDE, SIDE);
    const millstone_tensor output = CALL(millstone_matrix)(MILLSTONE_F32, c, sizeof c, SIDE, SIDE);
    assert(!CALL(millstone_context_new)(&(millstone_context_options){.threads = 2}, &context));
    assert(!CALL(millstone_matmul)(context, input, input, output, NULL));
}

static void multiply_as_a_blas(void *library) {
    CALL(cblas_sgemm)(ROW_MAJOR, NO_TRANS, NO_TRANS, SIDE, SIDE, SIDE, 1, a, SIDE, a, SIDE, 0, c, SIDE);
}

static void start_a_context(void *library) {
    millstone_context *context;
    assert(!CALL(millstone_context_new)(&(millstone_context_options){.threads = 2}, &context));
}

static void use_and_close(const char *path, void (*use)(void *)) {
    void *library = dlopen(path, RTLD_NOW);
    use(library);
    assert(dlclose(library) == 0 && dlopen(path, RTLD_NOW | RTLD_NOLOAD) == library && dlclose(library) == 0);
    usleep(2000);
}

int main(int count, char **arguments) {
    assert(count == 3);
    for (int i = 0; i < SIDE * SIDE; i++) a[i] = 1;
    // First without a product, whose thread-local scratch would keep the library loaded by chance.
    use_and_close(arguments[1], start_a_context);
    for (int round = 0; round < 4; round++) {
        c[0] = 0;
        use_and_close(arguments[1 + round % 2], round % 2 ? multiply_as_a_blas : multiply_in_a_context);
        assert(c[0] == SIDE);
    }
}
