//! The cases of the routines that slide a window, and of their ending.

use alloc::vec::Vec;

use super::Cause;
use super::matrix::{Matrix, Number, Random, padded, seeded};
use super::reference::fuses;
use super::routine::MAX_COLS;
use crate::Shape;
use crate::buffer::Buffer;
use crate::inventory::{Ending, Entry, Operation, Pass, Planes, RoutineSpec, Slide, Strides, Sweep};
use crate::isa::Feature;

/// Rows and columns: single pixels, and strips that are short, whole, and share what is left.
const PIXELS: [[usize; 2]; 5] = [[1, 1], [2, 3], [6, 2], [1, 19], [5, 8]];
const TAPS: [[usize; 2]; 6] = [[0, 0], [1, 1], [3, 3], [2, 5], [3, 2], [1, 7]];
/// Strides and dilations.
const STEPS: [[usize; 2]; 3] = [[1, 1], [2, 1], [2, 2]];

#[derive(Clone, Copy, Debug)]
struct Case {
    pixels: [usize; 2],
    taps: [usize; 2],
    stride: usize,
    dilation: usize,
    channels: usize,
}

impl Case {
    /// Every length of a tail comes up among their channels, after no whole tile and after several.
    fn all() -> impl Iterator<Item = Self> {
        let windows = TAPS.into_iter().flat_map(|taps| STEPS.map(|steps| (taps, steps)));
        let shapes = PIXELS.into_iter().flat_map(move |pixels| windows.clone().map(move |window| (pixels, window)));
        shapes.enumerate().flat_map(|(index, (pixels, (taps, [stride, dilation])))| {
            [1 + index % MAX_COLS, 4 * MAX_COLS + index % 16].map(|channels| Self {
                pixels,
                taps,
                stride,
                dilation,
                channels,
            })
        })
    }

    /// The rows and columns that its windows cover.
    fn reach(&self) -> [usize; 2] {
        [0, 1].map(|axis| (self.pixels[axis] - 1) * self.stride + self.taps[axis].saturating_sub(1) * self.dilation + 1)
    }

    /// An output, where `x` gives the input at a row and a column of the reach unless that is padding.
    fn expected(
        &self,
        routine: &RoutineSpec,
        (weights, bias): (&Matrix<f32>, &Bias),
        [row, col, channel]: [usize; 3],
        x: impl Fn(usize, usize) -> Option<f32>,
    ) -> f32 {
        let window = (0..self.taps[0] * self.taps[1]).filter_map(|tap| {
            let (down, across) = (tap / self.taps[1] * self.dilation, tap % self.taps[1] * self.dilation);
            Some((x(row * self.stride + down, col * self.stride + across)?, weights.at(tap, channel)))
        });
        let fused = fuses(routine.needs, !routine.needs.is_empty() && !routine.needs.contains(Feature::Simd128));
        let step = |sum, (x, weight): (f32, f32)| if fused { x.mul_add(weight, sum) } else { x * weight + sum };
        match routine.operation {
            Operation::Depthwise | Operation::DepthwisePlanes => bias.end(window.fold(0.0, step), channel),
            Operation::AveragePool => window.clone().fold(0.0, |sum, (x, _)| sum + x) / window.count() as f32,
            Operation::AveragePoolPlanes => window.fold(0.0, |sum, (x, _)| sum + x) / Bias::DIVISOR,
            _ => window.fold(f32::NEG_INFINITY, |max, (x, _)| if x > max || x.is_nan() { x } else { max }),
        }
    }

    fn weights(&self) -> crate::Result<Matrix<f32>> {
        let mut values = seeded(1);
        Matrix::input(padded(self.taps[0] * self.taps[1], self.channels), |_, _| values.next().unwrap_or_default())
    }
}

/// An ending, with a bias unless the channels are a multiple of 3.
pub(super) struct Bias(Option<Vec<f32>>);

