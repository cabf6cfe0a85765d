//! Cuts matrices into blocks, and shares them among threads.

use core::ops::Range;

use super::Routines;
use super::io::{Io, is_workable};
use crate::context::Scratch;
use crate::engine::Engine;
use crate::executor::{Executor, Tasks};
use crate::tuning::CostModel;
use crate::types::{DataType, Result};
use crate::view::{RawMatrix, Room};

/// The elements of a block that goes through one pass: enough that claiming it costs nothing.
pub(super) const TASK: usize = 8192;
/// The columns of a block whose input runs the other way, so that it has whole cache lines on both sides.
const CROSSWISE_WIDTH: usize = 128;

/// The elements of a block that goes through several passes, and stays in the L1 cache between them.
#[inline(always)]
pub(super) fn hot_block(engine: &Engine, executor: Option<&dyn Executor>) -> usize {
    engine.dispatcher().planner(executor).budgets.passes / size_of::<f32>()
}

/// How each matrix is cut.
#[derive(Clone, Copy)]
pub(super) struct Split {
    /// The rows of a block.
    pub height: usize,
    width: usize,
    /// The bytes of scratch that a block needs.
    scratch: usize,
}

impl Split {
    /// Blocks of up to this many elements and columns, with no scratch.
    #[inline]
    pub fn new([rows, cols]: [usize; 2], elements: usize, width: usize) -> Self {
        let width = width.min(cols).max(1);
        let height = if rows * width <= elements { rows } else { elements / width };
        Self { height: height.max(1), width, scratch: 0 }
    }

    /// Blocks of up to this many elements, shaped for an input and an output whose rows run along the output.
    #[inline]
    pub fn of(io: &Io<'_>, elements: usize) -> Self {
        match io.input.is_contiguous(1) || io.input.rows() == 1 {
            true => Self::new(io.dims(), elements, elements),
            false => Self::new(io.dims(), elements.min(TASK), CROSSWISE_WIDTH),
        }
    }

    /// The same with scratch for a block of `f32`, if that is needed.
    pub fn staged_if(self, needed: bool) -> Self {
        Self { scratch: if needed { self.height * self.width * size_of::<f32>() } else { 0 }, ..self }
    }
}

/// A part of one matrix.
pub(super) struct Block<'a> {
    engine: &'a Engine,
    pub input: RawMatrix<'a>,
    pub output: RawMatrix<'a>,
    /// Which matrix of the batch it lies in.
    pub item: usize,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    scratch: Room<'a>,
}

impl<'a> Block<'a> {
    /// The caller's rows that it meets, as numbered through all the matrices.
    #[inline(always)]
    pub fn given_rows(&self, io: &Io<'_>) -> Range<usize> {
        let own = if io.is_transposed { &self.cols } else { &self.rows };
        let before = self.item * io.dims()[usize::from(io.is_transposed)];
        before + own.start..before + own.end
    }

    /// Where to compute what is bound for a part of the output: there, or else in scratch.
    #[inline(always)]
    pub fn workplace(&self, output: RawMatrix<'a>) -> RawMatrix<'a> {
        if is_workable(&output) { output } else { self.scratch.matrix(DataType::F32, output.dims) }
    }

    /// Reads an input into its workplace, unless it can be worked on where it lies.
    #[inline(always)]
    pub fn fetch(&self, input: RawMatrix<'a>, workplace: RawMatrix<'a>) -> RawMatrix<'a> {
        if is_workable(&input) {
            return input;
        }
        self.engine.copy(input, workplace);
        workplace
    }

    /// Takes results to the output, unless they are there.
    #[inline(always)]
    pub fn deliver(&self, results: RawMatrix<'_>, output: RawMatrix<'_>) {
        if results.origin() != output.origin() {
            self.engine.copy(results, output);
        }
    }
}

impl Routines<'_> {
    /// The threads that this many elements repay. A typical routine costs about as much as converting them.
    #[inline]
    pub(super) fn threads_for(&self, engine: &Engine, elements: usize) -> usize {
        let Some(executor) = self.context.executor else { return 1 };
        let model = engine.dispatcher().planner(None).model;
        let work = CostModel::lines(elements, size_of::<f32>()) * model.convert;
        // A small call does not even ask the executor how many threads it has.
        if work < 2.0 * model.thread { 1 } else { engine.dispatcher().planner(Some(executor)).threads_for(work) }
    }

    /// The elements of a block that goes through one pass: on one thread, all of them.
    #[inline]
    pub(super) fn task_of(&self, engine: &Engine, io: &Io<'_>) -> usize {
        if self.threads_for(engine, io.elements()) == 1 { io.elements() } else { TASK }
    }

    /// Whether the work is one matrix that is not empty, and too small to share.
    #[inline(always)]
    pub(super) fn is_one_task(&self, engine: &Engine, io: &Io<'_>) -> bool {
        let [rows, cols] = io.dims();
        io.is_one_matrix() && rows * cols > 0 && self.threads_for(engine, rows * cols) == 1
    }

    /// Gives each block to `work` once.
    pub(super) fn share(
        &mut self,
        engine: &Engine,
        io: &Io<'_>,
        Split { height, width, scratch }: Split,
        work: &(dyn Fn(&Block<'_>) + Sync),
    ) -> Result<()> {
        let [rows, cols] = io.dims();
        if rows == 0 || cols == 0 {
            return Ok(());
        }
        if scratch == 0 && height >= rows && width >= cols && io.is_one_matrix() {
            let Io { input, output, .. } = *io;
            work(&Block { engine, input, output, item: 0, rows: 0..rows, cols: 0..cols, scratch: Room::EMPTY });
            return Ok(());
        }
        // Small matrices go several to a task.
        let items = if io.is_one_matrix() { 1 } else { (TASK / (rows * cols)).max(1) };
        let tasks =
            Tasks::new([cols, rows, io.items()], [width, height, items], self.threads_for(engine, io.elements()));
        let (tasks, executor) = (Tasks { scratch, ..tasks }, self.context.executor);
        Scratch::with(self.context.scratch.as_deref_mut(), |scratch| {
            let mut scheduler = scratch.resources(executor).scheduler;
            scheduler.run(&tasks, |[cols, rows, items], scratch, (): &mut ()| {
                for item in items {
                    let [input, output] = io.item(item);
                    let (input, output) =
                        (input.block(rows.clone(), cols.clone()), output.block(rows.clone(), cols.clone()));
                    work(&Block { engine, input, output, item, rows: rows.clone(), cols: cols.clone(), scratch });
                }
            })
        })
    }
}
