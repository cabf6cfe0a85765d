//! Products: unpacked, packed and grouped.

use millstone::{
    Float, Format, Grouped, PackedWeights, Plan, Projection, Result, RoundedActivations, Routes, bf16, f16,
};

use super::array::{Value, count};
use super::engines::placed;
use super::steps::Operands;
use super::{Dice, weights, with_type};

pub fn unpacked_products(dice: &mut Dice) -> Result<()> {
    with_type!(dice, T in [f32, f64] => unpacked::<T>(dice))
}

fn unpacked<T: Float + Value>(dice: &mut Dice) -> Result<()> {
    let (api, [m, k, n]) = (dice.below(3), [(); 3].map(|()| dice.size()));
    let batch: Vec<_> = (0..if api == 2 { dice.below(3) } else { 0 }).map(|_| dice.up_to(3)).collect();
    let mut broadcast =
        |matrix: [usize; 2]| Vec::from_iter(batch.iter().map(|&len| dice.pick(&[len, 1])).chain(matrix));
    let dims = [broadcast([n, k]), broadcast([k, m]), [&batch[..], &[n, m]].concat()];
    let (a, b, mut c) = (dice.input::<T>(&dims[0])?, dice.input::<T>(&dims[1])?, dice.output::<T>(&dims[2])?);
    let (operands, mut place) = (Operands::new(dice, &dims[2]), dice.place());
    let residual = operands.batch();
    let (steps, input) = (operands.steps(dice, &residual), dice.input_terms::<T>(n)?);
    let product = placed!(dice.product::<T>(&steps, &input), place);
    c.written(|c| match api {
        0 => product.matmul(a.matrix()?, b.matrix()?, c.matrix_mut()?),
        1 => {
            let plan = Plan::for_engine(dice.engine(), a.shape(), b.shape(), c.shape())?;
            product.planned(&plan, &a.data, &b.data, &mut c.data)
        }
        _ => product.matmul_batch(a.tensor()?, b.tensor()?, c.tensor_mut()?),
    })
}

/// The weights may have been packed for another engine than the one that multiplies them.
pub fn packed_products(dice: &mut Dice) -> Result<()> {
    let [m, k] = [(); 2].map(|()| dice.size());
    let weights = weights::packed(dice, m, k)?;
    multiply(dice, weights)
}

#[cfg(feature = "saved")]
pub fn saved_products(dice: &mut Dice) -> Result<()> {
    let [m, k] = [(); 2].map(|()| dice.size());
    let weights = weights::packed(dice, m, k).and_then(|packed| super::records::reopened(dice, &packed))?;
    multiply(dice, weights)
}

fn multiply(dice: &mut Dice, weights: PackedWeights) -> Result<()> {
    match (dice.below(8), weights.layout().format) {
        (7, _) => with_type!(dice, T in [f32, f32, f64] => read_rows::<T>(dice, &weights)),
        (6, _) => rounded(dice, &weights),
        (5, _) => with_type!(dice, X in [f16, i8, i32] => linear::<X, bf16>(dice, &weights)),
        (_, Format::F64) => linear::<f64, f64>(dice, &weights),
        (2.., Format::I8) => with_type!(dice, Y in [i32, f32, i8] => linear::<u8, Y>(dice, &weights)),
        _ => with_type!(dice, Y in [f32, f32, i8] => linear::<f32, Y>(dice, &weights)),
    }
}

fn linear<X: Value, Y: Value<Epilogue: Value>>(dice: &mut Dice, weights: &PackedWeights) -> Result<()> {
    let (m, k, n) = (weights.features(), weights.depth(), dice.size());
    let (x, mut y) = (dice.input::<X>(&[n, k])?, dice.output::<Y>(&[n, m])?);
    let (operands, mut place) = (Operands::new(dice, &[n, m]), dice.place());
    let (steps, input) = (operands.steps(dice, &None), dice.input_terms::<X>(n)?);
    let product = placed!(dice.product::<Y>(&steps, &input), place);
    y.written(|y| product.linear(x.matrix()?, weights, y.matrix_mut()?))
}

/// The activations may have been rounded again since, for other weights or in vain.
fn rounded(dice: &mut Dice, weights: &PackedWeights) -> Result<()> {
    let (m, k, n, mut rounded) = (weights.features(), weights.depth(), dice.size(), RoundedActivations::new());
    rounded.round(dice.input::<f16>(&[n, k])?.matrix()?, &[weights])?;
    if dice.one_in(3) {
        let other = weights::packed(dice, 1, k)?;
        let _ = rounded.round(dice.input::<f32>(&[n, other.depth()])?.matrix()?, &[&other]);
    }
    let (mut y, mut place) = (dice.output::<f32>(&[n, m])?, dice.place());
    let product = placed!(dice.product::<f32>(&[], &None), place);
    y.written(|y| product.linear_rounded(&rounded, weights, y.matrix_mut()?))
}

fn read_rows<T: Float + Value>(dice: &mut Dice, weights: &PackedWeights) -> Result<()> {
    let wanted: Vec<_> = (0..dice.below(4)).map(|_| dice.up_to(weights.features()).wrapping_sub(1)).collect();
    dice.output::<T>(&[wanted.len(), weights.depth()])?.written(|rows| weights.read_rows(&wanted, rows.matrix_mut()?))
}

pub fn grouped_products(dice: &mut Dice) -> Result<()> {
    let ([m, k, tokens], per_token) = ([(); 3].map(|()| dice.size()), dice.maybe(2, |dice| dice.up_to(3)));
    // The same choices give each expert the same format.
    let recipe = [(); 24].map(|()| dice.byte());
    let expert = |_| match dice.one_in(32) {
        true => weights::packed(dice, m, k),
        false => weights::packed(&mut Dice::new(&recipe), m, k),
    };
    let experts = (0..if per_token.is_some() { 3 } else { 1 }).map(expert).collect::<Result<Vec<_>>>()?;
    let (m, k, assignments) = (experts[0].features(), experts[0].depth(), count(&[tokens, per_token.unwrap_or(1)])?);
    let last = dice.about(experts.len() - 1) as u32;
    let chosen: Vec<_> = dice.values::<u8>(assignments)?.iter().map(|&byte| u32::from(byte % 4).min(last)).collect();
    let [x_rows, y_rows, z_rows] = [(); 3].map(|()| dice.pick(&[tokens, assignments]));

    let (x, factors) = (dice.input::<f32>(&[x_rows, k])?, dice.values(assignments)?);
    let (mut y, mut z) = (dice.output::<f32>(&[y_rows, m])?, dice.output::<f16>(&[z_rows.max(assignments), m])?);
    let (operands, mut place) = (Operands::new(dice, &[y_rows, m]), dice.place());
    let (steps, group) = (operands.steps(dice, &None), placed!(Grouped::new().precision(dice.precision()), place));
    y.written(|y| {
        z.written(|z| {
            let first = Projection::experts(&experts, y.matrix_mut()?).epilogue(&steps);
            let projections = [first, Projection::experts(&experts, z.matrix_mut()?)];
            let Some(per_token) = per_token else { return group.linear(x.matrix()?, projections) };
            let routes = Routes::new(&chosen, per_token);
            group.routed(x.matrix()?, dice.pick(&[routes, routes.weights(&factors)]), projections)
        })
    })
}
