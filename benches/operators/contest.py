"""Times millstone's operators beside ONNX Runtime, oneDNN and tract-linalg, and prints a table."""

import argparse
import json
import multiprocessing
import os
import random
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import libraries
import method
import ort_timing
import random_cases
from case_list import Case, Work, read_groups
from method import YARD, Ceilings
from problems import Problem, draw
from sampling import summary

OURS = "millstone"
PEERS = {"ort": None, "onednn": YARD / "onednn_operators.so", "tract": method.RUST_PEERS}
# The ways to call each contender, by family. A peer counts at its best, and each of millstone's has a column.
VARIANTS = {
    "routine": {"ort": [""], "onednn": [""], "tract": [""], OURS: [""]},
    "attention": {"ort": ["standard", "multi-head", "grouped"], "onednn": ["64", "256"], OURS: [""]},
    "image": {"ort": [""], "onednn": ["channels-last", "blocked"], OURS: ["nchw", "nhwc"]},
}
SAVED = YARD / "operator-peers.json"

Seconds = dict[str, float]  # by column


class Entry(NamedTuple):
    contender: str
    variant: str

    @property
    def column(self) -> str:
        return self.variant or OURS if self.contender == OURS else self.contender


class Result(NamedTuple):
    case: Case
    seconds: Seconds

    @property
    def best_peer(self) -> float:
        return min((time for column, time in self.seconds.items() if column in PEERS), default=0)


drawn: Problem  # inherited by the processes that measure


def measure(entry: Entry, library: Path | None, threads: int) -> tuple[float, float] | None:
    env = method.environment(entry.contender if entry.contender in PEERS else None, threads)
    os.environ.clear()
    os.environ.update(env)
    if library:
        return libraries.measure(library, entry.variant, drawn, threads)
    return ort_timing.measure(entry.variant, drawn, threads)


