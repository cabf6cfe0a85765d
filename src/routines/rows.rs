//! Operators that need a whole row: reductions, softmax and norms.

use core::ptr;

use super::io::{Io, check_float, is_workable};
use super::split::{Split, TASK, hot_block};
use super::{InOut, Input, Routines};
use crate::context::Scratch;
use crate::engine::Engine;
use crate::inventory::{Normalize, Operation, Pass};
use crate::types::{DataType, Error, Result};
use crate::view::{RawMatrix, RawShape, require};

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
        self.summarize(Operation::RowSum, &mut input.view().in_place(), &column(sums), Some(0.0))
    }

    /// The least value of each row: NaN if it has one, and infinity if it is empty.
    #[inline]
    pub fn min(self, input: impl Input, least: &mut [f32]) -> Result<()> {
        self.summarize(Operation::RowMin, &mut input.view().in_place(), &column(least), Some(f32::INFINITY))
    }

    /// The greatest value of each row: NaN if it has one, and minus infinity if it is empty.
    #[inline]
    pub fn max(self, input: impl Input, greatest: &mut [f32]) -> Result<()> {
        self.summarize(Operation::RowMax, &mut input.view().in_place(), &column(greatest), Some(f32::NEG_INFINITY))
    }

    /// The column of each row's greatest value, the first if there are several. NaN counts as the greatest.
    #[inline]
    pub fn argmax(self, input: impl Input, columns: &mut [usize]) -> Result<()> {
        const SIZE: usize = size_of::<usize>();
        let shape = RawShape { data: DataType::U8, dims: [columns.len(), SIZE], strides: [SIZE as isize, 1] };
        // SAFETY: no `DataType` is a `usize`, so each row is the bytes of one. They are borrowed for the call.
        let columns = unsafe { RawMatrix::new(columns.as_mut_ptr().cast(), shape, true) };
        self.summarize(Operation::ArgMax, &mut input.view().in_place(), &columns, None)
    }

    /// The softmax of each row. Minus infinity gives 0. A row whose greatest value is not finite gives NaN.
    #[inline]
    pub fn softmax(self, io: impl InOut) -> Result<()> {
        self.run_on_rows(Operation::Softmax, &mut Io::of_floats(io)?)
    }

    /// The logarithm of each row's [softmax](Routines::softmax), accurate even where that is 0.
    #[inline]
    pub fn log_softmax(self, io: impl InOut) -> Result<()> {
        self.run_on_rows(Operation::LogSoftmax, &mut Io::of_floats(io)?)
    }

    /// Each row less its mean, over the square root of its variance plus epsilon.
    #[inline]
    pub fn layer_norm(self, norm: Norm<'_>, io: impl InOut) -> Result<()> {
        self.normalize(Operation::LayerNorm, &norm, &mut Io::of_floats(io)?)
    }

    /// Each row over the square root of its mean square plus epsilon.
    #[inline]
    pub fn rms_norm(self, norm: Norm<'_>, io: impl InOut) -> Result<()> {
        self.normalize(Operation::RmsNorm, &norm, &mut Io::of_floats(io)?)
    }

    fn run_on_rows(self, operation: Operation, io: &mut Io<'_>) -> Result<()> {
        // SAFETY: both views are workable, and have one size.
        self.transform_rows(io, |engine, _, x, results| unsafe {
            engine.pass((operation, DataType::F32), [x, &RawMatrix::EMPTY, results], [0.0; 2]);
        })
    }

    fn normalize(self, operation: Operation, norm: &Norm<'_>, io: &mut Io<'_>) -> Result<()> {
        norm.check(io.input.cols())?;
        self.transform_rows(io, |engine, _, x, results| {
            let [scale, bias] = [norm.scale, norm.bias].map(|values| values.map_or(ptr::null(), <[f32]>::as_ptr));
            let job = Normalize { pass: pass_over(x, results), scale, bias, epsilon: norm.epsilon };
            // SAFETY: both views are workable and have one size, and the parameters have their columns.
            unsafe { engine.routine(operation, DataType::F32)(&job, x.origin(), ptr::null(), results.origin_mut()) }
        })
    }

    /// Gives `work` blocks of whole rows, none empty: the number of the first, and workable views of their values and
    /// results.
    #[inline(always)]
    pub(super) fn transform_rows(
        mut self,
        io: &mut Io<'_>,
        work: impl Fn(&Engine, usize, &RawMatrix<'_>, &RawMatrix<'_>) + Sync,
    ) -> Result<()> {
        let engine = self.context.engine()?;
        if io.is_workable() && self.is_one_task(engine, io) {
            work(engine, 0, &io.input, &io.output);
            return Ok(());
        }
        let io = &*io.flatten();
        self.share(engine, io, self.whole_rows(engine, io)?, &|block| {
            let workplace = block.workplace(block.output);
            work(engine, block.given_rows(io).start, &block.fetch(block.input, workplace), &workplace);
            block.deliver(workplace, block.output);
        })
    }

    /// Reduces each row to one row of `results`, which is `of_none` if the input's is empty.
    fn summarize(
        mut self,
        operation: Operation,
        io: &mut Io<'_>,
        results: &RawMatrix<'_>,
        of_none: Option<f32>,
    ) -> Result<()> {
        let (input, rows, cols) = (&io.input, io.all_rows(), io.input.cols());
        check_float(input.data)?;
        Error::check_size("results, one for each row", rows, results.rows())?;
        let engine = self.context.engine()?;
        if rows > 0 && cols == 0 {
            let value = of_none.ok_or(Error::InvalidArgument("an empty row has no greatest value to point to"))?;
            (0..rows).for_each(|row| results.set([row, 0], value));
            return Ok(());
        }
        let run = |x: &RawMatrix<'_>, results: &RawMatrix<'_>| {
            reduce_rows(engine, operation, x, results);
            if operation == Operation::RowSum {
                redo_overflowed_sums(engine, x, results);
            }
        };
        if is_workable(input) && self.is_one_task(engine, io) {
            run(input, results);
            return Ok(());
        }
        let io = &*io.flatten();
        self.share(engine, io, self.whole_rows(engine, io)?, &|block| {
            run(&block.fetch(block.input, block.workplace(block.input)), &results.slice(0, block.given_rows(io)));
        })
    }

    /// Blocks of whole rows, with scratch for them unless the output is workable.
    fn whole_rows(&self, engine: &Engine, io: &Io<'_>) -> Result<Split> {
        /// The rows that make whole cache lines of a matrix that lies in columns.
        const CROSSWISE_ROWS: usize = 16;
        let [rows, cols] = io.dims();
        let is_staged = !is_workable(&io.output) && rows > 0;
        if is_staged && cols > MAX_STAGED_COLS {
            return Err(Error::RowTooLong { len: cols, limit: MAX_STAGED_COLS });
        }
        let least = if io.is_contiguous() { 0 } else { cols.saturating_mul(CROSSWISE_ROWS) };
        let elements = match io.is_workable() {
            true => TASK,
            false => hot_block(engine, self.context.executor).max(least).min(MAX_STAGED_COLS),
        };
        Ok(Split::new([rows, cols], elements, cols).staged_if(is_staged))
    }
}

