//! Operators that need a whole row: reductions, softmax and norms.

use core::{ptr, slice};

use super::io::{Io, View, check_float};
use super::place::{Passes, Place};
use super::split::{HOT_BLOCK, Split, TASK};
use super::{InOut, Input, Routines};
use crate::inventory::{Normalize, Operation, Pass, Strides};
use crate::{DataType, Engine, Error, Result, Scratch};

/// The longest row that scratch can hold.
const MAX_STAGED_COLS: usize = Scratch::MAX_BYTES_PER_THREAD / size_of::<f32>();

/// The parameters of a layer norm or an RMS norm.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    epsilon: f32,
    scale: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
}

impl<'a> Norm<'a> {
    /// A norm that adds `epsilon` under its square root, with no scale and no bias.
    #[inline]
    pub fn new(epsilon: f32) -> Self {
        Self { epsilon, scale: None, bias: None }
    }

    /// Multiplies each normalised column by its own factor.
    #[inline]
    pub fn scale(self, scale: &'a [f32]) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Then adds a value to each column.
    #[inline]
    pub fn bias(self, bias: &'a [f32]) -> Self {
        Self { bias: Some(bias), ..self }
    }

    #[inline(always)]
    fn check(&self, cols: usize) -> Result<()> {
        if self.epsilon.is_nan() || self.epsilon < 0.0 {
            return Err(Error::InvalidArgument("a norm's epsilon is negative or NaN"));
        }
        Error::check_size("values of a norm's scale", cols, self.scale.map_or(cols, <[f32]>::len))?;
        Error::check_size("values of a norm's bias", cols, self.bias.map_or(cols, <[f32]>::len))
    }
}

impl Routines<'_> {
    /// The sum of each row; 0 if it is empty.
    #[inline]
    pub fn sum(self, input: impl Input, sums: &mut [f32]) -> Result<()> {
        self.summarize(Operation::RowSum, &input.view(), sums, Some(0.0))
    }

    /// The least value of each row: NaN if it has one, and infinity if it is empty.
    #[inline]
    pub fn min(self, input: impl Input, least: &mut [f32]) -> Result<()> {
        self.summarize(Operation::RowMin, &input.view(), least, Some(f32::INFINITY))
    }

    /// The greatest value of each row: NaN if it has one, and minus infinity if it is empty.
    #[inline]
    pub fn max(self, input: impl Input, greatest: &mut [f32]) -> Result<()> {
        self.summarize(Operation::RowMax, &input.view(), greatest, Some(f32::NEG_INFINITY))
    }

    /// The column of each row's greatest value, the first if there are several. NaN counts as the greatest.
    #[inline]
    pub fn argmax(self, input: impl Input, columns: &mut [usize]) -> Result<()> {
        self.summarize(Operation::ArgMax, &input.view(), columns, None)
    }

    /// The softmax of each row. Minus infinity gives 0. A row whose greatest value is not finite gives NaN.
    #[inline]
    pub fn softmax(self, io: impl InOut) -> Result<()> {
        self.run_on_rows(Operation::Softmax, &Io::of_floats(io)?)
    }

    /// The logarithm of each row's [softmax](Routines::softmax), accurate even where that is 0.
    #[inline]
    pub fn log_softmax(self, io: impl InOut) -> Result<()> {
        self.run_on_rows(Operation::LogSoftmax, &Io::of_floats(io)?)
    }

    /// Each row less its mean, over the square root of its variance plus epsilon.
    #[inline]
    pub fn layer_norm(self, norm: Norm<'_>, io: impl InOut) -> Result<()> {
        self.normalize(Operation::LayerNorm, &norm, &Io::of_floats(io)?)
    }

    /// Each row over the square root of its mean square plus epsilon.
    #[inline]
    pub fn rms_norm(self, norm: Norm<'_>, io: impl InOut) -> Result<()> {
        self.normalize(Operation::RmsNorm, &norm, &Io::of_floats(io)?)
    }

    fn run_on_rows(self, operation: Operation, io: &Io) -> Result<()> {
        // SAFETY: both places are workable, and cover the block.
        self.transform_rows(io, |passes, _, x, results| unsafe {
            passes.run(operation, DataType::F32, [x, Place::NOWHERE, results], [0.0; 2]);
        })
    }

    fn normalize(self, operation: Operation, norm: &Norm<'_>, io: &Io) -> Result<()> {
        norm.check(io.cols)?;
        self.transform_rows(io, |passes, _, x, results| {
            let [scale, bias] = [norm.scale, norm.bias].map(|values| values.map_or(ptr::null(), <[f32]>::as_ptr));
            let job = Normalize { pass: passes.job(x, results), scale, bias, epsilon: norm.epsilon };
            // SAFETY: both places are workable and cover the block, and the parameters have its columns.
            unsafe { passes.engine.routine(operation, DataType::F32)(&job, x.origin, ptr::null(), results.origin) }
        })
    }

