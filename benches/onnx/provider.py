"""Times stock ONNX Runtime with millstone's provider and without, in one process."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnxruntime as ort
from beside_ort import ORT, PROVIDER, difference, run
from models import matching, random_cases
from sessions import Tensors, claimed, outputs, session

# After this long, the threads of the session that ran last have stopped spinning.
SETTLING = 0.05


def runner(own: ort.InferenceSession, inputs: Tensors, is_in_place: bool) -> Callable[[], object]:
    if not is_in_place:
        return partial(own.run, None, inputs)
    binding, values = own.io_binding(), {name: ort.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in inputs.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in own.get_outputs():
        if past := values.get(output.name.replace("present", "past_key_values")):
            binding.bind_ortvalue_output(output.name, past)
        else:
            binding.bind_output(output.name)
    # The binding does not keep the arrays alive.
    return lambda: (own.run_with_iobinding(binding), values)


def timings(once: Callable[[], object], seconds: float) -> list[float]:
    time.sleep(SETTLING)
    times: list[float] = []
    start = time.perf_counter()
    while (before := time.perf_counter()) < start + seconds:
        once()
        times.append(time.perf_counter() - before)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="shell patterns, such as 'minilm-*'")
    parser.add_argument("--seed", type=int, help="instead, MiniLM on twelve random lengths and batches")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=0.15, help="for each turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--winograd", action="store_true")
    parser.add_argument(
        "--loading", action="store_true", help="instead, load time and peak memory, each in a new process"
    )
    args = parser.parse_intermixed_args()
    cases = matching(args.cases) if args.seed is None else random_cases(args.seed, 12)

    if args.loading:
        print(f"{'':32}{'load, ms':>20}{'':8}{'peak, MiB':>20}{'':8}{'then, MiB':>20}")
        for name, case in cases.items():
            model, inputs = case.model(), case.inputs()
            turns = [
                [run(args.library, side, model, inputs, 2, 0).figures for side in (PROVIDER, ORT)]
                for _ in range(args.rounds)
            ]
            # The time to fault in fresh pages varies severalfold, and the runtime's own peak by a quarter. So each
            # side keeps its best.
            best = (
                [min(figures[key] for figures in side) for side in zip(*turns, strict=True)]
                for key in ("load_ms", "peak_mib", "resident_mib")
            )
            cells = (f"{own:10.0f}{other:10.0f}{own / other:7.2f}x" for own, other in best)
            print(f"{name:32}", *cells, sep="", flush=True)
        return

    print(f"{'':32}{'threads':>8}{'millstone':>10}{'stock, ms':>10}{'':8}{'off by':>8}{'islands':>8}")
    # Left to itself, Linux often wakes a session's second thread on the first one's CPU, and leaves it there.
    first, *others = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [first])
    for threads in args.threads:
        cpus = others[: threads - 1]
        loaded = None
        both: list[ort.InferenceSession] = []
        for name, case in cases.items():
            model, inputs = case.model(), case.inputs()
            if model != loaded:
                both.clear()
                loaded, both = (
                    model,
                    [
                        session(model, args.library, threads, cpus, winograd=str(args.winograd)),
                        session(model, None, threads, cpus),
                    ],
                )
            off = difference(*(outputs(own, inputs) for own in both))
            runners = [runner(own, inputs, case.is_in_place) for own in both]
            # They take turns, so that a change in the machine's speed touches both alike.
            rounds = [[timings(once, args.seconds) for once in runners] for _ in range(args.rounds)]
            ours, stock = (1e3 * statistics.median(sum(side, [])) for side in zip(*rounds, strict=True))
            print(
                f"{name:32}{threads:8}{ours:10.3f}{stock:10.3f}{stock / ours:7.2f}x{off:8.0e}{len(claimed(both[0])):8}",
                flush=True,
            )


if __name__ == "__main__":
    main()
