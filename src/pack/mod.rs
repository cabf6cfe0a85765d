//! Weights packed once, for any number of tokens.

mod floats;
mod gguf;
mod integers;
mod iq;
#[cfg(feature = "saved")]
mod lent;
mod packer;
mod panels;
mod quantize;
mod rows;
#[cfg(feature = "saved")]
pub(crate) mod saved;
mod scaled;
mod source_bytes;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt;
use core::sync::atomic::{AtomicUsize, Ordering};

pub use self::packer::Packer;
#[cfg(feature = "attention")]
pub(crate) use self::quantize::{BLOCK, Quantizer, quantizer};
pub use self::scaled::{Fp8, NBits, Scales, ZeroPoints};
use crate::backend::PackedBytes;
use crate::buffer::Storage;
use crate::engine::Engine;
use crate::generic;
use crate::numerics::has_few_features;
use crate::types::{
    Block, DataType, Element, Format, IntegerTerms, Layout, Order, Precision, Query, Result, Strides, Weight,
};
use crate::view::{MatRef, RawMatrix, RawWeights, Room, WeightShape};

/// An m x k matrix of weights in the layout that kernels read, for [`Product::linear`].
///
/// It serves every n and both precisions, and threads can share it. Narrow formats stay narrow. A token's result does
/// not depend on the other tokens, on the number of threads or on the CPU, as long as the kernel has fused
/// multiply-add.
///
/// Its constructors work on the calling thread. A [`Packer`] has the same ones for several threads.
///
/// [`Product::linear`]: crate::Product::linear
pub struct PackedWeights {
    id: usize,
    layout: Layout,
    block: Block,
    features: usize,
    depth: usize,
    strides: Strides,
    storage: Storage,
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
        Packer::new().pack(weights)
    }

    /// Packs weights that have one row for each output feature, in the layout that `engine` chooses.
    pub fn for_engine<T: Weight>(engine: &Engine, weights: MatRef<'_, T>) -> Result<Self> {
        Packer::new().engine(engine).pack(weights)
    }

    /// Packs `features` rows of `depth` weights as a GGUF or safetensors file holds them: little-endian, with no gaps
    /// and at any alignment.
    pub fn from_bytes(format: Format, bytes: &[u8], features: usize, depth: usize) -> Result<Self> {
        Packer::new().from_bytes(format, bytes, features, depth)
    }

    /// The same from `depth` rows of `features` weights, as GPT-2's `Conv1D` layers hold them. They are floats or `i8`.
    pub fn from_transposed_bytes(format: Format, bytes: &[u8], features: usize, depth: usize) -> Result<Self> {
        Packer::new().from_transposed_bytes(format, bytes, features, depth)
    }

    /// The storage must have the bytes of this shape.
    fn stored(WeightShape { features, depth, layout, block, strides }: WeightShape, storage: Storage) -> Self {
        static PACKED: AtomicUsize = AtomicUsize::new(0);
        let id = PACKED.fetch_add(1, Ordering::Relaxed);
        Self { id, layout, block, features, depth, strides, storage, integer: None, rows: None }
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

    /// The memory that they take, or borrow.
    pub fn bytes(&self) -> usize {
        self.storage.len()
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

    /// The shape of the copy in `f32` rows, if they have one. Narrow weights of few features do, since a panel would be
    /// mostly padding, would not give the bits of the `f32` product, and would not repay rounding the activations.
    fn shape_of_rows(&self) -> Option<WeightShape> {
        let (layout, is_narrow) =
            (Layout { format: Format::F32, order: Order::Rows }, self.layout.format.as_plain().is_none());
        (is_narrow && has_few_features(self.features, self.depth, size_of::<f32>()))
            .then(|| WeightShape::packed(layout, layout.block(), self.features, self.depth))
    }

    /// Adds that copy.
    fn completed(self) -> Result<Self> {
        let Some(WeightShape { layout, block, .. }) = self.shape_of_rows() else { return Ok(self) };
        let mut rows = Packer::new().uninitialised(layout, block, self.features, self.depth)?;
        let values = Room::of(rows.storage.as_uninit()).matrix(DataType::F32, [self.features, self.depth]);
        let features: Vec<_> = (0..self.features).collect();
        let decoder = generic::extractor(self.layout, Layout::panels(Format::F32));
        // SAFETY: the output has a row for each feature, and portable rows run anywhere.
        unsafe { self.decode_rows::<f32>(decoder, &features, values)? };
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
        // SAFETY: the storage holds just these weights.
        unsafe { RawWeights::new(self.storage.as_ptr(), WeightShape { features, depth, layout, block, strides }) }
    }

    #[inline]
    pub(crate) fn id(&self) -> usize {
        self.id
    }

    /// Their bytes, as a [back end](crate::backend) sees them.
    pub fn packed_bytes(&self) -> PackedBytes<'_> {
        // SAFETY: a packer has written all of these bytes, padding included, or they are a record's.
        let bytes = unsafe { core::slice::from_raw_parts(self.storage.as_ptr(), self.raw().bytes()) };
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
        self.storage.as_ptr()
    }
}

impl fmt::Debug for PackedWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PackedWeights({} x {}, {})", self.features, self.depth, self.layout)
    }
}

/// Copies a feature's weights from `start` on, until `target` is full or the row ends. Returns how many.
#[inline(always)]
pub(crate) fn read_piece<T: Element>(source: RawMatrix<'_>, feature: usize, start: usize, target: &mut [T]) -> usize {
    let count = target.len().min(source.cols() - start);
    if !source.is_contiguous(1) {
        target[..count].iter_mut().zip(start..).for_each(|(value, depth)| *value = source.get([feature, depth]));
    } else if count == target.len() {
        // Apart from the last arm, so that the usual length is a constant that the copy unrolls on.
        source.with_row(feature, |row| target.copy_from_slice(&row[start..][..target.len()]));
    } else {
        source.with_row(feature, |row| target[..count].copy_from_slice(&row[start..]));
    }
    count
}
