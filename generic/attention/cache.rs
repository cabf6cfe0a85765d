//! The types of a cache, which are widened as they are loaded.

use half::{bf16, f16};

use crate::generic::vector::Vector;
use crate::generic::words::Words;
use crate::inventory::Attend;

pub(crate) trait Cached: Copy {
    /// A vector of elements.
    unsafe fn load<W: Words>(from: *const Self) -> W::Floats;
}

impl Cached for f32 {
    #[inline(always)]
    unsafe fn load<W: Words>(from: *const Self) -> W::Floats {
        // SAFETY: the caller has a vector of elements there.
        unsafe { W::Floats::load(from) }
    }
}

impl Cached for f16 {
    #[inline(always)]
    unsafe fn load<W: Words>(from: *const Self) -> W::Floats {
        // SAFETY: the caller has a vector of elements there.
        unsafe { W::load_f16(from.cast()) }
    }
}

impl Cached for bf16 {
    #[inline(always)]
    unsafe fn load<W: Words>(from: *const Self) -> W::Floats {
        let mut lanes = [0u32; Attend::LANES];
        // SAFETY: the caller has a vector of elements there.
        unsafe {
            for lane in 0..W::LANES {
                lanes[lane] = u32::from(from.add(lane).read().to_bits());
            }
            W::load(lanes.as_ptr().cast()).shl(16).bits_as_floats()
        }
    }
}
