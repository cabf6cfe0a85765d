//! The plans of grouped products, and of mixtures of experts.

use millstone::{Format, Grouped, Precision, Projection, Routes};
use proptest::prelude::*;

use super::call::{Call, Outcome, at, hold_to_plans};
use super::products::{any_mode, packed};
use crate::support::case::Values;
use crate::support::hash;
use crate::support::matrix::{Lay, Matrix, Place};

/// A depth of whole blocks in every format.
const BLOCK: usize = 256;

fn matrix(rows: usize, cols: usize) -> Matrix<f32> {
    Matrix::new(rows, cols, Lay::ROWS, Place::Offset, Values::INEXACT.activations)
}

/// Two projections, each of a format and a number of features.
pub fn group(members: [(Format, usize); 2], precision: Precision, blocks: usize, tokens: usize) -> Call {
    let (packed, x) = (members.map(|(format, m)| packed(format, m, blocks * BLOCK, 1)), matrix(tokens, blocks * BLOCK));
    Call::new((members, precision, blocks, tokens), move |mut site| {
        let [mut y, mut z] = members.map(|(_, m)| matrix(tokens, m));
        let projections = [Projection::new(&packed[0], y.view_mut()), Projection::new(&packed[1], z.view_mut())];
        at!(site, Grouped::new().precision(precision)).linear(x.view(), projections).unwrap();
        Outcome { named: None, output: [y, z].into_iter().flat_map(|own| own.into_elements().unwrap()).collect() }
    })
}

/// Each token goes to two of four experts, whose results add up or stay apart.
pub fn mixture((format, precision): (Format, Precision), m: usize, tokens: usize, adds_up: bool) -> Call {
    // A seed's remainders by 2 to 7 choose the block size and the type of scales, which experts must share.
    let (experts, x) = ([0, 420, 840, 1260].map(|seed| packed(format, m, BLOCK, seed)), matrix(tokens, BLOCK));
    let assigned = Vec::from_iter((0..2 * tokens).map(|index| (hash(1, index, 0) % 7 % 4) as u32));
    Call::new((format, precision, m, tokens, adds_up), move |mut site| {
        let mut y = matrix(if adds_up { tokens } else { assigned.len() }, m);
        let (routes, projections) = (Routes::new(&assigned, 2), [Projection::experts(&experts, y.view_mut())]);
        at!(site, Grouped::new().precision(precision)).routed(x.view(), routes, projections).unwrap();
        Outcome { named: None, output: y.into_elements().unwrap() }
    })
}

#[test]
fn a_group_runs_its_plans() {
    let member = || (any_mode(), 1..200usize);
    let groups = (member(), member(), 1..6usize, 1..40usize).prop_map(|(first, second, blocks, tokens)| {
        group([first, second].map(|((format, _), m)| (format, m)), first.0.1, blocks, tokens)
    });
    assert_eq!(Vec::from_iter(hold_to_plans(60, groups).ran), ["grouped"]);
}

#[test]
fn a_mixture_runs_its_plans() {
    let mixtures = (any_mode(), 1..300usize, 1..50usize, any::<bool>());
    let mixtures = mixtures.prop_map(|(mode, m, tokens, adds_up)| mixture(mode, m, tokens, adds_up));
    assert_eq!(Vec::from_iter(hold_to_plans(60, mixtures).ran), ["experts"]);
}
