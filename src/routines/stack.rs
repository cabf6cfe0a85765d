//! Tensors as stacks of matrices.

use core::array;

use super::io::{View, check_output};
use crate::types::{Error, Result};
use crate::view::{BatchDims, MAX_RANK, Raw, RawMatrix, count_of};

const ROWS: usize = MAX_RANK - 2;
const COLS: usize = MAX_RANK - 1;

type Tensor<'a> = Raw<'a, MAX_RANK>;

/// An input and an output with the same dimensions.
#[derive(Clone, Copy)]
pub(super) struct Stack<'a>([Tensor<'a>; 2]);

impl<'a> Stack<'a> {
    /// `dims` are those of a side that is a tensor.
    pub fn new(dims: &[usize; MAX_RANK], input: &View<'a>, output: &View<'a>) -> Result<Self> {
        Ok(Self([shaped(input, dims)?, shaped(output, dims)?]))
    }

    pub fn in_place(tensor: Tensor<'a>) -> Self {
        Self([tensor; 2])
    }

    pub fn without_output(&self) -> Self {
        Self::in_place(self.0[0])
    }

    pub fn batch(&self) -> BatchDims {
        array::from_fn(|axis| self.0[0].dims[axis])
    }

    pub fn matrix_dims(&self) -> [usize; 2] {
        [self.0[0].dims[ROWS], self.0[0].dims[COLS]]
    }

    pub fn items(&self) -> usize {
        count_of(&self.batch())
    }

    /// The matrices of one item. If there are no items, the first has no rows.
    pub fn item(&self, item: usize) -> [RawMatrix<'a>; 2] {
        let batch = self.batch();
        self.0.map(|side| if batch.contains(&0) { side.last_axes() } else { side.item(&batch, item) })
    }

    /// Moves leading dimensions into the rows, for as long as one stride on each side leads through those.
    pub fn flattened(&self) -> Self {
        let mut sides = self.0;
        for axis in (0..ROWS).rev().filter(|&axis| self.0[0].dims[axis] != 1) {
            if sides[0].dims[ROWS] == 1 {
                let mut order: [usize; MAX_RANK] = array::from_fn(|axis| axis);
                order.swap(axis, ROWS);
                sides = sides.map(|side| side.axes(order));
            } else if sides.iter().all(|side| side.is_joinable(axis, ROWS)) {
                sides = sides.map(|side| side.joined(axis, ROWS));
            } else {
                break;
            }
        }
        Self(sides)
    }
}

/// The elements of a view, with these dimensions.
fn shaped<'a>(view: &View<'a>, dims: &[usize; MAX_RANK]) -> Result<Tensor<'a>> {
    if let View::Tensor(tensor) = view {
        check_output([dims[ROWS], dims[COLS]], [tensor.dims[ROWS], tensor.dims[COLS]])?;
        let mut batch = dims.iter().zip(tensor.dims).take(ROWS);
        batch.try_for_each(|(&dim, len)| Error::check_size("a leading dimension of the output", dim, len))?;
        return Ok(*tensor);
    }
    let rows = view.shaped([count_of(&dims[..COLS]), dims[COLS]])?.with_outer_axes();
    Ok((0..ROWS).fold(rows, |rest: Tensor<'a>, axis| {
        let inner = count_of(&dims[axis + 1..COLS]);
        rest.runs(axis, ROWS, dims[axis], inner, inner)
    }))
}
