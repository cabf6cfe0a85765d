//! The causal convolution of each channel over a few tokens, with vectors across the channels.

use core::marker::PhantomData;

use super::walk::{Span, Wide};
use crate::generic::math::Math;
use crate::generic::target::Body;
use crate::inventory::{PerToken, Taps};

pub(crate) struct ShortConvolution<V>(PhantomData<V>);

impl<V: Math> Body for ShortConvolution<V> {
    type Job = Taps;

    #[inline(always)]
    unsafe fn run(job: &Taps, input: *const u8, weights: *const u8, output: *mut u8) {
        let rows = |first: *const u8, stride| PerToken { first: first.cast(), stride };
        let operands = Operands {
            job: *job,
            state: rows(job.state.cast(), job.state_stride),
            input: rows(input, job.input_stride),
            weights: rows(weights, job.weight_stride),
            output: rows(output, job.output_stride),
        };
        let (mut col, wide) = (0, size_of::<Wide<V>>() / size_of::<f32>());
        // SAFETY: each span lies within the job's channels.
        unsafe {
            while !V::EMULATED && col + wide <= job.channels {
                operands.convolve::<Wide<V>>(Span::whole(col));
                col += wide;
            }
            while col < job.channels {
                operands.convolve::<V>(Span::partial(col, V::LANES.min(job.channels - col)));
                col += V::LANES;
            }
        }
    }
}

struct Operands {
    job: Taps,
    state: PerToken,
    input: PerToken,
    weights: PerToken,
    output: PerToken,
}

impl Operands {
    #[inline(always)]
    fn history(&self, row: usize) -> *const f32 {
        let past = self.job.taps - 1;
        if row < past { self.state.at(row) } else { self.input.at(row - past) }
    }

    /// Reads all rows of some channels together, so that memory serves their streams side by side.
    ///
    /// # Safety
    /// The job must have the span, and the CPU the vector's instructions.
    #[inline(always)]
    unsafe fn convolve<V: Math>(&self, span: Span) {
        let Taps { tokens, taps, is_followed, .. } = self.job;
        // SAFETY: the history has `tokens + taps - 1` rows.
        unsafe {
            for token in 0..V::count(tokens) {
                if is_followed {
                    span.prefetch::<V>(self.input.at(tokens + token));
                }
                let mut sum = V::zero();
                for tap in 0..V::count(taps) {
                    sum = span.load::<V>(self.weights.at(tap)).mul_add(span.load(self.history(token + tap)), sum);
                }
                span.store(sum, self.output.at(token).cast_mut());
            }
            // Rows only move up, so each is read before it is written.
            for row in 0..V::count(taps - 1) {
                span.store::<V>(span.load(self.history(tokens + row)), self.state.at(row).cast_mut());
            }
        }
    }
}
