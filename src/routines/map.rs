//! Lists of steps over a matrix.

use super::io::Io;
use super::place::{Passes, Place};
use super::split::{HOT_BLOCK, Split};
use super::{InOut, Operand, Routines, Step};
use crate::{DataType, Error, Result};

impl Routines<'_> {
    /// Applies the steps in order to each element, in blocks that stay in the L1 cache. With no steps, it converts
    /// from one float type to another, to the nearest and with ties to even.
    #[inline]
    pub fn map(mut self, steps: &[Step<'_>], io: impl InOut) -> Result<()> {
        self.run_steps(steps, &Io::of_floats(io)?)
    }

    fn run_steps(&mut self, steps: &[Step<'_>], io: &Io) -> Result<()> {
        let Io { input, output, rows, cols } = *io;
        for step in steps {
            check(step, rows, cols)?;
        }
        // Work that needs no blocks, no scratch and no threads goes straight to its routines.
        let is_direct = match steps.len() {
            0 => input.has_contiguous_rows() && output.has_contiguous_rows() && io.has_workable_side(),
            count => io.is_workable() && (count == 1 || rows * cols <= HOT_BLOCK),
        };
        if !is_direct || rows == 0 || cols < rows.min(2) || self.threads_for(rows * cols) > 1 {
            return self.map_blocks(steps, io);
        }
        let passes = Passes { engine: self.context.engine()?, rows, cols };
        // SAFETY: the steps were checked against both matrices, which are borrowed for the call.
        unsafe {
            if steps.is_empty() {
                passes.convert(input, output);
            }
            apply(passes, steps, input, output, |operand| operand);
        }
        Ok(())
    }

    #[inline(never)]
    fn map_blocks(&mut self, steps: &[Step<'_>], io: &Io) -> Result<()> {
        let (io @ Io { input, output, rows, cols }, transposed) = io.along_output();
        let only_converts = steps.is_empty() && io.has_workable_side();
        let is_one_pass = only_converts || steps.len() == 1 && io.is_workable();
        let elements = if is_one_pass { self.task_of(rows * cols) } else { HOT_BLOCK };
        let split = Split::of(&io, elements).staged_if(!only_converts && !output.is_workable());
        self.share(split, &|block| {
            let (input, output) = (block.of(input), block.of(output));
            let workplace = block.workplace(output);
            // SAFETY: the steps were checked against both matrices, and the block and its scratch are this thread's.
            unsafe {
                let x = block.fetch(input, workplace);
                let locate = |operand: Place| block.of(operand.transposed_if(transposed));
                block.deliver(apply(block.passes, steps, x, workplace, locate), output);
            }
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

/// Runs the steps on `x`, and says where the results are: in the workplace, unless there are no steps.
///
/// # Safety
/// Both must be workable and cover the block, as must each operand once it is located.
#[inline(always)]
unsafe fn apply(
    passes: Passes<'_>,
    steps: &[Step<'_>],
    mut x: Place,
    workplace: Place,
    locate: impl Fn(Place) -> Place,
) -> Place {
    for step in steps {
        let (operation, operand, scalars) = step.routine();
        let y = operand.map_or(Place::NOWHERE, |operand| locate(operand.place()));
        // SAFETY: the caller's promises are the same.
        unsafe { passes.step(operation, DataType::F32, [x, y, workplace], scalars.map(f64::from)) };
        x = workplace;
    }
    x
}
