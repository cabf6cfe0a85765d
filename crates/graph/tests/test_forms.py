"""Models as ONNX Runtime's own tools convert them, and attention in each form. The oracle is NumPy or the f32 model."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import sessions
from hosts import is_provider, traced
from onnx import numpy_helper, parser
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

HOST = Path(os.environ["MILLSTONE_HOST"])
RNG = np.random.default_rng(1)


def noise(*shape):
    return RNG.standard_normal(shape, np.float32)


def model(text, opset=17, **weights):
    own = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> {text}')
    own.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return own


def stock(own, feeds):
    return sessions.outputs(sessions.session(own.SerializeToString(), None), feeds)


def distance(got, want):
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)


def residual_network():
    text = """net (float[N, 3, 32, 32] x) => (float[N, 10] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        b = Relu (a)
        c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
        d = Conv <pads = [1, 1, 1, 1], group = 16> (c, w2, b2)
        e = Relu (d)
        f = Conv (e, w3, b3)
        g = Add (f, c)
        h = Relu (g)
        i = GlobalAveragePool (h)
        j = Flatten (i)
        y = Gemm <transB = 1> (j, w4, b4)
    }"""
    weights = {
        "w1": noise(16, 3, 3, 3) / 5,
        "w2": noise(16, 1, 3, 3) / 3,
        "w3": noise(16, 16, 1, 1) / 4,
        "w4": noise(10, 16),
    }
    biases = {f"b{name[1]}": noise(len(own)) / 4 for name, own in weights.items()}
    return model(text, **weights, **biases), {"x": noise(16, 3, 32, 32)}


def encoder():
    text = """net (float[N, S, 64] x) => (float[N, S, 64] y) {
        n = LayerNormalization (x, gain, bias)
        q = MatMul (n, wq)
        k = MatMul (n, wk)
        q4 = Reshape (q, heads)
        k4 = Reshape (k, heads)
        qt = Transpose <perm = [0, 2, 1, 3]> (q4)
        kt = Transpose <perm = [0, 2, 3, 1]> (k4)
        vt = Transpose <perm = [0, 2, 1, 3]> (k4)
        s = MatMul (qt, kt)
        p = Softmax (s)
        o = MatMul (p, vt)
        ot = Transpose <perm = [0, 2, 1, 3]> (o)
        m = Reshape (ot, merged)
        r = MatMul (m, wo)
        y = Add (r, x)
    }"""
    weights = {name: noise(64, 64) / 12 for name in ("wq", "wk", "wo")}
    lists = {"heads": [0, 0, 4, 16], "merged": [0, 0, 64]}
    return model(text, gain=1 + noise(64) / 8, bias=noise(64) / 8, **weights, **lists), {"x": noise(3, 37, 64)}


def quantized(own, feeds, form, signs, folder):
    class Samples(quantization.CalibrationDataReader):
        left = [feeds]

        def get_next(self):
            return self.left.pop() if self.left else None

    onnx.save(own, floats := folder / "floats.onnx")
    activations, weights = (quantization.QuantType["QInt8" if sign == "s" else "QUInt8"] for sign in signs)
    if form == "dynamic":
        quantization.quantize_dynamic(
            floats, folder / "bytes.onnx", weight_type=weights, extra_options={"MatMulConstBOnly": False}
        )
    else:
        options = {"activation_type": activations, "weight_type": weights, "per_channel": signs != "uu"}
        quantization.quantize_static(
            floats, folder / "bytes.onnx", Samples(), quantization.QuantFormat[form], **options
        )
    return onnx.load(folder / "bytes.onnx")


@pytest.mark.parametrize("network", [residual_network, encoder])
@pytest.mark.parametrize("case", ["QDQ us", "QDQ ss", "QDQ uu", "QOperator us", "QOperator uu", "dynamic uu"])
def test_quantised_models_stay_in_8_bits_and_lose_no_more_than_on_stock(network, case, tmp_path):
    (floats, feeds), (form, signs) = network(), case.split()
    own, exact = quantized(floats, feeds, form, signs, tmp_path), stock(floats, feeds)["y"]
    outputs, passes = traced(HOST, own, feeds)
    assert distance(outputs["y"], exact) <= 1.2 * distance(stock(own, feeds)["y"], exact)
    if network is residual_network:
        assert passes["Conv"] == 3, passes
        # One pass rounds the image and one the pooled features. The features and the logits become floats.
        assert form == "dynamic" or (passes["ByteSum"], passes["Quantize"], passes["Dequantize"]) == (1, 2, 2), passes
    else:
        assert (passes["Linear"], passes["MatMul"]) == (3, 2), passes


@pytest.mark.parametrize("signs", ["us", "ss"])
def test_a_quantised_silu_is_one_table_and_so_is_a_change_of_scale(signs, tmp_path):
    text = """net (float[N, 8, 12, 12] x) => (float[N, 24, 12, 12] y) {
        a = Conv <strides = [2, 2]> (x, w) gate = Sigmoid (a) b = Mul (a, gate)
        c = Resize <mode = "nearest"> (b, "", scales)
        y = Concat <axis = 1> (c, x)
    }"""
    feeds, scales = {"x": noise(3, 8, 12, 12)}, np.float32([1, 1, 2, 2])
    floats = model(text, w=noise(16, 8, 1, 1) / 2, scales=scales)
    own, exact = quantized(floats, feeds, "QDQ", signs, tmp_path), stock(floats, feeds)["y"]
    outputs, passes = traced(HOST, own, feeds)
    assert distance(outputs["y"], exact) <= 1.2 * distance(stock(own, feeds)["y"], exact)
    assert passes["Lookup"] > 0 and not passes["Map"] and not passes["ByteMap"], passes


def test_a_dead_channel_keeps_its_bias_where_its_sums_would_overflow():
    text = """net (uint8[1, 8, 4, 4] x) => (uint8[1, 2, 4, 4] y) {
        a = DequantizeLinear (x, one, zero) w = DequantizeLinear <axis = 0> (quants, scales, zeros)
        b = DequantizeLinear <axis = 0> (bias, scales) c = Conv (a, w, b) y = QuantizeLinear (c, one, zero)
    }"""
    weights = {"quants": np.full((2, 8, 1, 1), 127, np.int8), "scales": np.float32([100 / 2**31, 2**-11])}
    zeros = {"one": np.float32(1), "zero": np.uint8(0), "zeros": np.int8([0, 0])}
    own = model(text, bias=np.int32([2**31 - 1000, 2**11]), **weights, **zeros)
    outputs, _ = traced(HOST, own, {"x": np.full((1, 8, 4, 4), 255, np.uint8)})
    assert (outputs["y"][0, 0] == 100).all() and (outputs["y"][0, 1] == round(8 * 127 * 255 / 2**11) + 1).all()


@pytest.mark.parametrize("network", [residual_network, encoder])
@pytest.mark.parametrize("keeps_io_types", [False, True])
def test_f16_models_convert_only_at_their_ends(network, keeps_io_types):
    floats, feeds = network()
    exact, own = stock(floats, feeds)["y"], convert_float_to_float16(floats, keep_io_types=keeps_io_types)
    outputs, passes = traced(HOST, own, feeds if keeps_io_types else {"x": feeds["x"].astype(np.float16)})
    assert np.abs(outputs["y"] - exact).max() <= 1e-2 * np.abs(exact).max()
    assert passes["Convert"] <= 4 and passes["Conv" if network is residual_network else "Attention"] > 0, passes


def test_slopes_of_a_higher_rank_do_not_misplace_the_channels():
    text = """net (float[4, 4] x, float[1, 4, 4, 4] slopes) => (float[] y) {
        a = MatMul (x, w) b = PRelu (a, slopes) y = InstanceNormalization (b, gain, bias)
    }"""
    own, feeds = (
        model(text, w=noise(4, 4), gain=noise(4), bias=noise(4)),
        {"x": noise(4, 4), "slopes": noise(1, 4, 4, 4)},
    )
    assert distance(traced(HOST, own, feeds)[0]["y"], stock(own, feeds)["y"]) < 1e-5


@pytest.mark.parametrize(
    ("taps", "options"),
    [
        (3, "pads = [1, 1, 1, 1]"),
        (3, "strides = [2, 2], pads = [0, 0, 1, 1]"),
        (5, "dilations = [3, 1], pads = [20, 2, 17, 0]"),
        (2, "strides = [3, 1]"),
    ],
)
@pytest.mark.parametrize("images", [1, 3])
def test_an_expansion_too_large_for_the_cache_runs_in_bands(taps, options, images):
    text = f"""net (float[N, 8, H, W] x) => (float[N, 144, R, C] y) {{
        a = Conv (x, w1, b1) b = Clip (a, low, high) c = Conv <group = 144, {options}> (b, w2, b2) y = Relu (c)
    }}"""
    weights = {"w1": noise(144, 8, 1, 1), "b1": noise(144), "w2": noise(144, 1, taps, taps), "b2": noise(144)}
    own, feeds = model(text, low=np.float32(-1), high=np.float32(6), **weights), {"x": noise(images, 8, 101, 97)}
    assert np.abs(traced(HOST, own, feeds)[0]["y"] - stock(own, feeds)["y"]).max() < 1e-4


@pytest.mark.parametrize("signs", ["", "us", "ss"])
def test_a_convolution_takes_over_the_padding_before_it(signs, tmp_path):
    text = """net (float[N, 8, 9, 9] x) => (float[N, 8, 6, 5] y) {
        a = Conv (x, w) b = Pad (a, widths, zero) y = Conv <strides = [2, 2], pads = [1, 0, 0, 0]> (b, v)
    }"""
    floats = model(text, w=noise(8, 8, 1, 1), v=noise(8, 8, 3, 3), widths=[0, 0, 2, 0, 0, 0, 1, 2], zero=np.float32(0))
    feeds = {"x": noise(2, 8, 9, 9)}
    own = quantized(floats, feeds, "QDQ", signs, tmp_path) if signs else floats
    outputs, passes = traced(HOST, own, feeds)
    assert distance(outputs["y"], stock(own, feeds)["y"]) < (1e-2 if signs else 1e-6) and not passes["Pad"], passes


@pytest.mark.skipif(not is_provider(HOST), reason="ONNX leaves this open, and only the provider must follow stock")
@pytest.mark.parametrize(("opset", "divisor"), [(11, 12), (17, 12), (19, 9)])
def test_an_average_larger_than_its_image_has_the_divisor_of_its_opset(opset, divisor):
    text = """net (float[N, 2, H, W] x) => (float[N, 2, R, C] y) {
        a = Conv (x, w)
        y = AveragePool <count_include_pad = 1, kernel_shape = [4, 3], strides = [3, 2], pads = [1, 0, 0, 0]> (a)
    }"""
    own, x = model(text, opset, w=np.eye(2, dtype=np.float32)[..., None, None]), noise(1, 2, 2, 3)
    outputs, passes = traced(HOST, own, {"x": x})
    for y in (outputs["y"], stock(own, {"x": x})["y"]):
        assert distance(y, x.sum((2, 3), keepdims=True) / divisor) < 1e-6 and passes["Pool"] == 1


def attention(q, k, v, cap=None):
    """Causal, by head, with the queries as the last of the keys."""
    k, v = (np.repeat(own.astype(np.float64), q.shape[1] // k.shape[1], 1) for own in (k, v))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    scores = cap * np.tanh(scores / cap) if cap else scores
    weights = np.exp(scores) * np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2])
    return weights / weights.sum(-1, keepdims=True) @ v


def merged(x):
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_spelled_out_gqa_repeats_no_heads(kind, tokens):
    dtype = np.float32 if kind == "float" else np.float16
    repeat = """{0}a = Concat <axis = 2> (past_{0}, {0}) {0}b = Unsqueeze ({0}a, two)
                {0}c = Expand ({0}b, times) {0}d = Reshape ({0}c, all)"""
    text = f"""net ({kind}[N, 6, S, 16] q, {kind}[N, 2, S, 16] k, {kind}[N, 2, S, 16] v, {kind}[N, 2, P, 16] past_k,
                    {kind}[N, 2, P, 16] past_v, {kind}[1, 1, S, T] mask)
                   => ({kind}[N, 6, S, 16] y, {kind}[N, 2, T, 16] ka) {{
        {repeat.format("k")} {repeat.format("v")}
        kt = Transpose <perm = [0, 1, 3, 2]> (kd)
        qs = Mul (q, half) ks = Mul (kt, half)
        s = MatMul (qs, ks) m = Add (s, mask) p = Softmax (m)
        nan = IsNaN (p) safe = Where (nan, zero, p)
        y = MatMul (safe, vd)
    }}"""
    own = model(text, two=[2], times=[1, 1, 3, 1, 1], all=[0, 6, -1, 16], half=dtype(0.5), zero=dtype(0))
    shapes = {"q": (6, tokens), "k": (2, tokens), "v": (2, tokens), "past_k": (2, 40), "past_v": (2, 40)}
    feeds = {name: noise(2, *shape, 16).astype(dtype) for name, shape in shapes.items()}
    feeds["mask"] = ((1 - np.tri(tokens, 40 + tokens, 40)) * np.finfo(dtype).min).astype(dtype)[None, None]
    outputs, passes = traced(HOST, own, feeds)
    keys, values = (np.concatenate([feeds[f"past_{name}"], feeds[name]], 2) for name in "kv")
    assert distance(outputs["y"], attention(feeds["q"], keys, values)) < (1e-5 if kind == "float" else 2e-3)
    assert np.array_equal(outputs["ka"], keys)
    # The one rearrangement is that of the output, which is stored by token.
    assert passes["Attention"] == 1 and passes["Rearrange"] <= 1 and not passes["Map"], passes


def masks(queries, keys):
    """For two sequences of three heads."""
    hidden, padding = np.finfo(np.float32).min, np.arange(keys) >= np.array([keys, keys - 5])[:, None, None, None]
    later = 1 - np.tri(queries, keys, keys - queries)[None, None]
    return {
        "causal": later * hidden,
        "causal and padded": np.maximum(later, padding) * hidden,
        "causal with a bias": np.where(later, -np.inf, noise(1, 3, queries, keys)),
        "window": np.maximum(later, np.tri(queries, keys, keys - queries - 9)) * hidden,
        "one key ahead": (1 - np.tri(queries, keys, keys - queries + 1)[None, None]) * hidden,
        "first queries masked": (1 - np.tri(queries, keys, -3)[None, None]) * hidden,
        "first queries blind": np.where(np.tri(queries, keys, -3)[None, None], 0, -np.inf),
        "padding for each query": padding.repeat(queries, 2) * hidden,
        "bias": noise(2, 3, queries, keys),
    }


def softmax_attention(x, k, v, mask):
    with np.errstate(invalid="ignore"):
        scores = (x @ k + mask).astype(np.float64)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v).astype(np.float32)


LAYERS = """net (float[N, H, S, 8] x, float[N, H, 8, T] k, float[N, H, T, 8] v, float[A, B, S, T] mask,
                 float[1, 1, 1, T] other) => (float[N, H, S, 8] y) {
    s1 = MatMul (x, k) m1 = Add (s1, mask) p1 = Softmax (m1) y1 = MatMul (p1, v)
    s2 = MatMul (y1, k) m2 = Add (s2, other) p2 = Softmax (m2) y2 = MatMul (p2, v)
    s3 = MatMul (y2, k) m3 = Add (s3, mask) p3 = Softmax (m3) y = MatMul (p3, v)
}"""


@pytest.mark.parametrize("kind", masks(1, 1))
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (20, 150)])
def test_layers_that_share_a_mask_survey_it_once(kind, queries, keys):
    x, k, v, other = noise(2, 3, queries, 8), noise(2, 3, 8, keys), noise(2, 3, keys, 8), noise(1, 1, 1, keys)
    mask = masks(queries, keys)[kind].astype(np.float32)
    outputs, passes = traced(HOST, model(LAYERS), {"x": x, "k": k, "v": v, "mask": mask, "other": other})
    for own in (mask, other, mask):
        x = softmax_attention(x, k, v, own)
    np.testing.assert_allclose(outputs["y"], x, atol=2e-4)
    assert passes["Mask"] == 2 and passes["Attention"] == (0 if "blind" in kind else 3), passes


def test_a_mask_of_whole_queries_is_not_taken_for_a_causal_one():
    text = """net (float[1, 1, 6, 8] x, float[1, 1, 8, 9] k, float[1, 1, 9, 8] v, float[1, 1, 6, 1] mask)
                  => (float[1, 1, 6, 8] y) {
        s = MatMul (x, k) m = Add (s, mask) p = Softmax (m) nan = IsNaN (p) safe = Where (nan, zero, p)
        y = MatMul (safe, v)
    }"""
    x, k, v, mask = noise(1, 1, 6, 8), noise(1, 1, 8, 9), noise(1, 1, 9, 8), np.zeros((1, 1, 6, 1), np.float32)
    mask[:, :, :2] = -np.inf
    outputs, passes = traced(HOST, model(text, zero=np.float32(0)), {"x": x, "k": k, "v": v, "mask": mask})
    np.testing.assert_allclose(outputs["y"], np.nan_to_num(softmax_attention(x, k, v, mask)), atol=1e-5)
    assert passes["Attention"] == 1, passes


def test_a_bias_that_is_rounded_on_each_run_joins_the_epilogue():
    text = """net (uint8[S, 40] x, int32[24] bias, float scale) => (float[S, 24] y) {
        sums = MatMulInteger (x, w, zero) all = Add (sums, bias) floats = Cast <to = 1> (all) y = Mul (floats, scale)
    }"""
    x, w = RNG.integers(0, 256, (9, 40), np.uint8), RNG.integers(-128, 128, (40, 24), np.int8)
    feeds = {"x": x, "bias": RNG.integers(-99999, 99999, 24, np.int32), "scale": np.array(0.125, np.float32)}
    outputs, passes = traced(HOST, model(text, w=w, zero=np.uint8(7)), feeds)
    assert np.array_equal(outputs["y"], ((x - 7.0) @ w + feeds["bias"]) / 8)
    # tract keeps arithmetic on integers for itself.
    assert not (is_provider(HOST) and passes["Map"]), passes


@pytest.mark.parametrize("bias", [-1000, np.finfo(np.float32).min])
def test_an_infinite_value_spoils_attention_even_at_a_weight_of_0(bias):
    x, k, v, mask = noise(1, 1, 4, 8), noise(1, 1, 8, 9), noise(1, 1, 9, 8), np.zeros((1, 1, 4, 9), np.float32)
    v[..., 8, 3], mask[..., 8] = np.inf, bias
    text = """net (float[1, 1, 4, 8] x, float[1, 1, 8, 9] k, float[1, 1, 9, 8] v, float[1, 1, 4, 9] mask)
                  => (float[1, 1, 4, 8] y) { s = MatMul (x, k) m = Add (s, mask) p = Softmax (m) y = MatMul (p, v) }"""
    outputs, _ = traced(HOST, model(text), {"x": x, "k": k, "v": v, "mask": mask})
    assert np.isnan(outputs["y"][..., 3]).all()
    np.testing.assert_allclose(outputs["y"], softmax_attention(x, k, v, mask), atol=1e-5)


@pytest.mark.parametrize("queries", [7, 100])
@pytest.mark.parametrize("heads", [1, 5])
def test_the_weights_of_8_bit_attention_are_rounded_to_the_range_of_all_heads(queries, heads):
    text = """net (uint8[H, S, 16] q, uint8[H, 16, T] k, float[T] mask) => (uint8[H, S, T] y, float step, uint8 z) {
        sums = MatMulInteger (q, k, zq, zk) floats = Cast <to = 1> (sums) s = Mul (floats, scale) m = Add (s, mask)
        p = Softmax (m) y, step, z = DynamicQuantizeLinear (p)
    }"""
    q, k = (RNG.integers(0, 256, shape, np.uint8) for shape in ((heads, queries, 16), (heads, 16, 90)))
    own, mask = model(text, zq=np.uint8(120), zk=np.uint8(131), scale=np.float32(2**-15)), noise(90)
    outputs, _ = traced(HOST, own, {"q": q, "k": k, "mask": mask})
    weights = np.exp((q - 120.0) @ (k - 131.0) * 2**-15 + mask)
    weights /= weights.sum(-1, keepdims=True)
    assert outputs["z"] == 0 and outputs["step"] == pytest.approx(weights.max() / 255, 1e-5)
    assert np.abs(outputs["y"] - weights / outputs["step"]).max() < 0.501


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
def test_a_relative_bias_is_gathered_head_by_head(dtype):
    kind = {np.float32: "float", np.uint8: "uint8", np.int64: "int64"}[dtype]
    text = f"""net (int64[S, T] places, float[3, S, T] x) => (float[3, S, 4] y, {kind}[S, T, 3] rows) {{
        rows = Gather (table, places) heads = Transpose <perm = [2, 0, 1]> (rows) bias = Cast <to = 1> (heads)
        sums = Add (x, bias) y = MatMul (sums, w)
    }}"""
    table, places = RNG.integers(0, 99, (8, 3)).astype(dtype), RNG.integers(-8, 8, (7, 9))
    x, w = noise(3, 7, 9), noise(9, 4)
    outputs, _ = traced(HOST, model(text, table=table, w=w), {"places": places, "x": x})
    assert np.array_equal(outputs["rows"], table[places])
    assert distance(outputs["y"], (x + table[places].transpose(2, 0, 1)) @ w) < 1e-6


def test_outputs_may_reshape_a_softmax_and_a_product():
    text = """net (float[6, S, 8] x) => (float[2, 3, S, 5] y, float[2, 3, S, 5] z) {
        s = MatMul (x, w) p = Softmax (s) y = Reshape (p, dims) t = MatMul (x, v) z = Reshape (t, dims)
    }"""
    x, w, v = noise(6, 7, 8), noise(8, 5), noise(8, 5)
    outputs, _ = traced(HOST, model(text, w=w, v=v, dims=[2, 3, -1, 5]), {"x": x})
    weights = np.exp(x @ w).reshape(2, 3, 7, 5)
    assert distance(outputs["y"], weights / weights.sum(-1, keepdims=True)) < 1e-6
    assert distance(outputs["z"], (x @ v).reshape(2, 3, 7, 5)) < 1e-6


def test_activations_of_an_f16_model_may_pass_its_range_as_on_stock():
    text = "net (float16[N, 32] x) => (float16[N, 32] y) { a = MatMul (x, up) b = Relu (a) y = MatMul (b, down) }"
    x, up, down = (own.astype(np.float16) for own in (noise(4, 32) * 300, noise(32, 32) * 300, noise(32, 32) / 1000))
    want = np.maximum(x.astype(np.float64) @ up, 0) @ down
    assert distance(traced(HOST, model(text, up=up, down=down), {"x": x})[0]["y"], want) < 1e-3


def rotated(x, angles):
    first, second = np.split(x, 2, -1)
    return np.concatenate(
        [first * np.cos(angles) - second * np.sin(angles), second * np.cos(angles) + first * np.sin(angles)], -1
    )


@pytest.mark.parametrize(("middle", "repeats"), [(8, True), (8, False), (5, True), (-8, True)])
def test_spelled_out_rotary_embedding_is_one_pass_where_it_is_a_rotation(middle, repeats):
    text = """net (float[N, S, 32] t, float[N, 1, S, 16] cos, float[N, 1, S, 16] sin) => (float[N, 2, S, 16] y) {
        u = MatMul (t, w) v = Reshape (u, heads) x = Transpose <perm = [0, 2, 1, 3]> (v)
        first = Slice (x, start, middle, last) second = Slice (x, middle, end, last) minus = Neg (second)
        swapped = Concat <axis = -1> (minus, first)
        a = Mul (x, cos) b = Mul (swapped, sin) y = Add (a, b)
    }"""
    w, angles = noise(32, 32), np.tile(noise(2, 1, 5, 8), 2) if repeats else noise(2, 1, 5, 16)
    own = model(text, w=w, heads=[0, 0, 2, 16], start=[0], middle=[middle], end=[2**63 - 1], last=[3])
    feeds = {"t": noise(2, 5, 32), "cos": np.cos(angles), "sin": np.sin(angles)}
    outputs, passes = traced(HOST, own, feeds)
    x = (feeds["t"] @ w).reshape(2, 5, 2, 16).swapaxes(1, 2)
    want = x * feeds["cos"] + np.concatenate([-x[..., middle:], x[..., :middle]], -1) * feeds["sin"]
    assert distance(outputs["y"], want) < 1e-6
    assert passes["Rotary"] == (repeats and abs(middle) == 8), passes


def test_gqa_takes_packed_inputs_with_rotary_embedding_and_a_soft_cap():
    text = """net (float[1, S, 128] qkv, float[1, 2, P, 16] past_k, float[1, 2, P, 16] past_v,
                   int32[1] last, int32 total)
                  => (float[1, S, 64] y, float[1, 2, T, 16] keys, float[1, 2, T, 16] values) {
        y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1, softcap = 2.0>
            (qkv, "", "", past_k, past_v, last, total, cos, sin)
    }"""
    (q, k, v), past, angles = (noise(1, heads, 3, 16) for heads in (4, 2, 2)), noise(2, 1, 2, 5, 16), noise(8, 8)
    feeds = {"qkv": merged(np.concatenate([q, k, v], 1)), "past_k": past[0], "past_v": past[1]}
    lengths = {"last": np.array([7], np.int32), "total": np.array(8, np.int32)}
    outputs, passes = traced(HOST, model(text, cos=np.cos(angles), sin=np.sin(angles)), feeds | lengths)
    keys, values = np.concatenate([past[0], rotated(k, angles[5:])], 2), np.concatenate([past[1], v], 2)
    assert distance(outputs["y"], merged(attention(rotated(q, angles[5:]), keys, values, 2))) < 1e-5
    assert distance(outputs["keys"], keys) < 1e-6 and passes["MultiHeadAttention"] == 1


@pytest.mark.parametrize("packed", [2, 3])
def test_multi_head_attention_takes_packed_inputs(packed):
    parts = [noise(2, 4, 7, 8) for _ in range(3)]
    feeds = {"q": merged(parts[0]), "all": np.stack(parts[3 - packed :], 3).swapaxes(1, 2).copy()}
    inputs = {2: "float[2, 7, 32] q, float[2, 7, 4, 2, 8] all", 3: "float[2, 7, 4, 3, 8] all"}[packed]
    node = f"com.microsoft.MultiHeadAttention <num_heads = 4, unidirectional = 1> ({'q, ' * (packed == 2)}all)"
    own = model(f"net ({inputs}) => (float[2, 7, 32] y) {{ y = {node} }}")
    outputs, _ = traced(HOST, own, {info.name: feeds[info.name] for info in own.graph.input})
    assert distance(outputs["y"], merged(attention(*parts))) < 1e-5


def test_onnx_runtimes_attention_has_its_own_projections():
    text = """net (float[N, S, 32] x, int32[N] lengths) => (float[N, S, 32] y) {
        y = com.microsoft.Attention <num_heads = 4, unidirectional = 1> (x, weights, bias, lengths)
    }"""
    x, weights, bias = noise(2, 7, 32), noise(32, 96) / 6, noise(96)
    outputs, passes = traced(
        HOST, model(text, weights=weights, bias=bias), {"x": x, "lengths": np.array([7, 4], np.int32)}
    )
    want = merged(attention(*(own.reshape(2, 7, 4, 8).swapaxes(1, 2) for own in np.split(x @ weights + bias, 3, -1))))
    assert distance(outputs["y"][0], want[0]) < 1e-5 and distance(outputs["y"][1, :4], want[1, :4]) < 1e-5
    assert (passes["Linear"], passes["MultiHeadAttention"]) == (1, 1)
