//! Runs checked calls on millstone.

use millstone::isa::Host;
use millstone::{
    Engine, Float, MatMut, MatRef, PackedWeights, Precision, Product, Result, Shape, TensorMut, TensorRef, bf16,
};
use once_cell::race::OnceBox;

use crate::arguments::{Batch, Gemm, Gemv};
use crate::exceptions::{Classify, Operands, raising_only_deserved};
use crate::threads::Threads;
use crate::xerbla::complain;

/// A BLAS cannot refuse to work, so it only complains about an environment that it cannot follow.
#[inline(always)]
fn engine() -> &'static Engine {
    static ENGINE: OnceBox<Engine> = OnceBox::new();
    ENGINE.get_or_init(|| {
        let host = Host::from_env().unwrap_or_else(|error| {
            complain(format_args!("ignoring TRACT_CPU_ISA and MILLSTONE_UNPROVEN: {error}"));
            Host::detect()
        });
        Box::new(or_abort(Engine::new(host)))
    })
}

#[inline(always)]
fn product<T: Float>([alpha, beta]: [T; 2]) -> Product<'static, T> {
    Product::new().engine(engine()).executor(&Threads).alpha(alpha).beta(beta)
}

/// With checked arguments only memory can run out. BLAS has no way to say so, and to return would be to lie.
#[inline(always)]
fn or_abort<T>(result: Result<T>) -> T {
    #[cold]
    fn abort(error: millstone::Error) -> ! {
        complain(format_args!("{error}"));
        std::process::abort()
    }
    result.unwrap_or_else(|error| abort(error))
}

/// The type of `A` and `B`. The pointers of its functions must be valid for their shapes.
pub trait Input: Sized {
    type Output: Float + Classify;

    unsafe fn gemm(gemm: Gemm, inputs: [*const Self; 2], c: *mut Self::Output, factors: [Self::Output; 2]);

    /// The whole batch in one call, if it can be made one.
    unsafe fn at_once(_: Batch, _: [*const Self; 2], _: *mut Self::Output, _: [Self::Output; 2]) -> bool {
        false
    }

    unsafe fn batch(batch: Batch, [a, b]: [*const Self; 2], c: *mut Self::Output, factors: [Self::Output; 2]) {
        // SAFETY: the caller has each item's matrices.
        unsafe {
            if !Self::at_once(batch, [a, b], c, factors) {
                for item in 0..batch.items as isize {
                    let [to_a, to_b, to_c] = batch.strides.map(|stride| item * stride);
                    let inputs = [a.wrapping_offset(to_a), b.wrapping_offset(to_b)];
                    Self::gemm(batch.gemm, inputs, c.wrapping_offset(to_c), factors);
                }
            }
        }
    }
}

macro_rules! real_inputs {
    ($($real:ty),*) => {$(
        impl Input for $real {
            type Output = Self;

            #[inline(always)]
            unsafe fn gemm(gemm: Gemm, inputs: [*const Self; 2], c: *mut Self, factors: [Self; 2]) {
                // SAFETY: the caller's promises are the same.
                unsafe { matmul(gemm.shapes, gemm.in_order(inputs), c, factors) }
            }

            unsafe fn at_once(batch: Batch, inputs: [*const Self; 2], c: *mut Self, factors: [Self; 2]) -> bool {
                // SAFETY: as above.
                unsafe { matmul_batch(batch, inputs, c, factors) }
            }
        }
    )*};
}
real_inputs!(f32, f64);

#[inline(always)]
unsafe fn views<'a, T: Float>(
    shapes: [Shape; 3],
    [a, b]: [*const T; 2],
    c: *mut T,
) -> (MatRef<'a, T>, MatRef<'a, T>, MatMut<'a, T>) {
    // SAFETY: the caller has these matrices, and a checked leading dimension keeps the output's elements apart.
    unsafe { (MatRef::from_raw(a, shapes[0]), MatRef::from_raw(b, shapes[1]), MatMut::from_raw(c, shapes[2])) }
}

/// A small product raises no spurious flag, which is as well: reading the flags would take as long as it does.
#[inline(always)]
unsafe fn matmul<T: Float + Classify>(shapes: [Shape; 3], inputs: [*const T; 2], output: *mut T, factors: [T; 2]) {
    // SAFETY: the caller's promises are the same.
    unsafe {
        let (a, b, mut c) = views(shapes, inputs, output);
        let has_finite_factors = factors[0].is_finite() && factors[1].is_finite();
        if !(has_finite_factors && or_abort(product(factors).matmul_if_small(a, b, &mut c))) {
            // A copy, so that the small path can keep the original in registers.
            matmul_checking_flags(
                [Shape { ..shapes[0] }, Shape { ..shapes[1] }, Shape { ..shapes[2] }],
                inputs,
                output,
                factors,
            );
        }
    }
}

