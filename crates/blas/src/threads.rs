//! The library's threads. They start with the first product that is large enough to share, and again after a `fork`.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use millstone::{Executor, Pool};
use millstone_affinity::Cpus;

use crate::fenv::FloatEnvironment;
use crate::thread_limit;

/// How often affinity is looked at again. That takes two system calls, which a short product would notice.
const AFFINITY_INTERVAL: Duration = Duration::from_micros(100);

/// Never freed. A forked child makes its own, since a thread that it lacks may have held the lock.
static SCHEDULER: AtomicPtr<Mutex<Scheduler>> = AtomicPtr::new(ptr::null_mut());

pub struct Threads;

impl Executor for Threads {
    fn threads(&self) -> usize {
        match thread_limit::get() {
            1 => 1,
            _ => Scheduler::if_free().map_or(1, |mut scheduler| scheduler.current_threads()),
        }
    }

    /// Asking starts no pool. Until there is one the answer may be too low, which only costs speed.
    fn threads_per_core(&self) -> usize {
        let of_pool = |scheduler: MutexGuard<'_, Scheduler>| Some(scheduler.pool.as_ref()?.0.threads_per_core());
        Scheduler::if_free().and_then(of_pool).unwrap_or(1)
    }

    /// Workers compute in the caller's rounding mode, and the flags that they raise become the caller's.
    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let Some(mut scheduler) = Scheduler::if_free() else { return work(0) };
        let (callers, raised) = (FloatEnvironment::get(), &AtomicU64::new(0));
        scheduler.pool().run(threads, &move |index| {
            if index == 0 {
                return work(index);
            }
            FloatEnvironment::get().replace_with(callers);
            work(index);
            let flags = FloatEnvironment::get().flags();
            // Usually there is nothing new, and the caller's cache line can stay where it is.
            if flags != callers.flags() {
                raised.fetch_or(flags, Relaxed);
            }
        });
        let own = FloatEnvironment::get();
        own.replace_with(own.with_flags(raised.load(Relaxed)));
    }
}

/// Keeps a pool that fits the CPUs of the process, which pinning can change at any time.
#[derive(Default)]
struct Scheduler {
    /// When the two sets were last compared with the system's.
    checked: Option<Instant>,
    main_thread_cpus: Cpus,
    /// Those of the process and of every caller, since the main thread's last changed.
    cpus: Cpus,
    /// How many threads those CPUs and the container's quota allow; 0 until it is known.
    allowance: usize,
    /// How many of those are on physical performance cores of their own.
    default_threads: usize,
    /// With the threads and the CPUs that it was asked for.
    pool: Option<(Pool, usize, Cpus)>,
}

impl Scheduler {
    /// No caller ever waits for another: one that finds it in use works alone.
    fn if_free() -> Option<MutexGuard<'static, Self>> {
        if SCHEDULER.load(Acquire).is_null() {
            forget_scheduler_at_fork();
            // A thread that loses this race leaks a scheduler that has no pool.
            let _ = SCHEDULER.compare_exchange(ptr::null_mut(), Box::into_raw(Box::default()), AcqRel, Acquire);
        }
        // SAFETY: one that has been stored is never freed.
        unsafe { SCHEDULER.load(Acquire).as_ref() }?.try_lock().ok()
    }

    fn current_threads(&mut self) -> usize {
        if self.checked.is_none_or(|checked| checked.elapsed() > AFFINITY_INTERVAL) {
            self.checked = Some(Instant::now());
            self.follow_affinity();
        }
        self.threads()
    }

    /// A number that the program sets may take in SMT siblings and efficiency cores, which the default leaves out.
    fn threads(&self) -> usize {
        match thread_limit::get() {
            thread_limit::NONE => self.default_threads,
            limit => limit.min(self.allowance),
        }
    }

    fn follow_affinity(&mut self) {
        let main_thread_cpus = Cpus::of_main_thread();
        let cpus = match main_thread_cpus == self.main_thread_cpus {
            true => self.cpus.union(Cpus::of_thread()),
            false => Cpus::of_process(),
        };
        if cpus != self.cpus || self.allowance == 0 {
            let count = || (std::thread::available_parallelism().map_or(1, usize::from), Pool::default_threads());
            (self.allowance, self.default_threads) = cpus.while_allowed(count);
        }
        (self.main_thread_cpus, self.cpus) = (main_thread_cpus, cpus);
    }

    fn pool(&mut self) -> &Pool {
        let (threads, cpus) = (self.threads(), self.cpus);
        self.pool.take_if(|(_, asked, its_cpus)| *asked < threads || *its_cpus != cpus);
        let start = || cpus.while_allowed(|| with_signals_blocked(|| Pool::with_threads(threads)));
        &self.pool.get_or_insert_with(|| (start(), threads, cpus)).0
    }
}

#[cfg(unix)]
fn forget_scheduler_at_fork() {
    extern "C" fn forget() {
        SCHEDULER.store(ptr::null_mut(), Relaxed);
    }
    static REGISTERED: once_cell::race::OnceBool = once_cell::race::OnceBool::new();
    // SAFETY: the handler only stores to an atomic, so it does no harm if racing threads each register it.
    REGISTERED.get_or_init(|| unsafe { libc::pthread_atfork(None, None, Some(forget)) } == 0);
}

/// Threads inherit their signal mask, and the host's signals are not for them.
#[cfg(unix)]
fn with_signals_blocked(start: impl FnOnce() -> Pool) -> Pool {
    // SAFETY: both sets are written before they are read.
    unsafe {
        let (mut blocked, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut blocked);
        // A fault belongs to its thread, and hosts that map memory lazily must get to handle it.
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL] {
            libc::sigdelset(&mut blocked, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
        let pool = start();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        pool
    }
}

#[cfg(not(unix))]
fn forget_scheduler_at_fork() {}

#[cfg(not(unix))]
fn with_signals_blocked(start: impl FnOnce() -> Pool) -> Pool {
    start()
}
