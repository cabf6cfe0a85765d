//! Exporters build each shape from a dozen nodes that pick lengths and join them. Here that is one node.

use anyhow::Result;

use super::{Graph, Value};
use crate::operators::{Arithmetic, Call, Comparison, Context, Inputs, Length, Op, axes_between};
use crate::tensor::{Dims, Tensor, Type};

/// A longer list is no shape.
const MAX_LENGTHS: usize = 16;

/// Lengths whose sources are values, and the dimensions of the tensor that lists them.
type List = (Vec<Length<Value>>, Dims);

impl Graph {
    fn as_lengths(&self, value: Value) -> Option<List> {
        match self.producer(value) {
            (Op::Constant(own), _) if own.kind() == Type::I64 && own.len() <= MAX_LENGTHS => {
                Some((own.numbers::<i64>().ok()?.into_iter().map(Length::Number).collect(), own.dims().into()))
            }
            (Op::Lengths { lengths, dims }, sources) => {
                Some((lengths.iter().map(|length| length.with_source(|slot| sources[slot])).collect(), dims[..].into()))
            }
            _ => None,
        }
    }

    fn add_lengths(&mut self, (lengths, dims): List) -> Result<Value> {
        let mut sources = Vec::new();
        let mut slot = |source: Value| {
            sources.extend((!sources.contains(&source)).then_some(source));
            sources.iter().take_while(|&&own| own != source).count()
        };
        let op = Op::Lengths {
            lengths: lengths.iter().map(|length| length.with_source(&mut slot)).collect(),
            dims: dims.to_vec(),
        };
        if sources.is_empty() {
            self.run_on_constants(&op, &[]).map(|mut own| self.constant(own.remove(0)))
        } else {
            self.add(op, &sources)
        }
    }

    pub(super) fn on_lengths(&mut self, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
        if let (Op::Compare(Comparison::Equal), Some(answers)) = (op, self.compared(inputs)) {
            return Ok(Some(self.constant(answers?.reinterpreted(Type::Bool))));
        }
        self.picked(op, inputs).or_else(|| self.multiple(op, inputs)).map(|list| self.add_lengths(list)).transpose()
    }

    /// Lengths times a positive number, or over one, as for half a head or for repeated heads.
    fn multiple(&self, op: &Op, inputs: &[Value]) -> Option<List> {
        let (&Op::Arithmetic(arithmetic), &[list, number]) = (op, inputs) else { return None };
        let ((lengths, dims), (numbers, _)) = (self.as_lengths(list)?, self.as_lengths(number)?);
        let (&[Length::Number(number @ 1..)], true) = (&numbers[..], self.rank(number)? <= dims.len()) else {
            return None;
        };
        let scaled = |length| match (length, arithmetic) {
            (Length::Of(source, axis, [1, 1]), Arithmetic::Mul) => Some(Length::Of(source, axis, [number, 1])),
            (Length::Of(source, axis, [factor, 1]), Arithmetic::Div) => {
                Some(Length::Of(source, axis, [factor, number]))
            }
            _ => None,
        };
        Some((lengths.into_iter().map(scaled).collect::<Option<_>>()?, dims))
    }

    /// Exporters compare a shape with -1, to tell which lengths are to be kept.
    fn compared(&self, inputs: &[Value]) -> Option<Result<Tensor>> {
        let ((lengths, dims), other) = (self.as_lengths(inputs[0])?, self.tensor(*inputs.get(1)?)?);
        let numbers = other
            .numbers::<i64>()
            .ok()
            .filter(|numbers| other.dims() == &dims[..] && numbers.iter().all(|&own| own < 0))?;
        let equal = |(length, number): (&Length<Value>, i64)| u8::from(*length == Length::Number(number));
        Some(Tensor::new(&dims, &Vec::from_iter(lengths.iter().zip(numbers).map(equal))))
    }

    /// A node that only moves lengths is run on their places in a table.
    fn picked(&self, op: &Op, inputs: &[Value]) -> Option<List> {
        let moved = match *op {
            Op::Shape { start, end } if inputs.len() == 1 => {
                // Only the rank is trusted. ONNX infers lengths that no runtime gives, as after pooling with `ceil_mode`.
                let lengths = Vec::from_iter(
                    axes_between(start, end, self.rank(inputs[0])?).map(|axis| Length::Of(inputs[0], axis, [1, 1])),
                );
                return Some((lengths.clone(), Dims::from_slice(&[lengths.len()])));
            }
            Op::View(_) | Op::Slice | Op::Gather(_) => 0..1,
            Op::Concat(_) => 0..inputs.len(),
            Op::Where => 1..3,
            _ => return None,
        };
        let (mut table, mut tensors) = (Vec::new(), Vec::new());
        for (slot, &input) in inputs.iter().enumerate() {
            tensors.push(match input.present() {
                Some(_) if moved.contains(&slot) => {
                    let (lengths, dims) = self.as_lengths(input)?;
                    let places = Vec::from_iter((table.len() as i64..).take(lengths.len()));
                    table.extend(lengths);
                    Some(Tensor::new(&dims, &places).ok()?)
                }
                Some(_) => Some(self.tensor(input)?.clone()),
                None => None,
            });
        }
        let tensors: Inputs<'_> = tensors.iter().map(Option::as_ref).collect();
        let places =
            op.run(Call::new(&Context::detached(), &tensors)).ok()?.pop().filter(|own| own.len() <= MAX_LENGTHS)?;
        Some((
            places.numbers::<i64>().ok()?.into_iter().map(|place| table[place as usize]).collect(),
            places.dims().into(),
        ))
    }
}
