//! Threads: the ready pool, rayon, and hosts' executors, even those that break their contract.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use millstone::{Executor, Pool};

use crate::support::case::{Api, Case, Values};
use crate::support::{Spawner, engine, report_skipped, sample};

/// Checks a product that is worth several threads. With beta 1, a task done twice or never shows.
fn check_on(executor: &dyn Executor) {
    static CASE: LazyLock<(Case, Vec<f64>)> = LazyLock::new(|| {
        let case = Case { beta: 1.0, ..Case::new(200, 200, 40) };
        (case.clone(), case.expected(Values::EXACT))
    });
    let (case, expected) = &*CASE;
    case.assert_same(&case.run(engine(), Some(executor), Values::EXACT), expected, "");
}

#[test]
fn beta_is_applied_once_by_any_number_of_workers() {
    let sweep = [64, 1, 2, 3, 5, 16, 33].into_iter().flat_map(|workers| [16, 24, 200].map(|m| (workers, m)));
    for (workers, m) in sample(sweep) {
        for (api, k, n) in [(Api::Packed, 300, 60_000 / m), (Api::Matmul, 600_000 / m, 1)] {
            let spawner = Spawner::new(workers);
            Case { api, beta: 1.0, ..Case::new(m, k, n) }.check(engine(), Some(&spawner));
            assert!(workers == 1 || n == 1 || spawner.most_used() > 1);
        }
    }
}

#[test]
fn small_products_stay_on_the_calling_thread() {
    let spawner = Spawner::new(8);
    for api in [Api::Matmul, Api::Planned, Api::Packed] {
        Case { api, ..Case::new(10, 10, 10) }.check(engine(), Some(&spawner));
    }
    assert_eq!(spawner.most_used(), 1);
}

type Work<'a> = &'a (dyn Fn(usize) + Sync);

struct Liar {
    threads: usize,
    run: fn(usize, Work),
    calls: AtomicUsize,
}

impl Executor for Liar {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, threads: usize, work: Work) {
        self.calls.fetch_add(1, SeqCst);
        (self.run)(threads, work);
    }
}

fn liar(threads: usize, run: fn(usize, Work)) -> Liar {
    Liar { threads, run, calls: AtomicUsize::new(0) }
}

#[test]
fn executors_that_lie_cannot_change_a_result() {
    let lies: [fn(usize, Work); 6] = [
        |_, _| (),
        |threads, work| work(threads - 1),
        |threads, work| (0..threads).chain(0..threads).for_each(work),
        |threads, work| [threads, threads + 1, usize::MAX].into_iter().for_each(work),
        |_, work| Spawner::new(3).run(3, &|_| work(1)),
        |threads, work| Spawner::new(2 * threads).run(2 * threads, &|index| work(index / 2)),
    ];
    for lie in lies {
        let liar = liar(4, lie);
        check_on(&liar);
        assert_eq!(liar.calls.into_inner(), 1);
    }
    for threads in [0, usize::MAX] {
        check_on(&liar(threads, |threads, work| (0..threads).for_each(work)));
    }
}

#[test]
fn an_executor_may_run_another_product_on_the_calling_thread() {
    // As work stealing does, while the thread's scratch is taken.
    check_on(&liar(2, |_, work| {
        check_on(&Spawner::new(2));
        work(1);
    }));
}

#[test]
fn a_panic_in_an_executor_reaches_the_caller_and_spoils_nothing() {
    let outcome = catch_unwind(|| check_on(&liar(2, |_, _| panic!("the executor failed"))));
    assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"the executor failed"));
    check_on(&Spawner::new(2));
}

/// Runs `work` on every thread of a pool. The caller waits, since a pool lets in no worker after its caller is done.
fn on_every_thread(pool: &Pool, work: Work) {
    let arrived = AtomicUsize::new(0);
    pool.run(pool.threads(), &|index| {
        arrived.fetch_add(1, SeqCst);
        while arrived.load(SeqCst) < pool.threads() {
            thread::yield_now();
        }
        work(index);
    });
}

#[test]
fn a_pool_has_no_more_threads_than_asked_for_or_allowed() {
    let allowed = thread::available_parallelism().unwrap().get();
    assert_eq!([0, 1, 2].map(|threads| Pool::with_threads(threads).threads()), [1, 1, allowed.min(2)]);
    assert_eq!([Pool::with_threads, Pool::pinned].map(|make| make(usize::MAX).threads()), [allowed; 2]);
    assert_eq!(Pool::pinned(0).threads(), 1);
}

#[test]
fn a_default_pool_has_a_core_for_each_thread() {
    let pool = Pool::new();
    assert_eq!((pool.threads(), pool.threads_per_core(), pool.cpus()), (Pool::default_threads(), 1, &[][..]));
}

#[cfg(target_os = "linux")]
#[test]
fn a_pinned_pool_gives_each_worker_its_own_cpu_and_leaves_the_caller_alone() {
    let affinity = || {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim().to_owned()
    };
    let (before, pool) = (affinity(), Pool::pinned(4));
    assert_eq!(std::collections::BTreeSet::from_iter(pool.cpus()).len(), pool.threads());
    on_every_thread(&pool, &|index| {
        assert_eq!(affinity(), if index == 0 { before.clone() } else { pool.cpus()[index].to_string() });
    });
    check_on(&pool);
}

#[test]
fn a_pool_gives_each_index_to_one_thread_call_after_call() {
    let (pool, calls) = (Pool::with_threads(4), [const { AtomicUsize::new(0) }; 4]);
    for round in 1..=50 {
        if round % 10 == 0 {
            // Long enough for the workers to fall asleep.
            thread::sleep(std::time::Duration::from_millis(2));
        }
        on_every_thread(&pool, &|index| assert_eq!(calls[index].fetch_add(1, SeqCst), round - 1));
        assert!(calls[..pool.threads()].iter().all(|count| count.load(SeqCst) == round));
    }
}

#[test]
fn calls_may_nest_on_one_pool() {
    for pool in [1, 2, 4].map(Pool::with_threads) {
        on_every_thread(&pool, &|_| check_on(&pool));
    }
}

#[test]
fn threads_may_share_one_pool() {
    let pool = Pool::with_threads(4);
    Spawner::new(3).run(3, &|_| sample(0..10).for_each(|_| check_on(&pool)));
}

#[test]
fn a_panic_on_any_thread_of_a_pool_reaches_the_caller_and_the_pool_lives_on() {
    let pool = Pool::with_threads(3);
    if pool.threads() == 1 {
        report_skipped("on one CPU: a panic on a pool's worker");
    }
    for culprit in 0..pool.threads() {
        let work = |index| {
            if index == culprit {
                std::panic::resume_unwind(Box::new(index));
            }
        };
        let payload = catch_unwind(AssertUnwindSafe(|| on_every_thread(&pool, &work))).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&culprit));
        on_every_thread(&pool, &|_| ());
        check_on(&pool);
    }
}

#[cfg(feature = "rayon")]
#[test]
fn rayon_runs_products_from_outside_and_inside_its_loops() {
    use rayon::prelude::*;

    check_on(&millstone::Rayon);
    for threads in [1, 2, 4] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        assert_eq!((pool.threads(), pool.install(|| millstone::Rayon.threads())), (threads, threads));
        check_on(&pool);
        let nested = |item| check_on(if item % 2 == 0 { &pool as &dyn Executor } else { &millstone::Rayon });
        pool.install(|| (0..8).into_par_iter().for_each(nested));
    }
}
