/* The functions of libmillstone_blas that a standard cblas.h lacks. Orders and transposes are CBLAS's codes. */
#ifndef MILLSTONE_BLAS_H
#define MILLSTONE_BLAS_H

#ifdef __cplusplus
extern "C" {
#endif

/* Sets the most threads that a product may use. Under 1 restores the default. */
void millstone_blas_set_num_threads(int threads);

/* OpenBLAS's own cblas.h declares the rest. */
#ifndef OPENBLAS_VERSION
void cblas_sbgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha, const unsigned short *a, int lda,
                  const unsigned short *b, int ldb, float beta, float *c, int ldc);

void cblas_sgemm_batch_strided(int order, int trans_a, int trans_b, int m, int n, int k, float alpha, const float *a,
                               int lda, int stride_a, const float *b, int ldb, int stride_b, float beta, float *c, int ldc,
                               int stride_c, int items);
void cblas_dgemm_batch_strided(int order, int trans_a, int trans_b, int m, int n, int k, double alpha, const double *a,
                               int lda, int stride_a, const double *b, int ldb, int stride_b, double beta, double *c,
                               int ldc, int stride_c, int items);
void cblas_sbgemm_batch_strided(int order, int trans_a, int trans_b, int m, int n, int k, float alpha,
                                const unsigned short *a, int lda, int stride_a, const unsigned short *b, int ldb,
                                int stride_b, float beta, float *c, int ldc, int stride_c, int items);
#endif

#ifdef __cplusplus
}
#endif

#endif
