//! The call of an attention routine.

use super::memory::{WORD, optional};
use super::{Input, Output, RunnableRoutine, require};
use crate::inventory::{Attend, Operation, Phase};
use crate::types::{Format, Result};

/// The memory that the pointers within an [`Attend`] lead to.
pub(in crate::selftest) struct Queries<'a> {
    pub data: Output<'a>,
    pub weights: Output<'a>,
    pub totals: Output<'a>,
    pub positions: &'a [f32],
    pub slopes: Option<&'a [f32]>,
    pub sinks: Option<&'a [f32]>,
    pub bias: Option<Input<'a>>,
}

impl RunnableRoutine<Attend> {
    /// That of the rows that it reads.
    pub fn format(&self) -> Format {
        let own =
            Attend::DECODERS.into_iter().find(|&(_, operation, data)| (operation, data) == (self.operation, self.data));
        own.map_or(Format::F32, |(format, ..)| format)
    }

    /// It points the job at the queries. Keys and values have the job's strides, in decoding too.
    pub fn call(&self, job: &mut Attend, own: Queries<'_>, kv: [Input<'_>; 2], state: Output<'_>) -> Result<()> {
        let Attend { queries, keys, key_size, value_size, stride, .. } = *job;
        let decodes = self.operation != Operation::Prefill;
        let (most_queries, size_step) =
            if decodes { (Attend::FEW_QUERIES, Attend::LANES) } else { (Attend::QUERIES, 1) };
        require((1..=most_queries).contains(&queries) && (1..=Attend::KEYS).contains(&keys))?;
        require(if decodes {
            job.phase != Phase::Block
        } else {
            !matches!(job.phase, Phase::Score | Phase::Sum | Phase::Widen)
        })?;
        for (side, size) in [key_size, value_size].into_iter().enumerate() {
            let run = self.format().row_bytes(size)? / self.data.size();
            require(size > 0 && size.is_multiple_of(size_step))?;
            require(kv[side].holds(&[(keys, job.kv_strides[side])], run, self.data.size()))?;
        }

        let (padded, positions) = (queries.next_multiple_of(Attend::LANES), own.positions);
        require(positions.len() >= padded && positions.is_sorted() && positions.iter().all(|at| at.fract() == 0.0))?;
        // Each query has `len` elements of this size: a row when decoding, and else a column.
        let holds = |memory: Input<'_>, len: usize, size: usize| match decodes {
            true => memory.holds(&[(queries, len.saturating_mul(size) as isize)], len, size),
            false => stride >= padded && memory.holds(&[(len, (stride * size) as isize)], padded, size),
        };
        let record = value_size + if decodes { Attend::HEADER } else { Attend::HEADER_ROWS };
        require(holds(own.data.as_input(), key_size, WORD) && holds(own.totals.as_input(), record, size_of::<f64>()))?;
        require(!decodes || holds(own.weights.as_input(), Attend::WEIGHTS, WORD))?;
        require(own.bias.is_none_or(|bias| {
            if job.shared_bias { bias.holds(&[], Attend::KEYS, WORD) } else { holds(bias, Attend::KEYS, WORD) }
        }))?;
        require(if job.phase == Phase::Widen {
            state.holds(&[], keys * key_size, WORD)
        } else {
            holds(state.as_input(), record, WORD)
        })?;

        (job.query_data, job.weights, job.totals) =
            (own.data.as_mut_ptr().cast(), own.weights.as_mut_ptr().cast(), own.totals.as_mut_ptr().cast());
        (job.positions, job.slopes, job.sinks) =
            (positions.as_ptr(), optional(own.slopes, padded)?, optional(own.sinks, padded)?);
        (job.bias, job.prefetch) = (own.bias.unwrap_or(Input::NULL).as_ptr().cast(), Default::default());
        let row = |side: usize, key: usize| kv[side].offset(key.min(keys - 1) as isize * job.kv_strides[side]).as_ptr();
        let lists = [0, 1].map(|side| core::array::from_fn::<_, { Attend::KEYS }, _>(|key| row(side, key)));
        let [k, v] = lists.each_ref().map(|rows| if decodes { rows.as_ptr().cast() } else { rows[0] });
        // SAFETY: this CPU may run the code, the job's sizes are within its limits, and all the matrices have them.
        unsafe { (self.entry)(job, k, v, state.as_mut_ptr()) };
        Ok(())
    }
}
