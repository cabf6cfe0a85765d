//! The formats of a KV cache, which are widened to `f32` as they are loaded. That is exact for all of them.

use core::marker::PhantomData;

use crate::generic::math::Math;
use crate::generic::vector::{GROUP_BYTES, MAX_GROUP, Vector};
use crate::generic::words::Words;
use crate::numerics::attention::CHAINS;

const _: () = assert!(CHAINS == MAX_GROUP, "a key's chains are one group of lanes");

/// Words that can be loaded from halves.
pub(crate) trait LoadHalves: Words {
    /// 16 bits for each lane, zero-extended.
    unsafe fn load_halves(from: *const u16) -> Self;

    /// Four `f16`s from each of four rows, and their next four, if that is faster than shuffling floats.
    #[inline(always)]
    unsafe fn load_f16_quads(_rows: [*const u8; 4], _offset: usize) -> Option<[Self::Floats; 2]> {
        None
    }
}

/// How one target reads rows of one format. A row is a whole number of *units*.
pub(crate) trait KvFormat {
    type Vector: Math;
    /// The elements of a unit: a vector, or a block.
    const UNIT: usize;
    const UNIT_BYTES: usize;

    /// The scale of a unit, in each lane, if it has one.
    #[inline(always)]
    unsafe fn scale(_unit: *const u8) -> Self::Vector {
        // SAFETY: the caller vouches for the CPU.
        unsafe { Self::Vector::zero() }
    }

    /// A vector of a unit's elements, from `first` on.
    unsafe fn load(unit: *const u8, first: usize, scale: Self::Vector) -> Self::Vector;

    /// One unit of as many keys as a vector has groups of lanes.
    type Keys: Copy;

    unsafe fn load_keys(units: [*const u8; 4]) -> Self::Keys;

    /// Four elements of each of those keys, a key in each group of lanes. `index` counts fours, and is a constant.
    unsafe fn quad(keys: &Self::Keys, index: usize) -> Self::Vector;
}

/// A format whose unit is one vector, with no scale.
pub(crate) trait Plain {
    type Vector: Math;
    const BYTES: usize;

    unsafe fn widen(from: *const u8) -> Self::Vector;

    /// A unit of each key, as its [quads](KvFormat::quad).
    #[inline(always)]
    unsafe fn widen_keys(units: [*const u8; 4]) -> [Self::Vector; 4] {
        // SAFETY: the caller's promise is the same.
        unsafe { widen_and_transpose::<Self::Vector, Self>(units) }
    }
}

#[inline(always)]
unsafe fn widen_and_transpose<V: Math, P: Plain<Vector = V> + ?Sized>(units: [*const u8; 4]) -> [V; 4] {
    let groups = V::LANES / CHAINS;
    // SAFETY: the caller has a unit for each group.
    unsafe {
        let mut vectors = [V::zero(); 4];
        for key in 0..groups {
            vectors[key] = P::widen(units[key]);
        }
        // Dealing the groups out to even and odd, once for each bit of their number, transposes them.
        for _ in 0..groups.ilog2() {
            let before = vectors;
            for key in 0..groups / 2 {
                [vectors[key], vectors[key + groups / 2]] = before[2 * key].unzip_groups(before[2 * key + 1]);
            }
        }
        vectors
    }
}

impl<V: Math, P: Plain<Vector = V>> KvFormat for P {
    type Vector = V;
    const UNIT: usize = V::LANES;
    const UNIT_BYTES: usize = P::BYTES * V::LANES;

    #[inline(always)]
    unsafe fn load(unit: *const u8, _: usize, _: V) -> V {
        // SAFETY: the caller has a unit there.
        unsafe { P::widen(unit) }
    }

    type Keys = [V; 4];

    #[inline(always)]
    unsafe fn load_keys(units: [*const u8; 4]) -> [V; 4] {
        // SAFETY: the caller's promise is the same.
        unsafe { P::widen_keys(units) }
    }

    #[inline(always)]
    unsafe fn quad(keys: &[V; 4], index: usize) -> V {
        keys[index]
    }
}

pub(crate) struct F32<V>(PhantomData<V>);

impl<V: Math> Plain for F32<V> {
    type Vector = V;
    const BYTES: usize = 4;

    #[inline(always)]
    unsafe fn widen(from: *const u8) -> V {
        // SAFETY: the caller has a vector of elements there.
        unsafe { V::load(from.cast()) }
    }
}

/// `f16`, or `bf16` if it is `BRAIN`.
pub(crate) struct Halves<W, const BRAIN: bool>(PhantomData<W>);

impl<W: LoadHalves, const BRAIN: bool> Plain for Halves<W, BRAIN> {
    type Vector = W::Floats;
    const BYTES: usize = 2;

    #[inline(always)]
    unsafe fn widen(from: *const u8) -> W::Floats {
        // SAFETY: the caller has a vector of elements there.
        unsafe { if BRAIN { W::load_halves(from.cast()).shl(16).bits_as_floats() } else { W::load_f16(from) } }
    }

