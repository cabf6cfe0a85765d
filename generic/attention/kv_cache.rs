//! The element types of a KV cache, which are widened to `f32` as they are loaded.

use half::{bf16, f16};

use crate::generic::vector::Vector;
use crate::generic::words::Words;

/// Words that can be loaded from halves.
pub(crate) trait LoadHalves: Words {
    /// 16 bits for each lane, zero-extended.
    unsafe fn load_halves(from: *const u16) -> Self;
}

pub(crate) trait KvElement: Copy {
    /// A vector of elements.
    unsafe fn load<W: LoadHalves>(from: *const Self) -> W::Floats;
}

impl KvElement for f32 {
    #[inline(always)]
    unsafe fn load<W: LoadHalves>(from: *const Self) -> W::Floats {
        // SAFETY: the caller has a vector of elements there.
        unsafe { W::Floats::load(from) }
    }
}

impl KvElement for f16 {
    #[inline(always)]
    unsafe fn load<W: LoadHalves>(from: *const Self) -> W::Floats {
        // SAFETY: the caller has a vector of elements there.
        unsafe { W::load_f16(from.cast()) }
    }
}

impl KvElement for bf16 {
    #[inline(always)]
    unsafe fn load<W: LoadHalves>(from: *const Self) -> W::Floats {
        // SAFETY: the caller has a vector of elements there.
        unsafe { W::load_halves(from.cast()).shl(16).bits_as_floats() }
    }
}
