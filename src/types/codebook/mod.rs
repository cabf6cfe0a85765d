//! The codebooks of IQ2 and IQ3, whose quants are indices of points in a grid, and a sign for each weight.
//!
//! When packed, 32 depths are the low bytes of their indices and then a word of signs. Indices are looked up in pairs:
//! a word has one pair in bytes 0 and 2, and the next in bytes 1 and 3. The signs of depths `8 * o + 4 * q + b` are
//! bit `4 * q + o` of byte `b`. Any higher bits of the indices end the header, pair after pair from the lowest bit: the
//! first of each pair in the lower halves of words, and the second in the upper.

pub(crate) mod grids;

#[derive(Clone, Copy)]
pub(crate) enum Codebook {
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

impl Codebook {
    /// The weights in a point.
    pub const fn run(self) -> usize {
        if matches!(self, Self::Iq3Xxs | Self::Iq3S) { 4 } else { 8 }
    }

    /// The bits of an index beyond its low byte.
    pub const fn high_bits(self) -> usize {
        match self {
            Self::Iq2Xxs | Self::Iq3Xxs => 0,
            Self::Iq2Xs | Self::Iq3S => 1,
            Self::Iq2S => 2,
        }
    }

    /// The magnitude of each rank. IQ2's ranks have two bits, so its magnitudes repeat whatever the third.
    pub const fn magnitudes(self) -> [u8; 8] {
        match self {
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => [8, 25, 43, 0, 8, 25, 43, 0],
            Self::Iq3Xxs => [4, 12, 20, 28, 36, 44, 52, 62],
            Self::Iq3S => [1, 3, 5, 7, 9, 11, 13, 15],
        }
    }

    /// What is added to its weights to make them unsigned. These let formats share the kernels of their byte panels.
    pub const fn zero(self) -> u8 {
        match self {
            Self::Iq2Xxs | Self::Iq3Xxs => 128,
            Self::Iq2Xs | Self::Iq2S => 64,
            Self::Iq3S => 16,
        }
    }

    /// The quant of each 4-bit code, which is a rank under a sign.
    pub const fn table(self) -> [u8; 16] {
        let (mut table, mut rank) = ([0; 16], 0);
        while rank < 8 {
            let magnitude = self.magnitudes()[rank];
            (table[rank], table[8 + rank]) = (self.zero() + magnitude, self.zero() - magnitude);
            rank += 1;
        }
        table
    }
}
