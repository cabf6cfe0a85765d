//! Operators on 8 bits. Those of the QOperator form are spelled as QDQ, which the graph then keeps in 8 bits.

use anyhow::{Context, Result, ensure};

use super::reader::Reader;
use super::{Outputs, elementwise, layers, type_of, windows};
use crate::graph::Value;
use crate::operators::Arithmetic::{Add, Mul};
use crate::operators::{Axes, MAX_INTEGER_DEPTH, Op, Reduction};
use crate::tensor::Type;

pub fn translate(node: &mut Reader<'_>, name: &str) -> Result<Option<Value>> {
    let floats = match name {
        "QuantizeLinear" | "DequantizeLinear" => return convert(node, name == "QuantizeLinear").map(Some),
        "MatMulInteger" => {
            let sides = [node.input(0)?, node.input(1)?];
            return sums(node, Op::MatMulInteger, sides, [2, 3]).map(Some);
        }
        "ConvInteger" => {
            let sides = [node.input(0)?, node.input(1)?];
            let (op, _) = integer_convolution(node, sides[1])?;
            return sums(node, op, sides, [2, 3]).map(Some);
        }
        "MatMulIntegerToFloat" => {
            let sides = [node.input(0)?, node.input(1)?];
            let y = scaled_product(node, sides, [2, 3], [4, 5])?;
            return node.with_optional(Add, y, 6).map(Some);
        }
        "DynamicQuantizeMatMul" => {
            let (x, weights) = (node.unary(Op::QuantizeDynamic)?, node.input(1)?);
            let inputs = [x, weights, x.output(2), zero_points(node, weights, 3)?];
            let (sums, scales) = (node.graph.add(Op::MatMulInteger, &inputs)?, node.wide(2)?);
            let y = node.graph.scaled(sums, x.output(1), scales)?;
            return node.with_optional(Add, y, 4).map(Some);
        }
        "QLinearMatMul" => {
            let sides = [node.input(0)?, node.input(3)?];
            (scaled_product(node, sides, [1, 4], [2, 5])?, 6)
        }
        "QLinearConv" => (linear_convolution(node)?, 6),
        "QGemm" => {
            let y = gemm(node)?;
            if node.optional(7).is_none() {
                return Ok(Some(y));
            }
            (y, 7)
        }
        "QLinearAdd" | "QLinearMul" => {
            let (a, b) = (dequantized(node, 0)?, dequantized(node, 3)?);
            (node.graph.arithmetic(if name == "QLinearAdd" { Add } else { Mul }, a, b)?, 6)
        }
        "QLinearConcat" => {
            let parts =
                (2..node.input_count()).step_by(3).map(|slot| dequantized(node, slot)).collect::<Result<Vec<_>>>()?;
            let axis = node.int("axis", 1)?;
            (node.graph.add(Op::Concat(axis), &parts)?, 0)
        }
        _ => {
            let Some(op) = name.strip_prefix("QLinear").map(|name| unary(node, name)).transpose()?.flatten() else {
                return Ok(None);
            };
            let x = dequantized(node, 0)?;
            (node.graph.add(op, &[x])?, 3)
        }
    };
    let (y, slot) = floats;
    let bytes = node.input(if slot == 0 { 2 } else { 0 })?;
    let inputs = [y, single(node, slot)?, zero_points(node, bytes, slot + 1)?];
    node.graph.add(Op::Quantize, &inputs).map(Some)
}

fn unary(node: &mut Reader<'_>, name: &str) -> Result<Option<Op>> {
    node.require(&[("channels_last", 0)])?;
    Ok(Some(match name {
        "GlobalAveragePool" => Op::Reduce { axes: Axes::From(2), reduction: Reduction::Mean, keeps_axes: true },
        "AveragePool" => Op::Pool(windows::pooled(node, false)?),
        "Softmax" => {
            let version = node.int("opset", 1)?;
            Op::Softmax { axes: layers::softmax_axes(node, version)?, is_log: false, is_safe: false }
        }
        _ => return Ok(elementwise::step(node, name)?.map(Op::Step)),
    }))
}

pub fn dynamic(node: &mut Reader<'_>) -> Outputs {
    let bytes = node.unary(Op::QuantizeDynamic)?;
    Ok((0..3).map(|slot| bytes.output(slot)).collect())
}

/// With no axes if it has one element.
fn simplified(node: &mut Reader<'_>, value: Value) -> Result<Value> {
    if node.graph.dims(value).is_some_and(|dims| dims == [1]) { node.graph.reshape(value, &[]) } else { Ok(value) }
}

fn single(node: &mut Reader<'_>, slot: usize) -> Result<Value> {
    let value = node.wide(slot)?;
    simplified(node, value)
}

