//! The lists through which routines reach a block of rows that may lie in several pages.

use core::mem::MaybeUninit;
use core::ops::Range;

use super::kv_cache::KvHead;
use crate::inventory::{Attend, NextRows};
use crate::view::RawMatrix;

/// The address of each row of a block.
pub(super) struct RowAddresses {
    rows: [MaybeUninit<*const u8>; Attend::KEYS],
    count: usize,
    last: *const u8,
}

impl RowAddresses {
    #[inline(always)]
    pub fn new() -> Self {
        Self { rows: [MaybeUninit::uninit(); Attend::KEYS], count: 0, last: core::ptr::null() }
    }

    /// There must be at least one.
    #[inline(always)]
    pub fn push(&mut self, rows: RawMatrix<'_>) {
        let (mut next, stride) = (rows.origin(), rows.strides[0]);
        for address in &mut self.rows[self.count..][..rows.rows()] {
            address.write(next);
            next = next.wrapping_offset(stride);
        }
        (self.count, self.last) = (self.count + rows.rows(), next.wrapping_offset(stride.wrapping_neg()));
    }

    /// The list, as decoding takes it.
    #[inline(always)]
    pub fn padded(&mut self) -> *const u8 {
        self.rows[self.count..self.count.next_multiple_of(Attend::LANES)].fill(MaybeUninit::new(self.last));
        self.rows.as_ptr().cast()
    }
}

/// The bytes of a block, for prefetching: a span for each page, or for each row if there are gaps between them.
pub(super) struct Spans {
    spans: [MaybeUninit<Range<*const u8>>; Attend::KEYS],
    count: usize,
    bytes: usize,
}

impl Spans {
    #[inline(always)]
    pub fn new() -> Self {
        Self { spans: [const { MaybeUninit::uninit() }; Attend::KEYS], count: 0, bytes: 0 }
    }

    /// Rows that are not contiguous are left to the hardware.
    #[inline(always)]
    pub fn list(&mut self, head: &KvHead<'_>, keys: &Range<usize>) {
        head.for_each_page(
            keys,
            #[inline(always)]
            |_, rows| {
                let (row_bytes, stride) = (rows.cols() * rows.data.size(), rows.strides[0]);
                let (count, bytes) =
                    if stride == row_bytes as isize { (1, rows.rows() * row_bytes) } else { (rows.rows(), row_bytes) };
                let (count, mut start) = (if rows.is_contiguous(1) { count } else { 0 }, rows.origin());
                for span in &mut self.spans[self.count..][..count] {
                    span.write(start..start.wrapping_add(bytes));
                    start = start.wrapping_offset(stride);
                }
                (self.count, self.bytes) = (self.count + count, self.bytes + count * bytes);
            },
        );
    }

    #[inline(always)]
    pub fn as_next_rows(&self) -> NextRows {
        NextRows { spans: self.spans.as_ptr().cast(), count: self.count, bytes: self.bytes }
    }
}
