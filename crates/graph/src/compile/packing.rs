//! Packs the constant weights of products and convolutions.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use millstone::{PackedWeights, Precision, Quantization, bf16, f16};
use smallvec::smallvec;

use super::Compiler;
use crate::graph::{Fused, Node, Value, along};
use crate::operators::{Arithmetic, Context, Convolution, Expansion, Linear, MAX_INTEGER_DEPTH, Op, pack_bytes};
use crate::tensor::{Tensor, Type, with_type};

/// A smaller image uses each of Winograd's larger weights too seldom to repay reading it.
const MIN_WINOGRAD_PIXELS: usize = 100;

impl Compiler {
    pub(super) fn pack_weights(&mut self) -> Result<()> {
        // Layers that share their weights also share the packing.
        let mut floats = HashMap::new();
        for index in self.varying() {
            let mut node = self.graph.nodes[index].clone();
            let name = node.name.clone();
            if self.pack(&mut node, &mut floats).with_context(|| format!("node `{name}`"))? {
                self.replace(index, node);
            }
        }
        Ok(())
    }

    /// The inputs after the first, if they are constant but for the activations' zero point.
    fn weights_of(&self, node: &Node, zero_point: Option<usize>) -> Result<Option<Vec<Option<Tensor>>>> {
        let inputs =
            (1..).zip(&node.inputs[1..]).map(|(slot, input)| input.present().filter(|_| Some(slot) != zero_point));
        if !inputs.clone().flatten().all(|input| self.graph.is_constant(input)) {
            return Ok(None);
        }
        inputs.map(|input| input.map(|input| self.graph.evaluate(input)).transpose()).collect::<Result<_>>().map(Some)
    }

    fn pack(&self, node: &mut Node, floats: &mut HashMap<Value, Arc<PackedWeights>>) -> Result<bool> {
        let zero_point = self.graph.kind(node.inputs[0]).is_byte().then_some(2);
        let op = match node.op.clone() {
            Op::MatMul if self.graph.is_constant(node.inputs[1]) => self.pack_floats(node.inputs[1], floats)?,
            Op::Recurrent(mut recurrent) if self.graph.is_constant(node.inputs[1]) => {
                recurrent.packed = Some(recurrent.pack(&self.graph.evaluate(node.inputs[1])?)?);
                (node.op, node.inputs[1]) = (Op::Recurrent(recurrent), Value::ABSENT);
                return Ok(true);
            }
            op @ (Op::MatMulInteger | Op::MatMulNBits(_) | Op::Conv(_)) => {
                let Some(weights) = self.weights_of(node, zero_point)? else { return Ok(false) };
                match op {
                    Op::MatMulNBits(nbits) => {
                        Some(Op::Linear(nbits.pack(&Vec::from_iter(weights.iter().map(Option::as_ref)))?))
                    }
                    Op::Conv(convolution) => {
                        if self.join_expansion(&convolution, &weights, node)? {
                            return Ok(true);
                        }
                        Some(self.pack_filters(convolution, weights, node)?)
                    }
                    _ => self.pack_integers(&weights, &mut node.stages)?,
                }
            }
            _ => None,
        };
        let Some(op) = op else { return Ok(false) };
        node.inputs =
            smallvec![node.inputs[0], Value::ABSENT, zero_point.map_or(Value::ABSENT, |slot| node.inputs[slot])];
        node.op = op;
        Ok(true)
    }

    /// Weights that have values of 16 bits are packed in those, which halves their size and changes no result.
    fn pack_floats(&self, value: Value, packed: &mut HashMap<Value, Arc<PackedWeights>>) -> Result<Option<Op>> {
        if let Entry::Vacant(entry) = packed.entry(value) {
            let weights = self.graph.evaluate(self.graph.widened(value).unwrap_or(value))?;
            if weights.rank() != 2 || weights.len() == 0 {
                return Ok(None);
            }
            let cx = Context::detached();
            let weights = cx.narrowed(&cx.strided(&weights)?, &[Type::Bf16, Type::F16])?;
            let own =
                with_type!(weights.kind(), W in [f32, f16, bf16], PackedWeights::new(weights.matrix::<W>()?.t())?);
            entry.insert(own.into());
        }
        Ok(Some(Op::Linear(Linear { weights: packed[&value].clone(), precision: Precision::Exact })))
    }

    fn pack_integers(&self, inputs: &[Option<Tensor>], stages: &mut Vec<Fused>) -> Result<Option<Op>> {
        let [Some(weights), _, Some(zero_points)] = inputs else { return Ok(None) };
        let &[1..=MAX_INTEGER_DEPTH, features @ (1..)] = weights.dims() else { return Ok(None) };
        let scales = self.take_scales(stages, &[1, features]);
        let quantization =
            Quantization { scales: scales.as_deref().unwrap_or(&[1.0]), zero_points: &zero_points.numbers()? };
        let packed = pack_bytes(weights, quantization)?;
        Ok(Some(Op::Linear(Linear { weights: packed.into(), precision: Precision::Exact })))
    }

