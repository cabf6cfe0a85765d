//! Registers of four words, and their dot products.

use core::arch::wasm32::*;

use super::halves;
use super::vector::{F32x4, binary};
use crate::generic::attention::kv_cache::LoadHalves;
use crate::generic::words::{SplitQuads, Words};

#[derive(Clone, Copy)]
pub(super) struct I32x4(pub v128);

macro_rules! shifts {
    ($($method:ident: $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $method(self, bits: u32) -> Self {
            Self($intrinsic(self.0, bits))
        }
    )*};
}

/// Methods that are one load.
macro_rules! loads {
    ($($method:ident: $intrinsic:ident),*) => {$(
        #[inline(always)]
        unsafe fn $method(from: *const u8) -> Self {
            // SAFETY: the caller vouches for the memory, which need not be aligned.
            Self(unsafe { $intrinsic(from.cast()) })
        }
    )*};
}

impl I32x4 {
    /// Four of its bytes, zero-extended. A mask would tell the compiler that they are not negative, and it would then
    /// convert them to floats as unsigned, which takes x86 eight instructions.
    #[inline(always)]
    fn picked(self, [a, b, c, d]: [u32; 4]) -> Self {
        const ZEROS: u32 = 0x8080_8000;
        Self(i8x16_swizzle(self.0, u32x4(ZEROS | a, ZEROS | b, ZEROS | c, ZEROS | d)))
    }
}

impl Words for I32x4 {
    type Floats = F32x4;
    // The relaxed dot product that sums to 32 bits takes three instructions on most of x86, and the baseline compiler
    // of V8 11 loses its addend.
    const PAIRED_SUMS: bool = cfg!(target_feature = "relaxed-simd");
    // Engines disagree on a relaxed dot product whose quants have their top bit set.
    const SMALL_QUANTS: bool = true;

    binary! { and: v128_and, or: v128_or, xor: v128_xor, add: i32x4_add, sub: i32x4_sub, mul: i32x4_mul, max: i32x4_max }
    shifts! { shl: i32x4_shl, shr: u32x4_shr, sar: i32x4_shr }
    loads! { load: v128_load, load_byte_pairs: i16x8_load_extend_i8x8, broadcast: v128_load32_splat }

    #[inline(always)]
    unsafe fn splat(value: i32) -> Self {
        Self(i32x4_splat(value))
    }

    #[inline(always)]
    unsafe fn load_bytes(from: *const u8) -> Self {
        // SAFETY: the caller has four bytes there.
        Self(unsafe { v128_load32_zero(from.cast()) }).picked([0, 1, 2, 3])
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> F32x4 {
        // SAFETY: the caller has four halves there.
        halves::widen(Self(unsafe { i32x4_load_extend_i16x4(from.cast()) }))
    }

    #[inline(always)]
    unsafe fn store_f16(floats: F32x4, to: *mut u8) {
        // SAFETY: the caller has room for four halves there.
        unsafe { to.cast::<u64>().write_unaligned(halves::narrow(floats)) }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8) {
        let bytes = i8x16_swizzle(self.0, i32x4_splat(i32::from_le_bytes([0, 4, 8, 12])));
        // SAFETY: the caller has room for four bytes there.
        unsafe { to.cast::<u32>().write_unaligned(u32x4_extract_lane::<0>(bytes)) }
    }

    #[inline(always)]
    fn from_bits(floats: F32x4) -> Self {
        Self(floats.0)
    }

    #[inline(always)]
    fn bits_as_floats(self) -> F32x4 {
        F32x4(self.0)
    }

    #[inline(always)]
    fn to_floats(self) -> F32x4 {
        F32x4(f32x4_convert_i32x4(self.0))
    }

    #[inline(always)]
    fn byte(self, index: u32) -> Self {
        self.picked([index, index + 4, index + 8, index + 12])
    }

    #[inline(always)]
    fn pick_bytes(self, indices: [u8; 16]) -> Self {
        // SAFETY: there are 16 indices.
        Self(i8x16_swizzle(self.0, unsafe { Self::load(indices.as_ptr()) }.0))
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16]) -> Self {
        // SAFETY: the table has 16 bytes.
        let table = unsafe { Self::load(table.as_ptr()) };
        // Engines agree on the relaxed one for indices under 16.
        #[cfg(target_feature = "relaxed-simd")]
        return Self(i8x16_relaxed_swizzle(table.0, self.0));
        #[cfg(not(target_feature = "relaxed-simd"))]
        Self(i8x16_swizzle(table.0, self.0))
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self, b: Self) -> Self {
        self.add(Self(i32x4_dot_i16x8(a.0, b.0)))
    }

