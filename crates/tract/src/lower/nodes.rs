//! tract's nodes, as those of a graph.

use std::collections::HashSet;

use millstone::Step;
use millstone_graph::{Arithmetic, Axes, Function, Graph, Op, Reduction, Value, View};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::{MultiBroadcastTo, Slice, TypedConcat};
use tract_onnx::tract_core::ops::binary::{BinMiniOp, TypedBinOp};
use tract_onnx::tract_core::ops::cast::Cast;
use tract_onnx::tract_core::ops::element_wise::{ElementWiseMiniOp, ElementWiseOp};
use tract_onnx::tract_core::ops::identity::Identity;
use tract_onnx::tract_core::ops::logic::Iff;
use tract_onnx::tract_core::ops::nn::{self, Reducer, SoftmaxKind};
use tract_onnx::tract_core::ops::{Downsample, math};

use crate::graph::Reshape;
use crate::operators::{OnnxNode, Own, declare, type_of, value_of};

/// What is known of a whole model.
pub struct Source {
    /// For each node, whether it follows from plain constants alone.
    pub is_constant: Vec<bool>,
    /// Those that the inputs' shapes settle, and that are so known before any island runs.
    symbols: HashSet<Symbol>,
    has_halves: bool,
}

impl Source {
    pub fn new(model: &TypedModel) -> TractResult<Self> {
        let mut is_constant = vec![false; model.nodes.len()];
        for node in model.eval_order()?.into_iter().map(|id| model.node(id)) {
            let is_stored =
                node.outputs[0].fact.konst.as_ref().is_some_and(|own| own.is_plain_ram() && own.datum_type().is_copy());
            is_constant[node.id] =
                is_stored || !node.inputs.is_empty() && node.inputs.iter().all(|input| is_constant[input.node]);
        }
        let lengths = model.inputs.iter().flat_map(|input| model.node(input.node).outputs[0].fact.shape.iter());
        let has_halves =
            model.nodes.iter().any(|node| matches!(node.outputs[0].fact.datum_type, DatumType::F16 | DatumType::BF16));
        Ok(Self { is_constant, symbols: lengths.flat_map(TDim::symbols).collect(), has_halves })
    }

    /// Whether a node can be part of an island.
    pub fn takes(&self, model: &TypedModel, node: usize) -> bool {
        !model.node(node).inputs.is_empty() && Translation::new(Graph::new(), model, self).add(model.node(node)).is_ok()
    }
}

pub struct Translation<'a> {
    pub graph: Graph,
    pub model: &'a TypedModel,
    pub source: &'a Source,
    values: HashMap<OutletId, Value>,
    /// What each of the graph's inputs stands for. The one that stands for no value is the list of `lengths`.
    pub inputs: Vec<Option<OutletId>>,
    pub lengths: Vec<TDim>,
    lengths_input: Option<Value>,
}

fn list(axes: &[usize]) -> Axes {
    Axes::List(axes.iter().map(|&axis| axis as i64).collect())
}

impl<'a> Translation<'a> {
    pub fn new(graph: Graph, model: &'a TypedModel, source: &'a Source) -> Self {
        Self {
            graph,
            model,
            source,
            values: HashMap::new(),
            inputs: Vec::new(),
            lengths: Vec::new(),
            lengths_input: None,
        }
    }

