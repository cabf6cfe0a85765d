//! A bias and a clamp in one pass, which is all the epilogue that most convolutions have.

use core::marker::PhantomData;

use super::fold::{Fold, Weighted};
use crate::generic::math::Math;
use crate::generic::target::Body;
use crate::inventory::{Pass, PostOps};

pub(crate) struct AddClamp<V>(PhantomData<V>);

impl<V: Math> Body for AddClamp<V> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, operand: *const u8, output: *mut u8) {
        let (pass, mut col) = (*pass, 0);
        // SAFETY: each strip lies within the columns.
        unsafe {
            while col + 4 * V::LANES <= pass.cols {
                Self::strip::<4>(&pass, input, operand, output, col, V::LANES);
                col += 4 * V::LANES;
            }
            if col + 2 * V::LANES <= pass.cols {
                Self::strip::<2>(&pass, input, operand, output, col, V::LANES);
                col += 2 * V::LANES;
            }
            while col < pass.cols {
                Self::strip::<1>(&pass, input, operand, output, col, V::LANES.min(pass.cols - col));
                col += V::LANES;
            }
        }
    }
}

impl<V: Math> AddClamp<V> {
    /// Goes down all rows of some columns, since a convolution's rows are many and short.
    #[inline(always)]
    unsafe fn strip<const VECTORS: usize>(
        pass: &Pass,
        input: *const u8,
        operand: *const u8,
        output: *mut u8,
        col: usize,
        lanes: usize,
    ) {
        let post_ops = PostOps { bounds: [pass.scalars[0] as f32, pass.scalars[1] as f32], ..PostOps::NONE };
        let (input, operand, output) = (input.cast::<f32>(), operand.cast::<f32>(), output.cast::<f32>());
        // SAFETY: all three matrices have the rows and these columns.
        unsafe {
            let mut biases = [V::zero(); VECTORS];
            for vector in 0..if pass.operand.col == 0 { 0 } else { VECTORS } {
                biases[vector] = V::load_first(operand.add(col + vector * V::LANES), lanes);
            }
            for row in 0..pass.rows as isize {
                if pass.operand.col == 0 {
                    biases = [V::splat(operand.byte_offset(row * pass.operand.row).read()); VECTORS];
                }
                let (from, to) = (input.byte_offset(row * pass.input.row), output.byte_offset(row * pass.output.row));
                for vector in 0..VECTORS {
                    let sum = V::load_first(from.add(col + vector * V::LANES), lanes);
                    Weighted::finish(sum, &post_ops, biases[vector])
                        .store_first(to.add(col + vector * V::LANES), lanes);
                }
            }
        }
    }
}
