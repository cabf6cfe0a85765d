//! Cuts a matrix into blocks, and shares them among threads.

use core::ptr;

use super::Routines;
use super::io::Io;
use super::place::{Passes, Place};
use crate::{Result, Scratch};

/// The elements of a block that goes through several passes, and stays in the L1 cache between them.
pub(super) const HOT_BLOCK: usize = 2048;
/// The elements of a block that needs no such care: enough that claiming it costs nothing.
pub(super) const TASK: usize = 8192;
/// The columns of a block whose input runs the other way, so that it has whole cache lines on both sides.
const CROSSWISE_WIDTH: usize = 128;
/// With fewer elements than this, a thread would not repay waking it.
const ELEMENTS_PER_THREAD: usize = 16384;

/// How a matrix is cut.
#[derive(Clone, Copy)]
pub(super) struct Split {
    pub rows: usize,
    pub cols: usize,
    /// The rows and columns of a block.
    pub block: (usize, usize),
    /// The bytes of scratch that a block needs.
    pub scratch: usize,
}

impl Split {
    /// Blocks of up to this many elements and columns, with no scratch.
    #[inline]
    pub fn new(rows: usize, cols: usize, elements: usize, width: usize) -> Self {
        let width = width.min(cols).max(1);
        let height = if rows * width <= elements { rows } else { elements / width };
        Self { rows, cols, block: (height.max(1), width), scratch: 0 }
    }

    /// Blocks of up to this many elements, shaped for an input and an output whose rows run along the output.
    #[inline]
    pub fn of(io: &Io, elements: usize) -> Self {
        match io.input.has_contiguous_rows() || io.rows == 1 {
            true => Self::new(io.rows, io.cols, elements, elements),
            false => Self::new(io.rows, io.cols, elements.min(TASK), CROSSWISE_WIDTH),
        }
    }

    /// The same with scratch for a block of `f32`, if that is needed.
    pub fn staged_if(self, needed: bool) -> Self {
        Self { scratch: if needed { self.block.0 * self.block.1 * size_of::<f32>() } else { 0 }, ..self }
    }
}

/// One thread's piece of work.
pub(super) struct Block<'a> {
    pub passes: Passes<'a>,
    pub row: usize,
    pub col: usize,
    pub scratch: *mut u8,
}

impl Block<'_> {
    /// Its part of a matrix.
    #[inline]
    pub fn of(&self, place: Place) -> Place {
        place.from(self.row, self.col)
    }

    /// Where to compute what is bound for a part of the output: there, or else at the start of scratch.
    #[inline]
    pub fn workplace(&self, output: Place) -> Place {
        if output.is_workable() { output } else { Place::dense(self.scratch.cast::<f32>(), self.passes.cols) }
    }

    /// Reads an input into its workplace, unless it can be worked on where it lies.
    ///
    /// # Safety
    /// Both must cover the block.
    #[inline(always)]
    pub unsafe fn fetch(&self, input: Place, workplace: Place) -> Place {
        if input.is_workable() {
            return input;
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.passes.convert(input, workplace) };
        workplace
    }

    /// Takes results to the output, unless they are there.
    ///
    /// # Safety
    /// Both must cover the block.
    #[inline(always)]
    pub unsafe fn deliver(&self, results: Place, output: Place) {
        if results.origin != output.origin {
            // SAFETY: the caller's promise is the same.
            unsafe { self.passes.convert(results, output) }
        }
    }
}

impl Routines<'_> {
    #[inline]
    pub(super) fn threads_for(&self, elements: usize) -> usize {
        let shares = elements / ELEMENTS_PER_THREAD;
        self.context.executor.filter(|_| shares > 1).map_or(1, |executor| executor.threads().clamp(1, shares))
    }

    /// The elements of a block that goes through one pass: on one thread, all of them.
    #[inline]
    pub(super) fn task_of(&self, elements: usize) -> usize {
        if self.threads_for(elements) == 1 { elements } else { TASK }
    }

    /// Gives each block to `work` once.
    pub(super) fn share(&mut self, split: Split, work: &(dyn Fn(&Block<'_>) + Sync)) -> Result<()> {
        let (engine, Split { rows, cols, block: (height, width), scratch: bytes }) = (self.context.engine()?, split);
        if rows == 0 || cols == 0 {
            return Ok(());
        }
        let run = |row: usize, col: usize, scratch| {
            let passes = Passes { engine, rows: height.min(rows - row), cols: width.min(cols - col) };
            work(&Block { passes, row, col, scratch });
        };
        if bytes == 0 && height >= rows && width >= cols {
            run(0, 0, ptr::null_mut());
            return Ok(());
        }
        let across = cols.div_ceil(width);
        let tasks = rows.div_ceil(height) * across;
        let (threads, executor) = (self.threads_for(rows * cols).min(tasks), self.context.executor);
        Scratch::with(self.context.scratch.as_deref_mut(), |scratch| {
            scratch.workers().run(executor, threads, tasks, bytes, &|scratch, claimed| {
                claimed.for_each(|task| run(task / across * height, task % across * width, scratch));
            })
        })
    }
}
