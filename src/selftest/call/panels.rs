//! The calls of an extractor, and of a kernel on the byte panels that one has written.

use core::ptr;

use super::memory::grid;
use super::{Input, Output, Runnable, RunnableExtractor, require};
use crate::engine::Engine;
use crate::inventory::{Block, Extraction, Job, KernelSpec, Layout, Order, Strides, Tile, TileEntry};
use crate::numerics::PACKED_SEGMENT;
use crate::pack::PackedWeights;
use crate::selftest::Sample;
use crate::types::{DataType, Error, Format, Result};
use crate::view::{RawMatrix, Room};

/// The weights that an extractor reads.
#[derive(Clone, Copy)]
pub(in crate::selftest) enum Stored<'a> {
    Packed(&'a PackedWeights),
    /// `f32`s or `f64`s in the extractor's own order.
    Floats {
        memory: Input<'a>,
        features: usize,
        depth: usize,
        strides: Strides,
    },
}

/// Whether memory starts on a cache line, and holds the panels of these weights with their padding.
fn holds_panels(memory: Input<'_>, layout: Layout, features: usize, depth: usize) -> bool {
    let width = layout.panel_width();
    let bytes = features.div_ceil(width).saturating_mul(width).saturating_mul(layout.block().row_bytes(depth));
    memory.is_on_cache_line() && memory.holds(&[], bytes, 1)
}

/// Whether memory holds `f32` or `f64` weights of these features and this depth, in this layout.
fn holds_floats(memory: Input<'_>, layout: Layout, [features, depth]: [usize; 2], strides: Strides) -> bool {
    let size = layout.format.decoded().size();
    let holds_view = memory.holds(&grid([features, depth], strides), 1, size);
    matches!(layout.format, Format::F32 | Format::F64)
        && match layout.order {
            Order::Rows => holds_view && strides.col == size as isize,
            Order::Columns => holds_view && strides.row == size as isize,
            Order::Scattered => holds_view,
            _ => {
                strides == layout.packed_strides(layout.block(), depth) && holds_panels(memory, layout, features, depth)
            }
        }
}

impl RunnableExtractor {
    pub fn call(&self, weights: Stored<'_>, panels: Output<'_>) -> Result<()> {
        let (source, features, depth, strides, block) = match weights {
            Stored::Packed(packed) => {
                require(packed.layout() == self.from)?;
                (Input::packed(packed), packed.features(), packed.depth(), packed.strides(), packed.block())
            }
            Stored::Floats { memory, features, depth, strides } => {
                require(holds_floats(memory, self.from, [features, depth], strides))?;
                (memory, features, depth, strides, self.from.block())
            }
        };
        require(features > 0 && depth > 0)?;
        require(holds_panels(panels.as_input(), self.to, features, depth))?;
        let job = Extraction { features, depth, strides, panel_width: self.to.panel_width(), block };
        // SAFETY: this CPU may run the code, and the source and the panels have its layouts and the job's sizes.
        unsafe { (self.entry)(&job, source.as_ptr(), ptr::null(), panels.as_mut_ptr()) };
        Ok(())
    }
}

impl Runnable<KernelSpec, TileEntry> {
    /// The engine's most preferred kernel on this layout.
    pub fn reader_of(engine: &Engine, layout: Layout) -> Result<Self> {
        let reader = engine.dispatcher().runnable().find(|kernel| kernel.packing == layout);
        reader
            .and_then(|kernel| Some(Self { spec: **kernel, entry: kernel.entry()? }))
            .ok_or(Error::InvalidArgument("no runnable kernel reads its panels"))
    }

    /// Multiplies one token by byte panels of its depth, one panel at a time.
    pub fn call(&self, engine: &Engine, panels: Input<'_>, token: &[f32], sums: &mut [f32]) -> Result<()> {
        let (layout, block, depth) = (self.packing, self.packing.block(), token.len());
        require(
            matches!(layout.order, Order::BytePanels | Order::SignedPanels(_)) && self.accumulator == DataType::F32,
        )?;
        require((1..=PACKED_SEGMENT).contains(&depth) && depth.is_multiple_of(Sample::depth_step(layout.format)))?;
        require(holds_panels(panels, layout, sums.len(), depth))?;

        let mut staged = crate::buffer::Buffer::new(self.activations.bytes(depth))?;
        let staged = engine.stage(RawMatrix::of_slice(token), self.activations, Room::of(staged.as_uninit()), 0);

        let strides = layout.packed_strides(block, depth);
        for (panel, sums) in sums.chunks_mut(Block::PANEL).enumerate() {
            let (features, weight_stride) = (sums.len(), layout.kernel_stride(strides));
            let job = Job { depth, features, tokens: 1, weight_stride, block, ..Job::default() };
            let weights = panels.offset(strides.offset(panel * Block::PANEL, 0));
            let entry = (self.entry)(Tile { features, tokens: 1 });
            // SAFETY: this CPU may run the code, and the job is one of the panels, which no tile is narrower than.
            unsafe { entry(&job, weights.as_ptr(), staged.origin(), sums.as_mut_ptr().cast()) };
        }
        Ok(())
    }
}
