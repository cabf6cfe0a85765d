//! Elementwise and row operators.

use millstone::{Norm, Pairing, Rotary, Routines, bf16, f16};

use crate::context::{Place, millstone_context};
use crate::pack::millstone_quantization;
use crate::pointers::{self, check, reserves_room};
use crate::status::{Result, guard, millstone_status, unknown};
use crate::steps::{Steps, Target, millstone_step};
use crate::tensor::millstone_tensor;
use crate::view::{Input, Output, Span};

/// What `millstone_reduce` finds in each row: a `MILLSTONE_REDUCE_*`.
pub type millstone_reduction = u32;
/// The sum, as F32.
pub const MILLSTONE_REDUCE_SUM: millstone_reduction = 1;
/// The least value as F32, or NaN if there is one.
pub const MILLSTONE_REDUCE_MIN: millstone_reduction = 2;
/// The greatest value as F32, or NaN if there is one.
pub const MILLSTONE_REDUCE_MAX: millstone_reduction = 3;
/// The column of the first greatest value, as SIZE. NaN counts as the greatest.
pub const MILLSTONE_REDUCE_ARGMAX: millstone_reduction = 4;

/// Which elements of a head rotate together: a `MILLSTONE_PAIR_*`.
pub type millstone_pairing = u32;
/// Each of the first half with the same of the second, as in GPT-NeoX.
pub const MILLSTONE_PAIR_HALVES: millstone_pairing = 0;
/// Each with its neighbour, as in GPT-J and Llama's GGUF files.
pub const MILLSTONE_PAIR_ADJACENT: millstone_pairing = 1;

/// The options of a layer norm or an RMS norm.
#[repr(C)]
pub struct millstone_norm_options {
    /// What is added under the square root.
    epsilon: f32,
    /// An F32 factor for each column, unless it is absent.
    scale: millstone_tensor,
    /// What is then added to each column, unless it is absent.
    bias: millstone_tensor,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_norm_options);

impl millstone_norm_options {
    fn translate(&self, outputs: &[Span]) -> Result<Norm<'_>> {
        let norm = Norm::new(self.epsilon);
        let norm = self.scale.optional_slice("scale", outputs)?.map_or(norm, |scale| norm.scale(scale));
        Ok(self.bias.optional_slice("bias", outputs)?.map_or(norm, |bias| norm.bias(bias)))
    }
}

/// The options of `millstone_rotary`.
#[repr(C)]
pub struct millstone_rotary_options {
    /// Which elements rotate together.
    pairing: millstone_pairing,
    /// The heads in a row, which all rotate by the same angles; 0 for 1.
    heads: usize,
    /// SIZE: the row of the tables that each token takes. If absent, each takes its own.
    positions: millstone_tensor,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_rotary_options);

/// The checked arguments that routines share.
struct Call<'a> {
    routines: Routines<'a>,
    /// Absent if the call works in place.
    x: Option<Input<'a>>,
    y: Output<'a>,
    spans: [Span; 1],
}

impl<'a> Call<'a> {
    /// # Safety
    /// The context must be null or live.
    unsafe fn new(context: *const millstone_context, x: &'a millstone_tensor, y: &'a millstone_tensor) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        let (place, output) = (unsafe { Place::of(context) }?, y.output("y", &[])?);
        let spans = [output.span()];
        let x = (!x.is_same(y)).then(|| x.input("x", &spans)).transpose()?;
        Ok(Self { routines: placed!(Routines::new(), place), x, y: output, spans })
    }

    /// The parts of a call that cannot work in place.
    fn apart(self) -> Result<(Routines<'a>, Input<'a>, Output<'a>)> {
        match self.x {
            Some(x) => Ok((self.routines, x, self.y)),
            None => refuse!(MILLSTONE_OVERLAP, "this routine does not work in place"),
        }
    }
}

/// Calls a method of [`Routines`] on a call's floats, in place or not.
macro_rules! on_floats {
    ($call:expr, $method:ident($($argument:expr),*)) => {{
        let Call { routines, x, y, .. } = $call;
        with_type!(Y: floats = y => match (x, y.tensor::<Y>()?) {
            (None, y) => Result::Ok(routines.$method($($argument,)* y)?),
            (Some(x), y) => with_type!(X: floats = x => routines.$method($($argument,)* (x.tensor::<X>()?, y))),
        })
    }};
}

/// Applies the steps in order to each element. With no steps, it converts from one float type to another.
///
/// Like the five functions after it, it takes F32, F16 or BF16, and works in place if `y` is `x`. Every routine takes
/// tensors of any rank and strides, whose rows run along the last dimension and are counted in row-major order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_map(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
    steps: *const millstone_step,
    step_count: usize,
) -> millstone_status {
    guard(|| {
        let mut room = Steps::new();
        // SAFETY: the header's contract.
        let call = unsafe { Call::new(context, &x, &y) }?;
        // SAFETY: the same.
        let steps = unsafe { room.translate(steps, step_count, Target::new(&call.y, &call.spans)) }?;
        on_floats!(call, map(steps))
    })
}

/// The softmax of each row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_softmax(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
) -> millstone_status {
    // SAFETY: the header's contract.
    let call = || unsafe { Call::new(context, &x, &y) };
    guard(|| on_floats!(call()?, softmax()))
}

/// The logarithm of each row's softmax.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_log_softmax(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
) -> millstone_status {
    // SAFETY: the header's contract.
    let call = || unsafe { Call::new(context, &x, &y) };
    guard(|| on_floats!(call()?, log_softmax()))
}

/// Each row less its mean, over the square root of its variance plus epsilon.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_layer_norm(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
    options: *const millstone_norm_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (call, options) = unsafe { (Call::new(context, &x, &y)?, pointers::options(options, "options")?) };
        let norm = options.translate(&call.spans)?;
        on_floats!(call, layer_norm(norm))
    })
}

