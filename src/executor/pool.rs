//! The ready thread pool.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::UnsafeCell;
use core::fmt;
use core::panic::AssertUnwindSafe;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};
use core::time::Duration;
use std::panic::{catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::Executor;

/// How long an idle worker watches for the next call before it sleeps.
const SPIN: Duration = Duration::from_micros(100);

// The state word: a count of the workers inside the call, a flag, and above them the number of the call.
const INSIDE: usize = (1 << 15) - 1;
const OPEN: usize = 1 << 15;
const CALL: usize = 1 << 16;

/// A pool for back-to-back products. The caller works too, and never waits for a worker to wake.
///
/// Workers spin for 100 microseconds after a call, then sleep. A call that finds the pool busy, such as a nested one,
/// runs on its own thread.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

type Work = dyn Fn(usize) + Sync;

#[derive(Default)]
#[repr(align(128))]
struct Shared {
    state: AtomicUsize,
    /// The work and its number of threads. Written by the holder of `busy` while the call is closed and empty; read
    /// by workers that are inside.
    call: UnsafeCell<Option<(*const Work, usize)>>,
    busy: AtomicBool,
    quit: AtomicBool,
    /// All are kept for the caller, since dropping one may panic too, and that would strand it.
    panics: Mutex<Vec<Box<dyn Any + Send>>>,
}

// SAFETY: `call` is the only field that is not `Sync`. `state` orders all access to it, and the work is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Pool {
    /// A pool with a thread for each CPU that this process may use.
    pub fn new() -> Self {
        Self::with_threads(usize::MAX)
    }

    /// A pool of at most `threads` threads, counting the caller's.
    ///
    /// It has fewer if the process's affinity or container allows fewer CPUs, or if a thread cannot be started.
    pub fn with_threads(threads: usize) -> Self {
        Self::start(threads.min(thread::available_parallelism().map_or(1, usize::from)))
    }

    fn start(threads: usize) -> Self {
        let shared = Arc::new(Shared::default());
        let spawn = |index| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("millstone-{index}")).spawn(move || shared.serve(index)).ok()
        };
        let workers = (1..threads.min(INSIDE)).map_while(spawn).collect();
        Self { shared, workers }
    }
}

impl Executor for Pool {
    fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let shared = &*self.shared;
        if threads <= 1 || shared.busy.swap(true, Acquire) {
            return work(0);
        }
        // SAFETY: holding `busy`, this thread alone opens calls, and the last one is closed and empty. The lifetime
        // is erased only until `close` below, which no panic can skip and after which no worker has the reference.
        unsafe {
            *shared.call.get() = Some((core::mem::transmute::<&(dyn Fn(usize) + Sync), *const Work>(work), threads))
        };
        shared.state.fetch_add(CALL + OPEN, Release);
        self.workers.iter().take(threads - 1).for_each(|worker| worker.thread().unpark());

        let own_panic = catch_unwind(AssertUnwindSafe(|| work(0))).err();
        let worker_panics = shared.close();
        // The other payloads are dropped before unwinding starts, when a panic of theirs would abort.
        let first = own_panic.into_iter().chain(worker_panics).next();
        if let Some(payload) = first {
            resume_unwind(payload);
        }
    }
}

impl Shared {
    /// Shuts out workers that have not entered, waits for those that have, and frees the pool.
    fn close(&self) -> Vec<Box<dyn Any + Send>> {
        self.state.fetch_and(!OPEN, AcqRel);
        wait_until(|| self.state.load(Acquire) & INSIDE == 0, thread::yield_now);
        let panics = core::mem::take(&mut *self.panics.lock().unwrap_or_else(PoisonError::into_inner));
        self.busy.store(false, Release);
        panics
    }

    fn serve(&self, index: usize) {
        let mut served = 0;
        loop {
            let is_new = |state: usize| state / CALL != served;
            wait_until(|| is_new(self.state.load(Relaxed)) || self.quit.load(Relaxed), thread::park);
            if self.quit.load(Relaxed) {
                return;
            }
            let entered = self.state.fetch_update(Acquire, Relaxed, |state| (state & OPEN != 0).then_some(state + 1));
            served = entered.unwrap_or_else(|closed| closed) / CALL;
            if entered.is_ok() {
                self.take_part(index);
                self.state.fetch_sub(1, Release);
            }
        }
    }

    fn take_part(&self, index: usize) {
        // SAFETY: this worker is counted as inside, so the caller neither rewrites the call nor returns.
        let call = unsafe { (*self.call.get()).map(|(work, threads)| (&*work, threads)) };
        let Some((work, threads)) = call else { return };
        if index < threads
            && let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(index)))
        {
            self.panics.lock().unwrap_or_else(PoisonError::into_inner).push(payload);
        }
    }
}

/// Spins for a short while, then calls `rest` between looks.
fn wait_until(ready: impl Fn() -> bool, rest: fn()) {
    const LOOKS_PER_CLOCK_READING: usize = 64;
    let mut start = None;
    loop {
        for _ in 0..LOOKS_PER_CLOCK_READING {
            if ready() {
                return;
            }
            core::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
            rest();
        }
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.quit.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch the panics of their work, so there is none to pass on.
            let _ = worker.join();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} threads)", self.threads())
    }
}
