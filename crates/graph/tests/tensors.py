"""Steps that compute on elements, move them, or reduce them. Each adds a few nodes after `x`."""

from collections.abc import Callable

import numpy as np
from graph import CASES, LOWEST, Graph, Rejected, Value, fixed
from onnx import TensorProto

Step = Callable[[Graph, Value], Value]

LONGEST = 2**63 - 1
CONSTANTS = [0, 1, 1, -1, 2, 0.5, 6, 1e-8, 1 + 1e-7]


def any_axis(g: Graph, x: Value) -> int:
    return g.rng.randrange(-x.rank, x.rank)


def some_axes(g: Graph, x: Value) -> list[int]:
    axes = g.rng.sample(range(x.rank), g.rng.choice([1, 1, 1, 2, 2, 3]))
    return [axis - x.rank * g.chance(0.3) for axis in axes]


def with_axes(g: Graph, operator: str, x: Value, axes: list[int], since: int = 13, **attributes: object) -> Value:
    """The axes became an input in version `since`."""
    if g.opset >= since:
        return g.op(operator, x, g.ints(*axes), **attributes)
    return g.op(operator, x, axes=axes, **attributes)


def reduced(g: Graph, operator: str, x: Value, axes: list[int], **attributes: object) -> Value:
    return with_axes(g, operator, x, axes, 13 if operator == "ReduceSum" else 18, **attributes)


def length_of(g: Graph, x: Value, axis: int) -> Value:
    return g.op("Gather", g.op("Shape", x), g.ints(axis))


def unary(g: Graph, x: Value) -> Value:
    plain = """Relu Relu Relu Sigmoid Tanh Erf Exp Neg Abs HardSwish Softplus Softsign Sin Cos Floor Ceil Round Sign
        Selu Mish Identity Identity Dropout Reciprocal Atan Sinh Gelu"""
    if g.chance(0.8):
        return g.op(g.rng.choice(plain.split()), x)
    if g.chance(0.6):
        operator = g.rng.choice(["LeakyRelu", "Elu", "Celu", "HardSigmoid", "ThresholdedRelu"])
        return g.op(operator, x, alpha=g.rng.choice([0.1, 1 / 6, 1.0, 1.7]))
    if g.chance(0.5):
        return g.op("Clip", x, *(g.scalar(bound) if g.chance(0.8) else None for bound in (-0.3, 0.4)))
    positive = g.op("Add", g.op("Abs", x), g.scalar(0.1))
    if g.chance(0.5):
        return g.op("Pow", positive, g.scalar(g.rng.choice([2, 3, 0.5, -0.5, -1, 1.3, 0, 1])))
    return g.op(g.rng.choice(["Sqrt", "Log"]), positive)


def other_side(g: Graph, x: Value) -> Value:
    if g.chance(0.3):
        return g.constant(g.rng.choice(CONSTANTS), x.dtype)
    if g.chance(0.1):
        return g.constant(np.full([1] * g.rng.randint(1, 2) + [g.rng.choice([1, 3])], g.rng.choice(CONSTANTS)), x.dtype)
    if g.chance(0.15):
        return g.rng.choice(g.values)
    axes = g.broadcast_to(x.axes)
    return g.operand(
        [g.rng.choice(fixed(1, 3)) if axis == fixed(1)[0] and g.chance(0.3) else axis for axis in axes], x.dtype
    )


def binary(g: Graph, x: Value) -> Value:
    sides = [x, other_side(g, x)]
    g.rng.shuffle(sides)
    operator = g.rng.choice("Add Add Add Sub Sub Mul Mul Mul Div Div Min Max PRelu Sum Mean".split())
    return g.op(operator, *sides, *[other_side(g, x)] * (operator in ("Sum", "Mean", "Max") and g.chance(0.5)))


def condition(g: Graph, x: Value) -> Value:
    if g.chance(0.5):
        return g.operand(g.broadcast_to(x.axes), np.bool_)
    test = g.op(g.rng.choice(["Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual"]), x, other_side(g, x))
    if g.chance(0.3):
        test = g.op(g.rng.choice(["And", "Or", "Xor"]), test, g.operand(g.broadcast_to(x.axes), np.bool_))
    return g.op("Not", test) if g.chance(0.2) else test


