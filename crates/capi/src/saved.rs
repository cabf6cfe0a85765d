//! Saved weights and filters.

use std::ffi::c_void;

use millstone::{Filters, PackedWeights};

use crate::convolution::millstone_filters;
use crate::pack::millstone_weights;
use crate::pointers::{answer, array, check, create, required};
use crate::status::{Result, guard, millstone_status};

/// The library's callback for the pieces of a record.
type Write<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// Has `save` write a record of `needed` bytes into the caller's memory.
unsafe fn write(
    record: *mut c_void,
    bytes: usize,
    needed: usize,
    save: impl FnOnce(Write) -> Result<()>,
) -> Result<()> {
    check(record, "record")?;
    if bytes < needed {
        return refuse!(MILLSTONE_BUFFER_TOO_SHORT, "the saved record takes {needed} bytes, not {bytes}");
    }
    let mut next = record.cast::<u8>();
    save(&mut |piece| {
        // SAFETY: the header's contract, and the pieces add up to `needed`.
        unsafe { next.copy_from(piece.as_ptr(), piece.len()) };
        next = next.wrapping_add(piece.len());
        Ok(())
    })
}

/// The caller's record. It lasts for as long as any handle that borrows it, which is all that `'static` is used for.
unsafe fn read(record: *const c_void, bytes: usize) -> Result<&'static [u8]> {
    // SAFETY: the header's contract.
    unsafe { array(record.cast(), bytes, isize::MAX as usize, "record") }
}

/// Tells the bytes of the record that `millstone_save_weights` writes, a multiple of 64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_saved_weights_bytes(
    weights: *const millstone_weights,
    bytes: *mut usize,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe { answer(bytes, "bytes", || Ok(required(weights, "weights")?.single()?.saved_len())) }
}

/// Writes weights as a record that any CPU, and every later release, can borrow. `record` has room for `bytes`, at any
/// alignment. Experts are saved one by one, before they are stacked.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_save_weights(
    weights: *const millstone_weights,
    record: *mut c_void,
    bytes: usize,
) -> millstone_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let weights = required(weights, "weights")?.single()?;
        write(record, bytes, weights.saved_len(), |write| weights.save(write))
    })
}

/// Borrows weights from exactly one record on a 64-byte boundary, such as in a file map. It reads only the header.
///
/// The record must stay valid and unchanged until the handle, or a stack that it is moved into, is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_borrow_weights(
    record: *const c_void,
    bytes: usize,
    weights: *mut *mut millstone_weights,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        create(weights, "weights", || Ok(millstone_weights(vec![PackedWeights::from_saved(read(record, bytes)?)?])))
    }
}

/// Checks the checksums of a record of weights, which reads all of it. It may have any alignment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_verify_weights(record: *const c_void, bytes: usize) -> millstone_status {
    // SAFETY: the header's contract.
    guard(|| Ok(PackedWeights::verify_saved(unsafe { read(record, bytes) }?)?))
}

/// Copies weights or a stack into memory of their own, which requests huge pages on Linux.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_copy_weights(
    weights: *const millstone_weights,
    copy: *mut *mut millstone_weights,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe {
        create(copy, "copy", || {
            let copies = required(weights, "weights")?.0.iter().map(PackedWeights::to_huge_pages);
            Ok(millstone_weights(copies.collect::<millstone::Result<_>>()?))
        })
    }
}

/// `millstone_saved_weights_bytes` for filters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_saved_filters_bytes(
    filters: *const millstone_filters,
    bytes: *mut usize,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe { answer(bytes, "bytes", || Ok(required(filters, "filters")?.0.saved_len())) }
}

/// `millstone_save_weights` for filters, with their window and any integer bias.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_save_filters(
    filters: *const millstone_filters,
    record: *mut c_void,
    bytes: usize,
) -> millstone_status {
    // SAFETY: the header's contract.
    guard(|| unsafe {
        let millstone_filters(filters) = required(filters, "filters")?;
        write(record, bytes, filters.saved_len(), |write| filters.save(write))
    })
}

/// `millstone_borrow_weights` for filters. The record must stay valid and unchanged until the handle is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_borrow_filters(
    record: *const c_void,
    bytes: usize,
    filters: *mut *mut millstone_filters,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe { create(filters, "filters", || Ok(millstone_filters(Filters::from_saved(read(record, bytes)?)?))) }
}

/// `millstone_verify_weights` for filters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_verify_filters(record: *const c_void, bytes: usize) -> millstone_status {
    // SAFETY: the header's contract.
    guard(|| Ok(Filters::verify_saved(unsafe { read(record, bytes) }?)?))
}

/// `millstone_copy_weights` for filters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_copy_filters(
    filters: *const millstone_filters,
    copy: *mut *mut millstone_filters,
) -> millstone_status {
    // SAFETY: the header's contract.
    unsafe { create(copy, "copy", || Ok(millstone_filters(required(filters, "filters")?.0.to_huge_pages()?))) }
}
