"""ggml's own tests, which hold a back end to its CPU's reference code, and a host of our own."""

import re
import subprocess

import llama
import pytest


def test_a_host_of_our_own(backend, compile_c):
    subprocess.run([compile_c("host.c")], env=llama.environment(backend), check=True)


@pytest.fixture(scope="module")
def run(backend, programs, compile_c):
    preload = str(compile_c("preload.c", "-shared", "-fPIC", "-DLOAD", "-DSEEDED"))

    def run(program, *options, **variables):
        environment = llama.environment(backend, LD_PRELOAD=preload, OMP_WAIT_POLICY="passive", **variables)
        command = [programs / program, "-b", "MILLSTONE", *options]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        failures = [line for line in done.stdout.splitlines() if "FAIL" in line]
        assert done.returncode == 0, "\n".join(failures) or done.stdout[-2000:]
        return done.stdout

    return run


# Its buffers are not marked as weights, so only the variable has them packed, and that changes only their readers.
@pytest.mark.parametrize("isa", ["", "=avx2"])
@pytest.mark.parametrize("operators", [".*", "MUL_MAT.*,GET_ROWS"])
def test_every_claimed_operator(run, isa, operators):
    packing = {} if operators == ".*" else {"MILLSTONE_GGML_PACK_ALL": "1"}
    output = run("test-backend-ops", "-o", operators, TRACT_CPU_ISA=isa, **packing)
    passed = int(re.findall(r"(\d+)/\1 tests passed", output)[0])
    print(f"NOTE: {passed} cases of {operators} passed with {isa or 'native'} kernels{', packed' * len(packing)}")
    assert passed > 3000


def test_every_architecture_of_model(run):
    assert run("test-llama-archs", "-s", "1").count("OK") > 150
