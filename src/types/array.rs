//! Arrays that are only read: in memory of their own, or in that of a saved record.

use alloc::vec::Vec;
use core::ops::Deref;

#[cfg(feature = "saved")]
use super::Borrowed;

pub(crate) enum Array<T> {
    Own(Vec<T>),
    #[cfg(feature = "saved")]
    Borrowed(Borrowed<T>),
}

impl<T> Default for Array<T> {
    fn default() -> Self {
        Self::Own(Vec::new())
    }
}

impl<T> From<Vec<T>> for Array<T> {
    fn from(values: Vec<T>) -> Self {
        Self::Own(values)
    }
}

impl<T> Deref for Array<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::Own(values) => values,
            #[cfg(feature = "saved")]
            Self::Borrowed(values) => values,
        }
    }
}
