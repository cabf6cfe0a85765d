//! How busy the products of a Llama-8B layer would keep 64 threads: `cargo bench --bench scaling`.
//!
//! It is a simulation. Each task is timed on one core, and the scheduler's rule is then replayed on those times.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::time::Instant;

use millstone::{Executor, Format, Grouped, MatMut, MatRef, PackedWeights, Precision, Product, Projection, Result};

const THREADS: usize = 64;
/// The assumed microseconds of one fork and join among threads that spin.
const FORK_JOIN: f64 = 2.0;
/// Other assumptions, which show how much a figure owes to that one.
const OTHER_FORK_JOINS: [f64; 2] = [0.0, 5.0];

/// Each step's name, its depth, and the features of its matrices.
const LAYER: [(&str, usize, &[usize]); 4] = [
    ("Q, K, V", 4096, &[4096, 1024, 1024]),
    ("output", 4096, &[4096]),
    ("gate, up", 4096, &[14336, 14336]),
    ("down", 14336, &[4096]),
];

fn microseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e6
}

/// One parallel call.
struct Fork {
    threads: usize,
    /// The least time of each task, when the thread that owns it runs it.
    tasks: Vec<f64>,
    /// The least that they took together in one round.
    total: f64,
}

impl Fork {
    /// The tasks that the scheduler gives a thread as its own.
    fn range(&self, thread: usize) -> std::ops::Range<usize> {
        let (each, odd) = (self.tasks.len() / self.threads, self.tasks.len() % self.threads);
        thread * each + thread.min(odd)..(thread + 1) * each + (thread + 1).min(odd)
    }

    /// What it costs to start on a thread's range with nothing in scratch: its first task's excess over its second.
    fn cold_start(&self, thread: usize) -> f64 {
        if let [first, second, ..] = self.tasks[self.range(thread)] { (first - second).max(0.0) } else { 0.0 }
    }

    /// Replays the scheduler: a thread does its own range from the start, and then steals from the ends of the ranges
    /// that follow. Gives the time spent in tasks, and that at which the last one ends.
    fn replay(&self) -> [f64; 2] {
        let mut left: Vec<_> = (0..self.threads).map(|thread| self.range(thread)).collect();
        let (mut clocks, mut victims) = (vec![0.0f64; self.threads], Vec::from_iter(0..self.threads));
        loop {
            let thread = (0..self.threads).min_by(|&a, &b| clocks[a].total_cmp(&clocks[b])).expect("it has threads");
            let mut order = (thread..thread + self.threads).map(|victim| victim % self.threads);
            let Some(victim) = order.find(|&victim| !left[victim].is_empty()) else {
                return [clocks.iter().sum(), clocks.into_iter().fold(0.0, f64::max)];
            };
            let task = if victim == thread { left[victim].next() } else { left[victim].next_back() };
            clocks[thread] += self.tasks[task.expect("the range is not empty")];
            if std::mem::replace(&mut victims[thread], victim) != victim {
                clocks[thread] += self.cold_start(victim);
            }
        }
    }
}

/// An executor that claims many threads, and runs them one after another on the calling one.
///
/// A worker would steal all that the others have not begun, and so do once the staging that each of them repeats. The
/// first round therefore only counts the tasks. In later ones, each worker is unwound at the end of its own range.
#[derive(Default)]
struct Profiler(Mutex<Profile>);

#[derive(Default)]
struct Profile {
    forks: Vec<Fork>,
    /// The fork and the task that come next in this round.
    fork: usize,
    task: usize,
    /// Where the running worker's own range ends. Absent while tasks are counted.
    end: Option<usize>,
    /// The time that the tasks of this fork have taken so far.
    spent: f64,
    /// The time that this round has spent in forks.
    forked: f64,
}

/// The payload that ends a worker's turn.
struct EndOfRange;

impl Profiler {
    fn with<R>(&self, work: impl FnOnce(&mut Profile) -> R) -> R {
        work(&mut self.0.lock().unwrap())
    }

