//! faer, which keeps no packed weights.

use faer::traits::ComplexField;
use faer::{Accum, MatMut, MatRef, Par};

use crate::abi::Job;
use crate::case::Case;

pub fn prepare(c: &'static Case) -> Option<Job> {
    match c.kind() {
        "sgemm" => Some(job::<f32>(c, MatRef::from_column_major_slice(c.w(), c.m, c.k))),
        "dgemm" => Some(job::<f64>(c, MatRef::from_column_major_slice(c.w(), c.m, c.k))),
        "f32" => Some(job::<f32>(c, MatRef::from_row_major_slice(c.w(), c.m, c.k))),
        _ => None,
    }
}

fn job<T: ComplexField + From<f32>>(c: &'static Case, w: MatRef<'static, T>) -> Job {
    let par = if c.threads > 1 { Par::rayon(c.threads) } else { Par::Seq };
    Box::new(move || {
        let x = MatRef::from_column_major_slice(c.x::<T>(), c.k, c.n);
        let y = MatMut::from_column_major_slice_mut(c.y::<T>(), c.m, c.n);
        faer::linalg::matmul::matmul(y, Accum::Replace, w, x, T::from(1.0), par);
    })
}