    /// Gives `work` blocks of whole rows: the number of the first, and workable places for their values and results.
    #[inline(always)]
    pub(super) fn transform_rows(
        mut self,
        io: &Io,
        work: impl Fn(Passes<'_>, usize, Place, Place) + Sync,
    ) -> Result<()> {
        let Io { input, output, rows, cols } = *io;
        if io.is_workable() && rows * cols > 0 && self.threads_for(rows * cols) == 1 {
            work(Passes { engine: self.context.engine()?, rows, cols }, 0, input, output);
            return Ok(());
        }
        self.share(whole_rows(io, !output.is_workable())?, &|block| {
            let (input, output) = (block.of(input), block.of(output));
            let workplace = block.workplace(output);
            // SAFETY: the block and its scratch are this thread's.
            unsafe {
                work(block.passes, block.row, block.fetch(input, workplace), workplace);
                block.deliver(workplace, output);
            }
        })
    }

    /// `T` must be the operation's output.
    fn summarize<T: Copy>(
        mut self,
        operation: Operation,
        view: &View,
        results: &mut [T],
        of_none: Option<T>,
    ) -> Result<()> {
        let View { place: input, rows, cols, .. } = *view;
        check_float(input.data)?;
        Error::check_size("results, one for each row", rows, results.len())?;
        let engine = self.context.engine()?;
        if rows > 0 && cols == 0 {
            results.fill(of_none.ok_or(Error::InvalidArgument("an empty row has no greatest value to point to"))?);
            return Ok(());
        }
        let strides = Strides { row: size_of::<T>() as isize, col: 0 };
        let output = Place { origin: results.as_mut_ptr().cast(), strides, ..Place::NOWHERE };
        // SAFETY: both callers give it workable rows, and the results that belong to them.
        let run = |passes: Passes<'_>, x, results| unsafe {
            passes.run(operation, DataType::F32, [x, Place::NOWHERE, results], [0.0; 2]);
            if operation == Operation::RowSum {
                redo_overflowed_sums(passes, x, slice::from_raw_parts_mut(results.origin.cast(), passes.rows));
            }
        };
        if input.is_workable() && rows > 0 && self.threads_for(rows * cols) == 1 {
            run(Passes { engine, rows, cols }, input, output);
            return Ok(());
        }
        self.share(whole_rows(&Io { input, output: input, rows, cols }, !input.is_workable())?, &|block| {
            let input = block.of(input);
            // SAFETY: the block's scratch is this thread's.
            run(block.passes, unsafe { block.fetch(input, block.workplace(input)) }, block.of(output));
        })
    }
}

/// A quick test, which values fail if any is not finite, and may fail if they are huge.
pub(crate) fn are_surely_finite(engine: &Engine, values: &[f32]) -> bool {
    /// Fewer values do not repay calling a routine.
    const MANY: usize = 32;
    if values.len() < MANY {
        return values.iter().all(|value| value.is_finite());
    }
    let (pass, mut sum) = (Pass { rows: 1, cols: values.len(), ..Pass::default() }, 0.0f32);
    // SAFETY: the values are the pass's one row, and there is room for its sum.
    unsafe {
        engine.routine(Operation::RowSum, DataType::F32)(
            &pass,
            values.as_ptr().cast(),
            ptr::null(),
            (&raw mut sum).cast(),
        )
    };
    sum.is_finite()
}

/// Takes each sum that is not finite again in `f64`, since partial sums may overflow `f32` although the whole fits.
///
/// # Safety
/// `x` must have a row of `cols` contiguous `f32`s for each sum.
unsafe fn redo_overflowed_sums(Passes { engine, cols, .. }: Passes<'_>, x: Place, sums: &mut [f32]) {
    if are_surely_finite(engine, sums) {
        return;
    }
    for (row, sum) in sums.iter_mut().enumerate().filter(|(_, sum)| !sum.is_finite()) {
        // SAFETY: the caller vouches for the row.
        let values = unsafe { slice::from_raw_parts(x.from(row, 0).origin.cast::<f32>(), cols) };
        *sum = values.iter().copied().map(f64::from).sum::<f64>() as f32;
    }
}

/// Blocks of whole rows, with scratch for them if they are `staged`.
fn whole_rows(io: &Io, staged: bool) -> Result<Split> {
    /// The rows that make whole cache lines of a matrix that lies in columns.
    const CROSSWISE_ROWS: usize = 16;
    if staged && io.rows > 0 && io.cols > MAX_STAGED_COLS {
        return Err(Error::RowTooLong { len: io.cols, limit: MAX_STAGED_COLS });
    }
    let elements = match io.input.has_contiguous_rows() && io.output.has_contiguous_rows() {
        true if io.is_workable() => TASK,
        true => HOT_BLOCK,
        false => io.cols.saturating_mul(CROSSWISE_ROWS).clamp(HOT_BLOCK, MAX_STAGED_COLS),
    };
    Ok(Split::new(io.rows, io.cols, elements, io.cols).staged_if(staged && io.rows > 0))
}
