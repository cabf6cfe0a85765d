//! tract-linalg's routines, behind the operator benchmark's `operator.h`. It runs them on one thread.

use tract_data::internal::f16;
use tract_linalg::element_wise::ElementWise;
use tract_linalg::routines::{rms_norm_f32, softmax_rows_f32};
use tract_linalg::{Func, LADatum};

use crate::abi::{Job, Operator};

/// Its routines work only in place, so the input is copied first, in pieces that stay in the L1 cache.
const PIECE: usize = 4096;

fn in_pieces<T: Copy>(op: &'static Operator, piece: usize, apply: impl Fn(&mut [T]) + 'static) -> Option<Job> {
    if op.flag("inplace") {
        return Some(Box::new(move || apply(op.output.elements_mut())));
    }
    Some(Box::new(move || {
        let pieces = op.inputs[0].elements().chunks(piece).zip(op.output.elements_mut().chunks_mut(piece));
        for (x, y) in pieces {
            y.copy_from_slice(x);
            apply(y);
        }
    }))
}

fn by_rows(op: &'static Operator, apply: impl Fn(&mut [f32]) + 'static) -> Option<Job> {
    let cols = op.output.dims()[1];
    in_pieces(op, PIECE.next_multiple_of(cols), move |rows| rows.chunks_mut(cols).for_each(&apply))
}

fn elementwise<T: LADatum>(op: &'static Operator, kernel: Box<dyn ElementWise<T>>) -> Option<Job> {
    in_pieces(op, PIECE, move |y| kernel.run(y).unwrap())
}

fn softmax(op: &'static Operator) -> Option<Job> {
    let cols = op.output.dims()[1];
    if let Some(kernel) = softmax_rows_f32().filter(|_| cols.is_multiple_of(4)) {
        return in_pieces(op, PIECE.next_multiple_of(cols), move |rows| kernel(rows, cols));
    }
    let (max, exp) = (Func::ReduceMax.reduce_f32().ok()?, Func::Softmax2.map_reduce_f32().ok()?);
    let scale = Func::MulByScalar.ew_f32_param().ok()?;
    by_rows(op, move |row| {
        let sum = exp.run_with_params(row, max.run(row).unwrap()).unwrap();
        scale.run_with_params(row, sum.recip()).unwrap();
    })
}

fn prepare(op: &'static Operator) -> Option<Job> {
    let func = match op.name() {
        "exp" => Func::Exp,
        "tanh" => Func::Tanh,
        "sigmoid" => Func::Sigmoid,
        "erf" => Func::Erf,
        "gelu-tanh" => Func::Gelu,
        "silu" => Func::Silu,
        "hard-swish" => Func::Hardswish,
        "leaky-relu" => Func::LeakyRelu,
        "softmax" => Func::Softmax2,
        "rms-norm" => Func::RmsNorm,
        "sum" => Func::ReduceSum,
        "max" => Func::ReduceMax,
        _ => return None,
    };
    match func {
        _ if op.output.data_type() == "f16" => elementwise::<f16>(op, func.ew_f16().ok()?),
        _ if op.output.data_type() != "f32" => None,
        Func::Softmax2 => softmax(op),
        Func::LeakyRelu => {
            let (kernel, slope) = (func.ew_f32_param().ok()?, op.setting("slope") as f32);
            in_pieces(op, PIECE, move |y| kernel.run_with_params(y, slope).unwrap())
        }
        Func::RmsNorm => {
            let (kernel, epsilon) = (rms_norm_f32().ok()?, op.setting("epsilon") as f32);
            by_rows(op, move |row| {
                kernel(row, epsilon);
                multiply(row, op.inputs[1].elements());
            })
        }
        Func::ReduceSum | Func::ReduceMax => {
            let kernel = func.reduce_f32().ok()?;
            Some(Box::new(move || {
                let rows = op.inputs[0].elements().chunks(op.inputs[0].dims()[1]);
                rows.zip(op.output.elements_mut()).for_each(|(row, y)| *y = kernel.run(row).unwrap());
            }))
        }
        _ => elementwise(op, func.ew_f32().ok()?),
    }
}

/// tract-linalg's RMS norm has no weights, and its own multiplication takes only its own tensors.
fn multiply(row: &mut [f32], weights: &[f32]) {
    #[cfg_attr(target_arch = "x86_64", target_feature(enable = "avx2"))]
    unsafe fn vectorised(row: &mut [f32], weights: &[f32]) {
        row.iter_mut().zip(weights).for_each(|(value, weight)| *value *= weight);
    }
    // SAFETY: on x86 the yardstick needs AVX2.
    unsafe { vectorised(row, weights) }
}

#[unsafe(no_mangle)]
extern "C" fn operator_prepare(op: &'static Operator) -> Option<Box<Job>> {
    prepare(op).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn operator_run(job: &mut Job) {
    job()
}
