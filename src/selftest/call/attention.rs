//! The call of an attention routine.

use super::memory::WORD;
use super::{Input, Output, RunnableRoutine, require};
use crate::inventory::{Attend, Operation, Phase};
use crate::types::Result;

/// The memory that the pointers within an [`Attend`] lead to.
pub(in crate::selftest) struct Queries<'a> {
    /// Prefill scales them in place.
    pub data: Output<'a>,
    pub positions: &'a [f32],
    pub bias: Option<Input<'a>>,
}

impl RunnableRoutine<Attend> {
    /// It points the job at the queries.
    pub fn call(
        &self,
        job: &mut Attend,
        Queries { data, positions, bias }: Queries<'_>,
        [k, v]: [Input<'_>; 2],
        state: Output<'_>,
    ) -> Result<()> {
        let Attend { queries, keys, pieces, key_size, value_size, .. } = *job;
        let decodes = self.operation == Operation::Decode;
        let (most_queries, size_step) =
            if decodes { (Attend::FEW_QUERIES, Attend::LANES) } else { (Attend::QUERIES, 1) };
        let counts = [(queries, most_queries), (keys, Attend::KEYS), (pieces, Attend::LANES)];
        require(counts.iter().all(|(count, most)| (1..=*most).contains(count)))?;
        require([key_size, value_size].iter().all(|&size| size > 0 && size.is_multiple_of(size_step)))?;
        require(k.holds(&[(keys, job.key_stride)], key_size, self.data.size()))?;
        require(v.holds(&[(keys, job.value_stride)], value_size, self.data.size()))?;

        let padded = queries.next_multiple_of(Attend::LANES);
        require(positions.len() >= padded && positions.is_sorted() && positions.iter().all(|at| at.fract() == 0.0))?;
        // Each query has `len` floats: a row when decoding, and else a column.
        let by_query = |len: usize| match decodes {
            true => ([(queries, len.saturating_mul(WORD) as isize)], len),
            false => ([(len, (Attend::QUERIES * WORD) as isize)], padded),
        };
        let (axes, run) = by_query(key_size);
        require(data.holds(&axes, run, WORD))?;
        let (axes, run) = if job.shared_bias { ([(1, 0)], Attend::KEYS) } else { by_query(Attend::KEYS) };
        require(bias.is_none_or(|bias| bias.holds(&axes, run, WORD)))?;
        let ([(rows, stride)], run) = by_query(value_size + if decodes { Attend::HEADER } else { Attend::HEADER_ROWS });
        let states = if decodes && job.phase == Phase::Finish { pieces } else { 1 };
        require(state.holds(&[(states * rows, stride)], run, WORD))?;

        (job.query_data, job.positions) = (data.as_mut_ptr().cast(), positions.as_ptr());
        job.bias = bias.unwrap_or(Input::NULL).as_ptr().cast();
        // SAFETY: this CPU may run the code, the job's sizes are within its limits, and all the matrices have them.
        unsafe { (self.entry)(job, k.as_ptr(), v.as_ptr(), state.as_mut_ptr()) };
        Ok(())
    }
}
