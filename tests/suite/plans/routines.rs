//! Calls of routines. They name no plan, but tuning cuts their blocks and counts their threads.

use millstone::{MatMut, Norm, Operand, Quantization, Routines, Step, f16};

use super::call::{Call, Outcome, at};
use crate::support::case::{Values, fraction};
use crate::support::matrix::{Lay, Matrix, Place};

#[derive(Clone, Copy, Debug)]
enum Routine {
    Map,
    Softmax,
    LayerNorm,
    Sum,
    Quantize,
}

/// Each on many short rows and on a few long ones, in place and through a transposition.
pub fn calls() -> Vec<Call> {
    let routines = [Routine::Map, Routine::Softmax, Routine::LayerNorm, Routine::Sum, Routine::Quantize];
    let shapes = [(150, 301, Lay::ROWS), (3, 20_001, Lay::ROWS), (70, 530, Lay::COLUMNS)];
    itertools::iproduct!(routines, shapes).map(|(routine, (rows, cols, lay))| call(routine, rows, cols, lay)).collect()
}

fn call(routine: Routine, rows: usize, cols: usize, lay: Lay) -> Call {
    let x = Matrix::<f32>::new(rows, cols, lay, Place::Offset, Values::INEXACT.activations);
    let factors = Vec::from_iter((0..cols).map(|col| fraction(5, 0, col) as f32));
    Call::new((routine, rows, cols, lay), move |mut site| {
        let (routines, x) = (at!(site, Routines::new()), x.view());
        let (mut floats, mut halves, mut bytes) = (vec![0.0f32; rows * cols], vec![], vec![]);
        let y = MatMut::row_major(&mut floats, rows, cols).unwrap();
        match routine {
            Routine::Map => {
                halves.resize(rows * cols, f16::ZERO);
                let y = MatMut::row_major(&mut halves, rows, cols).unwrap();
                routines.map(&[Step::Silu, Step::Mul(Operand::PerColumn(&factors))], (x, y))
            }
            Routine::Softmax => routines.softmax((x, y)),
            Routine::LayerNorm => routines.layer_norm(Norm::new(1e-5).scale(&factors), (x, y)),
            Routine::Sum => routines.sum(x, &mut floats[..rows]),
            Routine::Quantize => {
                bytes.resize(rows * cols, 0u8);
                let y = MatMut::row_major(&mut bytes, rows, cols).unwrap();
                routines.quantize(Quantization { scales: &[0.01], zero_points: &[128] }, (x, y))
            }
        }
        .unwrap();
        let narrow = halves.into_iter().map(f64::from).chain(bytes.into_iter().map(f64::from));
        Outcome { named: None, output: narrow.chain(floats.into_iter().map(f64::from)).collect() }
    })
}
