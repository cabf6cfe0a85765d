//! Every operator that shares its work, on executors that are right and wrong. Under ThreadSanitizer these also show
//! that tasks are handed out, and results handed back, without a race.

use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use millstone::*;

use crate::calls::noise;

type Work<'a> = &'a (dyn Fn(usize) + Sync);

/// Its answer to how many threads it has changes from one question to the next.
struct Fickle {
    questions: AtomicUsize,
    calls: AtomicUsize,
    run: fn(usize, Work),
}

impl Fickle {
    fn new(run: fn(usize, Work)) -> Self {
        Self { questions: AtomicUsize::new(0), calls: AtomicUsize::new(0), run }
    }
}

impl Executor for Fickle {
    fn threads(&self) -> usize {
        [3, usize::MAX, 2, 5][self.questions.fetch_add(1, Relaxed) % 4]
    }

    fn run(&self, threads: usize, work: Work) {
        self.calls.fetch_add(1, Relaxed);
        (self.run)(threads, work);
    }
}

/// Each index is offered to two threads at once, and some that are out of range too.
fn stampede(threads: usize, work: Work) {
    thread::scope(|scope| (0..2 * threads.min(3) + 2).for_each(|index| drop(scope.spawn(move || work(index / 2)))));
}

/// Two threads, with its own idea of what to do around a task. It swallows their panics.
struct Meddler {
    tasks: AtomicUsize,
    around_task: fn(&mut dyn FnMut()),
}

impl Meddler {
    fn new(around_task: fn(&mut dyn FnMut())) -> Self {
        Self { tasks: AtomicUsize::new(0), around_task }
    }
}

impl Executor for Meddler {
    fn threads(&self) -> usize {
        2
    }

    fn run(&self, threads: usize, work: Work) {
        (0..threads).for_each(|index| drop(catch_unwind(AssertUnwindSafe(|| work(index)))));
    }

    fn around_task(&self, task: &mut dyn FnMut()) {
        self.tasks.fetch_add(1, Relaxed);
        (self.around_task)(task);
    }
}

fn values(len: usize) -> Vec<f32> {
    noise(len as u64).take(len).map(|bits| bits as i32 as f32 / 2f32.powi(31)).collect()
}

/// Work that repays several threads. It fills the start of an output of [`OUTPUTS`].
type Operator = fn(&dyn Executor, &mut [f32]) -> Result<()>;
const OUTPUTS: usize = 1 << 16;

const OPERATORS: &[Operator] = &[
    |threads, y| {
        let (a, b) = (values(24 * 1100), values(1100 * 48));
        let (a, b) = (MatRef::col_major(&a, 24, 1100)?, MatRef::col_major(&b, 1100, 48)?);
        Product::new().beta(1.0).executor(threads).matmul(a, b, MatMut::row_major(y, 24, 48)?)
    },
    |threads, y| {
        let (weights, x, (y, z)) = (expert(0)?, values(64 * 64), y.split_at_mut(OUTPUTS / 2));
        let [y, z] = [y, z].map(|y| MatMut::row_major(y, 64, 128).map(|y| Projection::new(&weights, y)));
        Grouped::new().executor(threads).linear(MatRef::col_major(&x, 64, 64)?, [y?, z?])
    },
    |threads, y| {
        let (experts, x, chosen) = ([expert(0)?, expert(1)?], values(64 * 64), [0, 1, 1, 1].repeat(32));
        let sums = Projection::experts(&experts, MatMut::row_major(y, 64, 128)?);
        Grouped::new().executor(threads).routed(MatRef::col_major(&x, 64, 64)?, Routes::new(&chosen, 2), [sums])
    },
    #[cfg(feature = "routines")]
    |threads, y| Routines::new().executor(threads).softmax((&values(40_000), MatMut::col_major(y, 200, 200)?)),
    #[cfg(feature = "routines")]
    |threads, y| {
        let quantized = Routines::new().executor(threads).quantize_dynamic((&values(40_000), &mut vec![0u8; 40_000]));
        quantized.map(|(scale, _)| y[0] = scale)
    },
    #[cfg(feature = "attention")]
    |threads, y| attend(threads, y, 1, 2048),
    #[cfg(feature = "attention")]
    |threads, y| attend(threads, y, 100, 100),
    #[cfg(feature = "convolution")]
    |threads, y| convolve(threads, y, Filters::new, [32, 32, 3, 3], 8),
    #[cfg(feature = "convolution")]
    |threads, y| convolve(threads, y, Filters::winograd, [80, 16, 3, 3], 18),
    #[cfg(feature = "convolution")]
    |threads, y| convolve(threads, y, Filters::new, [32, 1, 5, 5], 24),
];

fn expert(first: usize) -> Result<PackedWeights> {
    PackedWeights::new(MatRef::row_major(&values(129 * 64)[first..], 128, 64)?)
}

#[cfg(feature = "attention")]
fn attend(threads: &dyn Executor, y: &mut [f32], tokens: usize, length: usize) -> Result<()> {
    let (queries, cache) = (values(tokens * 32), values(length * 32));
    let (queries, cache) = (TensorRef::new(&queries, &[tokens, 32])?, TensorRef::new(&cache, &[length, 32])?);
    Attention::new().executor(threads).run(queries, cache, cache, TensorMut::new(y, &[tokens, 32])?)
}