    /// Runs one round of a step. Gives the time that the caller spent outside forks.
    fn round(&self, step: impl FnOnce()) -> f64 {
        self.with(|profile| (profile.fork, profile.forked) = (0, 0.0));
        microseconds(step) - self.with(|profile| profile.forked)
    }

    fn take_turns(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        if self.with(|profile| profile.fork == profile.forks.len()) {
            self.with(|profile| profile.forks.push(Fork { threads, tasks: Vec::new(), total: f64::INFINITY }));
            return work(0);
        }
        self.with(|profile| profile.spent = 0.0);
        for thread in 0..threads {
            self.with(|profile| {
                let range = profile.forks[profile.fork].range(thread);
                (profile.task, profile.end) = (range.start, Some(range.end));
            });
            let payload = catch_unwind(AssertUnwindSafe(|| work(thread))).expect_err("a worker ran out of tasks");
            if !payload.is::<EndOfRange>() {
                resume_unwind(payload);
            }
        }
        self.with(|Profile { forks, fork, spent, .. }| forks[*fork].total = forks[*fork].total.min(*spent));
    }
}

impl Executor for Profiler {
    fn threads(&self) -> usize {
        THREADS
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        let time = microseconds(|| self.take_turns(threads, work));
        self.with(|profile| {
            (profile.fork, profile.end, profile.forked) = (profile.fork + 1, None, profile.forked + time)
        });
    }

    fn around_task(&self, task: &mut dyn FnMut()) {
        let time = microseconds(task);
        let is_last = self.with(|profile| {
            let tasks = &mut profile.forks[profile.fork].tasks;
            match profile.end {
                None => tasks.push(f64::INFINITY),
                Some(_) => tasks[profile.task] = tasks[profile.task].min(time),
            }
            (profile.task, profile.spent) = (profile.task + 1, profile.spent + time);
            profile.end == Some(profile.task)
        });
        if is_last {
            resume_unwind(Box::new(EndOfRange));
        }
    }
}

/// One thread, for the time to compare with.
struct Alone;

impl Executor for Alone {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        (0..threads).for_each(work);
    }
}

/// The counts and the microseconds of some steps.
#[derive(Default)]
struct Totals {
    forks: usize,
    tasks: usize,
    alone: f64,
    serial: f64,
    busy: f64,
    parallel: f64,
}

impl Totals {
    fn add(&mut self, alone: f64, serial: f64, forks: &[Fork]) {
        (self.alone, self.serial, self.forks) = (self.alone + alone, self.serial + serial, self.forks + forks.len());
        // A sum of least times is less than any real run takes. So that it flatters no speed-up, the tasks are stretched
        // to the time of their best round, and to no less than one thread takes.
        let least: f64 = forks.iter().flat_map(|fork| &fork.tasks).sum();
        let stretch = forks.iter().map(|fork| fork.total).sum::<f64>().max(alone - serial) / least;
        for fork in forks {
            let [busy, end] = fork.replay().map(|time| time * stretch);
            (self.tasks, self.busy, self.parallel) =
                (self.tasks + fork.tasks.len(), self.busy + busy, self.parallel + end);
        }
    }

    fn print(&self, name: &str) {
        let Self { forks, tasks, alone, serial, busy, parallel } = *self;
        let wall = |fork_join: f64| serial + parallel + forks as f64 * fork_join;
        let share = |fork_join| 100.0 * (busy + serial) / (THREADS as f64 * wall(fork_join));
        let (time, [low, high]) = (wall(FORK_JOIN), OTHER_FORK_JOINS.map(share));
        let balance = 100.0 * busy / (THREADS as f64 * parallel);
        print!("{name:10}{forks:6}{tasks:7}{alone:10.0}{time:12.1}{serial:8.1}{balance:8.1}%");
        println!("{:9.1}x{:7.1}%{low:9.1}%{high:9.1}%", alone / time, share(FORK_JOIN));
    }
}

