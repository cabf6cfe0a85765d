//! Between floats and 8-bit integers, as ONNX defines it.

use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::io::sealed::Resolvable;
use super::io::{Io, check_float};
use super::place::{Passes, Place};
use super::split::{Block, HOT_BLOCK, Split, TASK};
use super::{Input, Output, Routines};
use crate::generic::convert::Affine;
use crate::generic::round_to_even;
use crate::inventory::{Operation, Strides};
use crate::{DataType, Error, Quantization, Result};

/// The most scales that one block has.
const MAX_PAIRS: usize = 512;

impl Routines<'_> {
    /// `round(x / scale) + zero_point` as `i8` or `u8`: saturated, with ties to even and NaN as the zero point.
    ///
    /// There is a scale and a zero point in all, or for each row. For each column, transpose both views.
    #[inline]
    pub fn quantize(self, quantization: Quantization<'_>, io: (impl Input, impl Output)) -> Result<()> {
        self.requantize(Operation::Quantize, quantization, io.resolve()?)
    }

    /// `(x - zero_point) * scale`: the inverse of [`quantize`](Routines::quantize).
    #[inline]
    pub fn dequantize(self, quantization: Quantization<'_>, io: (impl Input, impl Output)) -> Result<()> {
        self.requantize(Operation::Dequantize, quantization, io.resolve()?)
    }

    /// Quantises to `u8` so that the range of all values and 0 just fits, as `DynamicQuantizeLinear` does. Returns the
    /// scale and the zero point, which for only zeros are 1 and 0. A range that is not finite is an error.
    #[inline]
    pub fn quantize_dynamic(self, io: (impl Input, impl Output)) -> Result<(f32, i32)> {
        self.quantize_to_range(io.resolve()?)
    }

    fn quantize_to_range(mut self, io: Io) -> Result<(f32, i32)> {
        check_float(io.input.data)?;
        if io.output.data != DataType::U8 {
            return Err(Error::InvalidArgument("dynamic quantisation gives u8"));
        }
        let [below, above] = self.reach(io)?;
        if !(below + above).is_finite() {
            return Err(Error::InvalidArgument("the values to quantise have no finite range"));
        }
        let scale = Some((below + above) / 255.0).filter(|&scale| scale > 0.0).unwrap_or(1.0);
        let zero_point = round_to_even((below / scale).min(255.0)) as i32;
        self.requantize(Operation::Quantize, Quantization { scales: &[scale], zero_points: &[zero_point] }, io)?;
        Ok((scale, zero_point))
    }

    /// How far the input reaches below 0, and above.
    fn reach(&mut self, io: Io) -> Result<[f32; 2]> {
        let (Io { input, rows, cols, .. }, _) = Io { output: io.input, ..io }.along_output();
        let is_dense = input.strides.row == input.strides.col.wrapping_mul(cols as isize);
        let (rows, cols) = if is_dense { (1, rows * cols) } else { (rows, cols) };
        // The bits of magnitudes are in their order, with NaN above all.
        let reach = [AtomicU32::new(0), AtomicU32::new(0)];
        self.share(Split::new(rows, cols, TASK, TASK).staged_if(!input.is_workable()), &|block| {
            let input = block.of(input);
            // SAFETY: the block's scratch is this thread's.
            let x = unsafe { block.fetch(input, block.workplace(input)) };
            for ((operation, sign), reach) in
                [(Operation::RowMin, -1.0), (Operation::RowMax, 1.0)].into_iter().zip(&reach)
            {
                let magnitudes = (0..block.passes.rows).map(|row| {
                    let mut extreme = 0.0f32;
                    let places = [x.from(row, 0), Place::NOWHERE, Place::dense(&raw mut extreme, 1)];
                    // SAFETY: the row is workable, and has one result.
                    unsafe { Passes { rows: 1, ..block.passes }.run(operation, DataType::F32, places, [0.0; 2]) };
                    if sign * extreme < 0.0 { 0 } else { extreme.abs().to_bits() }
                });
                let bits = magnitudes.max().unwrap_or_default();
                if bits > reach.load(Relaxed) {
                    reach.fetch_max(bits, Relaxed);
                }
            }
        })?;
        Ok(reach.map(|bits| f32::from_bits(bits.into_inner())))
    }

    fn requantize(mut self, operation: Operation, quantization: Quantization<'_>, io: Io) -> Result<()> {
        let to_bytes = operation == Operation::Quantize;
        let (Io { input, output, rows, cols }, transposed) = io.along_output();
        let (floats, bytes) = if to_bytes { (input, output) } else { (output, input) };
        check_float(floats.data)?;
        if !bytes.data.is_byte() {
            return Err(Error::InvalidArgument("quantised values are i8 or u8"));
        }
        quantization.check(bytes.data, io.rows)?;

        let varies = quantization.scales.len() > 1 || quantization.zero_points.len() > 1;
        let elements = if floats.is_workable() { self.task_of(rows * cols) } else { HOT_BLOCK };
        let mut split = Split::new(rows, cols, elements, if varies && transposed { MAX_PAIRS } else { elements });
        if varies && !transposed {
            split.block.0 = split.block.0.min(MAX_PAIRS);
        }
        self.share(split.staged_if(!floats.is_workable()), &|block| {
            let mut memory = [MaybeUninit::<Affine>::uninit(); MAX_PAIRS];
            let (first, count, strides) =
                if varies { scales_of(block, transposed) } else { (0, 1, Strides::default()) };
            for (index, pair) in (first..).zip(&mut memory[..count]) {
                pair.write(Affine { scale: quantization.scale(index), zero: quantization.zero_point(index) as f32 });
            }
            let pairs = Place::new(memory.as_ptr().cast::<f32>(), strides);
            let (floats, bytes) = (block.of(floats), block.of(bytes));
            let workplace = block.workplace(floats);
            // SAFETY: the pairs cover the block, and it and its scratch are this thread's.
            unsafe {
                if to_bytes {
                    block.passes.run(operation, bytes.data, [block.fetch(floats, workplace), pairs, bytes], [0.0; 2]);
                } else {
                    block.passes.run(operation, bytes.data, [bytes, pairs, workplace], [0.0; 2]);
                    block.deliver(workplace, floats);
                }
            }
        })
    }
}

/// The first of a block's scales and their count, and the strides of their pairs.
fn scales_of(block: &Block<'_>, per_column: bool) -> (usize, usize, Strides) {
    let step = size_of::<Affine>() as isize;
    match per_column {
        true => (block.col, block.passes.cols, Strides { row: 0, col: step }),
        false => (block.row, block.passes.rows, Strides { row: step, col: 0 }),
    }
}
