//! Graphs that a rewrite would change the meaning of, with the values that their nodes give.

use std::f32::consts::SQRT_2;

use millstone_tract::Millstone;
use tract_onnx::pb::ModelProto;
use tract_onnx::prelude::*;

use crate::graph::Attribute::{Float, Int, Ints, Text, Texts};
use crate::graph::{ABSENT, Graph};
use crate::support::{assert_close, load, loaded, operators, transformed};

const INF: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_shape(shape, values).unwrap()
}

fn filled(shape: &[usize], value: f32) -> Tensor {
    tensor0(value).broadcast_scalar_to_shape(shape).unwrap()
}

/// Both as it is loaded and as it is transformed.
#[track_caller]
fn assert_gives<const I: usize, const O: usize>(model: &ModelProto, inputs: [Tensor; I], expected: [Tensor; O]) {
    let (inputs, expected): (TVec<_>, _) = (inputs.map(TValue::from).into_iter().collect(), expected.map(TValue::from));
    assert_close(&loaded(model).run(inputs.clone()).unwrap(), &expected, 2e-5);
    assert_close(&transformed(load(model)).into_runnable().unwrap().run(inputs).unwrap(), &expected, 2e-5);
}

#[test]
fn a_constant_may_be_on_the_left_of_a_convolution() {
    for (operator, expected) in [("Sub", [-1.0, -7.0]), ("Div", [0.5, 0.125])] {
        let g = Graph::default();
        let y = g.op("Conv", &[g.input("1 1 3"), g.constant(filled(&[1, 1, 2], 2.0))]);
        let model = g.model(&[g.op(operator, &[g.scalar(1.0), y])]);
        assert_gives(&model, [floats(&[1, 1, 3], &[0.0, 1.0, 3.0])], [floats(&[1, 1, 2], &expected)]);
    }
}

#[test]
fn a_stride_stays_behind_a_softmax_or_a_norm() {
    let g = Graph::default();
    let x = g.input("1 1 4");
    let every_other = |x| g.op("Slice", &[x, g.ints(&[0]), g.ints(&[4]), g.ints(&[2]), g.ints(&[2])]);
    let norm = g.with("LayerNormalization", &[x, g.constant(filled(&[4], 1.0))], &[("epsilon", Float(0.0))]);
    let strided = g.with("Conv", &[norm, g.constant(filled(&[1, 1, 1], 1.0))], &[("strides", Ints(&[2]))]);
    let model = g.model(&[every_other(g.op("Softmax", &[x])), strided]);
    let x = floats(&[1, 1, 4], &[0.0, 3f32.ln(), 0.0, 3f32.ln()]);
    assert_gives(&model, [x], [filled(&[1, 1, 2], 0.125), filled(&[1, 1, 2], -1.0)]);
}

#[test]
fn constants_near_zero_and_one_still_count() {
    let g = Graph::default();
    let x = g.input("3");
    let model = g.model(&[g.op("Mul", &[x, g.scalar(0.0)]), g.op("Mul", &[x, g.scalar(1e-9)])]);
    assert_gives(&model, [tensor1(&[NAN, INF, 2.0])], [tensor1(&[NAN, NAN, 0.0]), tensor1(&[NAN, INF, 2e-9])]);
}

#[test]
fn a_long_shift_leaves_only_the_sign() {
    for (direction, expected) in [("LEFT", [-24i8, 0, 0, 0]), ("RIGHT", [-2, -1, 0, -1])] {
        let g = Graph::default();
        let inputs = [g.input_of(DatumType::I8, "S"), g.input_of(DatumType::I8, "S")];
        let model = g.model(&[g.with("BitShift", &inputs, &[("direction", Text(direction))])]);
        assert_gives(&model, [tensor1(&[-6i8, -6, 5, -5]), tensor1(&[2i8, 8, 100, -1])], [tensor1(&expected)]);
    }
}

#[test]
fn a_remainder_has_its_divisors_sign() {
    let g = Graph::default();
    let integers = g.with("Cast", &[g.input("2")], &[("to", Int(7))]);
    let model = g.model(&[g.with("Cast", &[g.op("Mod", &[integers, g.ints(&[3, -3])])], &[("to", Int(1))])]);
    assert_gives(&model, [tensor1(&[-4f32, 4.0])], [tensor1(&[2f32, -2.0])]);
}

