"""Steps that are the layers of networks, as single operators and as exporters spell them out."""

from collections.abc import Callable
from typing import Any

import numpy as np
from graph import CASES, LOWEST, MICROSOFT, Graph, Rejected, Value, fixed
from tensors import Step, any_axis, binary, cut, poisoned, reduce, reduced, softmax, some_axes


def shared(g: Graph, x: Value) -> Value:
    """Sometimes lets other nodes read a value from the middle of a pattern."""
    if g.chance(0.1):
        g.values.append(x)
    return x


def either_way(g: Graph, operator: str, *sides: Value) -> Value:
    return shared(g, g.op(operator, *g.rng.sample(sides, 2)))


def dense(g: Graph, x: Value) -> Value:
    features = g.rng.choice([1, 3, 8, 16, 24])
    if x.rank == 2 and g.chance(0.5):
        a, b = g.rng.randrange(2), g.rng.randrange(2)
        weights = g.weights(*[x.length(1 - a), features][:: 1 - 2 * b])
        bias = g.operand(g.broadcast_to([x.axes[a], *fixed(features)])) if g.chance(0.7) else None
        return g.op(
            "Gemm",
            x,
            weights,
            bias,
            transA=a,
            transB=b,
            alpha=g.rng.choice([1.0, 0.5]),
            beta=g.rng.choice([1.0, 0.0, 2.0]),
        )
    y = shared(g, g.op("MatMul", x, g.weights(x.length(-1), features)))
    return either_way(g, "Add", y, g.weights(features)) if g.chance(0.6) else y


def product(g: Graph, x: Value) -> Value:
    batch, free = g.broadcast_to(x.axes[:-2]), g.rng.choice([*fixed(1, 5), *x.axes])
    if g.chance(0.1):
        return g.op("MatMul", x, g.operand(x.axes[-1:], x.dtype))
    if g.chance(0.5):
        return g.op("MatMul", x, g.operand([*batch, x.axes[-1], free], x.dtype))
    return g.op("MatMul", g.operand([*batch, free, x.axes[-2]], x.dtype), x)


def einsum(g: Graph, x: Value) -> Value:
    axes = dict(zip("abcdef", x.axes, strict=False)) | {"z": fixed(4)[0]}
    own = "".join(axes)[:-1]
    other = g.rng.sample(list(axes), g.rng.randint(1, min(3, len(axes))))
    letters = sorted({*own, *other})
    output = "".join(g.rng.sample(letters, g.rng.randint(max(len(letters) - 2, 0), len(letters))))
    others = [g.operand([axes[letter] for letter in other], x.dtype) for _ in range(g.rng.choice([0, 1, 1, 1, 1, 2]))]
    return g.op("Einsum", x, *others, equation=",".join([own, *["".join(other)] * len(others)]) + f"->{output}")


def in_doubles(g: Graph, x: Value) -> Value:
    step = g.rng.choice([binary, reduce, softmax, cut, einsum, product])
    return g.op("Cast", step(g, g.op("Cast", x, to=11)), to=1)


