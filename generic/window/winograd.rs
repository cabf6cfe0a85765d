//! The transforms of Winograd's F(2 x 2, 3 x 3), with vectors across the channels. Each goes down the columns of a
//! tile, and then along its rows.

use core::marker::PhantomData;

use super::fold::{Fold, Weighted};
use crate::generic::math::Math;
use crate::generic::target::Body;
use crate::inventory::Winograd;

pub(crate) struct Transform<V, const OUTPUT: bool>(PhantomData<V>);

/// A tile's first channel on both sides, and which of its rows and columns lie within the image.
#[derive(Clone, Copy)]
struct Tile {
    pixels: *mut f32,
    matrices: *mut f32,
    within: [[bool; 4]; 2],
}

impl Tile {
    #[inline(always)]
    fn pixel(&self, job: &Winograd, row: usize, col: usize) -> *mut f32 {
        self.pixels.wrapping_byte_offset(job.image.offset(row, col))
    }

    #[inline(always)]
    fn matrix(&self, job: &Winograd, row: usize, col: usize) -> *mut f32 {
        self.matrices.wrapping_byte_offset(job.matrices.offset(4 * row + col, 0))
    }
}

impl<V: Math, const OUTPUT: bool> Body for Transform<V, OUTPUT> {
    type Job = Winograd;

    #[inline(always)]
    unsafe fn run(job: &Winograd, source: *const u8, _: *const u8, target: *mut u8) {
        let (image, mut matrices) = if OUTPUT { (target, source.cast_mut()) } else { (source.cast_mut(), target) };
        let job = &{ *job };
        for row in 0..job.tiles[0] {
            for col in 0..job.tiles[1] {
                let corner = [job.corner[0] + 2 * row as isize, job.corner[1] + 2 * col as isize];
                let offset = corner[0].wrapping_mul(job.image.row).wrapping_add(corner[1].wrapping_mul(job.image.col));
                let mut within = [[true; 4]; 2];
                for index in 0..if OUTPUT { 2 } else { 4 } {
                    for axis in 0..2 {
                        within[axis][index] = ((corner[axis] + index as isize) as usize) < job.size[axis];
                    }
                }
                let tile = Tile { pixels: image.wrapping_offset(offset).cast(), matrices: matrices.cast(), within };
                // SAFETY: the tile is one of the job's. Twice, so that most tiles test nothing.
                unsafe {
                    if !V::EMULATED && within == [[true; 4]; 2] {
                        Self::whole_vectors(job, Tile { within: [[true; 4]; 2], ..tile });
                    } else {
                        Self::whole_vectors(job, tile);
                    }
                    let rest = job.channels % V::LANES;
                    if rest > 0 {
                        Self::vector(job, &tile, job.channels - rest, rest);
                    }
                }
                matrices = matrices.wrapping_offset(job.matrices.col);
            }
        }
    }
}

impl<V: Math, const OUTPUT: bool> Transform<V, OUTPUT> {
    #[inline(always)]
    unsafe fn whole_vectors(job: &Winograd, tile: Tile) {
        for vector in 0..job.channels / V::LANES {
            // SAFETY: the vector lies within the channels.
            unsafe { Self::vector(job, &tile, vector * V::LANES, V::LANES) }
        }
    }

    #[inline(always)]
    unsafe fn vector(job: &Winograd, tile: &Tile, channel: usize, lanes: usize) {
        // SAFETY: the caller's promises are the same.
        unsafe { if OUTPUT { Self::output(job, tile, channel, lanes) } else { Self::input(job, tile, channel, lanes) } }
    }

    #[inline(always)]
    fn spread([a, b, c, d]: [V; 4]) -> [V; 4] {
        [a.sub(c), b.add(c), c.sub(b), b.sub(d)]
    }

    #[inline(always)]
    fn collect([a, b, c, d]: [V; 4]) -> [V; 2] {
        [a.add(b).add(c), b.sub(c).sub(d)]
    }

    #[inline(always)]
    unsafe fn input(job: &Winograd, tile: &Tile, channel: usize, lanes: usize) {
        // SAFETY: only pixels within the image are read, and each matrix has the tile's row.
        unsafe {
            let mut columns = [[V::zero(); 4]; 4];
            for col in 0..4 {
                for row in 0..4 {
                    if tile.within[0][row] && tile.within[1][col] {
                        columns[col][row] = V::load_first(tile.pixel(job, row, col).add(channel), lanes);
                    }
                }
                columns[col] = Self::spread(columns[col]);
            }
            for row in 0..4 {
                let values = Self::spread([columns[0][row], columns[1][row], columns[2][row], columns[3][row]]);
                for col in 0..4 {
                    values[col].store_first(tile.matrix(job, row, col).add(channel), lanes);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn output(job: &Winograd, tile: &Tile, channel: usize, lanes: usize) {
        // SAFETY: each matrix has the tile's row, and only pixels within the image are written.
        unsafe {
            let mut columns = [[V::zero(); 2]; 4];
            for col in 0..4 {
                let mut sums = [V::zero(); 4];
                for row in 0..4 {
                    sums[row] = V::load_first(tile.matrix(job, row, col).add(channel), lanes);
                }
                columns[col] = Self::collect(sums);
            }
            let bias = Weighted::bias(&job.post_ops, channel, lanes);
            for row in 0..2 {
                let sums = Self::collect([columns[0][row], columns[1][row], columns[2][row], columns[3][row]]);
                for col in 0..2 {
                    if tile.within[0][row] && tile.within[1][col] {
                        let value = Weighted::finish(sums[col], &job.post_ops, bias);
                        value.store_first(tile.pixel(job, row, col).add(channel), lanes);
                    }
                }
            }
        }
    }
}