#[inline(always)]
fn column(values: &mut [f32]) -> RawMatrix<'_> {
    RawMatrix::of_mut_slice(values).transposed()
}

/// A pass with no operand.
#[inline(always)]
pub(super) fn pass_over(x: &RawMatrix<'_>, output: &RawMatrix<'_>) -> Pass {
    Pass { rows: x.rows(), cols: x.cols(), input: x.job_strides(), output: output.job_strides(), ..Pass::default() }
}

/// Reduces each workable row to one row of `results`: an `f32`, two for a range, or for an argmax the bytes of a `usize`.
#[inline(always)]
pub(super) fn reduce_rows(engine: &Engine, operation: Operation, x: &RawMatrix<'_>, results: &RawMatrix<'_>) {
    let has_room = match operation {
        Operation::RowSum | Operation::RowMin | Operation::RowMax => {
            results.data == DataType::F32 && results.cols() == 1
        }
        Operation::RowRange => results.data == DataType::F32 && results.cols() == 2 && results.is_contiguous(1),
        Operation::ArgMax => results.cols() == size_of::<usize>() && results.is_contiguous(1),
        _ => false,
    };
    require(is_workable(x) && has_room && results.rows() == x.rows());
    // SAFETY: all was checked just now.
    unsafe { engine.pass((operation, DataType::F32), [x, &RawMatrix::EMPTY, results], [0.0; 2]) }
}

/// A quick test, which values fail if any is not finite, and may fail if they are huge.
pub(crate) fn are_surely_finite(engine: &Engine, values: &[f32]) -> bool {
    /// Fewer values do not repay calling a routine.
    const MANY: usize = 32;
    if values.len() < MANY {
        return values.iter().all(|value| value.is_finite());
    }
    let mut sum = [0.0];
    reduce_rows(engine, Operation::RowSum, &RawMatrix::of_slice(values), &column(&mut sum));
    sum[0].is_finite()
}

/// Takes each sum that is not finite again in `f64`, since partial sums may overflow `f32` although the whole fits.
fn redo_overflowed_sums(engine: &Engine, x: &RawMatrix<'_>, sums: &RawMatrix<'_>) {
    let sums = sums.transposed();
    if sums.with_row(0, |sums| are_surely_finite(engine, sums)) {
        return;
    }
    for (row, sum) in sums.cells::<f32>(0).iter().enumerate().filter(|(_, sum)| !sum.get().is_finite()) {
        sum.set(x.with_row(row, |values: &[f32]| values.iter().copied().map(f64::from).sum::<f64>()) as f32);
    }
}
