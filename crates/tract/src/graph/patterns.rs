//! Norms, activations and reductions, recognised where exporters spell them out.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::{Pad, PadMode};
use tract_onnx::tract_core::ops::binary::{BinMiniOp, TypedBinOp};
use tract_onnx::tract_core::ops::cast::Cast;
use tract_onnx::tract_core::ops::cnn::{Conv, PaddingSpec};
use tract_onnx::tract_core::ops::einsum::EinSum;
use tract_onnx::tract_core::ops::element_wise::{ElementWiseMiniOp, ElementWiseOp};
use tract_onnx::tract_core::ops::logic::Iff;
use tract_onnx::tract_core::ops::math;
use tract_onnx::tract_core::ops::nn::{self, DataFormat, Reduce, Reducer, SoftmaxKind};

use super::polynomial::Term;
use super::{Composite, Graph, Reduction};

/// A node in place of the new one: its operator, and its only input.
type Replacement = (Box<dyn TypedOp>, OutletId);

fn with(op: impl TypedOp, input: OutletId) -> Replacement {
    (Box::new(op), input)
}

impl Graph {
    /// Another value that is equal to the node's output, if there is a better way to it.
    pub(super) fn rewrite(
        &mut self,
        op: &dyn TypedOp,
        inputs: &[OutletId],
        output: &TypedFact,
    ) -> TractResult<Option<OutletId>> {
        rule_if!(self.finds_patterns);
        if let Some(reduce) = op.downcast_ref::<Reduce>() {
            return self.reduction(reduce, inputs[0]);
        }
        if let Some(einsum) = op.downcast_ref::<EinSum>() {
            return self.decompose(einsum, inputs);
        }
        rule_if!(output.datum_type == DatumType::F32 && inputs.iter().all(|&input| self.fact(input).is_plain()));
        if let Some(convolution) = op.downcast_ref::<Conv>() {
            return self.absorb_padding(convolution, inputs);
        }
        if let Some(norm) = op.downcast_ref::<nn::GroupNorm>() {
            return self.group_norm(norm, inputs[0]);
        }
        let replacement = if let Some(TypedBinOp(op, _)) = op.downcast_ref() {
            self.of_binary(&**op, [inputs[0], inputs[1]])
        } else if let Some(ElementWiseOp(op, _)) = op.downcast_ref() {
            self.of_unary(&**op, inputs[0])
        } else if op.is::<Iff>() {
            self.safe_softmax(inputs)
        } else {
            whole_norm(op, inputs)?
        };
        replacement.map(|(op, input)| self.add(op, &[input])).transpose()
    }

    pub(super) fn scalar(&self, value: OutletId) -> Option<f32> {
        self.fact(value).konst.as_ref().filter(|tensor| tensor.len() == 1)?.cast_to_scalar().ok()
    }

    pub(super) fn binary_of<O: BinMiniOp>(&self, value: OutletId) -> Option<[OutletId; 2]> {
        self.producer::<TypedBinOp>(value).filter(|(op, _)| op.0.is::<O>()).map(|(_, inputs)| [inputs[0], inputs[1]])
    }

    pub(super) fn unary_with<O: ElementWiseMiniOp>(&self, value: OutletId) -> Option<(&O, OutletId)> {
        let (op, inputs) = self.producer::<ElementWiseOp>(value)?;
        Some((op.0.downcast_ref()?, inputs[0]))
    }

    pub(super) fn unary_of<O: ElementWiseMiniOp>(&self, value: OutletId) -> Option<OutletId> {
        self.unary_with::<O>(value).map(|(_, input)| input)
    }

    /// The operands of a commutative operator, if one is a scalar.
    pub(super) fn with_scalar<O: BinMiniOp>(&self, value: OutletId) -> Option<(OutletId, f32)> {
        let [a, b] = self.binary_of::<O>(value)?;
        self.scalar(b).map(|scalar| (a, scalar)).or_else(|| Some((b, self.scalar(a)?)))
    }

    fn reduced(&self, value: OutletId, expected: Reduction) -> Option<(&TVec<usize>, OutletId)> {
        match self.producer(value)? {
            (Composite::Reduce { axes, reduction }, inputs) if *reduction == expected => Some((axes, inputs[0])),
            _ => None,
        }
    }

    fn reduction(&mut self, op: &Reduce, mut x: OutletId) -> TractResult<Option<OutletId>> {
        let datum_type = self.fact(x).datum_type;
        rule_if!(datum_type.is_copy() && !datum_type.is_quantized());
        let reduction = match op.reducer {
            Reducer::Sum => Reduction::Sum,
            Reducer::Mean => Reduction::Mean,
            Reducer::Max => Reduction::Max,
            Reducer::Min => Reduction::Min,
            Reducer::ArgMax(takes_last) => Reduction::ArgMax { takes_last },
            Reducer::ArgMin(takes_last) => Reduction::ArgMin { takes_last },
            Reducer::MeanOfSquares => {
                x = self.add(math::square(), &[x])?;
                Reduction::Mean
            }
            _ => return Ok(None),
        };
        self.add(Composite::Reduce { axes: op.axes.clone(), reduction }, &[x]).map(Some)
    }