#[inline(never)]
unsafe fn matmul_checking_flags<T: Float + Classify>(
    shapes: [Shape; 3],
    inputs: [*const T; 2],
    output: *mut T,
    factors: [T; 2],
) {
    // SAFETY: the caller's promises are the same.
    let ((a, b, c), operands) =
        unsafe { (views(shapes, inputs, output), Operands::new(shapes, inputs, output, factors)) };
    raising_only_deserved([operands], || or_abort(product(factors).matmul(a, b, c)));
}

/// Does nothing, and says so, if the items' outputs overlap: they must then be computed in turn.
unsafe fn matmul_batch<T: Float + Classify>(batch: Batch, [a, b]: [*const T; 2], c: *mut T, factors: [T; 2]) -> bool {
    let (shapes, [to_a, to_b, to_c]) = (batch.gemm.shapes, batch.strides);
    let [(a, to_a), (b, to_b)] = batch.gemm.in_order([(a, to_a), (b, to_b)]);
    let dims = shapes.map(|shape| [batch.items, shape.rows, shape.cols]);
    let strides = [0, 1, 2].map(|at| [[to_a, to_b, to_c][at], shapes[at].row_stride, shapes[at].col_stride]);
    // SAFETY: the caller has each item's matrices.
    let views = unsafe {
        (
            TensorRef::from_raw(a, &dims[0], &strides[0]),
            TensorRef::from_raw(b, &dims[1], &strides[1]),
            TensorMut::from_raw(c, &dims[2], &strides[2]),
        )
    };
    let (Ok(left), Ok(right), Ok(output)) = views else { return false };
    let item = |item: isize| {
        let inputs = [a.wrapping_offset(item * to_a), b.wrapping_offset(item * to_b)];
        // SAFETY: as above.
        unsafe { Operands::new(shapes, inputs, c.wrapping_offset(item * to_c), factors) }
    };
    let items = (0..batch.items as isize).map(item);
    raising_only_deserved(items, || or_abort(product(factors).matmul_batch(left, right, output)));
    true
}

#[inline(always)]
pub unsafe fn gemv<T: Float + Classify>(Gemv(shapes): Gemv, [a, x]: [*const T; 2], y: *mut T, factors: [T; 2]) {
    // With a negative increment, the pointer is to the last element.
    let first = |vector: Shape| (1 - vector.cols as isize) * vector.col_stride.min(0);
    // Unlike GEMM, GEMV leaves its output alone when there is nothing to sum.
    if shapes[0].cols > 0 {
        let (x, y) = (x.wrapping_offset(first(shapes[0])), y.wrapping_offset(first(shapes[2])));
        // SAFETY: the caller's promises are the same.
        unsafe { matmul(shapes, [x, a], y, factors) }
    }
}

impl Input for bf16 {
    type Output = f32;

    unsafe fn gemm(gemm: Gemm, inputs: [*const Self; 2], output: *mut f32, factors: [f32; 2]) {
        let ([x, w, y], inputs) = (gemm.shapes, gemm.in_order(inputs));
        // SAFETY: the caller's promises are the same, and empty inputs are never read.
        unsafe {
            if x.cols == 0 || y.rows == 0 || factors[0] == 0.0 {
                let (x, w) = (Shape { cols: 0, ..x }, Shape { rows: 0, ..w });
                return matmul([x, w, y], [std::ptr::null(); 2], output, factors);
            }
            let operands = Operands::new(gemm.shapes, inputs, output, factors);
            raising_only_deserved([operands], || matmul_in_slabs(gemm.shapes, inputs, output, factors));
        }
    }
}

/// Kernels read `bf16` weights only when they are packed, so one operand is, a slab at a time.
unsafe fn matmul_in_slabs(
    [x, w, y]: [Shape; 3],
    [activations, weights]: [*const bf16; 2],
    output: *mut f32,
    factors: [f32; 2],
) {
    const SLAB_WEIGHTS: usize = 1 << 21;
    const TILE_FEATURES: usize = 128;
    let w = w.transposed();
    let slab = (SLAB_WEIGHTS / w.cols).next_multiple_of(TILE_FEATURES).max(TILE_FEATURES);
    for first in (0..w.rows).step_by(slab) {
        let (rows, first) = (slab.min(w.rows - first), first as isize);
        // SAFETY: the slab lies within the caller's matrices.
        let (x, w, y) = unsafe {
            (
                MatRef::from_raw(activations, x),
                MatRef::from_raw(weights.offset(first * w.row_stride), Shape { rows, ..w }),
                MatMut::from_raw(output.offset(first * y.col_stride), Shape { cols: rows, ..y }),
            )
        };
        // The activations are `bf16` already, so fast precision rounds nothing.
        let packed = or_abort(PackedWeights::for_engine(engine(), w));
        or_abort(product(factors).precision(Precision::Fast).linear(x, &packed, y));
    }
}
