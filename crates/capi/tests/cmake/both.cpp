// Both libraries in one C++ program.
#include <millstone.h>
#include <millstone_blas.h>

int main() {
    const float a[] = {1, 2};
    float ours = 0, blas = 0;
    millstone_product_options options = {};
    const millstone_tensor row = millstone_vector(MILLSTONE_F32, a, sizeof a, 2);
    const millstone_tensor output = millstone_vector(MILLSTONE_F32, &ours, sizeof ours, 1);
    const millstone_status status = millstone_matmul(nullptr, row, millstone_transposed(row), output, &options);
    cblas_sgemm_batch_strided(101, 111, 111, 1, 1, 2, 1, a, 2, 2, a, 1, 2, 0, &blas, 1, 1, 1);
    return status == MILLSTONE_OK && ours == 5 && blas == 5 ? 0 : 1;
}
