"""ONNX Runtime as a contender: one node with constant weights. Arguments and output as native/driver.cpp."""

import sys
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from method import COLD_BYTES, median_seconds
from numpy.typing import NDArray
from onnx import ModelProto, helper, numpy_helper

UNSUPPORTED = 3


class Product(NamedTuple):
    op: str
    attributes: dict[str, Any]
    constants: list[NDArray[Any]]  # the weights as the node takes them
    exact: NDArray[Any]  # and as a [k, m] matrix
    x: NDArray[Any]
    y: NDArray[Any]


def draw(kind: str, m: int, k: int, n: int) -> Product:
    rng = np.random.default_rng()
    x, y = rng.standard_normal((n, k), dtype=np.float32), np.empty((n, m), np.float32)
    if kind == "f32":
        w = rng.standard_normal((k, m), dtype=np.float32)
        return Product("MatMul", {}, [w], w, x, y)
    if kind == "i8":
        w8, x8 = rng.integers(-128, 128, (k, m), np.int8), rng.integers(0, 256, (n, k), np.uint8)
        return Product("MatMulInteger", {}, [w8], w8, x8, np.empty((n, m), np.int32))
    if kind in ("q4_0", "q8_0"):
        bits = int(kind[1])
        q = rng.integers(0, 1 << bits, (m, k // 32, 32), np.uint8)
        scales = rng.random((m, k // 32), np.float32)
        exact = ((q.astype(np.float32) - (1 << bits - 1)) * scales[..., None]).reshape(m, k).T
        packed = q if bits == 8 else q[..., ::2] | q[..., 1::2] << 4
        attributes = {"domain": "com.microsoft", "K": k, "N": m, "bits": bits, "block_size": 32, "accuracy_level": 4}
        return Product("MatMulNBits", attributes, [packed, scales], exact, x, y)
    sys.exit(UNSUPPORTED)


def model(product: Product, copies: int, cold: bool) -> ModelProto:
    """`copies` nodes; cold ones get rolled weights, so that the runtime cannot share one copy between them."""
    nodes, initializers = [], []
    for i in range(copies):
        weights = {f"w{i if cold else 0}_{j}": constant for j, constant in enumerate(product.constants)}
        if cold or i == 0:
            initializers += [numpy_helper.from_array(np.roll(constant, i), name) for name, constant in weights.items()]
        nodes.append(helper.make_node(product.op, ["x", *weights], [f"y{i}"], **product.attributes))
    x, *ys = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in [("x", product.x), *((f"y{i}", product.y) for i in range(copies))]
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(helper.make_graph(nodes, "g", [x], ys, initializers), opset_imports=opsets, ir_version=9)


def main() -> None:
    m, k, n, threads = map(int, sys.argv[2:6])
    if "aliased" in sys.argv[7]:
        sys.exit(UNSUPPORTED)
    product, cold = draw(sys.argv[1], m, k, n), sys.argv[6] == "cold"
    if cold:
        copies = -(-COLD_BYTES // sum(constant.nbytes for constant in product.constants))
    else:  # a call from Python outlasts a product of few tokens, so the node repeats on the same weights
        copies = 64 if n <= 8 else 1

    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # keeps repeats; packing stays on
    session = ort.InferenceSession(model(product, copies, cold).SerializeToString(), settings)

    ys = [np.empty_like(product.y) for _ in range(copies)]
    binding = session.io_binding()
    binding.bind_cpu_input("x", product.x)
    for i, y in enumerate(ys):
        binding.bind_output(f"y{i}", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    seconds = median_seconds(lambda: session.run_with_iobinding(binding)) / copies
    want = product.x[-4:].astype(np.float64) @ product.exact[:, -64:]
    print(f"{seconds:.6e} {np.linalg.norm(ys[0][-4:, -64:] - want) / np.linalg.norm(want):.2e}")


if __name__ == "__main__":
    main()
