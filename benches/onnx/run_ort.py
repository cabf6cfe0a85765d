"""Runs a model on ONNX Runtime, with the options and the JSON of `millstone-onnx --only`."""

import argparse
import json
import re
import statistics
import time
from pathlib import Path

import numpy as np
import sessions


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--inputs", required=True)
    parser.add_argument("--outputs", required=True)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--provider", type=Path, help="libmillstone_ort.so")
    args = parser.parse_args()
    inputs = dict(np.load(args.inputs))
    # Python and its libraries do not count.
    baseline = memory_mib("VmRSS")

    start = time.perf_counter()
    session = sessions.session(args.model, args.provider, args.threads)
    loaded = time.perf_counter()
    outputs = session.run(None, inputs)
    first, times = time.perf_counter(), []
    while (before := time.perf_counter()) < first + args.seconds:
        session.run(None, inputs)
        times.append(time.perf_counter() - before)

    timing = {"load_ms": (loaded - start) * 1e3, "run_ms": statistics.median(times or [first - loaded]) * 1e3}
    memory = {"resident_mib": memory_mib("VmRSS") - baseline, "peak_mib": memory_mib("VmHWM") - baseline}
    print(json.dumps({"times": [timing], "memory": memory}))
    np.savez(args.outputs, **{output.name: value for output, value in zip(session.get_outputs(), outputs, strict=True)})


if __name__ == "__main__":
    main()
