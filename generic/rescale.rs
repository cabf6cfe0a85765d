//! From integer sums to outputs in one pass: zero points, scales, a bias and bounds, or the rounding to bytes.

#![allow(clippy::needless_range_loop, reason = "counted loops unroll into registers, and keep the target's features")]

use core::hint::black_box;
use core::marker::PhantomData;

use super::convert::Affine;
use super::math::Math;
use super::target::Body;
use super::tile::rolled;
use super::vector::Vector;
use super::words::Words;
use crate::inventory::{Rescale, Token, Values};
use crate::types::DataType;

pub(crate) struct Rescaling<W>(PhantomData<W>);

impl<W: Words> Body for Rescaling<W> {
    type Job = Rescale;

    #[inline(always)]
    unsafe fn run(job: &Rescale, sums: *const u8, _: *const u8, output: *mut u8) {
        let (job, mut col) = (&{ *job }, 0);
        // SAFETY: each strip lies within the columns.
        unsafe {
            while col < job.cols {
                if W::Floats::MASKS && job.tokens.is_shared && job.to.is_byte() {
                    let vectors = (job.cols - col).div_ceil(W::LANES).min(4);
                    match vectors {
                        1 => Self::bytes::<1>(job, col, sums, output),
                        2 => Self::bytes::<2>(job, col, sums, output),
                        3 => Self::bytes::<3>(job, col, sums, output),
                        _ => Self::bytes::<4>(job, col, sums, output),
                    }
                    col += vectors * W::LANES;
                    continue;
                }
                let lanes = W::LANES.min(job.cols - col);
                if lanes == W::LANES && !W::EMULATED {
                    Strip::<W>::new(job, col, W::LANES).run::<true>(job, sums, output);
                } else if W::Floats::MASKS {
                    Strip::<W>::new(job, col, lanes).run::<true>(job, sums, output);
                } else {
                    Strip::<W>::new(job, col, lanes).run::<false>(job, sums, output);
                }
                col += W::LANES;
            }
        }
    }
}

impl<W: Words> Rescaling<W> {
    /// Several vectors of columns at a time, which are packed to bytes together.
    #[inline(always)]
    unsafe fn bytes<const VECTORS: usize>(job: &Rescale, col: usize, sums: *const u8, output: *mut u8) {
        let count = (job.cols - col).min(VECTORS * W::LANES);
        // SAFETY: both blocks have the job's rows and these columns.
        unsafe {
            let requantizer = Requantizer::<W, VECTORS>::new(job, col, count);
            let (mut from, mut to) = (sums.cast::<f32>().add(col), output.add(col));
            for _ in 0..job.rows {
                let mut sums = [W::splat(0); VECTORS];
                for vector in 0..VECTORS {
                    let sum = W::Floats::load_first(from.add(vector * W::LANES), requantizer.lanes(vector));
                    sums[vector] = if job.from_floats { W::from_whole(sum) } else { W::from_bits(sum) };
                }
                requantizer.store(sums, to);
                (from, to) = (from.wrapping_byte_offset(job.strides[0]), to.wrapping_offset(job.strides[1]));
            }
        }
    }
}

/// Makes bytes of the sums of some columns, in a job whose tokens share their terms.
#[derive(Clone, Copy)]
pub(crate) struct Requantizer<W: Words, const VECTORS: usize> {
    terms: [(W, W::Floats); VECTORS],
    count: usize,
    output: (i32, bool),
}

impl<W: Words, const VECTORS: usize> Requantizer<W, VECTORS> {
    /// # Safety
    /// The job must have `count` columns from `col` on, which reach into the last vector.
    #[inline(always)]
    pub unsafe fn new(job: &Rescale, col: usize, count: usize) -> Self {
        // SAFETY: the caller's promises are the same, and a job has a token.
        unsafe {
            let terms = [(W::splat(0), W::Floats::zero()); VECTORS];
            let mut new = Self { terms, count, output: (job.zero_point, job.to == DataType::I8) };
            for vector in 0..rolled::<W::Floats>(VECTORS).min(VECTORS) {
                let strip = Strip::<W>::new(job, col + vector * W::LANES, new.lanes(vector));
                new.terms[vector] = strip.terms(job.tokens.first.read(), job.post_ops.divisor, DataType::U8);
            }
            new
        }
    }

    #[inline(always)]
    fn lanes(&self, vector: usize) -> usize {
        if vector + 1 == VECTORS { self.count - vector * W::LANES } else { W::LANES }
    }

    /// # Safety
    /// There must be room for a byte for each column.
    #[inline(always)]
    pub unsafe fn store(&self, sums: [W; VECTORS], to: *mut u8) {
        let mut steps = [self.terms[0].1; VECTORS];
        for vector in 0..VECTORS {
            steps[vector] = sums[vector].add(self.terms[vector].0).to_floats().mul(self.terms[vector].1);
        }
        // SAFETY: the caller's promise is the same.
        unsafe { W::store_quantized(steps, self.output, to, self.count) }
    }
}

