//! Routines that compute each output from the elements in the same place.

use core::marker::PhantomData;

use super::target::Body;
use super::vector::Vector;
use crate::Float;
use crate::buffer::CACHE_LINE;
use crate::inventory::Pass;

/// The arithmetic of one [`Operation`](crate::inventory::Operation).
pub(crate) trait Function {
    const HAS_OPERAND: bool = true;

    fn apply<V: Vector>(x: V, y: V, scalars: [V; 2]) -> V;
}

pub(crate) struct Add;
pub(crate) struct Mul;
pub(crate) struct Blend;
pub(crate) struct Clamp;

impl Function for Add {
    #[inline(always)]
    fn apply<V: Vector>(x: V, y: V, _: [V; 2]) -> V {
        x.add(y)
    }
}

impl Function for Mul {
    #[inline(always)]
    fn apply<V: Vector>(x: V, y: V, _: [V; 2]) -> V {
        x.mul(y)
    }
}

impl Function for Blend {
    #[inline(always)]
    fn apply<V: Vector>(x: V, y: V, [a, b]: [V; 2]) -> V {
        a.mul(x).add(b.mul(y))
    }
}

impl Function for Clamp {
    const HAS_OPERAND: bool = false;

    #[inline(always)]
    fn apply<V: Vector>(x: V, _: V, [min, max]: [V; 2]) -> V {
        x.at_least(min).at_most(max)
    }
}

/// A function over a block.
pub(crate) struct Map<V, F>(PhantomData<(V, F)>);

impl<V: Vector, F: Function> Body for Map<V, F> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, operand: *const u8, output: *mut u8) {
        let size = size_of::<V::Scalar>() as isize;
        // SAFETY: the caller's promises are the same. Each arm makes the operand's stride a constant, if it can.
        unsafe {
            match pass.operand.col {
                stride if !F::HAS_OPERAND || stride == 0 => Self::rows(pass, input, operand, 0, output),
                stride if stride == size => Self::rows(pass, input, operand, size, output),
                stride => Self::rows(pass, input, operand, stride, output),
            }
        }
    }
}

impl<V: Vector, F: Function> Map<V, F> {
    #[inline(always)]
    unsafe fn rows(pass: &Pass, input: *const u8, operand: *const u8, stride: isize, output: *mut u8) {
        let (cols, whole) = (pass.cols, pass.cols - pass.cols % V::LANES);
        // SAFETY: the loops stay within the pass's rows and columns.
        unsafe {
            let scalars = [V::splat(Float::from_f64(pass.scalars[0])), V::splat(Float::from_f64(pass.scalars[1]))];
            for row in 0..pass.rows as isize {
                let x = input.offset(row * pass.input.row).cast::<V::Scalar>();
                let y = operand.wrapping_offset(row * pass.operand.row).cast::<V::Scalar>();
                let out = output.offset(row * pass.output.row).cast::<V::Scalar>();
                let mut col = 0;
                while col < whole {
                    let y = Self::operand(y, stride, col, V::LANES);
                    F::apply(V::load(x.add(col)), y, scalars).store(out.add(col));
                    col += V::LANES;
                }
                if whole < cols {
                    let y = Self::operand(y, stride, whole, cols - whole);
                    F::apply(V::load_first(x.add(whole), cols - whole), y, scalars)
                        .store_first(out.add(whole), cols - whole);
                }
            }
        }
    }

    /// `lanes` elements of an operand's row, from `col` on.
    #[inline(always)]
    unsafe fn operand(row: *const V::Scalar, stride: isize, col: usize, lanes: usize) -> V {
        // SAFETY: each arm reads only those elements.
        unsafe {
            if !F::HAS_OPERAND {
                V::zero()
            } else if stride == 0 {
                V::splat(row.read())
            } else if stride == size_of::<V::Scalar>() as isize {
                V::load_first(row.add(col), lanes)
            } else {
                let mut gathered = [V::Scalar::default(); CACHE_LINE / size_of::<f32>()];
                for (lane, value) in gathered[..lanes].iter_mut().enumerate() {
                    *value = row.byte_offset((col + lane) as isize * stride).read();
                }
                V::load(gathered.as_ptr())
            }
        }
    }
}
