//! A system CBLAS as a tier. It computes whole products, so calls reach it before they are scheduled.

use core::ffi::c_int;

use crate::dispatch::{Choice, Query};
use crate::driver::{Geometry, Operands};
use crate::inventory::{Form, Kernel, KernelSpec, Layout, Order, Proof, Strides, Summation, Tile};
use crate::isa::IsaSet;
use crate::{DataType, Engine, Float, Format};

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
/// Without the feature there can be no library, so the compiler drops every test for one.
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

/// What a [`Choice`] names as the kernel. It is in no inventory and has no code, and its tile and order say nothing.
const fn stand_in(name: &'static str, format: Format, activations: Form) -> Kernel {
    Kernel::declared(KernelSpec {
        name,
        needs: IsaSet::EMPTY,
        proof: Proof::Hardware,
        packing: Layout { format, order: Order::Columns },
        activations,
        accumulator: format.decoded(),
        tile: Tile { features: KernelSpec::MAX_TILE_SIDE, tokens: KernelSpec::MAX_TILE_SIDE },
        lanes: 1,
        boost: 0,
        summation: Summation::Chain,
        fused: false,
        takes_bias: false,
    })
}
static SGEMM: Kernel = stand_in("cblas_sgemm", Format::F32, Form::F32);
static DGEMM: Kernel = stand_in("cblas_dgemm", Format::F64, Form::F64);

impl SystemBlas {
    /// The [`tier`](Choice::tier) of the queries that it takes.
    pub const TIER: &str = "system-blas";

    /// Loads a library by name or path, for products of at least `least_size` multiply-adds.
    ///
    /// It stays loaded until the process ends, even if it lacks a function, since its threads may be running its code.
    ///
    /// # Safety
    /// Loading runs the library's initialisers. Its `cblas_sgemm` and `cblas_dgemm` must be CBLAS's, with 32-bit
    /// integers, and safe to call from several threads.
    #[cfg(feature = "system-blas")]
    pub unsafe fn load(library: impl AsRef<std::ffi::OsStr>, least_size: usize) -> crate::Result<Self> {
        use crate::Error;
        use alloc::string::ToString;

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

    /// Its way to serve a query, if it takes that.
    pub(crate) fn choose(&self, query: &Query) -> Option<Choice> {
        let kernel = [&SGEMM, &DGEMM].into_iter().find(|kernel| kernel.packing.format == query.weights)?;
        let (packing, data, sizes) = (query.packing?, kernel.accumulator, [query.m?, query.k?, query.n?]);
        // A BLAS packs weights as an extractor does. Weights that were packed as rows forbid that, to keep their bits.
        let is_unpacked = matches!(packing.order, Order::Rows | Order::Columns) && query.allow_extractor;
        let has_its_type = [query.activations, query.store] == [data; 2] && query.accumulators.contains(data);
        let has_its_size = sizes.iter().all(|size| (1..=c_int::MAX as usize).contains(size))
            && sizes.into_iter().fold(1, usize::saturating_mul) >= self.least_size;
        (is_unpacked && has_its_type && has_its_size).then_some(Choice {
            kernel,
            packing,
            extractor: None,
            tier: Some(Self::TIER),
        })
    }
}

/// A matrix as a row-major CBLAS call takes it.
#[derive(Clone, Copy)]
struct Stored {
    transposed: bool,
    leading: c_int,
}

impl Stored {
    fn of(rows: usize, cols: usize, strides: Strides, size: isize) -> Option<Self> {
        // A stride that is never followed may be anything.
        let by_rows = |rows: usize, cols: usize, strides: Strides, transposed| {
            let leading = if rows == 1 { cols as isize } else { strides.row / size };
            let fits = (cols == 1 || strides.col == size) && leading >= cols as isize;
            Some(Self { transposed, leading: c_int::try_from(leading).ok().filter(|_| fits)? })
        };
        by_rows(rows, cols, strides, false).or_else(|| by_rows(cols, rows, strides.transposed(), true))
    }
}

/// A product in CBLAS's terms: the activations are its A, and the transposed weights its B.
pub(crate) struct BlasCall<'a> {
    blas: &'a SystemBlas,
    pub choice: Choice,
    /// n, m and k.
    sizes: [c_int; 3],
    matrices: [Stored; 3],
}

impl<'a> BlasCall<'a> {
    /// The call for a plain product, if the engine has a system BLAS that takes it.
    #[inline]
    pub fn new(engine: &'a Engine, geometry: &Geometry) -> Option<Self> {
        Self::with(engine.dispatcher().system_blas()?, engine, geometry)
    }

    fn with(blas: &'a SystemBlas, engine: &Engine, geometry: &Geometry) -> Option<Self> {
        let choice = engine.dispatcher().ask_system_blas(&geometry.query())?;
        let (Geometry { m, k, n, .. }, size) = (*geometry, geometry.output_type.size() as isize);
        let matrices = [
            Stored::of(n, k, geometry.activations, size)?,
            Stored::of(k, m, geometry.weights.transposed(), size)?,
            Stored::of(n, m, geometry.output, size)?,
        ];
        Some(Self { blas, choice, sizes: [n, m, k].map(|size| size as c_int), matrices })
    }

    /// # Safety
    /// The operands must be valid for the geometry, whose type must be `T`.
    pub unsafe fn run<T: Float>(&self, alpha: T, beta: T, operands: Operands) {
        let (alpha, beta): (f64, f64) = (alpha.as_(), beta.as_());
        // SAFETY: the caller's promises are the same.
        unsafe {
            match T::TYPE {
                DataType::F64 => self.call(self.blas.dgemm, alpha, beta, operands),
                _ => self.call(self.blas.sgemm, alpha as f32, beta as f32, operands),
            }
        }
    }

    unsafe fn call<T>(&self, gemm: Gemm<T>, alpha: T, beta: T, operands: Operands) {
        let ([n, m, k], [a, b, c]) = (self.sizes, self.matrices);
        let order = if c.transposed { COL_MAJOR } else { ROW_MAJOR };
        let [trans_a, trans_b] = [a, b].map(|input| if input.transposed == c.transposed { NO_TRANS } else { TRANS });
        let (x, w, y) = (operands.activations.cast(), operands.weights.cast(), operands.output.cast());
        // SAFETY: the arguments describe just the operands' elements.
        unsafe { gemm(order, trans_a, trans_b, n, m, k, alpha, x, a.leading, w, b.leading, beta, y, c.leading) }
    }
}
