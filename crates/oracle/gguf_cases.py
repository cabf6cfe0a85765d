"""GGUF's block formats, against the `gguf` package."""

import numpy as np
from cases import FEATURES, NO_ERROR, Array, Suite, check, from_bytes, rows
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

# Where each format's f16 fields start in a block. MXFP4 has an exponent in its first byte instead, IQ1_M has its
# f16 in nibbles, and any bytes are scales of NVFP4.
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
    "iq1_s": [0],
    "iq1_m": [],
    "iq2_xxs": [0],
    "iq2_xs": [0],
    "iq2_s": [0],
    "iq3_xxs": [0],
    "iq3_s": [0],
    "nvfp4": [],
    "q1_0": [0],
    "q2_0": [0],
}
# The values of the formats that the package cannot dequantise. A block is an f16 and 16 bytes of codes, lowest bits
# first. The yardstick checks these against ggml itself.
CODES: dict[str, list[int]] = {"q1_0": [-1, 1], "q2_0": [-1, 0, 1, 2]}
EXTREME_SCALES = np.array([0.0, -0.0, 6e-8, -6e-8, 6e-5, 65504, -65504, 1], np.float16)
# NaNs too. An infinite scale is left out: millstone makes NaN of its block, where gguf may make infinities.
ANY_SCALES = np.setdiff1d(np.arange(1 << 16), [0x7C00, 0xFC00]).astype(np.uint16).view(np.float16)


def block_sizes(name: str) -> tuple[int, int]:
    """The weights in a block, and its bytes."""
    if name in CODES:
        return 128 // (len(CODES[name]) - 1).bit_length(), 18
    block, size = GGML_QUANT_SIZES[GGMLQuantizationType[name.upper()]]
    return block, size


def dequantize(name: str, blocks: Array) -> Array:
    """A row for each row of blocks."""
    if name not in CODES:
        return np.asarray(quants.dequantize(blocks.reshape(len(blocks), -1), GGMLQuantizationType[name.upper()]))
    values = np.array(CODES[name], np.float32)
    codes = blocks[..., 2:, None] >> np.arange(0, 8, (len(values) - 1).bit_length()) & (len(values) - 1)
    scales = blocks[..., :2].copy().view(np.float16)[..., None]
    return np.asarray(values[codes] * scales).reshape(len(blocks), -1)


def add_format(suite: Suite, name: str) -> None:
    rng, (block, size) = suite.rng, block_sizes(name)
    # The depths whose activations are rounded alike.
    group = block if block == 256 else 32

    def add(title: str, blocks: Array, scales: Array, exponents: range, finite: bool = True) -> None:
        shape = blocks.shape[:2]
        for start in F16_FIELDS[name]:
            blocks[..., start : start + 2] = rng.choice(scales, (*shape, 1)).view(np.uint8)
        if name == "mxfp4":
            blocks[..., 0] = rng.choice(exponents, shape)
        if name == "iq1_m":
            nibbles = rng.choice(scales, (*shape, 1)).view(np.uint16) >> np.arange(0, 16, 4) & 15
            blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
        stored, w = blocks.reshape(len(blocks), -1), dequantize(name, blocks)
        products = list(suite.products(w, group)) if finite else []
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
