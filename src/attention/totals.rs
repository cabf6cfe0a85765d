//! The second level of attention's sums, which keeps their error from growing with the number of keys.
//!
//! The routines add up weights and weighted values in `f32`. After each section of keys those sums are moved to totals
//! in `f64`, and start again from zero. The online softmax rescales the totals, like the sums, when the greatest score
//! rises.
//!
//! A section in which a query sees no key changes none of its bits, so it does not matter which queries share a task.

use core::f64::consts::LN_2;
use core::ops::Range;

use crate::inventory::Attend;

/// Some of a state's sums, which have totals of their own.
#[derive(Clone, Copy)]
pub(super) enum Sums {
    /// All of decoding's.
    Decoded,
    PrefillWeights,
    PrefillValues,
}

impl Sums {
    /// The keys of the shortest section. All others are multiples of it.
    pub const SHORTEST_SECTION: usize = 1024;

    /// The keys of a section. It shapes the result's bits.
    pub fn section_keys(self) -> usize {
        match self {
            Self::Decoded | Self::PrefillWeights => Self::SHORTEST_SECTION,
            // These take one addition for each block, and not for each key. They are also many, and slow to move.
            Self::PrefillValues => 16 * Self::SHORTEST_SECTION,
        }
    }

    /// The floats of scratch that their totals take, if they end this many floats into a state that sees these keys.
    pub fn total_floats(self, state: usize, keys: usize) -> usize {
        if keys > self.section_keys() { state * size_of::<f64>() / size_of::<f32>() } else { 0 }
    }
}

/// Which of a walk's sections has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Section {
    First,
    Middle,
    /// After it, the sums are those of all keys.
    Last,
}

/// The totals of some sums, and the greatest scores that they are relative to. They are laid out as the state is.
#[derive(Clone, Copy)]
pub(super) struct Totals {
    pub sums: Sums,
    pub memory: *mut f64,
}

impl Totals {
    /// Moves a state's sums to the totals; or after the last section, back.
    ///
    /// # Safety
    /// The state must be the job's, and the memory must have room for the totals, which the first section writes.
    pub unsafe fn end(self, section: Section, job: &Attend, state: *mut f32) {
        // SAFETY: these are the layouts of the two routines' states.
        unsafe {
            let prefill = |rows| end_columns::<{ Attend::QUERIES }>(section, state, self.memory, rows, job.queries);
            match self.sums {
                Sums::PrefillWeights => prefill(1..Attend::HEADER_ROWS),
                Sums::PrefillValues => prefill(Attend::HEADER_ROWS..Attend::HEADER_ROWS + job.value_size),
                Sums::Decoded => (0..job.queries).map(|query| query * job.record()).for_each(|record| {
                    end_columns::<1>(
                        section,
                        state.add(record),
                        self.memory.add(record),
                        Attend::LANES..job.record(),
                        1,
                    );
                }),
            }
        }
    }
}

/// Each query is a column of rows that are `STRIDE` apart. Row 0 has its greatest score, and `rows` have its sums.
unsafe fn end_columns<const STRIDE: usize>(
    section: Section,
    state: *mut f32,
    totals: *mut f64,
    rows: Range<usize>,
    queries: usize,
) {
    let mut decays = [0.0; STRIDE];
    let decays = &mut decays[..queries];
    // SAFETY: both have these rows of these queries, and the first section reads no total.
    unsafe {
        for (query, decay) in decays.iter_mut().enumerate() {
            let greatest = f64::from(*state.add(query));
            if section != Section::First {
                *decay = exp2_nonpositive(*totals.add(query) - greatest);
            }
            totals.add(query).write(greatest);
        }
        for row in rows {
            for (query, decay) in decays.iter().enumerate() {
                let (sum, total) = (state.add(row * STRIDE + query), totals.add(row * STRIDE + query));
                let so_far = if section == Section::First { f64::from(*sum) } else { *total * decay + f64::from(*sum) };
                total.write(so_far);
                sum.write(if section == Section::Last { so_far as f32 } else { 0.0 });
            }
        }
    }
}

/// 2ˣ, by Taylor's series. It is 0 below -125, as the routines' own is.
///
/// Its error is at most 1e-8, and far less near 0, where the many small rises of a greatest score could add up.
fn exp2_nonpositive(x: f64) -> f64 {
    const DEGREE: u8 = 10;
    // Most sections bring no greater score.
    if x == 0.0 {
        return 1.0;
    }
    if x < -125.0 {
        return 0.0;
    }
    let whole = x as i32;
    let rest = (x - f64::from(whole)) * LN_2;
    let series = (1..DEGREE + 1).rev().fold(1.0, |later, term| 1.0 + later * (rest * (1.0 / f64::from(term))));
    series * f64::from_bits(((whole + 1023) as u64) << 52)
}
