//! The C API's argument checks.
#![no_main]

extern crate millstone_capi;

const MILLSTONE_INTERNAL_ERROR: i32 = 10;

unsafe extern "C" {
    fn random_call(bytes: *const u8, count: usize) -> i32;
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // SAFETY: it reads just these bytes.
    assert_ne!(unsafe { random_call(bytes.as_ptr(), bytes.len()) }, MILLSTONE_INTERNAL_ERROR);
});
