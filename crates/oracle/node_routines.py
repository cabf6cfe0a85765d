"""Elementwise and row operators. As in a runtime, an axis other than the last is moved there first."""

from collections.abc import Callable
from math import prod

import numpy as np
from cases import Array, Json
from node import BYTES, FLOATS, Node, Unsupported, affine, as_rows, require, require_type


def elementwise(node: Node) -> list[Json]:
    (x, *others), y, given = node.inputs.values(), node.outputs[0], node.attributes
    for array in (x, y):
        require_type(array, *FLOATS)

    def operand(array: Array) -> object:
        """Those that repeat are not spread out."""
        if array.size == 1:
            return {"scalar": array.astype(np.float32).reshape(1)}
        if array.shape == y.shape[-1:]:
            return {"per_column": array.astype(np.float32)}
        return {"matrix": as_rows(np.broadcast_to(array, y.shape)).astype(np.float32)}

    gelu = "GeluTanh" if given.get("approximate") == b"tanh" else "Gelu"
    steps: list[object]
    match node.operator:
        case "Add" | "Sub" | "Mul" | "Div" | "Min" | "Max":
            steps = [{node.operator: operand(other)} for other in others]
        case "Clip":
            limits = {1: "Max", 2: "Min"}
            steps = [{step: operand(node.inputs[index])} for index, step in limits.items() if index in node.inputs]
        case "LeakyRelu":
            steps = [{"LeakyRelu": given.get("alpha", 0.01)}]
        case "HardSigmoid":
            steps = [{"HardSigmoid": [given.get("alpha", 0.2), given.get("beta", 0.5)]}]
        case "Swish" | "SwiGLU":
            require(given.get("alpha", 1) == 1, "an alpha other than 1")
            steps = ["Silu", *({"Mul": operand(other)} for other in others)]
        case "Gelu" | "GeGLU":
            steps = [gelu, *({"Mul": operand(other)} for other in others)]
        case "Cast":
            steps = []
        case name:
            steps = [name]
    return [node.expect(y, "Map", x=as_rows(np.broadcast_to(x, y.shape)), steps=steps)]


def along(array: Array, axes: list[int]) -> Array:
    """A row for each place on the other axes."""
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    return as_rows(moved, array.ndim - len(axes))


def softmax(node: Node) -> list[Json]:
    require_type(x := node.inputs[0], *FLOATS)
    axes = [node.attributes.get("axis", -1)]
    return [node.expect(along(node.outputs[0], axes), "Rows", routine=node.operator, x=along(x, axes))]


def reduction(node: Node) -> list[Json]:
    require_type(x := node.inputs[0], np.float32)
    every = [] if node.attributes.get("noop_with_empty_axes") else list(range(x.ndim))
    axes = list(map(int, node.inputs.get(1, ()))) or every
    return [node.expect(node.outputs[0].reshape(-1), "Rows", routine=node.operator, x=along(x, axes))]


def argmax(node: Node) -> list[Json]:
    require_type(node.inputs[0], *FLOATS)
    x, y = along(node.inputs[0], [node.attributes.get("axis", 0)]), node.outputs[0].reshape(-1).astype(np.int32)
    if node.attributes.get("select_last_index"):
        x, y = x[:, ::-1], x.shape[1] - 1 - y
    return [node.expect(y, "Rows", routine="ArgMax", x=x)]


def norm(node: Node) -> list[Json]:
    require_type(x := node.inputs[0], *FLOATS)
    axis = node.attributes.get("axis", -1)
    scale, bias = (
        node.inputs[index].reshape(-1).astype(np.float32) if index in node.inputs else None for index in (1, 2)
    )
    routine = {node.operator: {"epsilon": node.attributes.get("epsilon", 1e-5), "scale": scale, "bias": bias}}
    return [node.expect(as_rows(node.outputs[0], axis), "Rows", routine=routine, x=as_rows(x, axis))]


def rotary(node: Node) -> list[Json]:
    x, cos, sin, positions = node.inputs[0], node.inputs[1], node.inputs[2], node.inputs.get(3)
    options = {"heads": node.attributes["num_heads"] if x.ndim == 3 else 1}
    options["adjacent"] = bool(node.attributes.get("interleaved"))

    def item(index: int) -> Json:
        if positions is None:
            return {"cos": cos[index], "sin": sin[index]}
        return {"cos": cos, "sin": sin, "positions": positions[index].tolist()}

    return [node.expect(y, "Rotary", x=as_rows(x[i]), **options, **item(i)) for i, y in enumerate(node.outputs[0])]


def quantization(node: Node) -> list[Json]:
    x, scales, y = node.inputs[0], node.inputs[1], node.outputs[0]
    floats, integers = (x, y) if node.operator == "QuantizeLinear" else (y, x)
    require(integers.dtype in BYTES, "types other than i8 and u8")
    require_type(floats, *FLOATS)
    axis, shape = node.attributes.get("axis", 1) % x.ndim, (1, -1)
    if block := node.attributes.get("block_size"):
        require(axis == x.ndim - 1 and x.shape[-1] % block == 0, "blocks that are not whole parts of the last axis")
        shape = (-1, block)
    elif scales.size > 1:
        x, y, shape = np.moveaxis(x, axis, 0), np.moveaxis(y, axis, 0), (scales.size, -1)
    given = affine(scales, node.inputs.get(2, 0))
    return [node.expect(y.reshape(shape), node.operator, x=x.reshape(shape), quantization=given)]


def dynamic_quantization(node: Node) -> list[Json]:
    y, scale, zero_point = node.outputs
    return [node.expect(y, node.operator, x=as_rows(node.inputs[0]), finds=(float(scale), int(zero_point)))]


def transpose(node: Node) -> list[Json]:
    require_type(x := node.inputs[0], *FLOATS, *BYTES)
    order = list(node.attributes.get("perm", reversed(range(x.ndim))))
    for first in range(x.ndim):
        for middle in range(first, x.ndim):
            if order == [*range(first), *range(middle, x.ndim), *range(first, middle)]:
                items = x.reshape(prod(x.shape[:first]), prod(x.shape[first:middle]), -1)
                answers = node.outputs[0].reshape(items.swapaxes(1, 2).shape)
                return [node.expect(y, "Transpose", x=item) for item, y in zip(items, answers, strict=True)]
    raise Unsupported("a permutation that is not one transposition of each matrix")


MAPPED = (
    "Exp Tanh Sigmoid Erf Gelu Swish Relu LeakyRelu HardSigmoid HardSwish Clip GeGLU SwiGLU Add Sub Mul Div Min Max"
)
OPERATORS: dict[str, Callable[[Node], list[Json]]] = {
    **dict.fromkeys([*MAPPED.split(), "Cast"], elementwise),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], quantization),
    "DynamicQuantizeLinear": dynamic_quantization,
    "Transpose": transpose,
    **dict.fromkeys(["ReduceSum", "ReduceMin", "ReduceMax"], reduction),
    "ArgMax": argmax,
    **dict.fromkeys(["Softmax", "LogSoftmax"], softmax),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], norm),
    "RotaryEmbedding": rotary,
}
