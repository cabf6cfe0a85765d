//! Weights packed once, for any number of tokens.

mod floats;
mod gguf;
mod integers;
mod panels;
mod quantize;
mod rows;
mod scaled;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;
use core::sync::atomic::{AtomicUsize, Ordering};

pub use self::scaled::{Fp8, NBits, Scales, ZeroPoints};
use crate::backend::PackedBytes;
use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::generic;
use crate::numerics::has_few_features;
use crate::types::{
    Block, DataType, Error, Format, IntegerTerms, Layout, Order, Precision, Quantization, Query, Result, Strides,
    Weight,
};
use crate::view::{MatMut, MatRef, RawWeights, Shape, WeightShape};

/// An m x k matrix of weights in the layout that kernels read, for [`Product::linear`].
///
/// It serves every n and both precisions, and threads can share it. Narrow formats stay narrow. A token's result does
/// not depend on the other tokens, on the number of threads or on the CPU, as long as the kernel has fused
/// multiply-add.
///
/// [`Product::linear`]: crate::Product::linear
pub struct PackedWeights {
    id: usize,
    layout: Layout,
    block: Block,
    features: usize,
    depth: usize,
    strides: Strides,
    buffer: Buffer,
    /// Present if the format is [`Format::I8`].
    integer: Option<IntegerTerms>,
    /// The same weights in `f32`, if they are narrow and have so few features that those would be packed as rows.
    rows: Option<Box<Self>>,
}

impl PackedWeights {
    /// Packs weights that have one row for each output feature, for the native engine.
    ///
    /// `i8` and `u8` weights get a scale of 1 and a zero point of 0; see [`PackedWeights::from_integers`].
    pub fn new<T: Weight>(weights: MatRef<'_, T>) -> Result<Self> {
        Self::for_engine(Engine::native()?, weights)
    }

    /// Packs weights that have one row for each output feature, in the layout that `engine` chooses.
    pub fn for_engine<T: Weight>(engine: &Engine, weights: MatRef<'_, T>) -> Result<Self> {
        match T::FORMAT {
            Format::I8 => Self::from_integers(weights, Quantization::NONE),
            format => floats::pack(engine, format, Source::of(weights)),
        }
    }

    /// Packs `features` rows of `depth` weights as a GGUF or safetensors file holds them: little-endian, with no gaps
    /// and at any alignment.
    pub fn from_bytes(format: Format, bytes: &[u8], features: usize, depth: usize) -> Result<Self> {
        let expected = format.row_bytes(depth)?.checked_mul(features).ok_or(Error::SizeOverflow)?;
        Error::check_size("bytes of weights", expected, bytes.len())?;
        match format {
            Format::F32 | Format::F64 | Format::F16 | Format::Bf16 => {
                floats::pack_bytes(format, bytes, features, depth)
            }
            Format::I8 => {
                integers::pack(Source::of(MatRef::row_major(bytes, features, depth)?), true, Quantization::NONE)
            }
            _ => gguf::pack(format, bytes, features, depth),
        }
    }

    fn uninitialised(layout: Layout, block: Block, features: usize, depth: usize) -> Result<Self> {
        static PACKED: AtomicUsize = AtomicUsize::new(0);
        generic::check_in_build(layout.format)?;
        let padded = features.checked_next_multiple_of(layout.panel_width());
        let bytes = padded.and_then(|padded| padded.checked_mul(block.row_bytes(depth))).ok_or(Error::SizeOverflow)?;
        let (strides, buffer) = (layout.packed_strides(block, depth), Buffer::for_streaming(bytes)?);
        let id = PACKED.fetch_add(1, Ordering::Relaxed);
        Ok(Self { id, layout, block, features, depth, strides, buffer, integer: None, rows: None })
    }

    /// The number of output features, m.
    #[inline]
    pub fn features(&self) -> usize {
        self.features
    }

