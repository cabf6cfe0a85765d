//! `RNN`, `GRU` and `LSTM`: one product for all tokens, and then a cell for each direction.

use anyhow::{Context, Result, bail, ensure};
use millstone::{Operand, Step};

use super::Outputs;
use super::reader::Reader;
use crate::graph::{Graph, Value};
use crate::operators::Arithmetic::Add;
use crate::operators::{Cell, Op, Recurrent, View};

const WEIGHTS: usize = 1;
const STATE_WEIGHTS: usize = 2;
const BIASES: usize = 3;
const LENGTHS: usize = 4;
const FIRST_STATES: [usize; 2] = [5, 6];
const PEEPHOLES: usize = 7;

/// The activations of all directions. Each takes the next alpha and the next beta only if it has one.
fn activations(node: &mut Reader<'_>, defaults: &[&str], directions: usize) -> Result<Vec<Vec<Step<'static>>>> {
    let names = node
        .texts("activations")?
        .map_or_else(|| defaults.repeat(directions), |own| own.iter().map(|name| &**name).collect());
    ensure!(names.len() >= defaults.len() * directions, "it has too few activations");
    let mut list = |name| node.floats(name).map(|list| list.unwrap_or_default().iter().copied());
    let (mut alphas, mut betas) = (list("activation_alpha")?, list("activation_beta")?);
    let mut alpha = |default| alphas.next().unwrap_or(default);
    let mut beta = |default| betas.next().unwrap_or(default);
    let times = |factor| Step::Mul(Operand::Scalar(factor));
    let steps = |name: &str| {
        Ok(match &*name.to_lowercase() {
            "relu" => vec![Step::Relu],
            "tanh" => vec![Step::Tanh],
            "sigmoid" => vec![Step::Sigmoid],
            "softplus" => vec![Step::Softplus],
            "affine" => vec![times(alpha(1.0)), Step::Add(Operand::Scalar(beta(0.0)))],
            "leakyrelu" => vec![Step::LeakyRelu(alpha(0.01))],
            "scaledtanh" => vec![times(beta(1.0)), Step::Tanh, times(alpha(1.0))],
            "hardsigmoid" => vec![Step::HardSigmoid { alpha: alpha(0.2), beta: beta(0.5) }],
            _ => bail!("its activation {name} is not supported"),
        })
    };
    names.into_iter().map(steps).collect()
}

/// The biases to add to the tokens' products, and those that are left for a GRU to add to the state's.
fn biases(graph: &mut Graph, both: Value, cell: Cell, size: i64) -> Result<(Value, Value)> {
    let width = cell.gates() as i64 * size;
    let added = if cell == (Cell::Gru { resets_product: true }) { width - size } else { width };
    let [of_tokens, rest, of_state, left] = [0..added, added..width, width..width + added, 2 * width - size..2 * width]
        .map(|range| graph.slice(both, 0, range.start, range.end));
    let sums = graph.arithmetic(Add, of_tokens?, of_state?)?;
    Ok((graph.add(Op::Concat(0), &[sums, rest?])?, left?))
}

pub fn translate(node: &mut Reader<'_>, name: &str) -> Outputs {
    let (cell, defaults): (_, &[_]) = match name {
        "RNN" => (Cell::Rnn, &["Tanh"]),
        "GRU" => (Cell::Gru { resets_product: node.flag("linear_before_reset")? }, &["Sigmoid", "Tanh"]),
        _ => {
            let (is_coupled, has_peepholes) = (node.flag("input_forget")?, node.optional(PEEPHOLES).is_some());
            (Cell::Lstm { is_coupled, has_peepholes }, &["Sigmoid", "Tanh", "Tanh"])
        }
    };
    let reversals: &[_] = match node.text("direction", "forward")? {
        "forward" => &[false],
        "reverse" => &[true],
        "bidirectional" => &[false, true],
        other => bail!("there is no direction `{other}`"),
    };
    let (activations, clip) = (activations(node, defaults, reversals.len())?, node.optional_float("clip")?);
    let (is_batch_first, state_weights) = (node.flag("layout")?, node.input(STATE_WEIGHTS)?);
    let stored_size = node.graph.dims(state_weights).and_then(|dims| Some(*dims.last()? as i64));
    let size = stored_size.or(node.optional_int("hidden_size")?).context("it lacks `hidden_size`")?;
    let exchanged =
        |graph: &mut Graph, x| if is_batch_first { graph.view(View::Transpose(vec![1, 0, 2]), x) } else { Ok(x) };
    let (x, zero) = (node.wide(0)?, node.graph.scalar(0f32)?);
    let x = exchanged(node.graph, x)?;

    let mut by_direction = Vec::new();
    for (direction, (&is_reversed, activations)) in
        (0i64..).zip(reversals.iter().zip(activations.chunks(defaults.len())))
    {
        let mut part = |slot| {
            let Some(mut all) = node.optional_wide(slot)? else { return anyhow::Ok(None) };
            all = if FIRST_STATES.contains(&slot) { exchanged(node.graph, all)? } else { all };
            let own = node.graph.slice(all, 0, direction, direction + 1)?;
            node.graph.view_with(View::Squeeze, own, &[0]).map(Some)
        };
        let (weights, state_weights) = part(WEIGHTS)?.zip(part(STATE_WEIGHTS)?).context("it lacks its weights")?;
        let [hidden, cell_state, peepholes] =
            [part(FIRST_STATES[0])?, part(FIRST_STATES[1])?, part(PEEPHOLES)?].map(|own| own.unwrap_or(zero));
        let (both, lengths, graph) = (part(BIASES)?, node.any(LENGTHS), &mut *node.graph);
        let weights = graph.view(View::TransposeMatrices, weights)?;
        let (mut gates, mut extra) = (graph.add(Op::MatMul, &[x, weights])?, peepholes);
        if let Some(both) = both {
            let (bias, left) = biases(graph, both, cell, size)?;
            (gates, extra) =
                (graph.arithmetic(Add, gates, bias)?, if matches!(cell, Cell::Gru { .. }) { left } else { extra });
        }
        let recurrent = Recurrent { cell, is_reversed, clip, activations: activations.to_vec(), packed: None };
        by_direction
            .push(graph.add(Op::Recurrent(recurrent), &[gates, state_weights, lengths, hidden, cell_state, extra])?);
    }

    // The directions come just before the batch, unless that comes first.
    let mut joined = |slot: usize, axis: i64| {
        let parts = by_direction.iter().map(|own| node.graph.view_with(View::Unsqueeze, own.output(slot), &[axis]));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let y = node.graph.add(Op::Concat(axis), &parts)?;
        if is_batch_first && slot == 0 {
            node.graph.view(View::Transpose(vec![2, 0, 1, 3]), y)
        } else {
            exchanged(node.graph, y)
        }
    };
    Ok(vec![joined(0, 1)?, joined(1, 0)?, joined(2, 0)?])
}
