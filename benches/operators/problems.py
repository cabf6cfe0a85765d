"""The operands of a case, and its answer in f64."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
from case_list import Case
from method import COLD_BYTES
from numpy.typing import NDArray

Array = NDArray[Any]
TYPES: dict[str, Any] = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "u8": np.uint8,
    "i8": np.int8,
}
# Of the relative error, by output type. An integer may be off by one.
TOLERANCES = {"f32": 1e-5, "f16": 1e-3, "bf16": 4e-3, "u8": 1, "i8": 1}
SETTINGS = {"slope": 0.125, "epsilon": 1e-5, "scale": 1 / 32}
rng = np.random.default_rng()


@dataclass
class Problem:
    case: Case
    inputs: list[Array]
    settings: dict[str, float]
    wanted: Array
    output_type: str

    @property
    def copies(self) -> int:
        """A cold case cycles through this many copies of all inputs but the first, as decoding a real model does."""
        return -(-COLD_BYTES // sum(held.nbytes for held in self.inputs[1:])) if self.case["cold"] else 1

    def channels_last(self) -> "Problem":
        x, *rest = self.inputs
        return replace(self, inputs=[x.transpose(0, 2, 3, 1), *rest], wanted=self.wanted.transpose(0, 2, 3, 1))

    def error(self, answer: Array) -> float:
        """In units of the tolerance. That is for the answer as a whole; one element may be off by eight times more."""
        miss, tolerance = np.abs(answer.astype(np.float64) - self.wanted), TOLERANCES[self.output_type]
        if self.output_type in ("u8", "i8"):
            return float(miss.max())
        typical = np.sqrt(np.mean(self.wanted**2)) or 1.0  # a ReLU may leave only zeros
        worst = np.max(miss / np.maximum(np.abs(self.wanted), typical))
        return float(np.maximum(np.sqrt(np.mean(miss**2)) / typical, worst / 8) / tolerance)


def aligned(array: Array) -> Array:
    """A row-major copy that starts on 64 bytes."""
    room = np.empty(array.nbytes + 64, np.uint8)
    copy = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def normal(shape: tuple[int, ...], type_name: str = "f32", deviation: float = 1) -> Array:
    return (rng.standard_normal(shape, np.float32) * deviation).astype(TYPES[type_name])


def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), np.float64).reshape(x.shape)


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def rms_norm(x: Array, scale: Array) -> Array:
    return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + SETTINGS["epsilon"]) * scale)


def rotary(x: Array, cos: Array, sin: Array) -> Array:
    """Each row is a token's heads, and the two halves of a head pair up."""
    a, b = np.split(x.reshape(len(x), -1, 2 * cos.shape[1]), 2, axis=-1)
    cos, sin = cos[:, None], sin[:, None]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).reshape(x.shape)


ROUTINES: dict[str, Callable[..., Array]] = {
    "exp": np.exp,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": erf,
    "gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "gelu-tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hard-swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "relu": lambda x: np.maximum(x, 0),
    "leaky-relu": lambda x: np.maximum(x, x * SETTINGS["slope"]),
    "add": np.add,
    "mul": np.multiply,
    "softmax": lambda x: np.exp(log_softmax(x)),
    "log-softmax": log_softmax,
    "layer-norm": lambda x, scale, shift: rms_norm(x - x.mean(-1, keepdims=True), scale) + shift,
    "rms-norm": rms_norm,
    "sum": lambda x: x.sum(-1, keepdims=True),
    "max": lambda x: x.max(-1, keepdims=True),
    "rotary": rotary,
    "transpose": np.transpose,
    "convert": lambda x: x,
    "quantize": lambda x: np.clip(np.rint(x / SETTINGS["scale"]), -128, 127),
    "dequantize": lambda x: x * SETTINGS["scale"],
}


