//! Small polynomials, which let one rule match all the ways in which exporters order an activation's arithmetic.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::math;

use super::Graph;

/// No activation is spelled with longer chains of nodes.
const MAX_DEPTH: usize = 5;
/// Exporters round their coefficients to `f32`, from as few as six digits.
const TOLERANCE: f32 = 2e-6;

/// A coefficient, and the power of each variable.
pub type Term = (f32, [u8; 2]);

fn product(a: &[Term], b: &[Term]) -> Vec<Term> {
    let times = |&(a, [p, q]): &Term| b.iter().map(move |&(b, [r, s])| (a * b, [p + r, q + s]));
    a.iter().flat_map(times).collect()
}

impl Graph {
    /// Whether a node that multiplies or divides these two, as `is_quotient` says, gives just these terms.
    pub(super) fn product_is(
        &self,
        inputs: &[OutletId],
        is_quotient: bool,
        variables: [OutletId; 2],
        terms: &[Term],
    ) -> bool {
        self.product_terms(inputs, is_quotient, variables, MAX_DEPTH).is_some_and(|own| are_same(&own, terms))
    }

    /// Whether a value is just these terms in `x`.
    pub(super) fn is_polynomial(&self, value: OutletId, x: OutletId, terms: &[Term]) -> bool {
        self.terms(value, [x, x], MAX_DEPTH).is_some_and(|own| are_same(&own, terms))
    }

    /// The values from which this one is made by sums, products and powers, nearest first.
    pub(super) fn ingredients(&self, values: &[OutletId]) -> Vec<OutletId> {
        let (mut all, mut start) = (values.to_vec(), 0);
        for _ in 0..MAX_DEPTH {
            let level = std::mem::replace(&mut start, all.len())..all.len();
            for index in level {
                let value = all[index];
                let sum = self.binary_of::<math::Add>(value);
                let operands = sum.or(self.binary_of::<math::Mul>(value)).or(self.binary_of::<math::Div>(value));
                let power = self.power_of(value).map(|(base, _)| base);
                for operand in operands.into_iter().flatten().chain(power) {
                    if !all.contains(&operand) && self.fact(operand).konst.is_none() {
                        all.push(operand);
                    }
                }
            }
        }
        all
    }

    fn power_of(&self, value: OutletId) -> Option<(OutletId, usize)> {
        let cube = self.unary_with::<math::PowConst>(value).filter(|(power, _)| power.exponent == 3.0);
        self.unary_of::<math::Square>(value).map(|base| (base, 2)).or(cube.map(|(_, base)| (base, 3)))
    }

    fn product_terms(
        &self,
        inputs: &[OutletId],
        is_quotient: bool,
        variables: [OutletId; 2],
        depth: usize,
    ) -> Option<Vec<Term>> {
        let right = match is_quotient {
            true => vec![(self.scalar(inputs[1])?.recip(), [0, 0])],
            false => self.terms(inputs[1], variables, depth)?,
        };
        Some(product(&self.terms(inputs[0], variables, depth)?, &right))
    }

    fn terms(&self, value: OutletId, variables: [OutletId; 2], depth: usize) -> Option<Vec<Term>> {
        const MAX_TERMS: usize = 3;
        if let Some(variable) = variables.iter().position(|&variable| variable == value) {
            return Some(vec![(1.0, [[1, 0], [0, 1]][variable])]);
        }
        if let Some(constant) = self.scalar(value) {
            return Some(vec![(constant, [0, 0])]);
        }
        let depth = depth.checked_sub(1)?;
        let terms = if let Some([a, b]) = self.binary_of::<math::Add>(value) {
            [self.terms(a, variables, depth)?, self.terms(b, variables, depth)?].concat()
        } else if let Some((base, power)) = self.power_of(value) {
            let base = self.terms(base, variables, depth)?;
            (1..power).fold(base.clone(), |all, _| product(&all, &base))
        } else {
            let quotient = self.binary_of::<math::Div>(value);
            self.product_terms(&quotient.or(self.binary_of::<math::Mul>(value))?, quotient.is_some(), variables, depth)?
        };
        (terms.len() <= MAX_TERMS && terms.iter().all(|(_, powers)| powers.iter().all(|&power| power <= 3)))
            .then_some(terms)
    }
}

fn are_same(own: &[Term], expected: &[Term]) -> bool {
    let is_in_own = |(value, powers): &Term| {
        own.iter().any(|(own, own_powers)| own_powers == powers && (own - value).abs() <= TOLERANCE * value.abs())
    };
    own.len() == expected.len() && expected.iter().all(is_in_own)
}