    /// Fails for a node that stays with tract.
    pub fn add(&mut self, node: &TypedNode) -> TractResult<Vec<Value>> {
        let mut inputs = Vec::new();
        for &input in &node.inputs {
            let fact = self.model.outlet_fact(input)?;
            if !self.values.contains_key(&input) {
                self.values.insert(input, value_of(&mut self.graph, fact)?);
                self.inputs.extend(fact.konst.is_none().then_some(Some(input)));
            }
            inputs.push(self.values[&input]);
        }
        self.graph.describe(&node.name, self.source.has_halves);
        let outputs = match Own::operator_of::<OnnxNode>(&*node.op) {
            Some(own) => own.translate(&mut self.graph, &inputs)?,
            // tract does not export the type.
            None if node.op.name() == "DynamicQuantizeLinearU8" => {
                let bytes = self.graph.add(Op::QuantizeDynamic, &inputs)?;
                (0..3).map(|slot| bytes.output(slot)).collect()
            }
            None => vec![self.single(node, &inputs)?],
        };
        ensure!(outputs.len() == node.outputs.len(), "it has other outputs");
        for (slot, (&value, output)) in outputs.iter().zip(&node.outputs).enumerate() {
            ensure!(
                output.fact.is_plain() && type_of(output.fact.datum_type)? == self.graph.kind(value),
                "it gives another type"
            );
            declare(&mut self.graph, value, &output.fact);
            self.values.insert(OutletId::new(node.id, slot), value);
        }
        Ok(outputs)
    }

    /// A list of lengths, which may be symbolic.
    fn list(&mut self, lengths: &[TDim]) -> TractResult<Value> {
        if let Some(numbers) = lengths.iter().map(TDim::as_i64).collect::<Option<Vec<_>>>() {
            return self.graph.list(&numbers);
        }
        ensure!(
            lengths.iter().all(|len| len.symbols().is_subset(&self.source.symbols)),
            "its lengths depend on the data"
        );
        let place = |len: &TDim| {
            self.lengths.extend((!self.lengths.contains(len)).then(|| len.clone()));
            self.lengths.iter().take_while(|&own| own != len).count() as i64
        };
        let places = Vec::from_iter(lengths.iter().map(place));
        self.inputs.extend(self.lengths_input.is_none().then_some(None));
        let inputs = [
            *self.lengths_input.get_or_insert_with(|| self.graph.input(millstone_graph::Type::I64)),
            self.graph.list(&places)?,
        ];
        self.graph.add(Op::Gather(0), &inputs)
    }

    pub fn reshape(&mut self, x: Value, shape: &[TDim]) -> TractResult<Value> {
        let inputs = [x, self.list(shape)?];
        self.graph.add(Op::View(View::Reshape { allows_zero: true }), &inputs)
    }

    fn single(&mut self, node: &TypedNode, inputs: &[Value]) -> TractResult<Value> {
        let (op, x, fact) = (&*node.op, inputs[0], &node.outputs[0].fact);
        let own = if let Some(TypedBinOp(op, _)) = op.downcast_ref() {
            return self.binary(&**op, node, inputs);
        } else if let Some(ElementWiseOp(op, _)) = op.downcast_ref() {
            return self.unary(&**op, x);
        } else if let Some(einsum) = op.downcast_ref() {
            return self.einsum(einsum, node, inputs);
        } else if let Some(norm) = op.downcast_ref() {
            return self.group_norm(norm, x, &fact.shape);
        } else if let Some(&Cast { to }) = op.downcast_ref() {
            Op::Cast(type_of(to)?)
        } else if let Some(&TypedConcat { axis }) = op.downcast_ref() {
            Op::Concat(axis as i64)
        } else if op.is::<Iff>() {
            Op::Where
        } else if let Some(softmax) = op.downcast_ref::<nn::Softmax>() {
            Op::Softmax { axes: list(&softmax.axes), is_log: softmax.kind == SoftmaxKind::LogSoftmax, is_safe: false }
        } else if let Some(reduce) = op.downcast_ref::<nn::Reduce>() {
            return self.reduce(reduce, x);
        } else {
            let layer = op.downcast_ref::<nn::LayerNorm>().map(|op| (op.axis, &op.eps, true));
            let Some((axis, epsilon, subtracts_mean)) =
                layer.or(op.downcast_ref::<nn::RmsNorm>().map(|op| (op.axis, &op.eps, false)))
            else {
                return self.view(node, x)?.map_or_else(|| self.image(node, inputs), Ok);
            };
            let epsilon = epsilon.cast_to_scalar()?;
            ensure!(inputs.len() == 1 && epsilon >= 0.0, "it is no plain norm");
            Op::Norm { axes: list(&[axis]), epsilon, subtracts_mean }
        };
        self.graph.add(own, inputs)
    }

