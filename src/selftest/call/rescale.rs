//! The call of the routine that finishes integer sums.

use core::ptr;

use super::memory::{WORD, optional};
use super::{Output, RunnableRoutine, Source, require};
use crate::inventory::{PostOps, Rescale, Token, Values};
use crate::types::{DataType, Result};

/// A [`Rescale`] with slices in place of its pointers.
pub(in crate::selftest) struct Rescaling<'a> {
    pub rows: usize,
    pub cols: usize,
    pub strides: [isize; 2],
    pub from_floats: bool,
    pub to: DataType,
    pub tokens: &'a [Token],
    pub bias: &'a [i32],
    pub weight_sums: &'a [i32],
    pub weight_zero_points: &'a [i32],
    pub weight_scales: &'a [f32],
    /// The bias of the post-ops, which their bounds and divisor follow.
    pub float_bias: Option<&'a [f32]>,
    pub bounds: [f32; 2],
    pub divisor: f32,
    pub zero_point: i32,
}

/// One value for all, or one for each of `count`.
fn values<T>(values: &[T], count: usize) -> Result<Values<T>> {
    require(values.len() == 1 || values.len() == count).map(|()| Values::new(values, 0))
}

impl RunnableRoutine<Rescale> {
    pub fn call<'a>(&self, job: &Rescaling<'_>, sums: Source<'a>, output: Output<'a>) -> Result<()> {
        let Rescaling { rows, cols, strides, from_floats, to, bounds, divisor, zero_point, .. } = *job;
        require(rows > 0 && cols > 0 && (to.is_byte() || to.size() == WORD))?;
        let sums = output.resolve(sums, strides[0] == strides[1] && to.size() == WORD)?;
        require(sums.holds(&[(rows, strides[0])], cols, WORD) && output.holds(&[(rows, strides[1])], cols, to.size()))?;
        let job = Rescale {
            rows,
            cols,
            strides,
            from_floats,
            to,
            tokens: values(job.tokens, rows)?,
            bias: values(job.bias, cols)?,
            weight_sums: values(job.weight_sums, cols)?,
            weight_zero_points: values(job.weight_zero_points, cols)?,
            weight_scales: values(job.weight_scales, cols)?,
            post_ops: PostOps { bias: optional(job.float_bias, cols)?, bounds, divisor },
            zero_point,
        };
        // SAFETY: this CPU may run the code, and both matrices and all the values have the job's sizes.
        unsafe { (self.entry)(&job, sums.as_ptr(), ptr::null(), output.as_mut_ptr()) };
        Ok(())
    }
}
