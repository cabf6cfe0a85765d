"""Compares fast precision's error with ggml's, on the weights and activations of a real model."""

import argparse
import ctypes
import sys
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from model import Linear, Matrix, capture
from numpy.typing import NDArray

FORMATS = {"q4_0": 2, "q5_0": 6, "q8_0": 8, "q4_k": 12, "q5_k": 13, "q6_k": 14}  # with ggml's numbers
TARGET = 1.5
TEXT = Path(__file__).resolve().parents[2] / "LICENSE-APACHE"
Blocks = NDArray[np.uint8]


class Case(ctypes.Structure):
    """As in ../yardstick/native/contender.h."""

    _fields_ = [
        *((name, c_char_p) for name in ("contender", "kind")),
        *((name, c_size_t) for name in ("m", "k", "n", "threads")),
        *(("w", c_void_p), ("w_bytes", c_size_t), ("x", c_void_p), ("y", c_void_p)),
        *((name, c_size_t * 2) for name in ("w_strides", "x_strides", "y_strides")),
        *((name, c_size_t) for name in ("x_len", "y_len")),
    ]


def multiply(library: ctypes.CDLL, name: str, kind: str, blocks: Blocks, x: Matrix) -> Matrix:
    (n, k), m = x.shape, len(blocks)
    y = np.full((n, m), np.nan, np.float32)
    buffers = blocks.ctypes.data, blocks.size, x.ctypes.data, y.ctypes.data
    case = Case(name.encode(), kind.encode(), m, k, n, 1, *buffers, (k, 1), (k, 1), (m, 1), x.size, y.size)
    library.yard_prepare.restype = c_void_p
    if not (prepared := library.yard_prepare(ctypes.byref(case))):
        sys.exit(f"{name} cannot multiply {kind}")
    library.yard_run(c_void_p(prepared))
    return y


def quantise(ggml: ctypes.CDLL, kind: str, w: Matrix) -> tuple[Blocks, Matrix]:
    """ggml's blocks, and the weights that they stand for."""
    m, k = w.shape
    ggml.ggml_row_size.restype = c_size_t
    blocks, stored = np.empty((m, ggml.ggml_row_size(FORMATS[kind], c_int64(k))), np.uint8), np.empty_like(w)
    ggml.ggml_quantize_chunk(FORMATS[kind], w.ctypes, blocks.ctypes, c_int64(0), c_int64(m), c_int64(k), None)
    getattr(ggml, f"dequantize_row_{kind.replace('k', 'K')}")(blocks.ctypes, stored.ctypes, c_int64(w.size))
    return blocks, stored


def errors(libraries: dict[str, ctypes.CDLL], kind: str, layer: Linear) -> list[float]:
    """Each library's relative error against f64, averaged over tokens so that one huge token cannot hide the rest."""
    block = 256 if kind.endswith("k") else 32
    w, x = (np.ascontiguousarray(matrix[:, : matrix.shape[1] // block * block]) for matrix in (layer.w, layer.x))
    blocks, stored = quantise(libraries["ggml"], kind, w)
    exact = x.astype(np.float64) @ stored.astype(np.float64).T
    misses = (multiply(library, name, kind, blocks, x) - exact for name, library in libraries.items())
    return [float(np.mean(np.linalg.norm(miss, axis=1) / np.linalg.norm(exact, axis=1))) for miss in misses]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millstone", help="the contender library")
    parser.add_argument("ggml", help="the yardstick's ggml.so")
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()

    layers, perplexity = capture(" ".join(args.text.read_text().split()), args.tokens)
    peak = max(np.abs(layer.x).max() / np.median(np.abs(layer.x)) for layer in layers)
    print(f"{len(layers)} matrices, perplexity {perplexity:.1f}, outliers up to {peak:.0f} times their layer's median")
    libraries = {name: ctypes.CDLL(getattr(args, name)) for name in ("millstone", "ggml")}
    print(f"{'format':8}{'millstone':>12}{'ggml':>12}{'ratio':>8}{'worst':>8}")
    passed = True
    for kind in FORMATS:
        ours, theirs = np.array([errors(libraries, kind, layer) for layer in layers]).T
        worst = int(np.argmax(ratios := ours / theirs))
        means = f"{ours.mean():12.3e}{theirs.mean():12.3e}{ours.mean() / theirs.mean():8.3f}"
        print(f"{kind:8}{means}{ratios[worst]:8.3f}  {layers[worst].name}", flush=True)
        passed &= bool(ratios[worst] <= TARGET)
    sys.exit(None if passed else f"An error is more than {TARGET} times ggml's.")


if __name__ == "__main__":
    main()
