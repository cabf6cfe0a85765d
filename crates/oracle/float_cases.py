"""f16, bf16 and FP8, against NumPy and `ml_dtypes`."""

from itertools import product as combinations

import ml_dtypes
import numpy as np
from cases import BF16, FEATURES, NO_ERROR, Suite, from_bytes, last_place, linear, product, rows, summing_error

FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": BF16}


def add_conversions(suite: Suite, name: str) -> None:
    every = np.arange(1 << 16, dtype=np.uint16).view(FLOATS[name]).reshape(-1, 64)
    wide = every.astype(np.float32)
    suite.add(f"every {name} weight", from_bytes(name, every, 64), rows(wide))

    # Each value, each tie between two neighbours, and the floats next to each tie.
    finite = wide[np.isfinite(wide).all(axis=1)]
    following = (finite.astype(every.dtype).view(np.uint16) + 1).view(every.dtype).astype(np.float64)
    ties = ((finite + following) / 2).astype(np.float32)
    ties[np.isinf(ties)] = np.finfo(np.float32).max
    x = np.concatenate(
        [finite, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2, where=ties < 1e38, out=+ties)]
    )
    x = x[np.isfinite(x).all(axis=1)]
    suite.add(
        f"identity with {name}",
        from_bytes("f32", np.eye(64, dtype=np.float32), 64),
        linear("every activation", finite.astype(every.dtype), finite, NO_ERROR, tokens=[1, len(finite)]),
        linear("every rounding of an output", x, x.astype(every.dtype), NO_ERROR, tokens=[1, len(x)]),
    )


def add_products(suite: Suite, name: str, k: int) -> None:
    w, checks = suite.rng.standard_normal((FEATURES, k)).astype(FLOATS[name]), []
    for x_name, y_name, precision in combinations(FLOATS, FLOATS, ("exact", "fast")):
        x = suite.activations(k).astype(FLOATS[x_name])
        y = product(x, w).astype(FLOATS[y_name])
        bound = summing_error(x, w) + last_place(y)
        if (name, precision) == ("bf16", "fast") and x_name != "bf16":
            bound += product(np.abs(x), np.abs(w)) * 2.0**-8
        checks.append(linear(f"{x_name} to {y_name}, {precision}", x, y, bound, precision))
    suite.add(f"{name} k={k}", from_bytes(name, w, k), *checks)


def add_fp8(suite: Suite, k: int, tile: tuple[int, int], scale_type: str) -> None:
    codes = suite.integers(np.uint8, FEATURES, k)
    tiles = (-(-FEATURES // tile[0]), -(-k // tile[1]))
    scales = suite.rng.uniform(0.001, 0.01, tiles).astype(FLOATS[scale_type])
    factors = scales.astype(np.float32).repeat(tile[0], axis=0).repeat(tile[1], axis=1)[:FEATURES, :k]
    for title, stored in ("with NaNs", codes), ("finite", codes - (codes & 127 == 127).astype(np.uint8)):
        w = stored.view(ml_dtypes.float8_e4m3fn).astype(np.float32) * factors
        weights = {"kind": "fp8", "codes": stored, "scales": scales, "tile": tile}
        suite.add(f"fp8 k={k} tile={tile} {scale_type} {title}", weights, rows(w), *suite.products(w, None))


def add_all(suite: Suite) -> None:
    for name in ("f16", "bf16"):
        add_conversions(suite, name)
        for k in (1, 77, 601):
            add_products(suite, name, k)
    for k, scale_type in combinations((45, 601), FLOATS):
        for tile in (FEATURES, k), (1, k), (1, 32), (16, 128), (128, 512):
            add_fp8(suite, k, tile, scale_type)
