//! From C's pointers to references. Each function here is `unsafe` because it relies on the header's contract.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use crate::status::{Result, guard, millstone_status};

/// Refuses a pointer that is null or misaligned.
pub(crate) fn check<T>(pointer: *const T, name: &str) -> Result<()> {
    check_address(pointer.addr(), align_of::<T>(), name)
}

pub(crate) fn check_address(address: usize, alignment: usize, name: &str) -> Result<()> {
    match address {
        0 => refuse!(MILLSTONE_NULL_POINTER, "`{name}` is null"),
        _ if address & (alignment - 1) == 0 => Ok(()),
        _ => refuse!(MILLSTONE_MISALIGNED, "`{name}` is not aligned to {alignment} bytes"),
    }
}

#[inline(always)]
pub(crate) unsafe fn required<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    check(pointer, name)?;
    // SAFETY: it is aligned and not null, and so valid.
    Ok(unsafe { &*pointer })
}

#[inline(always)]
pub(crate) unsafe fn optional<'a, T>(pointer: *const T, name: &str) -> Result<Option<&'a T>> {
    // SAFETY: the caller's promise is the same.
    (!pointer.is_null()).then(|| unsafe { required(pointer, name) }).transpose()
}

/// An array of at most `most` items, whose pointer may be null if it has none.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(items: *const T, count: usize, most: usize, name: &str) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if count > most => refuse!(MILLSTONE_INVALID_ARGUMENT, "`{name}` has {count} items; the most is {most}"),
        // SAFETY: it is aligned and not null, and so valid for its count.
        _ => check(items, name).map(|()| unsafe { slice::from_raw_parts(items, count) }),
    }
}

pub(crate) unsafe fn optional_text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: a string that is not null is valid, and ends in NUL.
    match (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str()).transpose() {
        Ok(text) => Ok(text),
        Err(_) => refuse!(MILLSTONE_INVALID_ARGUMENT, "`{name}` is not UTF-8"),
    }
}

/// A struct of options. Its last field is room for later ones, so that its size never changes.
pub(crate) trait Options: 'static {
    const DEFAULTS: &'static Self;

    fn reserved(&self) -> &[usize];
}

macro_rules! reserves_room {
    ($options:ty) => {
        impl $crate::pointers::Options for $options {
            // SAFETY: its fields are numbers and pointers, which may all be 0.
            const DEFAULTS: &Self = &unsafe { std::mem::zeroed() };

            fn reserved(&self) -> &[usize] {
                &self.reserved
            }
        }
    };
}
pub(crate) use reserves_room;

/// The caller's options, or the defaults for null.
#[inline(always)]
pub(crate) unsafe fn options<'a, T: Options>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the caller's promise is the same.
    let options = unsafe { optional(pointer, name) }?.unwrap_or(T::DEFAULTS);
    if options.reserved().iter().fold(0, |bits, word| bits | word) == 0 {
        return Ok(options);
    }
    refuse!(MILLSTONE_UNSUPPORTED, "`{name}.reserved` is not 0: the struct is uninitialised, or from a later version")
}

/// The body of a function whose result is stored through a pointer.
pub(crate) unsafe fn answer<T>(place: *mut T, name: &str, find: impl FnOnce() -> Result<T>) -> millstone_status {
    guard(|| {
        check(place, name)?;
        // SAFETY: it is aligned and not null, and so valid.
        find().map(|value| unsafe { place.write(value) })
    })
}

/// The body of a function that makes a handle. It stores null if it fails, so that freeing is always right.
pub(crate) unsafe fn create<T>(handle: *mut *mut T, name: &str, make: impl FnOnce() -> Result<T>) -> millstone_status {
    // SAFETY: `answer` has checked the pointer before it asks for the value.
    unsafe {
        answer(handle, name, || {
            handle.write(ptr::null_mut());
            Ok(Box::into_raw(Box::new(make()?)))
        })
    }
}

/// The body of a function that frees a handle, or null.
pub(crate) unsafe fn destroy<T>(handle: *mut T) {
    if !handle.is_null() {
        guard(|| {
            // SAFETY: `create` made it, and the caller gives it up.
            check(handle, "handle").map(|()| drop(unsafe { Box::from_raw(handle) }))
        });
    }
}
