//! Lists of steps over a matrix, or a batch of them.

use core::ops::Range;

use super::io::{Io, is_workable};
use super::split::{Split, hot_block};
use super::{InOut, Routines};
use crate::engine::Engine;
use crate::inventory::Operation;
use crate::step::{Operand, Step};
use crate::types::{DataType, Result};
use crate::view::{BatchDims, NO_BATCH, RawMatrix, require};

impl Routines<'_> {
    /// Applies the steps in order to each element, in blocks that stay in the L1 cache. With no steps, it converts
    /// from one float type to another, to the nearest and with ties to even.
    ///
    /// To the steps' [operands](Operand), a tensor is a batch of matrices, as it is in an epilogue.
    #[inline]
    pub fn map(mut self, steps: &[Step<'_>], io: impl InOut) -> Result<()> {
        self.run_steps(steps, &mut Io::of_floats(io)?)
    }

    fn run_steps(&mut self, steps: &[Step<'_>], io: &mut Io<'_>) -> Result<()> {
        let (Io { input, output, .. }, [rows, cols]) = (&*io, io.dims());
        for step in steps {
            check(step, io)?;
        }
        let engine = self.context.engine()?;
        // Work that needs no blocks, no scratch and no threads goes straight to its routines.
        let is_direct = match steps.len() {
            0 => io.is_contiguous() && io.has_workable_side(),
            count => io.is_workable() && (count == 1 || rows * cols <= hot_block(engine, None)),
        };
        if !is_direct || cols < rows.min(2) || !self.is_one_task(engine, io) {
            return self.map_blocks(engine, steps, io);
        }
        if steps.is_empty() {
            engine.copy(*input, *output);
            return Ok(());
        }
        apply(engine, steps, [input, output], (&NO_BATCH, 0), false, [0..rows, 0..cols]);
        Ok(())
    }

    #[inline(never)]
    fn map_blocks(&mut self, engine: &Engine, steps: &[Step<'_>], io: &mut Io<'_>) -> Result<()> {
        let treats_rows_alike =
            |step: &Step<'_>| matches!(step.operand(), None | Some(Operand::Scalar(_) | Operand::PerColumn(_)));
        if steps.iter().all(treats_rows_alike) {
            io.flatten();
        }
        let io = &*io.run_along_output();
        let only_converts = steps.is_empty() && io.has_workable_side();
        let is_one_pass = only_converts || steps.len() == 1 && io.is_workable();
        let elements = if is_one_pass { self.task_of(engine, io) } else { hot_block(engine, self.context.executor) };
        let split = Split::of(io, elements).staged_if(!only_converts && !is_workable(&io.output));
        let batch = &io.batch();
        self.share(engine, io, split, &|block| {
            let (input, output) = (block.input, block.output);
            if only_converts {
                return block.deliver(input, output);
            }
            let workplace = block.workplace(output);
            let x = block.fetch(input, workplace);
            let ranges = [block.rows.clone(), block.cols.clone()];
            apply(engine, steps, [&x, &workplace], (batch, block.item), io.is_transposed, ranges);
            block.deliver(workplace, output);
        })
    }
}

#[inline(always)]
fn check(step: &Step<'_>, io: &Io<'_>) -> Result<()> {
    if let Some(Operand::Batch(matrices)) = step.operand() {
        matrices.axes.check_broadcast(&io.batch())?;
    }
    let [rows, cols] = io.given_dims();
    step.check(rows, cols)
}

/// Runs the steps from `x` into the workplace, both of which are this block of an item's perhaps transposed matrix.
#[inline(always)]
fn apply(
    engine: &Engine,
    steps: &[Step<'_>],
    [mut x, workplace]: [&RawMatrix<'_>; 2],
    item: (&BatchDims, usize),
    is_transposed: bool,
    block: [Range<usize>; 2],
) {
    require(is_workable(x) && is_workable(workplace));
    require(x.rows() == workplace.rows() && x.cols() == workplace.cols());
    require(x.rows() == block[0].len() && x.cols() == block[1].len());
    for step in steps {
        let (operation, operand, [a, b]) = step.routine();
        // SAFETY: a step's routine is elementwise, and its views are workable. Its operand is `f32`, of their size.
        let pass = |y: &RawMatrix<'_>| unsafe {
            engine.pass((operation, DataType::F32), [x, y, workplace], [a.into(), b.into()])
        };
        // The usual operands have arms of their own, since a view that is built in memory stalls a small call.
        match operand {
            None => pass(&RawMatrix::EMPTY),
            Some(operand @ Operand::PerColumn(_)) => pass(&operand.block(item, is_transposed, block.clone())),
            Some(operand @ Operand::Scalar(_)) => pass(&operand.block(item, is_transposed, block.clone())),
            Some(operand @ Operand::Matrix(_)) => pass(&operand.block(item, is_transposed, block.clone())),
            Some(operand) => {
                apply_any(engine, (operation, [a, b]), operand, [x, workplace], item, is_transposed, block.clone())
            }
        }
        x = workplace;
    }
}

/// One step, whose operand may have 16 bits or a batch.
#[inline(never)]
fn apply_any(
    engine: &Engine,
    (operation, scalars): (Operation, [f32; 2]),
    operand: &Operand<'_>,
    [x, workplace]: [&RawMatrix<'_>; 2],
    item: (&BatchDims, usize),
    is_transposed: bool,
    block: [Range<usize>; 2],
) {
    engine.elementwise(operation, [*x, operand.block(item, is_transposed, block), *workplace], scalars.map(f64::from));
}
