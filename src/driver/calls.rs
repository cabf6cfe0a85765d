//! The kernel calls that cover a block.

use super::Operands;
use crate::inventory::{Cover, Entry, Job, KernelSpec, Region, Strides, TileEntry};

/// A kernel call for one region, with all but the block's addresses worked out.
#[derive(Clone, Copy, Debug)]
pub(super) struct KernelCall {
    entry: Entry<Job>,
    job: Job,
    offsets: [isize; 3],
}

impl KernelCall {
    /// The calls that do the job of a whole block, whose weights have the strides `weights`.
    #[inline]
    pub fn covering(kernel: &KernelSpec, tiles: TileEntry, block: Job, weights: Strides) -> impl Iterator<Item = Self> {
        let sums = Strides { row: block.sum_stride, col: kernel.accumulator.size() as isize };
        let panel =
            move |feature: usize| if block.upcoming.share > 0 { feature / kernel.packing.panel_width() } else { 0 };
        Cover::new(kernel, block.features, block.tokens).map(move |Region { features, tokens, tile }| Self {
            entry: tiles(tile),
            job: Job {
                features: features.len(),
                tokens: tokens.len(),
                bias: block.bias.from(features.start),
                upcoming: block.upcoming.from(panel(features.start), tokens.start),
                ..block
            },
            offsets: [
                weights.offset(features.start, 0),
                tokens.start as isize * block.activation_stride,
                sums.offset(tokens.start, features.start),
            ],
        })
    }

    /// [`KernelCall::run`] for a block's first call, which has no offsets.
    #[inline(always)]
    pub unsafe fn run_at_origin(&self, block: Operands) {
        // SAFETY: the region lies within the block.
        unsafe { (self.entry)(&self.job, block.weights, block.activations, block.output) }
    }

    /// # Safety
    /// `block` must point at the first elements of the block that this call was made for.
    #[inline(always)]
    pub unsafe fn run(&self, block: Operands) {
        let [weights, activations, sums] = self.offsets;
        // SAFETY: the region lies within the block.
        unsafe {
            (self.entry)(
                &self.job,
                block.weights.offset(weights),
                block.activations.offset(activations),
                block.output.offset(sums),
            );
        }
    }
}
