//! Weights packed once, for any number of tokens.

use core::{fmt, ptr};

use crate::buffer::Buffer;
use crate::dispatch::Query;
use crate::inventory::{Extraction, Layout, Operation, Order, Pass, Strides};
use crate::{Element, Engine, Error, MatRef, Result, generic};

/// An m x k matrix of weights in the layout that this CPU's kernels read, for [`Product::linear`].
///
/// It serves every n, and threads can share it. A token's result does not depend on the other tokens, on the number
/// of threads or on the CPU, as long as the kernel has fused multiply-add.
///
/// [`Product::linear`]: crate::Product::linear
pub struct PackedWeights {
    layout: Layout,
    features: usize,
    depth: usize,
    buffer: Buffer,
}

impl PackedWeights {
    /// Packs weights that have one row for each output feature, for the native engine.
    pub fn new<T: Element>(weights: MatRef<'_, T>) -> Result<Self> {
        Self::for_engine(Engine::native()?, weights)
    }

    /// Packs weights that have one row for each output feature, in the layout that `engine` chooses.
    pub fn for_engine<T: Element>(engine: &Engine, weights: MatRef<'_, T>) -> Result<Self> {
        let shape = weights.shape();
        let (features, depth) = (shape.rows, shape.cols);
        let layout = engine.dispatcher().choose(&Query::new(T::FORMAT).m(features).k(depth))?.packing;
        let mut packed = Self::uninitialised(layout, features, depth)?;
        if features == 0 || depth == 0 {
            return Ok(packed);
        }

        let (source, target) = (weights.origin(), packed.buffer.as_mut_ptr());
        let strides = shape.byte_strides(size_of::<T>());
        if layout.order == Order::Rows {
            let pass =
                Pass { rows: features, cols: depth, input: strides, output: packed.strides(), ..Pass::default() };
            // SAFETY: the view is checked, and the buffer holds `features` rows of `depth` elements.
            unsafe { engine.routine(Operation::Copy, T::TYPE)(&pass, source, ptr::null(), target) };
        } else {
            let extractor = engine.dispatcher().extractor(Layout::of_view(T::FORMAT, shape), layout);
            let extract = extractor.and_then(|row| row.entry()).unwrap_or(generic::any_width_packer::<T>());
            let job = Extraction { features, depth, strides, panel_width: layout.panel_width() };
            // SAFETY: the view is checked, the buffer holds the padded panels, and an engine's rows are runnable.
            unsafe { extract(&job, source, ptr::null(), target) };
        }
        Ok(packed)
    }

    fn uninitialised(layout: Layout, features: usize, depth: usize) -> Result<Self> {
        let padded = features.checked_next_multiple_of(layout.panel_width());
        let bytes = padded.and_then(|padded| padded.checked_mul(depth)?.checked_mul(layout.format.bytes(1)));
        Ok(Self { layout, features, depth, buffer: Buffer::new(bytes.ok_or(Error::SizeOverflow)?)? })
    }

    /// The number of output features, m.
    pub fn features(&self) -> usize {
        self.features
    }

    /// The depth, k.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// How the weights are stored.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// What dispatch is asked when these weights meet `tokens` tokens.
    pub fn query(&self, tokens: usize) -> Query {
        Query::packed(self.layout).m(self.features).k(self.depth).n(tokens)
    }

    /// Strides that lead to the start of any panel, at any depth.
    pub(crate) fn strides(&self) -> Strides {
        self.layout.packed_strides(self.depth)
    }

    pub(crate) fn origin(&self) -> *const u8 {
        self.buffer.as_ptr()
    }
}

impl fmt::Debug for PackedWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PackedWeights({} x {}, {})", self.features, self.depth, self.layout)
    }
}
