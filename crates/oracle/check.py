#!/usr/bin/env python3
"""Writes the oracles' answers to a temporary file, and has millstone-oracle check them at each ISA level."""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import float_cases
import gguf_cases
import node_cases
import numpy as np
import onnx_cases
from cases import Suite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--levels", nargs="+", help="values of TRACT_CPU_ISA (default: each level that the CPU has)")
    parser.add_argument("command", nargs="+", help="what runs millstone-oracle, after `--`")
    args = parser.parse_args()

    suite = Suite(np.random.default_rng(args.seed))
    with np.errstate(over="ignore", invalid="ignore"):  # infinities and NaNs are among the cases
        for module in (gguf_cases, float_cases, onnx_cases, node_cases):
            module.add_all(suite)
    print("Answers that are not ONNX Runtime's:")
    for reason, count in sorted(suite.substitutes.items()):
        print(f"{count:6} {reason}")

    failed = False
    with TemporaryDirectory() as folder:
        suite.save(path := Path(folder, "cases.safetensors"))
        levels = args.levels or subprocess.check_output([*args.command, "--levels"], text=True).split()
        for level in levels:
            print(f"TRACT_CPU_ISA={level}", flush=True)
            command = [*args.command, path, *(["--by-operator"] if level == levels[-1] else [])]
            failed |= subprocess.run(command, env=os.environ | {"TRACT_CPU_ISA": level}).returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