    /// The depth, k.
    #[inline]
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// How the weights are stored.
    #[inline]
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        self.buffer.len()
            + self.integer.as_ref().map_or(0, IntegerTerms::bytes)
            + self.rows.as_deref().map_or(0, Self::bytes)
    }

    /// What dispatch is asked when these weights meet `tokens` tokens of this type, for an output of their own type.
    pub fn query(&self, tokens: usize, activations: DataType, precision: Precision) -> Query {
        let query = Query::packed(self.as_read(activations).layout).precision(precision);
        query.types(activations, self.layout.format.decoded()).m(self.features).k(self.depth).n(tokens)
    }

    /// The copy that kernels read, for activations of this type.
    #[inline]
    pub(crate) fn as_read(&self, activations: DataType) -> &Self {
        self.rows.as_deref().filter(|_| activations.widens_to_f32()).unwrap_or(self)
    }

    /// Adds the copy in `f32` rows, if narrow weights of this size have one. A panel would be mostly padding, would not
    /// give the bits of the `f32` product, and would not repay rounding the activations.
    fn completed(self) -> Result<Self> {
        if !has_few_features(self.features, self.depth, size_of::<f32>()) {
            return Ok(self);
        }
        let layout = Layout { format: Format::F32, order: Order::Rows };
        let mut rows = Self::uninitialised(layout, layout.block(), self.features, self.depth)?;
        let values = rows.buffer.as_uninit();
        values.fill(core::mem::MaybeUninit::new(0));
        // SAFETY: the buffer is aligned, and now holds that many zeros.
        let values = unsafe { core::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), self.features * self.depth) };
        let features: Vec<_> = (0..self.features).collect();
        let decoder = generic::extractor(self.layout, Layout::panels(Format::F32));
        // SAFETY: the output has a row for each feature, and portable rows run anywhere.
        unsafe { self.decode_rows::<f32>(decoder, &features, MatMut::row_major(values, self.features, self.depth)?)? };
        Ok(Self { rows: Some(Box::new(rows)), ..self })
    }

    /// Without that copy, for checking the kernels of its own format on few features.
    #[cfg(feature = "std")]
    pub(crate) fn in_panels_only(self) -> Self {
        Self { rows: None, ..self }
    }

    #[inline(always)]
    pub(crate) fn raw(&self) -> RawWeights<'_> {
        let Self { features, depth, layout, block, strides, .. } = *self;
        // SAFETY: the buffer holds just these weights.
        unsafe { RawWeights::new(self.buffer.as_ptr(), WeightShape { features, depth, layout, block, strides }) }
    }

    /// As a back end sees them.
    pub(crate) fn packed_bytes(&self) -> PackedBytes<'_> {
        // SAFETY: a packer has written all of these bytes, padding included.
        let bytes = unsafe { core::slice::from_raw_parts(self.buffer.as_ptr(), self.raw().bytes()) };
        PackedBytes { id: self.id, layout: self.layout, block: self.block, bytes }
    }

    /// Strides that lead to the start of any panel, at any block.
    #[inline]
    pub(crate) fn strides(&self) -> Strides {
        self.strides
    }

    #[inline]
    pub(crate) fn block(&self) -> Block {
        self.block
    }

    #[inline]
    pub(crate) fn integer(&self) -> Option<&IntegerTerms> {
        self.integer.as_ref()
    }

    #[inline]
    pub(crate) fn origin(&self) -> *const u8 {
        self.buffer.as_ptr()
    }
}

impl fmt::Debug for PackedWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PackedWeights({} x {}, {})", self.features, self.depth, self.layout)
    }
}

/// A checked view of m x k weights, without its type. It lives no longer than the call that made it.
#[derive(Clone, Copy)]
struct Source {
    origin: *const u8,
    shape: Shape,
    strides: Strides,
}

impl Source {
    fn of<T: Weight>(view: MatRef<'_, T>) -> Self {
        Self { origin: view.as_ptr().cast(), shape: view.shape(), strides: view.shape().byte_strides(size_of::<T>()) }
    }

    /// Copies a feature's weights from `start` on, until `target` is full or the row ends. Returns how many.
    ///
    /// # Safety
    /// `T` must have the size of the view's elements, and be valid for all their values.
    #[inline(always)]
    unsafe fn read<T>(self, feature: usize, start: usize, target: &mut [T]) -> usize {
        assert!(feature < self.shape.rows && start < self.shape.cols);
        let count = target.len().min(self.shape.cols - start);
        // SAFETY: the elements lie within the view.
        unsafe {
            let first = self.origin.offset(self.strides.offset(feature, start));
            if self.strides.col == size_of::<T>() as isize && count == target.len() {
                first.copy_to_nonoverlapping(target.as_mut_ptr().cast(), size_of_val(target));
            } else {
                for (index, value) in target[..count].iter_mut().enumerate() {
                    *value = first.offset(index as isize * self.strides.col).cast::<T>().read_unaligned();
                }
            }
        }
        count
    }
}
