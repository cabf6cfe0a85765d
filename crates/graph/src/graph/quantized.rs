//! QDQ graphs: what lies between dequantising and quantising stays in 8 bits.

use anyhow::Result;

use super::{Graph, Value};
use crate::operators::Arithmetic::{Add, Mul, Sub};
use crate::operators::{Convolution, MAX_INTEGER_DEPTH, Op, Pooled, View};
use crate::tensor::{Layout, Tensor, Type};

/// Bytes, their scales and their zero points.
type Quantized = [Value; 3];

/// One value, or one for each index of an axis, from a tensor that broadcasts to these dimensions.
pub fn along(tensor: &Tensor, dims: &[usize], axis: usize) -> Option<Tensor> {
    let strides = crate::tensor::fits(tensor.dims(), dims).then(|| tensor.layout.broadcast(dims)?.strides())??;
    let (len, stride) = (if strides[axis] == 0 { 1 } else { dims[axis] }, strides[axis]);
    (tensor.layout.distinct() == len).then(|| tensor.viewed(Layout::strided(&[len], &[stride], tensor.layout.offset)))
}

impl Graph {
    fn dequantized(&self, value: Value) -> Option<Quantized> {
        let (Op::Dequantize, &[bytes, scales, zero_points]) = self.producer(value) else { return None };
        self.kind(bytes).is_byte().then_some([bytes, scales, zero_points])
    }

    /// The same with one scale, which is positive, and one zero point.
    fn per_tensor(&self, value: Value) -> Option<Quantized> {
        self.dequantized(value)
            .filter(|&[_, scale, zero]| self.number(scale) > Some(0.0) && self.number(zero).is_some())
    }

    /// The same for constant weights, whose scales and zero points may vary along one axis. Those become lists.
    fn per_feature(&mut self, value: Value, axis: usize) -> Option<Quantized> {
        let [bytes, scales, zero_points] = self.dequantized(value)?;
        let dims = self.tensor(bytes)?.dims().to_vec();
        let depth = dims.iter().product::<usize>() / dims.get(axis)?.max(&1);
        let [scales, zero_points] = [scales, zero_points].map(|own| along(self.tensor(own)?, &dims, axis));
        let (scales, zero_points) = scales.zip(zero_points).filter(|_| depth <= MAX_INTEGER_DEPTH)?;
        Some([bytes, self.constant(scales), self.constant(zero_points)])
    }

