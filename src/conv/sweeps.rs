//! Ways to run one sweep as several that suit the routines better.

use super::slide::Slide;
use crate::inventory::{Strides, Sweep};

/// Runs a part, given the offsets of its input and its output.
type Run<'a> = &'a dyn Fn(&Sweep, isize, isize);

/// Runs a pooling with the whole windows of each row as the channels of one pixel, so that no lane is empty.
/// Its stride along the rows must be 1, and its pixels must follow one another with no gaps.
pub(super) fn as_flat_rows(job: &Sweep, run: Run<'_>) {
    let whole = job.slides[1].whole_windows();
    let run_cols = |first: usize, cols: usize, pixels: usize| {
        if cols * pixels > 0 {
            let (mut part, cols) = (Sweep { channels: pixels * job.channels, ..*job }, first..first + cols);
            (part.slides[1], part.counted[1]) = (job.slides[1].part(&cols), job.counted[1].part(&cols));
            run(&part, 0, job.output.offset(0, first));
        }
    };
    run_cols(0, whole.start, 1);
    run_cols(whole.start, 1, whole.len());
    run_cols(whole.end, job.slides[1].output - whole.end, 1);
}

/// Runs a dilated job as several that are not, whose windows can share their loads.
pub(super) fn in_phases(job: &Sweep, run: Run<'_>) {
    /// Single columns share nothing, but each has only the taps that it needs. That repays a call from this many outputs.
    const TALL_COLUMN: usize = 1 << 10;
    let [down, across] = &job.slides;
    if across.dilation == 1 || across.output == 1 {
        return run(job, 0, 0);
    }
    let phases = [down.phases(), across.phases()];
    if across.output <= phases[1].0 && job.channels * down.output < TALL_COLUMN {
        return run(job, 0, 0);
    }
    let scaled = |Strides { row, col }, rows: usize, cols: usize| Strides {
        row: row.wrapping_mul(rows as isize),
        col: col.wrapping_mul(cols as isize),
    };
    let (input, output) =
        (scaled(job.input, down.dilation, across.dilation), scaled(job.output, phases[0].0, phases[1].0));
    for row in 0..phases[0].0.min(down.output) {
        for col in 0..phases[1].0.min(across.output) {
            let of = |[down, across]: [Slide; 2]| [down.phase(row, phases[0]), across.phase(col, phases[1])];
            let ([(down, top), (across, left)], counted) = (of(job.slides), of(job.counted).map(|(slide, _)| slide));
            let part = Sweep { slides: [down, across], counted, input, output, ..*job };
            run(&part, job.input.offset(top, left), job.output.offset(row, col));
        }
    }
}
