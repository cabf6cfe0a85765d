//! Operators that move elements without computing on them.

use super::io::Io;
use super::io::sealed::Resolvable;
use super::split::Split;
use super::{InOut, Output, Routines};
use crate::engine::Engine;
use crate::inventory::Operation;
use crate::types::{DataType, Element, Error, Result};
use crate::view::{MatRef, RawMatrix, TensorRef};

impl Routines<'_> {
    /// Replaces each `u8` or `i8` with the table's entry for its bits, so -1 takes entry 255.
    #[inline]
    pub fn lookup<T: Element>(self, table: &[T; 256], io: impl InOut) -> Result<()> {
        let io = &mut io.resolve()?;
        if !(io.input.data.is_byte() && T::TYPE.is_byte() && io.output.data == T::TYPE) {
            return Err(Error::InvalidArgument("a lookup takes i8 or u8 to its table's type, which is one of those"));
        }
        let table = RawMatrix::of_slice(table);
        // SAFETY: the routine takes bytes with any strides on both sides, and the table has its 256 entries.
        self.move_blocks(io, |engine, input, output| unsafe {
            engine.pass((Operation::Lookup, DataType::U8), [&input, &table, &output], [0.0; 2]);
        })
    }

    /// Writes the input's columns as the output's rows, bit for bit. Both have the same type, which may be any.
    #[inline]
    pub fn transpose<T: Element>(self, input: MatRef<'_, T>, output: impl Output) -> Result<()> {
        self.copy(&mut (input.t(), output).resolve()?)
    }

    /// [Transposes](Self::transpose) each matrix of a batch. With a [permuted](TensorRef::permuted) input, it puts
    /// dimensions in any order.
    #[inline]
    pub fn transpose_batch<T: Element>(self, input: TensorRef<'_, T>, output: impl Output) -> Result<()> {
        self.copy(&mut (input.t(), output).resolve()?)
    }

    fn copy(self, io: &mut Io<'_>) -> Result<()> {
        if io.output.data != io.input.data {
            return Err(Error::InvalidArgument("a transposition keeps its type; `map` converts a transposed view"));
        }
        if io.input.data.size() == 8 && !cfg!(feature = "f64") {
            return Err(Error::NotInBuild { feature: "f64" });
        }
        self.move_blocks(io, |engine, input, output| engine.copy(input, output))
    }

    fn move_blocks(
        mut self,
        io: &mut Io<'_>,
        pass: impl Fn(&Engine, RawMatrix<'_>, RawMatrix<'_>) + Sync,
    ) -> Result<()> {
        let (engine, io) = (self.context.engine()?, &*io.flatten().run_along_output());
        let split = Split::of(io, self.task_of(engine, io));
        self.share(engine, io, split, &|block| pass(engine, block.input, block.output))
    }
}
