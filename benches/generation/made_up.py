"""Writes a GGUF file of random weights in the shape of a real model: made_up.py FOLDER QUANTIZE SHAPE FORMAT

Quantising billions of weights would take an hour. So llama-quantize gets a thin model with the same layers, which
settles each tensor's type, and the blocks that it writes are then repeated to the full size.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from convert import describe_tokenizer, write
from numpy.typing import NDArray


@dataclass
class Shape:
    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    words: int
    is_tied: bool
    experts: int = 0
    used_experts: int = 0


SMOLLM_WORDS = 49152
SHAPES = {
    "llama-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, True),
    "qwen3-4b": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, True),
    "llama-8b": Shape("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "experts-7b": Shape("qwen3moe", 16, 2048, 1024, 16, 4, 128, 50304, False, 64, 8),
    "experts-small": Shape("qwen3moe", 3, 256, 256, 4, 2, 64, SMOLLM_WORDS, False, 8, 3),
}


def tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    queries, keys, width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size, shape.width
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        f"ffn_gate{suffix}": (*stack, shape.hidden, width),
        f"ffn_up{suffix}": (*stack, shape.hidden, width),
        f"ffn_down{suffix}": (*stack, width, shape.hidden),
    }
    if shape.architecture != "llama":
        layer |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (shape.head_size,))
    if shape.experts:
        layer["ffn_gate_inp"] = (shape.experts, width)
    yield from [("token_embd.weight", (shape.words, width)), ("output_norm.weight", (width,))]
    yield from [] if shape.is_tied else [("output.weight", (shape.words, width))]
    yield from ((f"blk.{index}.{name}.weight", dims) for index in range(shape.layers) for name, dims in layer.items())


Make = Callable[[str, tuple[int, ...]], tuple[NDArray[Any], gguf.GGMLQuantizationType | None]]


def write_model(path: Path, shape: Shape, make: Make) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_block_count(shape.layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.words)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.used_experts)
        writer.add_expert_feed_forward_length(shape.hidden)
    if shape.words == SMOLLM_WORDS:
        describe_tokenizer(
            writer, *(json.loads((path.parent / f"{name}.json").read_text()) for name in ("config", "tokenizer"))
        )
    else:
        writer.add_tokenizer_model("none")
    for name, dims in tensors(shape):
        data, kind = make(name, dims)
        writer.add_tensor(name, data, raw_dtype=kind)
    write(writer)


def main(folder: Path, quantize: str, name: str, weights: str) -> None:
    shape, rng = SHAPES[name], np.random.default_rng(1)
    path, floats, blocks = (folder / f"{name}-{weights}{part}.gguf" for part in ("", ".floats", ".blocks"))

    def random(_: str, dims: tuple[int, ...]) -> tuple[NDArray[np.float32], None]:
        values = rng.standard_normal(dims, np.float32)
        return np.asarray((1 + values / 8 if len(dims) == 1 else values * shape.width**-0.5), np.float32), None

    def repeated(name: str, dims: tuple[int, ...]) -> tuple[NDArray[Any], gguf.GGMLQuantizationType | None]:
        if thin[name].tensor_type == gguf.GGMLQuantizationType.F32:
            return random(name, dims)
        in_bytes = gguf.quant_shape_to_byte_shape(dims, thin[name].tensor_type)
        return np.resize(thin[name].data.view(np.uint8), in_bytes), thin[name].tensor_type

    group = shape.heads // shape.kv_heads
    is_small = shape.width <= 256
    thinned = replace(
        shape, width=256, hidden=256, heads=group, kv_heads=1, head_size=256, words=256, experts=min(shape.experts, 9)
    )
    write_model(floats, shape if is_small else thinned, random)
    subprocess.run([quantize, floats, blocks, weights], check=True, capture_output=True)
    if not is_small:
        thin = {tensor.name: tensor for tensor in gguf.GGUFReader(blocks).tensors}
        write_model(floats, shape, repeated)
        floats, blocks = blocks, floats
    blocks.rename(path)
    floats.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
