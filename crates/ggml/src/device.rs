//! The registry that ggml loads, and its devices.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering};

use millstone::Engine;

use crate::backend::{self, Backend};
use crate::buffer::Kind;
use crate::host::abi::{self, DeviceMethods, DeviceProperties, Object, RawTensor, RegistryMethods};
use crate::host::{Tensor, ggml};
use crate::{guarded, is_switched_on, operators};

#[repr(C)]
struct Registry {
    api_version: AtomicI32,
    methods: RegistryMethods,
    unused_context: usize,
}

/// ggml's struct, followed by our own fields.
#[repr(C)]
pub struct Device {
    methods: DeviceMethods<Self>,
    registry: &'static Registry,
    unused_context: usize,
    pub name: &'static CStr,
    kind: c_int,
}

static REGISTRY: Registry = Registry {
    api_version: AtomicI32::new(0),
    methods: RegistryMethods { name: registry_name, device_count, device, function },
    unused_context: 0,
};

/// llama.cpp gives whole layers and their KV cache only to a GPU, and to an integrated one only if it has found no other.
pub static LAYERS: Device = Device::new(c"MILLSTONE", abi::DEVICE_INTEGRATED_GPU);

/// It keeps the token embeddings off all GPUs, but offers them to accelerators. This one takes them into the buffer of
/// the other weights, where llama.cpp then shares them with a tied output layer in place of loading them twice.
static EMBEDDINGS: Device = Device::new(c"MILLSTONE_EMBEDDINGS", abi::DEVICE_ACCELERATOR);

/// ggml loads us last, so this is settled before our own devices are added.
static HAS_REAL_GPU: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: it only searches ggml's list.
    let has = |kind| !unsafe { (ggml().call.backend_dev_by_type)(kind) }.is_null();
    has(abi::DEVICE_GPU) || has(abi::DEVICE_INTEGRATED_GPU)
});

pub fn registry() -> Object {
    LazyLock::force(&HAS_REAL_GPU);
    REGISTRY.api_version.store(ggml().api_version, Ordering::Relaxed);
    ptr::from_ref(&REGISTRY).cast()
}

extern "C" fn registry_name(_: Object) -> *const c_char {
    LAYERS.name.as_ptr()
}

/// Beside a real GPU, nothing runs on us unless the user names the device.
extern "C" fn device_count(_: Object) -> usize {
    if *HAS_REAL_GPU { 1 } else { 2 }
}

extern "C" fn device(_: Object, index: usize) -> Object {
    [&LAYERS, &EMBEDDINGS].get(index).map_or(ptr::null(), |&device| ptr::from_ref(device).cast())
}

/// # Safety
/// The name must be a C string.
unsafe extern "C" fn function(_: Object, name: *const c_char) -> *const c_void {
    // SAFETY: the caller's promise.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"ggml_backend_set_n_threads" => backend::set_threads as _,
        b"ggml_backend_set_abort_callback" => backend::set_abort_callback as _,
        b"ggml_backend_dev_get_extra_bufts" => extra_buffer_types as _,
        _ => ptr::null(),
    }
}

/// llama.cpp tries these for each weight that the default type refuses. The list ends with null.
extern "C" fn extra_buffer_types(_: &Device) -> *const Object {
    static LIST: LazyLock<[usize; 2]> = LazyLock::new(|| [Kind::Packing.buffer_type().expose_provenance(), 0]);
    LIST.as_ptr().cast()
}

impl Device {
    const fn new(name: &'static CStr, kind: c_int) -> Self {
        let methods = DeviceMethods {
            name: Self::name,
            description: Self::description,
            memory: Self::memory,
            kind: Self::kind,
            properties: Self::properties,
            new_backend: Self::new_backend,
            buffer_type: Self::buffer_type,
            host_buffer_type: Self::host_buffer_type,
            buffer_from_pointer: 0,
            supports_node: Self::supports_node,
            supports_buffer_type: Self::supports_buffer_type,
            offload_and_events: [0; _],
        };
        Self { methods, registry: &REGISTRY, unused_context: 0, name, kind }
    }