    fn of_unary(&self, op: &dyn ElementWiseMiniOp, x: OutletId) -> Option<Replacement> {
        if op.is::<math::Recip>() {
            return Some(with(math::rsqrt(), self.unary_of::<math::Sqrt>(x)?));
        }
        let (axes, terms) = self.reduced(x, Reduction::Sum)?;
        let (reduction, x) = match () {
            () if op.is::<math::Sqrt>() => (Reduction::L2, self.unary_of::<math::Square>(terms)?),
            () if op.is::<math::Ln>() => (Reduction::LogSumExp, self.unary_of::<math::Exp>(terms)?),
            () => return None,
        };
        Some(with(Composite::Reduce { axes: axes.clone(), reduction }, x))
    }

    fn of_binary(&self, op: &dyn BinMiniOp, [a, b]: [OutletId; 2]) -> Option<Replacement> {
        if op.is::<math::Pow>() {
            let exponent = self.scalar(b)?;
            Some(with(if exponent == 2.0 { math::square() } else { math::pow_const(exponent) }, a))
        } else if op.is::<math::Mul>() {
            let norm = |x, factor| self.norm(x, self.root_of(factor, -0.5)?);
            let square = (a == b).then(|| with(math::square(), a));
            square.or_else(|| norm(a, b)).or_else(|| norm(b, a)).or_else(|| self.activation([a, b], false))
        } else if op.is::<math::Div>() {
            let reciprocal = (self.scalar(a) == Some(1.0)).then(|| with(math::recip(), b));
            let norm = || self.norm(a, self.root_of(b, 0.5)?);
            reciprocal.or_else(|| self.mean(a, b)).or_else(norm).or_else(|| self.activation([a, b], true))
        } else {
            None
        }
    }

    /// The base of a power of 0.5 or -0.5.
    fn root_of(&self, value: OutletId, exponent: f32) -> Option<OutletId> {
        let root =
            if exponent > 0.0 { self.unary_of::<math::Sqrt>(value) } else { self.unary_of::<math::Rsqrt>(value) };
        let power = self.unary_with::<math::PowConst>(value).filter(|(power, _)| power.exponent == exponent);
        root.or(power.map(|(_, base)| base))
    }

    /// A sum over its count, which may be symbolic.
    fn mean(&self, sum: OutletId, mut divisor: OutletId) -> Option<Replacement> {
        let (axes, x) = self.reduced(sum, Reduction::Sum)?;
        let count: TDim = axes.iter().map(|&axis| &self.fact(x).shape[axis]).product();
        let is_single = self.fact(divisor).shape.volume().is_one();
        let is_number = count.as_i64().is_some_and(|count| self.scalar(divisor) == Some(count as f32));
        while let Some((_, inputs)) = self.producer::<AxisOp>(divisor) {
            divisor = inputs[0];
        }
        let lengths = self.producer::<Cast>(divisor).and_then(|(_, inputs)| self.lengths(inputs[0]));
        (is_number || is_single && lengths.is_some_and(|lengths| lengths.first() == Some(&count)))
            .then(|| with(Composite::Reduce { axes: axes.clone(), reduction: Reduction::Mean }, x))
    }

    /// `x` over the square root of `radicand`, if that is its mean square and an epsilon.
    fn norm(&self, x: OutletId, radicand: OutletId) -> Option<Replacement> {
        let (mean_square, epsilon) = self.with_scalar::<math::Add>(radicand).filter(|&(_, epsilon)| epsilon >= 0.0)?;
        let (axes, squares) = self.reduced(mean_square, Reduction::Mean)?;
        let is_mean = |&[whole, mean]: &[OutletId; 2]| self.reduced(mean, Reduction::Mean) == Some((axes, whole));
        let whole = self.binary_of::<math::Sub>(x).filter(is_mean).map(|[whole, _]| whole);
        let norm = Composite::Norm { axes: axes.clone(), epsilon, subtracts_mean: whole.is_some() };
        (self.unary_of::<math::Square>(squares) == Some(x)).then(|| with(norm, whole.unwrap_or(x)))
    }

