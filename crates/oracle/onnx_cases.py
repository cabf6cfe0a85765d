"""ONNX's quantised products, against ONNX Runtime, and against ONNX's own definitions where that cannot run them."""

from collections.abc import Sequence
from itertools import product as combinations
from typing import Any

import numpy as np
import onnxruntime as ort
from cases import FEATURES, Array, Json, N, Suite, last_place, linear, product, rounding_error, rows, summing_error
from node import BYTES
from numpy.typing import DTypeLike
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as Unimplemented

REFUSALS = (Fail, RuntimeException, Unimplemented)
Tensors = dict[str, Array]


def model(nodes: Sequence[NodeProto], x: Array, constants: Tensors, outputs: Sequence[str] = ("y",)) -> ModelProto:
    graph = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def single_node(op: str, x: Array, constants: Tensors, **attributes: Any) -> ModelProto:  # noqa: ANN401
    return model([helper.make_node(op, ["x", *constants], ["y"], **attributes)], x, constants)


def run_ort(graph: ModelProto, x: Array) -> list[Array]:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return list(ort.InferenceSession(graph.SerializeToString(), options, enable_fallback=False).run(None, {"x": x}))


def unpack(packed: Array, bits: int) -> Array:
    fields = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(fields, np.float32).reshape(FEATURES, -1)