    fn has_layers(&self) -> bool {
        self.kind == LAYERS.kind
    }

    extern "C" fn name(&self) -> *const c_char {
        self.name.as_ptr()
    }

    extern "C" fn description(&self) -> *const c_char {
        static KERNELS: LazyLock<CString> = LazyLock::new(|| {
            let cpu = Engine::native().map(|engine| engine.host().cpu());
            let text = cpu.map_or(String::new(), |cpu| format!("millstone on the CPU, with {}", cpu.isa));
            CString::new(text).unwrap_or_default()
        });
        if self.has_layers() { KERNELS.as_ptr() } else { c"holds the token embeddings for MILLSTONE".as_ptr() }
    }

    extern "C" fn memory(&self, free: &mut usize, total: &mut usize) {
        (*free, *total) = (0, 0);
        if self.has_layers() {
            let call = &ggml().call;
            // SAFETY: we were loaded only because there is such a device.
            unsafe { (call.backend_dev_memory)((call.backend_dev_by_type)(abi::DEVICE_CPU), free, total) };
        }
    }

    extern "C" fn kind(&self) -> c_int {
        self.kind
    }

    extern "C" fn properties(&self, properties: &mut DeviceProperties) {
        (properties.name, properties.description, properties.kind) = (self.name(), self.description(), self.kind);
        (properties.has_host_buffers, properties.loads_from_maps) = (true, true);
        self.memory(&mut properties.free_memory, &mut properties.total_memory);
    }

    extern "C" fn new_backend(&'static self, _: *const c_char) -> Object {
        guarded(ptr::null(), || Backend::start(self))
    }

    extern "C" fn buffer_type(&self) -> Object {
        static PACKS_ALL: LazyLock<bool> = LazyLock::new(|| is_switched_on("MILLSTONE_GGML_PACK_ALL"));
        if self.has_layers() && !*PACKS_ALL { Kind::Plain } else { Kind::Packing }.buffer_type()
    }

    extern "C" fn host_buffer_type(&self) -> Object {
        Kind::Host.buffer_type()
    }

    /// # Safety
    /// The node must be ggml's.
    unsafe extern "C" fn supports_node(&self, node: &RawTensor) -> bool {
        // SAFETY: nothing here touches its data.
        let node = unsafe { Tensor::new(node) };
        guarded(false, || {
            let is_ours = || (self.has_layers() || operators::is_token_lookup(node)) && !has_misplaced_weights(node);
            operators::is_view(node) || operators::accepting(node).is_some() && is_ours()
        })
    }

    /// Not the CPU's own, or we would take nodes from the layers that the user has kept there.
    extern "C" fn supports_buffer_type(&self, buffer_type: Object) -> bool {
        Kind::of_type(buffer_type).is_some()
    }
}

/// Whether a node that we could run is better refused, for the buffer that its weights lie in.
fn has_misplaced_weights(node: Tensor<'_>) -> bool {
    /// With fewer, packing a matrix for one product takes longer than ggml's whole product.
    const TOKENS_TO_REPAY_PACKING: usize = 32;
    /// Matrices up to this size, such as those that rotate a quantised KV cache, pack sooner than a graph is handed over.
    const FEW_BYTES: usize = 256 << 10;
    node.sources().enumerate().any(|(index, source)| {
        let Some(buffer) = source.placement() else { return false };
        // To choose a weight's buffer type, llama.cpp puts it in an empty buffer of each in turn, and asks for its operator.
        let is_constant = buffer.usage == abi::USAGE_WEIGHTS;
        let is_trial = buffer.bytes == 0 && !is_constant && source.root() == source;
        match Kind::of_type(buffer.buffer_type) {
            Some(Kind::Host) => is_trial,
            Some(Kind::Plain) if index == 0 && operators::is_product(node) => {
                let has_few_tokens = node.view().rows() < TOKENS_TO_REPAY_PACKING * source.dims()[2];
                is_trial || is_constant && has_few_tokens && source.view().span().len() > FEW_BYTES
            }
            _ => false,
        }
    })
}
