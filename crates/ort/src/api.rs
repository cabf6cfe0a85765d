//! The part of ONNX Runtime's C API that the provider uses. Its tables only ever grow, so a place names a function.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering};

use anyhow::{Result, anyhow, bail};

/// The version that these declarations follow.
pub const VERSION: u32 = 24;

macro_rules! handles {
    ($($name:ident),*) => {$(
        /// One of the runtime's objects. A reference to it comes only from the runtime, and is used only during that call.
        #[repr(C)]
        pub struct $name([u8; 0]);
    )*};
}
handles!(
    Attribute,
    Device,
    Error,
    Graph,
    KernelContext,
    Logger,
    Node,
    Options,
    Support,
    TensorInfo,
    TypeInfo,
    Value,
    ValueInfo
);

/// Null for success.
pub type Status = Option<NonNull<Error>>;

#[repr(C)]
pub struct Base {
    get_api: extern "system" fn(u32) -> *mut *const c_void,
    version: extern "system" fn() -> *const c_char,
}

#[repr(C)]
pub struct FusionOptions {
    pub version: u32,
    pub drops_constants: bool,
}

static MAIN: AtomicPtr<*const c_void> = AtomicPtr::new(ptr::null_mut());
static PLUG_IN: AtomicPtr<*const c_void> = AtomicPtr::new(ptr::null_mut());

/// Finds the tables. If the runtime is too old, it finds enough to say so.
pub fn connect(base: &Base) -> Result<()> {
    let table = (base.get_api)(VERSION);
    MAIN.store(if table.is_null() { (base.get_api)(1) } else { table }, Ordering::Release);
    if table.is_null() {
        // SAFETY: it gives a static string.
        bail!("millstone needs ONNX Runtime 1.{VERSION} or later, not {}", unsafe { text((base.version)()) });
    }
    PLUG_IN.store(plug_in_table(), Ordering::Release);
    Ok(())
}