def select(g: Graph, x: Value) -> Value:
    sides = [x, other_side(g, x)]
    g.rng.shuffle(sides)
    if g.chance(0.2):
        return g.op("Mul", x, g.op("Cast", condition(g, x), to=1))
    return g.op("Where", condition(g, x), *sides)


def through_integers(g: Graph, x: Value) -> Value:
    whole = g.op("Cast", g.op("Mul", x, g.scalar(20)), to=g.rng.choice([6, 7]))
    for _ in range(g.rng.randint(0, 2)):
        divisor = g.constant(g.rng.choice([2, 3, -4, 8]), whole.dtype)
        steps: list[Callable[[Value], Value]] = [
            lambda y: g.op(g.rng.choice(["Add", "Sub", "Mul", "Min", "Max"]), y, other_side(g, y)),
            lambda y, by=divisor: g.op(g.rng.choice(["Div", "Mod", "Mul"]), y, by),  # type: ignore[misc]
            lambda y: reduced(g, g.rng.choice(["ReduceSum", "ReduceMax", "ReduceMean"]), y, some_axes(g, y)),
            lambda y: g.rng.choice([transpose, cut, reshape, running_sum, gather])(g, y),
        ]
        whole = g.rng.choice(steps)(whole)
    return g.op("Div", g.op("Cast", whole, to=1), g.scalar(20))


def transpose(g: Graph, x: Value) -> Value:
    return g.op("Transpose", x, perm=g.rng.sample(range(x.rank), x.rank) if g.chance(0.9) else None)


def reshape(g: Graph, x: Value) -> Value:
    axis, way = g.rng.randrange(x.rank), g.rng.randrange(7)
    if way == 0:
        return g.op("Flatten", x, axis=g.rng.randint(-x.rank, x.rank))
    if way == 1:
        return with_axes(g, "Unsqueeze", x, g.rng.sample(range(x.rank + 1), g.rng.randint(1, 2)))
    if way == 2:
        units = [axis for axis, lengths in enumerate(x.axes) if set(lengths) == {1}]
        return (
            with_axes(g, "Squeeze", x, g.rng.sample(units, g.rng.randint(1, len(units))))
            if units
            else g.op("Squeeze", x)
        )
    parts: list[Value | int] = [
        lengths[0] if len(set(lengths)) == 1 and g.chance(0.7) else length_of(g, x, index)
        for index, lengths in enumerate(x.axes)
    ]
    if way == 3:
        parts[axis : axis + 2] = [
            -1 if g.chance(0.5) else g.op("Mul", length_of(g, x, axis), length_of(g, x, axis + 1))
        ]
    elif way == 4:
        factor = g.rng.choice([factor for factor in (2, 3, 4) if not any(length % factor for length in x.axes[axis])])
        rest = -1 if g.chance(0.5) else g.op("Div", length_of(g, x, axis), g.ints(factor))
        parts[axis : axis + 1] = g.rng.sample([factor, rest], 2)
    elif way == 5:
        parts = [*[0] * axis, -1]
    else:
        g.rng.shuffle(parts)
    numbers = [part for part in parts if isinstance(part, int)]
    if len(numbers) == len(parts):
        return g.op("Reshape", x, g.ints(*numbers))
    return g.op("Reshape", x, g.op("Concat", *(g.ints(p) if isinstance(p, int) else p for p in parts), axis=0))


def cut(g: Graph, x: Value) -> Value:
    axes = some_axes(g, x)
    steps = [g.rng.choice([1, 1, 1, 2, 2, 3, -1, -1, -2]) for _ in axes]

    def bound(axis: int, is_low: bool) -> int:
        length = x.axes[axis][0]
        if g.chance(0.25):
            return g.rng.randint(-length - 2, length + 2)
        return g.rng.choice(
            [0, 0, 1, 2, -length, -LONGEST - 1, -3] if is_low else [length, LONGEST, 1000, -1, length - 1]
        )

    starts = g.ints(*(bound(axis, step > 0) for axis, step in zip(axes, steps, strict=True)))
    ends = g.ints(*(bound(axis, step < 0) for axis, step in zip(axes, steps, strict=True)))
    if len(axes) == 1 and g.chance(0.2):
        other = g.rng.choice(g.values)
        length = g.op(
            g.rng.choice(["Div", "Sub", "Min"]), length_of(g, other, any_axis(g, other)), g.ints(g.rng.randint(1, 3))
        )
        length = g.op("Neg", length) if g.chance(0.3) else length
        starts, ends = (length, ends) if g.chance(0.5) else (starts, length)
    return g.op("Slice", x, starts, ends, g.ints(*axes), g.ints(*steps) if set(steps) != {1} or g.chance(0.5) else None)


