//! The caller's tensors, and the moving of their rows to and from scratch.

use core::ops::Range;
use core::ptr;

use crate::inventory::{Attend, NextRows, Operation, Pass, Strides};
use crate::view::{Axes, MAX_RANK};
use crate::{DataType, Engine, Error, Result};

const FLOAT: isize = size_of::<f32>() as isize;

/// A matrix of any type and strides.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub origin: *mut u8,
    pub data: DataType,
    pub strides: Strides,
}

impl Matrix {
    /// Contiguous rows of `f32`, which start `stride` floats apart.
    pub fn floats(origin: *mut f32, stride: usize) -> Self {
        Self {
            origin: origin.cast(),
            data: DataType::F32,
            strides: Strides { row: stride as isize * FLOAT, col: FLOAT },
        }
    }

    pub fn transposed(self) -> Self {
        Self { strides: self.strides.transposed(), ..self }
    }

    pub fn from(self, row: usize, col: usize) -> Self {
        Self { origin: self.origin.wrapping_offset(self.strides.offset(row, col)), ..self }
    }

    pub fn has_contiguous_rows(self) -> bool {
        self.strides.col == self.data.size() as isize
    }

    /// Its first rows, to be prefetched if they are contiguous.
    pub fn rows_to_prefetch(self, rows: usize, cols: usize) -> NextRows {
        let Self { origin, strides, data } = self;
        let (stride, row_bytes) = if self.has_contiguous_rows() { (strides.row, cols * data.size()) } else { (0, 0) };
        NextRows { origin, stride, rows, row_bytes }
    }

    /// Copies to a matrix of another type, of which two at least one is `f32`. Bytes are booleans, and become a bias.
    ///
    /// # Safety
    /// Both must have these sizes, and must not overlap.
    pub unsafe fn copy_to(self, engine: &Engine, to: Self, rows: usize, cols: usize) {
        let (operation, data) = match (self.data, to.data) {
            (DataType::F32, DataType::F32) => (Operation::Copy, DataType::F32),
            (DataType::F32, narrow) => (Operation::Narrow, narrow),
            // SAFETY: the caller's promises are the same.
            (DataType::U8, _) => return unsafe { super::mask::booleans_to_bias(self, to, rows, cols) },
            (narrow, _) => (Operation::Widen, narrow),
        };
        let pass = Pass { rows, cols, input: self.strides, output: to.strides, ..Pass::default() };
        // SAFETY: these operations take any strides.
        unsafe { engine.routine(operation, data)(&pass, self.origin, ptr::null(), to.origin) }
    }
}

/// A tensor of `[batch, heads, length, size]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    origin: *const u8,
    pub data: DataType,
    pub dims: [usize; 4],
    /// In bytes, and 0 where it broadcasts.
    strides: [isize; 4],
}

// SAFETY: it stands for a borrowed view. Inputs are only read, and each task writes its own rows of the output.
unsafe impl Sync for Heads {}
// SAFETY: as above.
unsafe impl Send for Heads {}

impl Heads {
    pub fn new(origin: *const u8, axes: &Axes, data: DataType) -> Result<Self> {
        let (outer, axes) = axes.padded.split_at(MAX_RANK - 4);
        if outer.iter().any(|axis| axis.len != 1) {
            return Err(Error::InvalidArgument("attention's tensors have at most 4 dimensions"));
        }
        let bytes = |index: usize| axes[index].stride.wrapping_mul(data.size() as isize);
        let strides = core::array::from_fn(|index| if axes[index].len > 1 { bytes(index) } else { 0 });
        Ok(Self { origin, data, dims: core::array::from_fn(|index| axes[index].len), strides })
    }

    pub fn head(&self, item: usize, head: usize) -> Matrix {
        let [batch, heads, row, col] = self.strides;
        let origin = self.origin.wrapping_offset(Strides { row: batch, col: heads }.offset(item, head)).cast_mut();
        Matrix { origin, data: self.data, strides: Strides { row, col } }
    }

