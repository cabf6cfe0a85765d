"""GGUF's block formats, against the `gguf` package."""

import numpy as np
from cases import FEATURES, NO_ERROR, Array, Suite, check, from_bytes, rows
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

# Where each format's f16 fields start in a block. MXFP4 has an exponent in its first byte instead.
F16_FIELDS: dict[str, list[int]] = {
    "q4_0": [0],
    "q4_1": [0, 2],
    "q5_0": [0],
    "q5_1": [0, 2],
    "q8_0": [0],
    "q2_k": [80, 82],
    "q3_k": [108],
    "q4_k": [0, 2],
    "q5_k": [0, 2],
    "q6_k": [208],
    "iq4_nl": [0],
    "iq4_xs": [0],
    "mxfp4": [],
    "tq1_0": [52],
    "tq2_0": [64],
}
EXTREME_SCALES = np.array([0.0, -0.0, 6e-8, -6e-8, 6e-5, 65504, -65504, 1], np.float16)
# NaNs too. An infinite scale is left out: millstone makes NaN of its block, where gguf may make infinities.
ANY_SCALES = np.setdiff1d(np.arange(1 << 16), [0x7C00, 0xFC00]).astype(np.uint16).view(np.float16)


def add_format(suite: Suite, name: str) -> None:
    kind, rng = GGMLQuantizationType[name.upper()], suite.rng
    block, size = GGML_QUANT_SIZES[kind]

    def add(title: str, blocks: Array, scales: Array, exponents: range, finite: bool = True) -> None:
        shape = blocks.shape[:2]
        for start in F16_FIELDS[name]:
            blocks[..., start : start + 2] = rng.choice(scales, (*shape, 1)).view(np.uint8)
        if name == "mxfp4":
            blocks[..., 0] = rng.choice(exponents, shape)
        stored = blocks.reshape(len(blocks), -1)
        w = quants.dequantize(stored, kind)
        products = list(suite.products(w, block)) if finite else []
        suite.add(f"{name} {title}", from_bytes(name, stored, w.shape[1]), rows(w, NO_ERROR), *products)

    def random_blocks(count: int) -> Array:
        return suite.integers(np.uint8, FEATURES, count, size)

    usual = (rng.standard_normal(1000) / 100).astype(np.float16)
    add("of one block", random_blocks(1), usual, range(120, 124))
    add("of many blocks", random_blocks(1376 // block), usual, range(120, 124))
    add("with extreme scales", random_blocks(2), EXTREME_SCALES, range(40, 215))
    add("with any scales", random_blocks(2048 // block), ANY_SCALES, range(256), finite=False)
    same_bytes = np.broadcast_to(
        np.resize(np.array([0, 255, 127, 128], np.uint8), (FEATURES, 1, 1)), (FEATURES, 2, size)
    )
    add("with extreme quants", same_bytes.copy(), usual, range(120, 124))


def add_quantisation(suite: Suite, name: str) -> None:
    shape, rng = (FEATURES, 256), suite.rng
    ties = rng.integers(-254, 255, shape) / 2
    ties[:, ::32] = 127 if name == "q8_0" else -128
    sources = {
        "normal values": rng.standard_normal(shape) * 10.0 ** rng.integers(-9, 5, (FEATURES, 1)),
        "ties": ties,
        "equal peaks of both signs": rng.integers(-3, 4, shape),
        "zeros": np.zeros(shape),
    }
    for title, source in sources.items():
        values = source.astype(np.float32)
        stored = quants.quantize(values, GGMLQuantizationType[name.upper()])
        quantised = check("quantize", {"kind": "quantize", "values": values}, stored)
        suite.add(f"{name} from {title}", from_bytes(name, stored, shape[1]), quantised)


def add_all(suite: Suite) -> None:
    for name in F16_FIELDS:
        add_format(suite, name)
    for name in ("q4_0", "q8_0"):
        add_quantisation(suite, name)
