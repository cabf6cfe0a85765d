//! Nodes whose values are known before a run: constants, and arithmetic on symbolic lengths.
//!
//! A value that holds lengths is a `Cast` of a constant of tract's `TDim` type, which a run evaluates if anything reads it.

use std::sync::Arc;

use tract_ndarray::{ArrayD, Axis, Zip};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::{Gather, MultiBroadcastTo, Pad, Slice, TypedConcat};
use tract_onnx::tract_core::ops::binary::TypedBinOp;
use tract_onnx::tract_core::ops::cast::{Cast, cast};
use tract_onnx::tract_core::ops::element_wise::ElementWiseOp;
use tract_onnx::tract_core::ops::identity::Identity;
use tract_onnx::tract_core::ops::logic::{self, Iff};
use tract_onnx::tract_core::ops::math;
use tract_onnx::tract_core::ops::nn::{Reduce, Reducer};

use super::assumptions::is_never_negative;
use super::{Graph, MAX_LENGTHS, Reshape, only_moves_data};
use crate::operators::{OnnxNode, Own, empty};

/// Larger constants are computed by the lowering, which frees each as soon as it is used.
pub const SMALL_BYTES: usize = 1 << 20;

/// A node's outputs on constant inputs, unless it has a state, needs symbols, or would give more than so many bytes.
pub fn evaluate(
    op: &dyn TypedOp,
    inputs: TVec<Arc<Tensor>>,
    outputs: &[TypedFact],
    max_bytes: usize,
) -> TractResult<Option<TVec<Arc<Tensor>>>> {
    let bytes = outputs.iter().map(|fact| fact.mem_size().as_usize()).sum::<Option<usize>>();
    // tract's reductions mishandle infinities, so ours run in their place.
    let is_trusted = !op.is::<Reduce>() || !inputs[0].datum_type().is_float();
    rule_if!(is_trusted && bytes.is_some_and(|bytes| bytes <= max_bytes) && outputs.iter().all(TypedFact::is_plain));
    match op.eval_out_of_plan(inputs.into_iter().map(IntoTValue::into_tvalue).collect()) {
        Err(error) if error.root_cause().is::<tract_data::TooEarly>() => Ok(None),
        outputs => Ok(outputs?.map(|outputs| outputs.into_iter().map(TValue::into_arc_tensor).collect())),
    }
}

fn holds_lengths(datum_type: DatumType) -> bool {
    matches!(datum_type, DatumType::I32 | DatumType::I64 | DatumType::TDim)
}

impl Graph {
    /// The elements of an integer value, if they are constants or symbolic lengths.
    pub fn lengths(&self, outlet: OutletId) -> Option<ArrayD<TDim>> {
        let source = self.producer::<Cast>(outlet).map_or(outlet, |(_, inputs)| inputs[0]);
        let tensor = self.fact(source).konst.as_ref().filter(|_| holds_lengths(self.fact(outlet).datum_type))?;
        let tensor = holds_lengths(tensor.datum_type()).then(|| tensor.cast_to::<TDim>())?;
        tensor.ok()?.into_owned().into_plain_array().ok()
    }

    /// A value of this integer type that holds these lengths.
    pub fn with_lengths(&mut self, lengths: impl IntoTensor, datum_type: DatumType) -> TractResult<OutletId> {
        let lengths = lengths.into_tensor();
        if let Ok(numbers) = lengths.cast_to::<i64>() {
            return self.constant(numbers.cast_to_dt(datum_type)?.into_owned());
        }
        let (fact, constant) = (datum_type.fact(lengths.shape()), self.constant(lengths)?);
        if datum_type == DatumType::TDim {
            return Ok(constant);
        }
        let key = (format!("{datum_type:?}"), tvec!(constant));
        if !self.known.contains_key(&key) {
            let outlet = self.push(Box::new(cast(datum_type)), &[constant], tvec!(fact))?[0];
            self.known.insert(key.clone(), outlet);
        }
        Ok(self.known[&key])
    }

    pub(super) fn fold(
        &mut self,
        op: &dyn TypedOp,
        inputs: &[OutletId],
        facts: &[TypedFact],
    ) -> TractResult<Option<TVec<OutletId>>> {
        let is_unchanged = |&input: &OutletId| {
            (self.fact(input).datum_type, &self.fact(input).shape) == (facts[0].datum_type, &facts[0].shape)
        };
        if only_changes_shape_or_type(op) && inputs.first().is_some_and(is_unchanged) {
            return Ok(Some(tvec!(inputs[0])));
        }
        let empty = |fact| empty(fact, &SymbolValues::default()).map(Arc::new);
        let is_symbolic = |tensor: &Arc<Tensor>| tensor.datum_type() == DatumType::TDim;
        let constant = |&input: &OutletId| {
            self.fact(input).konst.clone().filter(|tensor| tensor.is_plain_ram() && !is_symbolic(tensor))
        };
        let constants: Option<TVec<_>> = inputs.iter().map(constant).collect();
        let tensors = match (facts.iter().map(empty).collect(), constants.filter(|_| !inputs.is_empty())) {
            (Some(empties), _) => Some(empties),
            _ if self.holds_weights(op, inputs) => None,
            // A reshape only copies, and operators that need constant weights must see through it.
            (_, Some(inputs)) => {
                evaluate(op, inputs, facts, if op.is::<Reshape>() { usize::MAX } else { SMALL_BYTES })?
            }
            _ => return Ok(self.fold_lengths(op, inputs, &facts[0])?.map(|outlet| tvec!(outlet))),
        };
        tensors.map(|tensors| tensors.into_iter().map(|tensor| self.constant(tensor)).collect()).transpose()
    }

