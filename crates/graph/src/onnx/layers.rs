//! Float products, norms, softmax and reductions.

use anyhow::{Result, ensure};
use millstone::{Precision, Step};

use super::Outputs;
use super::reader::Reader;
use crate::graph::Value;
use crate::operators::Arithmetic::{Add, Div, Mul, Sub};
use crate::operators::{Axes, MatMulNBits, Op, Reduction, View};
use crate::tensor::Type;

/// The `accuracy_level` that lets activations be rounded to 8 bits.
const INT8_ACCURACY: i64 = 4;

pub fn translate(node: &mut Reader<'_>, name: &str) -> Result<Option<Value>> {
    Ok(Some(match name {
        "MatMul" | "FusedMatMul" | "Gemm" => {
            let sides = [node.wide(0)?, node.wide(1)?];
            let bias = node.optional_wide(2)?;
            gemm(node, sides, bias)?
        }
        "MatMulNBits" => nbits(node)?,
        "Softmax" | "LogSoftmax" => {
            let axes = softmax_axes(node, node.node.version)?;
            node.unary(Op::Softmax { axes, is_log: name == "LogSoftmax", is_safe: false })?
        }
        "LayerNormalization" | "SimplifiedLayerNormalization" | "RMSNormalization" => {
            node.ignore(&["stash_type"]);
            let (x, axes) = (node.wide(0)?, Axes::From(node.int("axis", -1)?));
            let y = norm(node, x, axes, name == "LayerNormalization", 1e-5)?;
            let y = node.with_optional(Mul, y, 1)?;
            node.with_optional(Add, y, 2)?
        }
        "InstanceNormalization" => {
            let x = node.wide(0)?;
            let (rank, y) = (node.rank(x)?, norm(node, x, Axes::From(2), true, 1e-5)?);
            let (scales, bias) = (node.wide(1)?, node.wide(2)?);
            by_channel(node, y, rank, [scales, bias])?
        }
        "BatchNormalization" => batch_norm(node)?,
        "GlobalAveragePool" => {
            node.unary(Op::Reduce { axes: Axes::From(2), reduction: Reduction::Mean, keeps_axes: true })?
        }
        "ReduceSum" => reduce(node, Reduction::Sum)?,
        "ReduceMean" => reduce(node, Reduction::Mean)?,
        "ReduceMax" => reduce(node, Reduction::Max)?,
        "ReduceMin" => reduce(node, Reduction::Min)?,
        "ReduceL2" => reduce(node, Reduction::L2)?,
        _ => return Ok(None),
    }))
}

pub fn softmax_axes(node: &mut Reader<'_>, version: i64) -> Result<Axes> {
    const ONE_AXIS_SINCE: i64 = 13;
    Ok(if version >= ONE_AXIS_SINCE {
        Axes::List(vec![node.int("axis", -1)?])
    } else {
        Axes::From(node.int("axis", 1)?)
    })
}

pub fn gemm(node: &mut Reader<'_>, mut sides: [Value; 2], bias: Option<Value>) -> Result<Value> {
    node.require(&[("transBatchA", 0), ("transBatchB", 0)])?;
    for (side, name) in sides.iter_mut().zip(["transA", "transB"]) {
        if node.flag(name)? {
            ensure!(!node.is_microsofts() || node.rank(*side)? >= 2, "it transposes a vector");
            *side = node.graph.view(View::TransposeMatrices, *side)?;
        }
    }
    let (alpha, beta, graph) = (node.float("alpha", 1.0)?, node.float("beta", 1.0)?, &mut *node.graph);
    let mut y = graph.add(Op::MatMul, &sides)?;
    if alpha != 1.0 {
        y = graph.with_scalar(Mul, y, alpha)?;
    }
    let Some(bias) = bias.filter(|_| beta != 0.0) else { return Ok(y) };
    let bias = if beta == 1.0 { bias } else { graph.with_scalar(Mul, bias, beta)? };
    graph.arithmetic(Add, y, bias)
}

