"""Runs stock llama.cpp's programs, with or without millstone's back end."""

import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PACKAGED = Path.home() / ".cache/millstone-llama/bin"
"""conda-forge's build, which `make-models` installs."""

Json = dict[str, Any]


def folder_from(*command: object) -> Path:
    return Path(subprocess.check_output(list(map(str, command)), text=True).strip())


def built(*programs: str) -> Path:
    """The folder of a build for this CPU that has these programs."""
    return folder_from(ROOT / "scripts/llama-cpp", *programs)


def models() -> Path:
    return folder_from(HERE / "make-models")


def made_up(shape: str, weights: str) -> Path:
    return folder_from(HERE / "make-models", shape, weights)


def environment(backend: Path | None, **variables: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    # Where the CPU back end is linked in, most programs load others only for an option about devices.
    # This one changes nothing.
    loading = {"GGML_BACKEND_PATH": str(backend), "LLAMA_ARG_OVERRIDE_TENSOR": "^$=CPU"}
    return inherited | variables | (loading if backend else {})


@contextmanager
def server(programs: Path, backend: Path | None, *options: object) -> Iterator[Callable[..., Json]]:
    """Starts llama-server on this machine. Gives a function that has it continue a prompt with its top choices."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [programs / "llama-server", "--port", port, "--offline", "--verbosity", 1, *options]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt: str | list[int], tokens: int) -> Json:
        request = {"prompt": prompt, "n_predict": tokens, "n_probs": 2, "samplers": ["top_k"], "top_k": 1}
        body = json.dumps(request | {"ignore_eos": True, "cache_prompt": False, "return_tokens": True}).encode()
        with direct.open(f"http://127.0.0.1:{port}/completion", body) as answer:
            return dict(json.load(answer))

    with subprocess.Popen(list(map(str, command)), env=environment(backend)) as process:
        try:
            while True:
                try:
                    direct.open(f"http://127.0.0.1:{port}/health").close()
                    break
                except urllib.error.URLError:
                    if process.poll() is not None:
                        raise
                    time.sleep(0.05)
            yield complete
        finally:
            process.terminate()
