//! Attention.

use millstone::{Attention, Mask, Result, bf16, f16};

use super::array::Value;
use super::engines::placed;
use super::{Dice, with_type};

pub fn attention(dice: &mut Dice) -> Result<()> {
    with_type!(dice, C in [f32, f16] => with_type!(dice, Q in [f32, bf16] => attend::<Q, C>(dice)))
}

fn attend<Q: Value, C: Value>(dice: &mut Dice) -> Result<()> {
    let [batch, heads, group] = [2, 2, 3].map(|most| dice.up_to(most));
    let [tokens, length, key_size] = [(); 3].map(|()| dice.size());
    let (query_heads, value_size) = (heads.wrapping_mul(group), dice.maybe(3, Dice::size).unwrap_or(key_size));
    let queries = dice.input::<Q>(&[batch, query_heads, tokens, key_size])?;
    let keys = dice.input::<C>(&[batch, heads, length, key_size])?;
    let values = dice.input::<C>(&[batch, heads, length, value_size])?;
    let mut output = dice.output::<Q>(&[batch, query_heads, tokens, value_size])?;
    let scores = [batch, query_heads, tokens, length].map(|len| dice.pick(&[len, len, 1]));
    let (bias, seen, mut place) = (dice.input::<C>(&scores)?, dice.input(&scores)?, dice.place());

    let mut attention = placed!(Attention::new(), place);
    for _ in 0..dice.below(4) {
        attention = match dice.below(8) {
            0 | 1 => attention.causal(),
            2 => attention.window(dice.size()),
            3 => attention.offset((dice.size() as isize).wrapping_mul(dice.pick(&[1, -1]))),
            4 => attention.scale(dice.float()),
            5 => attention.soft_cap(dice.float()),
            6 => attention.mask(Mask::additive(bias.tensor()?)?),
            _ => attention.mask(Mask::nonzero(seen.tensor()?)?),
        };
    }
    output.written(|output| attention.run(queries.tensor()?, keys.tensor()?, values.tensor()?, output.tensor_mut()?))
}
