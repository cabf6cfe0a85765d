// One core's ceilings: multiply-add rates from registers and the rate of streaming from memory.
// Usage: limits native|avx2
#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

template <class F> static double best_seconds(F work) {
    double best = 1e9;
    for (int i = 0; i < 7; i++) {
        const auto start = std::chrono::steady_clock::now();
        work();
        best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best;
}

#define CHAINS(op, reg) ".irp r,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n" op " %%" reg "0,%%" reg "1,%%" reg "\\r\n.endr\n"
#define RATE(name, op, reg, ops)                                                                                       \
    printf("%s %.1f\n", name, 14.0 * ops * STEPS / 1e9 / best_seconds([] {                                             \
                                  asm volatile("vzeroall");                                                            \
                                  for (long i = 0; i < STEPS; i++) asm volatile(CHAINS(op, reg)::: "memory");          \
                              }))

constexpr long STEPS = 10'000'000;

#ifdef __AVX512F__
using Line = __m512i;
#else
using Line = __m256i;
#endif

// The loop must be this bare: any other instruction takes the place of a load in flight.
template <size_t STREAMS> static double read(const Line *data, size_t lines) {
    return best_seconds([=] {
        const size_t length = lines / STREAMS - 67;
        Line sum{};
        for (size_t i = 0; i < length; i++)
#pragma GCC unroll 8
            for (size_t s = 0; s < STREAMS; s++) sum ^= data[s * length + i];
        asm volatile("" : : "v"(sum));
    });
}

int main(int argc, char **argv) {
    const bool capped = argc > 1 && !strcmp(argv[1], "avx2");
    const bool wide = !capped && __builtin_cpu_supports("avx512bw");

    if (wide) RATE("f32_gops", "vfmadd231ps", "zmm", 32);
    else RATE("f32_gops", "vfmadd231ps", "ymm", 16);
    if (wide) RATE("f64_gops", "vfmadd231pd", "zmm", 16);
    else RATE("f64_gops", "vfmadd231pd", "ymm", 8);
    if (wide && __builtin_cpu_supports("avx512bf16")) RATE("bf16_gops", "vdpbf16ps", "zmm", 64);

    // Without VNNI the multiply alone is timed. A kernel must also widen and add, so none reaches this rate.
    if (wide && __builtin_cpu_supports("avx512vnni")) RATE("i8_gops", "vpdpbusd", "zmm", 128);
    else if (!capped && __builtin_cpu_supports("avxvnni")) RATE("i8_gops", "%{vex%} vpdpbusd", "ymm", 64);
    else if (wide) RATE("i8_vpmaddubsw_gops", "vpmaddubsw", "zmm", 128);
    else RATE("i8_vpmaddubsw_gops", "vpmaddubsw", "ymm", 64);

    const size_t bytes = 512u << 20;
    const auto data = static_cast<const Line *>(memset(aligned_alloc(4096, bytes), 1, bytes));
    const size_t lines = bytes / sizeof(Line);
    const double best =
        std::min({read<1>(data, lines), read<2>(data, lines), read<4>(data, lines), read<8>(data, lines)});
    printf("read_gbs %.1f\n", bytes / best / 1e9);
}
