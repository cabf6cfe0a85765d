//! Averages and depthwise filters whose windows are too large for one sum in `f32`, whose error grows with its length.
//!
//! Such a window is cut into pieces: whole rows of taps, or parts of a row. The usual routine runs each piece as a window
//! of its own, and the pieces add in `f64`. The cuts depend on the window's size alone, since they shape the result's bits.

use core::ops::Range;

use super::image::Images;
use super::slide::{Slide, taps_within};
use crate::inventory::{PACKED_SEGMENT, WIDE_CHAINS};
use crate::types::CACHE_LINE;

/// The most taps in one chain of additions, as in a product.
const LONGEST_CHAIN: usize = PACKED_SEGMENT;

/// The cuts along one axis: one every `len` taps, with the count starting again every `period` taps.
#[derive(Clone, Copy)]
struct Cuts {
    len: usize,
    period: usize,
}

impl Cuts {
    /// The taps of the piece that holds this one.
    fn piece_of(self, tap: usize) -> Range<usize> {
        let offset = tap % self.period;
        let start = tap - offset % self.len;
        start..(start + self.len).min(tap - offset + self.period)
    }

    /// The taps of each piece that reaches the input in any window, in order. Padding may be vast, so it is passed over.
    fn pieces_in_use(self, slide: Slide) -> impl Iterator<Item = Range<usize>> {
        // Earlier windows reach the input with later taps.
        let mut windows = (0..slide.output).rev().map(move |output| slide.taps_of(output));
        let mut left = 0..0;
        core::iter::from_fn(move || {
            while left.is_empty() {
                let taps = windows.find(|taps| !taps.is_empty())?;
                left = taps.start.max(left.start)..taps.end;
            }
            let piece = self.piece_of(left.start);
            left.start = piece.end;
            Some(piece)
        })
    }
}

/// How a window is cut, down its rows and across its columns.
#[derive(Clone, Copy)]
pub(super) struct Pieces([Cuts; 2]);

/// One piece of all windows, over just the inputs that it reads.
pub(super) struct Piece {
    pub slides: [Slide; 2],
    /// The row and the column at which those inputs start.
    pub first_input: [usize; 2],
    /// Its first tap among the window's, counted row by row.
    pub first_tap: usize,
}

impl Pieces {
    /// Nothing, if a window of these taps is summed whole.
    pub fn new([rows, cols]: [usize; 2], is_wide: bool) -> Option<Self> {
        let most = LONGEST_CHAIN * if is_wide { WIDE_CHAINS } else { 1 };
        (rows.saturating_mul(cols) > most).then(|| {
            Self([Cuts { len: (most / cols).max(1), period: rows }, Cuts { len: cols.min(most), period: cols }])
        })
    }

    /// The same pieces, of a window whose rows have been laid end to end.
    pub fn flattened(self) -> Self {
        let [down, across] = self.0;
        let whole_rows = Cuts { len: down.len * across.period, period: down.period * across.period };
        Self([Cuts { len: 1, period: 1 }, if across.len < across.period { across } else { whole_rows }])
    }

    /// The scratch for the totals of this many outputs, in whole cache lines.
    pub fn scratch_bytes(outputs: usize) -> usize {
        (outputs * size_of::<f64>()).next_multiple_of(CACHE_LINE)
    }

    /// Fills `y` with the sums of these windows; or with their averages, given the slides whose taps are `counted`.
    /// `run` must fill it with a piece's sums, or with its averages over the taps that lie within the input.
    ///
    /// # Safety
    /// `y` must be one writable image of `f32`s with the slides' outputs, and `totals` must be scratch for all of them.
    pub unsafe fn run(
        self,
        slides @ [down, across]: [Slide; 2],
        counted: Option<[Slide; 2]>,
        (y, totals): (&Images, *mut f64),
        run: &dyn Fn(&Piece),
    ) {
        // SAFETY: the caller vouches for the room, and zero bytes are 0.
        unsafe { totals.write_bytes(0, y.sizes.area() * y.sizes.channels) };
        for rows in self.0[0].pieces_in_use(down) {
            for cols in self.0[1].pieces_in_use(across) {
                // Only a pooling's padding can make it wrap, and that has no weights to find.
                let first_tap = rows.start.wrapping_mul(across.taps).wrapping_add(cols.start);
                let [(down, top), (across, left)] = [slides[0].of_taps(&rows), slides[1].of_taps(&cols)];
                let piece = Piece { slides: [down, across], first_input: [top, left], first_tap };
                run(&piece);
                // SAFETY: `run` has written each output.
                unsafe {
                    for_each_output(y, totals, counted.and(Some(piece.slides)), |output, total, taps| {
                        // The average of no taps is NaN.
                        *total += if taps > 0.0 { f64::from(*output) * taps } else { 0.0 };
                    });
                }
            }
        }
        // SAFETY: the caller's promises are the same.
        unsafe { for_each_output(y, totals, counted, |output, total, taps| output.write((*total / taps) as f32)) }
    }
}

/// Visits each output and its total, with the number of its taps that are `counted`, or else with 1.
unsafe fn for_each_output(
    y: &Images,
    mut totals: *mut f64,
    counted: Option<[Slide; 2]>,
    visit: impl Fn(*mut f32, *mut f64, f64),
) {
    for row in 0..y.sizes.pixels[0] {
        for col in 0..y.sizes.pixels[1] {
            let taps = counted.map_or(1.0, |slides| taps_within(&slides, [row, col]));
            for channel in 0..y.sizes.channels {
                visit(y.at(0, channel, [row, col]).cast(), totals, taps);
                totals = totals.wrapping_add(1);
            }
        }
    }
}
