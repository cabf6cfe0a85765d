//! AMX in software, after Intel's description of each instruction.
//!
//! It panics where the hardware would fault, and touches exactly the bytes that the hardware would. It also panics if
//! it is not released.

use core::array::from_fn;

use crate::x86_64::amx::unit::{Configuration, TileUnit};

/// The limits of palette 1.
const REGISTERS: usize = 8;
const MAX_ROWS: usize = 16;
const MAX_ROW_BYTES: usize = 64;

#[derive(Clone, Copy)]
struct Register {
    rows: usize,
    row_bytes: usize,
    words: [[[u8; 4]; MAX_ROW_BYTES / 4]; MAX_ROWS],
}

pub(super) struct Model {
    registers: [Register; REGISTERS],
    released: bool,
}

impl Model {
    /// Reads a configuration by the manual's offsets, so that it checks the kernel's own type for one.
    fn from_bytes(bytes: &[u8; 64]) -> Self {
        assert_eq!(bytes[0], 1, "#GP: only palette 1 has registers");
        assert_eq!(bytes[1], 0, "the first load would skip rows");
        assert!([2..16, 32..48, 56..64].into_iter().flatten().all(|at| bytes[at] == 0), "#GP: a reserved byte is set");
        let registers = from_fn(|index| {
            let row_bytes = usize::from(u16::from_le_bytes([bytes[16 + 2 * index], bytes[17 + 2 * index]]));
            let rows = usize::from(bytes[48 + index]);
            assert!(rows <= MAX_ROWS && row_bytes <= MAX_ROW_BYTES, "#GP: tmm{index} is too large");
            assert_eq!(rows == 0, row_bytes == 0, "#GP: tmm{index} has half a shape");
            Register { rows, row_bytes, words: Default::default() }
        });
        Self { registers, released: false }
    }

    fn register(&mut self, index: usize) -> &mut Register {
        let register = &mut self.registers[index];
        assert!(register.rows > 0, "#UD: tmm{index} has no shape");
        assert!(register.row_bytes.is_multiple_of(4), "#UD: tmm{index} ends within a word");
        register
    }

    /// Gives each sum its old value, and the pairs of words that it multiplies.
    fn dot(&mut self, [sums, a, b]: [usize; 3], add: impl Fn([u8; 4], &[[[u8; 4]; 2]]) -> [u8; 4]) {
        assert!(sums != a && sums != b && a != b, "#UD: a product names a register twice");
        let (a, b) = (*self.register(a), *self.register(b));
        let sums = self.register(sums);
        let agree = sums.rows == a.rows && a.row_bytes / 4 == b.rows && sums.row_bytes == b.row_bytes;
        assert!(agree, "#UD: the shapes of a product do not agree");
        for row in 0..sums.rows {
            for column in 0..sums.row_bytes / 4 {
                let pairs: [_; MAX_ROWS] = from_fn(|depth| [a.words[row][depth], b.words[depth][column]]);
                sums.words[row][column] = add(sums.words[row][column], &pairs[..b.rows]);
            }
        }
    }
}

impl TileUnit for Model {
    unsafe fn configure(configuration: &Configuration) -> Self {
        // SAFETY: it is 64 bytes with no padding.
        Self::from_bytes(unsafe {
            core::mem::transmute::<&Configuration, &[u8; size_of::<Configuration>()]>(configuration)
        })
    }

    fn release(mut self) {
        self.released = true;
    }

    unsafe fn zero<const REGISTER: usize>(&mut self) {
        self.register(REGISTER).words = Default::default();
    }

    unsafe fn load<const REGISTER: usize>(&mut self, from: *const u8, stride: isize) {
        let Register { rows, row_bytes, words } = self.register(REGISTER);
        for (row, words) in words[..*rows].iter_mut().enumerate() {
            // SAFETY: the caller vouches for the register's shape in memory.
            unsafe { words.as_mut_ptr().cast::<u8>().copy_from(from.offset(row as isize * stride), *row_bytes) };
        }
    }

