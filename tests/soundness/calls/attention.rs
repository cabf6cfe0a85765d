//! Attention.

use millstone::{Attention, Format, Mask, Result, bf16, f16};

use super::array::Value;
use super::engines::placed;
use super::{Dice, with_type};

pub fn attention(dice: &mut Dice) -> Result<()> {
    if dice.below(2) == 0 {
        return serve(dice);
    }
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

/// On bytes in any format, with sequences of their own lengths in pages.
fn serve(dice: &mut Dice) -> Result<()> {
    let formats = [(); 2].map(|()| dice.pick(&[Format::Q8_0, Format::Q4_0, Format::F16, Format::F32]));
    let ([sequences, heads, group, width], [page, pages]) =
        ([3, 2, 3, 4].map(|most| dice.up_to(most) % 5), [dice.size(), dice.up_to(5)]);
    let (size, mut starts) = (dice.pick(&[32, 64]), vec![0]);
    let lengths = Vec::from_iter((0..sequences).map(|_| dice.below(page.min(99) * width + 2) as u32));
    lengths.iter().for_each(|&length| starts.push(starts[starts.len() - 1] + length.min(dice.below(20) as u32)));
    let (table, tokens) = (
        Vec::from_iter((0..sequences * width).map(|_| dice.below(pages.min(9) + 1) as u32)),
        starts[sequences] as usize,
    );
    let mut keys = dice.output::<u8>(&[pages, heads, page, formats[0].row_bytes(size)?])?;
    let values = dice.input::<u8>(&[pages, heads, page, formats[1].row_bytes(size)?])?;
    let (new, queries) =
        (dice.input::<bf16>(&[heads, tokens, size])?, dice.input::<f32>(&[heads * group, tokens, size])?);
    let (mut output, mut sums) =
        (dice.output::<f32>(&[heads * group, tokens, size])?, dice.output::<f32>(&[heads * group, tokens])?);
    let (by_head, window, mut place) =
        (Vec::from_iter((0..heads * group).map(|_| dice.float())), dice.size(), dice.place());
    let options = || {
        Attention::new()
            .cache_formats(formats[0], formats[1])
            .key_lengths(&lengths)
            .query_starts(&starts)
            .block_table(&table)
    };
    // Attending is worth trying even if appending was refused.
    let appended = keys.written(|keys| options().append_keys(new.tensor()?, keys.tensor_mut()?));
    let attention = placed!(options(), place).log_sum_exp(sums.tensor_mut()?);
    let attention = match dice.below(4) {
        0 => attention.alibi(&by_head),
        1 => attention.sinks(&by_head),
        2 => attention.window(window),
        _ => attention.causal(),
    };
    output
        .written(|output| attention.run(queries.tensor()?, keys.tensor()?, values.tensor()?, output.tensor_mut()?))
        .and(appended)
}