def routine(case: Case) -> Problem:
    (rows, cols), source = case.dims, case.options["type"]
    x = rng.integers(-128, 128, case.dims, np.int8) if case.name == "dequantize" else normal(case.dims, source, 2)
    angles = normal((rows, 32), deviation=3)
    others = {
        "add": [normal(case.dims, source)],
        "mul": [np.sign(normal(case.dims, source))],  # so that repeating it in place keeps the magnitudes
        "layer-norm": [normal((cols,)), normal((cols,))],
        "rms-norm": [normal((cols,))],
        "rotary": [np.cos(angles), np.sin(angles)],
    }
    inputs = [x, *others.get(case.name, [])]
    wanted = ROUTINES[case.name](*(array.astype(np.float64) for array in inputs))
    target = {"convert": case.options["to"], "quantize": "i8"}.get(case.name, source)
    return Problem(case, inputs, SETTINGS | {"inplace": case["inplace"]}, wanted, target)


def attention(case: Case) -> Problem:
    (heads, queries, width), (kv_heads, keys, _) = case.dims, case.key_dims()
    inputs = [normal((1, *case.dims)), *(normal((1, *case.key_dims()), case.options["cache"]) for _ in "kv")]
    q, k, v = (array[0].astype(np.float64) for array in inputs)
    mask = np.triu(np.full((queries, keys), -np.inf), keys - queries + 1) if case["causal"] else 0
    shared = (head * kv_heads // heads for head in range(heads))
    wanted = [np.exp(log_softmax(q[head] @ k[own].T / width**0.5 + mask)) @ v[own] for head, own in enumerate(shared)]
    return Problem(case, inputs, {"causal": case["causal"]}, np.stack(wanted)[None], "f32")


def taps(case: Case, x: Array, padding: float) -> Array:
    """What each place of the kernel sees: [channels, places, height, width], by the output's height and width."""
    (_, height, width), pad, stride = case.image_dims(), (case["pad"],) * 2, case["stride"]
    padded = np.pad(x[0].astype(np.float64), ((0, 0), pad, pad), constant_values=padding)
    places = product(range(0, case["kernel"] * case["dilation"], case["dilation"]), repeat=2)
    return np.stack([padded[:, i::stride, j::stride][:, :height, :width] for i, j in places], axis=1)


def convolve(case: Case, x: Array, w: Array, bias: Array) -> Array:
    (out, height, width), groups = case.image_dims(), case["groups"]
    sums = w.reshape(groups, out // groups, -1) @ taps(case, x, 0).reshape(groups, -1, height * width)
    y = sums.reshape(1, out, height, width) + bias[:, None, None]
    return np.asarray(np.clip(y, 0 if case["relu"] or case["relu6"] else -np.inf, 6 if case["relu6"] else np.inf))


def image(case: Case) -> Problem:
    names = "kernel", "stride", "dilation", "pad", "groups", "relu", "relu6"
    settings: dict[str, float] = {name: case[name] for name in names}
    if case.name != "conv":
        x = normal((1, *case.dims))
        pool = np.nanmax if case.name == "max-pool" else np.nanmean
        return Problem(case, [x], settings, pool(taps(case, x, np.nan), axis=1)[None], "f32")
    shape = (case.image_dims()[0], case.dims[0] // case["groups"], case["kernel"], case["kernel"])
    spread = math.prod(shape[1:]) ** -0.5
    if case.options["type"] == "f32":
        inputs = [normal((1, *case.dims)), normal(shape, deviation=2 * spread), normal(shape[:1])]
        return Problem(case, inputs, settings, convolve(case, *inputs), "f32")
    x_scale, w_scale, y_scale = 1 / 128, 2.0 ** round(math.log2(spread / 64)), 1 / 64
    # 7-bit weights, on which no peer saturates without VNNI. The bias is a whole number of the sums' units.
    x, w = rng.integers(0, 256, (1, *case.dims), np.uint8), rng.integers(-63, 64, shape, np.int8)
    bias = np.rint(normal(shape[:1]) / (x_scale * w_scale)) * np.float32(x_scale * w_scale)
    wanted = np.clip(np.rint(convolve(case, x * x_scale, w * w_scale, bias) / y_scale), 0, 255)
    settings |= {"x_scale": x_scale, "w_scale": w_scale, "y_scale": y_scale}
    return Problem(case, [x, w, bias], settings, wanted, "u8")


def draw(case: Case) -> Problem:
    return {"routine": routine, "attention": attention, "image": image}[case.family](case)
