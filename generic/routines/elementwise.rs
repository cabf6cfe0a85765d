//! Routines that compute each output from the elements in the same place.

use core::marker::PhantomData;
use core::mem::MaybeUninit;

use super::reductions::{RowRange, Summary};
use super::walk::{self, Span, Stored, Values, Wide};
use crate::generic::math::{self, Math};
use crate::generic::target::Body;
use crate::generic::vector::Vector;
use crate::inventory::Pass;
use crate::types::Float;

/// The arithmetic of one [`Operation`](crate::inventory::Operation).
pub(crate) trait Function<V> {
    const HAS_OPERAND: bool;

    fn apply(x: V, y: V, scalars: [V; 2]) -> V;
}

macro_rules! functions {
    ($($name:ident<$bound:ident>($x:ident, $y:tt, $scalars:tt) = $value:expr;)*) => {$(
        pub(crate) struct $name;

        impl<V: $bound> Function<V> for $name {
            const HAS_OPERAND: bool = functions!(@named $y);

            #[inline(always)]
            fn apply($x: V, $y: V, $scalars: [V; 2]) -> V {
                $value
            }
        }
    )*};
    (@named _) => { false };
    (@named $name:ident) => { true };
}

functions! {
    Add<Vector>(x, y, _) = x.add(y);
    Mul<Vector>(x, y, _) = x.mul(y);
    Blend<Vector>(x, y, [a, b]) = a.mul(x).add(b.mul(y));
    Clamp<Vector>(x, _, [min, max]) = x.at_least(min).at_most(max);
    Sub<Math>(x, y, _) = x.sub(y);
    Div<Math>(x, y, _) = x.div(y);
    Min<Math>(x, y, _) = x.min_or_nan(y);
    Max<Math>(x, y, _) = x.max_or_nan(y);
    Exp<Math>(x, _, _) = math::exp(x);
    Tanh<Math>(x, _, _) = math::tanh(x);
    Sigmoid<Math>(x, _, _) = math::sigmoid(x);
    Erf<Math>(x, _, _) = math::erf(x);
    Gelu<Math>(x, _, _) = math::gelu(x);
    GeluTanh<Math>(x, _, _) = math::gelu_tanh(x);
    Silu<Math>(x, _, _) = math::silu(x);
    Softplus<Math>(x, _, _) = math::softplus(x);
    Log<Math>(x, _, _) = math::ln(x);
    Sqrt<Math>(x, _, _) = x.sqrt();
    Sin<Math>(x, _, _) = math::shifted_sine(x, 0.0);
    Cos<Math>(x, _, _) = math::shifted_sine(x, 0.5);
    ClampedSwiglu<Math>(x, y, [alpha, limit]) = math::clamped_swiglu(x, y, alpha, limit);
    LeakyRelu<Math>(x, _, [slope, _]) = V::select(x.less(x.constant(0.0)), x.mul(slope), x);
    HardSigmoid<Math>(x, _, [a, b]) = a.mul(x).add(b).at_least(x.constant(0.0)).at_most(x.constant(1.0));
    HardSwish<Math>(x, _, _) = {
        let x = x.at_least(x.constant(-3.0));
        x.mul(x.mul(x.constant(1.0 / 6.0)).add(x.constant(0.5)).at_most(x.constant(1.0)))
    };
}

/// One row of a function's results.
struct Results<T, F> {
    x: *const T,
    y: Operand<T>,
    scalars: [T; 2],
    function: PhantomData<F>,
}

#[derive(Clone, Copy)]
enum Operand<T> {
    Shared(T),
    Contiguous(*const T),
}

impl<V: Vector, F: Function<V>> Values<V> for Results<V::Scalar, F> {
    #[inline(always)]
    unsafe fn at(&self, span: Span) -> V {
        // SAFETY: the caller's columns are those of both rows.
        unsafe {
            let y = match self.y {
                Operand::Shared(y) => V::splat(y),
                Operand::Contiguous(row) => span.load(row),
            };
            F::apply(span.load(self.x), y, [V::splat(self.scalars[0]), V::splat(self.scalars[1])])
        }
    }
}

/// A function over a block.
pub(crate) struct Map<V, F>(PhantomData<(V, F)>);

