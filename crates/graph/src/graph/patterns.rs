//! Norms and activations, recognised where exporters spell them out, and other better ways to a value.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use anyhow::Result;
use millstone::Step;

use super::polynomial::Term;
use super::{Graph, Value};
use crate::operators::Arithmetic::{self, Add, Div, Max, Min, Mul, Sub};
use crate::operators::{Axes, Function, Op, Reduction, View};
use crate::tensor::Type;

/// A node in place of the new one: its operator, and its only input.
type Replacement = (Op, Value);

impl Graph {
    /// Another value that is equal to the node's output, if there is a better way to it.
    pub(super) fn rewrite(&mut self, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
        for rules in [Self::on_padding, Self::on_bytes] {
            if let Some(value) = rules(self, op, inputs)? {
                return Ok(Some(value));
            }
        }
        if let (Op::Arithmetic(Add), &[a, b]) = (op, inputs)
            && let Some(inputs) = self.rotation(a, b).or_else(|| self.rotation(b, a))
        {
            return self.add(Op::RotateHalves, &inputs).map(Some);
        }
        let (x, (source, sources)) = (inputs[0], self.producer(inputs[0]));
        let (widened, is_constant) = (self.widened(x), self.is_constant(x));
        let replacement = match (op, inputs) {
            (&Op::Cast(to), _) if self.kind(x) == to => return Ok(Some(x)),
            (&Op::Cast(to), _) => widened.map(|narrow| (Op::Cast(to), narrow)),
            // Weights and KV caches are read in 16 bits, however they are viewed.
            (Op::View(_) | Op::Slice, _) if widened.is_some() => {
                let view = self.add(op.clone(), &[&sources[..1], &inputs[1..]].concat())?;
                Some((Op::Cast(Type::F32), view))
            }
            // Otherwise it would be a second reader of attention's scores.
            (Op::Shape { .. }, [_])
                if matches!(source, Op::MatMul) && !sources.iter().any(|&side| self.is_constant(side)) =>
            {
                return self.add(op.clone(), &[sources[0], sources[1]]).map(Some);
            }
            (Op::Shape { .. }, [_]) if matches!(source, Op::Cast(_) | Op::Dequantize) => Some((op.clone(), sources[0])),
            (Op::MatMul, &[a, b])
                if is_constant && self.rank(a) == Some(2) && !self.is_constant(b) && self.rank(b) >= Some(2) =>
            {
                let sides = [self.view(View::TransposeMatrices, b)?, self.view(View::TransposeMatrices, a)?];
                Some((Op::View(View::TransposeMatrices), self.add(Op::MatMul, &sides)?))
            }
            (Op::Arithmetic(Mul), &[a, b]) if self.kind(a) == Type::F32 => {
                let norm = |x, factor| self.norm(x, self.step_of(self.reciprocal_of(factor)?, Step::Sqrt)?);
                norm(a, b).or_else(|| norm(b, a)).or_else(|| self.activation([a, b], false))
            }
            (Op::Arithmetic(Div), &[a, b]) if self.kind(a) == Type::F32 => self
                .step_of(b, Step::Sqrt)
                .and_then(|radicand| self.norm(a, radicand))
                .or_else(|| self.activation([a, b], true)),
            (&Op::Step(step @ (Step::Sqrt | Step::Log)), _) => self.whole_reduction(step, x),
            (Op::Where, &[condition, a, b]) => self.safe_softmax(condition, a, b),
            _ => None,
        };
        match replacement {
            Some((op, input)) => self.add(op, &[input]).map(Some),
            None => self.on_lengths(op, inputs),
        }
    }

    /// The 16-bit floats that an `f32` value was cast from.
    pub(crate) fn widened(&self, value: Value) -> Option<Value> {
        let (Op::Cast(Type::F32), &[narrow]) = self.producer(value) else { return None };
        self.kind(narrow).is_half().then_some(narrow)
    }

    /// Its value, if it is a constant of no axes.
    pub(crate) fn number(&self, value: Value) -> Option<f32> {
        self.tensor(value).filter(|tensor| tensor.rank() == 0)?.single()
    }

    pub(crate) fn sides_of(&self, value: Value, arithmetic: Arithmetic) -> Option<[Value; 2]> {
        let (Op::Arithmetic(own), &[a, b]) = self.producer(value) else { return None };
        (*own == arithmetic).then_some([a, b])
    }

    /// The input of a step that has no parameters.
    fn step_of(&self, value: Value, step: Step<'_>) -> Option<Value> {
        let (Op::Step(own), &[x]) = self.producer(value) else { return None };
        (own.operation() == step.operation()).then_some(x)
    }

    /// The sides of commutative arithmetic, if one is a number.
    fn with_number(&self, value: Value, arithmetic: Arithmetic) -> Option<(Value, f32)> {
        let [a, b] = self.sides_of(value, arithmetic)?;
        self.number(b).map(|number| (a, number)).or_else(|| Some((b, self.number(a)?)))
    }

    fn reciprocal_of(&self, value: Value) -> Option<Value> {
        self.sides_of(value, Div).filter(|&[one, _]| self.number(one) == Some(1.0)).map(|[_, divisor]| divisor)
    }

    fn mean_of(&self, value: Value) -> Option<(&Axes, Value)> {
        let (Op::Reduce { axes, reduction: Reduction::Mean, keeps_axes: true }, &[x]) = self.producer(value) else {
            return None;
        };
        Some((axes, x))
    }

