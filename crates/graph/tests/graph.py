"""A graph that grows a node at a time. ONNX Runtime runs each node as it is added, and so says which are valid."""

from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

Array = np.ndarray[Any, Any]
# An axis's length in each case.
Axis = tuple[int, ...]

# Each graph runs on this many sets of inputs, whose symbolic lengths differ.
CASES = 2
TOLERANCE = 1e-4
# What rounding may add to a node's output, as a share of its largest value.
NOISE = 5e-7
# Anything larger is a mask's fill, and no part of a tensor's scale.
FILL = 1e20
LOWEST = float(np.finfo(np.float32).min)
MAX_ELEMENTS = 40_000
MICROSOFT = "com.microsoft"
EXACT = set(
    """Abs Cast Ceil Clip Concat ConstantOfShape DepthToSpace Dropout Expand Flatten Floor Gather GatherElements
    GatherND GlobalMaxPool Hardmax Identity Max MaxPool Min Neg OneHot Pad Range ReduceMax ReduceMin Relu Reshape Round
    Sign Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze Where""".split()
)


class Rejected(Exception):
    """The node is invalid, or its output hangs on rounding."""


def plain_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # It would share buffers between tensors whose axes have the same names.
    options.enable_mem_reuse = False
    return options


def session(model: onnx.ModelProto) -> ort.InferenceSession:
    return ort.InferenceSession(model.SerializeToString(), plain_options(1), providers=["CPUExecutionProvider"])


def scale(array: Array) -> float:
    sizes = np.abs(array.astype(np.float64))
    return float(sizes[sizes < FILL].max(initial=0))


def difference(got: Array, want: Array, tolerance: float) -> str | None:
    """How two arrays differ, if they do. Integers, infinities and NaNs must match."""
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"expected {want.dtype} {want.shape}, got {got.dtype} {got.shape}"
    is_right = np.asarray(got == want)
    if want.dtype.kind == "f":
        with np.errstate(all="ignore"):
            is_close = np.abs(got - want) <= tolerance * np.maximum(scale(want), np.abs(want))
            is_right = is_right | np.isfinite(want) & is_close | np.isnan(got) & np.isnan(want)
    if is_right.all():
        return None
    return f"{(~is_right).sum()} of {want.size} are wrong: expected {want[~is_right][0]}, got {got[~is_right][0]}"


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    # One for each case, and then the same twice more with opposite rounding errors.
    arrays: list[Array]

    @property
    def axes(self) -> list[Axis]:
        return list(zip(*(array.shape for array in self.arrays[:CASES]), strict=True))

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.arrays[0].dtype)

    def length(self, axis: int) -> int:
        """That of an axis that is the same in all cases."""
        if len(set(self.axes[axis])) > 1:
            raise Rejected
        return self.axes[axis][0]


def instance_norm_errors(y: Value, x: Value, gain: Value, bias: Value) -> list[Array]:
    """How far ONNX Runtime's `y` is from ONNX's formula, with the default epsilon, in each case.

    It computes `x * factor + (bias - mean * factor)`. Where a channel hardly varies, as in an image of one pixel, both
    products are hundreds of times `x`, and the bias loses its low bits between them.
    """
    errors = []
    for case in range(CASES):
        rows = x.arrays[case].astype(np.float64).reshape(*x.arrays[case].shape[:2], -1)
        normal = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
        exact = normal * gain.arrays[case][:, None] + bias.arrays[case][:, None]
        errors.append(np.abs(y.arrays[case] - exact.reshape(y.arrays[case].shape)))
    return errors


def fixed(*lengths: int) -> list[Axis]:
    return [(length,) * CASES for length in lengths]