def add_nbits(suite: Suite, bits: int, block: int, dtype: DTypeLike, zero_points: str, k: int) -> None:
    blocks = -(-k // block)
    constants = {
        "quants": suite.integers(np.uint8, FEATURES, blocks, block * bits // 8),
        "scales": (suite.rng.standard_normal((FEATURES, blocks)) / 100).astype(dtype),
    }
    zeros: Array = np.full((FEATURES, blocks), 1 << bits - 1)
    if zero_points == "packed":
        constants["zero_points"] = suite.integers(np.uint8, FEATURES, -(-blocks * bits // 8))
        zeros = unpack(constants["zero_points"], bits)[:, :blocks]
    elif zero_points == "float":
        constants["zero_points"] = zeros = suite.rng.uniform(0, (1 << bits) - 1, zeros.shape).astype(dtype)
    zeros, scales = (array.astype(np.float32).repeat(block, axis=1) for array in (zeros, constants["scales"]))
    w = ((unpack(constants["quants"], bits) - zeros) * scales)[:, :k]
    reach = scales[:, :k] * (1 << bits)  # either side may sum quants and zero points apart

    def answer(x: Array, level: int) -> Array:
        typed = {name: array if array.dtype == np.uint8 else array.astype(x.dtype) for name, array in constants.items()}
        node = {"domain": "com.microsoft", "K": k, "N": FEATURES, "bits": bits, "block_size": block}
        try:
            return run_ort(single_node("MatMulNBits", x, typed, accuracy_level=level, **node), x)[0]
        except REFUSALS:
            suite.substitutes[
                f"MatMulNBits of {bits} bits with {zero_points} zero points: refused, so its formula"
            ] += 1
            return product(x, w).astype(x.dtype)

    def compared(name: str, x: Array, level: int, rounding: Array | float = 0.0, peer_rounds: bool = True) -> Json:
        y = answer(x, level if peer_rounds else 0)
        bound = 2 * summing_error(x, reach) + last_place(y) + rounding
        return linear(f"level {level}, {name}", x, y, bound, "fast" if level == 4 else "exact")

    x = suite.activations(k)
    both_roundings = rounding_error(x, w, 32) + rounding_error(x, w, block)
    suite.add(
        f"MatMulNBits bits={bits} block={block} k={k} {np.dtype(dtype)} scales, {zero_points} zero points",
        {"kind": "nbits", "depth": k, "bits": bits, "block_size": block} | constants,
        rows(w),
        rows(answer(np.eye(k, dtype=np.float32), 0).T, np.abs(reach) * 2.0**-22 * (zero_points == "float")),
        compared("in the scales' type", x.astype(dtype), 0),
        compared("f32", x, 4, both_roundings),
        # ONNX Runtime's steps are 127ths, so it would round these.
        compared("with nothing to round", suite.roundable_activations(k, max(block, 32)), 4, peer_rounds=False),
    )


def affine(scales: Array, zero_points: Array) -> Json:
    return {"scales": scales.ravel().tolist(), "zero_points": zero_points.ravel().tolist()}


def add_integers(suite: Suite, x_type: DTypeLike, w_type: DTypeLike, k: int, per_feature: bool, full: bool) -> None:
    """Unless they are `full`, weights keep to 7 bits, where ONNX Runtime's u8-by-i8 sums do not saturate."""
    shape = (FEATURES,) if per_feature else ()
    w, w_zero = suite.integers(w_type, k, FEATURES) >> (not full), suite.integers(w_type, *shape)
    x, x_zero, token_zeros = (suite.integers(x_type, *shape) for shape in [(N, k), (), (N, 1)])
    w_scale, x_scale = (np.asarray(suite.rng.uniform(0.01, 0.02, shape), np.float32) for shape in [shape, ()])
    y_scale, y_zero = np.asarray(0.04 * np.sqrt(k), np.float32), suite.integers(x_type)

    def answer(name: str, graph: ModelProto, x: Array) -> list[Array]:
        if full and (x.dtype != np.int8 and w_type == np.int8):
            reason = "u8 by full-range i8: saturates without VNNI"
        else:
            try:
                return run_ort(graph, x)
            except REFUSALS:
                types = f" of {x.dtype} by {w.dtype}" * ("token" not in name)
                reason = f"{name}{types}: refused"
        suite.substitutes[f"{reason}, so the reference evaluator"] += 1
        return [np.asarray(output) for output in ReferenceEvaluator(graph).run(None, {"x": x})]

    def sums(name: str, zero: Array, **options: object) -> Json:
        [y] = answer(name, single_node("MatMulInteger", x, {"w": w, "x_zero": zero, "w_zero": w_zero}), x)
        return linear(name, x, y, None, "exact", input=affine(x_scale, zero), **options)

    def requantised() -> Json:
        constants = {"x_scale": x_scale, "x_zero": x_zero, "w": w, "w_scale": w_scale, "w_zero": w_zero}
        graph = single_node("QLinearMatMul", x, constants | {"y_scale": y_scale, "y_zero": y_zero})
        [y] = answer("QLinearMatMul", graph, x)
        # The reference evaluator scales in f64, so it may take the other side of a tie that f32 cannot resolve.
        scaled = (x.astype(np.float64) - x_zero) @ (w.astype(np.float64) - w_zero) * x_scale * w_scale / y_scale
        is_near_tie = np.abs(scaled % 1 - 0.5) <= np.abs(scaled) * 2.0**-22
        output = [y_scale.item(), y_zero.item()]
        return linear("QLinearMatMul", x, y, is_near_tie, input=affine(x_scale, x_zero), output=output)

    def dynamic() -> Json:
        nodes = [
            helper.make_node("DynamicQuantizeLinear", ["x"], ["quants", "scale", "zero"]),
            helper.make_node("MatMulInteger", ["quants", "w", "zero", "w_zero"], ["sums"]),
            helper.make_node("Cast", ["sums"], ["floats"], to=TensorProto.FLOAT),
            helper.make_node("Mul", ["scale", "w_scale"], ["scales"]),
            helper.make_node("Mul", ["floats", "scales"], ["y"]),
        ]
        floats = suite.activations(k)
        graph = model(nodes, floats, {"w": w, "w_zero": w_zero, "w_scale": w_scale}, ["quants", "scale", "zero", "y"])
        quants, scale, zero, y = answer("dynamic quantisation", graph, floats)
        return linear("dynamic quantisation", quants, y, None, input=affine(scale, zero))

    dequantised = ((w.astype(np.float32) - w_zero) * w_scale).T
    suite.add(
        f"{x.dtype} by {w.dtype} k={k} {per_feature=} {full=}",
        {"kind": "integers", "values": w.T, "quantization": affine(w_scale, w_zero)},
        rows(dequantised),
        sums("MatMulInteger", x_zero),
        sums("MatMulInteger with a zero point for each token", token_zeros, tokens=[N]),
        requantised(),
        *([dynamic()] if x_type == np.uint8 else suite.products(dequantised, 32, 256 * w_scale.reshape(-1, 1))),
    )


def add_all(suite: Suite) -> None:
    zero_points = ("absent", "packed", "float")
    for bits, block, dtype, zeros in combinations(
        (2, 4, 8), (16, 32, 64, 128, 256), (np.float32, np.float16), zero_points
    ):
        for k in (2 * block, block + int(suite.rng.integers(0, 200)) * 2 + 1):
            add_nbits(suite, bits, block, dtype, zeros, k)
    for case in combinations(BYTES, BYTES, (3, 64, 601), (False, True), (False, True)):
        add_integers(suite, *case)
