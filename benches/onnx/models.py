"""The models, downloaded or made on first use, with inputs for each."""

import os
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import onnx.utils
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from resnet import export_resnet18
from tokenizers import Tokenizer

Tensors = dict[str, np.ndarray[Any, Any]]

FOLDER = Path(os.environ.get("MILLSTONE_MODELS", Path.home() / ".cache/models")) / "onnx"
MINILM = "Xenova/all-MiniLM-L6-v2"
TEXT = Path(__file__).resolve().parents[2] / "LICENSE-APACHE"
BLOCK = 32


def downloaded(repository: str, name: str) -> Path:
    return Path(hf_hub_download(repository, name))


def made(name: str, make: Callable[[], onnx.ModelProto]) -> Path:
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        onnx.save(make(), partial := path.with_suffix(".partial"), format="protobuf")
        partial.rename(path)
    return path


def to_four_bits(source: Path) -> onnx.ModelProto:
    """Each product with constant weights as a symmetric MatMulNBits, at accuracy level 4."""
    model = onnx.load(source)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type != "MatMul" or node.input[1] not in constants:
            continue
        name = node.input[1]
        depth, features = constants[name].dims
        blocks = numpy_helper.to_array(constants[name]).T.reshape(features, -1, BLOCK)
        scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / -8
        quants = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)) + 8, 0, 15).astype(np.uint8)
        constants[name].CopyFrom(numpy_helper.from_array(quants[..., 0::2] | quants[..., 1::2] << 4, name))
        model.graph.initializer.append(numpy_helper.from_array(scales.ravel(), f"{name}.scales"))
        sizes: dict[str, Any] = {"K": depth, "N": features, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        inputs = [*node.input, f"{name}.scales"]
        node.CopyFrom(helper.make_node("MatMulNBits", inputs, node.output, node.name, domain="com.microsoft", **sizes))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def minilm(weights: str) -> Path:
    if weights == "q4":
        return made("minilm-q4.onnx", lambda: to_four_bits(minilm("f32")))
    return downloaded(MINILM, {"f32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}[weights])


def tokenized(texts: list[str], tokens: int) -> Tensors:
    """A batch of texts, each cut or padded to a length."""
    tokenizer = Tokenizer.from_file(str(downloaded(MINILM, "tokenizer.json")))
    tokenizer.padding = tokenizer.truncation = None
    compiled = tokenizer.compile()
    ids = np.zeros((len(texts), tokens), np.int64)
    for row, text in zip(ids, texts, strict=True):
        *words, separator = compiled.encode(text).ids
        row[: len(words) + 1] = [*words[: tokens - 1], separator]
    return {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def sentences() -> list[str]:
    """Those of the Apache licence, then those of Python's language reference that have no code in them."""
    text = " ".join(" ".join([TEXT.read_text(), *topics.values()]).split())
    pieces = dict.fromkeys(re.split(r"(?<=[.;:]) ", text))
    return [piece for piece in pieces if re.fullmatch(r"[A-Z][a-z]* ([A-Za-z,'-]+ ){4,}[a-z]+\.", piece)]


def noise(name: str, *shape: int) -> Tensors:
    return {name: np.random.default_rng(0).standard_normal(shape, np.float32)}


def resnet18() -> onnx.ModelProto:
    return export_resnet18(downloaded("timm/resnet18.a1_in1k", "model.safetensors"))


def piper_vocoder() -> onnx.ModelProto:
    """The HiFi-GAN at the end of a Piper voice. tract cannot run the text encoder before it."""
    model = onnx.load(downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"))
    nodes = {node.name: node for node in model.graph.node}
    latent, audio = nodes["/dec/conv_pre/Conv"].input[0], nodes["/dec/Tanh"].output[0]
    for name, channels, length in ((latent, 192, "frames"), (audio, 1, "samples")):
        ends = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, channels, length])
        model.graph.value_info.append(ends)
    vocoder = onnx.utils.Extractor(model).extract_model([latent], [audio])
    vocoder.graph.input[0].name = "latent"
    next(node for node in vocoder.graph.node if latent in node.input).input[0] = "latent"
    return vocoder


@dataclass(frozen=True)
class Case:
    model: Callable[[], Path]
    inputs: Callable[[], Tensors]


def minilm_case(weights: str, tokens: int, batch: int = 1) -> Case:
    return Case(lambda: minilm(weights), lambda: tokenized([" ".join(sentences()[:100])] * batch, tokens))


def random_cases(seed: int, count: int) -> dict[str, Case]:
    """MiniLM in each type in turn, on log-uniform lengths to 512 and batches to 8."""
    rng = random.Random(seed)
    drawn = [(("f32", "int8", "q4")[i % 3], int(2 * 256 ** rng.random()), int(9 ** rng.random())) for i in range(count)]
    return {f"minilm-{kind}-{batch}x{tokens}": minilm_case(kind, tokens, batch) for kind, tokens, batch in drawn}


CASES = {
    **{f"minilm-{kind}-{n}": minilm_case(kind, n) for kind in ("f32", "int8", "q4") for n in (8, 128, 512)},
    "resnet18": Case(lambda: made("resnet18.onnx", resnet18), lambda: noise("image", 1, 3, 224, 224)),
    "whisper-tiny-encoder": Case(
        lambda: downloaded("Xenova/whisper-tiny", "onnx/encoder_model.onnx"),
        lambda: noise("input_features", 1, 80, 3000),
    ),
    "piper-vocoder": Case(lambda: made("piper-vocoder.onnx", piper_vocoder), lambda: noise("latent", 1, 192, 100)),
}
