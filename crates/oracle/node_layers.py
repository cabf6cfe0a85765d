"""Attention, convolution, pooling and products that are routed to experts."""

from collections.abc import Callable

import numpy as np
from cases import Array, Json
from node import BYTES, FLOATS, Node, affine, require, require_type


def attention(node: Node) -> list[Json]:
    given, inputs = node.attributes, node.inputs
    require_type(inputs[0], *FLOATS)
    causal, left, right = (
        given.get("is_causal", 0),
        *(given.get(f"{side}_window_size", -1) for side in ("left", "right")),
    )
    require(causal or left == right, "a window that is neither causal nor the same on both sides")

    def by_head(array: Array, heads: str) -> Array:
        return array.reshape(*array.shape[:2], given[heads], -1).swapaxes(1, 2) if array.ndim == 3 else array

    q, y = (by_head(array, "q_num_heads") for array in (inputs[0], node.outputs[0]))
    k, v = (by_head(inputs[index], "kv_num_heads") for index in (1, 2))
    past = inputs[4].shape[2] if 4 in inputs else 0
    if 4 in inputs:  # the caller owns the KV cache, and appends to it
        k, v = np.concatenate([inputs[4], k], axis=2), np.concatenate([inputs[5], v], axis=2)
    mask = np.array(inputs[3], ndmin=4) if 3 in inputs else None
    options = {"causal": bool(causal), "window": None if left < 0 else left + 1, "scale": given.get("scale")}
    options["cap"] = given.get("softcap") or None

    def call(items: slice, keys: int, offset: int) -> Json:
        own = None
        if mask is not None:  # keys past its end are hidden
            keys = min(keys, mask.shape[3])
            own = (mask[items] if len(mask) > 1 else mask)[..., :keys]
            own = own.view(np.uint8) if own.dtype == bool else own
        tensors = {"q": q[items], "k": k[items, :, :keys], "v": v[items, :, :keys], "mask": own}
        return node.expect(y[items], "Attention", offset=offset, **tensors, **options)

    if 6 in inputs:
        return [call(slice(item, item + 1), keys, keys - q.shape[2]) for item, keys in enumerate(inputs[6].tolist())]
    return [call(slice(None), k.shape[2], past)]


def window(node: Node) -> Json:
    given, rank = node.attributes, node.inputs[0].ndim - 2
    require(rank <= 2, "images of three dimensions")
    pads = given.get("pads", [0] * 2 * rank)
    return {
        **{name: given.get(name, [1] * rank) for name in ("strides", "dilations")},
        "padding": [pads[:rank], pads[rank:]],
        "same": {b"SAME_UPPER": "Upper", b"SAME_LOWER": "Lower"}.get(given.get("auto_pad", b"")),
    }


def in_both_layouts(node: Node, kind: str, frame: Json, **call: object) -> list[Json]:
    x, y = node.inputs[0], node.outputs[0]
    return [
        node.expect(np.moveaxis(y, 1, to), kind, x=np.moveaxis(x, 1, to), window=frame | {"last": to == -1}, **call)
        for to in (1, -1)
    ]


def convolution(node: Node) -> list[Json]:
    given, inputs, frame = node.attributes, node.inputs, window(node)
    require_type(inputs[0], np.float32, *BYTES)
    call: Json = {"weights": inputs[1], "groups": given.get("group", 1)}
    if node.operator == "ConvInteger":
        call |= {"input": affine(1, inputs.get(2, 0)), "quantization": affine(1, inputs.get(3, 0))}
    elif node.operator == "QLinearConv":
        call |= {"input": affine(inputs[1], inputs[2]), "output": (inputs[6].item(), inputs[7].item())}
        call |= {"weights": inputs[3], "quantization": affine(inputs[4], inputs[5]), "bias": inputs.get(8)}
    else:
        call["bias"] = inputs.get(2)
    if node.operator == "ConvTranspose":
        call["output_padding"] = given.get("output_padding", [0] * len(frame["strides"]))
    if "output_shape" in given:
        reach = np.multiply(np.subtract(inputs[1].shape[2:], 1), frame["dilations"]) + 1
        natural = np.multiply(np.subtract(inputs[0].shape[2:], 1), frame["strides"]) + reach
        require(all(natural <= given["output_shape"]), "an output shape that crops")
        call["output_padding"] = (given["output_shape"] - natural).tolist()
    return in_both_layouts(node, "Convolution", frame, **call)


def pooling(node: Node) -> list[Json]:
    given = node.attributes
    require_type(node.inputs[0], np.float32, *BYTES)
    flags = {"ceil_mode": bool(given.get("ceil_mode")), "count_padding": bool(given.get("count_include_pad"))}
    call = {"max": "Max" in node.operator, "size": given.get("kernel_shape")}
    return in_both_layouts(node, "Pooling", window(node), **call, **flags)


def routed(node: Node) -> list[Json]:
    x, weights, experts = (node.inputs[index] for index in range(3))
    require_type(x, *FLOATS)
    require(experts.shape[1], "tokens with no experts")
    call: Json = {"weights": weights if node.attributes.get("transB") else weights.swapaxes(1, 2)}
    if 3 in node.inputs:
        call["bias"] = node.inputs[3][experts.ravel()].astype(np.float32)
    routes = {"experts": experts.ravel().tolist(), "per_token": experts.shape[1]}
    return [node.expect(node.outputs[0], "Routed", x=x, **call, **routes)]


OPERATORS: dict[str, Callable[[Node], list[Json]]] = {
    "Attention": attention,
    **dict.fromkeys(["Conv", "ConvInteger", "QLinearConv", "ConvTranspose"], convolution),
    **dict.fromkeys(["MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"], pooling),
    "GroupedMatMul": routed,
}
