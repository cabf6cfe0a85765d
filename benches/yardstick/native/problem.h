// The operands of one case, and the check of an answer against f64.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "contender.h"
#include "formats.h"

// How the matrices lie, from words in a text. Kinds with packed weights heed only what is said of x.
struct Form {
    bool turned_x, turned_w, aliased, misaligned;

    explicit Form(const char *words)
        : turned_x(strstr(words, "xt")), turned_w(strstr(words, "wt")), aliased(strstr(words, "aliased")),
          misaligned(strstr(words, "misaligned")) {}

    // Aliased lines start a multiple of 4 KiB apart, and so compete for the same cache sets.
    Strides strides(size_t rows, size_t cols, bool by_columns, size_t size) const {
        const size_t page = aliased ? 4096 / size : 1, line = ((by_columns ? rows : cols) + page - 1) / page * page;
        return by_columns ? Strides{1, line} : Strides{line, 1};
    }
};

inline size_t index_of(Strides strides, size_t row, size_t col) { return row * strides.row + col * strides.col; }
inline size_t span(Strides strides, size_t rows, size_t cols) { return index_of(strides, rows - 1, cols - 1) + 1; }

class Problem {
    // Larger weights repeat these rows: quantising every row would outlast the timing.
    static constexpr size_t DISTINCT_ROWS = 67;
    static constexpr size_t FEW_OUTPUTS = 128;

    static ggml_type type_of(const std::string &kind) {
        return kind == "sgemm" ? GGML_TYPE_F32 : kind == "dgemm" ? GGML_TYPE_F64 : type_named(kind.c_str()).value();
    }

    const ggml_type type;
    const Form form;
    const size_t m, k, n, rows, row_bytes, scalar_bytes;
    std::vector<char> w;
    std::vector<double> exact_w, exact_x;
    std::normal_distribution<double> normal;

  public:
    std::mt19937 rng{std::random_device{}()};
    // A BLAS kind: w lies by columns unless it is turned, and may change between calls.
    const bool blas;
    const Strides w_strides, x_strides, y_strides;
    const size_t w_bytes, y_bytes;
    char *const x, *const y;

    Problem(const std::string &kind, size_t m, size_t k, size_t n, Form form)
        : type(type_of(kind)), form(form), m(m), k(k), n(n), rows(std::min(m, DISTINCT_ROWS)),
          row_bytes(ggml_row_size(type, k)), scalar_bytes(type == GGML_TYPE_F64 ? 8 : 4), w(rows * row_bytes),
          exact_w(rows * k), exact_x(n * k), blas(kind == "sgemm" || kind == "dgemm"),
          w_strides(blas ? form.strides(m, k, !form.turned_w, scalar_bytes) : Strides{k, 1}),
          x_strides(form.strides(n, k, blas && form.turned_x, type == GGML_TYPE_I8 ? 1 : scalar_bytes)),
          y_strides(blas ? form.strides(n, m, false, scalar_bytes) : Strides{m, 1}),
          w_bytes(blas ? span(w_strides, m, k) * scalar_bytes : m * row_bytes),
          y_bytes(span(y_strides, n, m) * scalar_bytes), x(allocate(span(x_strides, n, k) * scalar_bytes)),
          y(allocate(y_bytes)) {
        draw_w();
    }

    // On a cache line, or else 24 bytes into one.
    char *allocate(size_t bytes) const {
        return static_cast<char *>(aligned_alloc(64, (bytes + 191) / 64 * 64)) + 24 * form.misaligned;
    }

    // Row r of a copy is distinct row (r + shift) % rows, so no copy can stand in for another.
    void copy_w(char *to, size_t shift) const {
        auto row = [&](size_t r) { return &w[(r + shift) % rows * row_bytes]; };
        if (!blas)
            for (size_t r = 0; r < m; r++) memcpy(to + r * row_bytes, row(r), row_bytes);
        else
            for (size_t p = 0; p < k; p++)
                for (size_t r = 0; r < m; r++)
                    memcpy(to + index_of(w_strides, r, p) * scalar_bytes, row(r) + p * scalar_bytes, scalar_bytes);
    }

    // Draws new activations, and spoils the last answer.
    void draw_x() {
        for (size_t i = 0; i < n * k; i++) {
            const size_t at = index_of(x_strides, i / k, i % k);
            if (type == GGML_TYPE_I8) exact_x[i] = reinterpret_cast<uint8_t *>(x)[at] = uint8_t(rng());
            else if (type == GGML_TYPE_F64) exact_x[i] = reinterpret_cast<double *>(x)[at] = normal(rng) * outlier(i);
            else exact_x[i] = reinterpret_cast<float *>(x)[at] = normal(rng) * outlier(i);
        }
        memset(y, 0xff, y_bytes);
    }

    // Of y as a whole; a single output may be off by eight times as much, no more.
    double relative_error(size_t shift) const {
        double error = 0, norm = 0, worst = 0;
        for (size_t t = 0; t < n; t++) {
            const std::vector<double> wanted = reference(t);
            for (size_t r = 0; r < m; r++) {
                const double want = wanted[(r + shift) % rows], miss = output(index_of(y_strides, t, r)) - want;
                error += miss * miss;
                worst = std::max(worst, miss * miss);
                norm += want * want;
            }
        }
        if (m * n >= FEW_OUTPUTS) return std::sqrt(std::max(error, worst * m * n / 64) / norm);
        // A few outputs may be small by chance, and their errors large, so they are held to what is usual.
        double usual = 0;
        for (size_t i = 0; i < m * n * k; i++)
            usual += std::pow(exact_w[(i / k % m + shift) % rows * k + i % k] * exact_x[i / k / m * k + i % k], 2);
        return error ? std::sqrt(error / std::max(norm, usual)) / (1 + 3 / std::sqrt(m * n)) : 0;
    }

  private:
    // Weights are this much smaller, and activations larger, in the first 256 of a longer row, as with a real
    // model's outliers. Scales per block do not notice; one scale for a whole row or token loses the answer.
    double outlier(size_t i) const { return k > 256 && i % k < 256 ? 16 : 1; }

    void draw_w() {
        if (type == GGML_TYPE_I8) {
            for (size_t i = 0; i < rows * k; i++) exact_w[i] = w[i] = int8_t(rng());
            return;
        }
        for (size_t i = 0; i < rows * k; i++) exact_w[i] = normal(rng) / outlier(i);
        if (type == GGML_TYPE_F64) {
            memcpy(w.data(), exact_w.data(), w.size());
            return;
        }
        std::vector<float> stored(exact_w.begin(), exact_w.end());
        const std::vector<float> importance(k, 1);
        ggml_quantize_chunk(type, stored.data(), w.data(), 0, rows, k,
                            ggml_quantize_requires_imatrix(type) ? importance.data() : nullptr);
        if (type != GGML_TYPE_F32) ggml_get_type_traits(type)->to_float(w.data(), stored.data(), rows * k);
        exact_w.assign(stored.begin(), stored.end());
    }

    std::vector<double> reference(size_t token) const {
        std::vector<double> sums(rows);
        for (size_t p = 0; p < k; p += 16)
            for (size_t r = 0; r < rows; r++)
                for (size_t q = p; q < std::min(k, p + 16); q++) sums[r] += exact_w[r * k + q] * exact_x[token * k + q];
        return sums;
    }

    double output(size_t i) const {
        if (type == GGML_TYPE_I8) return reinterpret_cast<int32_t *>(y)[i];
        return type == GGML_TYPE_F64 ? reinterpret_cast<double *>(y)[i] : reinterpret_cast<float *>(y)[i];
    }
};
