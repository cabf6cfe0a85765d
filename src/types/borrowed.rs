//! Slices that keep the owner of their memory alive.

use alloc::sync::Arc;
use core::ops::Deref;
use core::panic::{RefUnwindSafe, UnwindSafe};
use core::ptr::NonNull;

use super::Element;

/// A part of the bytes that some owner lends, such as a file map.
#[derive(Clone)]
pub(crate) struct Borrowed<T> {
    values: NonNull<[T]>,
    owner: Arc<dyn Send + Sync>,
}

// SAFETY: it is a shared slice, and an owner that may cross threads.
unsafe impl<T: Sync> Send for Borrowed<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Borrowed<T> {}

// The owner is only ever dropped, so no state that a panic left in it can be seen.
impl<T: RefUnwindSafe> UnwindSafe for Borrowed<T> {}
impl<T: RefUnwindSafe> RefUnwindSafe for Borrowed<T> {}

impl Borrowed<u8> {
    /// Asks the owner for its bytes just once, since it may give others each time.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let owner = Arc::new(owner);
        Self { values: NonNull::from((*owner).as_ref()), owner }
    }

    /// The same for an owner that lets its bytes be written, through [`Self::as_mut_ptr`].
    pub fn writable(owner: impl AsMut<[u8]> + Send + Sync + 'static) -> Self {
        let mut owner = Arc::new(owner);
        Self { values: NonNull::from(Arc::get_mut(&mut owner).expect("it is new").as_mut()), owner }
    }

    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.values.as_ptr().cast()
    }

    /// Takes its first `len` bytes off as values, unless it is shorter or they are not whole and aligned.
    pub fn split_off<T: Element>(&mut self, len: usize) -> Option<Borrowed<T>> {
        let (first, rest) = self.split_at_checked(len)?;
        let start = NonNull::from(first).cast::<T>();
        if !start.is_aligned() || !len.is_multiple_of(size_of::<T>()) {
            return None;
        }
        self.values = NonNull::from(rest);
        Some(Borrowed { values: NonNull::slice_from_raw_parts(start, len / size_of::<T>()), owner: self.owner.clone() })
    }
}

impl<T> Deref for Borrowed<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the bytes came from one borrow of the owner, which the `Arc` neither moves nor lends mutably
        // until it drops it. They are aligned for `T`, which is an `Element`, so any bits are a value.
        unsafe { self.values.as_ref() }
    }
}
