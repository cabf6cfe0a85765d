//! A ggml back end, which llama.cpp loads from `GGML_BACKEND_PATH`. `docs/llama-cpp.md` is its manual.
//!
//! - `host` finds ggml in the process, checks its structs, and wraps its tensors.
//! - `device`, `buffer` and `backend` are the objects that ggml calls.
//! - `weights` keeps matrices packed where ggml allocated them.
//! - `graph` runs nodes, each by a row of `operators`.

#![cfg(unix)]

mod backend;
mod buffer;
mod context;
mod device;
mod graph;
mod host;
mod operators;
mod threads;
mod view;
mod weights;

use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Tells ggml whether to load the back end. With 0 it goes on without, and one line has said why.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_score() -> c_int {
    guarded(0, || {
        let refusal = host::find().err().cloned().or(millstone::Engine::native().err().map(|error| error.to_string()));
        refusal.inspect(|why| eprintln!("millstone: not used, because {why}")).is_none().into()
    })
}

/// Gives ggml the registry of the back end's devices, or null if [`ggml_backend_score`] declines.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_backend_init() -> *const c_void {
    guarded(std::ptr::null(), || if ggml_backend_score() == 0 { std::ptr::null() } else { device::registry() })
}

/// Runs what C has called, and gives `on_panic` in place of unwinding into C.
fn guarded<T>(on_panic: T, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or(on_panic)
}

/// Whether this environment variable is set to anything but nothing or 0.
fn is_switched_on(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty() && value != "0")
}
