//! Between floats and 8-bit integers, as ONNX defines it.

use core::mem::MaybeUninit;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use super::io::sealed::Resolvable;
use super::io::{Io, check_float, is_workable};
use super::rows::reduce_rows;
use super::split::{Split, TASK, hot_block};
use super::{InOut, Input, Output, Routines};
use crate::generic::convert::Affine;
use crate::generic::round_to_even;
use crate::inventory::{AddBytes, Operation, Pass};
use crate::types::{DataType, Element, Error, Quantization, Result};
use crate::view::{MatRef, RawMatrix, Room};

/// The most scales that one block has.
const MAX_PAIRS: usize = 512;

impl Routines<'_> {
    /// `round(x / scale) + zero_point` as `i8` or `u8`: saturated, with ties to even and NaN as the zero point.
    ///
    /// There is a scale and a zero point in all, or for each row. For each column, transpose both views.
    #[inline]
    pub fn quantize(self, quantization: Quantization<'_>, io: (impl Input, impl Output)) -> Result<()> {
        self.requantize(Operation::Quantize, quantization, &mut io.resolve()?)
    }

    /// `(x - zero_point) * scale`: the inverse of [`quantize`](Routines::quantize).
    #[inline]
    pub fn dequantize(self, quantization: Quantization<'_>, io: (impl Input, impl Output)) -> Result<()> {
        self.requantize(Operation::Dequantize, quantization, &mut io.resolve()?)
    }

    /// Quantises to `u8` so that the range of all values and 0 just fits, as `DynamicQuantizeLinear` does. Returns the
    /// scale and the zero point, which for only zeros are 1 and 0. A range that is not finite is an error.
    #[inline]
    pub fn quantize_dynamic(self, io: (impl Input, impl Output)) -> Result<(f32, i32)> {
        self.quantize_within(None, &mut io.resolve()?)
    }

    /// The same for a caller that has found the [range](Routines::range) already, as the values were made.
    #[inline]
    pub fn quantize_to_range(self, range: [f32; 2], io: (impl Input, impl Output)) -> Result<(f32, i32)> {
        if range[0] > 0.0 || range[1] < 0.0 {
            return Err(Error::InvalidArgument("a range to quantise includes 0"));
        }
        self.quantize_within(Some(range.map(f32::abs)), &mut io.resolve()?)
    }

    /// The least of all values and 0, and the greatest, in one pass. Both are NaN unless all values are finite.
    #[inline]
    pub fn range(mut self, input: impl Input) -> Result<[f32; 2]> {
        let io = &input.view().in_place();
        check_float(io.input.data)?;
        self.reach(io).map(|[below, above]| [0.0 - below, above])
    }

    /// Adds two quantised tensors and quantises the sum, in one pass, as `QLinearAdd` does. Each side is `i8` or `u8`.
    ///
    /// The quantisations are those of the input, the addend and the output, each with one scale and one zero point.
    /// The addend has a row for each of the input's. Each scale is divided by the output's before it is applied.
    #[inline]
    pub fn add_quantized<T: Element>(
        self,
        quantizations: [Quantization<'_>; 3],
        addend: MatRef<'_, T>,
        io: impl InOut,
    ) -> Result<()> {
        self.add_bytes(quantizations, addend.raw(), &mut io.resolve()?)
    }

    fn add_bytes(mut self, quantizations: [Quantization<'_>; 3], addend: RawMatrix<'_>, io: &mut Io<'_>) -> Result<()> {
        /// Two products with it still add up within `f32`.
        const MAX_FACTOR: f32 = 1e30;
        Error::check_size("rows of the addend", io.all_rows(), addend.rows())?;
        Error::check_size("columns of the addend", io.given_dims()[1], addend.cols())?;
        let types = [io.input.data, addend.data, io.output.data];
        for (quantization, data) in quantizations.iter().zip(types) {
            check_byte(data)?;
            quantization.check(data, 1)?;
        }
        let factors = [0, 1].map(|side| quantizations[side].scale(0) / quantizations[2].scale(0));
        if !factors.iter().all(|factor| factor.abs() <= MAX_FACTOR) {
            return Err(Error::InvalidArgument("a scale is not a number, or over 1e30 times that of the output"));
        }
        let zero_points = [0, 1, 2].map(|side| (quantizations[side].zero_point(0), types[side] == DataType::I8));
        let (engine, io) = (self.context.engine()?, &*io.flatten());
        // A byte is a quarter of the work of a float.
        let elements = self.task_of(engine, io).saturating_mul(4);
        self.share(engine, io, Split::new(io.dims(), elements, elements), &|block| {
            let views @ [x, y, sums] =
                [block.input, addend.block(block.given_rows(io), block.cols.clone()), block.output];
            let [input, operand, output] = views.map(|view| view.job_strides());
            let pass = Pass { rows: x.rows(), cols: x.cols(), input, operand, output, ..Pass::default() };
            let (job, routine) =
                (AddBytes { pass, factors, zero_points }, engine.routine(Operation::AddQuantized, DataType::U8));
            // SAFETY: all three are blocks of bytes of the pass's size, and the routine takes any strides.
            unsafe { routine(&job, x.origin(), y.origin(), sums.origin_mut()) }
        })
    }

    fn quantize_within(mut self, reach: Option<[f32; 2]>, io: &mut Io<'_>) -> Result<(f32, i32)> {
        check_float(io.input.data)?;
        if io.output.data != DataType::U8 {
            return Err(Error::InvalidArgument("dynamic quantisation gives u8"));
        }
        let [below, above] = reach.map_or_else(|| self.reach(io), Ok)?;
        if !(below + above).is_finite() {
            return Err(Error::InvalidArgument("the values to quantise have no finite range"));
        }
        let scale = Some((below + above) / 255.0).filter(|&scale| scale > 0.0).unwrap_or(1.0);
        let zero_point = round_to_even((below / scale).min(255.0)) as i32;
        self.requantize(Operation::Quantize, Quantization { scales: &[scale], zero_points: &[zero_point] }, io)?;
        Ok((scale, zero_point))
    }

    /// How far the input reaches below 0, and above.
    fn reach(&mut self, io: &Io<'_>) -> Result<[f32; 2]> {
        let (engine, mut io) = (self.context.engine()?, io.without_output());
        io.flatten().run_along_output();
        if io.is_one_matrix() && io.input.is_joinable(0, 1) {
            (io.input, io.output) = (io.input.joined(0, 1), io.input.joined(0, 1));
        }
        // The bits of magnitudes are in their order, with NaN above all.
        let reach = [AtomicU32::new(0), AtomicU32::new(0)];
        let elements = if io.is_workable() { self.task_of(engine, &io) } else { TASK };
        self.share(engine, &io, Split::new(io.dims(), elements, elements).staged_if(!io.is_workable()), &|block| {
            let x = block.fetch(block.input, block.workplace(block.input));
            for row in 0..x.rows() {
                let mut range = [0.0f32; 2];
                reduce_rows(
                    engine,
                    Operation::RowRange,
                    &x.slice(0, row..row + 1),
                    &RawMatrix::of_mut_slice(&mut range),
                );
                for (bits, reach) in range.map(|bound| bound.abs().to_bits()).into_iter().zip(&reach) {
                    if bits > reach.load(Relaxed) {
                        reach.fetch_max(bits, Relaxed);
                    }
                }
            }
        })?;
        Ok(reach.map(|bits| f32::from_bits(bits.into_inner())))
    }

    fn requantize(mut self, operation: Operation, quantization: Quantization<'_>, io: &mut Io<'_>) -> Result<()> {
        let to_bytes = operation == Operation::Quantize;
        let (rows, io) = (io.all_rows(), &*io.flatten().run_along_output());
        let Io { input, output, is_transposed: transposed, .. } = *io;
        let (floats, bytes) = if to_bytes { (input, output) } else { (output, input) };
        check_float(floats.data)?;
        check_byte(bytes.data)?;
        quantization.check(bytes.data, rows)?;

        let varies = quantization.scales.len() > 1 || quantization.zero_points.len() > 1;
        let (engine, is_staged) = (self.context.engine()?, !is_workable(&floats));
        // SAFETY: both callers give it views of one size. The floats are workable, and the bytes may have any strides.
        let pass = |views: [&RawMatrix<'_>; 3]| unsafe { engine.pass((operation, bytes.data), views, [0.0; 2]) };
        let pair = |index| Affine { scale: quantization.scale(index), zero: quantization.zero_point(index) as f32 };
        if !varies && !is_staged && self.is_one_task(engine, io) {
            let mut memory = [MaybeUninit::new(pair(0))];
            pass([&input, &Room::of(&mut memory).view(DataType::F32, input.dims, [0, 0]), &output]);
            return Ok(());
        }
        let elements = if is_staged { hot_block(engine, self.context.executor) } else { self.task_of(engine, io) };
        let mut split = Split::new(input.dims, elements, if varies && transposed { MAX_PAIRS } else { elements });
        if varies && !transposed {
            split.height = split.height.min(MAX_PAIRS);
        }
        self.share(engine, io, split.staged_if(is_staged), &|block| {
            let mut memory = [MaybeUninit::<Affine>::uninit(); MAX_PAIRS];
            let scales = if varies { block.given_rows(io) } else { 0..1 };
            let memory = &mut memory[..scales.len()];
            for (index, slot) in scales.clone().zip(&mut *memory) {
                slot.write(pair(index));
            }
            // The view has each pair's scale, and the routine finds the zero point after it.
            let pairs = Room::of(memory).rows(DataType::F32, [scales.len(), 1], size_of::<Affine>());
            let pairs = pairs.transposed_if(transposed).broadcast_block(0..block.rows.len(), 0..block.cols.len());
            let (floats, bytes) = if to_bytes { (block.input, block.output) } else { (block.output, block.input) };
            let workplace = block.workplace(floats);
            let (x, results) = if to_bytes { (block.fetch(floats, workplace), bytes) } else { (bytes, workplace) };
            pass([&x, &pairs, &results]);
            if !to_bytes {
                block.deliver(workplace, floats);
            }
        })
    }
}

fn check_byte(data: DataType) -> Result<()> {
    if data.is_byte() { Ok(()) } else { Err(Error::InvalidArgument("quantised values are i8 or u8")) }
}