/// Each row over the square root of its mean square plus epsilon.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_rms_norm(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
    options: *const millstone_norm_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (call, options) = unsafe { (Call::new(context, &x, &y)?, pointers::options(options, "options")?) };
        let norm = options.translate(&call.spans)?;
        on_floats!(call, rms_norm(norm))
    })
}

/// Rotates each pair `(a, b)` of each token's row to `(a cos - b sin, b cos + a sin)`.
///
/// The tables are F32, with contiguous rows and a column for each pair. The rest of a head keeps its values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_rotary(
    context: *const millstone_context,
    x: millstone_tensor,
    cosines: millstone_tensor,
    sines: millstone_tensor,
    y: millstone_tensor,
    options: *const millstone_rotary_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (call, options) = unsafe { (Call::new(context, &x, &y)?, pointers::options(options, "options")?) };
        let pairing = match options.pairing {
            MILLSTONE_PAIR_HALVES => Pairing::Halves,
            MILLSTONE_PAIR_ADJACENT => Pairing::Adjacent,
            other => return unknown("millstone_pairing", other),
        };
        let (cosines, sines) = (cosines.input("cosines", &call.spans)?, sines.input("sines", &call.spans)?);
        let rotary = Rotary::new(pairing, cosines.matrix()?, sines.matrix()?).heads(options.heads.max(1));
        let positions = options.positions.optional_slice("positions", &call.spans)?;
        let rotary = positions.map_or(rotary, |positions| rotary.positions(positions));
        on_floats!(call, rotary(rotary))
    })
}

/// Reduces each row of floats to one element of `y`, which has no gaps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_reduce(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
    reduction: millstone_reduction,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (routines, x, y) = unsafe { Call::new(context, &x, &y) }?.apart()?;
        with_type!(X: floats = x => match (reduction, x.tensor::<X>()?) {
            (MILLSTONE_REDUCE_SUM, x) => routines.sum(x, y.slice()?),
            (MILLSTONE_REDUCE_MIN, x) => routines.min(x, y.slice()?),
            (MILLSTONE_REDUCE_MAX, x) => routines.max(x, y.slice()?),
            (MILLSTONE_REDUCE_ARGMAX, x) => routines.argmax(x, y.slice()?),
            _ => return unknown("millstone_reduction", reduction),
        })
    })
}

/// Replaces each I8 or U8 with the entry for its bits among 256 of `y`'s type. It works in place if `y` is `x`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_lookup(
    context: *const millstone_context,
    x: millstone_tensor,
    table: millstone_tensor,
    y: millstone_tensor,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let Call { routines, x, y, spans } = unsafe { Call::new(context, &x, &y) }?;
        with_type!(Y: [i8, u8] = y => {
            let Ok(table) = table.input("table", &spans)?.slice::<Y>()?.try_into() else {
                return refuse!(MILLSTONE_SIZE_MISMATCH, "a table has 256 entries");
            };
            match (x, y.tensor::<Y>()?) {
                (None, y) => Ok(routines.lookup::<Y>(table, y)?),
                (Some(x), y) => with_type!(X: [i8, u8] = x => routines.lookup::<Y>(table, (x.tensor::<X>()?, y))),
            }
        })
    })
}

/// Writes the columns of `x` as the rows of `y`, bit for bit, in each matrix of a batch. Both have one type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_transpose(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (routines, x, y) = unsafe { Call::new(context, &x, &y) }?.apart()?;
        with_type!(T: [f32, f64, f16, bf16, i8, u8, i32] = x => routines.transpose_batch(x.tensor::<T>()?, y.tensor::<T>()?))
    })
}

/// `round(x / scale) + zero_point` from floats to I8 or U8: saturated, with ties to even and NaN as the zero point.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_quantize(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
    quantization: *const millstone_quantization,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (routines, x, y) = unsafe { Call::new(context, &x, &y) }?.apart()?;
        // SAFETY: the same.
        let terms = unsafe { millstone_quantization::read(quantization, &[y.span()]) }?;
        with_type!(X: floats = x => with_type!(Y: [i8, u8] = y => {
            routines.quantize(terms, (x.tensor::<X>()?, y.tensor::<Y>()?))
        }))
    })
}

/// `(x - zero_point) * scale` from I8 or U8 to floats.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_dequantize(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
    quantization: *const millstone_quantization,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (routines, x, y) = unsafe { Call::new(context, &x, &y) }?.apart()?;
        // SAFETY: the same.
        let terms = unsafe { millstone_quantization::read(quantization, &[y.span()]) }?;
        with_type!(X: [i8, u8] = x => with_type!(Y: floats = y => {
            routines.dequantize(terms, (x.tensor::<X>()?, y.tensor::<Y>()?))
        }))
    })
}

/// Quantises floats to U8 so that their range and 0 just fit, as ONNX's DynamicQuantizeLinear does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_quantize_dynamic(
    context: *const millstone_context,
    x: millstone_tensor,
    y: millstone_tensor,
    scale: *mut f32,
    zero_point: *mut i32,
) -> millstone_status {
    guard(|| {
        check(scale, "scale").and(check(zero_point, "zero_point"))?;
        // SAFETY: the header's contract.
        let (routines, x, y) = unsafe { Call::new(context, &x, &y) }?.apart()?;
        let found = with_type!(X: floats = x => routines.quantize_dynamic((x.tensor::<X>()?, y.tensor::<u8>()?)))?;
        // SAFETY: both are aligned and not null, and so valid.
        unsafe { (*scale, *zero_point) = found };
        Ok(())
    })
}
