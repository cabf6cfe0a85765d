//! What a model's nodes share: threads, and tensors to use again.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use millstone::{Element, Executor};
use tract_onnx::tract_core::internal::*;

const CACHE_LINE: usize = 64;
/// tract keeps smaller blocks itself. Larger ones are too much to hold between runs.
const SPARE_BYTES: RangeInclusive<usize> = 32 << 10..=64 << 20;
const MAX_SPARES: usize = 12;

#[derive(Default)]
pub struct Runtime {
    executor: Option<Arc<dyn Executor + Send>>,
    /// Inputs that nothing reads any more, the latest last. They are still in cache, while the allocator would hand
    /// their pages back to the system and fault them in again.
    spares: Mutex<Vec<Tensor>>,
}

impl Runtime {
    pub fn new(executor: Option<Arc<dyn Executor + Send>>) -> Arc<Self> {
        Arc::new(Self { executor, spares: Mutex::default() })
    }

    pub fn executor(&self) -> Option<&dyn Executor> {
        self.executor.as_deref().map(|executor| executor as _)
    }

    /// A tensor, all of whose elements `write` must set. It is not called if there are none.
    pub fn output<T: Datum + Element>(
        &self,
        shape: &[usize],
        write: impl FnOnce(&mut [T]) -> TractResult<()>,
    ) -> TractResult<TValue> {
        let mut tensor = self.unwritten::<T>(shape)?;
        if tensor.len() > 0 {
            write(elements_mut(&mut tensor)?)?;
        }
        Ok(tensor.into_tvalue())
    }

    pub(super) fn unwritten<T: Datum + Element>(&self, shape: &[usize]) -> TractResult<Tensor> {
        let len = shape.iter().fold(1, |len: usize, &dim| len.saturating_mul(dim));
        if SPARE_BYTES.contains(&len.saturating_mul(size_of::<T>())) {
            let mut spares = self.spares();
            let fits = |spare: &Tensor| spare.len() == len && spare.datum_type() == T::datum_type();
            if let Some(index) = spares.iter().rposition(fits) {
                return spares.remove(index).into_shape(shape);
            }
        }
        // SAFETY: `T` is a plain number, and operators write each element before anything reads it.
        let tensor = unsafe { Tensor::uninitialized_aligned::<T>(shape, CACHE_LINE) }?;
        #[cfg(target_os = "linux")]
        ask_for_huge_pages(tensor.as_bytes());
        Ok(tensor)
    }

    /// Keeps an input's memory for a later output, if this was its last reader.
    pub fn recycle(&self, input: TValue) {
        let bytes = |tensor: &Tensor| tensor.len() * tensor.datum_type().size_of();
        let is_aligned = || input.is_plain_ram() && input.as_bytes().as_ptr().addr().is_multiple_of(CACHE_LINE);
        if SPARE_BYTES.contains(&bytes(&input)) && input.is_exclusive() && is_aligned() {
            let mut spares = self.spares();
            spares.push(input.into_tensor());
            while spares.len() > MAX_SPARES || spares.iter().map(bytes).sum::<usize>() > *SPARE_BYTES.end() {
                spares.remove(0);
            }
        }
    }

    fn spares(&self) -> MutexGuard<'_, Vec<Tensor>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Runtime({} threads)", self.executor().map_or(1, Executor::threads))
    }
}

/// The allocator maps new pages for each large block, and faulting in their small pages can take longer than the work.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(bytes: &[u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    if bytes.len() >= 4 * HUGE_PAGE {
        let skipped = bytes.as_ptr().align_offset(HUGE_PAGE);
        let pages = &bytes[skipped..];
        // SAFETY: the range is ours, and the advice changes none of its contents.
        unsafe {
            libc::madvise(pages.as_ptr().cast_mut().cast(), pages.len() / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE)
        };
    }
}

pub fn elements<T: Datum>(tensor: &Tensor) -> TractResult<&[T]> {
    tensor.try_as_plain_ram()?.as_slice()
}

pub fn elements_mut<T: Datum>(tensor: &mut Tensor) -> TractResult<&mut [T]> {
    tensor.try_as_plain_ram_mut()?.as_slice_mut::<T>()?;
    // SAFETY: the line above checked the type and the storage, but its slice cannot outlive its view.
    Ok(unsafe { tensor.as_slice_mut_unchecked() })
}