    pub(super) fn on_bytes(&mut self, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
        if let (Op::Arithmetic(Mul), &[sums, scales]) = (op, inputs)
            && let (Op::Cast(Type::F32), &[integers]) = self.producer(sums)
            && self.kind(integers) == Type::I32
            && let Some([left, right]) =
                self.sides_of(scales, Mul).filter(|&[left, right]| !self.is_constant(left) && self.is_constant(right))
        {
            // The weights' scales are packed with them, and the activations' one scale then costs no step either.
            let scaled = self.arithmetic(Mul, sums, right)?;
            return self.arithmetic(Mul, scaled, left).map(Some);
        }
        if let (Op::Cast(Type::F32), (Op::Arithmetic(Add), &[sums, bias])) = (op, self.producer(inputs[0]))
            && self.kind(sums) == Type::I32
            && matches!(self.producer(sums).0, Op::MatMulInteger | Op::Conv(_))
        {
            // Older quantisers round the bias on each run. In floats, adding it is a step of the epilogue.
            let (sums, bias) = (self.cast(sums, Type::F32)?, self.cast(bias, Type::F32)?);
            return self.arithmetic(Add, sums, bias).map(Some);
        }
        if let (Op::Quantize, &[x, scale, zero]) = (op, inputs)
            && let Some(bytes) = self.requantized(x, [scale, zero])?
        {
            return Ok(Some(bytes));
        }
        let Some(whole @ [x, scale, zero]) = self.dequantized(inputs[0]) else { return Ok(None) };
        let is_per_tensor = self.per_tensor(inputs[0]).is_some();
        let moved = |graph: &mut Self, x| graph.add(op.clone(), &[&[x], &inputs[1..]].concat());
        Ok(Some(match op {
            Op::View(_) | Op::Slice | Op::Gather(_) | Op::Pool(Pooled::Max { .. }) if is_per_tensor => {
                let x = moved(self, x)?;
                self.add(Op::Dequantize, &[x, scale, zero])?
            }
            Op::View(_) | Op::Slice if whole.iter().chain(&inputs[1..]).all(|&own| self.tensor(own).is_some()) => {
                let dims = Vec::from_iter(self.dims(x).into_iter().flatten().map(|len| len as i64));
                let parts = whole.map(|own| self.view_with(View::Expand, own, &dims).and_then(|own| moved(self, own)));
                self.add(Op::Dequantize, &parts.into_iter().collect::<Result<Vec<_>>>()?)?
            }
            Op::Pad if is_per_tensor && self.number(inputs[2]) == Some(0.0) => {
                let x = self.add(Op::Pad, &[&[x, inputs[1], zero], &inputs[3..]].concat())?;
                self.add(Op::Dequantize, &[x, scale, zero])?
            }
            Op::Concat(_) if is_per_tensor => {
                let alike =
                    |&part: &Value| self.per_tensor(part).filter(|own| own[1..] == [scale, zero]).map(|[own, ..]| own);
                let Some(parts) = inputs.iter().map(alike).collect::<Option<Vec<_>>>() else { return Ok(None) };
                let x = self.add(op.clone(), &parts)?;
                self.add(Op::Dequantize, &[x, scale, zero])?
            }
            &Op::Arithmetic(arithmetic @ (Add | Sub | Mul))
                if is_per_tensor && !inputs.iter().any(|&own| self.is_constant(own)) =>
            {
                let Some(other) = self.per_tensor(inputs[1]) else { return Ok(None) };
                self.add(Op::Combine(arithmetic), &[whole, other].concat())?
            }
            Op::MatMul if is_per_tensor => {
                // The depth of two varying sides is not known, and no real one comes near overflowing.
                let other = if self.is_constant(inputs[1]) {
                    self.per_feature(inputs[1], 1).filter(|_| self.rank(inputs[1]) == Some(2))
                } else {
                    self.per_tensor(inputs[1])
                };
                let Some([b, b_scales, b_zeros]) = other else { return Ok(None) };
                let sums = self.add(Op::MatMulInteger, &[x, b, zero, b_zeros])?;
                self.scaled(sums, scale, b_scales)?
            }
            Op::Conv(convolution @ Convolution { output_padding: None, .. }) if is_per_tensor => {
                let Some([weights, scales, zeros]) = self.per_feature(inputs[1], 0) else { return Ok(None) };
                let sums = self.add(Op::Conv(convolution.clone()), &[x, weights, zero, zeros])?;
                let scales = self.per_channel(scales, self.rank(weights).unwrap_or(0))?;
                self.scaled(sums, scale, scales)?
            }
            _ => return Ok(None),
        }))
    }

    /// `x` as bytes of this scale and zero point, if they can be made from other bytes with no floats between.
    fn requantized(&mut self, x: Value, [scale, zero]: [Value; 2]) -> Result<Option<Value>> {
        if self.number(scale).and(self.number(zero)).is_none() || self.is_constant(x) {
            return Ok(None);
        }
        if let (concat @ Op::Concat(_), parts) = self.producer(x)
            && parts.iter().all(|&part| self.per_tensor(part).is_some())
        {
            let (concat, parts) = (concat.clone(), parts.to_vec());
            let parts = parts.into_iter().map(|part| self.add(Op::Quantize, &[part, scale, zero]));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            return self.add(concat, &parts).map(Some);
        }
        self.tabulated(&Op::Quantize, &[x, scale, zero])
    }

    /// Integer sums as floats, times both sides' scales.
    pub fn scaled(&mut self, sums: Value, left: Value, right: Value) -> Result<Value> {
        let (sums, scales) = (self.cast(sums, Type::F32)?, self.arithmetic(Mul, left, right)?);
        self.arithmetic(Mul, sums, scales)
    }

    /// A list in the shape that broadcasts along the channels of NCHW images of this rank.
    pub fn per_channel(&mut self, list: Value, rank: usize) -> Result<Value> {
        self.reshape(list, &Vec::from_iter([-1].into_iter().chain((2..rank).map(|_| 1))))
    }
}