class Graph:
    def __init__(self, seed: int) -> None:
        self.rng, self.numbers = Random(seed), np.random.default_rng(seed)
        self.opset = self.rng.choice([11, 13, 14, 17, 17, 17, 18, 19, 21, 22, 23, 24])
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.inputs: list[tuple[Value, onnx.ValueInfoProto]] = []
        self.values: list[Value] = []
        self.count = 0

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def _name(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def random(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        kind = np.dtype(dtype).kind
        if kind == "f":
            return np.asarray(self.numbers.uniform(-1, 1, shape)).astype(dtype)
        return np.asarray(self.numbers.integers(-9 * (kind == "i"), 3 if kind == "b" else 100, shape)).astype(dtype)

    def given(self, arrays: list[Array]) -> Value:
        """An input that has these values. Axes of the same lengths mostly have the same name."""
        value = Value(self._name(), arrays * 3)

        def declared(axis: Axis) -> int | str | None:
            if self.chance(0.97 if len(set(axis)) == 1 else 0):
                return axis[0]
            return self.rng.choices(["n" + "_".join(map(str, axis)), self._name(), None], [18, 1, 1])[0]

        shape = None if self.chance(0.02) else [declared(axis) for axis in value.axes]
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append((value, helper.make_tensor_value_info(value.name, kind, shape)))
        return value

    def input(self, axes: list[Axis], dtype: DTypeLike = np.float32) -> Value:
        return self.given([self.random(tuple(axis[case] for axis in axes), dtype) for case in range(CASES)])

    def constant(self, array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        value = Value(self._name(), [np.asarray(array, dtype)] * CASES * 3)
        self.constants[value.name] = numpy_helper.from_array(value.arrays[0], value.name)
        return value

    def weights(self, *shape: int) -> Value:
        return self.constant(self.random(shape))

    def scalar(self, number: float) -> Value:
        return self.constant(number, np.float32)

    def ints(self, *numbers: int) -> Value:
        """A list that is seldom an input."""
        array = np.array(numbers, np.int64)
        return self.given([array] * CASES) if self.chance(0.02) else self.constant(array)

    def operand(self, axes: list[Axis], dtype: DTypeLike = np.float32) -> Value:
        """An earlier value, a constant or a new input."""
        earlier = [value for value in self.values if value.axes == axes and value.dtype == dtype]
        if earlier and self.chance(0.6):
            return self.rng.choice(earlier)
        if all(len(set(axis)) == 1 for axis in axes) and self.chance(0.7):
            return self.constant(self.random(tuple(axis[0] for axis in axes), dtype))
        return self.input(axes, dtype)

    def broadcast_to(self, axes: list[Axis]) -> list[Axis]:
        """The axes of something that broadcasts to these."""
        if self.chance(0.35):
            return axes
        return [axis if self.chance(0.5) else fixed(1)[0] for axis in axes[self.rng.randint(0, len(axes)) :]]

    def _model(
        self, nodes: list[onnx.NodeProto], inputs: list[onnx.ValueInfoProto], outputs: list[str]
    ) -> onnx.ModelProto:
        read = {name for node in nodes for name in node.input}.union(outputs)
        constants = [tensor for name, tensor in self.constants.items() if name in read]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        versions = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        graph = helper.make_graph(nodes, "random", inputs, results, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=versions)

    def model(self, outputs: list[Value]) -> onnx.ModelProto:
        return self._model(self.nodes, [info for _, info in self.inputs], [output.name for output in outputs])

    def feeds(self, case: int) -> dict[str, Array]:
        return {value.name: value.arrays[case] for value, _ in self.inputs}

    def node(self, operator: str, inputs: list[Value | None], outputs: int, **attributes: object) -> list[Value]:
        domain = str(attributes.pop("domain", ""))
        names = [self._name() for _ in range(outputs)]
        read = [value.name if value else "" for value in inputs]
        node = helper.make_node(operator, read, names, f"{operator}_{names[0]}", None, domain, None, **attributes)
        fed = {value.name: value for value in inputs if value and value.name not in self.constants}
        kinds = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in fed.items()}
        try:
            infos = [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
            alone = session(self._model([node], infos, names))
            feeds = ({name: value.arrays[run] for name, value in fed.items()} for run in range(CASES * 3))
            runs = [alone.run(None, each) for each in feeds]
        except Exception as error:
            raise Rejected from error
        values = [Value(name, [run[slot] for run in runs]) for slot, name in enumerate(names)]
        for value in values:
            errors = instance_norm_errors(value, *filter(None, inputs)) if operator == "InstanceNormalization" else None
            self._round(value, None if operator in EXACT else inputs[0], errors)
        self.nodes.append(node)
        return values

    def op(self, operator: str, *inputs: Value | None, **attributes: object) -> Value:
        return self.node(operator, list(inputs), 1, **attributes)[0]

    def _round(self, value: Value, source: Value | None, errors: list[Array] | None) -> None:
        """Adds the errors of computing from `source` and any measured ones, and rejects a value with too much error."""
        if len({array.ndim for array in value.arrays}) > 1 or value.rank > 6:
            raise Rejected
        for case, exact in enumerate(value.arrays[:CASES]):
            if exact.size > MAX_ELEMENTS:
                raise Rejected
            size = NOISE * max(scale(exact), scale(source.arrays[case]) / 4) if source else 0
            signs = self.numbers.choice([-1, 1], exact.shape)
            for run, sign in ((CASES + case, 1), (2 * CASES + case, -1)):
                if value.dtype.kind == "f" and value.arrays[run].shape == exact.shape:
                    # An error that is there already must not be cancelled.
                    so_far = (value.arrays[run] > exact).astype(int) - (value.arrays[run] < exact)
                    noise = (size + (errors[case] if errors else 0)) * np.where(so_far, so_far, sign * signs)
                    value.arrays[run] = np.asarray(value.arrays[run] + noise, value.dtype)
                if difference(value.arrays[run], exact, TOLERANCE / 3):
                    raise Rejected
