//! Row operators on any types, strides and threads. `selftest` holds their arithmetic to its bounds.

use millstone::{InOut, MatMut, MatRef, Norm, Pairing, Rotary, Routines, f16};
use proptest::prelude::*;

use super::maps::{guards, sizes};
use super::{coarse, fine, on, same};
use crate::support::matrix::{Lay, Matrix, Number, Place};
use crate::support::{Spawner, cases, engines};

/// Runs one of five operators on rows from `first` on. The parameters have a value for each row and column.
fn transform(
    which: usize,
    routines: Routines<'_>,
    parameters: &[f32],
    [first, rows, cols]: [usize; 3],
    io: impl InOut,
) {
    let norm = Norm::new(1e-5).scale(&parameters[..cols]);
    let table = |skipped| MatRef::row_major(&parameters[first * (cols / 3) + skipped..], rows, cols / 3).unwrap();
    match which {
        0 => routines.softmax(io),
        1 => routines.log_softmax(io),
        2 => routines.layer_norm(norm.bias(&parameters[1..][..cols]), io),
        3 => routines.rms_norm(norm, io),
        _ => routines.rotary(Rotary::new([Pairing::Halves, Pairing::Adjacent][cols % 2], table(0), table(1)), io),
    }
    .unwrap();
}

fn row_of(lay: Lay, row: usize, cols: usize) -> Vec<f32> {
    (0..cols).map(|col| lay.read(&|row, col| coarse(1, row, col), row, col) as f32).collect()
}

fn check<T: Number>(which: usize, (rows, cols): (usize, usize), lays: (Lay, Lay), place: Place, engine: usize) {
    let (engine, pool, parameters) = (&engines()[engine], Spawner::new(3), fine(2, (rows + 1) * cols + 1));
    let (value, threaded) = (|row, col| coarse(1, row, col), || on(engine).executor(&pool));
    let row_by_row = |lay| -> Vec<f64> {
        let alone = |row| {
            let mut x = row_of(lay, row, cols);
            transform(which, on(engine), &parameters, [row, 1, cols], &mut x);
            x.into_iter().map(|y| T::nearest(y.into()).value())
        };
        (0..rows).flat_map(alone).collect()
    };

    let x = Matrix::<T>::new(rows, cols, lays.0, place, &value);
    let [mut output, mut both] = [(); 2].map(|()| Matrix::<T>::new(rows, cols, lays.1, place, &value));
    transform(which, threaded(), &parameters, [0, rows, cols], (x.view(), output.view_mut()));
    assert!(same(&output.into_elements().unwrap(), &row_by_row(lays.0)));
    transform(which, threaded(), &parameters, [0, rows, cols], both.view_mut());
    assert!(same(&both.into_elements().unwrap(), &row_by_row(lays.1)));

    // Sums of these values are exact.
    let folded = |start, merge: fn(f32, f32) -> f32| -> Vec<f32> {
        (0..rows).map(|row| row_of(lays.0, row, cols).into_iter().fold(start, merge)).collect()
    };
    let (mut found, mut columns) = (vec![f32::NAN; rows], vec![0; rows]);
    threaded().sum(x.view(), &mut found).unwrap();
    assert_eq!(found, folded(0.0, |a, b| a + b));
    threaded().min(x.view(), &mut found).unwrap();
    assert_eq!(found, folded(f32::INFINITY, f32::min));
    threaded().max(x.view(), &mut found).unwrap();
    assert_eq!(found, folded(f32::NEG_INFINITY, f32::max));
    if cols > 0 {
        threaded().argmax(x.view(), &mut columns).unwrap();
        let first = |row| row_of(lays.0, row, cols).iter().position(|&x| x == found[row]).unwrap();
        assert_eq!(columns, (0..rows).map(first).collect::<Vec<_>>());
    }
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn a_row_does_not_depend_on_its_view_or_on_the_others(
        which in 0..5usize,
        size in sizes(),
        lays in (Lay::any_input(), Lay::any_output()),
        place in guards(),
        engine in 0..engines().len(),
        in_f16 in prop::bool::weighted(0.3),
    ) {
        (if in_f16 { check::<f16> } else { check::<f32> })(which, size, lays, place, engine);
    }
}

#[test]
fn rotary_finds_the_angles_of_each_head_and_token() {
    // Row 0 of the tables leaves a pair as it is, and row 1 rotates it by 90 degrees.
    let (cos, sin) = ([1.0, 1.0, 0.0, 0.0], [0.0, 0.0, 1.0, 1.0]);
    let (cos, sin) = (MatRef::row_major(&cos, 2, 2).unwrap(), MatRef::row_major(&sin, 2, 2).unwrap());
    let still = [1.0f32, 2.0, 3.0, 4.0, 5.0];
    let rotated = [(Pairing::Halves, [-3.0, -4.0, 1.0, 2.0, 5.0]), (Pairing::Adjacent, [-2.0, 1.0, -4.0, 3.0, 5.0])];
    for (pairing, rotated) in rotated {
        let run = |rotary, rows| {
            let mut x = still.repeat(6);
            Routines::new().rotary(rotary, MatMut::row_major(&mut x, rows, 30 / rows).unwrap()).unwrap();
            x
        };
        let rotary = Rotary::new(pairing, cos, sin);
        assert_eq!(run(rotary.heads(3), 2), [still, still, still, rotated, rotated, rotated].concat());
        assert_eq!(run(rotary, 6), [still, rotated].repeat(3).concat());
        assert_eq!(run(rotary.positions(&[1, 0, 1]), 6), [rotated, still, rotated].repeat(2).concat());
        assert_eq!(
            run(rotary.heads(2).positions(&[1, 1, 0]), 3),
            [rotated, rotated, rotated, rotated, still, still].concat()
        );
    }
}
