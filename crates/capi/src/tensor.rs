//! The struct that describes every array, and the functions that fill it in.

use std::ffi::c_void;

use millstone::Error;

use crate::pointers::answer;
use crate::status::millstone_status;
use crate::types::{describe, millstone_type};

/// The most dimensions of a tensor.
pub const MILLSTONE_MAX_RANK: usize = 8;

/// A strided view of the caller's memory. One of all zeros is absent.
///
/// Where a matrix is wanted, a vector is one row. The memory that an output spans, gaps included, may not overlap what
/// another argument spans.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct millstone_tensor {
    /// The view's lowest address, aligned for its type. With a negative stride, index 0 lies at the far end.
    pub(crate) data: *mut c_void,
    /// The size of the memory at `data`. A view that reaches past it is refused.
    pub(crate) bytes: usize,
    /// The type of its elements.
    pub(crate) r#type: millstone_type,
    /// How many of `dims` and `strides` count.
    pub(crate) rank: u32,
    /// The length of each dimension, the outermost first.
    pub(crate) dims: [usize; MILLSTONE_MAX_RANK],
    /// The elements from one index to the next. They may be negative, and an input's may be 0.
    pub(crate) strides: [isize; MILLSTONE_MAX_RANK],
}

/// A row-major tensor with no gaps. If `dims` is null or `rank` is too large, calls will refuse it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_dense(
    r#type: millstone_type,
    data: *const c_void,
    bytes: usize,
    rank: usize,
    dims: *const usize,
) -> millstone_tensor {
    let mut tensor = millstone_tensor { data: data.cast_mut(), bytes, r#type, rank: u32::MAX, ..Default::default() };
    // SAFETY: the header's contract.
    if let Ok(dims) = unsafe { crate::pointers::array(dims, rank, MILLSTONE_MAX_RANK, "dims") } {
        let mut stride = 1usize;
        for (axis, &len) in dims.iter().enumerate().rev() {
            (tensor.dims[axis], tensor.strides[axis]) = (len, stride.try_into().unwrap_or(isize::MAX));
            stride = stride.saturating_mul(len);
        }
        tensor.rank = rank as u32;
    }
    tensor
}

/// A row-major matrix with no gaps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_matrix(
    r#type: millstone_type,
    data: *const c_void,
    bytes: usize,
    rows: usize,
    cols: usize,
) -> millstone_tensor {
    // SAFETY: there are two dimensions.
    unsafe { millstone_dense(r#type, data, bytes, 2, [rows, cols].as_ptr()) }
}

/// A vector with no gaps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_vector(
    r#type: millstone_type,
    data: *const c_void,
    bytes: usize,
    len: usize,
) -> millstone_tensor {
    // SAFETY: there is one dimension.
    unsafe { millstone_dense(r#type, data, bytes, 1, &len) }
}

/// The same elements with the last two dimensions exchanged. A vector becomes a column. Nothing is copied.
#[unsafe(no_mangle)]
pub extern "C" fn millstone_transposed(mut tensor: millstone_tensor) -> millstone_tensor {
    match tensor.rank as usize {
        1 => (tensor.rank, tensor.dims[1], tensor.strides[1]) = (2, 1, 1),
        rank @ 2..=MILLSTONE_MAX_RANK => {
            tensor.dims.swap(rank - 2, rank - 1);
            tensor.strides.swap(rank - 2, rank - 1);
        }
        _ => {}
    }
    tensor
}

/// Stores the view of the indices from `start` up to `end` of one dimension. Nothing is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_slice(
    tensor: millstone_tensor,
    axis: usize,
    start: usize,
    end: usize,
    part: *mut millstone_tensor,
) -> millstone_status {
    let slice = || {
        let dims = tensor.input("tensor", &[])?.dims();
        let Some(&len) = dims.get(axis) else {
            return refuse!(MILLSTONE_INVALID_ARGUMENT, "`tensor` has no dimension {axis} among its {}", dims.len());
        };
        if start > end || end > len {
            return Err(Error::RangeOutOfBounds { start, end, len }.into());
        }
        let mut part = tensor;
        part.dims[axis] = end - start;
        if start < end && !dims.contains(&0) {
            let (stride, size) = (tensor.strides[axis], describe(tensor.r#type).map_or(0, |(_, size)| size));
            // With a negative stride, the last index has the lowest address.
            let skipped = if stride < 0 { len - end } else { start } * stride.unsigned_abs() * size;
            (part.data, part.bytes) = (tensor.data.wrapping_byte_add(skipped), tensor.bytes - skipped);
        }
        Ok(part)
    };
    // SAFETY: the header's contract.
    unsafe { answer(part, "part", slice) }
}
