//! Cache budgets: shares of a cache in the tuning, and bytes once they are scaled to a CPU and its threads.

use crate::isa::{Caches, Cpu};

/// A value for each kind of block that is sized to a cache.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Budgets<T> {
    /// Of L1: a block that goes through several elementwise passes.
    pub passes: T,
    /// Of L1: padded or transposed rows that windows pass over.
    pub window_rows: T,
    /// Of L1: sums that wait for their epilogue, or the planes that all filters read.
    pub hot_block: T,
    /// Of L1: the sums of a convolution that are transposed or converted as they are finished.
    pub sum_slab: T,
    /// Of L2: whatever is read again beside the weights, such as a slab of staged activations.
    pub slab: T,
    /// Of L2: the input and the sums of a block of windows over each channel.
    pub window_block: T,
    /// Of L2: a band of an input, or of its im2col matrix.
    pub band: T,
    /// Of L2: a block of packed weights, beside which the next is prefetched.
    pub packed_weights: T,
    /// Of L2: a block of weights or of input that has the cache to itself.
    pub resident: T,
    /// Of L2: the size past which weights come from further away, and are best read as few streams.
    pub streamed_weights: T,
    /// Of L2: the same for an image that is read.
    pub streamed_input: T,
    /// Of L2: the same for one that is written.
    pub streamed_output: T,
    /// Of L3: the size past which weights come from memory, so that software prefetch pays.
    pub prefetched_weights: T,
}

impl Budgets<f32> {
    /// Measured on Zen 5, with 48 KiB, 1 MiB and 32 MiB.
    pub(super) const USUAL: Self = Self {
        passes: 1.0 / 6.0,
        window_rows: 1.0 / 3.0,
        hot_block: 1.0 / 2.0,
        sum_slab: 2.0 / 3.0,
        slab: 1.0 / 8.0,
        window_block: 1.0 / 8.0,
        band: 1.0 / 4.0,
        packed_weights: 1.0 / 3.0,
        resident: 1.0 / 2.0,
        streamed_weights: 1.0,
        streamed_input: 2.0,
        streamed_output: 4.0,
        prefetched_weights: 1.0 / 2.0,
    };

    /// Measured on Zen 3, with 32 KiB, 512 KiB and 32 MiB. Windows lose more by smaller blocks than by missing a cache.
    pub(crate) const SMALL_CACHES: Self = Self {
        passes: 1.0 / 4.0,
        window_rows: 1.0 / 2.0,
        sum_slab: 1.0,
        window_block: 1.0 / 4.0,
        band: 1.0 / 2.0,
        streamed_input: 4.0,
        streamed_output: 8.0,
        ..Self::USUAL
    };

    /// The bytes for each of a call's threads, of which `per_core` run on one core. Blocks are held within limits that
    /// keep scratch bounded, whatever the shares are and whatever a hypervisor or firmware claims.
    pub(crate) fn scaled(&self, cpu: &Cpu, threads: usize, per_core: usize) -> Budgets<usize> {
        let Caches { l1, l2, l3 } = cpu.caches;
        let sharers = |cores: usize| threads.min(cores.saturating_mul(per_core)).max(1);
        let own = |size: usize, unknown: usize, cores: usize, low: usize, high: usize| {
            (if size == 0 { unknown << 10 } else { size } / sharers(cores)).clamp(low << 10, high << 10)
        };
        let (l1, l2) = (own(l1, 32, 1, 16, 128), own(l2, 512, cpu.sharing.l2, 128, 2048));
        let block = |share: f32, cache: usize, most: usize| share_of(share, cache).clamp(cache / 32, most);
        let (near, far) = (|share| block(share, l1, l1), |share| block(share, l2, l2.min(1 << 20)));
        Budgets {
            passes: near(self.passes),
            window_rows: near(self.window_rows),
            hot_block: near(self.hot_block),
            sum_slab: near(self.sum_slab),
            slab: far(self.slab),
            window_block: far(self.window_block),
            band: far(self.band),
            packed_weights: far(self.packed_weights),
            resident: far(self.resident),
            streamed_weights: share_of(self.streamed_weights, l2),
            streamed_input: share_of(self.streamed_input, l2),
            streamed_output: share_of(self.streamed_output, l2),
            prefetched_weights: share_of(self.prefetched_weights, l3).max(l2),
        }
    }
}

#[inline(never)]
fn share_of(share: f32, cache: usize) -> usize {
    (share * cache as f32) as usize
}
