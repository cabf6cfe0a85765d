//! A system CBLAS as a back end.

use core::ffi::c_int;

use super::{Backend, ProductSpec, WholeProduct};
use crate::inventory::Kernel;
use crate::types::{DataType, Float, Format, Result};
use crate::view::Shape;

const ROW_MAJOR: c_int = 101;
const COL_MAJOR: c_int = 102;
const NO_TRANS: c_int = 111;
const TRANS: c_int = 112;

/// `cblas_sgemm` or `cblas_dgemm`.
#[rustfmt::skip]
type Gemm<T> = unsafe extern "C" fn(
    order: c_int, trans_a: c_int, trans_b: c_int, m: c_int, n: c_int, k: c_int,
    alpha: T, a: *const T, lda: c_int, b: *const T, ldb: c_int, beta: T, c: *mut T, ldc: c_int,
);

#[cfg(feature = "system-blas")]
type Loaded = ();
/// Without the feature there can be no library, so the compiler drops the code that would call one.
#[cfg(not(feature = "system-blas"))]
type Loaded = core::convert::Infallible;

/// A CBLAS that is loaded at run time, for [`Engine::with_system_blas`](crate::Engine::with_system_blas). Loading one
/// needs the feature `system-blas`.
///
/// It takes the unpacked `f32` and `f64` products that have no epilogue but alpha and beta, and whose sizes and strides
/// CBLAS can express. It brings its own threads and its own order of summation: executors and the promise of the same
/// bits do not reach it.
#[derive(Clone, Debug)]
pub struct SystemBlas {
    sgemm: Gemm<f32>,
    dgemm: Gemm<f64>,
    least_size: usize,
    _loaded: Loaded,
}

static SGEMM: Kernel = Kernel::stand_in("cblas_sgemm", Format::F32);
static DGEMM: Kernel = Kernel::stand_in("cblas_dgemm", Format::F64);

impl SystemBlas {
    /// Its name as a back end, which is the [`tier`](crate::dispatch::Choice::tier) of the products that it takes.
    pub const TIER: &str = "system-blas";

    /// Loads a library by name or path, for products of at least `least_size` multiply-adds.
    ///
    /// It stays loaded until the process ends, even if it lacks a function, since its threads may be running its code.
    ///
    /// # Safety
    /// Loading runs the library's initialisers. Its `cblas_sgemm` and `cblas_dgemm` must be CBLAS's, with 32-bit
    /// integers, and safe to call from several threads.
    #[cfg(feature = "system-blas")]
    pub unsafe fn load(library: impl AsRef<std::ffi::OsStr>, least_size: usize) -> Result<Self> {
        use alloc::string::ToString;

        use crate::types::Error;

        let name = library.as_ref();
        let not_loaded = |why: &str| Error::LibraryNotLoaded { library: name.display().to_string(), why: why.into() };
        // To `dlopen`, that would be the program itself.
        if name.is_empty() {
            return Err(not_loaded("the name is empty"));
        }
        let missing = |symbol| Error::MissingSymbol { library: name.display().to_string(), symbol };
        // SAFETY: the caller vouches for the library, and for the types of its functions.
        unsafe {
            let library = libloading::Library::new(name).map_err(|error| not_loaded(&error.to_string()))?;
            let library = core::mem::ManuallyDrop::new(library);
            let sgemm = *library.get(SGEMM.name.as_bytes()).map_err(|_| missing(SGEMM.name))?;
            let dgemm = *library.get(DGEMM.name.as_bytes()).map_err(|_| missing(DGEMM.name))?;
            Ok(Self { sgemm, dgemm, least_size, _loaded: () })
        }
    }

    /// The multiply-adds, m times k times n, from which it takes a product.
    pub fn least_size(&self) -> usize {
        self.least_size
    }
}

impl Backend for SystemBlas {
    fn name(&self) -> &'static str {
        Self::TIER
    }

    fn least_size(&self) -> usize {
        self.least_size
    }

    fn applies(&self, product: &ProductSpec) -> core::result::Result<&'static Kernel, &'static str> {
        let weights = product.weights.ok_or("takes no packed weights")?;
        let data = product.query.weights.decoded();
        let kernel = [&SGEMM, &DGEMM].into_iter().find(|kernel| kernel.packing.format == product.query.weights);
        let kernel = kernel.filter(|_| [product.query.activations, product.query.store] == [data; 2]);
        if product.steps > 0 {
            return Err("takes no epilogue but alpha and beta");
        }
        Stored::all([product.activations, weights, product.output])
            .ok_or("CBLAS cannot express these sizes or strides")?;
        kernel.ok_or("takes only f32 and f64")
    }

    fn run(&self, product: &mut WholeProduct<'_>) -> Result<()> {
        match product.spec().query.store {
            DataType::F64 => multiply(self.dgemm, product),
            _ => multiply(self.sgemm, product),
        }
    }
}

/// A matrix as a row-major CBLAS call takes it.
#[derive(Clone, Copy)]
struct Stored {
    transposed: bool,
    leading: c_int,
}

impl Stored {
    fn of(shape: Shape) -> Option<Self> {
        // A stride that is never followed may be anything.
        let by_rows = |Shape { rows, cols, row_stride, col_stride }, transposed| {
            let leading = if rows == 1 { cols as isize } else { row_stride };
            let fits = (cols == 1 || col_stride == 1) && leading >= cols as isize && c_int::try_from(rows).is_ok();
            Some(Self { transposed, leading: c_int::try_from(leading).ok().filter(|_| fits)? })
        };
        by_rows(shape, false).or_else(|| by_rows(shape.transposed(), true))
    }

    /// The activations are CBLAS's A, and the transposed weights its B.
    fn all([activations, weights, output]: [Shape; 3]) -> Option<[Self; 3]> {
        Some([Self::of(activations)?, Self::of(weights.transposed())?, Self::of(output)?])
    }
}

fn multiply<T: Float>(gemm: Gemm<T>, product: &mut WholeProduct<'_>) -> Result<()> {
    let (alpha, beta) = (T::from_f64(product.alpha()), T::from_f64(product.beta()));
    for item in 0..product.spec().items {
        let (x, w) = (product.activations::<T>(item)?, product.weights::<T>(item)?);
        let mut y = product.output::<T>(item)?;
        let refused = crate::types::Error::InvalidArgument("a system BLAS was given a product that it declines");
        let [a, b, c] = Stored::all([x.shape(), w.shape(), y.shape()]).ok_or(refused)?;
        let [n, m, k] = [y.shape().rows, y.shape().cols, x.shape().cols].map(|size| size as c_int);
        let order = if c.transposed { COL_MAJOR } else { ROW_MAJOR };
        let [trans_a, trans_b] = [a, b].map(|input| if input.transposed == c.transposed { NO_TRANS } else { TRANS });
        let (x, w, y) = (x.as_ptr(), w.as_ptr(), y.as_mut_ptr());
        // SAFETY: the arguments describe just the views' elements, and the loader's caller vouched for the function.
        unsafe { gemm(order, trans_a, trans_b, n, m, k, alpha, x, a.leading, w, b.leading, beta, y, c.leading) };
    }
    Ok(())
}
