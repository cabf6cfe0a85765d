//! Brings the caller's activations into a kernel's form.

use core::mem::MaybeUninit;
use core::ptr;

use crate::inventory::{Form, Pass, Strides};
use crate::{DataType, Engine};

/// A block of the caller's activations.
#[derive(Clone, Copy)]
pub(crate) struct Unstaged {
    pub origin: *const u8,
    pub data: DataType,
    pub strides: Strides,
    pub tokens: usize,
    pub depth: usize,
}

impl Unstaged {
    /// Writes a row for each token.
    ///
    /// # Safety
    /// The block must be valid, of a type that the form is made from, and `rows` must have room for it.
    pub unsafe fn stage(self, engine: &Engine, form: Form, rows: *mut u8, stride: usize) {
        const F32_ROWS: Strides = Strides { row: 0, col: size_of::<f32>() as isize };
        /// Whole groups, few enough for the stack.
        const PIECE: usize = 512;

        if !form.rounds() || self.data == DataType::F32 && self.strides.col == F32_ROWS.col {
            let output = Strides { row: stride as isize, col: form.quant_size() as isize };
            let pass = Pass { rows: self.tokens, cols: self.depth, input: self.strides, output, ..Pass::default() };
            let (operation, data) = form.routine(self.data);
            // SAFETY: the caller vouches for both sides.
            return unsafe { engine.routine(operation, data)(&pass, self.origin, ptr::null(), rows) };
        }

        // Rounding reads only contiguous f32, so anything else goes through that a piece at a time.
        let mut widened = MaybeUninit::<[f32; PIECE]>::uninit();
        let widened = widened.as_mut_ptr().cast::<u8>();
        for token in 0..self.tokens {
            for start in (0..self.depth).step_by(PIECE) {
                let origin = self.origin.wrapping_offset(self.strides.offset(token, start));
                let piece = Self { origin, tokens: 1, depth: PIECE.min(self.depth - start), ..self };
                // SAFETY: the piece lies within the block, and fits the buffer.
                unsafe {
                    piece.stage(engine, Form::F32, widened, 0);
                    let piece = Self { origin: widened, data: DataType::F32, strides: F32_ROWS, ..piece };
                    piece.stage(engine, form, rows.add(token * stride + form.bytes(start)), 0);
                }
            }
        }
    }
}
