//! The record of packed weights.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::iter;

use super::{Description, Kind, Reader, Record, damaged, verify};
use crate::buffer::{Buffer, Storage, copy_of};
use crate::inventory::KernelSpec;
use crate::numerics::{PACKED_SEGMENT, has_few_features};
use crate::pack::PackedWeights;
use crate::types::{Block, Borrowed, Format, IntegerTerms, Layout, Order, Result};
use crate::view::WeightShape;

impl IntegerTerms {
    /// A copy that borrows nothing.
    pub(crate) fn to_own(&self) -> Result<Self> {
        let (scales, zero_points, sums) = (copy_of(&self.scales)?, copy_of(&self.zero_points)?, copy_of(&self.sums)?);
        Ok(Self { scales: scales.into(), zero_points: zero_points.into(), sums: sums.into(), reach: self.reach })
    }
}

impl PackedWeights {
    /// The bytes of their saved record, a multiple of 64.
    pub fn saved_len(&self) -> usize {
        self.record().len()
    }

    /// Gives `write` their record a piece at a time, without copying it, until `write` fails.
    ///
    /// The record is the same on every CPU, and every later release can [open](Self::from_saved) it.
    pub fn save<E>(&self, write: impl FnMut(&[u8]) -> core::result::Result<(), E>) -> core::result::Result<(), E> {
        self.record().write(write)
    }

    /// Their record. A `Vec` has no alignment to speak of, so open it as [`AlignedBytes`](crate::AlignedBytes).
    pub fn to_saved(&self) -> Result<Vec<u8>> {
        self.record().to_vec()
    }

    /// Borrows weights from a saved record, such as a file map or a `&'static [u8]`. They keep its owner alive.
    ///
    /// The owner's bytes must be exactly one record, and start on a 64-byte boundary. Only the header is read, so the
    /// time does not depend on the size. A damaged payload gives wrong numbers and nothing worse;
    /// [`verify_saved`](Self::verify_saved) finds it.
    ///
    /// ```
    /// use millstone::{AlignedBytes, MatRef, PackedWeights};
    ///
    /// let record = PackedWeights::new(MatRef::row_major(&[0.5f32; 64 * 32], 64, 32)?)?.to_saved()?;
    /// PackedWeights::verify_saved(&record)?;
    /// let weights = PackedWeights::from_saved(AlignedBytes::new(&record)?)?;
    /// assert_eq!((weights.features(), weights.is_borrowed()), (64, true));
    /// # Ok::<(), millstone::Error>(())
    /// ```
    pub fn from_saved(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::open(Borrowed::new(owner))
    }

    /// Checks the checksums of a record of weights, which reads all of it. It may have any alignment.
    pub fn verify_saved(bytes: &[u8]) -> Result<()> {
        verify(bytes, Kind::Weights)
    }

    /// Whether they lie in a saved record, and not in memory of their own.
    pub fn is_borrowed(&self) -> bool {
        matches!(self.storage, Storage::Borrowed(_))
    }

    /// A copy in memory of its own, which requests huge pages on Linux as freshly packed weights do.
    pub fn to_huge_pages(&self) -> Result<Self> {
        Ok(Self {
            integer: self.integer.as_ref().map(IntegerTerms::to_own).transpose()?,
            rows: self.rows.as_deref().map(Self::to_huge_pages).transpose()?.map(Box::new),
            ..Self::stored(*self.raw(), Storage::Own(Buffer::copy_of(self.packed_bytes().bytes)?))
        })
    }

    fn record(&self) -> Record<'_> {
        let Self { features, depth, layout, block, .. } = *self;
        let order = if layout.order == Order::Rows { 0 } else { layout.panel_width() };
        let fields = [features, depth, order, block.depth.into(), block.scale_bytes.into(), block.offset_bytes.into()];
        Record {
            description: Description::new(Kind::Weights, layout.format.name(), &fields),
            matrices: iter::once(self).chain(self.rows.as_deref()).collect(),
            terms: self.integer(),
            bias: &[],
        }
    }

    fn open(record: Borrowed<u8>) -> Result<Self> {
        let mut reader = Reader::new(record, Kind::Weights)?;
        let format = reader.description().find(Format::ALL, Format::name)?;
        let [features, depth, order, block @ ..] = reader.description().fields::<6>()?;
        let layout = layout_of(format, order, [features, depth]).ok_or(damaged("no such weights have its order"))?;
        let block = block_of(layout, block, depth).ok_or(damaged("no such weights have its block"))?;

        let mut weights = reader.matrix(WeightShape::packed(layout, block, features, depth))?;
        if let Some(shape) = weights.shape_of_rows() {
            weights.rows = Some(Box::new(reader.matrix(shape)?));
        }
        if format == Format::I8 {
            weights.integer = Some(reader.terms(features, &[0, 1, features], if depth > 0 { features } else { 0 })?);
        }
        reader.finish(&weights.record()).map(|()| weights)
    }
}

/// The layout with panels of `width` features, or with rows for 0, if weights of these sizes are ever packed in it.
fn layout_of(format: Format, width: usize, [features, depth]: [usize; 2]) -> Option<Layout> {
    let Some(data) = format.as_plain() else {
        return Some(Layout::panels(format)).filter(|layout| layout.panel_width() == width);
    };
    let order = match (has_few_features(features, depth, data.size()), width) {
        (true, 0) => Order::Rows,
        // Another crate's kernels may have panels of their own.
        (false, 1..=KernelSpec::MAX_TILE_SIDE) => Order::Panels(width as u16),
        _ => return None,
    };
    Some(Layout { format, order })
}

/// The block of this length and these sizes of fields, if weights of this layout and depth are ever packed in it.
fn block_of(layout: Layout, [length, scale, offset]: [usize; 3], depth: usize) -> Option<Block> {
    let format = layout.format;
    let Some(encoding) = layout.encoding().filter(|own| own.has_own_block() && format != Format::I8) else {
        let block = if format == Format::I8 { PackedWeights::I8_BLOCK } else { layout.block() };
        let is_whole = format.source_block().is_some_and(|(length, _)| depth.is_multiple_of(length));
        let fields: [usize; 3] = [block.depth.into(), block.scale_bytes.into(), block.offset_bytes.into()];
        return (is_whole && fields == [length, scale, offset]).then_some(block);
    };
    let lengths =
        if encoding.group < Block::STEP { encoding.group..=encoding.group } else { Block::STEP..=PACKED_SEGMENT };
    let offsets: &[usize] = match format {
        _ if !encoding.has_offset() => &[0],
        // Without zero points, they are packed in the format that has none.
        Format::NBits4Z | Format::NBits8Z => &[1, 2, 4],
        _ => &[0, 1, 2, 4],
    };
    // A tile that spans the whole depth gets the longest block.
    let is_too_short = format == Format::Fp8 && (depth..PACKED_SEGMENT).contains(&length);
    let has_length = length.is_power_of_two() && lengths.contains(&length) && !is_too_short;
    (has_length && matches!(scale, 2 | 4) && offsets.contains(&offset))
        .then(|| encoding.block_with(length, scale as u8, offset as u8))
}