impl Bias {
    const BOUNDS: [f32; 2] = [-1.5, 2.0];
    const DIVISOR: f32 = 7.0;

    pub fn new(channels: usize) -> Self {
        Self((!channels.is_multiple_of(3)).then(|| seeded(2).take(channels).collect()))
    }

    pub fn ending(&self) -> Ending {
        let bias = self.0.as_ref().map_or(core::ptr::null(), Vec::as_ptr);
        Ending { bias, bounds: Self::BOUNDS, divisor: Self::DIVISOR }
    }

    pub fn end(&self, sum: f32, channel: usize) -> f32 {
        (sum + self.0.as_ref().map_or(0.0, |bias| bias[channel])).clamp(Self::BOUNDS[0], Self::BOUNDS[1])
    }
}

/// Seeded values, of which a few are not finite.
pub(super) fn input(rows: usize, cols: usize) -> crate::Result<Matrix<f32>> {
    const SPECIAL: [f32; 3] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    let mut values = (1..).zip(seeded(cols as u64));
    Matrix::input(padded(rows, cols), |_, _| match values.next().unwrap_or_default() {
        (index, _) if index % 97 == 0 => SPECIAL[index % SPECIAL.len()],
        (_, value) => value,
    })
}

/// The strides of a grid of this width, whose cells are the rows of a matrix.
pub(super) fn grid<T: Number>(matrix: &Matrix<T>, width: usize, step: usize) -> Strides {
    let col = matrix.strides().row * step as isize;
    Strides { row: col * width as isize, col }
}

/// # Safety
/// `entry` must be the routine's code, and this CPU must be able to run it.
pub(super) unsafe fn check_sweep(routine: &RoutineSpec, entry: Entry<Sweep>) -> Result<usize, Cause> {
    let is_byte = routine.data.is_byte();
    let widen = |case: Case| Case { channels: case.channels + if is_byte { 15 } else { 0 }, ..case };
    for (index, case @ Case { pixels, taps, channels, .. }) in Case::all().map(widen).enumerate() {
        // The padding is absent, narrow, or wider than a window.
        let (before, after) = ([index % 3, [0, 1, 0, 2, 8][index % 5]], [index / 3 % 2, [0, 1, 9][index / 5 % 3]]);
        let size @ [height, width] =
            [0, 1].map(|axis| case.reach()[axis].saturating_sub(before[axis] + after[axis]).max(1));
        let (mut weights, bias) = (case.weights()?, Bias::new(channels));
        let (mut x, mut y) =
            (input(height * width, channels)?, Matrix::output(padded(pixels[0] * pixels[1], channels))?);
        let (mut random, is_signed, zero_point) = (Random::new(index as u64), index % 4 < 2, index as i32 % 128);
        let mut bytes = Matrix::input(x.shape(), |_, _| random.byte())?;
        let value = |byte: u8| (if is_signed { i32::from(byte as i8) } else { byte.into() } - zero_point) as f32;
        let slides = [0, 1].map(|axis| Slide {
            input: size[axis],
            output: pixels[axis],
            taps: taps[axis],
            stride: case.stride,
            dilation: case.dilation,
            before: before[axis] as isize,
        });
        let job = Sweep {
            slides,
            counted: slides,
            channels,
            is_signed,
            zero_point,
            input: if is_byte { grid(&bytes, width, 1) } else { grid(&x, width, 1) },
            weights: grid(&weights, taps[1], 1),
            output: grid(&y, pixels[1], 1),
            ending: bias.ending(),
        };
        // SAFETY: the matrices have the job's pixels, taps and channels.
        unsafe { entry(&job, if is_byte { bytes.origin() } else { x.origin() }, weights.origin(), y.origin()) };
        y.verify(format_args!("{case:?}, {slides:?}"), |pixel, channel| {
            let place = [pixel / pixels[1], pixel % pixels[1], channel];
            case.expected(routine, (&weights, &bias), place, |row, col| {
                let (row, col) = (row.wrapping_sub(before[0]), col.wrapping_sub(before[1]));
                let pixel = (row < height && col < width).then(|| row * width + col)?;
                Some(if is_byte { value(bytes.at(pixel, channel)) } else { x.at(pixel, channel) })
            })
        })?;
    }
    Ok(Case::all().count())
}

