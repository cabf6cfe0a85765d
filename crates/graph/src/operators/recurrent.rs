//! One direction of ONNX's `RNN`, `GRU` and `LSTM`.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use millstone::{MatMut, MatRef, Operand, PackedWeights, Product, Routines, Shape, Step};
use smallvec::{SmallVec, smallvec};

use super::Outputs;
use super::context::{Call, Context};
use super::multi_head::per_sequence;
use crate::tensor::{Layout, Tensor, Type};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    Rnn,
    Gru {
        /// Whether the reset gate scales the product with the state, and not the state.
        resets_product: bool,
    },
    Lstm {
        /// Whether the forget gate is 1 less the input gate.
        is_coupled: bool,
        has_peepholes: bool,
    },
}

impl Cell {
    pub fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }
}

/// It gives the hidden state after each token, and the last hidden and cell states. Its inputs are:
///
/// 0. the tokens' part of the gates, biases included, as `[tokens, batch, gates * size]`;
/// 1. the weights of the hidden state, as `[gates * size, size]`;
/// 2. the sequences' lengths, if they differ;
/// 3. the first hidden state, which broadcasts to `[batch, size]`;
/// 4. the first cell state;
/// 5. an LSTM's peepholes, or the bias of the product that a GRU resets.
#[derive(Clone, Debug)]
pub struct Recurrent {
    pub cell: Cell,
    pub is_reversed: bool,
    /// The bound on the activations' inputs in the gates.
    pub clip: Option<f32>,
    /// ONNX's `f`, `g` and `h`, as many as the cell has.
    pub activations: Vec<Vec<Step<'static>>>,
    /// Each gate's part of the state's weights, if those are constant.
    pub packed: Option<Arc<[PackedWeights]>>,
}

/// Each is `[batch, size]`.
struct States {
    hidden: Vec<f32>,
    cell: Vec<f32>,
}

/// Sets each element of `y` from the elements of these at its place, and from its own value.
fn update<const N: usize>(y: &mut [f32], from: [&[f32]; N], value: impl Fn(f32, [f32; N]) -> f32) {
    let from = from.map(|from| &from[..y.len()]);
    y.iter_mut().enumerate().for_each(|(index, y)| *y = value(*y, from.map(|from| from[index])));
}

impl Recurrent {
    pub(crate) fn pack(&self, weights: &Tensor) -> Result<Arc<[PackedWeights]>> {
        let size = weights.dims().last().copied().unwrap_or(0);
        ensure!(
            size > 0 && weights.dims() == [self.cell.gates() * size, size],
            "{weights:?} are no weights of its state"
        );
        let (weights, pack) =
            (Context::detached().dense(weights)?, |gate| PackedWeights::new(MatRef::row_major(gate, size, size)?));
        Ok(weights.stored::<f32>().chunks(size * size).map(pack).collect::<millstone::Result<_>>()?)
    }

