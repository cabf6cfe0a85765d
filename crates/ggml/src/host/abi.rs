//! ggml's structs and constants, as C lays them out. A method that is only a word here is an optional one that we lack.

use std::ffi::{c_char, c_int, c_void};

/// A context, graph, buffer, buffer type, back end, device or registry.
pub type Object = *const c_void;

pub const STATUS_OUT_OF_MEMORY: c_int = -2;
pub const STATUS_FAILED: c_int = -1;
pub const STATUS_SUCCESS: c_int = 0;
pub const STATUS_ABORTED: c_int = 1;

pub const DEVICE_CPU: c_int = 0;
pub const DEVICE_GPU: c_int = 1;
pub const DEVICE_INTEGRATED_GPU: c_int = 2;
pub const DEVICE_ACCELERATOR: c_int = 3;

pub const USAGE_WEIGHTS: c_int = 1;
pub const USAGE_COMPUTE: c_int = 2;

pub const FLAG_OUTPUT: u32 = 2;
/// A node without it lies on a branch that was not selected.
pub const FLAG_COMPUTE: u32 = 16;

#[repr(C)]
pub struct InitParams {
    pub bytes: usize,
    pub memory: Object,
    pub allocates_nothing: bool,
}

#[repr(C)]
pub struct RawTensor {
    pub kind: u32,
    pub buffer: Object,
    pub dims: [i64; 4],
    pub strides: [usize; 4],
    pub op: u32,
    pub params: [u32; 16],
    pub flags: u32,
    pub sources: [*const Self; 10],
    pub view_source: *const Self,
    pub view_offset: usize,
    pub data: *mut u8,
    pub name: [c_char; 64],
    pub extra: Object,
    pub padding: [u8; 8],
}

#[repr(C)]
pub struct TypeTraits {
    pub name: *const c_char,
    pub block_len: i64,
    pub interleaved: i64,
    pub block_bytes: usize,
    pub is_quantized: u8,
    pub dequantize: Option<unsafe extern "C" fn(*const u8, *mut f32, i64)>,
    pub quantize: Option<unsafe extern "C" fn(*const f32, *mut u8, i64)>,
}

#[repr(C)]
pub struct BufferMethods {
    pub free: unsafe extern "C" fn(Object),
    pub base: unsafe extern "C" fn(Object) -> *mut u8,
    pub init_tensor: unsafe extern "C" fn(Object, *mut RawTensor) -> c_int,
    pub fill_tensor: unsafe extern "C" fn(Object, &RawTensor, u8, usize, usize),
    pub set_tensor: unsafe extern "C" fn(Object, &RawTensor, *const u8, usize, usize),
    pub get_tensor: unsafe extern "C" fn(Object, &RawTensor, *mut u8, usize, usize),
    pub other_copies: [usize; 3],
    pub clear: unsafe extern "C" fn(Object, u8),
    pub reset: usize,
}

/// `B` is the back end, which starts with an identifier and these.
#[repr(C)]
pub struct BackendMethods<B> {
    pub name: extern "C" fn(&B) -> *const c_char,
    pub free: extern "C" fn(Box<B>),
    pub asynchronous_copies_and_plans: [usize; 10],
    pub compute: unsafe extern "C" fn(&mut B, Object) -> c_int,
    pub events: [usize; 2],
    /// Later releases pass a third argument, which we have no use for.
    pub optimize: unsafe extern "C" fn(&mut B, Object),
}

/// `D` is the device, which starts with these.
#[repr(C)]
pub struct DeviceMethods<D: 'static> {
    pub name: extern "C" fn(&D) -> *const c_char,
    pub description: extern "C" fn(&D) -> *const c_char,
    pub memory: extern "C" fn(&D, &mut usize, &mut usize),
    pub kind: extern "C" fn(&D) -> c_int,
    pub properties: extern "C" fn(&D, &mut DeviceProperties),
    pub new_backend: extern "C" fn(&'static D, *const c_char) -> Object,
    pub buffer_type: extern "C" fn(&D) -> Object,
    pub host_buffer_type: extern "C" fn(&D) -> Object,
    pub buffer_from_pointer: usize,
    pub supports_node: unsafe extern "C" fn(&D, &RawTensor) -> bool,
    pub supports_buffer_type: extern "C" fn(&D, Object) -> bool,
    pub offload_and_events: [usize; 4],
}

/// ggml zeroes it first.
#[repr(C)]
pub struct DeviceProperties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub free_memory: usize,
    pub total_memory: usize,
    pub kind: c_int,
    pub bus_id: *const c_char,
    pub is_asynchronous: bool,
    pub has_host_buffers: bool,
    pub has_buffers_from_pointers: bool,
    pub has_events: bool,
    /// Older releases have padding here.
    pub loads_from_maps: bool,
}

#[repr(C)]
pub struct RegistryMethods {
    pub name: extern "C" fn(Object) -> *const c_char,
    pub device_count: extern "C" fn(Object) -> usize,
    pub device: extern "C" fn(Object, usize) -> Object,
    pub function: unsafe extern "C" fn(Object, *const c_char) -> *const c_void,
}
