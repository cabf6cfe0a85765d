//! A pool's threads, and how a call reaches them.
//!
//! Each worker spins, and then sleeps, on a mailbox of its own, so a call disturbs only those that it needs. The
//! call's ticket spreads through the mailboxes as a wake-up tree, since waking one thread takes microseconds.

use alloc::boxed::Box;
use alloc::format;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::UnsafeCell;
use core::ops::Range;
use core::panic::AssertUnwindSafe;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};
use core::time::Duration;
use std::panic::{catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::Instant;

/// How long an idle worker watches for the next call before it sleeps.
const SPIN: Duration = Duration::from_micros(100);
/// How long to wait for new workers to start. One never does if it needs a lock that a `fork` left locked.
const LONGEST_START: Duration = Duration::from_secs(1);
/// The children of each thread in the wake-up tree. A thread takes several times longer to wake than its waker spends
/// on it, so a shallow tree is faster than a binary one. This reaches 85 threads in three steps.
const FAN_OUT: usize = 4;

// A ticket names a call: its number of threads, and above them its serial number.
const THREADS: usize = (1 << 16) - 1;
const SERIAL: usize = 1 << 16;
// A call has at least two threads, so these are no call's ticket.
const NO_CALL: usize = 0;
const QUIT: usize = 1;

pub(super) struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
}

type Work = dyn Fn(usize) + Sync;
type Payload = Box<dyn Any + Send>;

/// Keeps a value off its neighbours' cache lines, and off the adjacent line that x86 prefetches with each.
#[derive(Default)]
#[repr(align(128))]
struct CacheAligned<T>(T);

struct Shared {
    call: CacheAligned<Call>,
    caller: CacheAligned<Caller>,
    /// Those of the workers from index 2 on.
    mailboxes: Box<[CacheAligned<Mailbox>]>,
    /// The workers from index 1 on, set before the first call.
    threads: OnceLock<Box<[Thread]>>,
    started: AtomicUsize,
}

/// What a worker reads to join a call.
#[derive(Default)]
struct Call {
    /// The ticket of the call that workers may enter, or [`NO_CALL`].
    open: AtomicUsize,
    /// Written by the holder of `busy` while the call is closed and empty; read by workers that are inside.
    work: UnsafeCell<Option<*const Work>>,
    /// Every call needs worker 1. With its mailbox here, a call on two threads moves just one cache line.
    first_mailbox: Mailbox,
}

// SAFETY: `work` is the only field that is not `Sync`. `open` and the mailboxes order all access to it, and what it
// points to is `Sync`.
unsafe impl Sync for Call {}
// SAFETY: as above.
unsafe impl Send for Call {}

/// What workers leave alone unless they panic, so that it stays in the caller's cache.
#[derive(Default)]
struct Caller {
    busy: AtomicBool,
    /// That of the last call, in its place in a ticket.
    serial: AtomicUsize,
    /// All are kept for the caller, since dropping one may panic too, and that would strand it.
    panics: Mutex<Vec<Payload>>,
}

#[derive(Default)]
struct Mailbox {
    /// That of the last call that reached this worker, or [`QUIT`].
    ticket: AtomicUsize,
    /// Whether the worker may be using the work. With a flag each, workers never contend to enter or leave a call.
    inside: AtomicBool,
}

impl Workers {
    /// Starts this many, or as many as the system allows. Each first calls `prepare` with its index.
    pub fn start(count: usize, prepare: impl Fn(usize) + Clone + Send + 'static) -> Self {
        let count = count.min(THREADS - 1);
        let shared = Arc::new(Shared::new(count));
        let spawn = |index| {
            let (shared, prepare) = (Arc::clone(&shared), prepare.clone());
            let body = move || {
                prepare(index);
                shared.started.fetch_add(1, Release);
                shared.serve(index);
            };
            thread::Builder::new().name(format!("millstone-{index}")).spawn(body).ok()
        };
        let handles: Vec<_> = (1..=count).map_while(spawn).collect();
        shared.threads.get_or_init(|| handles.iter().map(|handle| handle.thread().clone()).collect());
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
        self.shared.started.load(Acquire) == self.count()
    }

    /// As [`Executor::run`](super::Executor::run), with index 0 on the calling thread.
    pub fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        self.shared.run(threads.min(self.count() + 1), work);
    }
}

/// The indices that this one wakes in a call of so many threads.
fn children(index: usize, threads: usize) -> Range<usize> {
    FAN_OUT * index + 1..threads.min(FAN_OUT * (index + 1) + 1)
}

impl Shared {
    fn new(workers: usize) -> Self {
        Self {
            call: CacheAligned::default(),
            caller: CacheAligned::default(),
            mailboxes: (1..workers).map(|_| CacheAligned::default()).collect(),
            threads: OnceLock::new(),
            started: AtomicUsize::new(0),
        }
    }

