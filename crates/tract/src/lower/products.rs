//! An `EinSum` of two sides, as a matrix product between views.

use millstone_graph::{Op, Value, View};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::einsum::EinSum;

use super::nodes::Translation;

/// An axis longer than 1, and its place on each side that has it at that length, and in the output.
#[derive(Clone)]
struct Label {
    places: [Option<usize>; 3],
    len: TDim,
}

fn product(labels: &[Label]) -> TDim {
    labels.iter().map(|label| &label.len).product()
}

/// Whether it is NumPy's `matmul`, of matrices or batches.
fn is_plain(op: &EinSum) -> bool {
    let (inputs, outputs) = op.axes.to_strs();
    let [a, b, c] = [&inputs[0], &inputs[1], &outputs[0]].map(|letters| letters.as_bytes().split_last_chunk());
    let (Some((left, [m, k])), Some((right, [depth, n])), Some((batch, matrix))) = (a, b, c) else { return false };
    let are_distinct = op.axes.iter_all_axes().all(|axis| axis.inputs.iter().all(|places| places.len() <= 1));
    are_distinct
        && k == depth
        && *matrix == [*m, *n]
        && batch.ends_with(left)
        && batch.ends_with(right)
        && !batch.contains(k)
}

impl Translation<'_> {
    pub fn einsum(&mut self, op: &EinSum, node: &TypedNode, inputs: &[Value]) -> TractResult<Value> {
        ensure!(inputs.len() == if op.quantized { 9 } else { 2 }, "it has not two sides");
        let facts = self.model.node_input_facts(node.id)?;
        let are_weights = [0, 1].map(|side| self.source.is_constant[node.inputs[side].node]);
        let (shapes, output) = ([&facts[0].shape, &facts[1].shape], &node.outputs[0].fact.shape);
        let has_same_depth = is_plain(op) && shapes[0].last() == shapes[1].iter().nth_back(1);
        if has_same_depth && output.rank() == shapes[0].rank().max(shapes[1].rank()) {
            let (mut sides, (batch, matrix)) = ([inputs[0], inputs[1]], shapes[1].split_at(shapes[1].rank() - 2));
            if are_weights[1] && batch.iter().all(TDim::is_one) && shapes[0].rank() >= shapes[1].rank() {
                sides[1] = self.reshape(sides[1], matrix)?;
            }
            if op.quantized {
                return self.integers(op, &facts, sides, &inputs[3..]);
            }
            if !are_weights[0] && (!are_weights[1] || batch.iter().all(TDim::is_one)) {
                return self.graph.add(Op::MatMul, &sides);
            }
        }
        ensure!(!op.quantized, "it is no plain product of bytes");

        let (mut batch, mut depth, mut own) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
        for axis in op.axes.iter_all_axes() {
            ensure!(axis.inputs.iter().chain(&axis.outputs).all(|places| places.len() <= 1), "it takes a diagonal");
            let place = |side: usize| axis.inputs[side].first().copied().filter(|&at| !shapes[side][at].is_one());
            let places = [place(0), place(1), axis.outputs[0].first().copied()];
            let (list, len) = match ([0, 1].map(|side| places[side].map(|at| &shapes[side][at])), places[2]) {
                ([None, None], _) => continue,
                ([Some(left), Some(right)], Some(_)) if left == right => (&mut batch, left),
                ([Some(left), Some(right)], None) if left == right => (&mut depth, left),
                ([Some(len), None], Some(_)) => (&mut own[0], len),
                ([None, Some(len)], Some(_)) => (&mut own[1], len),
                _ => bail!("it sums over an axis of one side"),
            };
            list.push(Label { places, len: len.clone() });
        }
        // Weights go on the right, where they are packed.
        let [left, right] = if are_weights == [true, false] { [1, 0] } else { [0, 1] };
        for (labels, side) in
            [&mut batch, &mut depth].into_iter().map(|labels| (labels, left)).chain(own.iter_mut().zip(0..))
        {
            labels.sort_by_key(|label| label.places[side]);
        }
        let mut side = |side: usize, matrix: [&[Label]; 2]| {
            let order = Vec::from_iter(
                [&batch, matrix[0], matrix[1]].into_iter().flatten().filter_map(|label| label.places[side]),
            );
            let x = self.in_order(inputs[side], shapes[side].rank(), order)?;
            self.reshape(x, &Vec::from_iter(batch.iter().map(|label| label.len.clone()).chain(matrix.map(product))))
        };
        let sides = [side(left, [&own[left], &depth])?, side(right, [&depth, &own[right]])?];
        let (y, labels) = (self.graph.add(Op::MatMul, &sides)?, [&batch[..], &own[left], &own[right]].concat());
        let mut order = Vec::from_iter(0..labels.len());
        order.sort_by_key(|&label| labels[label].places[2]);
        let y = if order.is_sorted() {
            y
        } else {
            self.reshape(y, &Vec::from_iter(labels.iter().map(|label| label.len.clone())))?
        };
        let y = self.in_order(y, labels.len(), order)?;
        self.reshape(y, output)
    }

    /// With these axes in this order, and then the others, which have a length of 1.
    fn in_order(&mut self, x: Value, rank: usize, order: Vec<usize>) -> TractResult<Value> {
        if order.is_sorted() {
            return Ok(x);
        }
        let all = order.iter().copied().chain((0..rank).filter(|axis| !order.contains(axis))).collect();
        self.graph.view(View::Transpose(all), x)
    }

    /// `MatMulInteger` and `QLinearMatMul`. After the sides come a bias, and each tensor's zero point and scale.
    fn integers(
        &mut self,
        op: &EinSum,
        facts: &[&TypedFact],
        [a, b]: [Value; 2],
        parameters: &[Value],
    ) -> TractResult<Value> {
        let number =
            |slot: usize| facts[slot].konst.as_ref().filter(|own| own.len() == 1)?.cast_to_scalar::<f32>().ok();
        let is_per_feature = |slot: usize| {
            let axis = op.axes.track_axis((InOut::In(slot), 0), InOut::In(1)).ok().flatten();
            matches!(slot, 5 | 6) && facts[slot].rank() == 1 && axis == Some(facts[1].rank() - 1)
        };
        ensure!(number(2) == Some(0.0), "it has a bias");
        let mut values = Vec::new();
        for (slot, &value) in (3..).zip(parameters) {
            let is_single = facts[slot].shape.volume().is_one();
            ensure!(is_single || is_per_feature(slot), "its scales or zero points vary along another axis");
            values.push(if is_single { self.graph.reshape(value, &[])? } else { value });
        }
        let sums = self.graph.add(Op::MatMulInteger, &[a, b, values[0], values[2]])?;
        if op.out_dt == DatumType::I32 {
            ensure!([4, 6, 7, 8].map(number) == [1.0, 1.0, 0.0, 1.0].map(Some), "its sums are scaled");
            return Ok(sums);
        }
        let kind = crate::operators::type_of(op.out_dt)?;
        let inputs = [self.graph.scaled(sums, values[1], values[3])?, values[5], self.graph.cast(values[4], kind)?];
        self.graph.add(Op::Quantize, &inputs)
    }
}
