//! Routines over raw views. Each call checks its views against the routine's contract, and so is safe.

use core::mem::MaybeUninit;

use super::Engine;
use crate::executor::pieces;
use crate::inventory::{Form, Operation, Pass};
use crate::types::{DataType, Strides};
use crate::view::{RawMatrix, Room, require};

impl Engine {
    /// Runs a routine that takes a [`Pass`] over the rows and columns of `x`, unless there are none.
    ///
    /// # Safety
    /// The operand and the output must be as large as the operation needs, and all three must have the types and the
    /// strides that it takes.
    #[inline(always)]
    pub(crate) unsafe fn pass(
        &self,
        (operation, data): (Operation, DataType),
        [x, y, output]: [&RawMatrix<'_>; 3],
        scalars: [f64; 2],
    ) {
        if !x.is_empty() {
            let (input, operand) = (x.job_strides(), y.job_strides());
            let pass = Pass { rows: x.rows(), cols: x.cols(), input, operand, output: output.job_strides(), scalars };
            // SAFETY: the caller vouches for the views, and an engine's routines are runnable.
            unsafe { self.routine(operation, data)(&pass, x.origin(), y.origin(), output.origin_mut()) }
        }
    }

    /// Copies between any strides: bit for bit within a type, or between `f32` and a 16-bit float.
    #[inline(always)]
    pub(crate) fn copy(&self, from: RawMatrix<'_>, to: RawMatrix<'_>) {
        let routine = match (from.data, to.data) {
            (DataType::F32, DataType::F32) | (DataType::I32, DataType::I32) => (Operation::Copy, DataType::F32),
            (DataType::F32, narrow @ (DataType::F16 | DataType::Bf16)) => (Operation::Narrow, narrow),
            (narrow @ (DataType::F16 | DataType::Bf16), DataType::F32) => (Operation::Widen, narrow),
            (data, _) => {
                require(data == to.data);
                let of_its_size = [DataType::U8, DataType::F16, DataType::F32, DataType::F64];
                (Operation::Copy, of_its_size[data.size().ilog2() as usize])
            }
        };
        require(from.dims == to.dims);
        // SAFETY: these routines take any strides, and have just these types.
        unsafe { self.pass(routine, [&from, &RawMatrix::EMPTY, &to], [0.0; 2]) }
    }

    /// Rounds `f32`s to 8 bits, between any strides.
    pub(crate) fn quantize(&self, from: RawMatrix<'_>, to: RawMatrix<'_>, scale: f32, zero_point: i32) {
        require(from.data == DataType::F32 && to.data.is_byte() && from.dims == to.dims);
        let scalars = [scale.into(), zero_point.into()];
        // SAFETY: the routine takes any strides, and has just these types.
        unsafe { self.pass((Operation::Narrow, to.data), [&from, &RawMatrix::EMPTY, &to], scalars) }
    }

    /// Applies an elementwise operation to contiguous rows of floats. The operand has any strides, and may have 16 bits
    /// if they have 32. It is [empty](RawMatrix::EMPTY) if the operation takes none.
    #[inline(always)]
    pub(crate) fn elementwise(&self, operation: Operation, [x, y, output]: [RawMatrix<'_>; 3], scalars: [f64; 2]) {
        let has_rows = x.has_contiguous_rows() && output.has_contiguous_rows();
        let Some(takes_operand) = operation.elementwise_operand() else { return require(false) };
        require(has_rows && (x.data, x.dims) == (output.data, output.dims) && (!takes_operand || y.dims == x.dims));
        if takes_operand && y.data != x.data {
            return self.elementwise_widened(operation, [x, y, output], scalars);
        }
        // SAFETY: all was checked just now.
        unsafe { self.pass((operation, x.data), [&x, &y, &output], scalars) }
    }

    #[inline(never)]
    fn elementwise_widened(&self, operation: Operation, [x, y, output]: [RawMatrix<'_>; 3], scalars: [f64; 2]) {
        const PIECE: usize = 1024;
        #[repr(align(64))]
        struct Piece([MaybeUninit<f32>; PIECE]);
        if !cfg!(feature = "conversions") {
            return require(false);
        }
        let mut memory = Piece([MaybeUninit::uninit(); PIECE]);
        let (room, width) = (Room::of(&mut memory.0), x.cols().clamp(1, PIECE));
        for rows in pieces(0..x.rows(), PIECE / width) {
            for cols in pieces(0..x.cols(), width) {
                let [x, y, output] = [x, y, output].map(|all| all.block(rows.clone(), cols.clone()));
                // What is broadcast is widened only once.
                let distinct = [0, 1].map(|axis| if y.strides[axis] == 0 { 1 } else { y.dims[axis] });
                let widened = room.matrix(DataType::F32, distinct);
                self.copy(y.block(0..distinct[0], 0..distinct[1]), widened);
                let widened = widened.broadcast_block(0..x.rows(), 0..x.cols());
                self.elementwise(operation, [x, widened, output], scalars);
            }
        }
    }

    /// Brings activations into a kernel's form: a row for each token, `stride` bytes after the last. Gives those bytes.
    #[inline(always)]
    pub(crate) fn stage<'a>(&self, from: RawMatrix<'_>, form: Form, room: Room<'a>, stride: usize) -> RawMatrix<'a> {
        require(form.is_made_from(from.data));
        let bytes = room.rows(DataType::U8, [from.rows(), form.bytes(from.cols())], stride);
        if cfg!(feature = "conversions") && form.rounds() && !(from.data == DataType::F32 && from.has_contiguous_rows())
        {
            self.widen_and_stage(from, form, room, stride);
        } else if !from.is_empty() {
            let output = Strides { row: stride as isize, col: form.quant_size() as isize };
            let pass =
                Pass { rows: from.rows(), cols: from.cols(), input: from.job_strides(), output, ..Pass::default() };
            let (operation, data) = form.routine(from.data);
            // SAFETY: the form is made from this type, and the room has its rows.
            unsafe { self.routine(operation, data)(&pass, from.origin(), core::ptr::null(), bytes.origin_mut()) };
        }
        bytes
    }

    /// Rounding reads only contiguous `f32`s, so anything else goes through those a piece at a time.
    #[inline(never)]
    fn widen_and_stage(&self, from: RawMatrix<'_>, form: Form, room: Room<'_>, stride: usize) {
        /// Whole groups, few enough for the stack.
        const PIECE: usize = 512;
        let mut widened = [MaybeUninit::<f32>::uninit(); PIECE];
        // Rows of no depth take no memory, so there can be any number of them.
        for token in 0..if from.is_empty() { 0 } else { from.rows() } {
            for depth in pieces(0..from.cols(), PIECE) {
                let piece = Room::of(&mut widened).matrix(DataType::F32, [1, depth.len()]);
                self.copy(from.block(token..token + 1, depth.clone()), piece);
                self.stage(piece, form, room.at(token * stride + form.bytes(depth.start)), 0);
            }
        }
    }
}