    fn view(&mut self, node: &TypedNode, x: Value) -> TractResult<Option<Value>> {
        let (op, shape) = (&*node.op, &node.outputs[0].fact.shape[..]);
        Ok(Some(match op.downcast_ref() {
            Some(&AxisOp::Add(axis)) => self.graph.view_with(View::Unsqueeze, x, &[axis as i64])?,
            Some(&AxisOp::Rm(axis)) => self.graph.view_with(View::Squeeze, x, &[axis as i64])?,
            Some(&AxisOp::Move(from, to)) => {
                let mut order = Vec::from_iter((0..shape.len()).filter(|&axis| axis != from));
                order.insert(to, from);
                self.graph.view(View::Transpose(order), x)?
            }
            _ if op.is::<AxisOp>() || op.is::<Reshape>() => self.reshape(x, shape)?,
            _ if op.is::<Identity>() => x,
            _ if op.is::<MultiBroadcastTo>() => {
                let inputs = [x, self.list(shape)?];
                self.graph.add(Op::View(View::Expand), &inputs)?
            }
            _ => {
                let (axis, start, end, step) = match (op.downcast_ref::<Slice>(), op.downcast_ref::<Downsample>()) {
                    (Some(slice), _) => (slice.axis, slice.start.clone(), slice.end.clone(), 1),
                    (_, Some(&Downsample { axis, stride: stride @ 1.., modulo })) => {
                        (axis, modulo.into(), TDim::Val(i64::MAX), stride as i64)
                    }
                    _ => return Ok(None),
                };
                let len = self.model.outlet_fact(node.inputs[0])?.shape[axis].as_i64();
                let fixed = start.as_i64().zip(end.as_i64()).zip(len);
                let is_within = fixed.is_some_and(|((start, end), len)| [0, start, end, len].is_sorted());
                // The graph's patterns know the end of an axis as exporters write it.
                let end = if is_within && end.as_i64() == len { TDim::Val(i64::MAX) } else { end };
                let inputs = [
                    x,
                    self.list(&[start])?,
                    self.list(&[end])?,
                    self.graph.list(&[axis as i64])?,
                    self.graph.list(&[step])?,
                ];
                let y = self.graph.add(Op::Slice, &inputs)?;
                // tract's slices refuse the bounds that ONNX's would clip, and so does this.
                let is_checked = is_within || shape[axis].as_i64().is_some() && self.graph.is_constant(x);
                if is_checked { y } else { self.reshape(y, shape)? }
            }
        }))
    }

    fn binary(&mut self, op: &dyn BinMiniOp, node: &TypedNode, inputs: &[Value]) -> TractResult<Value> {
        ensure!(node.outputs[0].fact.datum_type == DatumType::F32, "it is not on floats");
        let arithmetic = match () {
            () if op.is::<math::Add>() => Arithmetic::Add,
            () if op.is::<math::Sub>() => Arithmetic::Sub,
            () if op.is::<math::SubF>() => return self.graph.arithmetic(Arithmetic::Sub, inputs[1], inputs[0]),
            () if op.is::<math::Mul>() => Arithmetic::Mul,
            () if op.is::<math::Div>() => Arithmetic::Div,
            () if op.is::<math::Min>() => Arithmetic::Min,
            () if op.is::<math::Max>() => Arithmetic::Max,
            () => {
                let exponent = self
                    .model
                    .outlet_fact(node.inputs[1])?
                    .konst
                    .as_ref()
                    .filter(|own| op.is::<math::Pow>() && own.len() == 1);
                return self.power(inputs[0], exponent.context("it is other arithmetic")?.cast_to_scalar()?);
            }
        };
        self.graph.arithmetic(arithmetic, inputs[0], inputs[1])
    }

