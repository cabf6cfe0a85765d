//! All of a delta rule or a scan that its plan depends on.

use super::batch::{Batch, check_types};
use super::{Options, Recurrence};
use crate::inventory::Operation;
use crate::types::{Error, Result};
use crate::view::RawShape;

pub(super) struct Problem<'a> {
    pub operation: Operation,
    pub batch: Batch<'a>,
    pub tiles_heads: bool,
    pub heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Whether the rows of a state are contiguous, as the routines need.
    pub has_state_rows: bool,
    /// The bytes from one of those to the next.
    pub state_stride: isize,
}

impl<'a> Problem<'a> {
    pub fn new(operation: Operation, options: &Options<'a>, values: &RawShape<4>, state: &RawShape<4>) -> Result<Self> {
        let ([items, tokens, heads, value_size], key_size) = (values.dims, state.dims[2]);
        check_types(&[values.data], state.data)?;
        Error::check_size("the heads of the state, as the values'", heads, state.dims[1])?;
        Error::check_size("the columns of the state, one for each element of a value", value_size, state.dims[3])?;
        if !(1..=Recurrence::MAX_KEY_SIZE).contains(&key_size) {
            return Err(Error::InvalidArgument("a state has from 1 to 1024 rows, one for each element of a key"));
        }
        Ok(Self {
            operation,
            batch: Batch::new(options.sequences, [items, tokens], state.dims[0])?,
            tiles_heads: options.tiles_heads,
            heads,
            key_size,
            value_size,
            has_state_rows: state.is_contiguous(3) || value_size == 1,
            state_stride: state.strides[2],
        })
    }
}
