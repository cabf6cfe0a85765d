"""Reads a file of cases, and says how much work each is."""

import sys
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

from method import INT8_CEILINGS

ELEMENTWISE = "exp tanh sigmoid erf gelu gelu-tanh silu hard-swish relu leaky-relu add mul".split()
ROWS = "softmax log-softmax layer-norm rms-norm sum max rotary transpose convert quantize dequantize".split()
FAMILIES = dict.fromkeys(ELEMENTWISE + ROWS, "routine") | {"attention": "attention"}
FAMILIES |= dict.fromkeys(["conv", "max-pool", "average-pool"], "image")
# With their defaults.
OPTIONS = {
    "routine": {"type": "f32", "to": "f32", "inplace": "0"},
    "attention": {"keys": "0", "kv_heads": "0", "cache": "f32", "causal": "0", "cold": "0"},
    "image": {"type": "f32", "out": "0", "kernel": "1", "stride": "1", "pad": "0", "groups": "1"}
    | {"dilation": "1", "relu": "0", "relu6": "0", "times": "1"},
}


class Work(NamedTuple):
    amount: float
    unit: str
    ceilings: tuple[str, ...] = ()  # the first that this CPU has applies

    def figure(self, seconds: float) -> float:
        return seconds * 1e9 / self.amount if self.unit == "ns/element" else self.amount / seconds / 1e9


@dataclass
class Case:
    text: str
    name: str
    dims: tuple[int, ...]
    options: dict[str, str]

    @property
    def family(self) -> str:
        return FAMILIES[self.name]

    def __getitem__(self, option: str) -> int:
        return int(self.options.get(option, 0))

    @property
    def times(self) -> int:
        """How often the layer occurs in its model."""
        return self["times"] or 1

    def key_dims(self) -> tuple[int, int, int]:
        heads, queries, width = self.dims
        return self["kv_heads"] or heads, self["keys"] or queries, width

    def image_dims(self) -> tuple[int, int, int]:
        """Of the output."""
        extent = (self["kernel"] - 1) * self["dilation"] + 1
        height, width = ((size + 2 * self["pad"] - extent) // self["stride"] + 1 for size in self.dims[1:])
        return self["out"] or self.dims[0], height, width

    def work(self) -> Work:
        if self.name == "conv":
            depth = self.dims[0] // self["groups"] * self["kernel"] ** 2
            ceilings = INT8_CEILINGS if self.options["type"] == "u8" else ("f32_gops",)
            return Work(2 * depth * prod(self.image_dims()), "Gop/s", ceilings)
        if self.name != "attention":
            return Work(prod(self.dims), "ns/element")
        if self["cold"]:
            return Work(prod(self.key_dims()) * (8 if self.options["cache"] == "f32" else 4), "GB/s", ("read_gbs",))
        heads, queries, width = self.dims
        hidden = queries * (queries - 1) // 2 if self["causal"] else 0
        return Work(4 * heads * width * (queries * self.key_dims()[1] - hidden), "Gop/s", ("f32_gops",))


def parse(name: str, shape: str, *words: str) -> Case:
    if name not in FAMILIES:
        raise ValueError(f"no operator named {name}; choose from {', '.join(FAMILIES)}")
    known, rank = OPTIONS[FAMILIES[name]], 2 if FAMILIES[name] == "routine" else 3
    given = {option: value or "1" for option, _, value in (word.partition("=") for word in words)}
    if unknown := given.keys() - known.keys():
        raise ValueError(f"{name} has no option {min(unknown)}; choose from {', '.join(known)}")
    if len(dims := tuple(map(int, shape.split("x")))) != rank:
        raise ValueError(f"the shape of {name} has {rank} dimensions")
    return Case(" ".join([name, shape, *words]), name, dims, known | given)


def read_groups(path: Path) -> dict[str, list[Case]]:
    groups: dict[str, list[Case]] = {}
    for number, line in enumerate(path.read_text().lower().splitlines(), 1):
        if words := line.partition("#")[0].split():
            try:
                if len(words) < 3:
                    raise ValueError("expected GROUP OPERATOR SHAPE [OPTION...]")
                groups.setdefault(words[0], []).append(parse(*words[1:]))
            except ValueError as error:
                sys.exit(f"{path}:{number}: {error}")
    return groups