    #[inline(always)]
    unsafe fn widen_keys(units: [*const u8; 4]) -> [W::Floats; 4] {
        // SAFETY: the caller has a unit for each group, which is 16 bytes for each two of those.
        unsafe {
            if BRAIN && W::LANES > CHAINS {
                // A `bf16` is the top half of a float, so one shuffle within groups both picks and widens.
                let mut quads = [W::Floats::zero(); 4];
                for pair in 0..W::LANES / CHAINS / 2 {
                    let halves = gather::<W>(units, pair * GROUP_BYTES);
                    quads[2 * pair] = halves.pick_bytes(const { to_top_of_lanes(0, 2) }).bits_as_floats();
                    quads[2 * pair + 1] = halves.pick_bytes(const { to_top_of_lanes(1, 2) }).bits_as_floats();
                }
                return quads;
            }
            match (W::load_f16_quads(units, 0), W::load_f16_quads(units, GROUP_BYTES)) {
                (Some([a, b]), Some([c, d])) => [a, b, c, d],
                _ => widen_and_transpose::<W::Floats, Self>(units),
            }
        }
    }
}

/// The elements of a block of Q8_0 or Q4_0, which follow its `f16` scale.
pub(super) const BLOCK: usize = 32;
pub(super) const SCALE_BYTES: usize = 2;

/// GGUF's Q8_0 or Q4_0, by its bits. The latter has a block's first half in the low halves of its bytes.
pub(crate) struct Blocks<W, const BITS: usize>(PhantomData<W>);

impl<W: Words, const BITS: usize> KvFormat for Blocks<W, BITS> {
    type Vector = W::Floats;
    const UNIT: usize = BLOCK;
    const UNIT_BYTES: usize = SCALE_BYTES + BLOCK * BITS / 8;

    #[inline(always)]
    unsafe fn scale(unit: *const u8) -> W::Floats {
        // SAFETY: a block starts with it, and no register has more lanes.
        unsafe { W::load_f16([unit.cast::<u16>().read_unaligned(); 16].as_ptr().cast()) }
    }

    #[inline(always)]
    unsafe fn load(unit: *const u8, first: usize, scale: W::Floats) -> W::Floats {
        // SAFETY: the caller's elements are within the block.
        let bytes = unsafe { W::load_bytes(unit.add(SCALE_BYTES + first % (BLOCK * BITS / 8))) };
        if BITS == 8 {
            return bytes.shl(24).sar(24).to_floats().mul(scale);
        }
        // The nibble becomes the units of a float that is otherwise a power of two, which needs no shift.
        let (mask, power) = if first < BLOCK / 2 { (0x0f, (1 << 23) as f32) } else { (0xf0, (1 << 19) as f32) };
        bytes
            .masked(mask)
            .or(bytes.constant(power.to_bits()))
            .bits_as_floats()
            .sub(scale.constant(power + 8.0))
            .mul(scale)
    }

    /// Signed bytes for each half of the blocks, and the scales of those as the top bytes of words.
    type Keys = ([W; 2], W::Floats);

    #[inline(always)]
    unsafe fn load_keys(units: [*const u8; 4]) -> Self::Keys {
        // SAFETY: the caller has a block for each group.
        unsafe {
            let mut scales = [[0u16; CHAINS]; 4];
            for group in 0..W::LANES / CHAINS {
                scales[group] = [units[group].cast::<u16>().read_unaligned(); CHAINS];
            }
            let scales = W::load_f16(scales.as_ptr().cast()).mul(W::Floats::splat(1.0 / (1u64 << (32 - BITS)) as f32));
            let first = gather::<W>(units, SCALE_BYTES);
            let halves = if BITS == 8 {
                [first, gather::<W>(units, SCALE_BYTES + BLOCK / 2)]
            } else {
                let signs = first.constant(0x8080_8080);
                [first.shl(4).masked(0xf0f0_f0f0).xor(signs), first.masked(0xf0f0_f0f0).xor(signs)]
            };
            (halves, scales)
        }
    }

    #[inline(always)]
    unsafe fn quad((halves, scales): &Self::Keys, index: usize) -> W::Floats {
        halves[index / 4].pick_bytes(to_top_of_lanes(index % 4, 1)).to_floats().mul(*scales)
    }
}

/// 16 bytes of each unit, a unit in each group of lanes.
#[inline(always)]
unsafe fn gather<W: Words>(units: [*const u8; 4], offset: usize) -> W {
    // SAFETY: the caller's units have these bytes, and a vector is an array of its groups.
    unsafe {
        let mut groups = [<W::Floats as Vector>::Narrow::zero(); 4];
        for group in 0..W::LANES / CHAINS {
            groups[group] = units[group].add(offset).cast::<<W::Floats as Vector>::Narrow>().read_unaligned();
        }
        W::from_bits(W::Floats::load(groups.as_ptr().cast()))
    }
}

/// The picks that take one quad of a group's elements, of this size, to the tops of its lanes.
#[inline(always)]
const fn to_top_of_lanes(quad: usize, size: usize) -> [u8; GROUP_BYTES] {
    let (mut picks, mut byte) = ([0x80; GROUP_BYTES], 0);
    while byte < CHAINS * size {
        picks[4 * (byte / size + 1) - size + byte % size] = (quad * CHAINS * size + byte) as u8;
        byte += 1;
    }
    picks
}
