//! tract-linalg, driven as the yardstick drives it.

#[path = "../../contender/src/operators/abi.rs"]
mod abi;
#[allow(dead_code, reason = "this module has only one contender")]
#[path = "../../contender/src/case.rs"]
mod case;
#[path = "../../yardstick/rust/src/tract.rs"]
mod tract;
#[path = "../../yardstick/rust/src/tract_routines.rs"]
mod tract_routines;

#[unsafe(no_mangle)]
extern "C" fn yard_prepare(case: &'static case::Case) -> Option<Box<abi::Job>> {
    tract::prepare(case).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn yard_run(job: &mut abi::Job) {
    job()
}

/// Registers its kernels. Were this not called by name, the linker would have every exported function call it.
#[unsafe(no_mangle)]
extern "C" fn initialize() {
    unsafe extern "C" {
        safe fn __wasm_call_ctors();
    }
    __wasm_call_ctors();
}
