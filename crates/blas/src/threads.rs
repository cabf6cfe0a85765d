//! The library's threads. They start with the first product that is large enough to share, and again after a `fork`.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use millstone::{Executor, Pool};

// Only atomics, since a lock that another thread held at a `fork` would stay locked in the child.

/// The most threads for a product; 0 until it is known.
static WANTED: AtomicUsize = AtomicUsize::new(0);
/// A pool that is never freed, since other threads may be in it.
static POOL: AtomicPtr<Started> = AtomicPtr::new(ptr::null_mut());

struct Started {
    pool: Pool,
    /// It has fewer threads than this if the system refused some.
    asked: usize,
}

/// 0 restores the default.
pub fn set(threads: usize) {
    WANTED.store(threads.min(allowance()), Relaxed);
}

fn allowance() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

fn default_threads() -> usize {
    // OpenMP takes a list, with a count for each level of nesting.
    let first_count =
        |name| std::env::var(name).ok()?.split(',').next()?.trim().parse().ok().filter(|&count| count > 0);
    let set = ["MILLSTONE_NUM_THREADS", "OMP_NUM_THREADS"].into_iter().find_map(first_count);
    set.unwrap_or(usize::MAX).min(allowance())
}

pub struct Threads;

impl Executor for Threads {
    fn threads(&self) -> usize {
        if WANTED.load(Relaxed) == 0 {
            let _ = WANTED.compare_exchange(0, default_threads(), Relaxed, Relaxed);
        }
        WANTED.load(Relaxed)
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        pool(self.threads().max(threads)).run(threads, work);
    }
}

fn pool(threads: usize) -> &'static Pool {
    loop {
        let current = POOL.load(Acquire);
        // SAFETY: a pool that has been stored is never freed.
        if let Some(started) = unsafe { current.as_ref() }.filter(|started| started.asked >= threads) {
            return &started.pool;
        }
        // An outgrown pool stays asleep, so the next is made large enough for good.
        let asked = if current.is_null() { threads } else { usize::MAX };
        let new = Box::into_raw(Box::new(Started { pool: start(asked), asked }));
        if POOL.compare_exchange(current, new, AcqRel, Relaxed).is_err() {
            // SAFETY: no other thread has seen it.
            drop(unsafe { Box::from_raw(new) });
        }
    }
}

#[cfg(not(unix))]
fn start(threads: usize) -> Pool {
    Pool::with_threads(threads)
}

/// Threads inherit their signal mask, and the host's signals are not for them.
#[cfg(unix)]
fn start(threads: usize) -> Pool {
    extern "C" fn forget_pool() {
        POOL.store(ptr::null_mut(), Release);
    }
    static FORK_HANDLED: AtomicBool = AtomicBool::new(false);

    // SAFETY: both sets are written before they are read, and the handler only stores to an atomic.
    unsafe {
        if !FORK_HANDLED.swap(true, Relaxed) {
            libc::pthread_atfork(None, None, Some(forget_pool));
        }
        let (mut blocked, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut blocked);
        // A fault belongs to its thread, and hosts that map memory lazily must get to handle it.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        let pool = Pool::with_threads(threads);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        pool
    }
}
