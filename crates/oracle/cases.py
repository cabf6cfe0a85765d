"""The file of cases that the Rust program reads, and the error that a product is allowed."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray
from safetensors.numpy import save_file

Array = NDArray[Any]
Json = dict[str, Any]

FEATURES = 37  # two panels and a part
TOKENS = (1, 2, 3, 5, 8, 41)  # on both sides of each choice that dispatch makes
N = max(TOKENS)
BF16 = ml_dtypes.bfloat16
NO_ERROR = np.zeros(1)  # unlike equal bits, it lets a zero lose its sign


@dataclass
class Suite:
    rng: np.random.Generator
    cases: list[Json] = field(default_factory=list)
    operators: list[Json] = field(default_factory=list)  # each with its node cases
    substitutes: Counter[str] = field(default_factory=Counter)  # why ONNX Runtime was not the oracle, and how often

    def add(self, name: str, weights: Json, *checks: Json) -> None:
        self.cases.append({"name": name, "weights": weights, "checks": checks})

    def save(self, path: Path) -> None:
        """Each array becomes a tensor, and its name takes its place in the JSON."""
        tensors: dict[str, Array] = {}

        def store(array: Array) -> str:
            tensors[name := str(len(tensors))] = np.ascontiguousarray(array)
            return name

        cases = json.dumps({"matrices": self.cases, "operators": self.operators}, default=store).encode()
        save_file(tensors | {"cases": np.frombuffer(cases, np.uint8)}, path)

    def integers(self, dtype: DTypeLike, *shape: int) -> Array:
        """Over the whole range of the type."""
        return (
            np.frombuffer(self.rng.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape).copy()
        )

    def activations(self, k: int) -> Array:
        """Normal, with a few channels of outliers."""
        return (self.rng.standard_normal((N, k)) * np.where(self.rng.random(k) < 0.01, 20, 1)).astype(np.float32)

    def roundable_activations(self, k: int, group: int) -> Array:
        """Values that rounding to ±120 keeps, in any groups from 16 to `group`: fast precision has no excuse."""
        quants = self.rng.integers(-120, 121, (N, k))
        quants[:, ::16] = self.rng.choice([-120, 120], quants[:, ::16].shape)
        scales = np.repeat(2.0 ** self.rng.integers(-8, -4, (N, -(-k // group))), group, axis=1)[:, :k]
        return np.asarray(quants * scales, np.float32)

    def products(self, w: Array, group: int | None, reach: Array | None = None) -> Iterator[Json]:
        """Checks against f64 on the dequantised weights. Fast precision rounds activations in `group`, if at all.

        It sums quants and offsets apart, so its error goes by their size: `reach`, or else the group's largest weight.
        """
        x = self.activations(w.shape[1])
        yield linear("exact", x, product(x, w), summing_error(x, w))
        if group is None:
            yield linear("fast", x, product(x, w), summing_error(x, w), "fast")
            return
        peaks = group_peaks(w, group) if reach is None else np.broadcast_to(reach, w.shape)
        yield linear("fast", x, product(x, w), summing_error(x, peaks) + rounding_error(x, w, group), "fast")
        x = self.roundable_activations(w.shape[1], group)
        yield linear("fast, with nothing to round", x, product(x, w), summing_error(x, peaks), "fast")


def check(name: str, call: Json, expected: Array, bound: Array | None = None) -> Json:
    """With no bound, the bits must be equal."""
    bounds = None if bound is None else np.broadcast_to(bound, expected.shape).astype(np.float32)
    return {"name": name, "call": call, "expected": expected, "bound": bounds}


def rows(expected: Array, bound: Array | None = None) -> Json:
    return check("rows", {"kind": "rows"}, expected, bound)


def linear(name: str, x: Array, y: Array, bound: Array | None, precision: str = "exact", **options: object) -> Json:
    return check(name, {"kind": "linear", "x": x, "precision": precision, "tokens": TOKENS} | options, y, bound)


def from_bytes(name: str, stored: Array, depth: int) -> Json:
    return {"kind": "bytes", "format": name, "bytes": stored.view(np.uint8), "depth": depth}


def product(x: Array, w: Array) -> Array:
    return np.asarray(x.astype(np.float64) @ w.astype(np.float64).T, np.float32)


def group_peaks(values: Array, group: int) -> Array:
    """Each value replaced by the largest magnitude in its group."""
    k = values.shape[1]
    peaks = np.maximum.reduceat(np.abs(values.astype(np.float64)), np.arange(0, k, group), axis=1)
    return np.repeat(peaks, group, axis=1)[:, :k]


def summing_error(x: Array, w: Array) -> Array:
    """What f32 sums may lose, in any order."""
    return np.asarray(product(np.abs(x), np.abs(w)) * (4 + 2 * np.sqrt(x.shape[1])) * 2.0**-24)


def rounding_error(x: Array, w: Array, group: int) -> Array:
    """The documented bound of fast precision."""
    return product(np.minimum(group_peaks(x, 256) / 240, group_peaks(x, group) / 120), np.abs(w))


def last_place(y: Array) -> Array:
    """At least the distance to the next value of its type."""
    info = ml_dtypes.finfo(y.dtype)  # type: ignore[no-untyped-call]
    return np.asarray(np.abs(y.astype(np.float64)) * float(info.eps) + float(info.smallest_subnormal))