/// Every byte is the same, which makes each `f16` scale a normal number. Speed does not depend on the quants.
fn weights(format: Format, features: usize, depth: usize) -> Result<PackedWeights> {
    PackedWeights::from_bytes(format, &vec![0x21; features * format.row_bytes(depth)?], features, depth)
}

fn multiply(executor: &dyn Executor, x: &[f32], tokens: usize, weights: &[PackedWeights], y: &mut [f32]) -> Result<()> {
    let (x, mut rest) = (MatRef::row_major(&x[..tokens * weights[0].depth()], tokens, weights[0].depth())?, y);
    let mut output = |weights: &PackedWeights| {
        let own = rest.split_off_mut(..tokens * weights.features()).expect("the outputs fit");
        MatMut::row_major(own, tokens, weights.features())
    };
    let group = Grouped::new().precision(Precision::Fast).executor(executor);
    match weights {
        [a] => Product::<f32>::new().precision(Precision::Fast).executor(executor).linear(x, a, output(a)?),
        [a, b] => group.linear(x, [Projection::new(a, output(a)?), Projection::new(b, output(b)?)]),
        [a, b, c] => group.linear(
            x,
            [Projection::new(a, output(a)?), Projection::new(b, output(b)?), Projection::new(c, output(c)?)],
        ),
        _ => unreachable!("a step has up to three matrices"),
    }
}

fn simulate(layer: &[Vec<PackedWeights>], tokens: usize, rounds: usize) {
    let x: Vec<_> = (0..tokens * 14336).map(|index| (index % 251) as f32 / 125.0 - 1.0).collect();
    let mut y = vec![0.0; tokens * 2 * 14336];
    let mut run = |executor: &dyn Executor, step: usize| multiply(executor, &x, tokens, &layer[step], &mut y).unwrap();
    let profilers = LAYER.map(|_| Profiler::default());
    let (mut alone, mut serial) = ([f64::INFINITY; LAYER.len()], [f64::INFINITY; LAYER.len()]);
    // Each round goes through the whole layer, so that no step finds its weights in a cache.
    for _ in 0..rounds {
        for (step, least) in alone.iter_mut().enumerate() {
            *least = least.min(microseconds(|| run(&Alone, step)));
        }
        for (step, profiler) in profilers.iter().enumerate() {
            serial[step] = serial[step].min(profiler.round(|| run(profiler, step)));
        }
    }

    let [low, high] = OTHER_FORK_JOINS.map(|time| format!("at {time} us"));
    println!("\n{}, n = {tokens}", layer[0][0].layout().format);
    println!(
        "step       forks  tasks  1 thread{THREADS:4} threads  serial  balance  speed-up    busy{low:>10}{high:>10}"
    );
    let mut whole = Totals::default();
    for (step, profiler) in profilers.iter().enumerate() {
        let mut own = Totals::default();
        for totals in [&mut own, &mut whole] {
            profiler.with(|profile| totals.add(alone[step], serial[step], &profile.forks));
        }
        own.print(LAYER[step].0);
    }
    whole.print("layer");
}

fn main() -> Result<()> {
    println!("SIMULATED: {THREADS} threads, replayed from the times of tasks on one core. Times are in microseconds.");
    println!("Memory bandwidth and traffic between cores are not modelled.");
    println!("Balance is the busy share within forks. Busy also counts the caller's serial time, forks and joins.");
    println!("A fork and join is assumed to take {FORK_JOIN} us. The last columns give the busy share at other costs.");
    for format in [Format::Q4_K, Format::Q4_0] {
        let step = |&(_, depth, all): &(_, _, &[usize])| all.iter().map(|&m| weights(format, m, depth)).collect();
        let layer = LAYER.iter().map(step).collect::<Result<Vec<Vec<_>>>>()?;
        simulate(&layer, 1, 100);
        simulate(&layer, 512, 8);
    }
    Ok(())
}