impl<V: Vector, F: Function<V> + Function<Wide<V>>> Body for Map<V, F> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, operand: *const u8, output: *mut u8) {
        /// How many elements of a strided operand are gathered at a time.
        const GATHERED: usize = 64;
        let has_operand = <F as Function<V>>::HAS_OPERAND;
        let (size, stride) = (size_of::<V::Scalar>() as isize, if has_operand { pass.operand.col } else { 0 });
        let (rows, cols) = pass.flattened([size, stride, size]);
        let scalars = pass.scalars.map(<V::Scalar>::from_f64);
        let (mut x, mut y, mut out) = (input.cast(), operand.cast::<V::Scalar>(), output.cast::<V::Scalar>());
        // SAFETY: the loops stay within the pass's rows and columns.
        unsafe {
            for _ in 0..rows {
                if stride == 0 {
                    let y = if has_operand { y.read() } else { Default::default() };
                    Self::row(x, Operand::Shared(y), scalars, out, cols);
                } else {
                    let (mut gathered, mut col) = (MaybeUninit::<[V::Scalar; GATHERED]>::uninit(), 0);
                    while col < cols {
                        let (mut piece, mut count) = (y, cols);
                        if stride != size {
                            count = GATHERED.min(cols - col);
                            piece = gather(
                                y.byte_offset(col as isize * stride),
                                stride,
                                count,
                                gathered.as_mut_ptr().cast(),
                            );
                        }
                        Self::row(x.add(col), Operand::Contiguous(piece), scalars, out.add(col), count);
                        col += count;
                    }
                }
                x = x.wrapping_byte_offset(pass.input.row);
                y = y.wrapping_byte_offset(pass.operand.row);
                out = out.wrapping_byte_offset(pass.output.row);
            }
        }
    }
}

/// The same for a function that repeats with each turn, and takes only angles within [`math::MAX_ANGLE`].
pub(crate) struct Periodic<V, F>(PhantomData<(V, F)>);

impl<V: Math, F: Function<V> + Function<Wide<V>>> Body for Periodic<V, F> {
    type Job = Pass;

    #[inline(always)]
    unsafe fn run(pass: &Pass, input: *const u8, _: *const u8, output: *mut u8) {
        /// So many angles stay in the L1 cache once their range is known.
        const PIECE: usize = 1024;
        let (rows, cols) = pass.flattened([size_of::<f32>() as isize, 0, size_of::<f32>() as isize]);
        for row in 0..rows {
            for col in (0..cols).step_by(PIECE) {
                // SAFETY: the piece lies within the pass's rows and columns.
                unsafe {
                    let mut x = input.offset(pass.input.offset(row, col)).cast::<f32>();
                    let (out, count) = (output.offset(pass.output.offset(row, col)).cast(), PIECE.min(cols - col));
                    let [least, greatest] = RowRange::of::<V>(Stored(x), count);
                    if !(least >= -math::MAX_ANGLE && greatest <= math::MAX_ANGLE) {
                        x = reduce_angles(x, out, count);
                    }
                    Map::<V, F>::row(x, Operand::Shared(0.0), [0.0; 2], out, count);
                }
            }
        }
    }
}

#[cold]
unsafe fn reduce_angles(from: *const f32, to: *mut f32, count: usize) -> *const f32 {
    for index in 0..count {
        // SAFETY: the caller has that many on both sides.
        unsafe { to.add(index).write(math::reduced_angle(from.add(index).read())) }
    }
    to
}

#[inline(never)]
unsafe fn gather<T>(from: *const T, stride: isize, count: usize, to: *mut T) -> *const T {
    for index in 0..count {
        // SAFETY: the caller has that many on both sides.
        unsafe { to.add(index).write(from.byte_offset(index as isize * stride).read()) }
    }
    to
}

impl<T: Float, V: Vector<Scalar = T>, F: Function<V> + Function<Wide<V>>> Map<V, F> {
    #[inline(always)]
    unsafe fn row(x: *const T, y: Operand<T>, scalars: [T; 2], output: *mut T, cols: usize) {
        // SAFETY: the caller's three rows have these columns.
        unsafe { walk::write::<V, _>(&Results { x, y, scalars, function: PhantomData::<F> }, output, cols) }
    }
}
