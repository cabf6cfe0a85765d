//! What generic bodies need of a vector register.

use crate::types::Float;

/// The bytes of the groups of lanes that shuffles can cheaply stay within.
pub(crate) const GROUP_BYTES: usize = 16;
/// The most lanes in such a group.
pub(crate) const MAX_GROUP: usize = GROUP_BYTES / size_of::<f32>();

/// A register of floats.
///
/// Only unsafe functions make one, and their callers promise that the CPU has its instructions. So a value is proof,
/// and arithmetic on it is safe. Pointers need only their element's alignment.
pub(crate) trait Vector: Copy {
    type Scalar: Float;
    /// The 16-byte vector of the same instruction set.
    type Narrow: Vector<Scalar = Self::Scalar>;
    const LANES: usize;
    /// Whether [`Vector::mul_add`] rounds once.
    const FUSED: bool;
    /// Whether a partial load costs no more than a whole one.
    const MASKS: bool = false;
    /// Whether a multiply-add can take its factor from one lane of a register, so that one load serves several depths.
    const BY_LANE: bool = false;
    /// Whether its compiler issues all the loads of a loop's body before any arithmetic, so that unrolling spills.
    const LOADS_FIRST: bool = false;
    /// Whether it is plain Rust, each operation of which is so much code that unrolling would gain nothing.
    const EMULATED: bool = false;

    /// The length of a loop, behind a compiler barrier if the loop should not be unrolled.
    #[inline(always)]
    fn count(length: usize) -> usize {
        if Self::EMULATED { core::hint::black_box(length).min(length) } else { length }
    }

    unsafe fn splat(value: Self::Scalar) -> Self;
    unsafe fn load(from: *const Self::Scalar) -> Self;
    /// Reads only the first `count` lanes, from 1 to all of them. The rest are zero.
    unsafe fn load_first(from: *const Self::Scalar, count: usize) -> Self;
    unsafe fn store(self, to: *mut Self::Scalar);
    /// Writes only the first `count` lanes, from 1 to all of them.
    unsafe fn store_first(self, to: *mut Self::Scalar, count: usize);

    fn add(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The greater of each lane and a bound that is not NaN. NaN stays NaN.
    fn at_least(self, bound: Self) -> Self;
    /// The lesser of each lane and a bound that is not NaN. NaN stays NaN.
    fn at_most(self, bound: Self) -> Self;
    /// Within each 16-byte group: the lanes of the lower halves taken in turn, and those of the upper halves.
    fn zip(self, other: Self) -> [Self; 2];
    /// Adds the upper half of the lanes to the lower, until one is left.
    fn sum(self) -> Self::Scalar;

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::splat(Self::Scalar::default()) }
    }

    /// As [`Vector::zip`], on whole 16-byte groups. A vector of one group has no use for it.
    #[inline(always)]
    fn zip_groups(self, _other: Self) -> [Self; 2] {
        unreachable!("wider vectors have their own")
    }

    /// The inverse: the even groups of both vectors, and the odd ones. Two groups are their own inverse.
    #[inline(always)]
    fn unzip_groups(self, next: Self) -> [Self; 2] {
        assert!(size_of::<Self>() == 2 * GROUP_BYTES, "wider vectors have their own");
        self.zip_groups(next)
    }

    /// One 16-byte group of its lanes.
    #[inline(always)]
    fn group(self, index: usize) -> Self::Narrow {
        assert!(index < size_of::<Self>() / GROUP_BYTES);
        // SAFETY: a vector is an array of its lanes, and proof of its instructions.
        unsafe { Self::Narrow::load((&raw const self).byte_add(index * GROUP_BYTES).cast()) }
    }

    /// Reads each 16-byte group of lanes from its own row, `stride` bytes after the one before.
    #[inline(always)]
    unsafe fn load_groups(from: *const Self::Scalar, stride: isize) -> Self {
        // SAFETY: the caller has each group, and a vector is an array of its lanes.
        unsafe {
            if const { size_of::<Self>() == GROUP_BYTES } {
                return Self::load(from);
            }
            let mut vector = Self::zero();
            for group in 0..size_of::<Self>() / GROUP_BYTES {
                let to = (&raw mut vector).cast::<u8>().add(group * GROUP_BYTES);
                to.copy_from_nonoverlapping(from.byte_offset(group as isize * stride).cast(), GROUP_BYTES);
            }
            vector
        }
    }

    /// A compiler barrier: the same value, computed before any load that follows. Compilers hoist loads until a full
    /// register tile spills, which this prevents where registers are few. It emits no code.
    #[inline(always)]
    fn settled(self) -> Self {
        self
    }

    /// The same barrier even where registers are many, for a tile that also keeps shuffled operands in them.
    #[inline(always)]
    fn always_settled(self) -> Self {
        self.settled()
    }

    /// One of its lanes, in every lane.
    #[inline(always)]
    fn splat_lane(self, lane: usize) -> Self {
        assert!(lane < Self::LANES);
        // SAFETY: a vector is an array of its lanes, and proof of its instructions.
        unsafe { Self::splat((&raw const self).cast::<Self::Scalar>().add(lane).read()) }
    }

    /// Prefetches a cache line. Any address will do, since a prefetch never faults.
    #[inline(always)]
    fn prefetch(_address: *const u8) {}
}

/// Methods that are one instruction on two registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! binary {
    ($($method:ident: $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            // SAFETY: a register is proof of its instructions.
            Self(unsafe { $intrinsic(self.0, other.0) })
        }
    )*};
}

/// The methods of [`Vector`] whose intrinsics take the same operands on every architecture, for a one-field struct.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! plain_instructions {
    ($splat:ident, $load:ident, $store:ident, $add:ident, $mul:ident, $low:ident, $high:ident) => {
        #[inline(always)]
        unsafe fn splat(value: Self::Scalar) -> Self {
            // SAFETY: the caller vouches for the CPU.
            Self(unsafe { $splat(value) })
        }

        #[inline(always)]
        unsafe fn load(from: *const Self::Scalar) -> Self {
            // SAFETY: the caller vouches for the CPU and the memory.
            Self(unsafe { $load(from) })
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut Self::Scalar) {
            // SAFETY: the caller vouches for the memory.
            unsafe { $store(to, self.0) }
        }

        binary!(add: $add, mul: $mul);

        #[inline(always)]
        fn zip(self, other: Self) -> [Self; 2] {
            // SAFETY: a vector is proof of its instructions.
            unsafe { [Self($low(self.0, other.0)), Self($high(self.0, other.0))] }
        }
    };
}
