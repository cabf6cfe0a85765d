//! Any `EinSum` as sums, elementwise products and matrix products. tract's optimiser never returns from some others.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::einsum::EinSum;
use tract_onnx::tract_core::ops::math;
use tract_onnx::tract_core::ops::nn::{Reduce, Reducer};

use super::Graph;

/// A value, and the letter of each of its axes.
type Operand = (OutletId, Vec<char>);

impl Graph {
    /// Nothing if it is one matrix product already, or takes a diagonal.
    pub(super) fn decompose(&mut self, op: &EinSum, inputs: &[OutletId]) -> TractResult<Option<OutletId>> {
        let is_plain = |&input: &OutletId| self.fact(input).is_plain() && self.fact(input).datum_type == op.out_dt;
        rule_if!(!op.quantized && inputs.iter().all(is_plain));
        rule_if!(op.axes.iter_all_axes().all(|axis| axis.inputs.iter().all(|places| places.len() <= 1)));
        let (letters, output) = op.axes.to_strs();
        let output: Vec<_> = output[0].chars().collect();
        let operands: Vec<Operand> =
            inputs.iter().zip(letters).map(|(&input, own)| (input, own.chars().collect())).collect();
        if let [a, b] = &operands[..] {
            let is_lone =
                |own, other| self.long_axes(own).any(|letter| !output.contains(&letter) && !self.has(other, letter));
            if !is_lone(a, b) && !is_lone(b, a) && self.is_matrix_product(a, b, &output) {
                return Ok(None);
            }
        }

        let mut total = operands[0].clone();
        for (index, next) in operands.iter().enumerate().skip(1) {
            let later = operands[index + 1..].iter().flat_map(|(_, letters)| letters);
            let needed: Vec<_> = output.iter().chain(later).copied().collect();
            let [a, b] = [(&total, next), (next, &total)].map(|(own, other)| {
                let kept: Vec<_> = needed.iter().copied().chain(self.long_axes(other)).collect();
                self.summed(own, &kept)
            });
            total = self.contract(&a?, &b?, &needed)?;
        }
        let total = self.summed(&total, &output)?;
        self.arranged(&total, &output).map(Some)
    }

    fn long_axes<'a>(&'a self, (value, letters): &'a Operand) -> impl Iterator<Item = char> + 'a {
        letters.iter().zip(self.fact(*value).shape.iter()).filter(|(_, len)| !len.is_one()).map(|(&letter, _)| letter)
    }

    fn has(&self, operand: &Operand, letter: char) -> bool {
        self.long_axes(operand).any(|own| own == letter)
    }

    /// Whether they share an axis that is summed, and one of them has an axis to itself.
    fn is_matrix_product(&self, a: &Operand, b: &Operand, kept: &[char]) -> bool {
        let has_own = |own, other| self.long_axes(own).any(|letter| !self.has(other, letter));
        self.long_axes(a).any(|letter| self.has(b, letter) && !kept.contains(&letter))
            && (has_own(a, b) || has_own(b, a))
    }

    /// The sum over all other axes than these, which are left with a length of 1.
    fn summed(&mut self, operand: &Operand, kept: &[char]) -> TractResult<Operand> {
        let (value, letters) = operand;
        let is_summed = |&axis: &usize| self.has(operand, letters[axis]) && !kept.contains(&letters[axis]);
        let axes: TVec<_> = (0..letters.len()).filter(is_summed).collect();
        if axes.is_empty() {
            return Ok(operand.clone());
        }
        Ok((self.add(Reduce { axes, reducer: Reducer::Sum }, &[*value])?, letters.clone()))
    }

    /// A product that still has the needed axes.
    fn contract(&mut self, a: &Operand, b: &Operand, needed: &[char]) -> TractResult<Operand> {
        let mut letters: Vec<_> =
            a.1.iter().chain(b.1.iter().filter(|letter| !a.1.contains(letter))).copied().collect();
        if !self.is_matrix_product(a, b, needed) {
            let (a, b) = (self.arranged(a, &letters)?, self.arranged(b, &letters)?);
            return Ok((self.binary(math::Mul, a, b)?, letters));
        }
        letters.retain(|letter| needed.contains(letter));
        let axes = AxesMapping::from_strs(&[&a.1, &b.1].map(String::from_iter), &[String::from_iter(&letters)])?;
        Ok((self.add(EinSum::with_default_compute(axes, self.fact(a.0).datum_type), &[a.0, b.0])?, letters))
    }

    /// The same value with these axes. Those that it gains or loses have a length of 1.
    fn arranged(&mut self, operand: &Operand, wanted: &[char]) -> TractResult<OutletId> {
        let (mut value, mut letters) = operand.clone();
        let shape = self.shape(value);
        let len =
            |letter| letters.iter().position(|own| own == letter).map_or(TDim::Val(1), |axis| shape[axis].clone());
        let shape: TVec<_> = wanted.iter().map(len).collect();
        for (to, letter) in wanted.iter().filter(|letter| operand.1.contains(letter)).enumerate() {
            if let Some(from) = letters.iter().position(|own| own == letter).filter(|&from| from != to) {
                value = self.add(AxisOp::Move(from, to), &[value])?;
                letters[to..=from].rotate_right(1);
            }
        }
        self.reshape(value, &shape)
    }
}