#[test]
fn the_mean_of_no_integers_is_zero() {
    let mean = |version, shape| {
        let g = Graph::default();
        let x = g.input_of(DatumType::I32, shape);
        let mut model = g.model(&[match version {
            ..18 => g.with("ReduceMean", &[x], &[("axes", Ints(&[1]))]),
            _ => g.op("ReduceMean", &[x, g.ints(&[1])]),
        }]);
        model.opset_import[0].version = version;
        model
    };
    let (empty, zeros) = (Tensor::zero::<i32>(&[2, 0]).unwrap(), tensor2(&[[0i32], [0]]));
    for version in [11, 17, 18] {
        assert_gives(&mean(version, "2 0"), [empty.clone()], [zeros.clone()]);
        let symbolic = mean(version, "B S");
        assert_gives(&symbolic, [empty.clone()], [zeros.clone()]);
        assert_gives(&symbolic, [tensor2(&[[1i32, 3, 6], [-4, -8, 1]])], [tensor2(&[[3i32], [-3]])]);
    }
}

#[test]
fn a_recurrent_cell_has_its_own_activation_clip_and_lengths() {
    // Each state is the last plus the token, at most 5.
    let g = Graph::default();
    let (x, one) = (g.input("3 2 1"), g.constant(filled(&[1, 1, 1], 1.0)));
    let attributes = [("hidden_size", Int(1)), ("activations", Texts(&["Relu"])), ("clip", Float(5.0))];
    let model = g.model(&g.node::<2>("RNN", &[x, one, one, ABSENT, g.input_of(DatumType::I32, "2")], &attributes));
    let inputs = [floats(&[3, 2, 1], &[-1.0, 1.0, 2.0, 2.0, 4.0, NAN]), tensor1(&[3i32, 2])];
    let all = floats(&[3, 1, 2, 1], &[0.0, 1.0, 2.0, 3.0, 5.0, 0.0]);
    assert_gives(&model, inputs, [all, floats(&[1, 2, 1], &[5.0, 3.0])]);
}

#[test]
fn a_norm_of_a_sum_adds_its_bias_first() {
    let g = Graph::default();
    let (x, bias) = (g.input("1 1 2"), g.constant(tensor1(&[1e-4f32, 0.0])));
    let model = g.model(&[g.op("SkipSimplifiedLayerNormalization", &[x, x, g.constant(filled(&[2], 1.0)), bias])]);
    let norm = floats(&[1, 1, 2], &[0.6 * SQRT_2, 0.8 * SQRT_2]);
    assert_gives(&model, [floats(&[1, 1, 2], &[1e-4, 2e-4])], [norm]);
}

#[test]
fn an_early_resize_repeats_each_pixel_equally() {
    let g = Graph::default();
    let mut model = g.model(&[g.op("Resize", &[g.input("1 1 1 2"), g.constant(tensor1(&[1f32, 1.0, 1.0, 3.0]))])]);
    model.opset_import[0].version = 10;
    let repeated = floats(&[1, 1, 1, 6], &[1.0, 1.0, 1.0, 2.0, 2.0, 2.0]);
    assert_gives(&model, [floats(&[1, 1, 1, 2], &[1.0, 2.0])], [repeated]);
}

#[test]
fn what_lies_under_zero_taps_leaves_no_error_unless_winograd_is_asked_for() {
    let g = Graph::default();
    let taps =
        tract_ndarray::Array4::from_shape_fn((16, 16, 3, 3), |(o, i, y, x)| f32::from(o == i && (y, x) == (0, 0)));
    let model = g.model(&[g.op("Conv", &[g.input("1 16 S 14"), g.constant(taps.into())])]);
    let image = tract_ndarray::Array4::from_shape_fn((1, 16, 14, 14), |(.., y, _)| if y < 12 { 0.01f32 } else { -1e6 });
    let expected = filled(&[1, 16, 12, 12], 0.01);
    assert_gives(&model, [image.clone().into()], [expected.clone()]);
    let mut winograd = load(&model);
    winograd.transform(&Millstone::new().with_winograd()).unwrap();
    assert_ne!(*winograd.into_runnable().unwrap().run(tvec!(image.into_tvalue())).unwrap()[0], expected);
}

#[test]
fn a_fill_replaces_a_masked_nan() {
    // The second key is NaN, and the second query sees no key.
    let inputs = || {
        let seen = tensor2(&[[true, false, true], [false; 3]]);
        [
            filled(&[2, 2], 1.0),
            floats(&[2, 3], &[0.0, NAN, 0.0, 0.0, 0.0, 0.0]),
            seen,
            floats(&[3, 1], &[1.0, 8.0, 3.0]),
        ]
    };
    for (fill, is_guarded, unseeing) in [(-INF, false, NAN), (-INF, true, 0.0), (f32::MIN, false, 4.0)] {
        let g = Graph::default();
        let scores = g.op("MatMul", &[g.input("2 2"), g.input("2 3")]);
        let scores = g.op("Where", &[g.input_of(DatumType::Bool, "2 3"), scores, g.scalar(fill)]);
        let mut weights = g.op("Softmax", &[scores]);
        if is_guarded {
            weights = g.op("Where", &[g.op("IsNaN", &[weights]), g.scalar(0.0), weights]);
        }
        let attention = g.model(&[g.op("MatMul", &[weights, g.input("3 1")])]);
        assert_eq!(operators(&transformed(load(&attention))), "Attention");
        assert_gives(&attention, inputs(), [floats(&[2, 1], &[2.0, unseeing])]);
        let best = g.with("ReduceMax", &[scores], &[("axes", Ints(&[1]))]);
        let expected = [floats(&[2, 3], &[0.0, fill, 0.0, fill, fill, fill]), floats(&[2, 1], &[0.0, fill])];
        assert_gives(&g.model(&[scores, best]), inputs(), expected);
    }
}

