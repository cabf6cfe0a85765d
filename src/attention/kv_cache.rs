//! The keys or the values of a KV cache: their format, and where the rows of one head lie.

use core::ops::Range;

use crate::inventory::{Attend, Operation};
use crate::types::{DataType, Error, Format, Result};
use crate::view::{Raw, RawMatrix, RawShape};

const MISALIGNED: Error =
    Error::InvalidArgument("the bytes of a KV cache's rows are contiguous, and aligned for its format");

/// The slot of a format's decoding routine, whose type is that of its rows.
#[inline(always)]
pub(super) fn decoder(format: Format) -> Option<(Operation, DataType)> {
    Attend::DECODERS.iter().find(|row| row.0 == format).map(|&(_, operation, data)| (operation, data))
}

/// All that a plan may know of them.
#[derive(Clone, Copy)]
pub(super) struct KvShape {
    /// Floats, or else the bytes of blocks. A dimension of 1 has a stride of 0, since one that is never followed may be
    /// anything, and must neither sway the plan nor reach a routine.
    pub raw: RawShape<4>,
    pub format: Format,
    /// The elements of a row.
    pub size: usize,
}

impl KvShape {
    /// With a format, the view is of bytes.
    #[inline(always)]
    pub fn new(view: &RawShape<4>, format: Option<Format>) -> Result<Self> {
        let (raw, format, size) = match (format, view.data) {
            (Some(format), _) => Self::of_bytes(view, format)?,
            (None, DataType::F32) => (*view, Format::F32, view.dims[3]),
            (None, DataType::F16) => (*view, Format::F16, view.dims[3]),
            (None, DataType::Bf16) => (*view, Format::Bf16, view.dims[3]),
            _ => {
                return Err(Error::InvalidArgument(
                    "a KV cache is f32, f16 or bf16, or else bytes whose formats are given",
                ));
            }
        };
        let stride = |axis: usize| if raw.dims[axis] > 1 { raw.strides[axis] } else { 0 };
        Ok(Self { raw: RawShape { strides: [stride(0), stride(1), stride(2), stride(3)], ..raw }, format, size })
    }

    fn of_bytes(view: &RawShape<4>, format: Format) -> Result<(RawShape<4>, Format, usize)> {
        let (_, data) =
            decoder(format).ok_or(Error::InvalidArgument("a KV cache's format is q8_0, q4_0, f16, bf16 or f32"))?;
        let (elements, bytes) = format.source_block().expect("all of those are GGUF's");
        if view.data != DataType::U8 {
            return Err(Error::InvalidArgument("a KV cache whose formats are given is a tensor of u8"));
        }
        if !view.dims[3].is_multiple_of(bytes) {
            return Err(Error::InvalidArgument("a row of a KV cache is a whole number of its format's blocks"));
        }
        Ok((view.of_bytes_as(data).ok_or(MISALIGNED)?, format, (view.dims[3] / bytes).saturating_mul(elements)))
    }

    pub fn is_quantized(&self) -> bool {
        self.raw.data == DataType::U8
    }

    /// Whether the rows of a key's heads follow one another.
    pub fn has_interleaved_heads(&self) -> bool {
        self.raw.dims[1] > 1 && self.raw.is_contiguous(3) && self.raw.is_joinable(1, 3)
    }

    pub fn row_bytes(&self) -> usize {
        self.raw.dims[3] * self.raw.data.size()
    }
}

/// `[batch or pages, heads, length, row]`.
#[derive(Clone, Copy)]
pub(super) struct KvCache<'a> {
    pub raw: Raw<'a, 4>,
    pub format: Format,
    pub size: usize,
}

impl<'a> KvCache<'a> {
    #[inline(always)]
    pub fn new(view: &Raw<'a, 4>, format: Option<Format>) -> Result<Self> {
        let shape = KvShape::new(view, format)?;
        let typed = if format.is_some() { view.bytes_as(shape.raw.data).ok_or(MISALIGNED)? } else { *view };
        Ok(Self { raw: typed.restrided(shape.raw), format: shape.format, size: shape.size })
    }

    #[inline(always)]
    pub fn shape(&self) -> KvShape {
        KvShape { raw: self.raw.shape(), format: self.format, size: self.size }
    }

    /// One head of a sequence: of its pages, or else of its own item of the batch.
    #[inline(always)]
    pub fn head(&self, sequence: usize, pages: Option<&'a [u32]>, head: usize) -> KvHead<'a> {
        Self::of_sequence(self.raw.slice(1, head..head + 1).axes([0, 2, 3]), sequence, pages)
    }

    /// Some interleaved heads, as one whose rows are that much longer.
    pub fn joined_heads(&self, sequence: usize, pages: Option<&'a [u32]>, heads: Range<usize>) -> KvHead<'a> {
        Self::of_sequence(self.raw.slice(1, heads).joined(1, 3).axes([0, 2, 3]), sequence, pages)
    }

    #[inline(always)]
    fn of_sequence(all: Raw<'a, 3>, sequence: usize, pages: Option<&'a [u32]>) -> KvHead<'a> {
        match pages {
            Some(pages) => KvHead { all, pages },
            None => KvHead { all: all.slice(0, sequence..sequence + 1), pages: &[0] },
        }
    }
}

/// The rows of one head of one sequence. Without paging, they are all in one page.
pub(super) struct KvHead<'a> {
    /// `[pages, page size, row]`.
    all: Raw<'a, 3>,
    pages: &'a [u32],
}

impl<'a> KvHead<'a> {
    /// Visits the rows of these keys, a page at a time. Each part comes with the number of rows before it.
    #[inline(always)]
    pub fn for_each_page(&self, keys: &Range<usize>, mut visit: impl FnMut(usize, RawMatrix<'a>)) {
        let size = self.all.dims[1];
        // Dividing takes much of a small task's time.
        let (mut page, mut first) = if keys.start < size.max(1) {
            (0, keys.start)
        } else {
            (keys.start / size.max(1), keys.start % size.max(1))
        };
        let mut done = 0;
        while done < keys.len() {
            let (number, count) = (self.pages[page] as usize, (size - first).min(keys.len() - done));
            visit(done, self.all.slice(0, number..number + 1).slice(1, first..first + count).axes([1, 2]));
            (page, first, done) = (page + 1, 0, done + count);
        }
    }
}
