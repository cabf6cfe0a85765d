"""ResNet-18 as an ONNX graph, from timm's weights."""

from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def export_resnet18(weights_file: Path) -> onnx.ModelProto:
    """Batch norms stay nodes of their own, for each runtime to fold."""
    weights = load_file(weights_file)
    nodes: list[onnx.NodeProto] = []

    def add(operator: str, name: str, *inputs: str, **attributes: Any) -> str:  # noqa: ANN401
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolve(x: str, conv: str, norm: str, stride: int) -> str:
        size = weights[f"{conv}.weight"].shape[-1]
        x = add("Conv", conv, x, f"{conv}.weight", kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return add("BatchNormalization", norm, x, *parts)

    x = add("Relu", "act1", convolve("image", "conv1", "bn1", 2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = add("Relu", f"{block}.act1", convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2", 1)
        if stride > 1:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = add("Relu", f"{block}.act2", add("Add", f"{block}.add", y, x))
    x = add("Flatten", "flatten", add("GlobalAveragePool", "pool", x))
    add("Gemm", "logits", x, "fc.weight", "fc.bias", transB=1)

    used = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
