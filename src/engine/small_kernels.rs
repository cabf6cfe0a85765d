//! Dispatch's answers for small float products, remembered by width and height. So a shape that has never been seen
//! costs no more than one that has.

use alloc::boxed::Box;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;
use core::{fmt, ptr};

use crate::dispatch::{Dispatcher, SMALL_HEIGHTS, SMALL_WIDTHS};
use crate::inventory::{Cover, Entry, Job, Kernel, Layout, Order};
use crate::types::{Format, Result};

/// Columns, rows and panels.
const ORDERS: usize = 3;

/// By type, order, width and height. Each is filled when it is first needed.
pub(crate) struct SmallKernels(Box<[SmallKernel; 2 * ORDERS * SMALL_WIDTHS * SMALL_HEIGHTS]>);

/// Threads that race to fill one store the same values, and each field is of use alone.
pub(crate) struct SmallKernel {
    kernel: AtomicPtr<Kernel>,
    entry: AtomicPtr<()>,
}

impl SmallKernels {
    pub fn new() -> Self {
        // SAFETY: zero bytes are null pointers.
        Self(unsafe { Box::new_zeroed().assume_init() })
    }

    /// The place of a product's answer. Both sizes are at least 1.
    #[inline(always)]
    pub fn get(&self, Layout { format, order }: Layout, features: usize, tokens: usize) -> &SmallKernel {
        let order = usize::from(order != Order::Columns) + usize::from(matches!(order, Order::Panels(_)));
        let table = ORDERS * usize::from(format == Format::F64) + order;
        let width = table * SMALL_WIDTHS + features.min(SMALL_WIDTHS) - 1;
        &self.0[width * SMALL_HEIGHTS + tokens.min(SMALL_HEIGHTS) - 1]
    }
}

impl SmallKernel {
    /// The code that computes the whole product in one job, if that is known.
    #[inline(always)]
    pub fn entry(&self) -> Option<Entry<Job>> {
        // SAFETY: only such code is stored, and null stands for none.
        unsafe { core::mem::transmute::<*mut (), Option<Entry<Job>>>(self.entry.load(Relaxed)) }
    }

    /// The kernel for the product that this place was found by.
    #[inline(always)]
    pub fn kernel(&self, dispatcher: &Dispatcher, layout: Layout, m: usize, n: usize) -> Result<&'static Kernel> {
        // SAFETY: only the rows of an inventory are stored, and those are static.
        unsafe { self.kernel.load(Relaxed).as_ref() }.map_or_else(|| self.fill(dispatcher, layout, m, n), Ok)
    }

    #[cold]
    fn fill(&self, dispatcher: &Dispatcher, layout: Layout, m: usize, n: usize) -> Result<&'static Kernel> {
        let kernel = dispatcher.choose_kernel(&Dispatcher::small_query(layout, m, n))?.kernel;
        let mut regions = Cover::new(kernel, m, n);
        if let (Some(tiles), Some(only), None) = (kernel.entry(), regions.next(), regions.next())
            && m < SMALL_WIDTHS
            && n < SMALL_HEIGHTS
        {
            self.entry.store(tiles(only.tile) as *mut (), Relaxed);
        }
        self.kernel.store(ptr::from_ref(kernel).cast_mut(), Relaxed);
        Ok(kernel)
    }
}

impl fmt::Debug for SmallKernels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SmallKernels")
    }
}
