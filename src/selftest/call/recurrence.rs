//! The calls of a recurrence, and of its short convolution.

use core::ptr;

use super::memory::WORD;
use super::{Input, Output, RunnableRoutine, require};
use crate::inventory::{Recur, Taps};
use crate::types::Result;

impl RunnableRoutine<Recur> {
    /// It points the job at its inputs and its state.
    pub fn call(
        &self,
        mut job: Recur,
        [queries, keys, gates, strengths, values]: [Input<'_>; 5],
        [state, output]: [Output<'_>; 2],
    ) -> Result<()> {
        let Recur { tokens, key_size, value_size, .. } = job;
        let inputs = [
            (&mut job.queries, queries, key_size),
            (&mut job.keys, keys, key_size),
            (&mut job.gates, gates, 1),
            (&mut job.strengths, strengths, 1),
        ];
        for (rows, input, size) in inputs {
            require(input.holds(&[(tokens, rows.stride)], size, WORD))?;
            rows.first = input.as_ptr().cast();
        }
        require(tokens > 0 && values.holds(&[(tokens, job.value_stride)], value_size, WORD))?;
        require(output.holds(&[(tokens, job.output_stride)], value_size, WORD))?;
        require(state.holds(&[(key_size, job.state_stride)], value_size, WORD))?;
        job.state = state.as_mut_ptr().cast();
        // SAFETY: this CPU may run the code, and each token's rows exist, as do those of the state.
        unsafe { (self.entry)(&job, values.as_ptr(), ptr::null(), output.as_mut_ptr()) };
        Ok(())
    }
}

impl RunnableRoutine<Taps> {
    /// It points the job at its state.
    pub fn call(&self, mut job: Taps, [x, weights]: [Input<'_>; 2], [state, y]: [Output<'_>; 2]) -> Result<()> {
        let Taps { tokens, channels, taps, .. } = job;
        require(tokens > 0 && taps > 0 && state.holds(&[(taps - 1, job.state_stride)], channels, WORD))?;
        require(x.holds(&[(tokens, job.input_stride)], channels, WORD))?;
        require(weights.holds(&[(taps, job.weight_stride)], channels, WORD))?;
        require(y.holds(&[(tokens, job.output_stride)], channels, WORD))?;
        job.state = state.as_mut_ptr().cast();
        // SAFETY: this CPU may run the code, and all rows exist.
        unsafe { (self.entry)(&job, x.as_ptr(), weights.as_ptr(), y.as_mut_ptr()) };
        Ok(())
    }
}
