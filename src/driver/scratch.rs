//! Working memory that outlives a call, so that the next one allocates nothing.

use alloc::vec::Vec;
use core::fmt;

use super::{Geometry, Schedule, WorkerStates};
use crate::inventory::Kernel;
use crate::{Engine, Result};

/// Schedules are remembered in this many slots, in sets so that a model's few shapes never evict one another.
const SLOTS: usize = 64;
const WAYS: usize = 4;

/// The working memory of products, and their latest dispatch decisions.
///
/// Each calling thread has one by default. Pass your own to [`Product::scratch`](crate::Product::scratch) to decide
/// when it is allocated and freed, or to avoid allocation without the `std` feature. It grows to what calls need, and
/// never past [`Scratch::MAX_BYTES_PER_THREAD`] for each thread that a call has used.
#[derive(Default)]
pub struct Scratch {
    workers: WorkerStates,
    /// Each with the id of its engine.
    schedules: Vec<Option<(usize, Schedule)>>,
    pub(crate) last_kernel: Option<&'static Kernel>,
}

impl Scratch {
    /// The most that any product needs for one thread, whatever its size.
    pub const MAX_BYTES_PER_THREAD: usize = 6 << 20;

    /// An empty scratch, which allocates as it is used.
    pub const fn new() -> Self {
        Self { workers: WorkerStates::new(), schedules: Vec::new(), last_kernel: None }
    }

    /// A scratch with which no call on up to `threads` threads will allocate.
    pub fn preallocated(threads: usize) -> Result<Self> {
        let mut scratch = Self::new();
        scratch.schedules.resize(SLOTS, None);
        scratch.workers.reserve(threads.max(1), Self::MAX_BYTES_PER_THREAD)?;
        Ok(scratch)
    }

    /// The working memory that it holds now.
    pub fn bytes(&self) -> usize {
        self.workers.bytes()
    }

    /// The kernel that dispatch chose for the latest product here, for a profiler to show. A convolution counts if it
    /// runs as a product, and not if a routine sums its windows.
    pub fn last_kernel(&self) -> Option<&'static Kernel> {
        self.last_kernel
    }

    #[inline]
    pub(crate) fn workers(&mut self) -> &mut WorkerStates {
        &mut self.workers
    }

    /// The schedule for a geometry, made now unless it is remembered.
    #[inline]
    pub(crate) fn schedule(&mut self, engine: &Engine, geometry: &Geometry) -> Result<(&Schedule, &mut WorkerStates)> {
        if self.schedules.is_empty() {
            self.schedules.resize(SLOTS, None);
        }
        let Geometry { m, k, n, layout, output_type, output, .. } = *geometry;
        let kinds = (layout.format as usize) << 8 ^ (output_type as usize) << 14 ^ (output.row as usize) << 17;
        let terms = [(m, 0x9e37_79b1), (k, 0x85eb_ca6b), (n, 0xc2b2_ae35), (kinds, 0x27d4_eb2f)];
        let hash = terms.into_iter().fold(0u32, |hash, (size, factor)| hash ^ (size as u32).wrapping_mul(factor));
        let set = &mut self.schedules[(hash >> (u32::BITS - (SLOTS / WAYS).ilog2())) as usize * WAYS..][..WAYS];
        let is_wanted = |(id, known): &(usize, Schedule)| *id == engine.id() && known.geometry == *geometry;
        let way = set.iter().position(|slot| slot.as_ref().is_some_and(is_wanted)).unwrap_or_else(|| {
            set.rotate_right(1);
            set[0] = None;
            0
        });
        let slot = &mut set[way];
        let (_, schedule) = match slot {
            Some(known) => known,
            None => slot.insert((engine.id(), Schedule::new(engine, *geometry)?)),
        };
        self.last_kernel = Some(schedule.choice.kernel);
        Ok((schedule, &mut self.workers))
    }

    /// Calls `work` with the caller's own scratch, or else the thread's.
    #[inline]
    pub(crate) fn with<R>(own: Option<&mut Self>, work: impl Fn(&mut Self) -> R) -> R {
        if let Some(own) = own {
            return work(own);
        }
        #[cfg(feature = "std")]
        {
            std::thread_local!(static SCRATCH: core::cell::RefCell<Scratch> = const { core::cell::RefCell::new(Scratch::new()) });
            // It is taken if a work-stealing executor nests calls on one thread, and gone while the thread exits.
            if let Ok(Some(result)) = SCRATCH.try_with(|cell| Some(work(&mut *cell.try_borrow_mut().ok()?))) {
                return result;
            }
        }
        work(&mut Self::new())
    }
}

impl fmt::Debug for Scratch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Scratch({} bytes)", self.bytes())
    }
}
