//! Every way to pack weights.

use millstone::{Format, Fp8, NBits, PackedWeights, Result, Scales, ZeroPoints, f16};

use super::Dice;
use super::array::count;

/// Weights of about these sizes. Block formats get the next depth that they can have.
pub fn packed(dice: &mut Dice, features: usize, depth: usize) -> Result<PackedWeights> {
    let dims = [features, depth];
    let whole_blocks = |format: Format| {
        let block = [1, 32, 256].into_iter().find(|&block| format.row_bytes(block).is_ok()).unwrap_or(1);
        depth.checked_next_multiple_of(block).unwrap_or(depth)
    };
    match dice.below(12) {
        0 | 1 => PackedWeights::for_engine(dice.engine(), dice.input::<f32>(&dims)?.matrix()?),
        2 => PackedWeights::for_engine(dice.engine(), dice.input::<f16>(&dims)?.matrix()?),
        3 => PackedWeights::from_integers(dice.input::<u8>(&dims)?.matrix()?, dice.terms(features)?.get()),
        4 => PackedWeights::from_integers(dice.input::<i8>(&dims)?.matrix()?, dice.terms(features)?.get()),
        5 => {
            let format = dice.pick(&[Format::Q4_0, Format::Q8_0, Format::I8, Format::Q4_K]);
            let dims = [features, whole_blocks(format)];
            match dice.one_in(3) {
                true => PackedWeights::quantize_from(format, dice.input::<f16>(&dims)?.matrix()?),
                false => PackedWeights::quantize(format, dice.input(&dims)?.matrix()?),
            }
        }
        6 | 7 => nbits(dice, features, depth),
        8 => fp8(dice, features, depth),
        _ => {
            let format = dice.pick(Format::ALL);
            let (depth, skipped) = (dice.about(whole_blocks(format)), dice.below(2));
            let bytes = dice.values(count(&[features, format.row_bytes(depth).unwrap_or(0)])? + skipped)?;
            let pack = if dice.one_in(4) { PackedWeights::from_transposed_bytes } else { PackedWeights::from_bytes };
            pack(format, bytes.get(skipped..).unwrap_or_default(), features, depth)
        }
    }
}

fn nbits(dice: &mut Dice, features: usize, depth: usize) -> Result<PackedWeights> {
    let (bits, block_size) = (dice.pick(&[4, 2, 8]), dice.pick(&[32, 16, 32, 64, 256, 2048, usize::MAX / 2 + 1]));
    let blocks = depth.div_ceil(block_size);
    let quants = dice.values(count(&[features, blocks, block_size / 8 * bits])?)?;
    let (singles, halves) = (dice.values(count(&[features, blocks])?)?, dice.values(count(&[features, blocks])?)?);
    let points = dice.values(count(&[features, (blocks * bits).div_ceil(8)])?)?;
    let [scales, floats] = [(); 2].map(|()| dice.pick(&[Scales::F32(&singles), Scales::F16(&halves)]));
    let zero_points = dice.pick(&[ZeroPoints::Absent, ZeroPoints::Packed(&points), ZeroPoints::Floats(floats)]);
    let (bits, block_size) = (dice.about(bits), dice.about(block_size));
    PackedWeights::from_nbits(NBits { features, depth, bits, block_size, quants: &quants, scales, zero_points })
}

fn fp8(dice: &mut Dice, features: usize, depth: usize) -> Result<PackedWeights> {
    let (tile_features, tile_depth) = (dice.up_to(20), dice.pick(&[depth, 32, 128, 2048, 0, usize::MAX]));
    let tiles = [features.div_ceil(tile_features.max(1)), depth.div_ceil(tile_depth.max(1)).max(1)];
    let (codes, scales) = (dice.input(&[features, depth])?, dice.values(count(&tiles)?)?);
    PackedWeights::from_fp8(Fp8 { codes: codes.matrix()?, scales: Scales::Bf16(&scales), tile_features, tile_depth })
}