@dataclass
class Race:
    contenders: dict[str, Path | None]
    args: argparse.Namespace
    saved: dict[str, Seconds]  # the peers' latest times, and the ceilings
    faults: set[tuple[Entry, str]] = field(default_factory=set)  # crashed or was wrong, in any round

    def entries(self, case: Case) -> list[Entry]:
        ways = VARIANTS[case.family]
        entries = [Entry(name, variant) for name in self.contenders for variant in ways.get(name, [])]
        return [entry for entry in entries if entry.column not in {"nchw", "nhwc"} - {*self.args.layouts.split(",")}]

    def memory(self, subject: str) -> Seconds:
        level = "avx2" if method.CAPPED_AT_AVX2 else "native"
        return self.saved.setdefault(f"{subject}, {level}, threads {self.args.threads}", {})

    def run(self, case: Case) -> Result:
        global drawn
        drawn, saved = draw(case), self.memory(case.text)
        entries = [entry for entry in self.entries(case) if not (self.args.reuse and entry.contender in saved)]
        peers = [entry for entry in entries if entry.contender in PEERS]
        times = method.take_turns(entries, peers, self.args.rounds, lambda entry: self.measure(entry, case))
        slowest_first = sorted(times, key=times.__getitem__, reverse=True)
        seconds = {entry.column: times[entry] for entry in slowest_first if (entry, case.text) not in self.faults}
        saved |= {entry.contender: seconds.get(entry.contender, 0) for entry in peers}
        return Result(case, seconds | {name: time for name, time in saved.items() if time and name in self.contenders})

    def measure(self, entry: Entry, case: Case) -> float | None:
        """In a fresh process. None when the contender lacks the case or answers wrongly."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            done = process.submit(measure, entry, self.contenders[entry.contender], self.args.threads)
            if failure := done.exception():
                complaint = f"failed on {case.text}: {failure}"
            elif not (outcome := done.result()):
                return None
            elif outcome[1] <= 1:
                return outcome[0]
            else:
                complaint = f"is wrong on {case.text}: {outcome[1]:.3g} times the tolerance"
        print(*filter(None, entry), complaint, file=sys.stderr)
        self.faults.add((entry, case.text))
        return None

    def ceilings(self) -> Ceilings:
        saved = self.memory("ceilings")
        if not (self.args.reuse and saved):
            saved |= method.measure_ceilings()
        return dict(saved)


def print_row(label: str, work: Work, result: Result, columns: list[str]) -> None:
    digits, seconds = 3 if work.unit == "ns/element" else 1, result.seconds
    cells = [f"{work.figure(seconds[column]):.{digits}f}" if column in seconds else "-" for column in columns]
    ours = [column for column in columns if column not in PEERS]
    cells += [f"{result.best_peer / seconds[own]:.2f}x" if own in seconds and result.best_peer else "-" for own in ours]
    print(f"  {label:70}{work.unit:>10}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def whole_model(results: list[Result], columns: list[str]) -> tuple[Work, Result]:
    """Every layer, as often as it occurs."""
    complete = [column for column in columns if all(column in result.seconds for result in results)]
    seconds = {column: sum(case.times * seconds[column] for case, seconds in results) for column in complete}
    amount = sum(case.times * case.work().amount for case, _ in results)
    return results[0].case.work()._replace(amount=amount), Result(results[0].case, seconds)


def share(work: Work, seconds: float, ceilings: Ceilings) -> float:
    return work.figure(seconds) / next(ceilings[name] for name in work.ceilings if name in ceilings)


def score(results: list[Result], column: str, is_model: bool, ceilings: Ceilings | None) -> str:
    results = [result for result in results if result.best_peer] or results
    if absent := sum(column not in result.seconds or not result.best_peer for result in results):
        return f"NO SCORE, {absent} of {len(results)} cases missing, wrong or crashed"
    ratios = [result.best_peer / result.seconds[column] for result in results]
    line = summary(ratios)
    parts = [(case.work(), seconds[column]) for case, seconds in results]
    if is_model:
        work, (_, seconds) = whole_model(results, [column])
        best = sum(result.case.times * result.best_peer for result in results)
        line = f"{best / seconds[column]:.2f}x the best peer of each layer over the model, worst {min(ratios):.2f}x"
        parts = [(work, seconds[column])]
    if ceilings and all(work.ceilings for work, _ in parts):
        line += f", {mean(share(work, time, ceilings) for work, time in parts):.0%} of the ceiling"
    return line


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("cases", nargs="?", type=Path, default=Path(__file__).with_name("cases.txt"))
    parser.add_argument("--random", type=int, metavar="COUNT", help="draw this many cases for each group instead")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of --random (default: a new one)")
    parser.add_argument("--groups", help="comma-separated (default: all)")
    parser.add_argument("--match", type=re.compile, default="", help="only cases in which this regex is found")
    parser.add_argument("--peers", help=f"comma-separated (default: {','.join(PEERS)})")
    parser.add_argument("--layouts", default="nchw,nhwc", choices=["nchw", "nhwc", "nchw,nhwc"], help="millstone's")
    ours = parser.add_mutually_exclusive_group()
    ours.add_argument("--millstone", type=Path, help="a contender library (default: build millstone-contender)")
    ours.add_argument("--peers-only", action="store_true", help="leave millstone out")
    parser.add_argument("--reuse", action="store_true", help="take peers' times and ceilings from earlier runs")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=4, help="each contender keeps its best round")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    return parser.parse_args()


def main() -> None:
    args = arguments()
    if args.random:
        print("seed", args.seed)
    known = random_cases.groups(args.seed, args.random) if args.random else read_groups(args.cases)
    groups = method.select(known, args.groups, "group")
    groups = {group: [case for case in cases if args.match.search(case.text)] for group, cases in groups.items()}
    if not any(groups.values()):
        sys.exit("no case matches")
    contenders = method.select(PEERS, args.peers, "peer")
    method.name_uncapped(contenders)
    if not args.peers_only:
        contenders[OURS] = args.millstone.resolve() if args.millstone else method.build_contender()
    method.pin(args.threads)

    race = Race(contenders, args, json.loads(SAVED.read_text()) if SAVED.exists() else {})
    rows, scores = [], []
    for group, cases in filter(lambda item: item[1], groups.items()):
        columns = list(dict.fromkeys(entry.column for case in cases for entry in race.entries(case)))
        ours = [column for column in columns if column not in PEERS]
        print(f"{group:82}" + "".join(f"{column:>10}" for column in columns + ours))
        bounded = args.threads == 1 and not args.random and any(case.work().ceilings for case in cases)
        before, results = race.ceilings() if bounded else {}, []
        for case in cases:
            results.append(result := race.run(case))
            print_row(case.text, case.work(), result, columns)
            rows.append({"group": group, "case": case.text, "seconds": result.seconds})
        if is_model := any(case.times > 1 for case in cases):
            print_row("all of these layers", *whole_model(results, columns), columns)
        # The clock drifts.
        if ceilings := {name: max(before[name], rate) for name, rate in (race.ceilings() if bounded else {}).items()}:
            print("  ceilings:", *(f"{name} {rate}" for name, rate in ceilings.items()))
        scores += [f"{group}, {column}: {score(results, column, is_model, ceilings)}" for column in ours]
        SAVED.write_text(json.dumps(race.saved))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    print(*scores, sep="\n")
    sys.exit(bool(race.faults) or any("NO SCORE" in line for line in scores))


if __name__ == "__main__":
    main()
