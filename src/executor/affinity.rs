//! The CPUs that the calling thread may run on. Only Linux is asked.

use alloc::vec::Vec;
use core::ffi::c_ulong;

const WORD_BITS: usize = c_ulong::BITS as usize;
/// The most CPUs that Linux can be built for. It refuses to fill a mask that is shorter than its own.
pub(super) const MOST_CPUS: usize = 8192;

type Mask = [c_ulong; MOST_CPUS / WORD_BITS];

/// In ascending order. It is empty where the system does not say.
pub(super) fn allowed() -> Vec<usize> {
    let mask = get_mask();
    let words = mask.iter().enumerate().filter(|(_, word)| **word != 0);
    let cpus = words.flat_map(|(index, _)| index * WORD_BITS..(index + 1) * WORD_BITS);
    cpus.filter(|cpu| mask[cpu / WORD_BITS] >> (cpu % WORD_BITS) & 1 == 1).collect()
}

/// Keeps the calling thread on one of the [`allowed`] CPUs. If the system refuses, the thread stays as it is.
pub(super) fn pin(cpu: usize) {
    let mut mask: Mask = [0; _];
    mask[cpu / WORD_BITS] = 1 << (cpu % WORD_BITS);
    set_mask(&mask);
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn get_mask() -> Mask {
    let mut mask: Mask = [0; _];
    // SAFETY: the call is given the mask's size. If it fails, the mask stays empty.
    unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
    mask
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn set_mask(mask: &Mask) {
    // SAFETY: the call is given the mask's size, and only reads it.
    unsafe { libc::sched_setaffinity(0, size_of_val(mask), mask.as_ptr().cast()) };
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn get_mask() -> Mask {
    [0; _]
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn set_mask(_: &Mask) {}