    /// Takes one token of each sequence. `buffers` are of a state's size.
    fn step(
        &self,
        cx: &Context<'_>,
        (token, weights, extra): (&[f32], &[PackedWeights], &[f32]),
        (last, next): (&States, &mut States),
        [a, b, c]: &mut [Vec<f32>; 3],
    ) -> Result<()> {
        let size = weights[0].features();
        let batch = last.hidden.len() / size;
        let matrix = |values| MatRef::row_major(values, batch, size).map(Operand::Matrix);
        let gate = |gate: usize, x: &[f32], first: &[Step<'_>], activation: usize, y: &mut [f32]| {
            let own =
                MatRef::new(&token[gate * size..], Shape::strided(batch, size, (token.len() / batch) as isize, 1))?;
            let mut steps = SmallVec::<[_; 8]>::from(first);
            steps.push(Step::Add(Operand::Matrix(own)));
            steps.extend(self.clip.map(|clip| Step::Clamp { min: -clip, max: clip }));
            steps.extend_from_slice(&self.activations[activation]);
            let (x, y) = (MatRef::row_major(x, batch, size)?, MatMut::row_major(y, batch, size)?);
            Product::new().executor(cx.executor).epilogue(&steps).linear(x, &weights[gate], y)
        };
        match self.cell {
            Cell::Rnn => gate(0, &last.hidden, &[], 0, &mut next.hidden)?,
            Cell::Gru { resets_product } => {
                let (kept, reset) = (a, b);
                gate(0, &last.hidden, &[], 0, kept)?;
                gate(1, &last.hidden, &[], 0, reset)?;
                if resets_product {
                    let first = [Step::Add(Operand::PerColumn(extra)), Step::Mul(matrix(reset)?)];
                    gate(2, &last.hidden, &first, 1, &mut next.hidden)?;
                } else {
                    update(reset, [&last.hidden], |reset, [hidden]| reset * hidden);
                    gate(2, reset, &[], 1, &mut next.hidden)?;
                }
                update(&mut next.hidden, [kept, &last.hidden], |new, [kept, old]| (1.0 - kept) * new + kept * old);
            }
            Cell::Lstm { is_coupled, has_peepholes } => {
                const INPUT: usize = 0;
                const OUTPUT: usize = 1;
                const FORGET: usize = 2;
                gate(3, &last.hidden, &[], 1, &mut next.cell)?;
                let mut peeping = |index: usize, cell: &[f32], y: &mut [f32]| {
                    if !has_peepholes {
                        return gate(index, &last.hidden, &[], 0, y);
                    }
                    let terms = cell.iter().zip(extra[index * size..][..size].iter().cycle());
                    c.iter_mut().zip(terms).for_each(|(term, (cell, weight))| *term = cell * weight);
                    gate(index, &last.hidden, &[Step::Add(Operand::Matrix(MatRef::row_major(c, batch, size)?))], 0, y)
                };
                peeping(INPUT, &last.cell, a)?;
                if is_coupled {
                    update(b, [a], |_, [input]| 1.0 - input);
                } else {
                    peeping(FORGET, &last.cell, b)?;
                }
                update(&mut next.cell, [a, b, &last.cell], |new, [input, kept, old]| input * new + kept * old);
                peeping(OUTPUT, &next.cell, a)?;
                Routines::new().map(&self.activations[2], (&next.cell, &mut next.hidden))?;
                update(&mut next.hidden, [a], |hidden, [output]| hidden * output);
            }
        }
        Ok(())
    }

    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Outputs> {
        let (cx, gates) = (call.cx, call.cx.dense(call.input(0)?)?);
        let weights = self.packed.clone().map_or_else(|| self.pack(call.input(1)?), Ok)?;
        let (&[tokens, batch, width], size) = (gates.dims(), weights[0].features()) else {
            bail!("its input has 3 axes, not {}", gates.rank());
        };
        ensure!(width == self.cell.gates() * size, "its weights have {width} rows, for a state of {size}");
        let lengths =
            call.optional(2).map_or_else(|| Ok(vec![tokens as i64; batch]), |own| per_sequence(own, batch))?;
        ensure!(
            lengths.iter().all(|len| (0..=tokens as i64).contains(len)),
            "lengths {lengths:?} are not within {tokens}"
        );
        let whole = |slot: usize, dims: &[usize]| cx.broadcast(call.input(slot)?, dims)?.numbers::<f32>();
        let [last, next] =
            [(); 2].map(|()| anyhow::Ok(States { hidden: whole(3, &[batch, size])?, cell: whole(4, &[batch, size])? }));
        let (mut last, mut next, mut buffers) = (last?, next?, [(); 3].map(|()| vec![0.0; batch * size]));
        let extra = whole(5, &[if matches!(self.cell, Cell::Lstm { .. }) { 3 * size } else { size }])?;
        let mut all = cx.allocate(Type::F32, Layout::dense(&[tokens, batch, size]))?;
        cx.note("Recurrent", None);
        for index in
            (0..tokens).map(|index| if self.is_reversed { tokens - 1 - index } else { index }).filter(|_| batch > 0)
        {
            let token = &gates.stored()[index * batch * width..][..batch * width];
            self.step(cx, (token, &weights, &extra), (&last, &mut next), &mut buffers)?;
            let y = &mut all.stored_mut()?[index * batch * size..][..batch * size];
            y.copy_from_slice(&next.hidden);
            // Padding gives zeros, and leaves the states as they were.
            for (sequence, _) in lengths.iter().enumerate().filter(|&(_, &len)| index as i64 >= len) {
                let row = || sequence * size..(sequence + 1) * size;
                y[row()].fill(0.0);
                next.hidden[row()].copy_from_slice(&last.hidden[row()]);
                next.cell[row()].copy_from_slice(&last.cell[row()]);
            }
            std::mem::swap(&mut last, &mut next);
        }
        Ok(smallvec![all, Tensor::new(&[batch, size], &last.hidden)?, Tensor::new(&[batch, size], &last.cell)?])
    }
}
