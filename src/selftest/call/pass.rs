//! The calls of a pass, and of the other routines whose jobs contain one.

use core::ptr;

use super::memory::{WORD, grid, optional};
use super::{Input, Output, RunnableRoutine, Source, require};
use crate::inventory::{AddBytes, Form, Normalize, Operation, Pass, Rotate, Strides};
use crate::types::Result;

/// What an operation does with one of the three pointers of a pass. Sizes are those of an element.
#[derive(Clone, Copy)]
enum Access {
    Nothing,
    /// A matrix with contiguous rows.
    Rows(usize),
    /// A matrix with any strides.
    Strided(usize),
    /// An element for each row.
    PerRow(usize),
    /// An element for each row, or one contiguous row for all.
    Broadcast(usize),
    /// Two `f32`s for each element, with any strides.
    Pairs,
    /// A byte for each value of a byte.
    Table,
    /// Each row in this form.
    Staged(Form),
}

impl Access {
    /// Of the input, the operand and the output, where the routine's type has this size.
    fn of(operation: Operation, size: usize) -> Option<[Self; 3]> {
        use Access::*;
        use Operation::*;
        Some(match operation {
            Add | Mul | Blend | Clamp | Sub | Div | Min | Max | Exp | Tanh | Sigmoid | Erf | Gelu | GeluTanh | Silu
            | LeakyRelu | HardSigmoid | HardSwish | Softplus | Log | Sqrt | Sin | Cos | ClampedSwiglu => {
                [Rows(size), Strided(size), Rows(size)]
            }
            AddClamp => [Rows(size), Broadcast(size), Rows(size)],
            RowSum | RowMin | RowMax => [Rows(size), Nothing, PerRow(size)],
            RowRange => [Rows(size), Nothing, PerRow(2 * size)],
            ArgMax => [Rows(size), Nothing, PerRow(size_of::<usize>())],
            Softmax | LogSoftmax => [Rows(size), Nothing, Rows(size)],
            Copy => [Strided(size), Nothing, Strided(size)],
            Lookup => [Strided(size), Table, Strided(size)],
            Widen => [Strided(size), Nothing, Strided(WORD)],
            Narrow => [Strided(WORD), Nothing, Strided(size)],
            Quantize => [Strided(WORD), Pairs, Strided(size)],
            Dequantize => [Strided(size), Pairs, Strided(WORD)],
            ToBf16Pairs => [Rows(size), Nothing, Staged(Form::Bf16Pairs)],
            ToGroups32 => [Rows(size), Nothing, Staged(Form::Groups32)],
            ToGroups256 => [Rows(size), Nothing, Staged(Form::Groups256)],
            ToU8Quads => [Strided(size), Nothing, Staged(Form::U8Quads)],
            ToI8Quads => [Strided(size), Nothing, Staged(Form::I8Quads)],
            ToU16Quads => [Strided(size), Nothing, Staged(Form::U16Quads)],
            _ => return None,
        })
    }

    /// Whether it stays within this memory, in a pass of these rows and columns.
    fn fits(self, memory: Input<'_>, [rows, cols]: [usize; 2], strides: Strides) -> bool {
        let axes @ [down, _] = grid([rows, cols], strides);
        let steps_by = |size: usize| strides.col == size as isize;
        match self {
            Self::Nothing => true,
            Self::Rows(size) => steps_by(size) && memory.holds(&[down], cols, size),
            Self::Strided(size) => memory.holds(&axes, 1, size),
            Self::PerRow(size) => memory.holds(&[down], 1, size),
            Self::Broadcast(size) => {
                (strides.col == 0 || strides.row == 0 && steps_by(size)) && memory.holds(&axes, 1, size)
            }
            Self::Pairs => memory.holds(&axes, 2, WORD),
            Self::Table => memory.holds(&[], 256, 1),
            Self::Staged(form) => {
                steps_by(form.quant_size()) && memory.holds(&[down], form.bytes(cols).div_ceil(WORD), WORD)
            }
        }
    }
}

