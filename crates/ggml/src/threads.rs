//! The threads that a back end runs on.

use std::ffi::{c_int, c_uint};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use millstone::{Executor, Pool};

use crate::guarded;
use crate::host::loaded_function;

/// At most so many threads: OpenMP's, if the program has loaded it, and otherwise a pool of our own.
///
/// ggml runs the nodes that we leave on OpenMP's threads, which then spin for milliseconds. They would take the cores of
/// any others.
pub fn executor(threads: usize) -> Box<dyn Executor> {
    let threads = threads.clamp(1, std::thread::available_parallelism().map_or(1, usize::from));
    match &*OPEN_MP {
        Some(runtime) => Box::new(Team { runtime, threads }),
        None => Box::new(Pool::with_threads(threads)),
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
    if index < region.needed && guarded(None, || Some((region.work)(index))).is_none() {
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
