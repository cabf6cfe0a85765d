//! Reports bad arguments to the program's `xerbla` or `cblas_xerbla`, or else on standard error.

use std::ffi::{CString, c_char, c_int};
use std::fmt;

use crate::arguments::Position;

type Xerbla = unsafe extern "C" fn(name: *const c_char, position: &c_int, name_length: usize);
type CblasXerbla = unsafe extern "C" fn(position: c_int, name: *const c_char, format: *const c_char, ...);

/// What the program defines of these.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Handlers {
    xerbla: Option<Xerbla>,
    cblas_xerbla: Option<CblasXerbla>,
    /// netlib's `RowMajorStrg`.
    row_major: Option<std::ptr::NonNull<c_int>>,
}

// Weak references, which stable Rust lacks. Unlike a look-up by name, they make the linker export a program's handlers.
#[cfg(target_os = "linux")]
std::arch::global_asm!(
    ".weak xerbla_, cblas_xerbla, RowMajorStrg",
    ".pushsection .data.rel.ro.millstone_blas_handlers, \"aw\"",
    ".balign 8",
    ".globl millstone_blas_handlers",
    ".hidden millstone_blas_handlers",
    "millstone_blas_handlers: .dc.a xerbla_, cblas_xerbla, RowMajorStrg",
    ".popsection",
);

impl Handlers {
    /// The defaults of a BLAS that this one was preloaded over are left out: they would end the process.
    #[cfg(target_os = "linux")]
    fn of_program() -> Self {
        unsafe extern "C" {
            static millstone_blas_handlers: Handlers;
        }
        // SAFETY: the table is defined above, and `dladdr` takes any address.
        unsafe {
            let library = |address: *const libc::c_void| {
                let mut info: libc::Dl_info = std::mem::zeroed();
                libc::dladdr(address, &mut info);
                info.dli_fbase
            };
            let (all, other_blas) =
                (millstone_blas_handlers, library(libc::dlsym(libc::RTLD_NEXT, c"sgemm_".as_ptr())));
            Self {
                xerbla: all.xerbla.filter(|&handler| library(handler as _) != other_blas),
                cblas_xerbla: all.cblas_xerbla.filter(|&handler| library(handler as _) != other_blas),
                ..all
            }
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn of_program() -> Self {
        Self::default()
    }
}

/// Writes a line to standard error, if there is one.
pub fn complain(message: fmt::Arguments<'_>) {
    let line = format!("millstone-blas: {message}\n");
    // Rust's own standard error has a lock, which a `fork` could leave locked in the child.
    // SAFETY: the line has this many bytes.
    unsafe { libc::write(2, line.as_ptr().cast(), line.len() as _) };
}

fn complain_about(name: &str, position: c_int) {
    complain(format_args!("argument {position} of {} has an illegal value", name.trim_end()));
}

#[cold]
pub fn refuse_fortran(name: &str, position: Position) {
    match Handlers::of_program().xerbla {
        Some(xerbla) => {
            // Handlers written in C often print the name without its length.
            let terminated = CString::new(name).unwrap_or_default();
            // SAFETY: this is how BLAS calls it.
            unsafe { xerbla(terminated.as_ptr(), &(position - 1), name.len()) }
        }
        None => complain_about(name, position - 1),
    }
}

/// A CBLAS function, with the name of its Fortran counterpart.
pub struct Routine {
    name: &'static str,
    fortran: &'static str,
}

impl Routine {
    pub fn new(name: &'static str, fortran: &'static str) -> Self {
        Self { name, fortran }
    }

    #[cold]
    pub fn refuse_c(self, position: Position) {
        let Handlers { xerbla, cblas_xerbla, row_major } = Handlers::of_program();
        match cblas_xerbla {
            // SAFETY: this is how CBLAS calls it, and the flag is an `int`.
            Some(cblas_xerbla) => unsafe {
                let swaps = row_major.is_some_and(|flag| flag.read() != 0);
                let name = CString::new(self.name).unwrap_or_default();
                cblas_xerbla(if swaps { self.swapped(position) } else { position }, name.as_ptr(), c"".as_ptr());
            },
            None if xerbla.is_some() => refuse_fortran(self.fortran, position),
            None => complain_about(self.name, position),
        }
    }

    /// While netlib's flag is set, its handlers expect the position in the transposed call, and swap it back.
    fn swapped(&self, position: Position) -> Position {
        match (self.name.contains("gemm"), position) {
            (true, 4 | 5) => 9 - position,
            (true, 9 | 11) => 20 - position,
            (false, 3 | 4) => 7 - position,
            _ => position,
        }
    }
}
