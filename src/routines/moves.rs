//! Operators that move elements without computing on them.

use super::io::Io;
use super::io::sealed::Resolvable;
use super::place::Place;
use super::split::Split;
use super::{InOut, Output, Routines};
use crate::inventory::{Operation, Strides};
use crate::{DataType, Element, Error, MatRef, Result};

impl Routines<'_> {
    /// Replaces each `u8` or `i8` with the table's entry for its bits, so -1 takes entry 255.
    #[inline]
    pub fn lookup<T: Element>(self, table: &[T; 256], io: impl InOut) -> Result<()> {
        let io = io.resolve()?;
        if !(io.input.data.is_byte() && T::TYPE.is_byte() && io.output.data == T::TYPE) {
            return Err(Error::InvalidArgument("a lookup takes i8 or u8 to its table's type, which is one of those"));
        }
        self.move_blocks(Operation::Lookup, DataType::U8, Place::new(table.as_ptr(), Strides::default()), io)
    }

    /// Writes the input's columns as the output's rows, bit for bit. Both have the same type, which may be any.
    #[inline]
    pub fn transpose<T: Element>(self, input: MatRef<'_, T>, output: impl Output) -> Result<()> {
        let io = (input.t(), output).resolve()?;
        if io.output.data != T::TYPE {
            return Err(Error::InvalidArgument("a transposition keeps its type; `map` converts a transposed view"));
        }
        let of_its_size = match size_of::<T>() {
            1 => DataType::U8,
            2 => DataType::F16,
            4 => DataType::F32,
            _ if cfg!(feature = "f64") => DataType::F64,
            _ => return Err(Error::NotInBuild { feature: "f64" }),
        };
        self.move_blocks(Operation::Copy, of_its_size, Place::NOWHERE, io)
    }

    fn move_blocks(mut self, operation: Operation, data: DataType, operand: Place, io: Io) -> Result<()> {
        let (io @ Io { input, output, rows, cols }, _) = io.along_output();
        // SAFETY: both routines take any strides, and the block is this thread's.
        self.share(Split::of(&io, self.task_of(rows * cols)), &|block| unsafe {
            block.passes.run(operation, data, [block.of(input), operand, block.of(output)], [0.0; 2]);
        })
    }
}
