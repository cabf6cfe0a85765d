//! 8-bit products and `MatMulNBits`.

use tract_onnx::pb::ModelProto;
use tract_onnx::prelude::DatumType::{I8, U8};
use tract_onnx::prelude::*;

use crate::graph::Attribute::Int;
use crate::graph::{ABSENT, Graph, Id};
use crate::support::{
    CLOSE, assert_agree, check, check_within, inputs, load, load_plain, operators, random, transformed,
};

/// The scaled output, and the sums.
fn dynamic_layer(g: &Graph, weights: DatumType, columns: &[usize]) -> [Id; 2] {
    let [x, scale, zero_point] = g.node("DynamicQuantizeLinear", &[g.input("B S 40")], &[]);
    let sums =
        g.op("MatMulInteger", &[x, g.weights_of(weights, &[40, 20]), zero_point, g.weights_of(weights, columns)]);
    let scales = g.op("Mul", &[scale, g.weights(columns)]);
    let y = g.op("Mul", &[g.with("Cast", &[sums], &[("to", Int(1))]), scales]);
    [g.op("Relu", &[g.op("Add", &[y, g.weights(&[20])])]), sums]
}

#[test]
fn dynamic_int8_has_its_scales_in_the_epilogue() {
    for weights in [I8, U8] {
        for columns in [&[][..], &[20]] {
            let g = Graph::default();
            let [y, sums] = dynamic_layer(&g, weights, columns);
            check(&g.model(&[y]), "Linear Map Quantize");
            check_within(&g.model(&[sums]), "Linear Quantize", 0.0);
            check(&g.model(&[y, sums]), "Linear Map Map Quantize");
        }
    }
}

#[test]
fn a_nan_is_quantised_as_tract_does_it() {
    let g = Graph::default();
    let model = g.model(&g.node::<3>("DynamicQuantizeLinear", &[g.input("3")], &[]));
    let run =
        |model: TypedModel| model.into_runnable().unwrap().run(tvec!(tensor1(&[1.0, f32::NAN, -2.0]).into())).unwrap();
    assert_eq!(run(transformed(load(&model))), run(load_plain(&model)));
}

#[test]
fn qlinear_matmul_is_within_one_step() {
    for (activations, weights, columns) in [(U8, U8, &[][..]), (U8, I8, &[12]), (I8, I8, &[])] {
        let g = Graph::default();
        let x = [g.input_of(activations, "B S 30"), g.scalar(0.02), g.weights_of(activations, &[])];
        let scales = Vec::from_iter((0..columns.iter().product()).map(|column: usize| 0.01 + column as f32 / 999.0));
        let scales = g.constant(Tensor::from_shape(columns, &scales).unwrap());
        let weights = [g.weights_of(weights, &[30, 12]), scales, g.weights_of(weights, columns)];
        let y = g.op("QLinearMatMul", &[&x[..], &weights, &[g.scalar(0.73), g.weights_of(activations, &[])]].concat());
        check_within(&g.model(&[y]), "Linear", 0.01);
    }
}

#[test]
fn integer_products_of_two_inputs_are_exact() {
    let g = Graph::default();
    check_within(&g.model(&[g.op("MatMulInteger", &[g.input_of(U8, "S 8"), g.input_of(I8, "8 4")])]), "MatMul", 0.0);
}

/// A `MatMulNBits` with a bias and a ReLU, and the same on dequantised weights.
fn nbits(bits: usize, block: usize, depth: usize, has_zero_points: bool, level: i64) -> [ModelProto; 2] {
    const FEATURES: usize = 21;
    let (blocks, rng) = (depth.div_ceil(block), &mut fastrand::Rng::with_seed(2));
    let quants = random(U8, &[FEATURES, blocks, block * bits / 8], rng);
    let zeros = random(U8, &[FEATURES, (blocks * bits).div_ceil(8)], rng);
    let scales = random(DatumType::F32, &[FEATURES * blocks], rng);
    let field = |tensor: &Tensor, feature: usize, index: usize| {
        let byte = tensor.as_bytes()[feature * tensor.len() / FEATURES + index * bits / 8];
        f32::from(byte >> (index * bits % 8) & u8::MAX >> (8 - bits))
    };
    let dequantised = tract_ndarray::Array2::from_shape_fn((depth, FEATURES), |(k, feature)| {
        let zero = if has_zero_points { field(&zeros, feature, k / block) } else { (1 << (bits - 1)) as f32 };
        (field(&quants, feature, k) - zero) * scales.to_plain_array_view::<f32>().unwrap()[feature * blocks + k / block]
    });
    [true, false].map(|is_packed| {
        let g = Graph::default();
        let (x, bias) = (g.input(&format!("B S {depth}")), g.weights(&[FEATURES]));
        let y = if is_packed {
            let zeros = if has_zero_points { g.constant(zeros.clone()) } else { ABSENT };
            let sizes = [
                ("K", depth),
                ("N", FEATURES),
                ("bits", bits),
                ("block_size", block),
                ("accuracy_level", level as usize),
            ];
            let inputs = [x, g.constant(quants.clone()), g.constant(scales.clone()), zeros, ABSENT, bias];
            g.with("MatMulNBits", &inputs, &sizes.map(|(name, size)| (name, Int(size as i64))))
        } else {
            g.op("Add", &[g.op("MatMul", &[x, g.constant(dequantised.clone().into())]), bias])
        };
        g.model(&[g.op("Relu", &[y])])
    })
}

#[test]
fn nbits_is_exact_below_level_4() {
    for (bits, block, depth, has_zero_points) in
        [(4, 32, 96, false), (4, 16, 50, true), (2, 32, 64, true), (8, 64, 128, false)]
    {
        let [packed, floats] = nbits(bits, block, depth, has_zero_points, 1);
        let model = transformed(load(&packed));
        assert_eq!(operators(&model), "Linear");
        assert_agree(model, load_plain(&floats), CLOSE / 10.0);
        assert_agree(load(&packed), load_plain(&floats), CLOSE / 10.0);
    }
}

#[test]
fn nbits_rounds_activations_at_level_4() {
    let [[fast, floats], [exact, _]] = [4, 0].map(|level| nbits(4, 32, 96, false, level));
    assert_agree(transformed(load(&fast)), load_plain(&floats), 0.02);
    let run = |model| {
        let model = transformed(load(model)).into_runnable().unwrap();
        model.run(inputs(model.model(), [1, 9, 0])).unwrap()
    };
    assert_ne!(run(&fast), run(&exact));
}

#[test]
fn nbits_from_tracts_own_loader_still_runs() {
    let [packed, _] = nbits(4, 32, 64, false, 4);
    assert_agree(transformed(load_plain(&packed)), load_plain(&packed).into_optimized().unwrap(), 0.02);
}
