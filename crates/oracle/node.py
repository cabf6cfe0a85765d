"""One of ONNX's node cases, and the calls of millstone that it turns into."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from cases import BF16, Array, Json
from numpy.typing import DTypeLike

FLOATS = (np.float32, np.float16, BF16)
BYTES = (np.uint8, np.int8)


class Unsupported(Exception):
    """The case needs something that millstone does not offer."""


@dataclass
class Node:
    operator: str
    attributes: dict[str, Any]
    inputs: dict[int, Array]  # by position; one that is left out is absent
    outputs: list[Array]
    rtol: float
    atol: float

    def expect(self, expected: Array, kind: str, **call: object) -> Json:
        """A call whose answer is held to ONNX's own tolerance, or to equality if it is of integers."""
        answer: Json = {"expected": as_rows(expected), "bound": None}
        if expected.dtype in FLOATS:
            rtol = max(self.rtol, 2.0**-6) if expected.dtype == BF16 else self.rtol  # as ONNX's runner does
            size = np.nan_to_num(np.abs(as_rows(expected).astype(np.float32)), posinf=0)
            answer["bound"] = (self.atol + rtol * size).astype(np.float32)
        return {"call": {"kind": kind} | call, "dims": expected.shape} | answer


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def require_type(array: Array, *types: DTypeLike) -> None:
    kinds = {"float64": "f64", "float8": "FP8", "float4": "FP4", "int": "integers", "uint": "integers"}
    name = array.dtype.name
    require(array.dtype in types, next((kind for start, kind in kinds.items() if name.startswith(start)), name))


def as_rows(array: Array, axis: int = -1) -> Array:
    """A matrix whose rows are the dimensions from `axis` on."""
    return array.reshape(prod(array.shape[:axis]), prod(array.shape[axis:]))


def affine(scales: object, zero_points: object) -> Json:
    return {"scales": np.ravel(np.asarray(scales)).tolist(), "zero_points": np.ravel(np.asarray(zero_points)).tolist()}
