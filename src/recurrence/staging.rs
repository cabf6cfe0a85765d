//! Copies of the rows that routines cannot take as they lie.

use crate::engine::Engine;
use crate::types::DataType;
use crate::view::{RawMatrix, Room};

/// A thread's scratch. Its plan gives each operand an offset in that.
#[derive(Clone, Copy)]
pub(super) struct Staging<'a> {
    pub engine: &'a Engine,
    pub room: Room<'a>,
}

impl<'a> Staging<'a> {
    #[inline(always)]
    pub fn matrix(self, dims: [usize; 2], offset: usize) -> RawMatrix<'a> {
        self.room.at(offset).matrix(DataType::F32, dims)
    }

    /// Contiguous rows of `f32` to write: these, or else some that [`Staging::deliver`] will copy to them.
    #[inline(always)]
    pub fn workplace(self, rows: RawMatrix<'a>, offset: usize) -> RawMatrix<'a> {
        if rows.data == DataType::F32 && rows.has_contiguous_rows() { rows } else { self.matrix(rows.dims, offset) }
    }

    /// The same with their values.
    #[inline(always)]
    pub fn fetch(self, rows: RawMatrix<'a>, offset: usize) -> RawMatrix<'a> {
        let workplace = self.workplace(rows, offset);
        self.deliver(rows, workplace);
        workplace
    }

    /// Copies, unless both are the same rows.
    #[inline(always)]
    pub fn deliver(self, from: RawMatrix<'_>, to: RawMatrix<'_>) {
        if from.origin() != to.origin() {
            self.engine.copy(from, to);
        }
    }
}
