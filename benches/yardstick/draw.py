"""Seeded random products, by family."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from race import Case
from sampling import Range, size

TUNED = ("q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "q6_k")
SIDE, TOKENS = (1, 16384), (1, 4096)
# Drawing and checking larger operands would take far longer than timing them.
MOST_WORK, MOST_ACTIVATIONS = 1 << 31, 1 << 21


class Family(NamedTuple):
    kinds: Sequence[str]
    target: float
    side: Range = SIDE  # of m and of k
    tokens: Range = TOKENS
    weights: Range = (1, 1 << 26)  # of m times k
    cache: str = "hot"
    exact: bool = False  # in default precision, beside f32 peers


FAMILIES = {
    "tiny": Family(["sgemm"], 1.0, side=(1, 64), tokens=(1, 64)),
    "blas": Family(["sgemm"], 1.03),
    "f64": Family(["dgemm"], 1.0),
    "f32": Family(["f32"], 1.05, tokens=(4, 4096)),
    "stream": Family(["f32", "i8", "q4_0"], 1.5, tokens=(1, 3), weights=(1, 1 << 18)),
    "half": Family(["f16", "bf16"], 1.03),
    "int8": Family(["i8"], 1.05),
    "prefill": Family(TUNED, 2.0, tokens=(9, 4096)),
    "decode": Family(["f32", "bf16", *TUNED], 1.2, tokens=(1, 1), weights=(1 << 21, 1 << 26), cache="cold"),
    "batch": Family(["f32", "bf16", *TUNED], 2.0, tokens=(2, 8), weights=(1 << 21, 1 << 26), cache="cold"),
    "exact": Family(["bf16", *TUNED], 1.0, exact=True),
}


def case(rng: random.Random, family: Family) -> Case:
    kind = rng.choice(family.kinds)
    block = 256 if kind.endswith("_k") else 32 if kind in TUNED else 1
    while True:
        m, k, n = size(rng, family.side), size(rng, family.side) // block * block, size(rng, family.tokens)
        fits = family.weights[0] <= m * k <= family.weights[1] and m * k * n <= MOST_WORK
        if fits and n * max(m, k) <= MOST_ACTIVATIONS:
            break
    chances = {"aliased": 0.2, "misaligned": 0.3} | ({"xt": 0.5, "wt": 0.5} if kind.endswith("gemm") else {})
    return Case(kind, m, k, n, family.cache, ",".join(word for word, odds in chances.items() if rng.random() < odds))


def cases(seed: int, name: str, count: int) -> list[Case]:
    rng = random.Random(f"{seed} {name}")
    return [case(rng, FAMILIES[name]) for _ in range(count)]