    /// Has a depthwise convolution of floats take in the pointwise one before it, which is already packed.
    fn join_expansion(&self, convolution: &Convolution, inputs: &[Option<Tensor>], node: &mut Node) -> Result<bool> {
        let (Some(source @ Node { op: Op::Convolve(pointwise), .. }), [Some(weights)]) =
            (self.sole_source(node.inputs[0]), inputs)
        else {
            return Ok(false);
        };
        let keeps_pixels = source.stages.iter().all(|stage| matches!(stage.op, Op::Step(_) | Op::Arithmetic(_)));
        if !(pointwise.is_pointwise && keeps_pixels && self.graph.kind(source.inputs[0]) == Type::F32) {
            return Ok(false);
        }
        let Some(bands) = convolution.in_bands(weights)? else { return Ok(false) };
        let (pointwise, depthwise) = (pointwise.clone(), convolution.pack(&[Some(weights)], None, false)?);
        node.op = Op::Expansion(Expansion { pointwise, first_stages: source.stages.len(), depthwise, bands }.into());
        (node.inputs, node.stages) = (smallvec![source.inputs[0]], [&source.stages[..], &node.stages].concat());
        Ok(true)
    }

    fn pack_filters(&self, convolution: Convolution, mut inputs: Vec<Option<Tensor>>, node: &mut Node) -> Result<Op> {
        let image = self.graph.facts[node.inputs[0].0].dims.iter().flatten().skip(2);
        let is_small = self.graph.rank(node.inputs[0]).is_some()
            && image.copied().product::<Option<usize>>().is_some_and(|pixels| pixels < MIN_WINOGRAD_PIXELS);
        let allows_winograd = self.graph.allows_winograd && !is_small;
        let weights = inputs[0].clone().context("it lacks its weights")?;
        let channels = Vec::from_iter((0..weights.rank()).map(|axis| if axis == 1 { weights.dims()[0] } else { 1 }));
        let mut scales = weights.kind().is_byte().then(|| self.take_scales(&mut node.stages, &channels)).flatten();
        if let ([_, _, Some(zero_points)], Some(scales)) = (&inputs[..], &mut scales)
            && let Some(bias) = self.take_bias(&mut node.stages, &channels, scales, [&weights, zero_points])
        {
            inputs.push(Some(Tensor::new(&[bias.len()], &bias)?));
        }
        Ok(Op::Convolve(convolution.pack(
            &Vec::from_iter(inputs.iter().map(Option::as_ref)),
            scales.as_deref(),
            allows_winograd,
        )?))
    }

    /// The operand of the stage after the sums' cast, if it is such arithmetic with a constant along the second of `dims`.
    fn per_feature(&self, stages: &[Fused], arithmetic: Arithmetic, dims: &[usize]) -> Option<Vec<f32>> {
        let [Fused { op: Op::Cast(Type::F32), .. }, Fused { op: Op::Arithmetic(own), inputs, side }, ..] = stages
        else {
            return None;
        };
        let operand =
            Some(inputs[1 - side]).filter(|&operand| *own == arithmetic && self.graph.is_constant(operand))?;
        // Its rank could raise that of a product of one vector.
        let operand =
            self.graph.evaluate(operand).ok().filter(|operand| operand.rank() < dims.len() || dims.len() > 2)?;
        along(&operand, dims, 1)?.numbers().ok()
    }

    /// Integer sums take their scales as they are converted, so that needs no step.
    fn take_scales(&self, stages: &mut Vec<Fused>, dims: &[usize]) -> Option<Vec<f32>> {
        let scales = self.per_feature(stages, Arithmetic::Mul, dims)?;
        scales.iter().all(|scale| scale.is_normal() && *scale > 0.0).then(|| stages.remove(1)).map(|_| scales)
    }

    /// A bias that was quantised with the sums' own scales is added to them, and the kernel can then requantise.
    fn take_bias(
        &self,
        stages: &mut Vec<Fused>,
        dims: &[usize],
        scales: &mut Vec<f32>,
        weights: [&Tensor; 2],
    ) -> Option<Vec<i32>> {
        let bias = self
            .per_feature(stages, Arithmetic::Add, dims)
            .filter(|_| stages.iter().any(|stage| matches!(stage.op, Op::Quantize)))?;
        let channels = (0..dims[1]).zip(bias.iter().cycle().zip(scales.iter().cycle()));
        let terms = channels.map(|(channel, (&bias, &scale))| integer_bias(bias, scale, weights, channel));
        let integers;
        (integers, *scales) = terms.collect::<Option<(Vec<_>, Vec<_>)>>()?;
        stages.remove(1);
        Some(integers)
    }
}

/// A channel's bias in steps of its sums, and the scale of both, unless that changes more than the rounding of `f32` does.
fn integer_bias(bias: f32, scale: f32, [weights, zero_points]: [&Tensor; 2], channel: usize) -> Option<(i32, f32)> {
    const BYTE: f64 = u8::MAX as f64;
    let (exact, limit) = (f64::from(bias) / f64::from(scale), f64::from(i32::MAX));
    let (steps, tolerance) = (exact.round(), 4.0 * f64::from(f32::EPSILON) * exact.abs());
    if steps.abs() + (weights.len() / weights.dims()[0]) as f64 * BYTE * BYTE <= limit {
        return ((steps - exact).abs() <= tolerance).then_some((steps as i32, scale));
    }
    // Quantisers give a dead channel the largest bias that there is, to which its sums might not add. Fewer steps of
    // a slightly larger scale make room, and the sums are too small beside the bias for that to show.
    let (own, zero_points) = (Context::detached().sliced(weights, 0, channel, 1).ok()?, zero_points.integers().ok()?);
    let distances =
        own.numbers::<i64>().ok()?.into_iter().map(|weight| weight.abs_diff(zero_points[channel % zero_points.len()]));
    let reach = BYTE * distances.sum::<u64>() as f64;
    let steps = steps.abs().min(limit - reach).max(1.0).copysign(exact);
    let growth = exact / steps;
    (reach * (growth - 1.0).abs() <= tolerance).then(|| (steps as i32, (f64::from(scale) * growth) as f32))
}
