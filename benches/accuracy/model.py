"""A forward pass of SmolLM2 in NumPy that keeps the input of each linear layer."""

import json
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy bf16)
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Matrix = NDArray[np.float32]


class Linear(NamedTuple):
    name: str
    w: Matrix
    x: Matrix


def softmax(scores: Matrix) -> Matrix:
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def capture(text: str, length: int) -> tuple[list[Linear], float]:
    """The layers on the first `length` tokens of the text, and the perplexity, which shows that the pass is right."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("model.").removesuffix(".weight"): w.astype(np.float32) for name, w in stored.items()}
    tokens = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile().encode(text).ids[:length]
    n, heads = len(tokens), config["num_attention_heads"]
    width = config["hidden_size"] // heads
    angles = np.outer(np.arange(n), config["rope_theta"] ** -(np.arange(0, width, 2) / width)).astype(np.float32)
    future = np.triu(np.full((n, n), -np.inf, np.float32), 1)
    layers: list[Linear] = []

    def linear(name: str, x: Matrix) -> Matrix:
        layers.append(Linear(name, weights[name], x))
        return np.asarray(x @ weights[name].T)

    def norm(name: str, x: Matrix) -> Matrix:
        return np.asarray(x / np.sqrt((x * x).mean(axis=1, keepdims=True) + config["rms_norm_eps"]) * weights[name])

    def by_head(x: Matrix) -> Matrix:
        own = x.reshape(n, -1, width).swapaxes(0, 1)
        return own.repeat(heads // len(own), axis=0)

    def rotate(x: Matrix) -> Matrix:
        (a, b), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    state = weights["embed_tokens"][tokens]
    for layer in (f"layers.{index}" for index in range(config["num_hidden_layers"])):
        x = norm(f"{layer}.input_layernorm", state)
        q, k, v = (by_head(linear(f"{layer}.self_attn.{part}_proj", x)) for part in "qkv")
        attended = softmax(rotate(q) @ rotate(k).swapaxes(1, 2) / width**0.5 + future) @ v
        state = state + linear(f"{layer}.self_attn.o_proj", attended.swapaxes(0, 1).reshape(n, -1))
        x = norm(f"{layer}.post_attention_layernorm", state)
        gate, up = (linear(f"{layer}.mlp.{part}_proj", x) for part in ("gate", "up"))
        state = state + linear(f"{layer}.mlp.down_proj", gate * (1 + np.tanh(gate / 2)) / 2 * up)
    chances = softmax(norm("norm", state) @ weights["embed_tokens"].T)[np.arange(n - 1), tokens[1:]]
    return layers, float(np.exp(-np.log(chances).mean()))
