//! The delta rule, the selective scan and the short convolution.

use millstone::{DeltaRule, Recurrence, Result, SelectiveScan, bf16, f16};

use super::array::{Value, count};
use super::engines::placed;
use super::steps::Operands;
use super::{Dice, with_type};

pub fn recurrences(dice: &mut Dice) -> Result<()> {
    with_type!(dice, T in [f32, f16] => with_type!(dice, O in [f32, bf16] => recur::<T, O>(dice)))
}

fn recur<T: Value, O: Value>(dice: &mut Dice) -> Result<()> {
    let [sequences, key_heads, group] = [3, 2, 2].map(|most| dice.up_to(most));
    let [tokens, key_size, value_size] = [(); 3].map(|()| dice.size());
    let (heads, mut place) = (key_heads.wrapping_mul(group), dice.place());
    count(&[sequences, 2])?;
    let starts =
        Vec::from_iter((0..=sequences).map(|own| dice.about(tokens.wrapping_mul(own) / sequences.max(1)) as u32));
    let slots = Vec::from_iter((0..sequences).map(|own| dice.about(own % 2) as u32));

    let (mut options, mut batch, mut states) = (placed!(Recurrence::new(), place), sequences, sequences);
    if dice.one_in(3) {
        (options, batch) = (options.token_starts(&starts), 1);
    }
    if dice.one_in(3) {
        (options, states) = (options.state_slots(&slots).tiled_heads(), 2);
    }
    if dice.one_in(3) {
        let (dims, taps) = ([batch, tokens, value_size], dice.up_to(5));
        let (x, weights) = (dice.input::<T>(&dims)?, dice.input::<O>(&[taps, value_size])?);
        let mut state = dice.output(&[states, taps.wrapping_sub(1), value_size])?;
        let (mut y, operands) = (dice.output::<O>(&dims)?, Operands::new(dice, &dims));
        let batch = operands.batch();
        let steps = operands.steps(dice, &batch);
        return y.written(|y| {
            options.short_convolution(x.tensor()?, weights.matrix()?, &steps, state.tensor_mut()?, y.tensor_mut()?)
        });
    }

    let (dims, key_dims) = ([batch, tokens, heads, value_size], [batch, tokens, key_heads, key_size]);
    let (queries, keys, values) = (dice.input::<T>(&key_dims)?, dice.input(&key_dims)?, dice.input(&dims)?);
    let (gates, a, d) = (dice.input(&dims[..3])?, dice.values(heads)?, dice.values(heads)?);
    let (queries, keys, values, gates) = (queries.tensor()?, keys.tensor()?, values.tensor()?, gates.tensor()?);
    let (mut state, mut output) = (dice.output(&[states, heads, key_size, value_size])?, dice.output::<O>(&dims)?);
    output.written(|output| {
        let (state, output) = (state.tensor_mut()?, output.tensor_mut()?);
        if dice.one_in(2) {
            let inputs = SelectiveScan { x: values, dt: gates, a: &a, b: keys, c: queries, d: Some(&d) };
            return options.selective_scan(inputs, state, output);
        }
        options.gated_delta_rule(DeltaRule { queries, keys, values, log_decays: gates, betas: gates }, state, output)
    })
}