#[test]
fn a_low_score_is_no_mask() {
    let g = Graph::default();
    let weights = g.op("Softmax", &[g.op("MatMul", &[g.input("2 2"), g.input("2 2")])]);
    let model = g.model(&[g.op("MatMul", &[weights, g.input("2 1")])]);
    assert_eq!(operators(&transformed(load(&model))), "Attention");
    // The score is infinite from the start, or overflows, or is finite with a weight of 0.
    for (low, all_low) in [(-INF, NAN), (-1e30, NAN), (-1.0, 4.5)] {
        for (first_key, last_value, expected) in [(0.0, 8.0, 1.0), (0.0, NAN, NAN), (low, 8.0, all_low)] {
            let (keys, values) = (floats(&[2, 2], &[first_key, low, 0.0, 0.0]), floats(&[2, 1], &[1.0, last_value]));
            assert_gives(&model, [filled(&[2, 2], 1e10), keys, values], [filled(&[2, 1], expected)]);
        }
    }
}

#[test]
fn unfilled_slots_of_a_cache_are_hidden() {
    let g = Graph::default();
    let ([q, k, v], past) = ([(); 3].map(|()| g.input("2 1 8")), g.input("2 1 S 8"));
    let lengths = [g.input_of(DatumType::I32, "2"), g.input_of(DatumType::I32, "")];
    let heads = [("num_heads", Int(1)), ("kv_num_heads", Int(1))];
    let [y, _, _] = g.node("GroupQueryAttention", &[&[q, k, v, past, past][..], &lengths].concat(), &heads);
    // Queries of zeros take the mean of the values: 1 and the new 3; and 1, 5 and the new 3.
    let past = tract_ndarray::Array4::from_shape_fn((2, 1, 4, 8), |(_, _, slot, _)| [1.0, 5.0, NAN, NAN][slot]);
    let [zeros, threes] = [0.0, 3.0].map(|value| filled(&[2, 1, 8], value));
    let inputs = [zeros.clone(), zeros, threes, past.into(), tensor1(&[1, 2]), tensor0(3)];
    assert_gives(&g.model(&[y]), inputs, [floats(&[2, 1, 8], &[[2.0; 8], [3.0; 8]].concat())]);
}

#[test]
fn an_output_shape_splits_the_padding() {
    // The whole output is 1, 2, 13, 20, 30.
    let cases: [(_, _, &[f32]); 3] = [
        ("NOTSET", 4, &[2.0, 13.0, 20.0, 30.0]),
        ("SAME_UPPER", 4, &[1.0, 2.0, 13.0, 20.0]),
        ("NOTSET", 6, &[1.0, 2.0, 13.0, 20.0, 30.0, 0.0]),
    ];
    for (mode, len, expected) in cases {
        let g = Graph::default();
        let inputs = [g.input("1 1 2"), g.constant(floats(&[1, 1, 3], &[1.0, 2.0, 3.0]))];
        let attributes = [("strides", Ints(&[2])), ("output_shape", Ints(&[len])), ("auto_pad", Text(mode))];
        let model = g.model(&[g.with("ConvTranspose", &inputs, &attributes)]);
        assert_gives(&model, [floats(&[1, 1, 2], &[1.0, 10.0])], [floats(&[1, 1, expected.len()], expected)]);
    }
}

#[test]
fn ceil_mode_has_onnxs_size_for_any_length() {
    // Taps, padding, the image, and its averages. The last window of the first would start in the padding.
    let cases: [(_, _, &[f32], &[f32]); 2] = [(2, 1, &[1.0, 2.0, 4.0], &[1.0, 3.0]), (3, 0, &[1.0, 3.0], &[2.0])];
    for (taps, pad, x, averages) in cases {
        let g = Graph::default();
        let window = [
            ("kernel_shape", Ints(&[taps])),
            ("strides", Ints(&[2])),
            ("pads", Ints(&[pad; 2])),
            ("ceil_mode", Int(1)),
        ];
        let pooled = g.with("AveragePool", &[g.input("1 1 S")], &window);
        let model = g.model(&[pooled, g.op("GlobalAveragePool", &[pooled])]);
        assert_gives(
            &model,
            [floats(&[1, 1, x.len()], x)],
            [floats(&[1, 1, averages.len()], averages), filled(&[1; 3], 2.0)],
        );
    }
}

