//! The kernel calls that cover a block. This is where the driver's checked views become a kernel's pointers.

use core::ptr;

use super::Schedule;
use crate::engine::Engine;
use crate::epilogue::BiasClamp;
use crate::inventory::{Cover, Entry, Extraction, Form, Job, KernelSpec, Order, Region, Strides, TileEntry, Upcoming};
use crate::view::{RawMatrix, RawWeights, Room, WeightShape, require};

/// The first weight, activation and sum of a block.
#[derive(Clone, Copy)]
pub(crate) struct Addresses(pub *const u8, pub *const u8, pub *mut u8);

impl Addresses {
    #[inline(always)]
    pub fn offset(self, [weights, activations, sums]: [isize; 3]) -> Self {
        Self(self.0.wrapping_offset(weights), self.1.wrapping_offset(activations), self.2.wrapping_offset(sums))
    }
}

/// Cuts the job of a whole block into regions of equal tiles. `call` gets the code and the job of each, and the offsets
/// of its [`Addresses`]. The weights of neighbouring features are `feature_stride` apart, on average within a panel.
#[inline(always)]
pub(crate) fn for_each_call(
    (kernel, tiles): (&KernelSpec, TileEntry),
    job: &mut Job,
    feature_stride: isize,
    mut call: impl FnMut(Entry<Job>, &Job, [isize; 3]),
) {
    let Job { bias, upcoming, activation_stride, .. } = *job;
    let sums = Strides { row: job.sum_stride, col: kernel.accumulator.size() as isize };
    for Region { features, tokens, tile } in Cover::new(kernel, job.features, job.tokens) {
        // The job is changed in place, since copying what was written a moment ago would stall.
        (job.features, job.tokens) = (features.len(), tokens.len());
        job.bias.values = bias.from(features.start).values;
        if upcoming.share > 0 {
            job.upcoming.address = upcoming.from(features.start / kernel.packing.panel_width(), tokens.start).address;
        }
        let inputs = [feature_stride * features.start as isize, activation_stride * tokens.start as isize];
        call(tiles(tile), job, [inputs[0], inputs[1], sums.offset(tokens.start, features.start)]);
    }
}

/// What a block's job does besides multiplying.
#[derive(Clone, Copy, Default)]
pub(crate) struct JobOptions<'a> {
    pub accumulate: bool,
    pub bias: BiasClamp<'a>,
    pub prefetch: Upcoming,
}

/// A schedule's kernel and extractor, which this CPU can run.
#[derive(Clone, Copy)]
pub(crate) struct Multiplier<'a> {
    schedule: &'a Schedule,
    tiles: TileEntry,
}

impl<'a> Multiplier<'a> {
    /// The schedule must come from this engine's dispatcher.
    #[inline]
    pub fn new(engine: &Engine, schedule: &'a Schedule) -> Self {
        require(schedule.dispatcher == engine.dispatcher().id());
        Self { schedule, tiles: schedule.choice.kernel.entry().expect("an engine's kernels have code") }
    }

    /// Writes or adds the product of some weights in the kernel's layout and some activations in its form.
    #[inline(always)]
    pub fn multiply(&self, weights: RawWeights<'_>, x: RawMatrix<'_>, sums: RawMatrix<'_>, options: JobOptions<'_>) {
        let (kernel, JobOptions { accumulate, bias, prefetch }) = (self.schedule.choice.kernel, options);
        let (form, takes_steps) = (kernel.activations, kernel.packing.order == Order::Columns);
        let is_in_form = match x.data.is_byte() {
            true => x.has_contiguous_rows() && x.cols() >= form.bytes(weights.depth),
            false => Form::of_contiguous(x.data, 0) == Some(form) && (takes_steps || x.has_contiguous_rows()),
        };
        require(is_in_form && x.cols() >= weights.depth && weights.depth > 0 && weights.layout == kernel.packing);
        require(sums.dims == [x.rows(), weights.features] && !sums.is_empty() && sums.has_contiguous_rows());
        require(sums.data.size() == kernel.accumulator.size());
        require(bias.bias.is_none_or(|bias| bias.len() == weights.features && kernel.takes_bias && !accumulate));
        let mut job = Job {
            depth: weights.depth,
            features: weights.features,
            tokens: x.rows(),
            weight_stride: kernel.packing.kernel_stride(weights.strides),
            activation_stride: x.strides[0],
            activation_step: if x.data.is_byte() { form.quant_size() as isize } else { x.strides[1] },
            sum_stride: sums.strides[0],
            accumulate,
            block: weights.block,
            bias: bias.for_kernels(),
            upcoming: prefetch,
        };
        let block = Addresses(weights.origin(), x.origin(), sums.origin_mut());
        for_each_call((kernel, self.tiles), &mut job, weights.strides.row, |entry, job, offsets| {
            let Addresses(weights, activations, sums) = block.offset(offsets);
            // SAFETY: the views keep the kernel's contract, as was just checked, and the region lies within them.
            unsafe { entry(job, weights, activations, sums) }
        });
    }

