//! Ways to run NHWC windows as several jobs that suit the routines better.

use core::ops::Range;

use super::Windows;
use crate::conv::image::{CHANNEL, COL, ROW};
use crate::conv::slide::Slide;

type Run<'a> = &'a dyn Fn(&Windows<'_>);

/// Runs a pooling with the whole windows of each row as the channels of one pixel, so that no lane is empty.
/// Its stride along the rows must be 1, and its pixels must follow one another with no gaps.
pub(super) fn as_flat_rows(all: &Windows<'_>, run: Run<'_>) {
    let (across, channels) = (all.slides[COL], all.x.channels());
    let part = |cols: Range<usize>| {
        let mut part = Windows { y: all.y.slice(COL, cols.clone()), ..*all };
        (part.slides[COL], part.counted[COL]) = (across.part(&cols), all.counted[COL].part(&cols));
        part
    };
    let whole = across.whole_windows();
    for edge in [0..whole.start, whole.end..across.output].into_iter().filter(|edge| !edge.is_empty()) {
        run(&part(edge));
    }
    if !whole.is_empty() {
        let (mut flat, inputs) = (part(whole.start..whole.start + 1), across.input + 1 - whole.len());
        flat.slides[COL].input = inputs;
        flat.x = all.x.windows([0, 1, inputs], 0..whole.len() * channels);
        flat.y = all.y.slice(COL, whole).joined(COL, CHANNEL);
        run(&flat);
    }
}

/// Runs dilated windows as several jobs that are not, whose windows can share their loads.
pub(super) fn in_phases(all: &Windows<'_>, run: Run<'_>) {
    /// Single columns share nothing, but each has only the taps that it needs. That repays a call from this many outputs.
    const TALL_COLUMN: usize = 1 << 10;
    let [down, across] = &all.slides;
    if across.dilation == 1 || across.output == 1 {
        return run(all);
    }
    let phases = [down.phases(), across.phases()];
    if across.output <= phases[COL].0 && all.x.channels() * down.output < TALL_COLUMN {
        return run(all);
    }
    for row in 0..phases[ROW].0.min(down.output) {
        for col in 0..phases[COL].0.min(across.output) {
            let of = |[down, across]: [Slide; 2]| [down.phase(row, phases[ROW]), across.phase(col, phases[COL])];
            let ([(rows, top), (cols, left)], counted) = (of(all.slides), of(all.counted).map(|(slide, _)| slide));
            let x = all.x.stepped(ROW, top, down.dilation, rows.input).stepped(COL, left, across.dilation, cols.input);
            let y = all.y.stepped(ROW, row, phases[ROW].0, rows.output).stepped(COL, col, phases[COL].0, cols.output);
            run(&Windows { slides: [rows, cols], counted, x, y, ..*all });
        }
    }
}