    /// The root of a sum of squares and the logarithm of a sum of exponentials, which overflow where spelled out.
    fn whole_reduction(&self, step: Step<'_>, sum: Value) -> Option<Replacement> {
        let (&Op::Reduce { ref axes, reduction: Reduction::Sum, keeps_axes }, &[terms]) = self.producer(sum) else {
            return None;
        };
        let (reduction, x) = match step {
            Step::Sqrt => (Reduction::L2, self.sides_of(terms, Mul).filter(|[a, b]| a == b)?[0]),
            _ => (Reduction::LogSumExp, self.step_of(terms, Step::Exp)?),
        };
        Some((Op::Reduce { axes: axes.clone(), reduction, keeps_axes }, x))
    }

    /// `x` over the square root of `radicand`, if that is its mean square and an epsilon.
    fn norm(&self, x: Value, radicand: Value) -> Option<Replacement> {
        let (mean_square, epsilon) = self.with_number(radicand, Add).filter(|&(_, epsilon)| epsilon >= 0.0)?;
        let (axes, squares) = self.mean_of(mean_square)?;
        let whole = self.sides_of(x, Sub).filter(|&[whole, mean]| self.mean_of(mean) == Some((axes, whole)));
        let norm = Op::Norm { axes: axes.clone(), epsilon, subtracts_mean: whole.is_some() };
        (self.sides_of(squares, Mul) == Some([x, x])).then(|| (norm, whole.map_or(x, |[whole, _]| whole)))
    }

    /// Each of these activations is a polynomial in `x` and a gate, whose argument is a polynomial in `x`.
    fn activation(&self, inputs: [Value; 2], is_quotient: bool) -> Option<Replacement> {
        const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        const PLAIN: &[Term] = &[(1.0, [1, 0])];
        const GATED: &[Term] = &[(1.0, [1, 1])];
        const HALF_GATED: &[Term] = &[(0.5, [1, 0]), (0.5, [1, 1])];
        self.ingredients(&inputs).into_iter().find_map(|gate| {
            let (step, argument, inner, outer): (_, _, &[Term], _) = match self.producer(gate) {
                (Op::Step(Step::Erf), &[x]) => (Step::Gelu, x, &[(FRAC_1_SQRT_2, [1, 0])], HALF_GATED),
                (Op::Step(Step::Tanh), &[x]) => {
                    (Step::GeluTanh, x, &[(SQRT_2_OVER_PI, [1, 0]), (SQRT_2_OVER_PI * 0.044715, [3, 0])], HALF_GATED)
                }
                (Op::Step(Step::Sigmoid), &[x]) => (Step::Silu, x, PLAIN, GATED),
                (&Op::Step(Step::HardSigmoid { alpha, beta: 0.5 }), &[x]) if (6.0 * alpha - 1.0).abs() < 1e-6 => {
                    (Step::HardSwish, x, PLAIN, GATED)
                }
                _ => {
                    let (capped, _) = self.with_number(gate, Max).filter(|&(_, low)| low == 0.0)?;
                    let (x, _) = self.with_number(capped, Min).filter(|&(_, high)| high == 1.0)?;
                    (Step::HardSwish, x, &[(1.0 / 6.0, [1, 0]), (0.5, [0, 0])], GATED)
                }
            };
            let fits = |&x: &Value| {
                self.is_polynomial(argument, x, inner) && self.product_is(inputs, is_quotient, [x, gate], outer)
            };
            self.ingredients(&[argument]).into_iter().find(fits).map(|x| (Op::Step(step), x))
        })
    }

    /// The input of a slice with a step of 1 along the last axis alone, its start and its end.
    fn last_axis_slice(&self, value: Value) -> Option<[Value; 3]> {
        let (Op::Slice, &[x, start, end, axes, steps]) = self.producer(value) else { return None };
        let is_plain = steps.present().is_none() || self.only_integer(steps) == Some(1);
        (is_plain && self.is_last_axis(x, self.only_integer(axes)?)).then_some([x, start, end])
    }

    fn only_integer(&self, list: Value) -> Option<i64> {
        self.tensor(list).filter(|list| list.len() == 1)?.integer()
    }

    fn is_last_axis(&self, x: Value, axis: i64) -> bool {
        axis == -1 || self.rank(x).is_some_and(|rank| axis + 1 == rank as i64)
    }

    /// The inputs of [`Op::RotateHalves`], if these are its two terms.
    fn rotation(&self, plain: Value, swapped: Value) -> Option<[Value; 4]> {
        let ([x, cos], [halves, sin]) = (self.sides_of(plain, Mul)?, self.sides_of(swapped, Mul)?);
        let (&Op::Concat(axis), &[negated, first]) = self.producer(halves) else { return None };
        let (second, _) = self.with_number(negated, Mul).filter(|&(_, factor)| factor == -1.0)?;
        let ([of_first, start, middle], [of_second, rest, end]) =
            (self.last_axis_slice(first)?, self.last_axis_slice(second)?);
        let covers = self.only_integer(start)? == 0 && rest == middle && self.only_integer(end)? >= i32::MAX.into();
        let is_rotation = covers && [of_first, of_second] == [x; 2] && self.is_last_axis(x, axis);
        (is_rotation && self.kind(x) == Type::F32).then_some([x, cos, sin, middle])
    }

    /// `Where(IsNaN(p), 0, p)` after a softmax.
    fn safe_softmax(&self, condition: Value, fill: Value, weights: Value) -> Option<Replacement> {
        let (Op::Softmax { axes, is_log: false, .. }, &[scores]) = self.producer(weights) else { return None };
        let is_guard = matches!(self.producer(condition), (Op::Function(Function::IsNan), &[own]) if own == weights);
        let is_zero =
            |fill: &crate::Tensor| fill.single() == Some(0.0) && fill.rank() <= self.rank(weights).unwrap_or(1);
        (is_guard && self.tensor(fill).is_some_and(is_zero))
            .then(|| (Op::Softmax { axes: axes.clone(), is_log: false, is_safe: true }, scores))
    }
}