/// Declares functions by their places in a table. Those whose arguments are all references and numbers are safe.
macro_rules! functions {
    ($table:ident: $($place:literal $($safety:ident)? => $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {$(
        pub $($safety)? fn $name($($argument: $kind),*) $(-> $result)? {
            // SAFETY: the runtime calls us only after `connect`, and the table has a function of this type here.
            unsafe {
                let function = *$table.load(Ordering::Acquire).add($place);
                std::mem::transmute::<*const c_void, unsafe extern "system" fn($($kind),*) $(-> $result)?>(function)($($argument),*)
            }
        }
    )*};
}

functions! { MAIN:
    0 unsafe => create_status(code: c_int, message: *const c_char) -> Status;
    2 unsafe => error_message(error: NonNull<Error>) -> *const c_char;
    55 => tensor_info(info: &TypeInfo, out: &mut Option<&TensorInfo>) -> Status;
    60 => element_type(info: &TensorInfo, out: &mut c_int) -> Status;
    61 => rank(info: &TensorInfo, out: &mut usize) -> Status;
    62 unsafe => dims(info: &TensorInfo, out: *mut i64, len: usize) -> Status;
    82 unsafe => create_value(parts: *const &Value, len: usize, kind: c_int, out: &mut Option<&Value>) -> Status;
    90 => input(context: &KernelContext, index: usize, out: &mut Option<&Value>) -> Status;
    91 unsafe => output(context: &KernelContext, index: usize, dims: *const i64, rank: usize, out: &mut Option<&Value>) -> Status;
    93 unsafe => release_status(error: NonNull<Error>);
    96 unsafe => release_value(value: *const Value);
    237 unsafe => has_option(options: &Options, key: *const c_char, out: &mut c_int) -> Status;
    238 unsafe => option(options: &Options, key: *const c_char, out: *mut u8, len: &mut usize) -> Status;
    247 unsafe => log(logger: *const Logger, level: c_int, text: *const c_char, file: *const u16, line: c_int, function: *const c_char) -> Status;
    272 unsafe => read_attribute(attribute: &Attribute, kind: c_int, out: *mut c_void, len: usize, needed: &mut usize) -> Status;
    274 unsafe => parallel_for(context: &KernelContext, work: extern "C" fn(*const c_void, usize), tasks: usize, batches: usize, data: *const c_void) -> Status;
    289 => value_name(value: &ValueInfo, out: &mut *const c_char) -> Status;
    290 => type_info(value: &ValueInfo, out: &mut Option<&TypeInfo>) -> Status;
    307 => device_type(device: &Device) -> c_int;
    317 => plug_in_table() -> *mut *const c_void;
    326 => initializer(value: &ValueInfo, out: &mut Option<&Value>) -> Status;
    331 => is_constant(value: &ValueInfo, out: &mut bool) -> Status;
    344 => node_count(graph: &Graph, out: &mut usize) -> Status;
    345 unsafe => nodes(graph: &Graph, out: *mut Option<&Node>, len: usize) -> Status;
    349 => node_name(node: &Node, out: &mut *const c_char) -> Status;
    350 => operator(node: &Node, out: &mut *const c_char) -> Status;
    351 => domain(node: &Node, out: &mut *const c_char) -> Status;
    352 => since_version(node: &Node, out: &mut c_int) -> Status;
    353 => input_count(node: &Node, out: &mut usize) -> Status;
    354 unsafe => inputs(node: &Node, out: *mut Option<&ValueInfo>, len: usize) -> Status;
    355 => output_count(node: &Node, out: &mut usize) -> Status;
    356 unsafe => outputs(node: &Node, out: *mut Option<&ValueInfo>, len: usize) -> Status;
    357 => implicit_input_count(node: &Node, out: &mut usize) -> Status;
    358 unsafe => implicit_inputs(node: &Node, out: *mut Option<&ValueInfo>, len: usize) -> Status;
    359 => attribute_count(node: &Node, out: &mut usize) -> Status;
    360 unsafe => attributes(node: &Node, out: *mut Option<&Attribute>, len: usize) -> Status;
    362 => tensor_attribute(attribute: &Attribute, out: &mut Option<&Value>) -> Status;
    363 => attribute_type(attribute: &Attribute, out: &mut c_int) -> Status;
    364 => attribute_name(attribute: &Attribute, out: &mut *const c_char) -> Status;
    368 => provider_name(node: &Node, out: &mut *const c_char) -> Status;
    378 => data(value: &Value, out: &mut *mut u8) -> Status;
    390 => has_shape(info: &TensorInfo) -> bool;
    414 => type_and_dims(value: &Value, kind: &mut c_int, dims: &mut *const i64, rank: &mut usize) -> Status;
}

functions! { PLUG_IN:
    0 unsafe => create_device(factory: *mut c_void, device: &Device, metadata: *const c_void, options: *const c_void, out: *mut *mut c_void) -> Status;
    2 unsafe => fuse(support: &Support, nodes: *const &Node, len: usize, options: &FusionOptions) -> Status;
}

/// # Safety
/// It is null, or a C string.
pub unsafe fn text(text: *const c_char) -> String {
    // SAFETY: the caller says so.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
}

pub fn check(status: Status) -> Result<()> {
    let Some(error) = status else { return Ok(()) };
    // SAFETY: a status is ours to read and to release, once.
    unsafe {
        let message = text(error_message(error));
        release_status(error);
        Err(anyhow!(message))
    }
}

/// For a call that is meant to fail. An error would capture a backtrace, if the user has asked for those.
pub fn ignore(status: Status) {
    if let Some(error) = status {
        // SAFETY: a status is ours to release, once.
        unsafe { release_status(error) }
    }
}

type Getter<H, T> = fn(&H, &mut T) -> Status;
type Filler<H, T> = unsafe fn(&H, *mut T, usize) -> Status;

/// What a function writes to its last argument.
pub fn get<H, T: Default>(function: Getter<H, T>, handle: &H) -> Result<T> {
    let mut out = T::default();
    check(function(handle, &mut out)).map(|()| out)
}

/// A string that one of the functions above gives.
pub fn name<H>(function: Getter<H, *const c_char>, handle: &H) -> Result<String> {
    // SAFETY: each gives null, or a string that lives as long as the handle.
    Ok(unsafe { text(get(function, handle)?) })
}

/// A list that one function counts, and another fills.
pub fn list<H, T: Default + Clone>((count, fill): (Getter<H, usize>, Filler<H, T>), handle: &H) -> Result<Vec<T>> {
    let mut items = vec![T::default(); get(count, handle)?];
    if !items.is_empty() {
        // SAFETY: it writes no more than the length that it is given.
        check(unsafe { fill(handle, items.as_mut_ptr(), items.len()) })?;
    }
    Ok(items)
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Runs the body of a callback, so that neither an error nor a panic crosses into C.
pub fn guarded(body: impl FnOnce() -> Result<()>) -> Status {
    const FAIL: c_int = 1;
    let error = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(anyhow!("it panicked"))).err()?;
    // SAFETY: the runtime copies the string.
    unsafe { create_status(FAIL, c_string(&format!("millstone: {error:#}")).as_ptr()) }
}
