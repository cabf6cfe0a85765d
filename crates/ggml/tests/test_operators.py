"""ggml's own tests, which hold a back end to its CPU's reference code, and a host of our own."""

import re
import subprocess

import llama
import pytest


def test_a_host_of_our_own(backend, compile_c):
    subprocess.run([compile_c("host.c")], env=llama.environment(backend), check=True)
