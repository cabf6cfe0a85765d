//! Executors on rayon's pools.

use core::ops::Range;

use super::Executor;

/// The rayon pool that the caller is in, or else the global one. A `rayon::ThreadPool` is an executor too.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rayon;

impl Executor for Rayon {
    fn threads(&self) -> usize {
        rayon::current_num_threads()
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        fork(0..threads, work);
    }
}

impl Executor for rayon::ThreadPool {
    fn threads(&self) -> usize {
        self.current_num_threads()
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        self.install(|| fork(0..threads, work));
    }
}

/// Joins, unlike spawns, allocate nothing.
fn fork(mut indices: Range<usize>, work: &(dyn Fn(usize) + Sync)) {
    if indices.len() > 1 {
        let middle = indices.start + indices.len() / 2;
        rayon::join(|| fork(indices.start..middle, work), || fork(middle..indices.end, work));
    } else if let Some(index) = indices.next() {
        work(index);
    }
}
