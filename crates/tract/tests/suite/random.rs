//! Seeded graphs of transposes, reshapes, products and broadcasts, in which any value may have several readers.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::{Slice, TypedConcat};
use tract_onnx::tract_core::ops::einsum::EinSum;
use tract_onnx::tract_core::ops::nn::{Reduce, Reducer, Softmax, SoftmaxKind};
use tract_onnx::tract_core::ops::{math, nn};

use crate::support::{assert_agree, random, transformed};

const GRAPHS: u64 = 300;
const MAX_RANK: usize = 5;

struct Growth {
    model: TypedModel,
    values: Vec<OutletId>,
    rng: Rng,
}

impl Growth {
    fn shape(&self, value: OutletId) -> TVec<TDim> {
        self.model.outlet_fact(value).unwrap().shape.to_tvec()
    }

    fn wire(&mut self, op: impl Into<Box<dyn TypedOp>>, inputs: &[OutletId]) -> OutletId {
        self.model.wire_node(format!("n{}", self.model.nodes.len()), op, inputs).unwrap()[0]
    }

    /// An earlier value, a constant or a new input.
    fn operand(&mut self, shape: TVec<TDim>) -> OutletId {
        let (name, fact) = (format!("n{}", self.model.nodes.len()), f32::fact(&shape));
        let earlier = self.values.iter().copied().find(|&value| self.shape(value) == shape);
        match (earlier.filter(|_| self.rng.bool()), fact.shape.as_concrete().filter(|_| self.rng.bool())) {
            (Some(value), _) => value,
            (_, Some(shape)) => self.model.add_const(name, random(DatumType::F32, shape, &mut self.rng)).unwrap(),
            _ => self.model.add_source(name, fact).unwrap(),
        }
    }

    /// Sums over one axis of `x`, and perhaps has another as a batch.
    fn product(&mut self, x: OutletId, depth: usize, batch: usize) -> OutletId {
        let shape = self.shape(x);
        let own: Vec<char> = ('a'..).take(shape.len()).collect();
        let mut other = vec![(own[depth], shape[depth].clone()), ('z', [4, 6][self.rng.usize(..2)].into())];
        other.extend((batch != depth && self.rng.bool()).then(|| (own[batch], shape[batch].clone())));
        let mut output = own.clone();
        output[depth] = 'z';
        self.rng.shuffle(&mut other);
        self.rng.shuffle(&mut output);
        let (labels, lens): (String, _) = other.into_iter().unzip();
        let axes = AxesMapping::from_strs(&[String::from_iter(own), labels], &[String::from_iter(output)]).unwrap();
        let other = self.operand(lens);
        self.wire(EinSum::with_default_compute(axes, DatumType::F32), &[x, other])
    }

    fn grow(&mut self, x: OutletId) -> Option<OutletId> {
        let shape = self.shape(x);
        let (axis, other) = (self.rng.usize(..shape.len()), self.rng.usize(..shape.len()));
        let half = shape[axis].as_i64().filter(|len| len % 2 == 0).map(|len| len / 2);
        Some(match self.rng.usize(..14) {
            0 | 1 if axis != other => self.wire(AxisOp::Move(axis, other), &[x]),
            2 if shape.len() > 2 => {
                let from = shape.get(axis..axis + 2)?;
                self.wire(AxisOp::Reshape(axis, from.into(), tvec!(from.iter().product())), &[x])
            }
            3 if shape.len() < MAX_RANK => {
                self.wire(AxisOp::Reshape(axis, tvec!(shape[axis].clone()), tvec!(2.into(), half?.into())), &[x])
            }
            4..=6 => self.product(x, axis, other),
            7..=9 => {
                let (is_whole, mut shape) = (self.rng.bool(), shape);
                shape.iter_mut().filter(|_| !is_whole && self.rng.bool()).for_each(|len| *len = 1.into());
                let mut inputs = [x, self.operand(shape)];
                self.rng.shuffle(&mut inputs);
                let op = [math::add, math::sub, math::mul, math::max][self.rng.usize(..4)];
                self.wire(op(), &inputs)
            }
            10 => self.wire(Softmax::new(tvec!(axis), None, SoftmaxKind::Softmax), &[x]),
            11 => {
                let op = [nn::sigmoid, math::cos][self.rng.usize(..2)];
                self.wire(op(), &[x])
            }
            12 if self.rng.bool() => self.wire(Reduce::new(tvec!(axis), Reducer::Mean), &[x]),
            13 if self.rng.bool() => self.wire(Slice::new(axis, 0, half?), &[x]),
            13 => {
                let other = self.operand(shape);
                self.wire(TypedConcat::new(axis), &[x, other])
            }
            _ => return None,
        })
    }
}

fn graph(seed: u64) -> TypedModel {
    let mut growth = Growth { model: TypedModel::default(), values: Vec::new(), rng: Rng::with_seed(seed) };
    let mut shape = [growth.model.sym("B").into(), growth.model.sym("S").into(), 4.into(), TDim::from(6)];
    growth.rng.shuffle(&mut shape);
    growth.values.push(growth.model.add_source("x", f32::fact(&shape[..3])).unwrap());
    while growth.values.len() < 10 {
        let grown = growth.grow(growth.values[growth.values.len() - 1]);
        growth.values.extend(grown);
    }
    let Growth { mut model, values, mut rng } = growth;
    let outputs = [values[9], values[rng.usize(1..9)]];
    model.select_output_outlets(&outputs[..rng.usize(1..=2)]).unwrap();
    model
}

#[test]
fn any_graph_gives_tracts_outputs() {
    for seed in 0..GRAPHS {
        let (ours, reference) = (transformed(graph(seed)), graph(seed).into_decluttered().unwrap());
        let listing = format!("seed {seed}\n{reference}\n{ours}");
        assert!(catch_unwind(AssertUnwindSafe(|| assert_agree(ours, reference, 1e-3))).is_ok(), "{listing}");
    }
}
