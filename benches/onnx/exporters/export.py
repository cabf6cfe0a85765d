"""export.py NAME FOLDER: makes a model with the stock exporter or quantiser, as FOLDER/model.onnx."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


def optimum(repository: str, task: str) -> Callable[[Path], None]:
    return lambda folder: python("optimum.exporters.onnx", "--model", repository, "--task", task, folder)


def untrained(architecture: str, task: str) -> Callable[[Path], None]:
    """A model of `transformers` in its default size, with random weights."""

    def make(folder: Path) -> None:
        import torch
        import transformers

        torch.manual_seed(0)
        kind = getattr(transformers, architecture)
        model = kind(kind.config_class())
        for layer in model.modules():
            # With the usual small weights, the activations would fade to subnormals.
            if isinstance(layer, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(layer.weight)
            if isinstance(layer, torch.nn.BatchNorm2d):
                torch.nn.init.uniform_(layer.weight, 0.4, 1)
                torch.nn.init.normal_(layer.bias, 0, 0.1)
        model.save_pretrained(folder / "untrained")
        optimum(str(folder / "untrained"), task)(folder)

    return make


def source(folder: Path, name: str) -> Path:
    """Another model, which stands beside this one's folder."""
    return export(name, folder.with_name(name))


def static(name: str, form: str) -> Callable[[Path], None]:
    def quantize(folder: Path) -> None:
        from onnxruntime import quantization as tool

        class Samples(tool.CalibrationDataReader):  # type: ignore[misc]
            left = list(np.random.default_rng(1).standard_normal((4, 1, 3, 224, 224), np.float32))

            def get_next(self) -> dict[str, Any] | None:
                return {"pixel_values": self.left.pop()} if self.left else None

        options = {
            "quant_format": tool.QuantFormat[form],
            "per_channel": True,
            "activation_type": tool.QuantType.QUInt8,
        }
        tool.quantize_static(source(folder, name), folder / "model.onnx", Samples(), **options)

    return quantize


def minilm() -> str:
    return str(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def four_bits(model: Callable[[Path], object]) -> Callable[[Path], None]:
    def quantize(folder: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        tool = MatMulNBitsQuantizer(str(model(folder)), block_size=32, is_symmetric=True, accuracy_level=4)
        tool.process()
        tool.model.save_model_to_file(str(folder / "model.onnx"))

    return quantize


def halves(name: str | None) -> Callable[[Path], None]:
    def convert(folder: Path) -> None:
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = OnnxModel(onnx.load(source(folder, name) if name else minilm()))
        model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        model.save_model_to_file(str(folder / "model.onnx"))

    return convert


def dynamic(folder: Path) -> None:
    """With both products of attention in 8 bits too."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(minilm(), folder / "model.onnx", extra_options={"MatMulConstBOnly": False})


def fused(folder: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(minilm(), "bert", 12, 384, opt_level=0).save_model_to_file(str(folder / "model.onnx"))


def genai(folder: Path) -> None:
    options = ["-p", "int4", "-e", "cpu", "-c", folder / "hub", "--extra_options", "hf_token=false"]
    python("onnxruntime_genai.models.builder", "-m", SMOLLM, "-o", folder, *options)


def whisper_decoder(folder: Path) -> None:
    optimum("openai/whisper-tiny", "automatic-speech-recognition-with-past")(folder)
    (folder / "decoder_model_merged.onnx").rename(folder / "model.onnx")


def t5_encoder(folder: Path) -> None:
    optimum("google/flan-t5-small", "text2text-generation")(folder)
    (folder / "encoder_model.onnx").rename(folder / "model.onnx")


def t5_int8(folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source(folder, "t5"), folder / "model.onnx")


RECIPES = {
    "gpt2": optimum("openai-community/gpt2", "text-generation-with-past"),
    "minilm-f16": halves(None),
    "minilm-fused": fused,
    "minilm-int8-attention": dynamic,
    "minilm-q4": four_bits(lambda _: minilm()),
    "minilm-q4f16": halves("minilm-q4"),
    "mobilenet": untrained("MobileNetV2ForImageClassification", "image-classification"),
    "mobilenet-qdq": static("mobilenet", "QDQ"),
    "resnet50": optimum("microsoft/resnet-50", "image-classification"),
    "resnet50-qdq": static("resnet50", "QDQ"),
    "resnet50-qoperator": static("resnet50", "QOperator"),
    "segformer": untrained("SegformerForSemanticSegmentation", "semantic-segmentation"),
    "smollm2": optimum(SMOLLM, "text-generation-with-past"),
    "smollm2-genai": genai,
    "smollm2-q4": four_bits(lambda folder: source(folder, "smollm2")),
    "t5": t5_encoder,
    "t5-int8": t5_int8,
    "vit": optimum("google/vit-base-patch16-224", "image-classification"),
    "whisper-decoder": whisper_decoder,
}


def export(name: str, folder: Path) -> Path:
    if not (folder / "finished").exists():
        folder.mkdir(parents=True, exist_ok=True)
        RECIPES[name](folder)
        (folder / "finished").touch()
    return folder / "model.onnx"


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