    fn power(&mut self, x: Value, exponent: f32) -> TractResult<Value> {
        ensure!(self.graph.kind(x) == millstone_graph::Type::F32, "it is not on floats");
        self.graph.power(x, exponent)?.context("it is another power")
    }

    fn unary(&mut self, op: &dyn ElementWiseMiniOp, x: Value) -> TractResult<Value> {
        let step = match () {
            () if op.is::<math::Neg>() => return self.graph.with_scalar(Arithmetic::Mul, x, -1.0),
            () if op.is::<math::Square>() => return self.power(x, 2.0),
            () if op.is::<math::Rsqrt>() => return self.power(x, -0.5),
            () if op.is::<math::Recip>() => return self.power(x, -1.0),
            () if op.is::<math::Abs>() => return self.graph.add(Op::Function(Function::Abs), &[x]),
            () if op.is::<math::Cos>() => Step::Cos,
            () if op.is::<math::IsNan>() => return self.graph.add(Op::Function(Function::IsNan), &[x]),
            () if op.is::<math::Sin>() => Step::Sin,
            () if op.is::<math::Sqrt>() => Step::Sqrt,
            () if op.is::<math::Exp>() => Step::Exp,
            () if op.is::<math::Ln>() => Step::Log,
            () if op.is::<math::Tanh>() => Step::Tanh,
            () if op.is::<math::Erf>() => Step::Erf,
            () if op.is::<nn::Sigmoid>() => Step::Sigmoid,
            () if op.is::<nn::Silu>() => Step::Silu,
            () if op.is::<nn::HardSwish>() => Step::HardSwish,
            () if op.is::<nn::GeluExact>() => Step::Gelu,
            () if op.downcast_ref::<nn::GeluApproximate>().is_some_and(|gelu| !gelu.fast_impl) => Step::GeluTanh,
            () => match op.downcast_ref::<math::PowConst>() {
                Some(power) => return self.power(x, power.exponent),
                None => Step::LeakyRelu(op.downcast_ref::<nn::LeakyRelu>().context("it is another function")?.alpha),
            },
        };
        self.graph.add(Op::Step(step), &[x])
    }

    /// tract's own lose minus infinity, add 64-bit integers in 32 bits, and drift on long sums of floats.
    fn reduce(&mut self, op: &nn::Reduce, mut x: Value) -> TractResult<Value> {
        let reduction = match op.reducer {
            Reducer::Sum => Reduction::Sum,
            Reducer::Mean => Reduction::Mean,
            Reducer::Max => Reduction::Max,
            Reducer::Min => Reduction::Min,
            Reducer::ArgMax(takes_last) => Reduction::ArgMax { takes_last },
            Reducer::ArgMin(takes_last) => Reduction::ArgMin { takes_last },
            Reducer::MeanOfSquares => {
                x = self.power(x, 2.0)?;
                Reduction::Mean
            }
            _ => bail!("it is another reduction"),
        };
        self.graph.add(Op::Reduce { axes: list(&op.axes), reduction, keeps_axes: true }, &[x])
    }

    /// A norm over each group of channels, and so `InstanceNormalization` too.
    fn group_norm(&mut self, op: &nn::GroupNorm, x: Value, shape: &[TDim]) -> TractResult<Value> {
        let mut grouped = shape.to_vec();
        grouped.splice(op.axis..=op.axis, [op.groups.into(), (shape[op.axis].to_usize()? / op.groups).into()]);
        let axes =
            Vec::from_iter(op.reduced_axes.iter().map(|&axis| axis + usize::from(axis > op.axis)).chain([op.axis + 1]));
        let x = self.reshape(x, &grouped)?;
        let y = self
            .graph
            .add(Op::Norm { axes: list(&axes), epsilon: op.eps.cast_to_scalar()?, subtracts_mean: true }, &[x])?;
        self.reshape(y, shape)
    }
}
