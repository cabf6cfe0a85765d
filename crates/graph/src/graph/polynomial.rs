//! Small polynomials, which let one rule match all the ways in which exporters order an activation's arithmetic.

use super::{Graph, Value};
use crate::operators::Arithmetic::{Add, Div, Mul};

/// No activation is spelled with longer chains of nodes.
const MAX_DEPTH: usize = 6;
/// Exporters round their coefficients to `f32`, from as few as six digits.
const TOLERANCE: f32 = 2e-6;
/// A model in 16 bits rounds them much further, and each of its own steps too.
const HALF_TOLERANCE: f32 = 1e-3;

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
        sides: [Value; 2],
        is_quotient: bool,
        variables: [Value; 2],
        terms: &[Term],
    ) -> bool {
        self.product_terms(sides, is_quotient, variables, MAX_DEPTH).is_some_and(|own| self.are_same(&own, terms))
    }

    /// Whether a value is just these terms in `x`.
    pub(super) fn is_polynomial(&self, value: Value, x: Value, terms: &[Term]) -> bool {
        self.terms(value, [x, x], MAX_DEPTH).is_some_and(|own| self.are_same(&own, terms))
    }

    /// The values from which these are made by sums and products, nearest first.
    pub(super) fn ingredients(&self, values: &[Value]) -> Vec<Value> {
        let (mut all, mut start) = (values.to_vec(), 0);
        for _ in 0..MAX_DEPTH {
            for index in std::mem::replace(&mut start, all.len())..all.len() {
                let sides = [Add, Mul, Div].into_iter().find_map(|arithmetic| self.sides_of(all[index], arithmetic));
                for side in sides.into_iter().flatten() {
                    if !all.contains(&side) && !self.is_constant(side) {
                        all.push(side);
                    }
                }
            }
        }
        all
    }

    fn product_terms(
        &self,
        [a, b]: [Value; 2],
        is_quotient: bool,
        variables: [Value; 2],
        depth: usize,
    ) -> Option<Vec<Term>> {
        let right =
            if is_quotient { vec![(self.number(b)?.recip(), [0, 0])] } else { self.terms(b, variables, depth)? };
        Some(product(&self.terms(a, variables, depth)?, &right))
    }

    fn terms(&self, value: Value, variables: [Value; 2], depth: usize) -> Option<Vec<Term>> {
        const MAX_TERMS: usize = 3;
        if let Some(variable) = variables.iter().position(|&variable| variable == value) {
            return Some(vec![(1.0, [[1, 0], [0, 1]][variable])]);
        }
        if let Some(constant) = self.number(value) {
            return Some(vec![(constant, [0, 0])]);
        }
        let depth = depth.checked_sub(1)?;
        let terms = if let Some([a, b]) = self.sides_of(value, Add) {
            [self.terms(a, variables, depth)?, self.terms(b, variables, depth)?].concat()
        } else {
            let quotient = self.sides_of(value, Div);
            self.product_terms(quotient.or(self.sides_of(value, Mul))?, quotient.is_some(), variables, depth)?
        };
        (terms.len() <= MAX_TERMS && terms.iter().all(|(_, powers)| powers.iter().all(|&power| power <= 3)))
            .then_some(terms)
    }

    fn are_same(&self, own: &[Term], expected: &[Term]) -> bool {
        let tolerance = if self.is_in_halves { HALF_TOLERANCE } else { TOLERANCE };
        let is_in_own = |(value, powers): &Term| {
            own.iter().any(|(own, own_powers)| own_powers == powers && (own - value).abs() <= tolerance * value.abs())
        };
        own.len() == expected.len() && expected.iter().all(is_in_own)
    }
}
