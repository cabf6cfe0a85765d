//! Packing of plain floats.

use core::ptr;

use half::f16;

use super::panels::Lane;
use super::{PackedWeights, Packer, read_piece};
use crate::generic;
use crate::inventory::{Entry, Extraction};
use crate::types::{DataType, Format, Layout, Order, Query, Result};
use crate::view::{MatRef, RawMatrix, Room, Shape};

/// The 16-bit floats of a feature that are packed at once.
const PIECE: usize = 32;

impl PackedWeights {
    /// Packs `f32` weights with portable code, and so without an engine. `order` is rows or panels.
    #[cfg_attr(not(feature = "convolution"), allow(dead_code, reason = "only filters are packed so"))]
    pub(crate) fn portable(weights: MatRef<'_, f32>, order: Order) -> Result<Self> {
        let (layout, extract) = (Layout { format: Format::F32, order }, generic::any_width_packer(DataType::F32));
        // SAFETY: this portable row runs anywhere and takes any strides. To it, rows are panels of one feature.
        unsafe { Packer::new().extracted(weights.raw(), layout, extract) }
    }
}

impl Packer<'_> {
    pub(super) fn wide_layout(&self, format: Format, features: usize, depth: usize) -> Result<Layout> {
        Ok(self.chosen_engine()?.dispatcher().choose_kernel(&Query::new(format).m(features).k(depth))?.packing)
    }

    /// Packs `f32` or `f64`, as the engine's kernel for their size reads them.
    pub(super) fn wide_floats(&self, format: Format, source: RawMatrix<'_>) -> Result<PackedWeights> {
        let (engine, [features, depth]) = (self.chosen_engine()?, source.dims);
        let layout = self.wide_layout(format, features, depth)?;
        if layout.order == Order::Rows {
            let packed = self.uninitialised(layout, layout.block(), features, depth)?;
            return self.write_panels(packed, &|features, rows| {
                let from = source.slice(0, features);
                engine.copy(from, Room::of(rows).matrix(from.data, from.dims));
                Ok(())
            });
        }
        let extractor = engine.dispatcher().extractor(Shape::of_raw(&source).layout(format), layout);
        let extract = extractor.and_then(|row| row.entry()).unwrap_or(generic::any_width_packer(source.data));
        // SAFETY: it was chosen for just these layouts, and an engine's rows are runnable.
        unsafe { self.extracted(source, layout, extract) }
    }

    /// # Safety
    /// `extract` must be runnable, and lead from weights of the source's type and strides to this layout.
    unsafe fn extracted(
        &self,
        source: RawMatrix<'_>,
        layout: Layout,
        extract: Entry<Extraction>,
    ) -> Result<PackedWeights> {
        let ([features, depth], strides, block) = (source.dims, source.job_strides(), layout.block());
        self.write_panels(self.uninitialised(layout, block, features, depth)?, &|features, panels| {
            let job = Extraction { features: features.len(), depth, strides, panel_width: layout.panel_width(), block };
            // SAFETY: the view has these features, and `panels` has room for them with their padding.
            unsafe { extract(&job, source.slice(0, features).origin(), ptr::null(), panels.as_mut_ptr().cast()) };
            Ok(())
        })
    }

    /// Packs `f16` or `bf16`. Their bits are only moved, so both are read as `f16`.
    pub(super) fn halves(&self, format: Format, source: RawMatrix<'_>) -> Result<PackedWeights> {
        let source = source.cast(DataType::F16);
        self.halves_from(format, source.dims, move |feature, start, piece| read_piece(source, feature, start, piece))
    }

    /// `bytes` must hold exactly the rows. They may have any alignment, which a view may not.
    pub(super) fn half_bytes(
        &self,
        format: Format,
        bytes: &[u8],
        features: usize,
        depth: usize,
    ) -> Result<PackedWeights> {
        let (pairs, _) = bytes.as_chunks();
        self.halves_from(format, [features, depth], move |feature, start, piece| {
            let (first, count) = (feature * depth + start, PIECE.min(depth - start));
            let mut copy = |count: usize| {
                piece
                    .iter_mut()
                    .zip(&pairs[first..first + count])
                    .for_each(|(value, &pair)| *value = f16::from_le_bytes(pair));
            };
            // Twice, so that the usual length is a constant.
            if count == PIECE {
                copy(PIECE)
            } else {
                copy(count)
            }
            count
        })
    }

    /// `read` does as [`read_piece`] does.
    fn halves_from(
        &self,
        format: Format,
        [features, depth]: [usize; 2],
        read: impl Fn(usize, usize, &mut [f16; PIECE]) -> usize + Sync + Copy,
    ) -> Result<PackedWeights> {
        let layout = Layout::panels(format);
        let packed = self.uninitialised(layout, layout.block(), features, depth)?;
        if format == Format::F16 { self.fill_runs::<1>(packed, read) } else { self.fill_runs::<2>(packed, read) }
    }

    /// Writes 16-bit floats, `RUN` depths of a feature side by side.
    fn fill_runs<const RUN: usize>(
        &self,
        packed: PackedWeights,
        read: impl Fn(usize, usize, &mut [f16; PIECE]) -> usize + Sync + Copy,
    ) -> Result<PackedWeights> {
        let write = |lane: &mut Lane<'_>, runs: &[[f16; RUN]]| runs.iter().for_each(|&run| lane.push(run));
        self.fill(packed, PIECE, move |feature, start, lane| {
            let mut piece = [f16::ZERO; PIECE];
            let count = read(feature, start, &mut piece);
            let (runs, _) = piece.as_chunks();
            // Twice, so that the usual length is a constant that the loop unrolls on.
            if count == PIECE {
                write(lane, runs)
            } else {
                write(lane, &runs[..count.div_ceil(RUN)])
            }
            Ok(())
        })
    }
}
