"""The contenders of the yardstick, its kinds of case, and how one case is raced."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import method
from method import HERE, RUST_PEERS, YARD, Ceilings

OURS = "millstone"
EXACT = "exact"  # millstone in its default precision, which is neither a peer nor scored
PEERS: dict[str, Path | None] = {
    "tract": RUST_PEERS,
    "rten": RUST_PEERS,
    "faer": RUST_PEERS,
    "openblas": YARD / "openblas.so",
    "onednn": YARD / "onednn.so",
    "ggml": YARD / "ggml.so",
    "ggml-repack": YARD / "ggml.so",
    "ik": YARD / "ik.so",
    "ik-repack": YARD / "ik.so",
    "libxsmm": YARD / "libxsmm.so",
    "ort": None,  # runs from ort.py
}
UNSUPPORTED = 3  # exit status of a contender that lacks the case

Seconds = dict[str, float]  # by contender


class Kind(NamedTuple):
    weight_bits: float
    tolerance: float  # relative error above which an answer is wrong
    ceilings: tuple[str, ...]  # the first that this CPU has applies


ROUNDED_TO_8_BITS = 1.2e-2
BLOCK_BITS = {
    **{"q4_0": 4.5, "q4_1": 5, "q5_0": 5.5, "q5_1": 6, "q8_0": 8.5},
    **{"q2_k": 2.625, "q3_k": 3.4375, "q4_k": 4.5, "q5_k": 5.5, "q6_k": 6.5625},
    **{"iq4_nl": 4.5, "iq4_xs": 4.25, "mxfp4": 4.25, "tq1_0": 1.6875, "tq2_0": 2.0625},
    **{"iq1_s": 1.5625, "iq1_m": 1.75, "iq2_xxs": 2.0625, "iq2_xs": 2.3125, "iq2_s": 2.5625},
    **{"iq3_xxs": 3.0625, "iq3_s": 3.4375, "nvfp4": 4.5, "q1_0": 1.125, "q2_0": 2.25},
}
KINDS = {
    "sgemm": Kind(32, 1e-5, ("f32_gops",)),
    "dgemm": Kind(64, 1e-13, ("f64_gops",)),
    "f32": Kind(32, 1e-5, ("f32_gops",)),
    "f16": Kind(16, 1e-3, ("f32_gops",)),
    "bf16": Kind(16, 4e-3, ("bf16_gops", "f32_gops")),
    "i8": Kind(8, 0, method.INT8_CEILINGS),
} | {name: Kind(bits, ROUNDED_TO_8_BITS, method.INT8_CEILINGS) for name, bits in BLOCK_BITS.items()}


class Case(NamedTuple):
    kind: str
    m: int
    k: int
    n: int
    cache: str  # "hot" or "cold"
    form: str = ""  # how the matrices lie, in the words of native/problem.h

    def __str__(self) -> str:
        return " ".join(map(str, self)).strip()

    def rate(self, seconds: float) -> float:
        """Gop/s, or GB/s of weights for a cold case."""
        per_weight = KINDS[self.kind].weight_bits / 8 if self.cache == "cold" else 2 * self.n
        return self.m * self.k * per_weight / seconds / 1e9

    def ceiling(self, ceilings: Ceilings) -> float:
        """The limit of `rate` on one core."""
        names = ("read_gbs",) if self.cache == "cold" else KINDS[self.kind].ceilings
        return next(ceilings[name] for name in names if name in ceilings)


@dataclass
class Race:
    contenders: dict[str, Path | None]
    threads: int
    rounds: int
    faults: set[tuple[str, Case]] = field(default_factory=set)  # crashed or was wrong, in any round

    def run(self, case: Case) -> Seconds:
        """Each contender's best time; one that failed in any round has none."""
        seconds = method.take_turns(self.contenders, PEERS, self.rounds, lambda name: self.measure(name, case))
        return {name: time for name, time in seconds.items() if (name, case) not in self.faults}

    def measure(self, name: str, case: Case) -> float | None:
        """Seconds per product, or None when the contender lacks the case or answers wrongly."""
        library = self.contenders[name]
        program = [YARD / "driver", library, name] if library else [sys.executable, HERE / "ort.py"]
        command = [*program, case.kind, case.m, case.k, case.n, self.threads, case.cache, case.form]
        env = method.environment(name if name in PEERS else None, self.threads)
        done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
        if done.returncode == UNSUPPORTED:
            return None
        if done.returncode:
            complaint = f"failed on {case} with status {done.returncode}: {done.stderr[-200:]}"
        else:
            seconds, error = map(float, done.stdout.split()[-2:])
            if error <= min(KINDS[case.kind].tolerance, KINDS["f32"].tolerance if name == EXACT else 1):
                return seconds
            complaint = f"is wrong on {case}: relative error {error}"
        print(name, complaint, file=sys.stderr)
        self.faults.add((name, case))
        return None


def best_peer(seconds: Seconds) -> float:
    return min((time for name, time in seconds.items() if name in PEERS), default=0)


def speedup(seconds: Seconds) -> float:
    """The best peer's time over ours, or 0 when either is missing."""
    return best_peer(seconds) / seconds[OURS] if OURS in seconds else 0
