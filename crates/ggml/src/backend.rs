//! A back end: the device's state for one of llama.cpp's contexts.

use std::ffi::{c_char, c_int};

use millstone::{Error, Pool};

use crate::context::Workspace;
use crate::device::Device;
use crate::graph::{self, Outcome};
use crate::host::Tensor;
use crate::host::abi::{self, BackendMethods, Object};
use crate::threads::Threads;
use crate::{buffer, guarded};

type AbortCallback = unsafe extern "C" fn(Object) -> bool;

/// ggml's struct, followed by our state.
#[repr(C)]
pub struct Backend {
    identifier: &'static [u8; 16],
    methods: BackendMethods<Self>,
    device: &'static Device,
    unused_context: usize,
    thread_count: usize,
    threads: Threads,
    abort: Option<(AbortCallback, Object)>,
    workspace: Workspace,
}

impl Backend {
    pub fn start(device: &'static Device) -> Object {
        let methods =
            BackendMethods { name, free, asynchronous_copies_and_plans: [0; _], compute, events: [0; _], optimize };
        let backend = Self {
            identifier: b"millstone ggml\0\0",
            methods,
            device,
            unused_context: 0,
            thread_count: Pool::default_threads(),
            threads: Threads::default(),
            abort: None,
            workspace: Workspace::default(),
        };
        Box::into_raw(Box::new(backend)).cast()
    }
}

extern "C" fn name(backend: &Backend) -> *const c_char {
    backend.device.name.as_ptr()
}

extern "C" fn free(backend: Box<Backend>) {
    guarded((), || drop(backend));
}

pub extern "C" fn set_threads(backend: &mut Backend, threads: c_int) {
    backend.thread_count = threads.max(1) as usize;
}

pub extern "C" fn set_abort_callback(backend: &mut Backend, callback: Option<AbortCallback>, data: Object) {
    backend.abort = callback.map(|callback| (callback, data));
}

/// # Safety
/// The graph must be ggml's, with all its tensors in our buffers.
unsafe extern "C" fn compute(backend: &mut Backend, graph: Object) -> c_int {
    guarded(abi::STATUS_FAILED, || {
        if let Some(status) = buffer::failure() {
            return status;
        }
        let abort = backend.abort;
        // SAFETY: the host gave this data with the callback.
        let is_aborted = || abort.is_some_and(|(callback, data)| unsafe { callback(data) });
        // SAFETY: the graph is ours until we return.
        let nodes = unsafe { Tensor::nodes_of(graph) };
        let executor = backend.threads.executor(backend.thread_count, graph::is_whole(nodes));
        match graph::run(nodes, &mut backend.workspace.context(executor), &is_aborted) {
            Outcome::Done => abi::STATUS_SUCCESS,
            Outcome::Aborted => abi::STATUS_ABORTED,
            Outcome::Failed(node, error) => report(node, &error),
        }
    })
}

/// # Safety
/// The graph must be ggml's, and not yet allocated.
unsafe extern "C" fn optimize(_: &mut Backend, graph: Object) {
    // SAFETY: a back end may reorder the nodes here, and their data are not touched.
    guarded((), || graph::bring_siblings_together(unsafe { Tensor::nodes_of(graph) }));
}

/// Prints an error, and gives ggml's status for it.
pub fn report(tensor: Tensor<'_>, error: &Error) -> c_int {
    eprintln!("millstone: {} {:?} failed: {error}", tensor.function_name().escape_ascii(), tensor.name());
    if matches!(error, Error::OutOfMemory { .. }) { abi::STATUS_OUT_OF_MEMORY } else { abi::STATUS_FAILED }
}