    unsafe fn load_once<const REGISTER: usize>(&mut self, from: *const u8, stride: isize) {
        // SAFETY: the caller's promises are the same.
        unsafe { self.load::<REGISTER>(from, stride) }
    }

    unsafe fn store<const REGISTER: usize>(&mut self, to: *mut u8, stride: isize) {
        let Register { rows, row_bytes, words } = self.register(REGISTER);
        for (row, words) in words[..*rows].iter().enumerate() {
            // SAFETY: as in `load`.
            unsafe { to.offset(row as isize * stride).copy_from(words.as_ptr().cast(), *row_bytes) };
        }
    }

    unsafe fn dot_quads<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        let quad = |[a, b]: &[[u8; 4]; 2]| (0..4).map(|at| i32::from(a[at]) * i32::from(b[at] as i8)).sum::<i32>();
        self.dot([SUMS, A, B], |sum, pairs| {
            pairs.iter().map(quad).fold(i32::from_le_bytes(sum), i32::wrapping_add).to_le_bytes()
        });
    }

    /// Even and odd depths each have a chain from zero. The two are added to each other, and then to the sum.
    unsafe fn dot_pairs<const SUMS: usize, const A: usize, const B: usize>(&mut self) {
        let flushed = |value: f32| if value.is_subnormal() { 0f32.copysign(value) } else { value };
        let widened = |word: [u8; 4], at: usize| f64::from(flushed(f32::from_le_bytes([0, 0, word[at], word[at + 1]])));
        self.dot([SUMS, A, B], |sum, pairs| {
            // A product has 16 bits, so rounding its sum by way of `f64` is the same as rounding once.
            let [even, odd] = [0, 2].map(|at| {
                let products = pairs.iter().map(|&[a, b]| widened(a, at) * widened(b, at));
                products.fold(0.0, |chain, product| flushed((f64::from(chain) + product) as f32))
            });
            flushed(flushed(f32::from_le_bytes(sum)) + flushed(even + odd)).to_le_bytes()
        });
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        assert!(self.released || std::thread::panicking(), "the tiles were not released");
    }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;
    use std::string::String;

    use super::*;

    /// The message with which the model stops a product of its first registers, which have these rows and words.
    fn fault(shapes: [(usize, usize); 3], release: bool) -> Option<String> {
        let mut configuration = Configuration::new();
        shapes.into_iter().enumerate().for_each(|(index, (rows, words))| configuration.shape(index, rows, words));
        // SAFETY: no memory is named.
        let outcome = catch_unwind(|| unsafe {
            let mut model = Model::configure(&configuration);
            model.dot_quads::<0, 1, 2>();
            if release {
                model.release();
            }
        });
        let panic = outcome.err()?;
        panic.downcast_ref::<String>().cloned().or(panic.downcast_ref::<&str>().map(|&text| text.into()))
    }

    #[test]
    fn it_faults_where_the_hardware_would() {
        assert_eq!(fault([(3, 5), (3, 7), (7, 5)], true), None);
        for (shapes, release, message) in [
            ([(17, 5), (17, 7), (7, 5)], true, "tmm0 is too large"),
            ([(3, 17), (3, 7), (7, 17)], true, "tmm0 is too large"),
            ([(3, 5), (3, 7), (0, 0)], true, "tmm2 has no shape"),
            ([(3, 5), (4, 7), (7, 5)], true, "do not agree"),
            ([(3, 5), (3, 8), (7, 5)], true, "do not agree"),
            ([(3, 5), (3, 7), (7, 16)], true, "do not agree"),
            ([(3, 5), (3, 7), (7, 5)], false, "not released"),
        ] {
            assert!(fault(shapes, release).is_some_and(|found| found.contains(message)), "{shapes:?}");
        }
    }
}