    /// Whether it widens weights, which are to be packed as they are stored.
    fn holds_weights(&self, op: &dyn TypedOp, inputs: &[OutletId]) -> bool {
        let are_halves =
            |fact: &TypedFact| fact.rank() > 1 && fact.datum_type.is_float() && fact.datum_type.size_of() == 2;
        op.is::<Cast>() && are_halves(self.fact(inputs[0])) || Own::operator_of(op).is_some_and(OnnxNode::holds_weights)
    }

    fn fold_lengths(
        &mut self,
        op: &dyn TypedOp,
        inputs: &[OutletId],
        output: &TypedFact,
    ) -> TractResult<Option<OutletId>> {
        let is_few = |fact: &TypedFact| fact.shape.volume().as_usize().is_some_and(|len| len <= MAX_LENGTHS);
        rule_if!(holds_lengths(output.datum_type) || output.datum_type == DatumType::Bool);
        rule_if!(is_few(output) && inputs.iter().all(|&input| is_few(self.fact(input))) && !inputs.is_empty());
        // An index or a condition must be a plain constant.
        let is_selector = |slot| op.is::<Gather>() && slot == 1 || op.is::<Iff>() && slot == 0;
        let argument = |(slot, &input): (usize, &OutletId)| match is_selector(slot) {
            true => self.fact(input).konst.clone(),
            false => self.lengths(input).map(ArrayD::into_arc_tensor),
        };
        rule_if_some!(arguments = inputs.iter().enumerate().map(argument).collect::<Option<TVec<_>>>());
        let array = |slot: usize| arguments[slot].to_plain_array_view::<TDim>();

        let lengths = if op.is::<Cast>() && holds_lengths(output.datum_type) {
            Some(array(0)?.to_owned())
        } else if op.is::<Iff>() {
            rule_if_some!(shape = output.shape.as_concrete());
            let (mut chosen, mask) = (ArrayD::from_elem(shape, TDim::Val(0)), arguments[0].to_plain_array_view()?);
            let all = Zip::from(&mut chosen).and_broadcast(mask).and_broadcast(array(1)?).and_broadcast(array(2)?);
            all.for_each(|chosen, &is_first: &bool, a, b| *chosen = if is_first { a } else { b }.clone());
            Some(chosen)
        } else if only_moves_data(op) {
            let moved = evaluate(op, arguments, std::slice::from_ref(output), usize::MAX)?;
            moved.map(|tensors| Tensor::clone(&tensors[0]).into_plain_array()).transpose()?
        } else if let Some(binary) = op.downcast_ref::<TypedBinOp>() {
            rule_if_some!(shape = output.shape.as_concrete());
            let (a, b) = (array(0)?, array(1)?);
            rule_if_let!((Some(a), Some(b)) = (a.broadcast(shape), b.broadcast(shape)));
            let values: Option<Vec<_>> = a.iter().zip(&b).map(|(a, b)| self.combine(binary, a, b)).collect();
            values.map(|values| ArrayD::from_shape_vec(shape, values)).transpose()?
        } else if op.downcast_ref::<ElementWiseOp>().is_some_and(|op| op.0.is::<math::Neg>()) {
            Some(array(0)?.mapv(|len| -len))
        } else if let Some(Reduce { axes, reducer: Reducer::Prod }) = op.downcast_ref() {
            let along =
                |all: ArrayD<TDim>, &axis| all.map_axis(Axis(axis), |row| row.iter().product()).insert_axis(Axis(axis));
            Some(axes.iter().fold(array(0)?.to_owned(), along))
        } else {
            None
        };
        lengths.map(|lengths| self.with_lengths(lengths, output.datum_type)).transpose()
    }

    /// A comparison gives 0 or 1. One that depends on the lengths is left to the run, so that one plan serves them all.
    fn combine(&mut self, TypedBinOp(op, _): &TypedBinOp, a: &TDim, b: &TDim) -> Option<TDim> {
        let at_least = |a: &TDim, b: &TDim| {
            let is_less = is_never_negative(&(b.clone() - a - 1));
            (is_less || is_never_negative(&(a.clone() - b))).then_some(TDim::Val((!is_less).into()))
        };
        match () {
            () if op.is::<math::Add>() => Some(a.clone() + b),
            () if op.is::<math::Sub>() => self.assumptions.difference(a, b),
            () if op.is::<math::Mul>() => Some(a.clone() * b),
            () if op.is::<math::Div>() => self.assumptions.quotient(a, b),
            () if op.is::<math::Rem>() => {
                let multiple = self.assumptions.quotient(a, b)? * b;
                self.assumptions.difference(a, &multiple)
            }
            () if op.is::<math::Min>() => Some(a.clone().mini(b.clone())),
            () if op.is::<math::Max>() => Some(a.clone().maxi(b.clone())),
            () if op.is::<logic::CompGTE>() => at_least(a, b),
            () if op.is::<logic::CompLTE>() => at_least(b, a),
            () if op.is::<logic::CompGT>() => at_least(a, &(b.clone() + 1)),
            () if op.is::<logic::CompLT>() => at_least(b, &(a.clone() + 1)),
            // Exporters compare shapes with -1, to tell which lengths are to be kept.
            () if op.is::<logic::CompEq>() => {
                (a == b || [a, b].contains(&&TDim::Val(-1)) || (a.clone() - b).as_i64().is_some())
                    .then(|| TDim::Val(self.assumptions.equal(a, b, false).into()))
            }
            () => None,
        }
    }
}

/// Whether it does nothing when its output has the type and the shape of its first input.
fn only_changes_shape_or_type(op: &dyn TypedOp) -> bool {
    op.is::<Identity>()
        || op.is::<Cast>()
        || op.is::<Reshape>()
        || op.is::<Slice>()
        || op.is::<Pad>()
        || op.is::<TypedConcat>()
        || op.is::<MultiBroadcastTo>()
}
