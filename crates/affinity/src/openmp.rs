//! The CPUs that OpenMP binds threads to.
//!
//! GCC's runtime pins the main thread as soon as it is loaded. From then on only its list of places shows what the
//! process was allowed at its start. It makes the list from those CPUs, unless `GOMP_CPU_AFFINITY` names others.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int, c_void};
use std::mem::transmute;

/// No runtime binds threads unless one of these is set.
const BINDING_VARIABLES: [&str; 4] = ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];
/// How the files of GCC's, LLVM's and Intel's runtimes start. Python's wheels add a hash.
const RUNTIMES: [&str; 3] = ["libgomp", "libomp", "libiomp"];

/// The CPUs of all the places of each runtime that is loaded and binds its threads.
pub fn bound_cpus() -> Vec<usize> {
    let mut cpus = Vec::new();
    if BINDING_VARIABLES.iter().all(|name| std::env::var_os(name).is_none()) {
        return cpus;
    }
    for path in mapped_runtimes() {
        // SAFETY: this only takes a reference to a library that is loaded already, and gives it back after use.
        unsafe {
            let runtime = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !runtime.is_null() {
                cpus.extend(cpus_of_places(runtime).into_iter().flatten());
                libc::dlclose(runtime);
            }
        }
    }
    cpus
}

/// A runtime that came with a plugin or a Python module is in no global scope, so it has to be found by its file.
fn mapped_runtimes() -> BTreeSet<CString> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let paths = maps.split(|&byte| byte == b'\n').filter_map(|line| {
        let (path, name) =
            (&line[line.iter().position(|&byte| byte == b'/')?..], line.rsplit(|&byte| byte == b'/').next()?);
        RUNTIMES.iter().any(|runtime| name.starts_with(runtime.as_bytes())).then_some(path)
    });
    paths.flat_map(CString::new).collect()
}

/// # Safety
/// `runtime` must be a handle from `dlopen`.
unsafe fn cpus_of_places(runtime: *mut c_void) -> Option<Vec<usize>> {
    type Query = unsafe extern "C" fn() -> c_int;
    type CountCpus = unsafe extern "C" fn(place: c_int) -> c_int;
    type ListCpus = unsafe extern "C" fn(place: c_int, cpus: *mut c_int);
    // SAFETY: OpenMP 4.5 gives these functions these types, and each list has the room that its place asks for.
    unsafe {
        let find = |name: &CStr| Some(libc::dlsym(runtime, name.as_ptr())).filter(|function| !function.is_null());
        let binding = transmute::<*mut c_void, Query>(find(c"omp_get_proc_bind")?);
        let places = transmute::<*mut c_void, Query>(find(c"omp_get_num_places")?);
        let count = transmute::<*mut c_void, CountCpus>(find(c"omp_get_place_num_procs")?);
        let list = transmute::<*mut c_void, ListCpus>(find(c"omp_get_place_proc_ids")?);
        let cpus_of = |place| {
            let mut cpus = vec![0; count(place).try_into().unwrap_or(0)];
            list(place, cpus.as_mut_ptr());
            cpus.into_iter().flat_map(usize::try_from)
        };
        (binding() != 0).then(|| (0..places()).flat_map(cpus_of).collect())
    }
}
