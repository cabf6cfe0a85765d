//! One direction of ONNX's `RNN`, `GRU` and `LSTM`.

use std::sync::{Arc, Mutex, PoisonError};

use millstone::{MatMut, MatRef, Operand, PackedWeights, Product, Routines, Shape, Step};
use tract_onnx::tract_core::internal::*;

use super::multi_head::per_sequence;
use super::{Call, Operator, elements, on};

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
/// 2. the sequences' lengths;
/// 3. the first hidden state, as `[batch, size]`;
/// 4. the first cell state;
/// 5. an LSTM's peepholes, or the bias of the product that a GRU resets.
#[derive(Debug)]
pub struct Recurrent {
    pub cell: Cell,
    pub is_reversed: bool,
    /// The bound on the activations' inputs in the gates.
    pub clip: Option<f32>,
    /// ONNX's `f`, `g` and `h`, as many as the cell has.
    pub activations: Vec<Vec<Step<'static>>>,
    pub packed: LastPacked,
}

/// The weights of the last run, which are nearly always those of the next, and each gate's part of them.
#[derive(Debug, Default)]
pub struct LastPacked(Mutex<Option<(TValue, Arc<[PackedWeights]>)>>);

impl LastPacked {
    fn by_gate(&self, weights: &TValue, size: usize) -> TractResult<Arc<[PackedWeights]>> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, packed)) = last.as_ref().filter(|(own, _)| std::ptr::eq::<Tensor>(&**own, &**weights)) {
            return Ok(packed.clone());
        }
        let pack = |gate| PackedWeights::new(MatRef::row_major(gate, size, size)?);
        let packed = elements::<f32>(weights)?.chunks(size * size).map(pack).collect::<millstone::Result<_>>()?;
        Ok(last.insert((weights.clone(), packed)).1.clone())
    }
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
    /// Takes one token of each sequence. `buffers` are of a state's size.
    fn step(
        &self,
        call: &mut Call<'_>,
        (token, weights): (&[f32], &[PackedWeights]),
        (last, next): (&States, &mut States),
        [a, b, c]: &mut [Vec<f32>; 3],
    ) -> TractResult<()> {
        let (size, extra) = (weights[0].features(), elements::<f32>(&call.inputs[5])?);
        let batch = last.hidden.len() / size;
        let matrix = |values| MatRef::row_major(values, batch, size).map(Operand::Matrix);
        let mut gate = |gate: usize, x: &[f32], first: &[Step<'_>], activation: usize, y: &mut [f32]| {
            let own =
                MatRef::new(&token[gate * size..], Shape::strided(batch, size, (token.len() / batch) as isize, 1))?;
            let mut steps = TVec::from(first);
            steps.push(Step::Add(Operand::Matrix(own)));
            steps.extend(self.clip.map(|clip| Step::Clamp { min: -clip, max: clip }));
            steps.extend_from_slice(&self.activations[activation]);
            let (x, y) = (MatRef::row_major(x, batch, size)?, MatMut::row_major(y, batch, size)?);
            on!(call, Product::new().epilogue(&steps)).linear(x, &weights[gate], y)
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
}

impl Operator for Recurrent {
    fn name(&self) -> &'static str {
        "Recurrent"
    }

    fn run(&self, mut call: Call<'_>) -> TractResult<TVec<TValue>> {
        let (inputs, runtime) = (call.inputs, call.runtime);
        let (&[tokens, batch, width], &[_, size]) = (inputs[0].shape(), inputs[1].shape()) else {
            bail!("a recurrent cell takes tokens of 3 axes, and weights of 2");
        };
        let (weights, lengths) = (self.packed.by_gate(&inputs[1], size)?, per_sequence(&inputs[2], batch)?);
        ensure!(
            lengths.iter().all(|len| (0..=tokens as i64).contains(len)),
            "lengths {lengths:?} are not within {tokens}"
        );
        let first = |slot: usize| elements::<f32>(&inputs[slot]).map(<[f32]>::to_vec);
        let [last, next] = [(); 2].map(|()| TractResult::Ok(States { hidden: first(3)?, cell: first(4)? }));
        let (mut last, mut next, mut buffers) = (last?, next?, [(); 3].map(|()| vec![0.0; batch * size]));
        let all = runtime.output::<f32>(&[tokens, batch, size], |all| {
            for index in (0..tokens).map(|index| if self.is_reversed { tokens - 1 - index } else { index }) {
                let token = &elements::<f32>(&inputs[0])?[index * batch * width..][..batch * width];
                self.step(&mut call, (token, &weights), (&last, &mut next), &mut buffers)?;
                let y = &mut all[index * batch * size..][..batch * size];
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
            Ok(())
        })?;
        let [hidden, cell] = [last.hidden, last.cell].map(|state| Tensor::from_shape(&[batch, size], &state));
        Ok(tvec!(all, hidden?.into(), cell?.into()))
    }
}
