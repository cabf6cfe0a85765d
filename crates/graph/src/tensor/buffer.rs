//! The memory under tensors: our own, which is used again, or a host's.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};

const CACHE_LINE: usize = 64;
/// The allocator is quick enough with smaller blocks, and their alignment does not matter.
const MIN_SPARE_BYTES: usize = 1 << 10;
const MAX_SPARES: usize = 32;

/// Blocks that nothing reads any more, the latest last. They are still in cache, while the allocator would hand their
/// pages back to the system and fault them in again.
#[derive(Debug, Default)]
pub struct Spares {
    blocks: Mutex<Vec<Vec<u64>>>,
    max_bytes: usize,
}

impl Spares {
    pub fn new(max_bytes: usize) -> Self {
        Self { blocks: Mutex::default(), max_bytes }
    }

    fn take(&self, words: usize) -> Option<Vec<u64>> {
        let mut blocks = self.blocks.lock().unwrap_or_else(PoisonError::into_inner);
        let fitting = blocks.iter().rposition(|block| (words..=4 * words).contains(&block.len()));
        // As a sequence grows, each new block replaces one that has become too short.
        let outgrown = || (0..blocks.len()).find(|&index| (words / 2..words).contains(&blocks[index].len()));
        let index = fitting.or_else(outgrown)?;
        Some(blocks.remove(index)).filter(|block| block.len() >= words)
    }

    fn keep(&self, block: Vec<u64>) {
        let mut blocks = self.blocks.lock().unwrap_or_else(PoisonError::into_inner);
        blocks.push(block);
        while blocks.len() > MAX_SPARES
            || blocks.iter().map(|own| size_of_val(&own[..])).sum::<usize>() > self.max_bytes
        {
            blocks.remove(0);
        }
    }
}

pub enum Owner {
    Own(Vec<u64>, Option<Arc<Spares>>),
    /// What keeps a host's memory alive.
    Shared(#[expect(dead_code, reason = "it is only held")] Arc<dyn Any + Send + Sync>),
    /// The host vouches for it, but only during one call.
    Lent,
}

pub struct Buffer {
    pub start: *mut u8,
    pub bytes: usize,
    pub owner: Owner,
}

// SAFETY: it stands for a slice of plain numbers, which is written only through an exclusive reference to it.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Its contents are zeros, or what an earlier tensor left.
    pub fn new(bytes: usize, spares: Option<&Arc<Spares>>) -> Result<Self> {
        let is_large = bytes >= MIN_SPARE_BYTES;
        let (spares, alignment) = (spares.filter(|_| is_large), if is_large { CACHE_LINE } else { size_of::<u64>() });
        let words = (bytes + alignment - 1) / size_of::<u64>();
        let mut block = spares.and_then(|spares| spares.take(words)).map_or_else(|| zeros(words), Ok)?;
        let first = block.as_mut_ptr().cast::<u8>();
        let start = first.wrapping_add(first.addr().wrapping_neg() % alignment);
        Ok(Self { start, bytes, owner: Owner::Own(block, spares.cloned()) })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Owner::Own(block, Some(spares)) = &mut self.owner {
            spares.keep(std::mem::take(block));
        }
    }
}

fn zeros(words: usize) -> Result<Vec<u64>> {
    let mut block = Vec::new();
    block.try_reserve_exact(words).with_context(|| format!("there is no memory for {} bytes", 8 * words))?;
    ask_for_huge_pages(block.spare_capacity_mut());
    block.resize(words, 0);
    Ok(block)
}

/// Asks for huge pages under a new block, if it is large. The allocator maps new pages for each, and faulting in small
/// ones can take longer than the work.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables, reason = "only Linux takes the advice"))]
pub fn ask_for_huge_pages<T>(block: &mut [T]) {
    #[cfg(target_os = "linux")]
    const HUGE_PAGE: usize = 2 << 20;
    #[cfg(target_os = "linux")]
    if size_of_val(block) >= 4 * HUGE_PAGE {
        let skipped = block.as_ptr().align_offset(HUGE_PAGE).min(block.len());
        let pages = &mut block[skipped..];
        // SAFETY: the range is ours, and the advice changes none of its contents.
        unsafe {
            libc::madvise(pages.as_mut_ptr().cast(), size_of_val(pages) / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE)
        };
    }
}

/// Hands freed pages back to the system, once the original weights are gone. glibc would keep those for as long as
/// anything lies above them in its heap.
pub fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only releases memory that is already free.
    unsafe {
        libc::malloc_trim(0)
    };
}
