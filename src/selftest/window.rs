//! The cases of a routine that slides a window.

use super::Cause;
use super::matrix::{Matrix, padded, seeded};
use super::routine::MAX_COLS;
use crate::inventory::{Entry, Operation, RoutineSpec, Strides, Sweep};

/// Rows and columns: single pixels, a strip that is tiled downwards, and whole and overlapping tiles.
const PIXELS: [[usize; 2]; 5] = [[1, 1], [2, 3], [6, 1], [1, 8], [2, 7]];
const TAPS: [[usize; 2]; 6] = [[0, 0], [1, 1], [3, 3], [2, 5], [3, 2], [1, 7]];
/// Strides and dilations.
const STEPS: [[usize; 2]; 3] = [[1, 1], [2, 1], [2, 2]];
const DIVISOR: f32 = 7.0;

#[derive(Clone, Copy, Debug)]
struct Case {
    pixels: [usize; 2],
    taps: [usize; 2],
    stride: usize,
    dilation: usize,
    channels: usize,
}

/// # Safety
/// `entry` must be the routine's code, and this CPU must be able to run it.
pub(super) unsafe fn check(routine: &RoutineSpec, entry: Entry<Sweep>) -> Result<usize, Cause> {
    let mut cases = 0;
    for pixels in PIXELS {
        for taps in TAPS {
            for [stride, dilation] in STEPS {
                // Every length of a tail comes up, after no whole tile and after several.
                for channels in [1 + cases / 2 % MAX_COLS, 2 * MAX_COLS + cases / 2 % 16] {
                    // SAFETY: the caller vouches for the entry.
                    unsafe { run(routine, entry, Case { pixels, taps, stride, dilation, channels })? };
                    cases += 1;
                }
            }
        }
    }
    Ok(cases)
}

/// The strides of a grid of this width, whose cells are the rows of a matrix.
fn grid(matrix: &Matrix<f32>, width: usize, step: usize) -> Strides {
    let col = matrix.strides().row * step as isize;
    Strides { row: col * width as isize, col }
}

/// # Safety
/// As for [`check`].
unsafe fn run(routine: &RoutineSpec, entry: Entry<Sweep>, case: Case) -> Result<(), Cause> {
    const SPECIAL: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    let Case { pixels, taps, stride, dilation, channels } = case;
    let [height, width] = [0, 1].map(|axis| (pixels[axis] - 1) * stride + taps[axis].saturating_sub(1) * dilation + 1);
    let mut values = (0..).zip(seeded::<f32>(channels as u64));
    let mut value = |_, _| match values.next().unwrap_or_default() {
        (index, _) if index % 97 == 0 => SPECIAL[index % SPECIAL.len()],
        (_, value) => value,
    };
    let mut x = Matrix::input(padded(height * width, channels), &mut value)?;
    let mut weights = Matrix::input(padded(taps[0] * taps[1], channels), &mut value)?;
    let mut y = Matrix::output(padded(pixels[0] * pixels[1], channels))?;
    let job = Sweep {
        pixels,
        channels,
        taps,
        input: grid(&x, width, stride),
        tap: grid(&x, width, dilation),
        weights: grid(&weights, taps[1], 1),
        output: grid(&y, pixels[1], 1),
        divisor: DIVISOR,
    };
    // SAFETY: the matrices have the job's pixels, taps and channels.
    unsafe { entry(&job, x.origin(), weights.origin(), y.origin()) };

    y.verify(format_args!("{case:?}"), |pixel, channel| {
        let window = (0..taps[0] * taps[1]).map(|tap| {
            let row = pixel / pixels[1] * stride + tap / taps[1] * dilation;
            let col = pixel % pixels[1] * stride + tap % taps[1] * dilation;
            (x.at(row * width + col, channel), weights.at(tap, channel))
        });
        match routine.operation {
            Operation::Depthwise if routine.needs.is_empty() => window.fold(0.0, |sum, (x, weight)| x * weight + sum),
            Operation::Depthwise => window.fold(0.0, |sum, (x, weight)| x.mul_add(weight, sum)),
            Operation::AveragePool => window.fold(0.0, |sum, (x, _)| sum + x) / DIVISOR,
            _ => window.fold(f32::NEG_INFINITY, |max, (x, _)| if x > max || x.is_nan() { x } else { max }),
        }
    })
}
