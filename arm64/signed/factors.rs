//! What the sums of a two-level format's groups count by.
//!
//! Clearing the sums for each group would take a slot of the multiplications'. So they run on through the block, and
//! are summed by parts: after each group, the running sum counts by that group's sub-scale less the next's.

use core::arch::aarch64::*;
use core::hint::select_unpredictable;
use core::marker::PhantomData;

use super::W;
use super::multiply::Multiply;
use crate::arm64::words::I32x4;
use crate::generic::blocks::Encoded;
use crate::generic::tile::opaque;
use crate::generic::words::Words;
use crate::inventory::Block;
use crate::types::SubScales;

/// One vector's part of the field of a couple of groups' sub-scales. Those of the sub-mins follow the last.
#[inline(always)]
pub(super) fn sub_field<E: Encoded>(header: *const u8, couple: usize, vector: usize) -> *const i8 {
    let Block { scale_bytes, offset_bytes, .. } = const { E::ENCODING.block() };
    let position = usize::from(scale_bytes + offset_bytes) + 2 * couple;
    header.wrapping_add(position * Block::PANEL + 2 * vector * W::LANES).cast()
}

/// One vector's way through a block, two groups at a time.
pub(super) struct Factors<M, E> {
    /// The sub-scales of the coming two, in 16 bits. Each half of a register lines up with a register of sums.
    scales: [W; 2],
    field: *const i8,
    couples_left: usize,
    types: PhantomData<(M, E)>,
}

impl<M: Multiply, E: Encoded> Factors<M, E> {
    #[inline(always)]
    pub unsafe fn new(header: *const u8, vector: usize) -> Self {
        let field = sub_field::<E>(header, 0, vector);
        // SAFETY: the caller has a block there.
        let bytes = unsafe { Self::bytes(field) };
        let scales = [Self::widened(bytes, 0), Self::widened(bytes, 1)];
        Self { scales, field, couples_left: opaque(E::ENCODING.sub_bytes() / 2), types: PhantomData }
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.couples_left == 0
    }

    /// The factors of two more groups, for each register of a pair's sums. It must not be done.
    #[inline(always)]
    pub unsafe fn next(&mut self) -> [[W; 2]; 2] {
        static AFTER_LAST: [i8; 16] = [0; 16];
        self.field = self.field.wrapping_add(2 * Block::PANEL);
        self.couples_left = opaque(self.couples_left) - 1;
        // SAFETY: a field is read only if the block has it.
        let bytes = unsafe { Self::bytes(select_unpredictable(self.is_done(), AFTER_LAST.as_ptr(), self.field)) };
        // In this order, each new value can take the register of the old.
        let first = Self::differences(self.scales[0], self.scales[1]);
        self.scales[0] = Self::widened(bytes, 0);
        let second = Self::differences(self.scales[1], self.scales[0]);
        self.scales[1] = Self::widened(bytes.settled(), 1);
        [first, second]
    }

    /// A field in the order of the sums. It reads 16 bytes, of which the field is the first eight.
    #[inline(always)]
    unsafe fn bytes(field: *const i8) -> W {
        let order = match M::ZIPPED {
            true => [0, 2, 0, 2, 4, 6, 4, 6, 1, 3, 1, 3, 5, 7, 5, 7],
            false => [0, 2, 4, 6, 0, 2, 4, 6, 1, 3, 5, 7, 1, 3, 5, 7],
        };
        // SAFETY: the caller has the bytes.
        unsafe {
            let bytes = W::load(field.cast());
            let bytes = if matches!(E::ENCODING.sub, SubScales::Nibbles) { bytes.masked(0x0f0f_0f0f) } else { bytes };
            I32x4(vreinterpretq_s32_s8(bytes.shuffled(order)))
        }
    }

    #[inline(always)]
    fn widened(bytes: W, group: usize) -> W {
        // SAFETY: a register is proof of its instructions.
        unsafe {
            let bytes = vreinterpretq_s8_s32(bytes.0);
            let wide = if group == 0 { vmovl_s8(vget_low_s8(bytes)) } else { vmovl_high_s8(bytes) };
            I32x4(vreinterpretq_s32_s16(wide)).settled()
        }
    }

    #[inline(always)]
    fn differences(own: W, following: W) -> [W; 2] {
        // SAFETY: a register is proof of its instructions.
        unsafe {
            let (own, following) = (vreinterpretq_s16_s32(own.0), vreinterpretq_s16_s32(following.0));
            let first = I32x4(vsubl_s16(vget_low_s16(own), vget_low_s16(following))).settled();
            [first, if M::ZIPPED { I32x4(vsubl_high_s16(own, following)).settled() } else { first }]
        }
    }
}
