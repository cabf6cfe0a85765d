//! Pools in the child of a `fork`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use millstone::Pool;

use crate::{Layer, engine, meet_on, started_pool};

/// Runs `work` in a child, which must neither panic nor hang.
#[track_caller]
fn in_child(work: impl FnOnce()) {
    // SAFETY: the child never returns to the caller, and `status` is there to be written.
    unsafe {
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}

/// In a child, which owns its copy of the pool although the parent's code only borrows it.
fn drop_copy(pool: &Pool) {
    // SAFETY: the child exits without touching the pool again.
    drop(unsafe { std::ptr::read(pool) });
}

fn check(pool: &Pool) {
    Layer::new(&engine(), 130, 1100, 14).run(Some(pool), None);
    meet_on(pool, &|| ());
}

pub fn a_child_and_a_grandchild_use_drop_and_replace_a_pool() {
    let pool = started_pool();
    in_child(|| drop_copy(&pool));
    in_child(|| {
        // Its workers may get the ids that the parent's had.
        let own = started_pool();
        drop_copy(&pool);
        check(&own);
    });
    let use_and_drop = || {
        check(&pool);
        drop_copy(&pool);
    };
    in_child(|| {
        in_child(use_and_drop);
        check(&pool);
        in_child(use_and_drop);
        use_and_drop();
    });
    check(&pool);
}

pub fn a_child_uses_a_pool_that_was_in_the_middle_of_a_call() {
    let (pool, is_inside, may_leave) = (started_pool(), AtomicBool::new(false), AtomicBool::new(false));
    let wait_for = |flag: &AtomicBool| {
        while !flag.load(SeqCst) {
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            meet_on(&pool, &|| {
                is_inside.store(true, SeqCst);
                wait_for(&may_leave);
            });
        });
        wait_for(&is_inside);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            in_child(|| {
                check(&pool);
                drop_copy(&pool);
            });
        }));
        may_leave.store(true, SeqCst);
        assert!(outcome.is_ok());
    });
}

pub fn a_child_uses_a_pool_that_has_only_just_started() {
    for _ in 0..100 {
        let pool = Pool::with_threads(4);
        in_child(|| {
            meet_on(&pool, &|| ());
            drop_copy(&pool);
        });
    }
}

pub fn a_child_pins_its_workers_if_its_parent_did() {
    let pool = Pool::pinned(2);
    let cpus = pool.cpus().to_vec();
    let check_pins = || {
        check(&pool);
        assert_eq!(pool.cpus(), cpus);
        let caller = thread::current().id();
        // A thread that is pinned may use just one CPU.
        meet_on(&pool, &|| assert!(thread::current().id() == caller || Pool::pinned(2).cpus() == &cpus[1..]));
    };
    in_child(check_pins);
    in_child(|| {
        // SAFETY: all zeros are an empty set, and the call is given the set's size.
        unsafe {
            let mut own: libc::cpu_set_t = std::mem::zeroed();
            libc::CPU_SET(cpus[0], &mut own);
            assert_eq!(libc::sched_setaffinity(0, size_of_val(&own), &own), 0);
        }
        check_pins();
    });
}