#[cfg(feature = "convolution")]
fn convolve(
    threads: &dyn Executor,
    y: &mut [f32],
    pack: fn(TensorRef<f32>, usize, Window) -> Result<Filters>,
    dims @ [outputs, inputs, ..]: [usize; 4],
    side: usize,
) -> Result<()> {
    let (groups, weights) = (if inputs == 1 { outputs } else { 1 }, values(dims.iter().product()));
    let filters = pack(TensorRef::new(&weights, &dims)?, groups, Window::new(Channels::First))?;
    let (x, dims) = (values(2 * groups * inputs * side * side), [2, groups * inputs, side, side]);
    let y = TensorMut::new(y, &filters.output_dims(&dims)?)?;
    Product::new().executor(threads).convolve(TensorRef::new(&x, &dims)?, &filters, y)
}

fn outputs(operator: Operator, executor: &dyn Executor) -> Vec<f32> {
    let mut y = vec![1.0; OUTPUTS];
    operator(executor, &mut y).unwrap();
    y
}

#[test]
fn no_executor_changes_a_bit() {
    let lies: [fn(usize, Work); 3] = [
        |_, _| (),
        stampede,
        // Another call on this thread, while its scratch is in use.
        |threads, work| {
            outputs(OPERATORS[1], &Pool::with_threads(1));
            work(threads - 1);
        },
    ];
    let pool = Pool::with_threads(4);
    for (index, &operator) in OPERATORS.iter().enumerate() {
        let alone = outputs(operator, &Pool::with_threads(1));
        assert!(outputs(operator, &pool) == alone, "operator {index} on a pool");
        for executor in lies.map(Fickle::new) {
            assert!(outputs(operator, &executor) == alone, "operator {index}");
            assert!(executor.calls.into_inner() > 0, "operator {index} is too small to be shared");
        }
    }
}

/// The first operator adds to its output, so a task that ran twice shows as well as one that never ran.
#[test]
fn a_task_runs_once_however_often_the_executor_calls_it() {
    let hooks: [fn(&mut dyn FnMut()); 2] = [|_| (), |task| (0..2).for_each(|_| task())];
    for (index, &operator) in OPERATORS.iter().enumerate() {
        let alone = outputs(operator, &Pool::with_threads(1));
        for executor in hooks.map(Meddler::new) {
            assert!(outputs(operator, &executor) == alone, "operator {index}");
            assert!(executor.tasks.into_inner() > 1, "operator {index} is too small to be shared");
        }
    }
}

#[test]
fn a_call_does_not_go_on_without_the_tasks_that_a_swallowed_panic_skipped() {
    for (index, &operator) in OPERATORS.iter().enumerate() {
        let payload = catch_unwind(|| outputs(operator, &Meddler::new(|_| panic_any(())))).unwrap_err();
        let message = payload.downcast_ref::<String>();
        assert!(message.is_some_and(|message| message.contains("caught a panic")), "operator {index}");
    }
}

#[test]
fn a_panic_before_or_after_the_work_spoils_no_later_call() {
    let failures: [fn(usize, Work); 2] = [
        |_, _| panic_any(()),
        |threads, work| {
            stampede(threads, work);
            panic_any(())
        },
    ];
    for (&operator, failure) in OPERATORS.iter().zip(failures.into_iter().cycle()) {
        let before = outputs(operator, &Fickle::new(|_, _| ()));
        assert!(catch_unwind(|| outputs(operator, &Fickle::new(failure))).unwrap_err().is::<()>());
        assert!(outputs(operator, &Fickle::new(stampede)) == before);
    }
}

/// The work lives on a stack frame that ends at once, and nothing but the pool orders its reads and writes.
#[test]
fn a_pool_hands_work_over_and_back_whoever_else_calls() {
    let pool = Pool::with_threads(3);
    let call = |round: usize| {
        let (input, results) = (Box::new(round), [const { AtomicUsize::new(0) }; 3]);
        pool.run(2 + round % 2, &|index| {
            thread::yield_now();
            results[index].store(*input + 1, Relaxed);
        });
        let [first, others @ ..] = results.map(AtomicUsize::into_inner);
        assert!(first == round + 1 && others.iter().all(|&result| result == 0 || result == first));
        if round.is_multiple_of(100) {
            // Long enough for the workers to fall asleep.
            thread::sleep(Duration::from_millis(1));
        }
    };
    (0..300).for_each(call);
    thread::scope(|scope| (0..2).for_each(|_| drop(scope.spawn(|| (0..300).for_each(call)))));
}

#[test]
fn a_payload_that_panics_as_it_is_dropped_leaves_the_pool_whole() {
    struct Grenade;
    impl Drop for Grenade {
        fn drop(&mut self) {
            panic_any(());
        }
    }
    let (pool, arrived) = (Pool::with_threads(3), AtomicUsize::new(0));
    let last = pool.threads() - 1;
    let everyone = |round: usize| {
        arrived.fetch_add(1, Relaxed);
        while arrived.load(Relaxed) < round * pool.threads() {
            thread::yield_now();
        }
    };
    let fail = |index: usize| {
        everyone(1);
        if index == last && last > 0 { panic_any(Grenade) } else { panic_any(()) }
    };
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(last + 1, &fail))).unwrap_err().is::<()>());
    pool.run(last + 1, &|_| everyone(2));
}
