import os
import subprocess
from pathlib import Path

import llama
import pytest


@pytest.fixture(scope="session")
def backend():
    return Path(os.environ["MILLSTONE_GGML"])


@pytest.fixture(scope="session")
def programs():
    return llama.built("llama-results", "test-backend-ops", "test-llama-archs")


@pytest.fixture(scope="session")
def models():
    return llama.models()


@pytest.fixture(scope="session")
def compile_c(programs, tmp_path_factory):
    def compile_c(source, *options):
        ggml, output = programs / "../../llama.cpp/ggml", tmp_path_factory.mktemp("c") / "built"
        link = [
            f"-L{programs}",
            f"-Wl,-rpath,{programs}",
            "-Wl,--allow-shlib-undefined",
            "-lggml",
            "-lggml-base",
            "-lm",
        ]
        flags = ["-O1", "-Wall", "-Werror", f"-I{ggml}/include", f"-I{ggml}/src", *options]
        subprocess.run(["cc", *flags, Path(__file__).parent / source, "-o", output, *link], check=True)
        return output

    return compile_c
