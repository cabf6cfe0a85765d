//! Elementwise and row operators.

use millstone::{InOut, MatRef, Norm, Pairing, Result, Rotary, Routines, bf16, f16};

use super::array::{Value, count};
use super::engines::placed;
use super::steps::Operands;
use super::{Dice, with_type};

pub fn routines(dice: &mut Dice) -> Result<()> {
    let (dims, mut place) = ([dice.size(), dice.size()], dice.place());
    let routines = placed!(Routines::new(), place);
    match dice.below(10) {
        8 | 9 => with_type!(dice, T in [f32, f16] => on_tensors::<T>(dice, routines, dims)),
        ..3 => with_type!(dice, X in [f32, f16] => {
            with_type!(dice, Y in [f32, bf16, f32, i8] => apart::<X, Y>(dice, routines, dims))
        }),
        3 => with_type!(dice, T in [f32, f16] => {
            dice.output::<T>(&dims)?.written(|y| on_floats(dice, routines, dims, y.matrix_mut()?))
        }),
        4 => with_type!(dice, T in [f32, f16] => summary::<T>(dice, routines, dims)),
        5 => with_type!(dice, T in [f32, f64, f16, u8] => {
            let (x, mut y) = (dice.input::<T>(&dims)?, dice.output::<T>(&[dims[1], dims[0]])?);
            y.written(|y| routines.transpose(x.matrix()?, y.matrix_mut()?))
        }),
        _ => with_type!(dice, T in [f32, f16] => on_bytes::<T>(dice, routines, dims)),
    }
}

fn apart<X: Value, Y: Value>(dice: &mut Dice, routines: Routines, dims: [usize; 2]) -> Result<()> {
    let (x, slice) = (dice.input::<X>(&dims)?, dice.values::<X>(count(&dims)?)?);
    dice.output::<Y>(&dims)?.written(|y| match dice.one_in(4) {
        true => on_floats(dice, routines, dims, (&slice[..], y.matrix_mut()?)),
        false => on_floats(dice, routines, dims, (x.matrix()?, y.matrix_mut()?)),
    })
}

fn on_tensors<T: Value>(dice: &mut Dice, routines: Routines, dims @ [rows, cols]: [usize; 2]) -> Result<()> {
    let all = [dice.up_to(3), dice.up_to(3), rows, cols];
    let (x, slice) = (dice.input::<T>(&all)?, dice.values::<T>(count(&all)?)?);
    if dice.one_in(4) {
        let (axis, start, end) = (dice.below(5), dice.up_to(2), dice.up_to(4));
        let part = x.tensor()?.slice(axis, start..end)?.unflatten(axis, &[dice.up_to(1), end - start])?;
        let rows = count(&part.dims().take(4).collect::<Vec<_>>())?;
        return match dice.one_in(2) {
            true => routines.sum(MatRef::try_from(part)?, &mut dice.values(rows)?),
            false => routines.max(part, &mut dice.values(rows)?),
        };
    }
    dice.output::<f32>(&all)?.written(|y| match dice.below(3) {
        0 => on_floats(dice, routines, dims, y.tensor_mut()?),
        1 => on_floats(dice, routines, dims, (&slice[..], y.tensor_mut()?)),
        _ => on_floats(dice, routines, dims, (x.tensor()?, y.tensor_mut()?)),
    })
}

fn on_floats(dice: &mut Dice, routines: Routines, dims @ [rows, cols]: [usize; 2], io: impl InOut) -> Result<()> {
    let (factors, norm) = (dice.values(cols).unwrap_or_default(), Norm::new(dice.float()));
    let norm = dice.pick(&[norm, norm.scale(&factors), norm.bias(&factors)]);
    match dice.below(8) {
        0 => routines.softmax(io),
        1 => routines.log_softmax(io),
        2 => routines.layer_norm(norm, io),
        3 => routines.rms_norm(norm, io),
        4 | 5 => routines.map(&Operands::new(dice, &dims).steps(dice, &None), io),
        _ => {
            let (heads, known) = (dice.pick(&[1, 1, 2, cols, 0]), dice.maybe(2, Dice::size));
            let table = [known.unwrap_or(rows), dice.below(cols / heads.max(1) / 2 + 1)];
            let (cos, sin, last) = (dice.input(&table)?, dice.input(&table)?, dice.about(table[0].wrapping_sub(1)));
            let positions: Vec<_> = (0..rows.min(64)).rev().map(|back| last.saturating_sub(back)).collect();
            let pairing = dice.pick(&[Pairing::Halves, Pairing::Adjacent]);
            let rotary = Rotary::new(pairing, cos.matrix()?, sin.matrix()?).heads(heads);
            routines.rotary(if known.is_some() { rotary.positions(&positions) } else { rotary }, io)
        }
    }
}

fn summary<T: Value>(dice: &mut Dice, routines: Routines, dims: [usize; 2]) -> Result<()> {
    let (x, mut results) = (dice.input::<T>(&dims)?, dice.values(dims[0])?);
    let (x, mut columns) = (x.matrix()?, vec![0; results.len()]);
    match dice.below(4) {
        0 => routines.sum(x, &mut results),
        1 => routines.min(x, &mut results),
        2 => routines.max(x, &mut results),
        _ => routines.argmax(x, &mut columns).inspect(|()| assert!(columns.iter().all(|&col| col < x.shape().cols))),
    }
}

fn on_bytes<T: Value>(dice: &mut Dice, routines: Routines, dims: [usize; 2]) -> Result<()> {
    let (floats, bytes, terms) = (dice.input::<T>(&dims)?, dice.input::<i8>(&dims)?, dice.terms(dims[0])?);
    if dice.one_in(4) {
        let mut y = dice.output::<T>(&dims)?;
        return y.written(|y| routines.dequantize(terms.get(), (bytes.matrix()?, y.matrix_mut()?)));
    }
    dice.output::<u8>(&dims)?.written(|y| match dice.below(4) {
        0 => routines.quantize(terms.get(), (floats.matrix()?, y.matrix_mut()?)),
        1 => routines.quantize_dynamic((floats.matrix()?, y.matrix_mut()?)).map(drop),
        2 => {
            let range = Routines::new().range(floats.matrix()?)?;
            routines.quantize_to_range(range, (floats.matrix()?, y.matrix_mut()?)).map(drop)
        }
        _ => routines.lookup(&[3u8; 256], (bytes.matrix()?, y.matrix_mut()?)),
    })
}
