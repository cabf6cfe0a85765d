//! The instructions of AMX.

use core::arch::asm;

/// The most rows in a register, and the most 32-bit words in a row.
pub(in crate::x86_64) const ROWS: usize = 16;
pub(in crate::x86_64) const WORDS: usize = 16;

/// The operand of `ldtilecfg`: the shape of each register. One with no shape must not be named.
#[repr(C, align(64))]
pub(in crate::x86_64) struct Configuration {
    palette: u8,
    /// Where an interrupted load resumes, and then reserved bytes.
    zeros: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Configuration {
    /// Eight registers with no shapes yet.
    #[inline(always)]
    pub const fn new() -> Self {
        Self { palette: 1, zeros: [0; 15], row_bytes: [0; 16], rows: [0; 16] }
    }

    /// Gives a register its shape, unless that is empty.
    #[inline(always)]
    pub fn shape(&mut self, register: usize, rows: usize, words: usize) {
        if rows > 0 && words > 0 {
            (self.rows[register], self.row_bytes[register]) = (rows as u8, 4 * words as u16);
        }
    }
}

/// Eight configured registers, each a matrix of words. A load or a store moves just its register's shape, and its rows
/// are `stride` bytes apart.
///
/// # Safety
/// The CPU must have the instructions, and the process the permission. Each register that is named must have a shape,
/// and the memory must be valid for it.
pub(in crate::x86_64) trait TileUnit {
    unsafe fn configure(configuration: &Configuration) -> Self;
    /// Returns the unit to its idle state, in which a switch of threads need not save it and the core may sleep deeply.
    fn release(self);

    unsafe fn zero<const REGISTER: usize>(&mut self);
    unsafe fn load<const REGISTER: usize>(&mut self, from: *const u8, stride: isize);
    /// A load of what will not be read again soon, so that it leaves others' lines in the L1 cache.
    unsafe fn load_once<const REGISTER: usize>(&mut self, from: *const u8, stride: isize);
    unsafe fn store<const REGISTER: usize>(&mut self, to: *mut u8, stride: isize);

    /// Adds the matrix product of `A` and `B` to `SUMS`. Two words multiply as four `u8` by four `i8`, into an `i32`.
    unsafe fn dot_quads<const SUMS: usize, const A: usize, const B: usize>(&mut self);
    /// The same where they multiply as two `bf16` by two, into an `f32`.
    unsafe fn dot_pairs<const SUMS: usize, const A: usize, const B: usize>(&mut self);
}

/// The unit itself. The compiler never uses its registers, and keeps these instructions in their order.
pub(super) struct Hardware(());

/// One instruction, whose safety is its method's.
macro_rules! instruction {
    ($text:literal, [$($option:ident),*] $(, $($operands:tt)*)?) => {
        // SAFETY: see the trait.
        unsafe {
            asm!(
                $text, $($($operands)*,)?
                out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                out("tmm4") _, out("tmm5") _, out("tmm6") _, out("tmm7") _,
                options(nostack, preserves_flags $(, $option)*),
            )
        }
    };
}

impl TileUnit for Hardware {
    #[inline(always)]
    unsafe fn configure(configuration: &Configuration) -> Self {
        instruction!("ldtilecfg [{}]", [readonly], in(reg) configuration);
        Self(())
    }

    #[inline(always)]
    fn release(self) {
        instruction!("tilerelease", [nomem]);
    }

    #[inline(always)]
    unsafe fn zero<const REGISTER: usize>(&mut self) {
        instruction!("tilezero tmm{}", [nomem], const REGISTER);
    }

    #[inline(always)]
    unsafe fn load<const REGISTER: usize>(&mut self, from: *const u8, stride: isize) {
        instruction!("tileloadd tmm{}, [{} + 1 * {}]", [readonly], const REGISTER, in(reg) from, in(reg) stride);
    }

    #[inline(always)]
    unsafe fn load_once<const REGISTER: usize>(&mut self, from: *const u8, stride: isize) {
        instruction!("tileloaddt1 tmm{}, [{} + 1 * {}]", [readonly], const REGISTER, in(reg) from, in(reg) stride);
    }

    #[inline(always)]
    unsafe fn store<const REGISTER: usize>(&mut self, to: *mut u8, stride: isize) {
        instruction!("tilestored [{} + 1 * {}], tmm{}", [], in(reg) to, in(reg) stride, const REGISTER);
    }

    #[inline(always)]
    unsafe fn dot_quads<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        instruction!("tdpbusd tmm{}, tmm{}, tmm{}", [nomem], const SUMS, const A, const B);
    }

    #[inline(always)]
    unsafe fn dot_pairs<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        instruction!("tdpbf16ps tmm{}, tmm{}, tmm{}", [nomem], const SUMS, const A, const B);
    }
}
