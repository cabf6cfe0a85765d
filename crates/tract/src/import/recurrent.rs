//! `RNN`, `GRU` and `LSTM`. tract's own ignore their activations and their clip, and refuse sequences of several lengths.

use millstone::{Operand, Step};
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::{MultiBroadcastTo, Slice, TypedConcat};
use tract_onnx::tract_core::ops::einsum::EinSum;
use tract_onnx::tract_core::ops::math;

use super::node::{Node, Outputs};
use super::stock;
use crate::graph::Graph;
use crate::operators::{Cell, Recurrent};

const WEIGHTS: usize = 1;
const STATE_WEIGHTS: usize = 2;
const BIASES: usize = 3;
const LENGTHS: usize = 4;
const FIRST_STATES: [usize; 2] = [5, 6];
const PEEPHOLES: usize = 7;

/// The activations of all directions. Each takes the next alpha and the next beta only if it has one.
fn activations(node: &Node<'_>, defaults: &[&str], directions: usize) -> TractResult<Vec<Vec<Step<'static>>>> {
    let names = node.proto.get_attr_opt_vec("activations")?.unwrap_or_else(|| defaults.repeat(directions));
    ensure!(names.len() >= defaults.len() * directions, "it has too few activations");
    let list = |name| node.proto.get_attr_opt_vec::<f32>(name).map(|list| list.unwrap_or_default().into_iter());
    let (mut alphas, mut betas) = (list("activation_alpha")?, list("activation_beta")?);
    let mut alpha = |default| alphas.next().unwrap_or(default);
    let mut beta = |default| betas.next().unwrap_or(default);
    let times = |factor| Step::Mul(Operand::Scalar(factor));
    let steps = |name: &str| {
        Ok(match &*name.to_lowercase() {
            "relu" => vec![Step::Relu],
            "tanh" => vec![Step::Tanh],
            "sigmoid" => vec![Step::Sigmoid],
            "affine" => vec![times(alpha(1.0)), Step::Add(Operand::Scalar(beta(0.0)))],
            "leakyrelu" => vec![Step::LeakyRelu(alpha(0.01))],
            "scaledtanh" => vec![times(beta(1.0)), Step::Tanh, times(alpha(1.0))],
            "hardsigmoid" => vec![Step::HardSigmoid { alpha: alpha(0.2), beta: beta(0.5) }],
            _ => bail!("its activation {name} is not supported"),
        })
    };
    names.into_iter().map(steps).collect()
}

/// One direction's part of an input that has the directions first, or zeros if the node lacks it.
fn part(node: &mut Node<'_>, slot: usize, direction: usize, shape: &[TDim]) -> TractResult<OutletId> {
    if node.optional(slot).is_none() {
        let zero = node.graph.constant(tensor0(0f32).broadcast_into_rank(shape.len())?)?;
        return node.graph.add(MultiBroadcastTo::new(shape.into()), &[zero]);
    }
    for (axis, len) in (1..).zip(shape) {
        node.require_length(
            &format!("the lengths of axis {axis} of input {slot}, as it is and as it must be,"),
            slot,
            axis,
            len,
        )?;
    }
    let own = node.graph.add(Slice::new(0, direction, direction + 1), &[node.input(slot)?])?;
    node.graph.reshape(own, shape)
}

/// The biases to add to the tokens' products, and those that are left for a GRU to add to the state's.
fn biases(graph: &mut Graph, both: OutletId, cell: Cell, size: usize) -> TractResult<(OutletId, OutletId)> {
    let width = cell.gates() * size;
    let added = if cell == (Cell::Gru { resets_product: true }) { width - size } else { width };
    let [of_tokens, rest, of_state, left] = [0..added, added..width, width..width + added, width + added..2 * width]
        .map(|range| graph.add(Slice::new(0, range.start, range.end), &[both]));
    let sums = graph.binary(math::Add, of_tokens?, of_state?)?;
    Ok((graph.add(TypedConcat { axis: 0 }, &[sums, rest?])?, left?))
}

pub fn translate(node: &mut Node<'_>) -> Outputs {
    if node.graph.fact(node.input(0)?).datum_type != DatumType::F32 {
        return stock::translate(node);
    }
    let (cell, defaults): (_, &[_]) = match &*node.proto.op_type {
        "RNN" => (Cell::Rnn, &["Tanh"]),
        "GRU" => (Cell::Gru { resets_product: node.int("linear_before_reset", 0)? != 0 }, &["Sigmoid", "Tanh"]),
        _ => {
            let (is_coupled, has_peepholes) = (node.int("input_forget", 0)? != 0, node.optional(PEEPHOLES).is_some());
            (Cell::Lstm { is_coupled, has_peepholes }, &["Sigmoid", "Tanh", "Tanh"])
        }
    };
    let reversals: &[_] = match node.proto.get_attr_opt("direction")?.unwrap_or("forward") {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => bail!("there is no direction `{other}`"),
    };
    let (activations, clip) = (activations(node, defaults, reversals.len())?, node.proto.get_attr_opt("clip")?);
    let is_batch_first = node.int("layout", 0)? != 0;
    for slot in [0, FIRST_STATES[0], FIRST_STATES[1]].into_iter().filter(|_| is_batch_first) {
        if let Some(input) = node.optional(slot) {
            node.inputs[slot] = Some(node.graph.add(AxisOp::Move(0, 1), &[input])?);
        }
    }
    let ([tokens, batch, _], [_, _, depth], [_, _, size]) =
        (axes(node, 0)?, axes(node, WEIGHTS)?, axes(node, STATE_WEIGHTS)?);
    node.require_length("the depths of its input and its weights", 0, 2, &depth)?;
    let (width, state) = (size.clone() * cell.gates(), [batch.clone(), size.clone()]);
    ensure!(size.to_usize()? > 0, "its state is empty");
    let lengths = match node.optional(LENGTHS) {
        Some(lengths) => node.graph.cast(lengths, DatumType::I64)?,
        None => node.graph.with_lengths(tensor1(std::slice::from_ref(&tokens)), DatumType::I64)?,
    };

    let mut by_direction = Vec::new();
    for (direction, (&is_reversed, activations)) in reversals.iter().zip(activations.chunks(defaults.len())).enumerate()
    {
        let mut own = |slot, shape: &[TDim]| part(node, slot, direction, shape);
        let (weights, both) = (own(WEIGHTS, &[width.clone(), depth.clone()])?, own(BIASES, &[width.clone() * 2])?);
        let state_weights = own(STATE_WEIGHTS, &[width.clone(), size.clone()])?;
        let ([hidden, cell_state], peepholes) =
            (FIRST_STATES.map(|slot| own(slot, &state)), own(PEEPHOLES, &[size.clone() * 3])?);
        let (x, graph) = (node.input(0)?, &mut *node.graph);
        let (bias, left) = biases(graph, both, cell, size.to_usize()?)?;
        let gates = graph.add(EinSum::with_default_compute("tbk,nk->tbn".parse()?, DatumType::F32), &[x, weights])?;
        let gates = graph.binary(math::Add, gates, bias)?;
        let extra = if matches!(cell, Cell::Gru { .. }) { left } else { peepholes };
        let operator =
            Recurrent { cell, is_reversed, clip, activations: activations.to_vec(), packed: Default::default() };
        let facts = tvec!(f32::fact([&tokens, &batch, &size]), f32::fact(&state), f32::fact(&state));
        by_direction.push(graph.operator(
            operator,
            &[gates, state_weights, lengths, hidden?, cell_state?, extra],
            facts,
        )?);
    }

    // The directions come just before the batch, unless that comes first.
    let mut outputs = Vec::new();
    for (slot, axis) in [1, 0, 0].into_iter().enumerate() {
        let parts = by_direction.iter().map(|own| node.graph.add(AxisOp::Add(axis), &[own[slot]]));
        let parts = parts.collect::<TractResult<Vec<_>>>()?;
        let y = node.graph.add(TypedConcat { axis }, &parts)?;
        outputs.push(if is_batch_first { node.graph.add(AxisOp::Move(axis + 1, 0), &[y])? } else { y });
    }
    node.named(&outputs)
}

fn axes(node: &Node<'_>, slot: usize) -> TractResult<[TDim; 3]> {
    node.shape(slot)?.into_vec().try_into().ok().with_context(|| format!("input {slot} must have 3 axes"))
}
