//! The threads that a back end runs on.

use std::ffi::{c_int, c_uint};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use millstone::{Executor, Pool};

use crate::guarded;
use crate::host::loaded_function;

/// A back end's threads. Each set is started when it is first needed.
#[derive(Default)]
pub struct Threads {
    asked: usize,
    pool: Option<Pool>,
    team: Option<Team>,
}

impl Threads {
    /// At most so many threads, for a whole graph or for a part of one.
    ///
    /// ggml runs the other parts on OpenMP's threads, if it was built so. Those then spin for milliseconds, and would take
    /// the cores of any others, so we use them too. A whole graph runs on a pool of our own, which forks sooner.
    pub fn executor(&mut self, threads: usize, is_whole_graph: bool) -> &dyn Executor {
        if self.asked != threads {
            *self = Self { asked: threads, ..Self::default() };
        }
        match OPEN_MP.as_ref().filter(|_| !is_whole_graph) {
            Some(runtime) => self.team.get_or_insert_with(|| Team {
                runtime,
                threads: threads.min(std::thread::available_parallelism().map_or(1, usize::from)),
            }),
            None => self.pool.get_or_insert_with(|| Pool::with_threads(threads)),
        }
    }
}

/// GCC's entry points, which LLVM's and Intel's runtimes have too.
struct OpenMp {
    parallel: unsafe extern "C" fn(extern "C" fn(&Region<'_>), &Region<'_>, c_uint, c_uint),
    thread_number: unsafe extern "C" fn() -> c_int,
}

static OPEN_MP: LazyLock<Option<OpenMp>> = LazyLock::new(|| {
    let libraries = ["libgomp.so.1", "libomp.so", "libomp.so.5"];
    // SAFETY: those are their signatures.
    unsafe {
        let parallel = loaded_function(&libraries, "GOMP_parallel")?;
        Some(OpenMp { parallel, thread_number: loaded_function(&libraries, "omp_get_thread_num")? })
    }
});

struct Team {
    runtime: &'static OpenMp,
    threads: usize,
}

struct Region<'a> {
    runtime: &'static OpenMp,
    needed: usize,
    work: &'a (dyn Fn(usize) + Sync),
    has_panicked: AtomicBool,
}

extern "C" fn run_region(region: &Region<'_>) {
    // SAFETY: any thread may ask.
    let index = unsafe { (region.runtime.thread_number)() } as usize;
    let finishes = || {
        (region.work)(index);
        true
    };
    if index < region.needed && !guarded(false, finishes) {
        region.has_panicked.store(true, Ordering::Relaxed);
    }
}

impl Executor for Team {
    fn threads(&self) -> usize {
        self.threads
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        if threads <= 1 {
            return work(0);
        }
        let region = Region { runtime: self.runtime, needed: threads, work, has_panicked: AtomicBool::new(false) };
        // The whole team starts even if fewer are needed, because libgomp ends the threads that a region leaves out.
        // SAFETY: the region outlives the call, which returns when all threads have.
        unsafe { (self.runtime.parallel)(run_region, &region, self.threads as c_uint, 0) };
        assert!(!region.has_panicked.into_inner(), "a task has panicked");
    }
}