def quantised(g: Graph, x: Value) -> Value:
    depth, way = x.length(-1), g.rng.randrange(3)
    if way == 0:
        parameters = g.scalar(0.11), g.constant(g.rng.randint(0, 100), g.rng.choice([np.uint8, np.int8]))
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *parameters), *parameters)
    if way == 1:
        quants, step, zero = g.node("DynamicQuantizeLinear", [x], 3)
        sums = g.op("MatMulInteger", quants, g.constant(g.random((depth, 7), np.uint8)), zero, g.constant(40, np.uint8))
        return g.op("Mul", g.op("Cast", sums, to=1), g.op("Mul", step, g.scalar(0.01)))
    blocks = -(-depth // 16)
    quants = g.op("Reshape", g.constant(g.random((5, blocks * 8), np.uint8)), g.ints(5, blocks, 8))
    return g.op("MatMulNBits", x, quants, g.weights(5, blocks), domain=MICROSOFT, K=depth, N=5, bits=4, block_size=16)


def norm(g: Graph, x: Value) -> Value:
    way, axis = g.rng.randrange(7), g.rng.choice([-1, -1, any_axis(g, x)])
    if way < 2:
        affine = [g.operand(x.axes[axis:]) for _ in range(g.rng.randint(1, 2))]
        return g.op(g.rng.choice(["LayerNormalization"] * 3 + ["RMSNormalization"]), x, *affine, axis=axis)
    if way == 2:
        return g.op("LpNormalization", x, axis=axis, p=g.rng.randint(1, 2))
    if way == 3:
        channels = x.length(1)
        affine = [g.weights(channels), g.weights(channels)]
        if g.chance(0.5):
            return g.op("BatchNormalization", x, *affine, g.weights(channels), g.constant(g.random((channels,)) + 1.5))
        if g.chance(0.3) and g.opset >= 21:
            return g.op("GroupNormalization", x, *affine, num_groups=2)
        return g.op("InstanceNormalization", x, *affine)
    axes = [axis] if g.chance(0.8) else some_axes(g, x)
    if g.chance(0.6):
        x = shared(g, g.op("Sub", x, shared(g, reduced(g, "ReduceMean", x, axes))))
    squares = g.op("Pow", x, g.scalar(2)) if g.chance(0.6) else g.op("Mul", x, x)
    variance = shared(g, reduced(g, "ReduceMean", squares, axes if g.chance(0.9) else some_axes(g, x)))
    deviation = shared(g, g.op("Sqrt", either_way(g, "Add", variance, g.scalar(g.rng.choice([1e-5, 0.1])))))
    y = g.op("Div", x, deviation) if g.chance(0.5) else either_way(g, "Mul", x, g.op("Div", g.scalar(1), deviation))
    return either_way(g, "Mul", y, g.operand(x.axes[-1:])) if g.chance(0.6) else y


def activation(g: Graph, x: Value) -> Value:
    def near(number: float) -> Value:
        return g.scalar(number if g.chance(0.9) else number * 1.01)

    way = g.rng.randrange(4)
    if way < 2:
        gate = g.op("Sigmoid", x) if way else g.op("HardSigmoid", x, alpha=g.rng.choice([1 / 6, 1 / 6, 0.2]))
        return either_way(g, "Mul", x, shared(g, gate))
    if way == 2:
        gate = g.op("Erf", g.op("Div", x, near(2**0.5)) if g.chance(0.5) else either_way(g, "Mul", x, near(0.5**0.5)))
    else:
        cubic = either_way(g, "Add", x, either_way(g, "Mul", g.op("Pow", x, g.scalar(3)), near(0.044715)))
        gate = g.op("Tanh", either_way(g, "Mul", cubic, near(0.7978845608)))
    a, b, c = g.rng.sample([x, near(0.5), either_way(g, "Add", shared(g, gate), near(1))], 3)
    return either_way(g, "Mul", either_way(g, "Mul", a, b), c)


def window(g: Graph, x: Value, pads_under_taps: bool = False) -> tuple[list[int], dict[str, Any]]:
    rank = x.rank - 2
    if not 1 <= rank <= 3 or any(0 in axis for axis in x.axes[1:]):
        raise Rejected
    taps = (
        [g.rng.choice([1, 2, 3, 3, 4]) for _ in range(rank)] if g.chance(0.5) else [g.rng.choice([1, 2, 3, 3])] * rank
    )
    attributes: dict[str, Any] = {}
    if g.chance(0.5):
        attributes["strides"] = [g.rng.choice([1, 2, 2, 3]) for _ in taps]
    if g.chance(0.2):
        attributes["auto_pad"] = g.rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
        return taps, attributes
    if g.chance(0.2):
        attributes["dilations"] = [g.rng.randint(1, 2) for _ in taps]
    if g.chance(0.7):
        attributes["pads"] = [g.rng.randrange(count + (not pads_under_taps)) for count in taps * 2]
    return taps, attributes


def groups_of(g: Graph, channels: int) -> int:
    return g.rng.choice([1, 1, 1, channels, *[2] * (channels % 2 == 0)])


def convolution(g: Graph, x: Value) -> Value:
    (taps, attributes), channels = window(g, x), x.length(1)
    groups = groups_of(g, channels)
    filters = groups * g.rng.choice([1, 1, 2, 5, 16])
    shape = fixed(filters, channels // groups, *taps)
    weights = g.input(shape) if g.chance(0.05) else g.constant(g.random(tuple(axis[0] for axis in shape)) / 2)
    return g.op("Conv", x, weights, g.operand(fixed(filters)) if g.chance(0.6) else None, group=groups, **attributes)


def transposed_convolution(g: Graph, x: Value) -> Value:
    (taps, attributes), channels = window(g, x), x.length(1)
    groups, strides = groups_of(g, channels), attributes.get("strides", [1] * len(taps))
    filters = g.rng.choice([1, 2, 5])
    if g.chance(0.3):
        attributes["output_padding"] = [g.rng.randrange(stride) for stride in strides]
    if g.chance(0.3):
        attributes.pop("pads", None)
        attributes["output_shape"] = [
            max(x.length(2 + axis) * stride + g.rng.randint(-2, 2), 1) for axis, stride in enumerate(strides)
        ]
    bias = g.weights(filters * groups) if g.chance(0.6) else None
    return g.op("ConvTranspose", x, g.weights(channels, filters, *taps), bias, group=groups, **attributes)


def pool(g: Graph, x: Value) -> Value:
    taps, attributes = window(g, x, pads_under_taps=True)
    if g.chance(0.25):
        return g.op(g.rng.choice(["GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"]), x)
    if "auto_pad" in attributes and max(attributes.get("strides", [0])) > min(taps) + 1:
        # ONNX Runtime makes the padding negative, where exporters mean none.
        raise Rejected
    attributes |= {"kernel_shape": taps, "ceil_mode": g.rng.randrange(2)}
    # Versions differ on the divisor of a window that overhangs without `ceil_mode`.
    if g.chance(0.5) and (attributes["ceil_mode"] or g.opset < 19 or min(map(min, x.axes[2:])) > 2 * max(taps)):
        return g.op("AveragePool", x, count_include_pad=g.rng.randrange(2), **attributes)
    y = g.op("MaxPool", x, **attributes)
    if any(LOWEST in array for array in y.arrays):
        # ONNX gives no value to a window whose taps all miss the image.
        raise Rejected
    return y


def resize(g: Graph, x: Value) -> Value:
    if x.rank != 4:
        raise Rejected
    if g.chance(0.2):
        return g.op(g.rng.choice(["DepthToSpace", "SpaceToDepth"]), x, blocksize=2)
    modes = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    attributes = {"mode": g.rng.choice(["nearest", "linear"]), "coordinate_transformation_mode": g.rng.choice(modes)}
    if attributes["mode"] == "nearest":
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    # With other ratios, the nearest pixel hangs on rounding.
    if g.chance(0.5) or attributes["mode"] == "nearest":
        return g.op(
            "Resize", x, None, g.constant([1, 1, *g.rng.choices([2, 2, 1, 0.5, 1.5], k=2)], np.float32), **attributes
        )
    kept = g.op("Slice", g.op("Shape", x), g.ints(0), g.ints(2))
    return g.op("Resize", x, None, None, g.op("Concat", kept, g.ints(8, 4), axis=0), **attributes)


def recurrent(g: Graph, x: Value) -> Value:
    operator, gates = g.rng.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
    direction, ways = g.rng.choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
    if x.rank != 3 or any(0 in axis for axis in x.axes):
        raise Rejected
    size, (tokens, batch, _) = g.rng.choice([3, 20]), x.axes
    lengths = [g.numbers.integers(1, most + 1, count, np.int32) for most, count in zip(tokens, batch, strict=True)]
    optional: list[Callable[[], Value]] = [
        lambda: g.weights(ways, 2 * gates * size),
        lambda: g.given(lengths),
        *[lambda: g.operand([*fixed(ways), batch, *fixed(size)])] * 2,
        lambda: g.weights(ways, 3 * size),
    ]
    inputs: list[Value | None] = [x, g.weights(ways, gates * size, x.length(2))]
    inputs.append(g.constant(g.random((ways, gates * size, size)) / size))
    inputs += [make() if g.chance(0.5) else None for make in optional[: 5 if operator == "LSTM" else 3]]
    attributes: dict[str, Any] = {"clip": g.rng.choice([None, None, 0.6])}
    if switch := {"LSTM": "input_forget", "GRU": "linear_before_reset"}.get(operator):
        attributes[switch] = g.rng.randrange(2)
    if g.chance(0.3):
        names = ["Relu", "Tanh", "Sigmoid", "HardSigmoid", "LeakyRelu", "ScaledTanh", "Affine"]
        count = ways * max(gates - 1, 1)
        attributes["activations"] = g.rng.choices(names, k=count)
        attributes |= {name: g.random((count,)).tolist() for name in ("activation_alpha", "activation_beta")}
    outputs = g.node(operator, inputs, 2 + (operator == "LSTM"), hidden_size=size, direction=direction, **attributes)
    return g.rng.choice(outputs)


def skip_norm(g: Graph, x: Value) -> Value:
    is_centred, size = g.chance(0.5), x.length(-1)
    operator = "SkipLayerNormalization" if is_centred else "SkipSimplifiedLayerNormalization"
    optional = [g.weights(size) if g.chance(0.5) else None for _ in range(1 + is_centred)]
    inputs = [x, g.operand(x.axes), g.weights(size), *optional]
    return g.op(operator, *inputs, domain=MICROSOFT, epsilon=g.rng.choice([None, 0.01]))


def rotary(g: Graph, x: Value) -> Value:
    width, heads = x.length(-1), g.rng.choice([1, 2]) if x.rank == 3 else x.length(1)
    size = width // heads if x.rank == 3 else width
    pairs = g.rng.choice([size // 2, size // 4])
    if size % 2 or not pairs:
        raise Rejected
    shapes = [(1,)] * CASES if g.chance(0.5) else zip(x.axes[0], x.axes[-2], strict=True)
    positions = g.given([np.asarray(g.numbers.integers(0, 20, shape)) for shape in shapes])
    stated = {"num_heads": heads, "rotary_embedding_dim": 2 * pairs} if 2 * pairs < size or g.chance(0.5) else {}
    tables = (g.weights(64, pairs), g.weights(64, pairs))
    return g.op("RotaryEmbedding", x, positions, *tables, domain=MICROSOFT, interleaved=g.rng.randrange(2), **stated)


def attention(g: Graph, x: Value) -> Value:
    """Spelled out, with whatever the hidden keys and values may hold."""
    batch, count = g.broadcast_to(x.axes[:-2]), g.rng.choice([x.axes[-2], (7, 3), *fixed(6)])
    keys, values = g.operand([*batch, count, x.axes[-1]]), g.operand([*batch, count, g.rng.choice(fixed(4, 16))])
    seen = g.operand([*g.broadcast_to(x.axes[:-1]), count], np.bool_)
    if g.chance(0.5):
        seen = g.operand([count], np.bool_)
        hidden = g.op("Reshape", g.op("Not", seen), g.ints(-1, 1))
        keys, values = poisoned(g, keys, hidden), poisoned(g, values, hidden) if g.chance(0.1) else values
    scores = g.op("MatMul", x, g.op("Transpose", keys, perm=[*range(keys.rank - 2), keys.rank - 1, keys.rank - 2]))
    if g.chance(0.7):
        scores = g.op(g.rng.choice(["Mul", "Div"]), scores, g.scalar(g.rng.choice([0.25, 3, -2])))
    fill, way = g.scalar(g.rng.choice([-np.inf, LOWEST, -1e30])), g.rng.randrange(5)
    if way < 2:
        scores = g.op("Where", seen, scores, fill)
    elif way == 2:
        scores = g.op("Where", g.op("Not", seen), fill, scores)
    elif way == 3:
        scores = g.op("Add", scores, g.op("Where", seen, g.scalar(0), fill))
    weights = g.op("Softmax", scores, axis=-1)
    if g.chance(0.2):
        weights = g.op("Where", g.op("IsNaN", weights), g.scalar(0), weights)
    return g.op("MatMul", weights, values)


def attention_operator(g: Graph, x: Value) -> Value:
    if x.rank != 3 or any(0 in axis for axis in x.axes):
        raise Rejected
    (batch, tokens, _), way = x.axes, g.rng.randrange(3)
    heads, kv_heads = g.rng.choice([(2, 2), (4, 2), (3, 1)] if way else [(2, 2)])
    q, k, v = (g.op("MatMul", x, g.constant(g.random((x.length(2), 16 * n)) / 2)) for n in (heads, kv_heads, kv_heads))
    slots = g.rng.choice([*fixed(0, 5), (0, 9), (6, 2)])
    past: list[Value | None] = [g.input([batch, *fixed(kv_heads), slots, *fixed(16)]) for _ in range(2)]
    if g.chance(0.3):
        slots, past = fixed(0)[0], [None, None]
    total = tuple(old + new for old, new in zip(slots, tokens, strict=True))
    bias = (
        g.operand([g.rng.choice([batch, *fixed(1)]), *fixed(g.rng.choice([1, heads])), tokens, total])
        if g.chance(0.3)
        else None
    )
    attributes: dict[str, Any] = {"scale": g.rng.choice([None, 0.4])}
    if way == 0:
        padding = g.op("Cast", g.operand([batch, total], np.bool_), to=6) if g.chance(0.3) else None
        inputs = [q, k, v, g.weights(96) if g.chance(0.5) else None, padding, bias, *past]
        # With every key padded, the scores are rounded at the size of the fill.
        if padding and not all(array[:, 0].all() for array in padding.arrays):
            raise Rejected
        outputs = g.node(
            "MultiHeadAttention",
            inputs,
            3,
            domain=MICROSOFT,
            num_heads=heads,
            unidirectional=g.rng.randrange(2),
            **attributes,
        )
    elif way == 1:
        mask = bias or (g.operand([tokens, total], np.bool_) if g.chance(0.4) else None)
        filled = (
            None
            if past[0] or g.chance(0.5)
            else g.given([g.numbers.integers(1, n + 1, b) for b, n in zip(batch, total, strict=True)])
        )
        attributes |= {"is_causal": g.rng.randrange(2), "softcap": g.rng.choice([None, 2.0])}
        inputs = [q, k, v, mask, *past, *[filled] * bool(filled)]
        outputs = g.node(
            "Attention", inputs, 3 if past[0] else 1, q_num_heads=heads, kv_num_heads=kv_heads, **attributes
        )
    else:
        # Sequences may be short of their cache, which may have been made ahead of time.
        ends = [
            g.numbers.integers(tokens[case] + (slots[case] > 0), total[case] + 1, batch[case]) for case in range(CASES)
        ]
        last = g.given([(each - 1).astype(np.int32) for each in ends])
        longest = g.given([np.array(total[case] if bias else ends[case].max(), np.int32) for case in range(CASES)])
        angles = g.random((64, 8)) * 3
        rotates = g.chance(0.4)
        tables = [g.constant(table(angles)) if rotates else None for table in (np.cos, np.sin)]
        sides: list[Value | None] = [g.op("Concat", q, k, v, axis=2), None, None] if g.chance(0.3) else [q, k, v]
        attributes |= {
            "do_rotary": int(rotates),
            "rotary_interleaved": g.rng.randrange(2),
            "softcap": g.rng.choice([None, 2.0]),
        }
        attributes |= {"local_window_size": g.rng.choice([None, None, 3]), "num_heads": heads, "kv_num_heads": kv_heads}
        outputs = g.node(
            "GroupQueryAttention",
            [*sides, *past, last, longest, *tables, None, bias],
            3,
            domain=MICROSOFT,
            **attributes,
        )
    g.values.extend(outputs[1:])
    return outputs[0]


STEPS: dict[Step, float] = {
    dense: 9, product: 4, einsum: 3, in_doubles: 2, quantised: 2, norm: 8, activation: 3, convolution: 16,
    transposed_convolution: 5, pool: 10, resize: 4, recurrent: 4, rotary: 2,
    skip_norm: 2, attention: 5, attention_operator: 8,
}  # fmt: skip
