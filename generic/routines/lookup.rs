//! A table of 256 bytes, as sixteen shuffles on the low four bits and a tree of choices on the high four.

use core::marker::PhantomData;

use crate::generic::target::Body;
use crate::generic::words::Words;
use crate::inventory::Pass;

pub(crate) struct Lookup<W>(PhantomData<W>);

impl<W: Words> Body for Lookup<W> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, table: *const u8, output: *mut u8) {
        let (rows, cols) = pass.flattened([pass.input.col, 0, pass.output.col]);
        let in_vectors = !W::EMULATED && pass.input.col == 1 && pass.output.col == 1;
        let whole = if in_vectors { cols - cols % size_of::<W>() } else { 0 };
        // SAFETY: the loops stay within the pass's rows and columns, and the table has an entry for each byte.
        unsafe {
            for row in 0..rows {
                let (x, out) = (input.offset(pass.input.offset(row, 0)), output.offset(pass.output.offset(row, 0)));
                let mut col = 0;
                while col < whole {
                    Self::entries(W::load(x.add(col)), &*table.cast()).store(out.add(col));
                    col += size_of::<W>();
                }
                for col in whole as isize..cols as isize {
                    *out.offset(col * pass.output.col) = *table.add(usize::from(*x.offset(col * pass.input.col)));
                }
            }
        }
    }
}

impl<W: Words> Lookup<W> {
    #[inline(always)]
    fn entries(bytes: W, table: &[[u8; 16]; 16]) -> W {
        let (low, mut masks) = (bytes.masked(0x0f0f_0f0f), [bytes; 4]);
        for bit in 0..4 {
            let ones = bytes.shr(4 + bit).masked(0x0101_0101);
            masks[bit as usize] = ones.shl(8).sub(ones);
        }
        let mut quarters = [bytes; 4];
        for quarter in 0..4 {
            let mut sixteenths = [bytes; 4];
            for part in 0..4 {
                sixteenths[part] = low.lookup(&table[4 * quarter + part]);
            }
            quarters[quarter] = Self::one_of(sixteenths, masks[0], masks[1]);
        }
        Self::one_of(quarters, masks[2], masks[3])
    }

    /// For each byte, the one of four that two bits number. Each bit fills its byte of a mask.
    #[inline(always)]
    fn one_of([a, b, c, d]: [W; 4], low: W, high: W) -> W {
        let (first, second) = (a.xor(a.xor(b).and(low)), c.xor(c.xor(d).and(low)));
        first.xor(first.xor(second).and(high))
    }
}
