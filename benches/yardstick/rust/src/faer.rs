//! faer, which keeps no packed weights.

use faer::traits::ComplexField;
use faer::{Accum, MatMut, MatRef, Par};

use crate::abi::Job;
use crate::case::Case;

pub fn prepare(c: &'static Case) -> Option<Job> {
    match c.kind() {
        "sgemm" | "f32" => Some(job::<f32>(c)),
        "dgemm" => Some(job::<f64>(c)),
        _ => None,
    }
}

fn job<T: ComplexField + From<f32> + 'static>(c: &'static Case) -> Job {
    let par = if c.threads > 1 { Par::rayon(c.threads) } else { Par::Seq };
    let [[w_row, w_col], [x_row, x_col], [y_row, _]] =
        [c.w_strides, c.x_strides, c.y_strides].map(|strides| strides.map(usize::cast_signed));
    let (w, x, y) = (c.w::<T>().as_ptr(), c.x::<T>().as_ptr(), c.y::<T>().as_mut_ptr());
    // SAFETY: the case's buffers span these sizes and strides.
    Box::new(move || unsafe {
        let (w, x) =
            (MatRef::from_raw_parts(w, c.m, c.k, w_row, w_col), MatRef::from_raw_parts(x, c.k, c.n, x_col, x_row));
        let y = MatMut::from_raw_parts_mut(y, c.m, c.n, 1, y_row);
        faer::linalg::matmul::matmul(y, Accum::Replace, w, x, T::from(1.0), par);
    })
}