    /// The weights in the kernel's layout: themselves, or what the extractor makes of them at the start of the room.
    /// That is there already unless it `is_new`.
    #[inline(always)]
    pub fn extracted<'r>(
        &self,
        weights: RawWeights<'r>,
        room: Room<'r>,
        is_new: impl FnOnce() -> bool,
    ) -> RawWeights<'r> {
        let Some(extractor) = self.schedule.choice.extractor else { return weights };
        let WeightShape { features, depth, layout, block, strides } = *weights;
        let panels = WeightShape::packed(extractor.to, extractor.to.block(), features, depth);
        let (origin, entry) = (room.origin_of(panels.bytes()), extractor.entry().expect("an engine's rows have code"));
        require(layout == extractor.from && features > 0 && depth > 0);
        let job = Extraction { features, depth, strides, panel_width: extractor.to.panel_width(), block };
        // SAFETY: the extractor reads this layout, and fills just these panels, for which there is room.
        unsafe {
            if is_new() {
                entry(&job, weights.origin(), ptr::null(), origin);
            }
            RawWeights::new(origin, panels)
        }
    }
}

/// A kernel call for one region, with all but the block's addresses worked out.
#[derive(Clone, Copy, Debug)]
struct KernelCall {
    entry: Entry<Job>,
    job: Job,
    offsets: [isize; 3],
}

/// The few kernel calls that make up a whole product.
#[derive(Clone, Debug)]
pub(crate) struct DirectCalls {
    first: KernelCall,
    rest: [Option<KernelCall>; Cover::MAX_REGIONS - 1],
}

impl DirectCalls {
    /// Nothing, if this build lacks the kernel's code.
    #[inline(never)]
    pub fn new(kernel: &'static crate::inventory::Kernel, mut job: Job, feature_stride: isize) -> Option<Self> {
        let (mut calls, mut count) = (None::<Self>, 0);
        for_each_call((kernel, kernel.entry()?), &mut job, feature_stride, |entry, &job, offsets| {
            let call = KernelCall { entry, job, offsets };
            match &mut calls {
                None => calls = Some(Self { first: call, rest: [None; _] }),
                Some(calls) => calls.rest[count - 1] = Some(call),
            }
            count += 1;
        });
        calls
    }

    /// # Safety
    /// This CPU must be able to run the kernel, and the addresses must be valid for the job.
    #[inline(always)]
    pub unsafe fn run(&self, Addresses(weights, activations, sums): Addresses) {
        // SAFETY: the caller's promises are the same, and the first region has no offsets.
        unsafe {
            if self.rest[0].is_none() {
                (self.first.entry)(&self.first.job, weights, activations, sums);
            } else {
                self.run_all(weights, activations, sums);
            }
        }
    }

    /// Out of line, so that a product of one call saves no registers.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline(never)]
    unsafe fn run_all(&self, weights: *const u8, activations: *const u8, sums: *mut u8) {
        for call in core::iter::once(&self.first).chain(self.rest.iter().map_while(Option::as_ref)) {
            let Addresses(weights, activations, sums) = Addresses(weights, activations, sums).offset(call.offsets);
            // SAFETY: the region lies within the job.
            unsafe { (call.entry)(&call.job, weights, activations, sums) };
        }
    }
}