    /// Each of these activations is a polynomial in `x` and a gate, whose argument is a polynomial in `x`.
    fn activation(&self, inputs: [OutletId; 2], is_quotient: bool) -> Option<Replacement> {
        const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        const GATED: &[Term] = &[(1.0, [1, 1])];
        const HALF_GATED: &[Term] = &[(0.5, [1, 0]), (0.5, [1, 1])];
        self.ingredients(&inputs).into_iter().find_map(|gate| {
            let (op, argument, inner, outer): (_, _, &[Term], _) = if let Some(x) = self.unary_of::<math::Erf>(gate) {
                (nn::gelu_exact::gelu_exact(), x, &[(FRAC_1_SQRT_2, [1, 0])], HALF_GATED)
            } else if let Some(x) = self.unary_of::<math::Tanh>(gate) {
                let inner = &[(SQRT_2_OVER_PI, [1, 0]), (SQRT_2_OVER_PI * 0.044715, [3, 0])];
                (nn::gelu_approximate::gelu_approximate(false), x, inner, HALF_GATED)
            } else if let Some(x) = self.unary_of::<nn::Sigmoid>(gate) {
                (nn::silu::silu(), x, &[(1.0, [1, 0])], GATED)
            } else {
                let (capped, _) = self.with_scalar::<math::Max>(gate).filter(|&(_, low)| low == 0.0)?;
                let (x, _) = self.with_scalar::<math::Min>(capped).filter(|&(_, high)| high == 1.0)?;
                (nn::hard_swish(), x, &[(1.0 / 6.0, [1, 0]), (0.5, [0, 0])], GATED)
            };
            let fits = |&x: &OutletId| {
                self.is_polynomial(argument, x, inner) && self.product_is(&inputs, is_quotient, [x, gate], outer)
            };
            self.ingredients(&[argument]).into_iter().find(fits).map(|x| with(op, x))
        })
    }

    /// `Where(IsNaN(p), 0, p)` after a softmax.
    fn safe_softmax(&self, inputs: &[OutletId]) -> Option<Replacement> {
        let (softmax, scores) = self.producer::<nn::Softmax>(inputs[2])?;
        let is_guard =
            self.unary_of::<math::IsNan>(inputs[0]) == Some(inputs[2]) && self.scalar(inputs[1]) == Some(0.0);
        (is_guard && softmax.kind != SoftmaxKind::LogSoftmax)
            .then(|| with(Composite::SafeSoftmax { axes: softmax.axes.clone() }, scores[0]))
    }

    /// A norm over each group of channels, and so `InstanceNormalization` too.
    fn group_norm(&mut self, op: &nn::GroupNorm, x: OutletId) -> TractResult<Option<OutletId>> {
        let (shape, mut grouped) = (self.shape(x), self.shape(x));
        rule_if_some!(channels = shape[op.axis].as_usize());
        grouped[op.axis] = op.groups.into();
        grouped.insert(op.axis + 1, (channels / op.groups).into());
        let mut axes: TVec<_> = op.reduced_axes.iter().map(|&axis| axis + usize::from(axis > op.axis)).collect();
        axes.push(op.axis + 1);
        axes.sort();
        let x = self.reshape(x, &grouped)?;
        let y = self.add(Composite::Norm { axes, epsilon: op.eps.cast_to_scalar()?, subtracts_mean: true }, &[x])?;
        self.reshape(y, &shape).map(Some)
    }

    /// Has a convolution add the zeros that a `Pad` would, which saves a copy of its image.
    fn absorb_padding(&mut self, op: &Conv, inputs: &[OutletId]) -> TractResult<Option<OutletId>> {
        rule_if_let!(Some((Pad { pads, mode: PadMode::Constant(fill) }, image)) = self.producer(inputs[0]));
        rule_if!(op.pool_spec.data_format == DataFormat::NCHW && pads[..2] == [(0, 0); 2] && fill.is_zero()?);
        let (mut before, mut after): (TVec<_>, TVec<_>) = pads[2..].iter().copied().unzip();
        match &op.pool_spec.padding {
            PaddingSpec::Valid => {}
            PaddingSpec::Explicit(own_before, own_after) => {
                let own = own_before.iter().chain(own_after);
                before.iter_mut().chain(&mut after).zip(own).for_each(|(pad, own)| *pad += own);
            }
            _ => return Ok(None),
        }
        let (mut op, inputs) = (op.clone(), [image, &inputs[1..]].concat());
        op.pool_spec.padding = PaddingSpec::Explicit(before, after);
        self.add(op, &inputs).map(Some)
    }
}

/// The norms that tract has as single nodes.
fn whole_norm(op: &dyn TypedOp, inputs: &[OutletId]) -> TractResult<Option<Replacement>> {
    let layer = op.downcast_ref::<nn::LayerNorm>().map(|op| (op.axis, &op.eps, true));
    let rms = op.downcast_ref::<nn::RmsNorm>().map(|op| (op.axis, &op.eps, false));
    rule_if_let!((Some((axis, epsilon, subtracts_mean)), &[x]) = (layer.or(rms), inputs));
    let epsilon: f32 = epsilon.cast_to_scalar()?;
    Ok((epsilon >= 0.0).then(|| with(Composite::Norm { axes: tvec!(axis), epsilon, subtracts_mean }, x)))
}
