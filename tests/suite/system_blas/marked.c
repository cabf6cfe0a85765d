// A CBLAS that adds a half to each output, so that tests on integers can tell who computed it.

enum { ROW_MAJOR = 101, NO_TRANS = 111 };

#define AT(matrix, by_rows, row, col) matrix[(by_rows) ? (row) * ld##matrix + (col) : (col) * ld##matrix + (row)]

// Like a real one, it refuses leading dimensions that are too short.
#define GEMM(name, T)                                                                                                  \
    void name(int order, int trans_a, int trans_b, int m, int n, int k, T alpha, const T *a, int lda, const T *b,      \
              int ldb, T beta, T *c, int ldc) {                                                                        \
        int c_rows = order == ROW_MAJOR;                                                                               \
        int a_rows = (trans_a == NO_TRANS) == c_rows, b_rows = (trans_b == NO_TRANS) == c_rows;                        \
        if (lda < (a_rows ? k : m) || ldb < (b_rows ? n : k) || ldc < (c_rows ? n : m)) return;                        \
        for (int i = 0; i < m; i++)                                                                                    \
            for (int j = 0; j < n; j++) {                                                                              \
                T sum = 0;                                                                                             \
                for (int p = 0; p < k; p++) sum += AT(a, a_rows, i, p) * AT(b, b_rows, p, j);                          \
                AT(c, c_rows, i, j) = alpha * sum + (beta == 0 ? 0 : beta * AT(c, c_rows, i, j)) + (T)0.5;             \
            }                                                                                                          \
    }

#ifndef DOUBLE_ONLY
GEMM(cblas_sgemm, float)
#endif
#ifndef SINGLE_ONLY
GEMM(cblas_dgemm, double)
#endif
