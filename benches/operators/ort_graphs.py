"""Each case as a graph for ONNX Runtime."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, helper
from problems import TYPES, Array, Problem

CONTRIB = "com.microsoft"


@dataclass
class Graph:
    """Its answer is named y."""

    nodes: list[NodeProto]
    inputs: dict[str, Array]
    constants: dict[str, Array] = field(default_factory=dict)
    shared: dict[str, str] = field(default_factory=dict)  # outputs that are bound to an input's memory
    unfold: Callable[[Array], Array] = np.asarray  # from y to the order of the case's output


def node(op: str, inputs: str, outputs: str = "y", **attributes: Any) -> NodeProto:  # noqa: ANN401
    return helper.make_node(op, inputs.split(","), outputs.split(","), **attributes)


def routine(problem: Problem, variant: str) -> Graph | None:
    (x, *others), settings, name = problem.inputs, problem.settings, problem.case.name
    constants = {
        **{name: array.astype(x.dtype) for name, array in zip("ab", others, strict=False)},
        "last": np.array([1]),
        "scale": np.array(settings["scale"], np.float32),
        "zero": np.array(0, np.int8),
    }
    if name == "rotary":
        nodes = [node("RotaryEmbedding", "x,places,a,b", domain=CONTRIB)]
        return Graph(nodes, {"x": x[None]}, constants | {"places": np.array([0])})
    nodes = {
        "exp": [node("Exp", "x")],
        "tanh": [node("Tanh", "x")],
        "sigmoid": [node("Sigmoid", "x")],
        "erf": [node("Erf", "x")],
        "gelu": [node("Gelu", "x")],
        "gelu-tanh": [node("Gelu", "x", approximate="tanh")],
        "silu": [node("Sigmoid", "x", "gate"), node("Mul", "x,gate")],  # which it fuses
        "hard-swish": [node("HardSwish", "x")],
        "relu": [node("Relu", "x")],
        "leaky-relu": [node("LeakyRelu", "x", alpha=settings["slope"])],
        "add": [node("Add", "x,a")],
        "mul": [node("Mul", "x,a")],
        "softmax": [node("Softmax", "x")],
        "log-softmax": [node("LogSoftmax", "x")],
        "layer-norm": [node("LayerNormalization", "x,a,b", epsilon=settings["epsilon"])],
        "rms-norm": [node("RMSNormalization", "x,a", epsilon=settings["epsilon"])],
        "sum": [node("ReduceSum", "x,last")],
        "max": [node("ReduceMax", "x,last")],
        "transpose": [node("Transpose", "x")],
        "convert": [node("Cast", "x", to=helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[problem.output_type])))],
        "quantize": [node("QuantizeLinear", "x,scale,zero")],
        "dequantize": [node("DequantizeLinear", "x,scale,zero")],
    }[name]
    return Graph(nodes, {"x": x}, constants)


def attention(problem: Problem, variant: str) -> Graph | None:
    """Its CPU kernels want one type throughout and compute in f32, so a narrow cache is given as f32."""
    q, k, v = (array.astype(np.float32) for array in problem.inputs)
    (heads, queries, width), (kv_heads, keys, _) = problem.case.dims, problem.case.key_dims()
    causal = bool(problem.case["causal"]) and queries > 1

    def by_token(array: Array) -> Array:
        return array.swapaxes(1, 2).reshape(1, array.shape[2], -1)

    def by_head(count: int) -> Callable[[Array], Array]:
        return lambda y: y.reshape(1, -1, count, width).swapaxes(1, 2)

    if variant == "standard" and (not causal or queries == keys):
        return Graph([node("Attention", "q,k,v", is_causal=int(causal))], {"q": q, "k": k, "v": v})
    if variant == "multi-head" and not causal:  # the heads that share keys are the rows of one matrix
        inputs = {"q": by_token(q.reshape(1, kv_heads, -1, width)), "k": k, "v": v}
        nodes = [node("MultiHeadAttention", "q,k,v", domain=CONTRIB, num_heads=kv_heads)]
        return Graph(nodes, inputs, unfold=by_head(kv_heads))
    if variant == "grouped" and (causal or queries == 1) and width % 8 == 0:  # it appends to the cache in place
        inputs = {"q": by_token(q), "new_k": by_token(k[:, :, -queries:]), "new_v": by_token(v[:, :, -queries:])}
        lengths = {"last": np.array([keys - 1], np.int32), "keys": np.array(keys, np.int32)}
        counts = {"domain": CONTRIB, "num_heads": heads, "kv_num_heads": kv_heads}
        nodes = [node("GroupQueryAttention", "q,new_k,new_v,k,v,last,keys", "y,all_k,all_v", **counts)]
        return Graph(nodes, inputs | {"k": k, "v": v}, lengths, {"all_k": "k", "all_v": "v"}, by_head(heads))
    return None


def image(problem: Problem, variant: str) -> Graph | None:
    case, (x, *others) = problem.case, problem.inputs
    window: dict[str, Any] = {"kernel_shape": [case["kernel"]] * 2}
    window |= {"strides": [case["stride"]] * 2, "pads": [case["pad"]] * 4}
    window |= {"dilations": [case["dilation"]] * 2}
    if case.name == "average-pool" and case.dims[1:] == (case["kernel"],) * 2 and not case["pad"]:
        return Graph([node("GlobalAveragePool", "x")], {"x": x})
    if case.name != "conv":
        return Graph([node("MaxPool" if case.name == "max-pool" else "AveragePool", "x", **window)], {"x": x})
    w, bias = others
    if problem.output_type == "u8":
        scales = {name: np.array(problem.settings[name], np.float32) for name in ("x_scale", "w_scale", "y_scale")}
        constants = scales | {"w": w, "u0": np.array(0, np.uint8), "i0": np.array(0, np.int8)}
        constants["bias"] = np.rint(bias / scales["x_scale"] / scales["w_scale"]).astype(np.int32)
        nodes = [node("QLinearConv", "x,x_scale,u0,w,w_scale,i0,y_scale,u0,bias", group=case["groups"], **window)]
        return Graph(nodes, {"x": x}, constants)
    after = [node("Clip", "sums,zero,six")] if case["relu6"] else [node("Relu", "sums")] if case["relu"] else []
    nodes = [node("Conv", "x,w,bias", "sums" if after else "y", group=case["groups"], **window), *after]
    limits = {"zero": np.array(0, np.float32), "six": np.array(6, np.float32)}
    return Graph(nodes, {"x": x}, limits | {"w": w, "bias": bias})


def graph(problem: Problem, variant: str) -> Graph | None:
    return {"routine": routine, "attention": attention, "image": image}[problem.case.family](problem, variant)