/// One vector of columns. It goes down all rows, so that its terms are loaded once.
struct Strip<W: Words> {
    col: usize,
    lanes: usize,
    bias: W,
    weight_sums: W,
    weight_zero_points: W,
    weight_scales: W::Floats,
    float_bias: W::Floats,
}

impl<W: Words> Strip<W> {
    #[inline(always)]
    unsafe fn new(job: &Rescale, col: usize, lanes: usize) -> Self {
        // Adding minus zero changes nothing.
        let is_shared = job.post_ops.bias.is_null();
        let float_bias = Values { first: if is_shared { &-0.0 } else { job.post_ops.bias }, is_shared };
        // SAFETY: the caller's columns are the job's.
        unsafe {
            Self {
                col,
                lanes,
                bias: Self::load(job.bias, col, lanes),
                weight_sums: Self::load(job.weight_sums, col, lanes),
                weight_zero_points: Self::load(job.weight_zero_points, col, lanes),
                weight_scales: Self::load(job.weight_scales, col, lanes).bits_as_floats(),
                float_bias: Self::load(float_bias, col, lanes).bits_as_floats(),
            }
        }
    }

    #[inline(always)]
    unsafe fn load<T>(values: Values<T>, col: usize, lanes: usize) -> W {
        // SAFETY: the caller has one 32-bit value, or one for each column.
        unsafe {
            match values.is_shared {
                true => W::broadcast(values.first.cast()),
                false => W::from_bits(Vector::load_first(values.first.add(col).cast(), lanes)),
            }
        }
    }

    /// What a token's sums are added to, and then multiplied by.
    #[inline(always)]
    fn terms(&self, token: Token, divisor: f32, to: DataType) -> (W, W::Floats) {
        let by_weights = self.weight_sums.mul(self.bias.constant(token.zero_point as u32));
        let by_token = self.weight_zero_points.mul(self.bias.constant(token.sum as u32));
        let factor = self.weight_scales.constant(token.scale).mul(self.weight_scales);
        let factor = if divisor == 1.0 { factor } else { factor.div(factor.constant(divisor)) };
        // A finite factor gives the same bytes, and no product with it is NaN.
        let factor = if to.is_byte() { factor.nan_as_zero().within([f32::MIN, f32::MAX]) } else { factor };
        (self.bias.sub(by_weights).sub(by_token), factor)
    }

    /// If `IS_FAST`, the commonest jobs have loops of their own.
    #[inline(always)]
    unsafe fn run<const IS_FAST: bool>(&self, job: &Rescale, sums: *const u8, output: *mut u8) {
        // SAFETY: each arm's constants are the job's.
        unsafe {
            match (IS_FAST && job.tokens.is_shared, job.from_floats, job.to) {
                (true, false, DataType::F32) => self.rows(job, (true, false, DataType::F32), sums, output),
                (true, false, DataType::I8 | DataType::U8) if !W::Floats::MASKS => {
                    self.rows(job, (true, false, DataType::U8), sums, output)
                }
                (true, true, DataType::I8 | DataType::U8) if !W::Floats::MASKS => {
                    self.rows(job, (true, true, DataType::U8), sums, output)
                }
                _ => self.rows(job, (job.tokens.is_shared, job.from_floats, job.to), sums, output),
            }
        }
    }

    /// The kind says whether the tokens share their terms, whether the sums are floats, and what they become.
    #[inline(always)]
    unsafe fn rows(&self, job: &Rescale, kind: (bool, bool, DataType), sums: *const u8, output: *mut u8) {
        let bytes = Affine { scale: 1.0, zero: job.zero_point as f32 };
        let low = if job.to == DataType::I8 { -128.0 } else { 0.0 };
        let mut from = sums.cast::<f32>().wrapping_add(self.col);
        let mut target = output.wrapping_add(if job.to.is_byte() { self.col } else { self.col * size_of::<f32>() });
        // SAFETY: both blocks have the job's rows and the strip's columns, and each row has a token.
        unsafe {
            let (mut offset, mut factor) = (self.bias, self.weight_scales);
            for row in 0..job.rows {
                // Behind a compiler barrier, or the compiler would make a loop for each combination.
                let (is_shared, from_floats, to) = if W::EMULATED { black_box(kind) } else { kind };
                if row == 0 || !is_shared {
                    (offset, factor) = self.terms(job.tokens.first.add(row).read(), job.post_ops.divisor, to);
                }
                let sum = W::Floats::load_first(from, self.lanes);
                let sum = if from_floats { W::from_whole(sum) } else { W::from_bits(sum) }.add(offset);
                let value = sum.to_floats().mul(factor);
                match to {
                    DataType::I32 => sum.bits_as_floats().store_first(target.cast(), self.lanes),
                    DataType::F32 => {
                        value.add(self.float_bias).within(job.post_ops.bounds).store_first(target.cast(), self.lanes)
                    }
                    _ => bytes.bytes_of::<W>(value, low).store_first_bytes(target, self.lanes),
                }
                (from, target) = (from.wrapping_byte_offset(job.strides[0]), target.wrapping_offset(job.strides[1]));
            }
        }
    }
}
