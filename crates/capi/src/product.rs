//! Products, unpacked and packed.

use millstone::{Float, Product, bf16, f16};

use crate::context::{Place, millstone_context};
use crate::pack::{millstone_quantization, millstone_weights};
use crate::pointers::{self, optional, required, reserves_room};
use crate::status::{Result, guard, millstone_status};
use crate::steps::{Steps, Target, millstone_step};
use crate::tensor::millstone_tensor;
use crate::types::{self, MILLSTONE_F64, Tagged, millstone_precision};
use crate::view::{Input, Output};

/// The options of a product or a convolution: `output = steps(alpha * sums + beta * output)`.
#[repr(C)]
pub struct millstone_product_options {
    /// Null for 1. At 0 the inputs are not read.
    alpha: *const f64,
    /// At 0 the output is not read, even if it holds NaN.
    beta: f64,
    /// The epilogue, which runs while the sums are in cache.
    steps: *const millstone_step,
    /// At most `MILLSTONE_MAX_STEPS`.
    step_count: usize,
    /// For packed weights.
    precision: millstone_precision,
    /// Unless 0, lets a CPU sum short runs in F16 against packed `f16` weights. That is faster, and can overflow.
    f16_sums: u32,
    /// What 8-bit activations stand for, in all or token by token.
    input: millstone_quantization,
    /// An 8-bit output needs this. It gets `round(value / scale) + zero_point`, saturated, with ties to even.
    output_scale: f32,
    /// The zero point of an 8-bit output.
    output_zero_point: i32,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_product_options);

impl millstone_product_options {
    #[inline(always)]
    pub(crate) fn product<'a, T: Float + Tagged>(
        &'a self,
        place: Place<'a>,
        room: &'a mut Steps<'a, T>,
        target: Target<'_>,
    ) -> Result<Product<'a, T>> {
        // SAFETY: the header's contract.
        let (alpha, steps) =
            unsafe { (optional(self.alpha, "alpha")?, room.translate(self.steps, self.step_count, target)?) };
        let mut product = placed!(Product::new(), place)
            .alpha(T::from_f64(alpha.copied().unwrap_or(1.0)))
            .beta(T::from_f64(self.beta))
            .epilogue(steps)
            .precision(types::precision(self.precision)?)
            .allow_f16_sums(self.f16_sums != 0);
        if let Some(input) = self.input.translate(target.spans)? {
            product = product.input_quantization(input);
        }
        if (self.output_scale, self.output_zero_point) != (0.0, 0) {
            product = product.output_quantization(self.output_scale, self.output_zero_point);
        }
        Ok(product)
    }
}

#[inline(always)]
fn multiply<T: Float + Tagged>(product: Product<'_, T>, a: Input<'_>, b: Input<'_>, c: Output<'_>) -> Result<()> {
    if [a.dims(), b.dims(), c.dims()].iter().all(|dims| dims.len() <= 2) {
        Ok(product.matmul(a.matrix()?, b.matrix()?, c.matrix()?)?)
    } else {
        Ok(product.matmul_batch(a.tensor()?, b.tensor()?, c.tensor()?)?)
    }
}

/// `c = a * b`, all F32 or all F64. Dimensions before the last two make a batch, and the inputs' broadcast to `c`'s.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_matmul(
    context: *const millstone_context,
    a: millstone_tensor,
    b: millstone_tensor,
    c: millstone_tensor,
    options: *const millstone_product_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (place, options) = unsafe { (Place::of(context)?, pointers::options(options, "options")?) };
        let c = c.output("c", &[])?;
        let spans = [c.span()];
        let (a, b, target) = (a.input("a", &spans)?, b.input("b", &spans)?, Target::new(&c, &spans));
        with_type!(T: [f32, f64] = c => multiply::<T>(options.product(place, &mut Steps::new(), target)?, a, b, c))
    })
}

/// `y = x * transpose(weights)`, where `x` is n x k and `y` is n x m.
///
/// F64 weights take F64 on both sides. Any others take F32, F16 or BF16, to those or to I8 or U8. 8-bit weights also
/// take I8 or U8, and can then give their exact sums as I32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_linear(
    context: *const millstone_context,
    x: millstone_tensor,
    weights: *const millstone_weights,
    y: millstone_tensor,
    options: *const millstone_product_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (place, weights, options) =
            unsafe { (Place::of(context)?, required(weights, "weights")?, pointers::options(options, "options")?) };
        let (weights, y) = (weights.single()?, y.output("y", &[])?);
        let spans = [y.span()];
        let (x, target) = (x.input("x", &spans)?, Target::new(&y, &spans));
        if x.tag() == MILLSTONE_F64 {
            let mut room = Steps::new();
            let product = options.product(place, &mut room, target)?;
            return Ok(product.linear(x.matrix::<f64>()?, weights, y.matrix::<f64>()?)?);
        }
        let mut room = Steps::new();
        let product = options.product(place, &mut room, target)?;
        with_type!(X: [f32, f16, bf16, i8, u8] = x => {
            let x = x.matrix::<X>()?;
            with_type!(Y: outputs = y => product.linear(x, weights, y.matrix::<Y>()?))
        })
    })
}