/// # Safety
/// As for [`check_sweep`].
pub(super) unsafe fn check_planes(routine: &RoutineSpec, entry: Entry<Planes>) -> Result<usize, Cause> {
    // Vectors run along the columns here, so those take the lengths of the channels.
    let turn = |case: Case| Case { pixels: [case.pixels[0], case.channels], channels: 2 + case.pixels[1] % 2, ..case };
    let cases = || Case::all().filter(|case| case.taps[0] > 0).map(turn);
    for case @ Case { pixels, taps, channels, .. } in cases() {
        let before = [pixels[1] % 3, pixels[1] % 4];
        let size @ [height, width] =
            [0, 1].map(|axis| case.reach()[axis].saturating_sub(before[axis] + pixels[0] % 2).max(1));
        let (mut weights, bias) = (case.weights()?, Bias::new(channels));
        let (mut x, mut y) =
            (input(channels * height, width)?, Matrix::output(padded(channels * pixels[0], pixels[1]))?);
        let mut job = Planes {
            channels,
            input_size: size,
            output_size: pixels,
            taps,
            strides: [case.stride; 2],
            dilations: [case.dilation; 2],
            before: before.map(|pixels| pixels as isize),
            input: grid(&x, height, 1),
            output: grid(&y, pixels[0], 1),
            weight_stride: weights.strides().row,
            ending: bias.ending(),
            scratch: core::ptr::null_mut(),
        };
        let mut scratch = Buffer::new(job.scratch_bytes())?;
        scratch.as_uninit().fill(core::mem::MaybeUninit::new(0xff));
        job.scratch = scratch.as_mut_ptr();
        // SAFETY: the matrices have the job's planes and taps, and the scratch is as large as it says.
        unsafe { entry(&job, x.origin(), weights.origin(), y.origin()) };
        y.verify(format_args!("{case:?}"), |row, col| {
            let channel = row / pixels[0];
            case.expected(routine, (&weights, &bias), [row % pixels[0], col, channel], |row, col| {
                let (row, col) = (row.wrapping_sub(before[0]), col.wrapping_sub(before[1]));
                (row < height && col < width).then(|| x.at(channel * height + row, col))
            })
        })?;
    }
    Ok(cases().count())
}

/// # Safety
/// As for [`check_sweep`].
pub(super) unsafe fn check_add_clamp(entry: Entry<Pass>) -> Result<usize, Cause> {
    const ROWS: usize = 3;
    let cases = || {
        (1..=4 * MAX_COLS)
            .flat_map(|cols| [(0, 0), (0, 1), (1, 0)].map(|(row, col)| Shape::strided(ROWS, cols, row, col)))
    };
    for shape @ Shape { cols, .. } in cases() {
        let (mut x, mut bias) = (input(ROWS, cols)?, Matrix::input(shape, |row, col| (row + col) as f32 / 64.0)?);
        let (mut y, scalars) = (Matrix::output(padded(ROWS, cols))?, Bias::BOUNDS.map(f64::from));
        let operand = Strides { col: shape.col_stride * size_of::<f32>() as isize, ..bias.strides() };
        let pass = Pass { rows: ROWS, cols, input: x.strides(), operand, output: y.strides(), scalars };
        // SAFETY: all three matrices have the pass's sizes and strides.
        unsafe { entry(&pass, x.origin(), bias.origin(), y.origin()) };
        y.verify(format_args!("{shape:?}"), |row, col| Bias(None).end(x.at(row, col) + bias.at(row, col), 0))?;
    }
    Ok(cases().count())
}