fn nbits(node: &mut Reader<'_>) -> Result<Value> {
    node.refuse_inputs(4, &["g_idx"])?;
    node.require(&[("weight_prepacked", 0)])?;
    let nbits = MatMulNBits {
        features: node.count("N")?,
        depth: node.count("K")?,
        bits: node.int("bits", 4)?.try_into()?,
        block_size: node.count("block_size")?,
        precision: if node.int("accuracy_level", 0)? == INT8_ACCURACY { Precision::Fast } else { Precision::Exact },
    };
    ensure!([2, 4, 8].contains(&nbits.bits), "weights of {} bits are not supported", nbits.bits);
    let inputs = [node.wide(0)?, node.input(1)?, node.input(2)?, node.any(3)];
    let y = node.graph.add(Op::MatMulNBits(nbits), &inputs)?;
    node.with_optional(Add, y, 5)
}

fn norm(node: &mut Reader<'_>, x: Value, axes: Axes, subtracts_mean: bool, default_epsilon: f32) -> Result<Value> {
    let epsilon = node.float("epsilon", default_epsilon)?;
    ensure!(epsilon >= 0.0, "its epsilon is {epsilon}");
    node.graph.add(Op::Norm { axes, epsilon, subtracts_mean }, &[x])
}

/// ONNX Runtime's norms of a sum, whose fourth output is that sum.
pub fn skip_norm(node: &mut Reader<'_>) -> Outputs {
    let subtracts_mean = node.node.operator == "SkipLayerNormalization";
    let x = node.wide(0)?;
    let biased = node.with_optional(Add, x, if subtracts_mean { 4 } else { 3 })?;
    let sum = node.with_optional(Add, biased, 1)?;
    let y = norm(node, sum, Axes::From(-1), subtracts_mean, 1e-12)?;
    let y = node.with_optional(Mul, y, 2)?;
    Ok(vec![if subtracts_mean { node.with_optional(Add, y, 3)? } else { y }, Value::ABSENT, Value::ABSENT, sum])
}

/// Scales each channel, and adds to it.
fn by_channel(node: &mut Reader<'_>, x: Value, rank: usize, lists: [Value; 2]) -> Result<Value> {
    [Mul, Add].into_iter().zip(lists).try_fold(x, |x, (arithmetic, list)| {
        let operand = node.graph.per_channel(list, rank)?;
        node.graph.arithmetic(arithmetic, x, operand)
    })
}

fn batch_norm(node: &mut Reader<'_>) -> Result<Value> {
    node.ignore(&["momentum"]);
    node.require(&[("training_mode", 0), ("spatial", 1)])?;
    let [x, scales, bias, means, variances] =
        [node.wide(0)?, node.wide(1)?, node.wide(2)?, node.wide(3)?, node.wide(4)?];
    let (rank, epsilon, graph) = (node.rank(x)?, node.float("epsilon", 1e-5)?, &mut *node.graph);
    let variances = graph.with_scalar(Add, variances, epsilon)?;
    let deviations = graph.add(Op::Step(Step::Sqrt), &[variances])?;
    let factors = graph.arithmetic(Div, scales, deviations)?;
    let shifts = graph.arithmetic(Mul, means, factors)?;
    let shifts = graph.arithmetic(Sub, bias, shifts)?;
    by_channel(node, x, rank, [factors, shifts])
}

fn reduce(node: &mut Reader<'_>, reduction: Reduction) -> Result<Value> {
    let (x, axes, keeps_axes) = (node.wide(0)?, node.list("axes", 1)?, node.int("keepdims", 1)? != 0);
    ensure!(node.graph.kind(x) == Type::F32, "it takes only floats");
    let axes = axes.present().map_or(Ok(Vec::new()), |axes| node.constant(axes, "axes")?.numbers())?;
    let axes = if axes.is_empty() && !node.flag("noop_with_empty_axes")? { Axes::From(0) } else { Axes::List(axes) };
    node.ignore(&["noop_with_empty_axes"]);
    node.graph.add(Op::Reduce { axes, reduction, keeps_axes }, &[x])
}