    /// The rows of some queries, as few matrices as will do.
    pub fn runs(&self, queries: &Queries) -> impl Iterator<Item = Run> + Clone {
        let (head_stride, rows, group) = (self.strides[1], queries.rows.len(), queries.group);
        let (token, head) = (queries.tokens.start, queries.rows.start - queries.tokens.start * group);
        let first = self.head(queries.item, queries.head * group).from(token, 0);
        let one_token = queries.tokens.len() == 1;
        let step = if one_token { 1 } else { group };
        (0..step.min(rows)).map(move |row| {
            let (token, head) = if head + row < group { (0, head + row) } else { (1, head + row - group) };
            let mut matrix = first.from(token, 0);
            matrix.origin = matrix.origin.wrapping_offset(head as isize * head_stride);
            if one_token {
                matrix.strides.row = head_stride;
            }
            Run { matrix, first: row, step, rows: if step == 1 { rows } else { (rows - row).div_ceil(step) } }
        })
    }

    /// The rows of these queries, if they are one matrix of `f32` and so can be transposed where they lie.
    pub fn as_floats(&self, queries: &Queries) -> Option<Matrix> {
        let whole = self.runs(queries).next().filter(|run| run.rows == queries.rows.len());
        whole.filter(|_| self.data == DataType::F32).map(|run| run.matrix)
    }

    /// Whether all these queries have the same row.
    pub fn is_shared_by(&self, queries: &Queries) -> bool {
        (self.strides[1] == 0 || queries.group == 1) && (self.strides[2] == 0 || queries.tokens.len() == 1)
    }

    /// Copies these columns of the queries' rows.
    ///
    /// # Safety
    /// The tensor must have them, and `to` must have room.
    pub unsafe fn gather(&self, engine: &Engine, queries: &Queries, cols: &Range<usize>, to: Matrix) {
        for run in self.runs(queries) {
            // SAFETY: the runs cover the queries.
            unsafe { run.matrix.from(0, cols.start).copy_to(engine, run.among(to), run.rows, cols.len()) };
        }
    }

    /// Writes the queries' rows.
    ///
    /// # Safety
    /// The tensor must have them and be writable, and `from` must hold them.
    pub unsafe fn scatter(&self, engine: &Engine, queries: &Queries, from: Matrix) {
        for run in self.runs(queries) {
            // SAFETY: the runs cover the queries.
            unsafe { run.among(from).copy_to(engine, run.matrix, run.rows, self.dims[3]) };
        }
    }
}

/// Some of the queries of one KV head, from all query heads of its GQA group. They are numbered token by token, and
/// then by query head, so that neighbours see about the same keys.
pub(super) struct Queries {
    pub item: usize,
    /// The KV head.
    pub head: usize,
    pub group: usize,
    pub rows: Range<usize>,
    pub tokens: Range<usize>,
}

impl Queries {
    /// Each one's token, counted from the first, with padding that repeats the last.
    ///
    /// # Safety
    /// `positions` must have room for that.
    pub unsafe fn write_positions(&self, positions: *mut f32) {
        let (mut token, mut head) = (0.0, self.rows.start - self.tokens.start * self.group);
        let last = (self.tokens.len() - 1) as f32;
        for row in 0..self.rows.len().next_multiple_of(Attend::LANES) {
            // SAFETY: the caller vouches for the room.
            unsafe { positions.add(row).write(token) };
            head += 1;
            if head == self.group && token < last {
                (token, head) = (token + 1.0, 0);
            }
        }
    }
}

/// Every `step`th of some queries, from `first` on.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub matrix: Matrix,
    pub rows: usize,
    first: usize,
    step: usize,
}

impl Run {
    /// Its rows in a matrix of all the queries.
    fn among(&self, all: Matrix) -> Matrix {
        Matrix {
            strides: Strides { row: all.strides.row * self.step as isize, ..all.strides },
            ..all.from(self.first, 0)
        }
    }
}
