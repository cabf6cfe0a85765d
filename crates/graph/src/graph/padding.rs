//! Exports of TensorFlow's models pad each image in a node of its own. A convolution does that for nothing.

use anyhow::Result;

use super::{Graph, Value};
use crate::operators::{Convolution, Op};

impl Graph {
    /// The input of a node that pads all axes by constant widths, those widths, and the value.
    fn padded(&self, op: &Op, inputs: &[Value]) -> Option<(Value, Vec<i64>, f32)> {
        let (Op::Pad, &[x, widths, value, Value::ABSENT]) = (op, inputs) else { return None };
        Some((x, self.tensor(widths)?.numbers::<i64>().ok()?, self.number(value)?))
    }

    pub(super) fn on_padding(&mut self, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
        if let Some((x, widths, _)) = self.padded(op, inputs) {
            return Ok(widths.iter().all(|&width| width == 0).then_some(x));
        }
        let Some((convolution, x)) = self.padded_convolution(op, inputs) else { return Ok(None) };
        self.add(Op::Conv(convolution), &[&[x], &inputs[1..]].concat()).map(Some)
    }

    /// A convolution that itself adds the zeros round its input, and the input without them.
    fn padded_convolution(&self, op: &Op, inputs: &[Value]) -> Option<(Convolution, Value)> {
        let Op::Conv(convolution @ Convolution { window, output_padding: None, .. }) = op else { return None };
        let (source, sources) = self.producer(inputs[0]);
        let (x, widths, value) = self.padded(source, sources)?;
        let widths = widths.into_iter().map(|width| width.try_into().ok()).collect::<Option<Vec<usize>>>()?;
        let zero = inputs.get(2).map_or(Some(0.0), |&zero_point| self.number(zero_point))?;
        let ([0, 0, before @ ..], [0, 0, after @ ..]) = widths.split_at(widths.len() / 2) else { return None };
        if value != zero || Some(before.len() + 2) != self.rank(inputs[1]) || before.len() != after.len() {
            return None;
        }
        let sum = |own: [usize; 2], more: &[usize]| {
            Vec::from_iter(own[2 - more.len()..].iter().zip(more).map(|(own, more)| own.saturating_add(*more)))
        };
        let [own_before, own_after] = window.fixed_padding()?;
        let window = window.padding(&sum(own_before, before), &sum(own_after, after));
        Some((Convolution { window, ..convolution.clone() }, x))
    }
}
