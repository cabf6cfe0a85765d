//! Matrices without their types, and the passes of routines over them.

use core::mem::MaybeUninit;
use core::ptr;

use crate::inventory::{Operation, Pass, Strides};
use crate::{DataType, Element, Engine, MatRef};

/// Where the elements of a matrix lie.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub origin: *mut u8,
    pub strides: Strides,
    pub data: DataType,
}

// SAFETY: it is only an address, whose users keep their writes apart.
unsafe impl Sync for Place {}

impl Place {
    /// The operand of a routine that has none.
    pub const NOWHERE: Self =
        Self { origin: ptr::null_mut(), strides: Strides { row: 0, col: 0 }, data: DataType::F32 };

    #[inline]
    pub fn new<T: Element>(origin: *const T, strides: Strides) -> Self {
        Self { origin: origin.cast_mut().cast(), strides, data: T::TYPE }
    }

    #[inline]
    pub fn of<T: Element>(matrix: MatRef<'_, T>) -> Self {
        Self::new(matrix.origin().cast::<T>(), matrix.shape().byte_strides(size_of::<T>()))
    }

    /// Rows of this many elements, with no gaps.
    #[inline]
    pub fn dense<T: Element>(origin: *const T, cols: usize) -> Self {
        let size = size_of::<T>() as isize;
        Self::new(origin, Strides { row: size.wrapping_mul(cols as isize), col: size })
    }

    /// The part from this row and column on.
    #[inline]
    pub fn from(self, row: usize, col: usize) -> Self {
        Self { origin: self.origin.wrapping_offset(self.strides.offset(row, col)), ..self }
    }

    #[inline]
    pub fn transposed_if(self, transposed: bool) -> Self {
        if transposed { Self { strides: self.strides.transposed(), ..self } } else { self }
    }

    #[inline]
    pub fn has_contiguous_rows(self) -> bool {
        self.strides.col == self.data.size() as isize
    }

    /// Whether routines can compute on it where it lies.
    #[inline]
    pub fn is_workable(self) -> bool {
        self.data == DataType::F32 && self.strides.col == size_of::<f32>() as isize
    }
}

/// Runs routines over blocks of one size, which is not empty.
#[derive(Clone, Copy)]
pub(crate) struct Passes<'a> {
    pub engine: &'a Engine,
    pub rows: usize,
    pub cols: usize,
}

impl Passes<'_> {
    #[inline]
    pub fn job(self, input: Place, output: Place) -> Pass {
        Pass { rows: self.rows, cols: self.cols, input: input.strides, output: output.strides, ..Pass::default() }
    }

    /// # Safety
    /// The input, the operand and the output must cover the block, and be as the routine takes them.
    #[inline(always)]
    pub unsafe fn run(self, operation: Operation, data: DataType, [x, y, output]: [Place; 3], scalars: [f64; 2]) {
        let pass = Pass { operand: y.strides, scalars, ..self.job(x, output) };
        // SAFETY: the caller's promises are the same.
        unsafe { self.engine.routine(operation, data)(&pass, x.origin, y.origin, output.origin) }
    }

    /// Copies between `f32` and any float type, with any strides.
    ///
    /// # Safety
    /// Both must cover the block.
    #[inline(always)]
    pub unsafe fn convert(self, from: Place, to: Place) {
        let (operation, data) = match (from.data, to.data) {
            (DataType::F32, DataType::F32) => (Operation::Copy, DataType::F32),
            (DataType::F32, narrow) => (Operation::Narrow, narrow),
            (narrow, _) => (Operation::Widen, narrow),
        };
        // SAFETY: these routines take any strides.
        unsafe { self.run(operation, data, [from, Place::NOWHERE, to], [0.0; 2]) }
    }

    /// [`Passes::run`], where an `f32` routine's operand may have 16 bits.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    pub unsafe fn step(self, operation: Operation, data: DataType, [x, y, output]: [Place; 3], scalars: [f64; 2]) {
        // Both arms take the pass, since places that had to lie in memory would stall every call as they were copied.
        let pass = Pass { operand: y.strides, scalars, ..self.job(x, output) };
        // SAFETY: the caller's promises are the same.
        unsafe {
            if matches!(y.data, DataType::F16 | DataType::Bf16) {
                Self::run_widened(self.engine, operation, &pass, y.data, x.origin, y.origin, output.origin);
            } else {
                self.engine.routine(operation, data)(&pass, x.origin, y.origin, output.origin);
            }
        }
    }

    #[inline(never)]
    unsafe fn run_widened(
        engine: &Engine,
        operation: Operation,
        pass: &Pass,
        data: DataType,
        x: *mut u8,
        y: *mut u8,
        output: *mut u8,
    ) {
        const PIECE: usize = 1024;
        #[repr(align(64))]
        struct Piece([MaybeUninit<f32>; PIECE]);
        let mut memory = Piece([MaybeUninit::uninit(); PIECE]);
        let (x, output) = (Place::new(x.cast::<f32>(), pass.input), Place::new(output.cast::<f32>(), pass.output));
        let y = Place { origin: y, strides: pass.operand, data };
        let width = pass.cols.min(PIECE);
        let height = PIECE / width;
        for row in (0..pass.rows).step_by(height) {
            for col in (0..pass.cols).step_by(width) {
                let piece = Passes { engine, rows: height.min(pass.rows - row), cols: width.min(pass.cols - col) };
                // What is broadcast is widened only once.
                let mut widened = Place::dense(memory.0.as_mut_ptr().cast::<f32>(), piece.cols);
                let mut distinct = piece;
                if y.strides.row == 0 {
                    (distinct.rows, widened.strides.row) = (1, 0);
                }
                if y.strides.col == 0 {
                    (distinct.cols, widened.strides.col) = (1, 0);
                }
                // SAFETY: the piece lies within the block, and fits the memory.
                unsafe {
                    distinct.convert(y.from(row, col), widened);
                    piece.run(operation, DataType::F32, [x.from(row, col), widened, output.from(row, col)], [0.0; 2]);
                }
            }
        }
    }
}