def split(g: Graph, x: Value) -> Value:
    axis = any_axis(g, x)
    if g.chance(0.5):
        parts = g.node("Split", [x], 2, axis=axis, num_outputs=2 if g.opset >= 18 else None)
    else:
        first = g.rng.randrange(1, x.length(axis))
        parts = g.node("Split", [x, g.ints(first, x.length(axis) - first)], 2, axis=axis)
    g.rng.shuffle(parts)
    g.values.append(parts[0])
    return parts[1]


def from_data(g: Graph, x: Value) -> Value:
    """A shape that only a run can tell."""
    axis = any_axis(g, x)
    chosen = g.given([np.append(True, g.random((length,), np.bool_)[1:]) for length in x.axes[axis]])
    way = g.rng.randrange(5)
    if way == 0:
        return g.op("Compress", x, chosen, axis=axis)
    if way == 1:
        return g.op("Gather", x, g.op("Reshape", g.op("NonZero", chosen), g.ints(-1)), axis=axis)
    large = g.given([np.arange(20) < count for count in g.rng.choices([1, 2, 3], k=CASES)])
    count = reduced(g, "ReduceSum", g.op("Cast", large, to=TensorProto.INT64), [0])
    if way == 2:
        return g.op("Reshape", x, g.op("Concat", count, g.ints(-1), axis=0))
    shape = g.op("Concat", count, g.ints(*[1] * x.rank), axis=0)
    return g.op("Expand", x, shape) if way == 3 else g.op("Add", x, g.op("ConstantOfShape", shape))


def concat(g: Graph, x: Value) -> Value:
    axis, axes = any_axis(g, x), x.axes
    axes[axis] = g.rng.choice([axes[axis], axes[axis], *fixed(0, 1, 3), (0, 4)])
    parts = [x, *(g.operand(axes, x.dtype) for _ in range(g.rng.choice([0, 1, 1, 1, 2])))]
    g.rng.shuffle(parts)
    return g.op("Concat", *parts, axis=axis)


def pad(g: Graph, x: Value) -> Value:
    mode = g.rng.choice(["constant", "constant", "constant", "reflect", "edge", "wrap"])
    amounts = [0, 1, 2, *[-1] * (mode == "constant")]
    pads = [g.rng.choice(amounts) if axis >= x.rank - 2 else 0 for _ in range(2) for axis in range(x.rank)]
    if mode != "constant" and max(pads) >= min(min(axis) for axis in x.axes[-2:]):
        raise Rejected
    return g.op("Pad", x, g.ints(*pads), g.scalar(0.7) if mode == "constant" and g.chance(0.3) else None, mode=mode)


def repeat(g: Graph, x: Value) -> Value:
    if g.chance(0.3):
        return g.op("Tile", x, g.ints(*(g.rng.choice([1, 1, 2]) for _ in x.axes)))
    if g.chance(0.5):
        return g.op("Expand", x, g.op("Shape", g.rng.choice(g.values)))
    lengths = [g.rng.choice([1, 3]) if set(axis) == {1} else 1 for axis in x.axes]
    return g.op("Expand", x, g.ints(*[2] * g.chance(0.3), *lengths))


def gather(g: Graph, x: Value) -> Value:
    axis = any_axis(g, x)
    least = min(x.axes[axis])
    if g.chance(0.2):
        return g.op(
            "GatherElements",
            x,
            g.given([np.asarray(g.numbers.integers(-least, least, a.shape)) for a in x.arrays[:CASES]]),
            axis=axis,
        )
    shape = g.rng.choice([(), (), (1,), (3,), (2, 2)])
    return g.op("Gather", x, g.constant(g.numbers.integers(-least, least, shape)), axis=axis)


