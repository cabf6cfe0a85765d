//! Reads the quants of a [`Codebook`]. A lane looks up two points at once, and their ranks and signs become 4-bit codes,
//! as a format with a table stores them.

use super::Encoded;
use super::reader::{Cursor, Reader};
use crate::generic::words::Words;
use crate::types::{Codebook, Quants, grids};

/// The codes of the last pair of points that was looked up. Each word has eight depths, the first four in its low nibbles.
#[derive(Clone, Copy)]
pub(super) struct Codes<W>([W; 2]);

impl<W: Words> Codes<W> {
    #[inline(always)]
    pub unsafe fn new() -> Self {
        // SAFETY: the caller vouches for the CPU.
        Self([unsafe { W::splat(0) }; 2])
    }

    /// As [`Reader::next_quad`].
    #[inline(always)]
    pub unsafe fn quad<E: Encoded>(&mut self, reader: Reader<W>, at: &Cursor<E>, index: usize) -> W {
        // The words of codes that a pair of points makes.
        let words = const { codebook_of::<E>().run() / 4 };
        if index.is_multiple_of(2 * words) {
            // SAFETY: the caller's quad is within the block.
            *self = unsafe { Self::look_up(reader, at, index) };
        }
        let codes = self.0[index / 2 % words].shr(4 * (index % 2) as u32);
        codes.masked(0x0f0f_0f0f).lookup(&const { codebook_of::<E>().table() })
    }

    /// The pair of points that starts at this quad.
    #[inline(always)]
    unsafe fn look_up<E: Encoded>(reader: Reader<W>, at: &Cursor<E>, quad: usize) -> Self {
        let (run, high_bits) = const { (codebook_of::<E>().run(), codebook_of::<E>().high_bits()) };
        let (start, pair) = (at.quants + E::ENCODING.quants.bytes(quad / 8 * 32), quad % 8 * 2 / run);
        // SAFETY: the caller's quad is within the block.
        let (indices, signs) = unsafe {
            let mut indices = reader.word(start + pair / 2 * 4).shr(8 * (pair % 2) as u32);
            if high_bits > 0 {
                let bit = (at.within + 4 * quad) / (2 * run) * high_bits;
                let high = reader.word(at.header_of_quants() + bit / 16 * 4).shr((bit % 16) as u32);
                indices = indices.select(0x00ff_00ff, high.shl(8));
            }
            (indices, reader.word(start + 32 / run))
        };
        let points = indices.lookup_pairs(const { points_of(codebook_of::<E>()) });
        // Each point has two bytes, and each quad needs four.
        let ranks = match run {
            8 => [points.select(0xffff, points.shl(14)), points.shr(16).select(0xffff, points.shr(2))],
            _ => [points.select(0xf0f0_ffff, points.shl(12)).select(0xffff_0f0f, points.shr(12)); 2],
        };
        let mut codes = ranks;
        for word in 0..run / 4 {
            codes[word] = ranks[word].select(0x7777_7777, signs.shl(3 - (quad % 8 / 2 + word) as u32));
        }
        Self(codes)
    }
}

/// Code is also generated for encodings that have none, though it never runs.
const fn codebook_of<E: Encoded>() -> Codebook {
    if let Quants::Codebook(codebook) = E::ENCODING.quants { codebook } else { Codebook::Iq2Xxs }
}

/// A grid, with each rank at the bit from which [`Codes::look_up`] takes it.
#[repr(align(64))]
struct Points<const N: usize>([u16; N]);

impl<const N: usize> Points<N> {
    const fn new(grid: &[u16; N], bits: usize, places: &[usize]) -> Self {
        let (mut points, mut index) = ([0; N], 0);
        while index < N * places.len() {
            let (point, weight) = (index / places.len(), index % places.len());
            points[point] |= (grid[point] >> (weight * bits) & ((1 << bits) - 1)) << places[weight];
            index += 1;
        }
        Self(points)
    }
}

const fn points_of(codebook: Codebook) -> &'static [u16] {
    const OF_EIGHT: &[usize] = &[0, 8, 2, 10, 4, 12, 6, 14];
    const OF_FOUR: &[usize] = &[0, 8, 4, 12];
    static IQ2_XXS: Points<256> = Points::new(&grids::IQ2_XXS, 2, OF_EIGHT);
    static IQ2_XS: Points<512> = Points::new(&grids::IQ2_XS, 2, OF_EIGHT);
    static IQ2_S: Points<1024> = Points::new(&grids::IQ2_S, 2, OF_EIGHT);
    static IQ3_XXS: Points<256> = Points::new(&grids::IQ3_XXS, 3, OF_FOUR);
    static IQ3_S: Points<512> = Points::new(&grids::IQ3_S, 3, OF_FOUR);
    match codebook {
        Codebook::Iq2Xxs => &IQ2_XXS.0,
        Codebook::Iq2Xs => &IQ2_XS.0,
        Codebook::Iq2S => &IQ2_S.0,
        Codebook::Iq3Xxs => &IQ3_XXS.0,
        Codebook::Iq3S => &IQ3_S.0,
    }
}