#[test]
fn long_sums_do_not_drift_along_any_axis() {
    const LONG: usize = 400_000;
    let g = Graph::default();
    let (rows, columns) = (g.input("2 S"), g.input("S 2"));
    let mean = |x, axis| g.with("ReduceMean", &[x], &[("axes", Ints(&[axis])), ("keepdims", Int(0))]);
    let model = g.model(&[mean(rows, 1), mean(columns, 0), g.op("ReduceSum", &[columns, g.ints(&[0])])]);
    let expected = [filled(&[2], 0.7), filled(&[2], 0.7), filled(&[1, 2], 0.7 * LONG as f32)];
    assert_gives(&model, [filled(&[2, LONG], 0.7), filled(&[LONG, 2], 0.7)], expected);
}

#[test]
fn squares_and_exponentials_may_overflow() {
    let g = Graph::default();
    let (x, one) = (g.input("1 1 2"), |len| g.constant(filled(&[len], 1.0)));
    let norms = [g.op("LayerNormalization", &[x, one(2)]), g.op("InstanceNormalization", &[x, one(1), one(1)])];
    let model = g.model(&[&norms[..], &["LpNormalization", "ReduceLogSumExp"].map(|name| g.op(name, &[x]))].concat());
    let pair = |pair: [f32; 2]| floats(&[1, 1, 2], &pair);
    let expected = [pair([-1.0, 1.0]), pair([0.0, 2.0]), pair([0.6, 0.8]), filled(&[1; 3], 4e30)];
    assert_gives(&model, [pair([3e30, 4e30])], expected);
}

/// With the mean folded into the bias, as in ONNX Runtime, the last channel would give -0.4765625.
#[test]
fn an_instance_norm_of_one_pixel_is_its_bias() {
    let (gains, biases) = ([0.06, 0.28, 0.49], [-0.456_861, 0.581_81, -0.476_333]);
    let g = Graph::default();
    let [gain, bias] = [gains, biases].map(|values| g.constant(floats(&[3], &values)));
    let model = g.model(&[g.op("InstanceNormalization", &[g.input("1 3 1 1"), gain, bias])]);
    assert_gives(&model, [floats(&[1, 3, 1, 1], &[0.97, 1.03, 33.48])], [floats(&[1, 3, 1, 1], &biases)]);
}

#[test]
fn outputs_that_are_one_value_keep_their_names() {
    let g = Graph::default();
    let x = g.input("2 3");
    let y = g.op("Relu", &[x]);
    let (_unused, same) = (g.reshape(y, &[2, 3]), g.transpose(g.transpose(y, &[1, 0]), &[1, 0]));
    let outputs = [y, g.op("Identity", &[y]), g.reshape(y, &[2, 3]), same, g.op("Relu", &[x]), g.reshape(x, &[2, 3])];
    let (model, names) = (g.model(&outputs), outputs.map(|output| output.name()));
    assert_gives(&model, [filled(&[2, 3], 1.0)], [(); 6].map(|()| filled(&[2, 3], 1.0)));
    assert_eq!(loaded(&model).output_names(), names);
    let model = transformed(load(&model));
    assert_eq!(Vec::from_iter(model.outputs.iter().map(|&output| model.outlet_label(output).unwrap())), names);
}

#[test]
fn large_4_bit_weights_behind_a_reshape_keep_their_scales() {
    const FEATURES: usize = 8200;
    const DEPTH: usize = 1024;
    // Each weight is one step over the zero point, and `f16` cannot hold the step.
    const STEP: f32 = 1.0004;
    let g = Graph::default();
    let table = g.constant(tensor0(0x99u8).broadcast_scalar_to_shape(&[FEATURES, DEPTH / 2]).unwrap());
    let (quants, scales) = (g.reshape(table, &[FEATURES as i64, -1, 64]), g.constant(filled(&[FEATURES * 8], STEP)));
    let sizes = [("K", Int(DEPTH as i64)), ("N", Int(FEATURES as i64)), ("block_size", Int(128))];
    let model = g.model(&[g.with("MatMulNBits", &[g.input("1 1024"), quants, scales, ABSENT], &sizes)]);
    assert_eq!(operators(&transformed(load(&model))), "Linear");
    assert_gives(&model, [filled(&[1, DEPTH], 1.0)], [filled(&[1, FEATURES], STEP * DEPTH as f32)]);
}
