//! Packing of plain floats.

use core::ptr;

use super::panels::Lane;
use super::{PackedWeights, Source};
use crate::buffer::Buffer;
use crate::dispatch::Query;
use crate::inventory::{Extraction, Layout, Operation, Order, Pass};
use crate::{DataType, Engine, Format, MatRef, Result, Shape, generic};

impl PackedWeights {
    /// Packs `f32` weights with portable code, and so without an engine. `order` is rows or panels.
    pub(crate) fn portable(weights: MatRef<'_, f32>, order: Order) -> Result<Self> {
        let (source, layout) = (Source::of(weights), Layout { format: Format::F32, order });
        let Source { origin, shape: Shape { rows: features, cols: depth, .. }, strides } = source;
        let mut packed = Self::uninitialised(layout, layout.block(), features, depth)?;
        if features > 0 && depth > 0 {
            // Rows are panels of one feature.
            let job = Extraction { features, depth, strides, panel_width: layout.panel_width(), block: layout.block() };
            // SAFETY: the view is checked, the buffer holds the padded panels, and portable rows run anywhere.
            unsafe { generic::any_width_packer(DataType::F32)(&job, origin, ptr::null(), packed.buffer.as_mut_ptr()) };
        }
        Ok(packed)
    }
}

pub(super) fn pack(engine: &Engine, format: Format, source: Source) -> Result<PackedWeights> {
    match format {
        Format::F16 => pack_halves::<1>(format, source),
        Format::Bf16 => pack_halves::<2>(format, source),
        _ => pack_wide(engine, format, source),
    }
}

/// `bytes` must hold exactly the rows.
pub(super) fn pack_bytes(format: Format, bytes: &[u8], features: usize, depth: usize) -> Result<PackedWeights> {
    let (shape, size) = (Shape::row_major(features, depth), format.row_bytes(1)?);
    let source = Source { origin: bytes.as_ptr(), shape, strides: shape.byte_strides(size) };
    if size == size_of::<u16>() || bytes.as_ptr().addr().is_multiple_of(size) {
        return pack(Engine::native()?, format, source);
    }
    let mut aligned = Buffer::new(bytes.len())?;
    // SAFETY: the buffer is new, and as long.
    unsafe { aligned.as_mut_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    pack(Engine::native()?, format, Source { origin: aligned.as_ptr(), ..source })
}

fn pack_wide(engine: &Engine, format: Format, source: Source) -> Result<PackedWeights> {
    let Source { origin, shape: Shape { rows: features, cols: depth, .. }, strides } = source;
    let layout = engine.dispatcher().choose_kernel(&Query::new(format).m(features).k(depth))?.packing;
    let mut packed = PackedWeights::uninitialised(layout, layout.block(), features, depth)?;
    if features == 0 || depth == 0 {
        return Ok(packed);
    }

    let target = packed.buffer.as_mut_ptr();
    if layout.order == Order::Rows {
        let pass = Pass { rows: features, cols: depth, input: strides, output: packed.strides(), ..Pass::default() };
        // SAFETY: the view is checked, and the buffer holds `features` rows of `depth` elements.
        unsafe { engine.routine(Operation::Copy, format.decoded())(&pass, origin, ptr::null(), target) };
    } else {
        let extractor = engine.dispatcher().extractor(source.shape.layout(format), layout);
        let extract = extractor.and_then(|row| row.entry()).unwrap_or(generic::any_width_packer(format.decoded()));
        let job = Extraction { features, depth, strides, panel_width: layout.panel_width(), block: layout.block() };
        // SAFETY: the view is checked, the buffer holds the padded panels, and an engine's rows are runnable.
        unsafe { extract(&job, origin, ptr::null(), target) };
    }
    Ok(packed)
}

/// Packs 16-bit floats, `RUN` depths of a feature side by side.
fn pack_halves<const RUN: usize>(format: Format, source: Source) -> Result<PackedWeights> {
    const PIECE: usize = 32;
    let layout = Layout::panels(format);
    let packed = PackedWeights::uninitialised(layout, layout.block(), source.shape.rows, source.shape.cols)?;
    let write = |lane: &mut Lane<'_>, runs: &[[u16; RUN]]| runs.iter().for_each(|&run| lane.push(run));
    packed.filled(PIECE, |feature, start, lane| {
        let mut piece = [0u16; PIECE];
        // SAFETY: both formats have 16 bits.
        let count = unsafe { source.read(feature, start, &mut piece) };
        let (runs, _) = piece.as_chunks();
        // Twice, so that the usual length is a constant that the loop unrolls on.
        if count == PIECE { write(lane, runs) } else { write(lane, &runs[..count.div_ceil(RUN)]) }
    })
}
