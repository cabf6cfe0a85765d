"""Whole models in llama.cpp's programs. The oracle is stock on the same weights as f32, where it rounds nothing."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import gguf
import llama
import numpy as np
import pytest

LICENSE = " ".join((llama.ROOT / "LICENSE-APACHE").read_text().split())
SHORT, LONG = LICENSE[:300], LICENSE[:3500]
"""About 70 tokens, and more than the 512 of a segment of attention."""


class Run(NamedTuple):
    logits: np.ndarray
    log: str


@pytest.fixture(scope="session")
def stock(programs, tmp_path_factory):
    output = tmp_path_factory.mktemp("logits") / "results.gguf"

    def run(model, options="", prompt=SHORT, backend=None, **variables):
        command = [
            programs / "llama-results",
            "-m",
            model,
            "-o",
            output,
            "-p",
            prompt,
            "-c",
            "1024",
            "-v",
            *options.split(),
        ]
        done = subprocess.run(
            command, env=llama.environment(backend, **variables), capture_output=True, text=True, errors="replace"
        )
        assert done.returncode == 0, done.stderr[-3000:]
        tokens, logits = (np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors)
        return Run(logits.reshape(len(tokens), -1), done.stderr)

    return run


@pytest.fixture(scope="session")
def ours(stock, backend):
    def run(*arguments, **options):
        done = stock(*arguments, backend=backend, **options)
        assert "MILLSTONE_PACKED model buffer" in done.log
        return done

    return run


@pytest.fixture(scope="session")
def smollm(models):
    return lambda name: models / f"smollm2-135m-{name}.gguf"


@pytest.fixture(scope="session")
def usual(ours, smollm):
    return cache(lambda name, prompt=SHORT: ours(smollm(name), prompt=prompt))


def divergence(truth, run):
    """The mean KL divergence of each token's distribution."""
    shifted = [logits.astype(np.float64) - logits.max(axis=1, keepdims=True) for logits in (truth.logits, run.logits)]
    p, q = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)) for logits in shifted)
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def distance(truth, run):
    return float(np.linalg.norm(run.logits - truth.logits) / np.linalg.norm(truth.logits))


def splits(run):
    return max(map(int, re.findall(r"splits = (\d+)", run.log)))


def test_quantised_models_lose_about_as_little_as_in_stock(ours, stock, smollm):
    limits, sums = {"q4_0": 1.1, "q4_k_m": 1.1, "q8_0": 1.5}, 0
    for prompt in (LONG, LICENSE[3500:7000], LICENSE[7000:10500]):
        truth = stock(smollm("f32"), "-ctk f32 -ctv f32 -fa off", prompt)
        sums += (
            np.array([[divergence(truth, run(smollm(name), "", prompt)) for run in (ours, stock)] for name in limits])
            / 3
        )
    for name, (own, other) in zip(limits, sums, strict=True):
        print(f"NOTE: KL divergence of {name}: {own:.5f}, and stock's {other:.5f}")
    assert np.all(sums[:, 0] <= sums[:, 1] * list(limits.values()))


@pytest.mark.parametrize("options", ["", "-fa off"])
def test_floats_match_the_oracle(ours, stock, smollm, options):
    truth = stock(smollm("f32"), "-ctk f32 -ctv f32 -fa off")
    assert distance(truth, ours(smollm("f32"), f"-ctk f32 -ctv f32 {options}")) < (1e-5 if options else 2e-3)


@pytest.mark.parametrize("options", ["-t 1 -ub 512", "-t 2 -ub 100", "-t 7 -ub 9"])
def test_a_long_prompt_has_the_same_bits_in_any_batches(ours, usual, smollm, options):
    assert np.array_equal(ours(smollm("q4_k_m"), options, LONG).logits, usual("q4_k_m", LONG).logits)


@pytest.mark.parametrize("name", ["bf16", "q8_0", "q4_0", "q4_k_m"])
def test_decoding_has_the_bits_of_a_prompt(ours, usual, smollm, name):
    assert np.array_equal(ours(smollm(name), "-t 1 -ub 1").logits, usual(name).logits)


@pytest.mark.parametrize("cache_type", ["f32", "bf16", "f8_e4m3", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "iq4_nl"])
def test_each_kv_cache_keeps_flash_attention_and_its_bits(ours, stock, usual, smollm, cache_type):
    model, options = smollm("q8_0"), f"-ctk {cache_type} -ctv {cache_type}"
    run = ours(model, options)
    assert splits(run) == 1
    assert np.array_equal(ours(model, f"{options} -t 1 -ub 3").logits, run.logits)
    assert distance(usual("q8_0"), run) < 1.5 * distance(usual("q8_0"), stock(model, options))


def test_attention_in_products_has_the_same_bits_too(ours, smollm):
    whole, alone = (ours(smollm("q4_0"), f"-fa off {options}") for options in ("", "-t 1 -ub 1"))
    assert splits(whole) == 1
    assert np.array_equal(whole.logits, alone.logits)


@pytest.mark.parametrize("mode", ["none", "mmap", "mlock", "mmap+mlock", "dio"])
def test_each_load_mode_keeps_one_copy_of_tied_embeddings(ours, usual, smollm, mode):
    run = ours(smollm("q4_0"), f"--load-mode {mode}")
    assert np.array_equal(run.logits, usual("q4_0").logits)
    mebibytes = sum(map(float, re.findall(r"model buffer size = +([\d.]+)", run.log)))
    assert mebibytes < 1.02 * smollm("q4_0").stat().st_size / 2**20


