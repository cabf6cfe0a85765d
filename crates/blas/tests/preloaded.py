"""Products of a NumPy that has the library preloaded, against sums that use no BLAS."""

import ctypes
import itertools
import sys

import numpy as np

rng = np.random.default_rng(1)
SHAPES = [(3, 4, 5), (1, 300, 70), (90, 200, 1), (130, 700, 65), (500, 600, 3)]
for dtype, (m, k, n), left, right in itertools.product([np.float32, np.float64], SHAPES, "CF", "CF"):
    a = np.array(rng.integers(-9, 9, (m, k)), dtype, order=left)  # type: ignore[call-overload]
    b = np.array(rng.integers(-9, 9, (k, n)), dtype, order=right)  # type: ignore[call-overload]
    assert np.array_equal(a @ b, a.astype(np.int64) @ b.astype(np.int64)), (dtype, m, k, n, left, right)

# LAPACK multiplies blocks of one matrix into another of its blocks.
square, solution = rng.standard_normal((400, 400)), rng.standard_normal(400)
assert np.allclose(np.linalg.solve(square, (square * solution).sum(axis=1)), solution)

# A bad argument is reported, and the default handler of the BLAS underneath does not end the process.
ctypes.CDLL(sys.argv[1]).cblas_sgemv(0)
print("numpy: passed")