    fn mailbox(&self, index: usize) -> &Mailbox {
        if index == 1 { &self.call.0.first_mailbox } else { &self.mailboxes[index - 2].0 }
    }

    /// There must be a mailbox for each index from 1 up to `threads`.
    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let (call, caller) = (&self.call.0, &self.caller.0);
        if threads <= 1 || caller.busy.swap(true, Acquire) {
            return work(0);
        }
        let serial = caller.serial.load(Relaxed).wrapping_add(SERIAL);
        caller.serial.store(serial, Relaxed);
        let ticket = serial | threads;
        // SAFETY: holding `busy`, this thread alone opens calls, and the last one is closed and empty. The lifetime
        // is erased only until `close` below, which no panic can skip and after which no worker has the reference.
        unsafe { *call.work.get() = Some(core::mem::transmute::<&(dyn Fn(usize) + Sync), *const Work>(work)) };
        call.open.store(ticket, Release);
        children(0, threads).for_each(|child| self.post(child, ticket));

        let own_panic = catch_unwind(AssertUnwindSafe(|| work(0))).err();
        let worker_panics = self.close(threads);
        // The other payloads are dropped before unwinding starts, when a panic of theirs would abort.
        let first = own_panic.into_iter().chain(worker_panics).next();
        if let Some(payload) = first {
            resume_unwind(payload);
        }
    }

    /// Shuts out workers that have not entered, waits for those that have, and frees the pool.
    fn close(&self, threads: usize) -> Vec<Payload> {
        // A worker sets its flag and then reads `open`, and this does the reverse. Both are sequentially consistent,
        // so either the worker sees that the call is closed, or this sees the worker.
        self.call.0.open.store(NO_CALL, SeqCst);
        for index in 1..threads {
            let inside = &self.mailbox(index).inside;
            wait_until(|| !inside.load(SeqCst), thread::yield_now);
        }
        let caller = &self.caller.0;
        let panics = core::mem::take(&mut *caller.panics.lock().unwrap_or_else(PoisonError::into_inner));
        caller.busy.store(false, Release);
        panics
    }

    /// Delivers a ticket that no other can be newer than.
    fn post(&self, index: usize, ticket: usize) {
        self.mailbox(index).ticket.store(ticket, Release);
        self.unpark(index);
    }

    /// Delivers a ticket unless it is there already or its call has closed, so a late worker never overwrites a newer one.
    fn forward(&self, index: usize, ticket: usize) {
        let replace = |held| (held != ticket && self.call.0.open.load(Relaxed) == ticket).then_some(ticket);
        if self.mailbox(index).ticket.fetch_update(Release, Acquire, replace).is_ok() {
            self.unpark(index);
        }
    }

    /// It makes a system call only if the worker is asleep.
    fn unpark(&self, index: usize) {
        #[cfg(test)]
        tests::UNPARKED.with_borrow_mut(|unparked| unparked.push(index));
        if let Some(threads) = self.threads.get() {
            threads[index - 1].unpark();
        }
    }

    fn serve(&self, index: usize) {
        let (mailbox, mut ticket) = (self.mailbox(index), NO_CALL);
        loop {
            wait_until(|| mailbox.ticket.load(Relaxed) != ticket, thread::park);
            ticket = mailbox.ticket.load(Acquire);
            if ticket == QUIT {
                return;
            }
            // This comes before entering, so that the caller never waits for a worker that is only waking others.
            self.wake_others(index, ticket);
            self.take_part(index, ticket);
        }
    }

    /// Wakes a worker's children, and the next index too. So each worker has two wakers, and the children of one that
    /// is descheduled are still reached, from the side.
    fn wake_others(&self, index: usize, ticket: usize) {
        let threads = ticket & THREADS;
        let next = Some(index + 1).filter(|&next| next < threads);
        children(index, threads).chain(next).for_each(|other| self.forward(other, ticket));
    }

    fn take_part(&self, index: usize, ticket: usize) {
        let (call, inside) = (&self.call.0, &self.mailbox(index).inside);
        // A worker that is plainly late keeps its flag down, where it could hold up a later call.
        if call.open.load(Relaxed) != ticket {
            return;
        }
        inside.store(true, SeqCst);
        if call.open.load(SeqCst) == ticket
            // SAFETY: the call was open after the flag was set, and a ticket goes only to the workers whose flags its
            // caller waits for. So the caller neither rewrites the work nor returns.
            && let Some(work) = unsafe { (*call.work.get()).map(|work| &*work) }
            && let Err(payload) = catch_unwind(AssertUnwindSafe(|| work(index)))
        {
            self.caller.0.panics.lock().unwrap_or_else(PoisonError::into_inner).push(payload);
        }
        inside.store(false, Release);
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
        (1..=self.count()).for_each(|index| self.shared.post(index, QUIT));
        // One that has yet to start may never do so, and is detached instead.
        if self.have_started() {
            // Workers catch the panics of their work, so there is none to pass on.
            self.handles.drain(..).for_each(|worker| drop(worker.join()));
        }
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;
    use core::cell::RefCell;

    use super::*;

    std::thread_local! {
        /// The workers that this thread has unparked.
        pub(super) static UNPARKED: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
    }

    fn held(shared: &Shared, index: usize) -> usize {
        shared.mailbox(index).ticket.load(Relaxed)
    }

    /// Runs a call whose workers have no threads. The caller plays each one that gets the ticket and is not late, and
    /// returns the indices that did work.
    fn play(shared: &Shared, threads: usize, late: &[usize]) -> Vec<usize> {
        let worked = Mutex::new(Vec::new());
        shared.run(threads, &|index| {
            worked.lock().unwrap().push(index);
            if index == 0 {
                let ticket = shared.call.0.open.load(Relaxed);
                // Tickets only travel to higher indices, so one pass is enough.
                for worker in (1..threads).filter(|worker| !late.contains(worker) && held(shared, *worker) == ticket) {
                    shared.wake_others(worker, ticket);
                    shared.take_part(worker, ticket);
                }
            }
        });
        worked.into_inner().unwrap()
    }

    #[test]
    fn the_caller_wakes_only_its_children_and_waits_for_none() {
        let shared = Shared::new(255);
        for (threads, woken) in [(1, &[][..]), (2, &[1]), (4, &[1, 2, 3]), (64, &[1, 2, 3, 4]), (256, &[1, 2, 3, 4])] {
            shared.run(threads, &|_| ());
            assert_eq!(UNPARKED.take(), woken);
        }
    }

    #[test]
    fn a_call_wakes_each_worker_that_it_needs_once_and_no_other() {
        let shared = Shared::new(99);
        for threads in 1..=100 {
            assert_eq!(play(&shared, threads, &[]), Vec::from_iter(0..threads));
            let mut woken = UNPARKED.take();
            woken.sort_unstable();
            assert_eq!(woken, Vec::from_iter(1..threads));
            assert!((threads..100).all(|index| held(&shared, index) == NO_CALL));
        }
    }

    #[test]
    fn a_late_worker_keeps_no_other_from_a_call() {
        let shared = Shared::new(63);
        for late in (1..64).map(|late| vec![late]).chain([vec![1, 2, 3]]) {
            assert_eq!(play(&shared, 64, &late), Vec::from_iter((0..64).filter(|index| !late.contains(index))));
        }
    }

    #[test]
    fn a_worker_with_an_old_ticket_neither_wakes_others_nor_works() {
        let shared = Shared::new(63);
        shared.run(64, &|_| ());
        let old = held(&shared, 1);
        let arrive = || {
            UNPARKED.take();
            shared.wake_others(1, old);
            shared.take_part(1, old);
            assert_eq!(UNPARKED.take(), []);
        };
        arrive();
        shared.run(64, &|index| {
            assert_eq!(index, 0);
            let new = held(&shared, 1);
            shared.wake_others(1, new);
            arrive();
            assert!(children(1, 64).all(|child| held(&shared, child) == new));
        });
    }

    #[test]
    fn serial_numbers_may_wrap() {
        let shared = Shared::new(7);
        shared.caller.0.serial.store(!THREADS - SERIAL, Relaxed);
        (0..4).for_each(|_| assert_eq!(play(&shared, 8, &[]).len(), 8));
    }

    #[test]
    #[cfg_attr(target_family = "wasm", ignore = "needs threads")]
    fn many_more_workers_than_cpus_each_keep_their_index() {
        let workers = Workers::start(64, |_| ());
        let mut most = 0;
        for threads in [2, 7, 3, 22, 65, 2, 64, 65] {
            let arrived = AtomicUsize::new(0);
            workers.run(threads, &|index| {
                assert!(index == 0 || thread::current().id() == workers.handles[index - 1].thread().id());
                arrived.fetch_add(1, Relaxed);
                wait_until(|| arrived.load(Relaxed) >= threads, thread::yield_now);
            });
            assert_eq!((arrived.into_inner(), UNPARKED.take().len()), (threads, FAN_OUT.min(threads - 1)));
            most = most.max(threads);
            assert!((most..=64).all(|index| held(&workers.shared, index) == NO_CALL));
        }
    }

    #[test]
    #[cfg_attr(target_family = "wasm", ignore = "needs threads")]
    fn no_work_runs_twice_or_after_its_call() {
        let (workers, current) = (Workers::start(20, |_| ()), AtomicUsize::new(0));
        for round in 1..=2000 {
            let (threads, worked) = (2 + round * 7 % 20, AtomicUsize::new(0));
            current.store(round, Relaxed);
            workers.run(threads, &|index| {
                if (round + index) % 16 == 0 {
                    thread::yield_now();
                }
                assert!(index < threads && worked.fetch_or(1 << index, Relaxed) >> index & 1 == 0);
                assert_eq!(current.load(Relaxed), round);
            });
        }
    }
}
