//! What the runtime finds in the library: a factory of providers, for the CPU.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use anyhow::ensure;

use crate::api::{self, Base, Device, Logger, Status, check, guarded};
use crate::provider::{NAME, Provider};

type Text = extern "system" fn(&Factory) -> *const c_char;
type Any = *mut c_void;

/// An `OrtEpFactory`.
#[repr(C)]
pub struct Factory {
    version: u32,
    name: Text,
    vendor: Text,
    devices: unsafe extern "system" fn(*mut Self, *const &Device, usize, *mut Any, usize, &mut usize) -> Status,
    create_provider:
        extern "system" fn(&Self, Any, Any, usize, &api::Options, *const Logger, &mut *mut Provider) -> Status,
    release_provider: extern "system" fn(&Self, Option<Box<Provider>>),
    vendor_id: extern "system" fn(&Self) -> u32,
    release_name: Text,
    validate_compiled_model: usize,
    create_allocator: extern "system" fn(&Self, Any, Any, &mut Any) -> Status,
    release_allocator: extern "system" fn(&Self, Any),
    create_data_transfer: extern "system" fn(&Self, &mut Any) -> Status,
    is_stream_aware: extern "system" fn(&Self) -> bool,
    /// The runtime does without these methods.
    optional: [usize; 5],
}

/// Methods that always give the same.
macro_rules! constant {
    (($($kind:ty),*) -> $result:ty = $value:expr) => {{
        extern "system" fn method(_: &Factory, $(_: $kind),*) -> $result {
            $value
        }
        method
    }};
}

/// # Safety
/// `factories` has room for `room` of them.
#[unsafe(export_name = "CreateEpFactories")]
unsafe extern "system" fn create(
    _: Any,
    base: &Base,
    _: Any,
    factories: *mut *mut Factory,
    room: usize,
    count: &mut usize,
) -> Status {
    guarded(|| {
        api::connect(base)?;
        ensure!(room > 0, "there is no room for its factory");
        let factory = Factory {
            version: api::VERSION,
            name: constant!(() -> *const c_char = NAME.as_ptr()),
            vendor: constant!(() -> *const c_char = c"millstone".as_ptr()),
            devices,
            create_provider,
            release_provider: constant!((Option<Box<Provider>>) -> () = ()),
            vendor_id: constant!(() -> u32 = 0),
            release_name: constant!(() -> *const c_char = concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()),
            validate_compiled_model: 0,
            create_allocator,
            release_allocator: constant!((Any) -> () = ()),
            create_data_transfer,
            is_stream_aware: constant!(() -> bool = false),
            optional: [0; _],
        };
        // SAFETY: the caller says so.
        unsafe { factories.write(Box::into_raw(factory.into())) };
        *count = 1;
        Ok(())
    })
}

#[unsafe(export_name = "ReleaseEpFactory")]
extern "system" fn release(_: Option<Box<Factory>>) -> Status {
    None
}

/// # Safety
/// `hardware` has `len` devices, and `own` has room for `room`.
unsafe extern "system" fn devices(
    factory: *mut Factory,
    hardware: *const &Device,
    len: usize,
    own: *mut Any,
    room: usize,
    count: &mut usize,
) -> Status {
    const CPU: c_int = 0;
    *count = 0;
    guarded(|| {
        // SAFETY: the caller says so.
        unsafe {
            if let Some(cpu) =
                (0..len).map(|index| *hardware.add(index)).find(|device| room > 0 && api::device_type(device) == CPU)
            {
                check(api::create_device(factory.cast(), cpu, ptr::null(), ptr::null(), own))?;
                *count = 1;
            }
        }
        Ok(())
    })
}

extern "system" fn create_provider(
    _: &Factory,
    _: Any,
    _: Any,
    _: usize,
    options: &api::Options,
    logger: *const Logger,
    provider: &mut *mut Provider,
) -> Status {
    guarded(|| Provider::new(options, logger).map(|new| *provider = Box::into_raw(new.into())))
}

/// It has none, so tensors stay in the runtime's own memory.
extern "system" fn create_allocator(factory: &Factory, _: Any, _: Any, allocator: &mut Any) -> Status {
    create_data_transfer(factory, allocator)
}

extern "system" fn create_data_transfer(_: &Factory, transfer: &mut Any) -> Status {
    *transfer = ptr::null_mut();
    None
}
