//! Lists of steps over a matrix.

use core::ops::Range;

use super::io::{Io, is_workable};
use super::split::{Split, hot_block};
use super::{InOut, Routines};
use crate::engine::Engine;
use crate::inventory::Operation;
use crate::step::{Operand, Step};
use crate::types::{DataType, Error, Result};
use crate::view::{NO_BATCH, RawMatrix, require};

impl Routines<'_> {
    /// Applies the steps in order to each element, in blocks that stay in the L1 cache. With no steps, it converts
    /// from one float type to another, to the nearest and with ties to even.
    #[inline]
    pub fn map(mut self, steps: &[Step<'_>], io: impl InOut) -> Result<()> {
        self.run_steps(steps, &Io::of_floats(io)?)
    }

    fn run_steps(&mut self, steps: &[Step<'_>], io: &Io<'_>) -> Result<()> {
        let (Io { input, output }, rows, cols) = (io, io.input.rows(), io.input.cols());
        for step in steps {
            check(step, rows, cols)?;
        }
        let engine = self.context.engine()?;
        // Work that needs no blocks, no scratch and no threads goes straight to its routines.
        let is_direct = match steps.len() {
            0 => io.is_contiguous() && io.has_workable_side(),
            count => io.is_workable() && (count == 1 || rows * cols <= hot_block(engine, None)),
        };
        if !is_direct || rows == 0 || cols < rows.min(2) || self.threads_for(engine, rows * cols) > 1 {
            return self.map_blocks(engine, steps, io);
        }
        if steps.is_empty() {
            engine.copy(*input, *output);
            return Ok(());
        }
        apply(engine, steps, [input, output], false, [0..rows, 0..cols]);
        Ok(())
    }

    #[inline(never)]
    fn map_blocks(&mut self, engine: &Engine, steps: &[Step<'_>], io: &Io<'_>) -> Result<()> {
        let (io @ Io { input, output }, transposed) = io.along_output();
        let only_converts = steps.is_empty() && io.has_workable_side();
        let is_one_pass = only_converts || steps.len() == 1 && io.is_workable();
        let elements =
            if is_one_pass { self.task_of(engine, io.dims()) } else { hot_block(engine, self.context.executor) };
        let split = Split::of(&io, elements).staged_if(!only_converts && !is_workable(&output));
        self.share(engine, split, &|block| {
            let (input, output) = (block.of(input), block.of(output));
            if only_converts {
                return block.deliver(input, output);
            }
            let workplace = block.workplace(output);
            let x = block.fetch(input, workplace);
            apply(engine, steps, [&x, &workplace], transposed, [block.rows.clone(), block.cols.clone()]);
            block.deliver(workplace, output);
        })
    }
}

#[inline(always)]
fn check(step: &Step<'_>, rows: usize, cols: usize) -> Result<()> {
    match step.operand() {
        Some(Operand::Batch(_)) => Err(Error::InvalidArgument("a map has no batch; give its operand as a matrix")),
        _ => step.check(rows, cols),
    }
}

/// Runs the steps from `x` into the workplace, both of which are this block of the perhaps transposed matrix.
#[inline(always)]
fn apply(
    engine: &Engine,
    steps: &[Step<'_>],
    [mut x, workplace]: [&RawMatrix<'_>; 2],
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
            Some(operand @ Operand::PerColumn(_)) => pass(&operand.block((&NO_BATCH, 0), is_transposed, block.clone())),
            Some(operand @ Operand::Scalar(_)) => pass(&operand.block((&NO_BATCH, 0), is_transposed, block.clone())),
            Some(operand @ Operand::Matrix(_)) => pass(&operand.block((&NO_BATCH, 0), is_transposed, block.clone())),
            Some(operand) => apply_any(engine, operation, operand, [x, workplace], is_transposed, block.clone()),
        }
        x = workplace;
    }
}

/// One step, whose operand may have 16 bits.
#[inline(never)]
fn apply_any(
    engine: &Engine,
    operation: Operation,
    operand: &Operand<'_>,
    [x, workplace]: [&RawMatrix<'_>; 2],
    is_transposed: bool,
    block: [Range<usize>; 2],
) {
    engine.elementwise(operation, [*x, operand.block((&NO_BATCH, 0), is_transposed, block), *workplace], [0.0; 2]);
}
