"""What the benchmarks of products and of operators share: the peers' settings, the rounds and the ceilings."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import TypeVar

HERE = Path(__file__).resolve().parent
YARD = Path(os.environ.get("YARD", Path.home() / ".cache/millstone-yardstick")).resolve()
RUST_PEERS = YARD / "rust-peers.so"
# The peers that can be held to AVX2, and how.
AVX2_SWITCHES = {
    "tract": {"TRACT_CPU_ISA": "-avx512f,-avx512vnni,-avx512fp16,-avx512bf16,-avxvnni,-amx-int8,-amx-bf16"},
    "openblas": {"OPENBLAS_CORETYPE": "Haswell"},
    "onednn": {"ONEDNN_MAX_CPU_ISA": "AVX2"},
    "libxsmm": {"LIBXSMM_TARGET": "hsw"},
} | {name: {"LD_LIBRARY_PATH": str(YARD / "ggml-avx2/ggml/src")} for name in ("ggml", "ggml-repack")}
CAPPED_AT_AVX2 = os.environ.get("TRACT_CPU_ISA", "").strip(" '\"").lower() == "=avx2"
OUT_OF_THE_RACE = 1.4  # a peer this much slower than the best gets no more rounds
INT8_CEILINGS = ("i8_gops", "i8_vpmaddubsw_gops")
COLD_BYTES = 384 << 20
SECONDS = float(os.environ.get("YARD_SECONDS", 0.08))  # of one measurement

T = TypeVar("T")
Ceilings = dict[str, float]  # by the names that native/limits.cpp prints


def environment(peer: str | None, threads: int) -> dict[str, str]:
    """For a peer, or else for millstone. No inherited setting may slow a peer."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    env |= {f"{runtime}_NUM_THREADS": str(threads) for runtime in ("OMP", "RAYON", "OPENBLAS")}
    env["PYTHONPATH"] = str(YARD / "python")
    # Every contender's weights get huge pages, as millstone's ask for by themselves.
    env["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    if peer is None:
        return env
    env.pop("TRACT_CPU_ISA", None)
    return env | AVX2_SWITCHES.get(peer, {}) if CAPPED_AT_AVX2 else env


def name_uncapped(peers: Iterable[str]) -> None:
    if CAPPED_AT_AVX2 and (uncapped := [name for name in peers if name not in AVX2_SWITCHES]):
        print("Held to AVX2, except for these, which have no switch:", *uncapped)


def pin(threads: int) -> None:
    """No contender gets a spare core."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])


def take_turns(
    contenders: Iterable[T], peers: Container[T], rounds: int, measure: Callable[[T], float | None]
) -> dict[T, float]:
    """Each contender's best time."""
    seconds: dict[T, float] = {}
    running = list(contenders)
    for _ in range(rounds):
        for name in running:
            if time := measure(name):
                seconds[name] = min(time, seconds.get(name, time))
        cutoff = OUT_OF_THE_RACE * min((time for name, time in seconds.items() if name in peers), default=0)
        running = [name for name, time in seconds.items() if name not in peers or time < cutoff]
    return seconds


def median_seconds(call: Callable[[], object], total: float = SECONDS) -> float:
    """As native/timing.h, for a peer that is called from Python."""
    call()
    times: list[float] = []
    end = perf_counter() + total
    while len(times) < 3 or perf_counter() < end:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return median(times)


def measure_ceilings() -> Ceilings:
    output = subprocess.check_output([YARD / "limits", "avx2" if CAPPED_AT_AVX2 else "native"], text=True)
    return {name: float(rate) for name, rate in map(str.split, output.splitlines())}


def build_peers() -> None:
    subprocess.run([HERE / "build"], check=True)


def build_contender() -> Path:
    return build("millstone-contender", "libmillstone_contender.so")


def build_c_contender() -> Path:
    library = build("millstone-capi", "libmillstone.a")
    contender = library.with_name("libmillstone_c_contender.so")
    sources = ["-I", HERE / "../../crates/capi/include", HERE / "native/capi.c", library]
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", *map(str, sources), "-lm", "-o", contender], check=True)
    return contender


def build(package: str, artifact: str) -> Path:
    command = ["cargo", "build", "-q", "--release", "-p", package]
    output = subprocess.check_output([*command, "--message-format=json-render-diagnostics"], cwd=HERE)
    files = (file for line in output.splitlines() for file in json.loads(line).get("filenames", []))
    return Path(next(file for file in files if file.endswith(f"/{artifact}")))


def select(known: dict[str, T], names: str | None, what: str) -> dict[str, T]:
    wanted = list(known) if names is None else names.lower().replace(",", " ").split()
    if unknown := [name for name in wanted if name not in known]:
        sys.exit(f"no {what} named {unknown[0]}; choose from {', '.join(known)}")
    return {name: known[name] for name in wanted}
