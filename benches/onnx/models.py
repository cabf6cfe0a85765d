"""The models, downloaded or made on first use, with inputs for each."""

import fnmatch
import os
import random
import re
import subprocess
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
from sessions import Tensors
from tokenizers import Tokenizer

FOLDER = Path(os.environ.get("MILLSTONE_MODELS", Path.home() / ".cache/models")) / "onnx"
MINILM = "Xenova/all-MiniLM-L6-v2"
ROOT = Path(__file__).resolve().parents[2]
TEXT = ROOT / "LICENSE-APACHE"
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


def exported(name: str) -> Path:
    """As a stock exporter or quantiser makes it. Those take several gigabytes to install."""
    if not (FOLDER / name / "finished").exists():
        exporters, tools = ROOT / "benches/onnx/exporters", "genai" if "genai" in name else "optimum"
        programs = subprocess.check_output([ROOT / "scripts/python-env", tools, exporters / f"{tools}.txt"], text=True)
        subprocess.run([f"{programs.strip()}/python", exporters / "export.py", name, FOLDER / name], check=True)
    return FOLDER / name / "model.onnx"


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
    published = {"f32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
    return downloaded(MINILM, published[weights]) if weights in published else exported(f"minilm-{weights}")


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


def piper() -> Path:
    return downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


def piper_vocoder() -> onnx.ModelProto:
    """The HiFi-GAN at the end of a Piper voice. tract cannot run the text encoder before it."""
    model = onnx.load(piper())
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
    # Whether each `present` output is bound to the memory of its past, as onnxruntime-genai does.
    is_in_place: bool = False


def minilm_case(weights: str, tokens: int, batch: int = 1) -> Case:
    return Case(lambda: minilm(weights), lambda: tokenized([" ".join(sentences()[:100])] * batch, tokens))


def decoder_case(name: str, tokens: int, past: int, is_in_place: bool = False) -> Case:
    """A language model or Whisper's decoder on so many new tokens, after a cache of noise."""

    def inputs() -> Tensors:
        rng, feeds = np.random.default_rng(0), {}
        known: Tensors = {
            "input_ids": rng.integers(100, 20000, (1, tokens)),
            "attention_mask": np.ones((1, past + tokens), np.int64),
            "position_ids": np.arange(past, past + tokens)[None],
            "use_cache_branch": np.array([past > 0]),
        }
        for info in onnx.load(exported(name), load_external_data=False).graph.input:
            lengths = {"batch": 1, "encoder": 1500, "past": past + tokens * is_in_place, "kv": 64}
            dims = [
                dim.dim_value or lengths.get(dim.dim_param.split("_")[0], 0) for dim in info.type.tensor_type.shape.dim
            ]
            feeds[info.name] = known[info.name] if info.name in known else rng.standard_normal(dims, np.float32) / 4
        return feeds

    return Case(lambda: exported(name), inputs, is_in_place)


def t5_case(name: str, tokens: int) -> Case:
    """Its attention has a bias for each head, query and key."""
    ids = np.random.default_rng(0).integers(100, 20000, (1, tokens))
    return Case(lambda: exported(name), lambda: {"input_ids": ids, "attention_mask": np.ones_like(ids)})


def image_case(name: str, batch: int) -> Case:
    return Case(lambda: exported(name), lambda: noise("pixel_values", batch, 3, 224, 224))


def phonemes(count: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).integers(14, 60, (1, count))


def random_cases(seed: int, count: int) -> dict[str, Case]:
    """MiniLM in each type in turn, on log-uniform lengths to 512 and batches to 8."""
    rng = random.Random(seed)
    drawn = [(("f32", "int8", "q4")[i % 3], int(2 * 256 ** rng.random()), int(9 ** rng.random())) for i in range(count)]
    return {f"minilm-{kind}-{batch}x{tokens}": minilm_case(kind, tokens, batch) for kind, tokens, batch in drawn}


MINILMS = ("f32", "fused", "f16", "int8", "int8-attention", "q4", "q4f16")
DECODERS = ("gpt2", "smollm2", "smollm2-q4", "smollm2-genai")
IMAGES = ("vit", "resnet50", "resnet50-qdq", "resnet50-qoperator", "mobilenet", "mobilenet-qdq", "segformer")

CASES = {
    **{
        f"minilm-{kind}-{batch}x{n}": minilm_case(kind, n, batch)
        for kind in MINILMS
        for batch, n in ((1, 8), (1, 128), (4, 384))
    },
    **{
        f"{name}-{past}+{n}": decoder_case(name, n, past)
        for name in DECODERS
        for past, n in ((0, 256), (64, 1), (1000 if name == "gpt2" else 2048, 1))
    },
    **{f"smollm2-genai-in-place-{past}+1": decoder_case("smollm2-genai", 1, past, True) for past in (64, 2048)},
    **{f"{name}-{n}": t5_case(name, n) for name in ("t5", "t5-int8") for n in (12, 200)},
    **{f"{name}-{batch}": image_case(name, batch) for name in IMAGES for batch in (1, 4)},
    "resnet18": Case(lambda: made("resnet18.onnx", resnet18), lambda: noise("image", 1, 3, 224, 224)),
    "whisper-encoder": Case(
        lambda: downloaded("Xenova/whisper-tiny", "onnx/encoder_model.onnx"),
        lambda: noise("input_features", 1, 80, 3000),
    ),
    **{f"whisper-decoder-{past}+{n}": decoder_case("whisper-decoder", n, past) for past, n in ((0, 4), (32, 1))},
    "piper-vocoder": Case(lambda: made("piper-vocoder.onnx", piper_vocoder), lambda: noise("latent", 1, 192, 100)),
    # With no noise, so that its outputs can be compared.
    "piper": Case(
        piper,
        lambda: {"input": phonemes(60), "input_lengths": np.array([60]), "scales": np.array([0, 1, 0], np.float32)},
    ),
    "kokoro": Case(
        lambda: downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        lambda: {"input_ids": phonemes(24), "style": noise("", 1, 256)[""] / 8, "speed": np.ones(1, np.float32)},
    ),
}


def matching(patterns: list[str]) -> dict[str, Case]:
    """The cases whose names match any of these shell patterns, or all."""
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(CASES, pattern)]:
        raise SystemExit(f"no case matches {', '.join(unknown)}; there are {', '.join(CASES)}")
    return {name: CASES[name] for pattern in patterns or ["*"] for name in fnmatch.filter(CASES, pattern)}
