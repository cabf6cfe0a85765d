//! Averages and depthwise filters whose windows are too large for one sum in `f32`, whose error grows with its length.
//!
//! Such a window is cut into pieces: whole rows of taps, or parts of a row. The usual routine runs each piece as a window
//! of its own, and the pieces add in `f64`. The cuts depend on the window's size alone, since they shape the result's bits.

use core::ops::Range;

use super::Windows;
use crate::conv::image::Image;
use crate::conv::layer::{Fold, Layer};
use crate::conv::slide::{Slide, taps_within};
use crate::epilogue::BiasClamp;
use crate::numerics::windows::most_taps_in_a_piece;
use crate::types::{CACHE_LINE, DataType};
use crate::view::Room;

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

impl Pieces {
    /// Nothing, if a layer's windows are summed whole.
    #[inline]
    pub fn of(layer: &Layer) -> Option<Self> {
        let (taps @ [rows, cols], most) = match layer.fold {
            Fold::Maximum => return None,
            Fold::Average { taps, is_wide, .. } => (taps, most_taps_in_a_piece(is_wide)),
            _ => (layer.taps(), most_taps_in_a_piece(false)),
        };
        (rows.saturating_mul(cols) > most).then(|| {
            let pieces =
                Self([Cuts { len: (most / cols).max(1), period: rows }, Cuts { len: cols.min(most), period: cols }]);
            if taps == layer.taps() { pieces } else { pieces.flattened() }
        })
    }

    /// The same pieces, of a window whose rows have been laid end to end.
    fn flattened(self) -> Self {
        let [down, across] = self.0;
        let whole_rows = Cuts { len: down.len * across.period, period: down.period * across.period };
        Self([Cuts { len: 1, period: 1 }, if across.len < across.period { across } else { whole_rows }])
    }

    /// The scratch for the totals of this many outputs, in whole cache lines.
    pub fn scratch_bytes(outputs: usize) -> usize {
        (outputs * size_of::<f64>()).next_multiple_of(CACHE_LINE)
    }

    /// Fills the output with the sums of filters or with averages, given `run`, which does so for a piece.
    pub fn run(
        self,
        all @ Windows { slides: [down, across], x, y, .. }: &Windows<'_>,
        scratch: Room<'_>,
        run: &dyn Fn(&Windows<'_>),
    ) {
        let (totals, is_average) = (scratch.image(DataType::F64, y.pixels(), y.channels()), all.weights.is_none());
        totals.by_pixel().fill(0);
        for rows in self.0[0].pieces_in_use(*down) {
            for cols in self.0[1].pieces_in_use(*across) {
                let [(piece_down, input_rows), (piece_across, input_cols)] =
                    [down.of_taps(&rows), across.of_taps(&cols)];
                let (slides, x) = ([piece_down, piece_across], x.cropped(&[input_rows, input_cols]));
                let weights =
                    all.weights.map(|(own, row)| (own.of_features(rows.start * row + cols.start..own.features), row));
                run(&Windows { slides, counted: slides, x, weights, bias_clamp: BiasClamp::default(), ..*all });
                for_each_output(y, is_average.then_some(&slides), |at, taps| {
                    // The average of no taps is NaN.
                    let sum = if taps > 0.0 { f64::from(y.get::<f32>(at)) * taps } else { 0.0 };
                    totals.set(at, totals.get::<f64>(at) + sum);
                });
            }
        }
        for_each_output(y, is_average.then_some(&all.counted), |at, taps| {
            y.set(at, (totals.get::<f64>(at) / taps) as f32)
        });
    }
}

/// Visits each output, with the number of its taps that are `counted`, or else with 1.
fn for_each_output(y: &Image<'_>, counted: Option<&[Slide; 2]>, visit: impl Fn([usize; 3], f64)) {
    let [rows, cols, channels] = y.dims;
    for (row, col) in (0..rows).flat_map(|row| (0..cols).map(move |col| (row, col))) {
        let taps = counted.map_or(1.0, |slides| taps_within(slides, [row, col]));
        (0..channels).for_each(|channel| visit([row, col, channel], taps));
    }
}
