//! How failures reach C: as a status, and a message that its thread keeps.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};

use millstone::{Error, RecordError};

/// `MILLSTONE_OK`, or why a call was refused.
pub type millstone_status = i32;
/// The call did its work.
pub const MILLSTONE_OK: millstone_status = 0;
/// A value is outside its range, or a name is unknown.
pub const MILLSTONE_INVALID_ARGUMENT: millstone_status = 1;
/// A pointer that is needed is null.
pub const MILLSTONE_NULL_POINTER: millstone_status = 2;
/// A pointer is not aligned for its type.
pub const MILLSTONE_MISALIGNED: millstone_status = 3;
/// A tensor's dimensions and strides reach past its bytes.
pub const MILLSTONE_BUFFER_TOO_SHORT: millstone_status = 4;
/// An output overlaps itself, or another argument.
pub const MILLSTONE_OVERLAP: millstone_status = 5;
/// Two sizes that must agree do not.
pub const MILLSTONE_SIZE_MISMATCH: millstone_status = 6;
/// The operator, the CPU or this version of the library does not offer these types or features.
pub const MILLSTONE_UNSUPPORTED: millstone_status = 7;
/// The allocator refused.
pub const MILLSTONE_OUT_OF_MEMORY: millstone_status = 8;
/// A system BLAS cannot be loaded, or lacks a function.
pub const MILLSTONE_LOAD_FAILED: millstone_status = 9;
/// A bug in millstone. Unlike any other failure, it may leave outputs half written.
pub const MILLSTONE_INTERNAL_ERROR: millstone_status = 10;
/// A saved record fails a checksum, or its header describes what no packer makes.
pub const MILLSTONE_DAMAGED: millstone_status = 11;

/// A status and its message. They are boxed so that most results fit in registers.
pub(crate) struct Failure(Box<(millstone_status, String)>);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// An `Err` with a status and a formatted message.
macro_rules! refuse {
    ($status:ident, $($message:tt)*) => {
        Err($crate::status::Failure::new($crate::status::$status, format_args!($($message)*)))
    };
}

/// The failure for an integer that is none of its enumeration's values.
pub(crate) fn unknown<T>(kind: &str, value: u32) -> Result<T> {
    refuse!(MILLSTONE_INVALID_ARGUMENT, "{value} is not a {kind}")
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error {
            Error::SliceTooShort { .. } => MILLSTONE_BUFFER_TOO_SHORT,
            Error::OverlappingOutput => MILLSTONE_OVERLAP,
            Error::SizeMismatch { .. } => MILLSTONE_SIZE_MISMATCH,
            Error::NoKernel(_)
            | Error::NotInBuild { .. }
            | Error::FeatureUnavailable { .. }
            | Error::UnknownGgufType(_) => MILLSTONE_UNSUPPORTED,
            Error::OutOfMemory { .. } => MILLSTONE_OUT_OF_MEMORY,
            Error::LibraryNotLoaded { .. } | Error::MissingSymbol { .. } => MILLSTONE_LOAD_FAILED,
            Error::Record(RecordError::CutOff { .. }) => MILLSTONE_BUFFER_TOO_SHORT,
            Error::Record(RecordError::TrailingBytes { .. }) => MILLSTONE_SIZE_MISMATCH,
            Error::Record(RecordError::Misaligned { .. }) => MILLSTONE_MISALIGNED,
            Error::Record(RecordError::Newer { .. } | RecordError::UnknownFormat { .. }) => MILLSTONE_UNSUPPORTED,
            Error::Record(RecordError::DamagedHeader(_) | RecordError::DamagedPayload) => MILLSTONE_DAMAGED,
            _ => MILLSTONE_INVALID_ARGUMENT,
        };
        Self::new(status, error)
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

impl Failure {
    #[cold]
    #[inline(never)]
    pub fn new(status: millstone_status, message: impl ToString) -> Self {
        Self(Box::new((status, message.to_string())))
    }

    #[cold]
    fn of_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
        Self::new(MILLSTONE_INTERNAL_ERROR, format_args!("a bug in millstone: {}", text.unwrap_or("a panic")))
    }

    #[cold]
    fn record(self) -> millstone_status {
        let (status, message) = *self.0;
        // A thread that is exiting may have no place for the message any more.
        let _ = LAST_ERROR.try_with(|last| last.replace(c_string(message)));
        status
    }
}

/// Runs the body of a function that C calls.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> millstone_status {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(Failure::of_panic(panic)));
    outcome.map_or_else(Failure::record, |()| MILLSTONE_OK)
}

pub(crate) fn c_string(text: impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', " ")).unwrap_or_default()
}

/// Why this thread's latest refused call was refused, or "". The text lasts until the thread's next such call.
#[unsafe(no_mangle)]
pub extern "C" fn millstone_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn millstone_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