/// The input and the operand of a pass, once all three of its accesses are known to fit.
fn sources<'a>(
    pass: &Pass,
    [reads, operates, writes]: [Access; 3],
    [x, y]: [Source<'a>; 2],
    output: &Output<'a>,
) -> Result<[*const u8; 2]> {
    let size = [pass.rows, pass.cols];
    let (x, y) = (output.resolve(x, pass.input == pass.output)?, output.resolve(y, pass.operand == pass.output)?);
    require(!size.contains(&0) && reads.fits(x, size, pass.input) && operates.fits(y, size, pass.operand))?;
    require(writes.fits(output.as_input(), size, pass.output))?;
    Ok([x.as_ptr(), y.as_ptr()])
}

/// The input of a pass that makes a contiguous row of each row, and has no operand.
fn row_source<'a>(pass: &Pass, size: usize, x: Source<'a>, output: &Output<'a>) -> Result<*const u8> {
    Ok(sources(pass, [Access::Rows(size), Access::Nothing, Access::Rows(size)], [x, Source::NULL], output)?[0])
}

impl RunnableRoutine<Pass> {
    pub fn call<'a>(&self, pass: &Pass, x: Source<'a>, operand: Source<'a>, output: Output<'a>) -> Result<()> {
        let accesses = Access::of(self.operation, self.data.size());
        let accesses = accesses.ok_or(crate::types::Error::InvalidArgument("its operation does not take a pass"))?;
        let [x, operand] = sources(pass, accesses, [x, operand], &output)?;
        // SAFETY: this CPU may run the code, and all that its operation reads and writes in this pass is borrowed.
        unsafe { (self.entry)(pass, x, operand, output.as_mut_ptr()) };
        Ok(())
    }
}

impl RunnableRoutine<AddBytes> {
    pub fn call<'a>(&self, job: &AddBytes, inputs: [Source<'a>; 2], output: Output<'a>) -> Result<()> {
        let [x, y] = sources(&job.pass, [Access::Strided(1); 3], inputs, &output)?;
        // SAFETY: this CPU may run the code, and all three matrices have the pass's sizes.
        unsafe { (self.entry)(job, x, y, output.as_mut_ptr()) };
        Ok(())
    }
}

impl RunnableRoutine<Normalize> {
    pub fn call<'a>(
        &self,
        pass: Pass,
        [scale, bias]: [Option<&[f32]>; 2],
        epsilon: f32,
        x: Source<'a>,
        output: Output<'a>,
    ) -> Result<()> {
        let job = Normalize { pass, scale: optional(scale, pass.cols)?, bias: optional(bias, pass.cols)?, epsilon };
        let x = row_source(&pass, self.data.size(), x, &output)?;
        // SAFETY: this CPU may run the code. Both matrices have the pass's sizes, and the parameters its columns.
        unsafe { (self.entry)(&job, x, ptr::null(), output.as_mut_ptr()) };
        Ok(())
    }
}

impl RunnableRoutine<Rotate> {
    /// The columns of `pass` are those of all heads. The cosines and the sines each come with the stride of their rows.
    pub fn call<'a>(
        &self,
        pass: Pass,
        [heads, pairs]: [usize; 2],
        tables: [(Input<'_>, isize); 2],
        x: Source<'a>,
        output: Output<'a>,
    ) -> Result<()> {
        let x = row_source(&pass, self.data.size(), x, &output)?;
        require(pass.cols.is_multiple_of(heads) && pairs <= pass.cols / heads / 2)?;
        require(tables.iter().all(|&(table, stride)| table.holds(&[(pass.rows, stride)], pairs, WORD)))?;
        let (angles, angle_strides) = (tables.map(|(table, _)| table.as_ptr().cast()), tables.map(|table| table.1));
        let job = Rotate { pass: Pass { cols: pass.cols / heads, ..pass }, heads, pairs, angles, angle_strides };
        // SAFETY: this CPU may run the code. Both matrices have the job's heads, and the tables its rows and pairs.
        unsafe { (self.entry)(&job, x, ptr::null(), output.as_mut_ptr()) };
        Ok(())
    }
}