def positions(g: Graph, x: Value) -> Value:
    """What exporters make of `arange`, of `ones_like`, and of a table that is cut to the length."""
    length, way = length_of(g, x, -1), g.rng.randrange(3)
    if way == 0:
        limit = with_axes(g, "Squeeze", length, [0])
        made = g.op(
            "Div", g.op("Cast", g.op("Range", g.constant(0), limit, g.constant(1)), to=1), g.op("Cast", limit, to=1)
        )
    elif way == 1:
        made = g.op("Add", g.op("ConstantOfShape", g.op("Shape", x)), g.scalar(0.5))
        made = (
            g.op("Trilu", made, g.constant(g.rng.randint(-1, 1)), upper=g.rng.randrange(2)) if g.chance(0.5) else made
        )
    else:
        made = g.op("Slice", g.weights(64), g.ints(0), length)
    return g.op(g.rng.choice(["Add", "Mul"]), x, made)


def reduce(g: Graph, x: Value) -> Value:
    operator = "Reduce" + g.rng.choice("Mean Mean Mean Sum Sum Max Max Min L1 L2 LogSumExp SumSquare Prod".split())
    if g.chance(0.1):
        return g.op(operator, x, keepdims=g.rng.randrange(2))
    y = reduced(g, operator, x, some_axes(g, x), keepdims=int(g.chance(0.6)))
    return g.op(g.rng.choice(["Sub", "Mul", "Div"]), x, y) if g.chance(0.3) else y


def rank(g: Graph, x: Value) -> Value:
    axis = any_axis(g, x)
    if g.chance(0.4):
        return g.node("TopK", [x, g.ints(g.rng.randint(1, 3))], 2, axis=axis, largest=g.rng.randrange(2))[0]
    last = g.rng.randrange(2) if g.opset > 11 else None
    place = g.op(g.rng.choice(["ArgMax", "ArgMin"]), x, axis=axis, keepdims=g.rng.randrange(2), select_last_index=last)
    return g.op("Cast", place, to=1)


def running_sum(g: Graph, x: Value) -> Value:
    return g.op("CumSum", x, g.constant(any_axis(g, x)), exclusive=g.rng.randrange(2), reverse=g.rng.randrange(2))


def softmax(g: Graph, x: Value) -> Value:
    return g.op(g.rng.choice(["Softmax", "Softmax", "LogSoftmax"]), x, axis=any_axis(g, x) if g.chance(0.7) else -1)


def poisoned(g: Graph, x: Value, hidden: Value) -> Value:
    """`x` with NaN or an infinity in the hidden places."""
    way = g.rng.randrange(3)
    if way == 0:
        return g.op("Where", hidden, g.scalar(g.rng.choice([np.nan, np.inf, -np.inf])), x)
    seen = g.op("Cast", g.op("Not", hidden), to=1)
    return g.op("Div", g.op("Mul", x, seen) if way == 1 else x, seen)


def masked(g: Graph, x: Value) -> Value:
    hidden = g.op("Not", g.operand(g.broadcast_to(x.axes), np.bool_))
    x = poisoned(g, x, hidden)
    for _ in range(g.rng.randint(0, 2)):
        x = g.op(g.rng.choice(["Add", "Mul", "Sub", "Max", "Min"]), x, other_side(g, x))
    fill = g.scalar(g.rng.choice([-np.inf, -np.inf, LOWEST, -1e4, 0]))
    y = g.op("Where", hidden, fill, x) if g.chance(0.5) else g.op("Where", g.op("Not", hidden), x, fill)
    ends: list[Callable[[], Value]] = [
        lambda: y,
        lambda: g.op("Softmax", y, axis=any_axis(g, y)),
        lambda: reduced(g, "ReduceMax", y, some_axes(g, y)),
        lambda: g.op(g.rng.choice(["Exp", "Relu", "Sigmoid", "Tanh"]), y),
    ]
    return g.rng.choice(ends)()


STEPS: dict[Step, float] = {
    unary: 10, binary: 14, select: 3, through_integers: 2, transpose: 6, reshape: 7, cut: 9,
    split: 2, concat: 3, pad: 2, repeat: 2, gather: 2, positions: 2, reduce: 5, rank: 1, running_sum: 1, softmax: 4,
    masked: 4,
}  # fmt: skip