/// Those in this slot, or else a 0 of the bytes' type.
pub fn zero_points(node: &mut Reader<'_>, bytes: Value, slot: usize) -> Result<Value> {
    match node.optional(slot) {
        Some(zero_points) => simplified(node, zero_points),
        None => node.graph.scalar(0u8).and_then(|zero| node.graph.cast(zero, node.graph.kind(bytes))),
    }
}

/// The bytes in this slot, by the scale and the zero point in the next two.
fn dequantized(node: &mut Reader<'_>, slot: usize) -> Result<Value> {
    let bytes = node.input(slot)?;
    let inputs = [bytes, single(node, slot + 1)?, zero_points(node, bytes, slot + 2)?];
    node.graph.add(Op::Dequantize, &inputs)
}

fn convert(node: &mut Reader<'_>, quantizes: bool) -> Result<Value> {
    node.ignore(&["saturate"]);
    node.require(&[("block_size", 0), ("precision", 0)])?;
    let (x, axis, output) = (node.wide(0)?, node.int("axis", 1)?, node.int("output_dtype", 0)?);
    let mut like = x;
    if quantizes {
        let zero = node.graph.scalar(0u8)?;
        like = node
            .graph
            .cast(zero, if output == 0 { Type::U8 } else { type_of(output).context("its type is not supported")? })?;
    }
    let mut inputs = [x, single(node, 1)?, zero_points(node, like, 2)?];
    for list in &mut inputs[1..] {
        if node.graph.rank(*list) != Some(0) {
            let after = if axis < 0 { -axis - 1 } else { node.rank(x)? as i64 - 1 - axis };
            *list = node.graph.per_channel(*list, usize::try_from(after).context("its axis is out of range")? + 2)?;
        }
    }
    node.graph.add(if quantizes { Op::Quantize } else { Op::Dequantize }, &inputs)
}

fn sums(node: &mut Reader<'_>, op: Op, [a, b]: [Value; 2], [left, right]: [usize; 2]) -> Result<Value> {
    let inputs = [a, b, zero_points(node, a, left)?, zero_points(node, b, right)?];
    ensure!(node.graph.rank(inputs[2]).is_none_or(|rank| rank == 0), "its first side has more than one zero point");
    node.graph.add(op, &inputs)
}

/// The slots are those of both sides' scales, and of their zero points.
pub fn scaled_product(
    node: &mut Reader<'_>,
    sides: [Value; 2],
    scales: [usize; 2],
    zeros: [usize; 2],
) -> Result<Value> {
    let (sums, left, right) =
        (sums(node, Op::MatMulInteger, sides, zeros)?, single(node, scales[0])?, single(node, scales[1])?);
    node.graph.scaled(sums, left, right)
}

fn integer_convolution(node: &mut Reader<'_>, weights: Value) -> Result<(Op, usize)> {
    node.require(&[("channels_last", 0)])?;
    let (convolution, rank) = windows::convolution(node, weights, false)?;
    let depth: usize = node.graph.dims(weights).iter().flatten().skip(1).product();
    ensure!(depth <= MAX_INTEGER_DEPTH, "sums of {depth} products could overflow");
    Ok((Op::Conv(convolution), rank))
}

fn linear_convolution(node: &mut Reader<'_>) -> Result<Value> {
    let (x, weights) = (node.input(0)?, node.input(3)?);
    let (op, rank) = integer_convolution(node, weights)?;
    let inputs = [x, weights, zero_points(node, x, 2)?, zero_points(node, weights, 5)?, node.any(8)];
    let (sums, scale, scales) = (node.graph.add(op, &inputs)?, single(node, 1)?, node.wide(4)?);
    let scales = node.graph.per_channel(scales, rank)?;
    node.graph.scaled(sums, scale, scales)
}

/// `QGemm`, whose weights' scales may vary by output and whose bias is in units of the sums.
fn gemm(node: &mut Reader<'_>) -> Result<Value> {
    let (x, weights, scales) = (dequantized(node, 0)?, node.input(3)?, single(node, 4)?);
    let mut inputs = [weights, scales, zero_points(node, weights, 5)?];
    for list in &mut inputs[1..] {
        if node.graph.rank(*list) != Some(0) && node.flag("transB")? {
            *list = node.graph.reshape(*list, &[-1, 1])?;
        }
    }
    let (weights, mut bias) = (node.graph.add(Op::Dequantize, &inputs)?, node.optional(6));
    if let Some(bias) = &mut bias {
        let (scale, alpha) = (single(node, 1)?, node.float("alpha", 1.0)?);
        *bias = node.graph.scaled(*bias, scale, scales)?;
        *bias = node.graph.with_scalar(Mul, *bias, alpha)?;
    }
    layers::gemm(node, [x, weights], bias)
}
