"""Seeded random cases, by group."""

from collections.abc import Callable
from functools import partial
from math import prod
from random import Random

from case_list import ELEMENTWISE, ROWS, Case, parse
from sampling import size

# Checking larger cases in f64 would take far longer than timing them.
MOST_ELEMENTS, MOST_TAPS, MOST_WORK = 1 << 20, 1 << 22, 1 << 30
HEAD_SIZES = (16, 32, 40, 48, 64, 64, 72, 80, 96, 128, 128, 160, 256)
TAKE_F16 = ("gelu-tanh", "sigmoid", "softmax", "convert")


def case(name: str, dims: tuple[int, ...], **options: object) -> Case:
    """Options that are false are left out."""
    words = (option if value is True else f"{option}={value}" for option, value in options.items() if value)
    return parse(name, "x".join(map(str, dims)), *words)


def routine(rng: Random) -> Case | None:
    name, rows, cols = rng.choice(ELEMENTWISE + ROWS), size(rng, (1, 4096)), size(rng, (4, 16384))
    cols = -(-cols // 64) * 64 if name == "rotary" else cols
    source = name in TAKE_F16 and rng.random() < 0.3 and "f16"
    target = name == "convert" and not source and rng.choice(["f16", "bf16"])
    inplace = name in ("add", "mul", "relu") and rng.random() < 0.3
    return case(name, (rows, cols), type=source, to=target, inplace=inplace) if rows * cols <= MOST_ELEMENTS else None


def attention(rng: Random, queries: tuple[int, int]) -> Case | None:
    kv_heads, group, count = size(rng, (1, 16)), rng.choice([1, 1, 1, 2, 3, 4, 7, 8]), size(rng, queries)
    width = rng.choice([*HEAD_SIZES, size(rng, (8, 256))])
    keys = count if count > 4 and rng.random() < 0.6 else size(rng, (count, 8192))
    options = {"cache": rng.choice([None, None, "f16", "bf16"]), "causal": count > 1 and rng.random() < 0.5}
    drawn = case("attention", (kv_heads * group, count, width), kv_heads=kv_heads, keys=keys, **options)
    return drawn if prod(drawn.key_dims()) <= MOST_ELEMENTS and drawn.work().amount <= MOST_WORK else None


def channels(rng: Random) -> int:
    """Half are multiples of 8, as in most models."""
    return rng.choice([size(rng, (1, 1024)), 8 * size(rng, (1, 128))])


def window(rng: Random, name: str, inputs: int, kernel: int, **options: object) -> Case | None:
    height = size(rng, (3, 256))
    width = rng.choice([height, height, size(rng, (3, 256))])
    dilation = rng.choice([1] * 6 + [2, 3]) if kernel > 1 and name == "conv" else 1
    stride, pad = rng.choice([1] * 6 + [2] * 3 + [3]), rng.choice([1, 1, 1, 0]) * (kernel - 1) // 2 * dilation
    steps = {"kernel": kernel, "stride": stride > 1 and stride, "dilation": dilation > 1 and dilation, "pad": pad}
    drawn = case(name, (inputs, height, width), **steps, **options)
    _, *pixels = output = drawn.image_dims()
    fits = max(prod(drawn.dims), prod(output)) <= MOST_ELEMENTS and inputs * prod(pixels) * kernel**2 <= MOST_TAPS
    return drawn if min(pixels) > 0 and fits and drawn.work().amount <= MOST_WORK else None


def dense(rng: Random, **options: object) -> Case | None:
    groups = rng.choice([1] * 9 + [2, 4, 32])
    inputs, outputs = (-(-channels(rng) // groups) * groups for _ in "io")
    kernel = rng.choice([1, 1, 1, 3, 3, 3, 3, 2, 5, 7])
    return window(rng, "conv", inputs, kernel, out=outputs, groups=groups > 1 and groups, **options)


def depthwise(rng: Random, **options: object) -> Case | None:
    count = channels(rng)
    return window(rng, "conv", count, rng.choice([3, 3, 3, 5, 7]), groups=count, **options)


def pooling(rng: Random) -> Case | None:
    if rng.random() < 0.2:
        side, count = size(rng, (2, 64)), channels(rng)
        return case("average-pool", (count, side, side), kernel=side) if count * side**2 <= MOST_ELEMENTS else None
    return window(rng, rng.choice(["max-pool", "average-pool"]), channels(rng), rng.choice([2, 2, 3, 3, 3, 5]))


GROUPS: dict[str, Callable[[Random], Case | None]] = {
    "routines": routine,
    "prefill": partial(attention, queries=(5, 2048)),
    "decode": partial(attention, queries=(1, 4)),
    "dense": lambda rng: dense(rng, relu=rng.random() < 0.5),
    "depthwise": lambda rng: depthwise(rng, relu6=rng.random() < 0.5),
    "int8": lambda rng: rng.choice([dense, dense, depthwise])(rng, type="u8"),
    "pooling": pooling,
}


def cases(seed: int, group: str, count: int) -> list[Case]:
    rng, drawn = Random(f"{seed} {group}"), list[Case]()
    while len(drawn) < count:
        drawn += filter(None, [GROUPS[group](rng)])
    return drawn


def groups(seed: int, count: int) -> dict[str, list[Case]]:
    return {group: cases(seed, group, count) for group in GROUPS}
