//! The sequences of a call: which queries each has, how many keys, in which pages, and which of those it sees.

use core::ops::Range;

use crate::types::{Error, Result};
use crate::view::RawShape;

/// What the caller says of them.
#[derive(Clone, Copy, Default)]
pub(super) struct Sequences<'a> {
    pub key_lengths: Option<&'a [u32]>,
    pub query_starts: Option<&'a [u32]>,
    pub block_table: Option<&'a [u32]>,
    pub offset: Option<isize>,
    pub window: Option<usize>,
    pub causal: bool,
}

/// The same, checked against the tensors.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    options: &'a Sequences<'a>,
    pub count: usize,
    /// The length of the queries' tensor.
    tokens: usize,
    /// That of the KV cache's: its page size, if it has pages.
    length: usize,
    /// The entries in a row of the block table.
    table_width: usize,
}

#[derive(Clone)]
pub(super) struct Sequence<'a> {
    pub index: usize,
    /// Its item of the queries' batch, and its tokens in that.
    pub item: usize,
    pub tokens: Range<usize>,
    /// Its keys.
    pub length: usize,
    pub pages: Option<&'a [u32]>,
    /// The key at which its first query stands. Wide, so that nothing overflows.
    pub position: i128,
    /// That query sees the keys from the first of these up to the second.
    pub reach: [i128; 2],
}

impl<'a> Batch<'a> {
    /// `queries` may also be rows that are to be appended.
    #[inline(always)]
    pub fn new(options: &'a Sequences<'a>, queries: &RawShape<4>, kv_cache: &RawShape<4>) -> Result<Self> {
        let ([items, _, tokens, _], length) = (queries.dims, kv_cache.dims[2]);
        let batch = Self { options, count: items, tokens, length, table_width: 0 };
        let batch =
            if batch.is_uniform() && options.block_table.is_none() { batch } else { batch.with_own_lengths()? };
        if options.block_table.is_none() {
            Error::check_size("the KV cache's batch, one for each sequence", batch.count, kv_cache.dims[0])?;
        }
        Ok(batch)
    }

    fn with_own_lengths(mut self) -> Result<Self> {
        if let Some(starts) = self.options.query_starts {
            Error::check_size("the queries' batch, where sequences have their own starts", 1, self.count)?;
            if starts.first() != Some(&0) || !starts.is_sorted() {
                return Err(Error::InvalidArgument("the starts of the sequences' queries begin at 0, and never fall"));
            }
            self.count = starts.len() - 1;
            Error::check_size("the last start, as the queries' length", self.tokens, starts[self.count] as usize)?;
        }
        let mut capacity = self.length;
        if let Some(table) = self.options.block_table {
            if self.options.key_lengths.is_none() {
                return Err(Error::InvalidArgument("a block table needs the length of each sequence"));
            }
            if !table.len().is_multiple_of(self.count) {
                return Err(Error::InvalidArgument("a block table has a row for each sequence, all equally long"));
            }
            self.table_width = table.len() / self.count.max(1);
            capacity = capacity.saturating_mul(self.table_width);
        }
        if let Some(lengths) = self.options.key_lengths {
            Error::check_size("key lengths, one for each sequence", self.count, lengths.len())?;
            if let Some(&length) = lengths.iter().find(|&&length| length as usize > capacity) {
                return Err(Error::SequenceTooLong { length: length as usize, capacity });
            }
        }
        Ok(self)
    }

    /// Whether all sequences have the same numbers of queries and keys.
    #[inline(always)]
    pub fn is_uniform(&self) -> bool {
        self.options.key_lengths.is_none() && self.options.query_starts.is_none()
    }

    pub fn query_starts(&self) -> Option<&'a [u32]> {
        self.options.query_starts
    }

    pub fn page_size(&self) -> Option<usize> {
        self.options.block_table.map(|_| self.length)
    }

    /// The most keys that a sequence has.
    pub fn longest(&self) -> usize {
        self.options.key_lengths.map_or(self.length, |lengths| lengths.iter().max().map_or(0, |&most| most as usize))
    }

    #[inline(always)]
    pub fn sequence(&self, index: usize) -> Sequence<'a> {
        let Sequences { key_lengths, query_starts, block_table, offset, window, causal } = *self.options;
        let (item, tokens) = query_starts
            .map_or((index, 0..self.tokens), |starts| (0, starts[index] as usize..starts[index + 1] as usize));
        let length = key_lengths.map_or(self.length, |lengths| lengths[index] as usize);
        let position = offset.map_or(length as i128 - tokens.len() as i128, |offset| offset as i128);
        let window = window.map_or(i128::MAX / 2, |window| window as i128);
        let reach = [position + 1 - window, position + if causal { 1 } else { window }];
        let pages = block_table.map(|table| &table[index * self.table_width..][..self.table_width]);
        Sequence { index, item, tokens, length, pages, position, reach }
    }

    /// Checks that the pages of some keys of a sequence are among this many.
    #[inline(always)]
    pub fn check_pages(&self, sequence: &Sequence<'_>, keys: Range<usize>, len: usize) -> Result<()> {
        let Some(pages) = sequence.pages.filter(|_| !keys.is_empty()) else { return Ok(()) };
        let used = &pages[keys.start / self.length..keys.end.div_ceil(self.length)];
        let beyond = used.iter().map(|&page| page as usize).find(|&page| page >= len);
        beyond.map_or(Ok(()), |index| Err(Error::PageOutOfRange { index, len }))
    }
}

impl Sequence<'_> {
    /// The keys that causality and the window leave to any of these tokens, which are counted from its first.
    #[inline(always)]
    pub fn seen_by(&self, tokens: &Range<usize>) -> Range<usize> {
        let key = |side: usize, token: usize| (self.reach[side] + token as i128).clamp(0, self.length as i128) as usize;
        if tokens.is_empty() { 0..0 } else { key(0, tokens.start)..key(1, tokens.end - 1) }
    }

    /// The same for all its tokens.
    #[inline(always)]
    pub fn seen(&self) -> Range<usize> {
        self.seen_by(&(0..self.tokens.len()))
    }
}