def test_a_llama_needs_no_hand_over(usual):
    assert splits(usual("q4_0")) == 1
    assert "Flash Attention enabled" in usual("q4_0").log


def test_the_instruction_set_narrows_and_plans_are_logged(ours, usual, smollm):
    run = ours(smollm("q4_0"), TRACT_CPU_ISA="=avx2", MILLSTONE_GGML_LOG="1")
    assert np.array_equal(run.logits, usual("q4_0").logits)
    assert re.search(r'millstone: MUL_MAT "Qcur-0".* \+ MUL_MAT "Kcur-0".* grouped on avx2_', run.log)
    assert "avx512" not in "".join(line for line in run.log.splitlines() if line.startswith("millstone:"))


@pytest.mark.parametrize("options", ["-ngl 12", "-nkvo", "-ot ffn_down=CPU", "-dev none"])
def test_work_that_the_user_gives_to_ggml_is_right(ours, stock, smollm, options):
    assert distance(stock(smollm("f32")), ours(smollm("f32"), options)) < 2e-3


def test_a_mixture_of_experts(ours, stock):
    exact, quantised = (llama.made_up("experts-small", weights) for weights in ("f32", "q4_k_m"))
    options = "-ctk f32 -ctv f32 -fa off"
    truth, run = stock(exact, options), ours(quantised)
    assert distance(truth, ours(exact, options)) < 1e-5
    assert distance(truth, run) < 1.1 * distance(truth, stock(quantised))
    assert splits(run) == 1
    assert np.array_equal(ours(quantised, "-t 1 -ub 1").logits, run.logits)


def test_a_lora_adapter(ours, stock, smollm, tmp_path):
    writer, rng = gguf.GGUFWriter(tmp_path / "lora.gguf", "llama"), np.random.default_rng(1)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8)
    shapes = {
        f"blk.{layer}.{name}": dims
        for layer in (0, 7)
        for name, dims in (("attn_q", (576, 576)), ("ffn_down", (576, 1536)))
    }
    for name, (features, depth) in shapes.items():
        for suffix, own in {"a": (8, depth), "b": (features, 8)}.items():
            writer.add_tensor(f"{name}.weight.lora_{suffix}", rng.standard_normal(own, np.float32) / 16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    options = f"-ctk f32 -ctv f32 -fa off --lora {tmp_path / 'lora.gguf'}"
    truth, run = stock(smollm("f32"), options), ours(smollm("f32"), options)
    assert distance(truth, run) < 1e-5 < 0.01 < distance(truth, stock(smollm("f32")))
    assert splits(run) == 1


# The server takes as long to build as all the rest, so these two use the packaged one, which is an older release.
def test_a_server_answers_alike_alone_and_among_others(backend, smollm):
    prompts = [LICENSE[start:][: 200 + start // 4] for start in (0, 500, 1000, 1500)]

    def answers(at_once, *options):
        with (
            llama.server(llama.PACKAGED, backend, "-m", smollm("q4_0"), "-c", 2048, *options) as complete,
            ThreadPoolExecutor(at_once) as clients,
        ):
            return [
                answer["completion_probabilities"]
                for answer in clients.map(lambda prompt: complete(prompt, 24), prompts)
            ]

    alone = answers(1, "-np", 1, "-t", 1)
    assert answers(4, "-b", 32, "-ub", 16, "--cache-ram", 0) == alone
    assert answers(4, "-np", 4, "--no-kv-unified") == alone


def test_an_older_release_has_the_same_logits(usual, backend, smollm):
    with llama.server(llama.PACKAGED, backend, "-m", smollm("q4_0"), "-c", 512, "-dev", "MILLSTONE") as complete:
        first, second = complete(SHORT, 1)["completion_probabilities"][0]["top_logprobs"]
    logits = usual("q4_0").logits[-1]
    # The softmax drops out of a difference.
    assert first["logprob"] - second["logprob"] == pytest.approx(logits[first["id"]] - logits[second["id"]], abs=1e-5)


def test_a_real_gpu_keeps_its_work(stock, backend, smollm, compile_c):
    gpu = compile_c("preload.c", "-DGPU", "-shared", "-fPIC")
    log = stock(smollm("q4_0"), backend=backend, LD_PRELOAD=str(gpu)).log
    assert "using device GPU0" in log
    assert not re.search(r"MILLSTONE\w* (model|KV|compute) buffer", log)


@pytest.mark.parametrize("cause", ["back-end methods", "avx9"])
def test_declining_takes_one_line_and_leaves_stock(stock, backend, smollm, compile_c, cause):
    later = {"LD_PRELOAD": str(compile_c("preload.c", "-DLATER", "-shared", "-fPIC"))}
    run = stock(smollm("q4_0"), backend=backend, **({"TRACT_CPU_ISA": "=avx9"} if cause == "avx9" else later))
    [line] = [line for line in run.log.splitlines() if line.startswith("millstone:")]
    assert line.startswith("millstone: not used, because") and cause in line
    assert np.array_equal(run.logits, stock(smollm("q4_0")).logits)
