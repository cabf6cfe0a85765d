//! Operators that move elements, or count them.

use anyhow::{Context, Result, ensure};

use super::reader::Reader;
use super::{Outputs, type_of};
use crate::graph::Value;
use crate::operators::{Op, View};
use crate::tensor::Tensor;

pub fn translate(node: &mut Reader<'_>, name: &str) -> Result<Option<Value>> {
    let (op, others) = match name {
        "Identity" => return node.input(0).map(Some),
        "Concat" => return concat(node).map(Some),
        "Resize" => return resize(node).map(Some),
        "ConstantOfShape" => {
            let value = node.tensor("value")?.map_or_else(|| Tensor::new(&[], &[0f32]), |value| Ok(value.clone()))?;
            ensure!(value.len() == 1, "its value is {value:?}");
            let inputs = [node.graph.constant(value.reshaped(&[])), node.input(0)?];
            return node.graph.add(Op::View(View::Expand), &inputs).map(Some);
        }
        "Cast" => {
            node.ignore(&["saturate", "round_mode"]);
            (Op::Cast(type_of(node.int("to", 0)?).context("it casts to a type that is not supported")?), vec![])
        }
        "Expand" => (Op::View(View::Expand), vec![node.input(1)?]),
        "Flatten" => (Op::View(View::Flatten(node.int("axis", 1)?)), vec![]),
        "Gather" => (Op::Gather(node.int("axis", 0)?), vec![node.input(1)?]),
        "Range" => (Op::Range, vec![node.input(1)?, node.input(2)?]),
        "Reshape" => (Op::View(View::Reshape { allows_zero: node.flag("allowzero")? }), vec![node.input(1)?]),
        "Shape" => (Op::Shape { start: node.int("start", 0)?, end: node.int("end", i64::MAX)? }, vec![]),
        "Slice" => {
            (Op::Slice, vec![node.list("starts", 1)?, node.list("ends", 2)?, node.list("axes", 3)?, node.any(4)])
        }
        "Squeeze" => (Op::View(View::Squeeze), vec![node.list("axes", 1)?]),
        "Transpose" => (Op::View(View::Transpose(node.sizes("perm")?.unwrap_or_default())), vec![]),
        "Unsqueeze" => (Op::View(View::Unsqueeze), vec![node.list("axes", 1)?]),
        _ => return Ok(None),
    };
    let inputs = [vec![node.input(0)?], others].concat();
    node.graph.add(op, &inputs).map(Some)
}

/// A KV cache in 16 bits stays so when new rows join it.
fn concat(node: &mut Reader<'_>) -> Result<Value> {
    let mut parts = (0..node.input_count()).map(|slot| node.input(slot)).collect::<Result<Vec<_>>>()?;
    let varying = parts.iter().filter(|&&part| !node.graph.is_constant(part));
    if let Some(kind) = varying.map(|&part| node.graph.kind(part)).min_by_key(|kind| kind.size()) {
        parts[0] = node.graph.cast(parts[0], kind)?;
    }
    let axis = node.int("axis", 1)?;
    node.graph.add(Op::Concat(axis), &parts)
}

pub fn split(node: &mut Reader<'_>) -> Outputs {
    node.ignore(&["num_outputs"]);
    let (inputs, axis, count) =
        ([node.input(0)?, node.list("split", 1)?], node.int("axis", 0)?, node.node.outputs.len());
    (0..count).map(|index| node.graph.add(Op::View(View::Part { axis, index, count }), &inputs)).collect()
}

/// Only to the nearest pixel, by whole factors.
fn resize(node: &mut Reader<'_>) -> Result<Value> {
    const FIRST_VERSION: i64 = 10;
    node.ignore(&["cubic_coeff_a", "exclude_outside", "extrapolation_value", "keep_aspect_ratio_policy"]);
    node.require(&[("antialias", 0)])?;
    let mapping =
        (node.text("coordinate_transformation_mode", "half_pixel")?, node.text("nearest_mode", "round_prefer_floor")?);
    let repeats = matches!(
        mapping,
        ("asymmetric", "floor") | ("half_pixel" | "pytorch_half_pixel", "round_prefer_floor" | "round_prefer_ceil")
    );
    ensure!(
        node.text("mode", "nearest")? == "nearest" && repeats && node.node.version > FIRST_VERSION,
        "it does more than repeat pixels"
    );
    let (x, _region, scales) = (node.input(0)?, node.any(1), node.input(2)?);
    let scales = node.constant(scales, "scales")?.numbers::<f32>()?;
    ensure!(
        !scales.is_empty() && scales.iter().all(|scale| *scale >= 1.0 && scale.fract() == 0.0),
        "its scales are not whole"
    );
    node.graph.view(View::Repeat(scales.into_iter().map(|scale| scale as usize).collect()), x)
}