    #[inline(always)]
    fn add_pairs(self, pairs: Self, factors: Option<Self>) -> Self {
        match factors {
            Some(factors) => self.dot_pairs(pairs, factors),
            None => self.add(Self(i32x4_extadd_pairwise_i16x8(pairs.0))),
        }
    }

    #[inline(always)]
    fn dot_quads(self, unsigned: Self, signed: Self) -> Self {
        quads::dot_small(self, unsigned, signed)
    }

    #[inline(always)]
    fn centre(self) -> [Self; 2] {
        quads::prepare(self.xor(self.constant(0x8080_8080)))
    }

    #[inline(always)]
    fn dot_centred(self, quants: [Self; 2], signed: Self) -> Self {
        quads::dot_signed(self, quants, signed)
    }
}

/// SIMD128 multiplies no bytes, so both operands are widened: the even bytes, and the odd.
#[cfg(not(target_feature = "relaxed-simd"))]
mod quads {
    use super::*;

    #[inline(always)]
    pub fn dot_small(sums: I32x4, quants: I32x4, activations: I32x4) -> I32x4 {
        dot_signed(sums, [quants.masked(0x00ff_00ff), I32x4(u16x8_shr(quants.0, 8))], activations)
    }

    #[inline(always)]
    pub fn prepare(signed: I32x4) -> [I32x4; 2] {
        [signed.alternate_bytes(false), signed.alternate_bytes(true)]
    }

    #[inline(always)]
    pub fn dot_signed(sums: I32x4, [even, odd]: [I32x4; 2], activations: I32x4) -> I32x4 {
        let [even_activations, odd_activations] = prepare(activations);
        sums.dot_pairs(even, even_activations).dot_pairs(odd, odd_activations)
    }
}

/// The relaxed dot product's second operand is never above 127 here. So all engines read it alike, and none saturates.
#[cfg(target_feature = "relaxed-simd")]
mod quads {
    use super::*;

    #[inline(always)]
    pub fn dot_small(sums: I32x4, quants: I32x4, activations: I32x4) -> I32x4 {
        I32x4(i16x8_add(sums.0, i16x8_relaxed_dot_i8x16_i7x16(activations.0, quants.0)))
    }

    #[inline(always)]
    pub fn prepare(signed: I32x4) -> [I32x4; 2] {
        [signed; 2]
    }

    /// A quant of -128 has no magnitude in seven bits, but the activations are a difference of two that have.
    #[inline(always)]
    pub fn dot_signed(sums: I32x4, [quants, _]: [I32x4; 2], activations: I32x4) -> I32x4 {
        let positive = i8x16_max(activations.0, i8x16_splat(0));
        let negative = i8x16_sub(positive, activations.0);
        let added = i16x8_add(sums.0, i16x8_relaxed_dot_i8x16_i7x16(quants.0, positive));
        I32x4(i16x8_sub(added, i16x8_relaxed_dot_i8x16_i7x16(quants.0, negative)))
    }
}

impl SplitQuads for I32x4 {
    #[inline(always)]
    fn alternate_bytes(self, odd: bool) -> Self {
        Self(i16x8_shr(if odd { self.0 } else { i16x8_shl(self.0, 8) }, 8))
    }
}

impl LoadHalves for I32x4 {
    #[inline(always)]
    unsafe fn load_halves(from: *const u16) -> Self {
        // SAFETY: the caller has a half for each lane.
        Self(unsafe { u32x4_load_extend_u16x4(from) })
    }
}
