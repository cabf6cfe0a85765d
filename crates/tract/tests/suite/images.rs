//! Convolution and pooling.

use millstone_tract::Millstone;
use tract_onnx::prelude::*;

use crate::graph::Attribute::{self, Int, Ints, Text};
use crate::graph::{Graph, Id};
use crate::support::{assert_agree, check, load, load_plain};

fn conv(g: &Graph, x: Id, shape: &[usize], attributes: &[(&str, Attribute)]) -> Id {
    g.with("Conv", &[x, g.weights(shape), g.weights(&shape[..1])], attributes)
}

#[test]
fn a_residual_network_never_transposes_its_images() {
    let g = Graph::default();
    let padded = [("pads", Ints(&[1; 4]))];
    let x = g.op("Relu", &[conv(&g, g.input("B 3 12 11"), &[8, 3, 3, 3], &padded)]);
    let x = g.with("MaxPool", &[x], &[("kernel_shape", Ints(&[2, 2])), ("strides", Ints(&[2, 2]))]);
    let y = conv(&g, g.op("Relu", &[conv(&g, x, &[6, 8, 1, 1], &[])]), &[8, 6, 3, 3], &padded);
    let y = g.op("GlobalAveragePool", &[g.op("Relu", &[g.op("Add", &[y, x])])]);
    check(&g.model(&[g.dense(g.op("Flatten", &[y]), 8, 5)]), "Conv Conv Conv Linear Pool Pool");
}

#[test]
fn a_strided_shortcut_stays_nhwc() {
    let g = Graph::default();
    let x = conv(&g, g.input("B 3 9 S"), &[4, 3, 3, 3], &[("pads", Ints(&[1; 4]))]);
    let [shortcut, main] = [1, 3].map(|size| {
        let pads = [size as i64 / 2; 4];
        conv(&g, x, &[5, 4, size, size], &[("strides", Ints(&[2, 3])), ("pads", Ints(&pads))])
    });
    check(&g.model(&[g.op("Add", &[shortcut, main])]), "Conv Conv Conv Rearrange");
}

#[test]
fn without_winograd_a_centre_tap_gives_its_pixel_exactly() {
    let g = Graph::default();
    let identity =
        tract_ndarray::Array4::from_shape_fn((16, 16, 3, 3), |(o, i, y, x)| f32::from(o == i && (y, x) == (1, 1)));
    let inputs = [g.input("1 16 S T"), g.constant(identity.into())];
    let model = g.model(&[g.with("Conv", &inputs, &[("pads", Ints(&[1; 4]))])]);
    check(&model, "Conv Rearrange");
    let mut exact = load(&model);
    exact.transform(&Millstone::new().without_winograd()).unwrap();
    assert_agree(exact, load_plain(&model), 0.0);
}

#[test]
fn windows_keep_their_options() {
    let cases: [(&str, &[usize], &[_]); 6] = [
        ("B 4 9 8", &[6, 4, 3, 2], &[("strides", Ints(&[2, 3])), ("pads", Ints(&[2, 0, 1, 1]))]),
        ("B 4 9 8", &[6, 2, 3, 3], &[("group", Int(2)), ("dilations", Ints(&[2, 1]))]),
        ("1 4 9 8", &[4, 1, 3, 3], &[("group", Int(4))]),
        ("B 4 9 8", &[6, 4, 2, 4], &[("auto_pad", Text("SAME_LOWER"))]),
        ("B 4 S T", &[6, 4, 3, 3], &[("pads", Ints(&[1; 4]))]),
        ("B 4 S", &[6, 4, 5], &[("pads", Ints(&[2, 2]))]),
    ];
    for (image, filters, attributes) in cases {
        let g = Graph::default();
        check(&g.model(&[conv(&g, g.input(image), filters, attributes)]), "Conv Rearrange");
    }
}

#[test]
fn transposed_convolutions_keep_their_groups() {
    for groups in [1, 2] {
        let g = Graph::default();
        let inputs = [g.input("B 4 5 6"), g.weights(&[4, 3, 3, 4]), g.weights(&[3 * groups])];
        let (strides, pads, extra) = (Ints(&[2, 3]), Ints(&[1, 0, 0, 1]), Ints(&[1, 0]));
        let attributes =
            [("group", Int(groups as i64)), ("strides", strides), ("pads", pads), ("output_padding", extra)];
        check(&g.model(&[g.with("ConvTranspose", &inputs, &attributes)]), "Conv Rearrange");
    }
}

#[test]
fn pools_keep_their_options() {
    for (operator, option) in
        [("MaxPool", "ceil_mode"), ("AveragePool", "ceil_mode"), ("AveragePool", "count_include_pad")]
    {
        for value in [0, 1] {
            let g = Graph::default();
            let (size, strides, pads) = (Ints(&[3, 3]), Ints(&[2, 2]), Ints(&[1, 0, 1, 0]));
            let attributes = [("kernel_shape", size), ("strides", strides), ("pads", pads), (option, Int(value))];
            check(&g.model(&[g.with(operator, &[g.input("B 5 8 8")], &attributes)]), "Pool Rearrange");
        }
    }
}

#[test]
fn concatenation_keeps_nhwc() {
    let g = Graph::default();
    let x = g.input("B 3 7 7");
    let y = g.with("Concat", &[conv(&g, x, &[4, 3, 3, 3], &[]), conv(&g, x, &[5, 3, 3, 3], &[])], &[("axis", Int(1))]);
    check(&g.model(&[conv(&g, g.op("Relu", &[y]), &[2, 9, 2, 2], &[])]), "Concat Conv Conv Conv Map Rearrange");
}

#[test]
fn an_operand_that_varies_by_column_follows_the_convolution() {
    let g = Graph::default();
    let y = conv(&g, g.input("1 3 7 7"), &[4, 3, 3, 3], &[]);
    check(&g.model(&[g.op("Mul", &[y, g.weights(&[5, 5])])]), "Conv Rearrange");
    check(&g.model(&[g.op("Mul", &[y, g.weights(&[5])])]), "Conv Map Rearrange");
}

#[test]
fn volumes_and_varying_filters_stay_with_tract() {
    let g = Graph::default();
    check(&g.model(&[conv(&g, g.input("1 2 4 4 4"), &[3, 2, 2, 2, 2], &[])]), "tract");
    let g = Graph::default();
    check(&g.model(&[g.op("Conv", &[g.input("1 2 5 5"), g.input("3 2 2 2")])]), "tract");
}
