//! The second level of attention's sums, which keeps their error from growing with the number of keys.
//!
//! The routines add up weights and weighted values in `f32`. After each section of keys those sums are moved to totals
//! in `f64`, and start again from zero. The online softmax rescales the totals, like the sums, when the greatest score
//! rises.
//!
//! A section in which a query sees no key changes none of its bits, so it does not matter which queries share a task.

use core::cell::Cell;
use core::f64::consts::LN_2;

use crate::inventory::Attend;
use crate::numerics::attention::{PREFILL_VALUES_SECTION_KEYS, SECTION_KEYS};
use crate::view::RawMatrix;

/// Some of a state's sums, which have totals of their own.
#[derive(Clone, Copy)]
pub(super) enum Sums {
    /// All of decoding's.
    Decoded,
    PrefillWeights,
    PrefillValues,
}

impl Sums {
    /// The keys of a section.
    pub fn section_keys(self) -> usize {
        match self {
            Self::Decoded | Self::PrefillWeights => SECTION_KEYS,
            Self::PrefillValues => PREFILL_VALUES_SECTION_KEYS,
        }
    }

    /// The rows of their totals, for a state of this many.
    pub fn total_rows(self, state_rows: usize) -> usize {
        if let Self::PrefillWeights = self { Attend::HEADER_ROWS } else { state_rows }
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

impl Section {
    /// Notes a query's greatest score beside its totals, and gives the factor by which they have decayed.
    #[inline(always)]
    fn decay(self, greatest: &Cell<f32>, noted: &Cell<f64>) -> f64 {
        let greatest = f64::from(greatest.get());
        let decay = if self == Self::First { 0.0 } else { exp2_nonpositive(noted.get() - greatest) };
        noted.set(greatest);
        decay
    }

    /// Moves one sum to its total, which the first section only writes.
    #[inline(always)]
    fn carry(self, sum: &Cell<f32>, total: &Cell<f64>, decay: f64) {
        let latest = f64::from(sum.get());
        let so_far = if self == Self::First { latest } else { total.get() * decay + latest };
        total.set(so_far);
        sum.set(if self == Self::Last { so_far as f32 } else { 0.0 });
    }
}

/// The totals of some sums, and the greatest scores that they are relative to. They are laid out as the state is.
#[derive(Clone, Copy)]
pub(super) struct Totals<'a> {
    pub sums: Sums,
    pub matrix: RawMatrix<'a>,
}

impl Totals<'_> {
    /// Moves the sums of a state with this many queries to the totals; or after the last section, back.
    pub fn end(&self, section: Section, state: RawMatrix<'_>, queries: usize) {
        let row = |row: usize| state.cells::<f32>(row).iter().zip(self.matrix.cells::<f64>(row));
        let first_sums = match self.sums {
            Sums::Decoded => {
                // Each query is a row, which starts with a vector of copies of its greatest score.
                for query in 0..queries {
                    let (sums, totals) = (state.cells(query), self.matrix.cells(query));
                    let decay = section.decay(&sums[0], &totals[0]);
                    for (sum, total) in sums[Attend::LANES..].iter().zip(&totals[Attend::LANES..]) {
                        section.carry(sum, total, decay);
                    }
                }
                return;
            }
            Sums::PrefillWeights => 1,
            Sums::PrefillValues => Attend::HEADER_ROWS,
        };
        // Each query is a column, and the first row has the greatest scores.
        let decays = &mut [0.0; Attend::QUERIES][..queries];
        for ((greatest, noted), decay) in row(0).zip(&mut *decays) {
            *decay = section.decay(greatest, noted);
        }
        for sums in first_sums..self.matrix.rows() {
            for ((sum, total), &decay) in row(sums).zip(&*decays) {
                section.carry(sum, total, decay);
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
