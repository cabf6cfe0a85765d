//! A pool's threads, and how a call reaches them.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::UnsafeCell;
use core::panic::AssertUnwindSafe;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};
use core::time::Duration;
use std::panic::{catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

/// How long an idle worker watches for the next call before it sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// How long to wait for new workers to start. One never does if it needs a lock that a `fork` left locked.
const LONGEST_START: Duration = Duration::from_secs(1);

// The state word: a count of the workers inside the call, a flag, and above them the number of the call.
const INSIDE: usize = (1 << 15) - 1;
const OPEN: usize = 1 << 15;
const CALL: usize = 1 << 16;

pub(super) struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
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
    started: AtomicUsize,
    quit: AtomicBool,
    /// All are kept for the caller, since dropping one may panic too, and that would strand it.
    panics: Mutex<Vec<Box<dyn Any + Send>>>,
}

// SAFETY: `call` is the only field that is not `Sync`. `state` orders all access to it, and the work is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

impl Workers {
    /// Starts this many, or as many as the system allows.
    pub fn start(count: usize) -> Self {
        let shared = Arc::new(Shared::default());
        let spawn = |index| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("millstone-{index}")).spawn(move || shared.serve(index)).ok()
        };
        let handles = (1..=count.min(INSIDE)).map_while(spawn).collect();
        let workers = Self { shared, handles };
        // A thread that is starting holds a lock of `std`'s. If the caller forked now, no thread of the child could start.
        if !workers.have_started() {
            let deadline = Instant::now() + LONGEST_START;
            wait_until(|| workers.have_started() || Instant::now() > deadline, thread::yield_now);
        }
        workers
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    fn have_started(&self) -> bool {
        self.shared.started.load(Relaxed) == self.count()
    }

    /// As [`Executor::run`](super::Executor::run), with index 0 on the calling thread.
    pub fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let shared = &*self.shared;
        if shared.busy.swap(true, Acquire) {
            return work(0);
        }
        // SAFETY: holding `busy`, this thread alone opens calls, and the last one is closed and empty. The lifetime
        // is erased only until `close` below, which no panic can skip and after which no worker has the reference.
        unsafe {
            *shared.call.get() = Some((core::mem::transmute::<&(dyn Fn(usize) + Sync), *const Work>(work), threads))
        };
        shared.state.fetch_add(CALL + OPEN, Release);
        self.handles.iter().take(threads - 1).for_each(|worker| worker.thread().unpark());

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
        self.started.fetch_add(1, Relaxed);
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

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.quit.store(true, Relaxed);
        self.handles.iter().for_each(|worker| worker.thread().unpark());
        // One that has yet to start may never do so, and is detached instead.
        if self.have_started() {
            // Workers catch the panics of their work, so there is none to pass on.
            self.handles.drain(..).for_each(|worker| drop(worker.join()));
        }
    }
}
