//! The operators of a graph, and how each runs.

mod attention;
mod bounds;
mod byte_matmul;
mod context;
mod copies;
mod elementwise;
mod epilogue;
mod expansion;
mod images;
mod interpolate;
mod linear;
mod map;
mod masks;
mod matmul;
mod memo;
mod multi_head;
mod narrow;
mod quantize;
mod recurrent;
mod reduce;
mod rotary;
mod rows;
mod steps;
mod types;
mod views;

use anyhow::{Result, bail};
use millstone::Step;
use smallvec::{SmallVec, smallvec};

pub use self::context::{Call, Context, Host, Inputs, Runtime, Serial, Stage, Trace};
pub use self::elementwise::{Arithmetic, Comparison, Function};
pub use self::expansion::Expansion;
pub use self::images::{Convolution, Convolve, Pooled};
pub use self::interpolate::Coordinates;
pub use self::linear::{Linear, MAX_INTEGER_DEPTH, MatMulNBits, Projections, pack_bytes};
pub use self::multi_head::{MultiHead, Slot};
pub use self::recurrent::{Cell, Recurrent};
pub use self::reduce::Reduction;
pub use self::rotary::Rotate;
pub use self::rows::Axes;
pub use self::types::Types;
pub use self::views::{Length, View, axes_between, axis_of};
use crate::tensor::{Tensor, Type};

/// What a node computes. Inputs are those of the ONNX operator of that name, unless it says otherwise.
///
/// Floats are `f32`, but for the operators that only move elements.
#[derive(Clone, Debug)]
pub enum Op {
    /// Another view of the input.
    View(View),
    /// With its bounds as inputs.
    Slice,
    /// Along this axis. Floats of several types take that of the first.
    Concat(i64),
    /// Along this axis.
    Gather(i64),
    /// With a constant value, which has no axes.
    Pad,
    /// The lengths of the axes from `start` up to `end`.
    #[allow(missing_docs)]
    Shape { start: i64, end: i64 },
    /// Of integers.
    Range,
    /// To this type.
    Cast(Type),
    /// One of millstone's that takes no tensor.
    Step(Step<'static>),
    /// Of two inputs that broadcast together.
    Arithmetic(Arithmetic),
    /// Of two inputs that broadcast together.
    Compare(Comparison),
    /// Of each element.
    Function(Function),
    /// Chooses between its second and third inputs.
    Where,
    /// A softmax, or its logarithm. A safe one gives 0 in place of NaN, as for a query whose keys are all masked.
    #[allow(missing_docs)]
    Softmax { axes: Axes, is_log: bool, is_safe: bool },
    /// A layer norm or an RMS norm, with no scale and no bias.
    #[allow(missing_docs)]
    Norm { axes: Axes, epsilon: f32, subtracts_mean: bool },
    /// Of numbers of any type.
    #[allow(missing_docs)]
    Reduce { axes: Axes, reduction: Reduction, keeps_axes: bool },
    /// Of matrices, vectors or batches.
    MatMul,
    /// With both zero points.
    MatMulInteger,
    /// On NCHW images and their weights. For 8 bits, both zero points follow, and perhaps a bias. It then gives `i32`.
    Conv(Convolution),
    /// On NCHW images.
    Pool(Pooled),
    /// Its scales and zero points broadcast to its input.
    Quantize,
    /// Its scales and zero points broadcast to its input.
    Dequantize,
    /// `DynamicQuantizeLinear`, with its three outputs.
    QuantizeDynamic,

    // Only this crate makes the rest.
    #[doc(hidden)]
    Input,
    #[doc(hidden)]
    Constant(Tensor),
    /// What is left of a node that nothing reads.
    #[doc(hidden)]
    Removed,
    /// A tensor of numbers and of its inputs' lengths.
    #[doc(hidden)]
    Lengths { lengths: Vec<Length<usize>>, dims: Vec<usize> },
    #[doc(hidden)]
    Interpolate(Coordinates),
    #[doc(hidden)]
    MatMulNBits(MatMulNBits),
    #[doc(hidden)]
    MultiHead(MultiHead),
    #[doc(hidden)]
    Rotate(Rotate),
    /// Rotary embedding as models spell it out. The other inputs are the cosines, the sines and where the halves meet.
    #[doc(hidden)]
    RotateHalves,
    /// Each byte becomes its entry in the second input.
    #[doc(hidden)]
    Lookup,
    #[doc(hidden)]
    Recurrent(Recurrent),
    /// Arithmetic on two quantised tensors, each with its one scale and zero point.
    #[doc(hidden)]
    Combine(Arithmetic),
    /// Only its stages.
    #[doc(hidden)]
    Map,
    /// Queries, transposed keys and values. Its stages lead from the scores to the weights.
    #[doc(hidden)]
    Attend,
    /// `MatMulInteger` and its stages, a softmax along these axes, and `DynamicQuantizeLinear`.
    #[doc(hidden)]
    ByteWeights(Axes),
    #[doc(hidden)]
    Linear(Linear),
    #[doc(hidden)]
    Projections(Projections),
    #[doc(hidden)]
    Convolve(Convolve),
    #[doc(hidden)]
    Expansion(Box<Expansion>),
}

pub type Outputs = SmallVec<[Tensor; 1]>;

impl Op {
    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Outputs> {
        let cx = call.cx;
        Ok(smallvec![match self {
            Self::View(view) => view.run(call)?,
            Self::Slice => views::slice(call)?,
            Self::Concat(axis) => {
                cx.concat(&SmallVec::<[_; 4]>::from_iter(call.inputs.iter().flatten().copied()), *axis, call.target(0))?
            }
            Self::Gather(axis) => copies::gather(call, *axis)?,
            Self::Shape { start, end } => views::shape(call, *start, *end)?,
            Self::Lengths { lengths, dims } => views::listed(call, lengths, dims)?,
            Self::Pad => copies::pad(call)?,
            Self::Range => copies::range(call)?,
            Self::Cast(to) => cx.cast(call.input(0)?, *to)?,
            Self::Arithmetic(arithmetic) if call.input(0)?.kind() != Type::F32 => {
                cx.arithmetic(*arithmetic, call.input(0)?, call.input(1)?)?
            }
            Self::Step(_) | Self::Arithmetic(_) => {
                let stage = Stage::with(self, call.optional(1));
                cx.apply(call.input(0)?.clone(), &[stage], call.target(0))?
            }
            Self::Map => cx.apply(call.input(0)?.clone(), call.stages, call.target(0))?,
            Self::Compare(comparison) => cx.compare(*comparison, call.input(0)?, call.input(1)?)?,
            Self::Function(function) => cx.function(*function, call.input(0)?)?,
            Self::Where => match [call.input(0)?, call.input(1)?, call.input(2)?] {
                inputs @ [_, a, b] if a.len() == 1 && b.len() == 1 => cx.select_mask(inputs)?,
                [condition, a, b] => cx.select(condition, a, b)?,
            },
            Self::Softmax { axes, is_log, is_safe } => rows::softmax(call, axes, *is_log, *is_safe)?,
            Self::Norm { axes, epsilon, subtracts_mean } => rows::norm(call, axes, *epsilon, *subtracts_mean)?,
            Self::Reduce { axes, reduction, keeps_axes } => reduce::reduce(call, axes, *reduction, *keeps_axes)?,
            Self::MatMul => matmul::floats(call)?,
            Self::MatMulInteger => byte_matmul::integers(call)?,
            Self::Conv(convolution) => convolution.pack(&call.inputs[1..], None, false)?.run(call)?,
            Self::Convolve(convolve) => convolve.run(call)?,
            Self::Expansion(expansion) => expansion.run(call)?,
            Self::Pool(pooled) => pooled.run(call)?,
            Self::Interpolate(coordinates) => coordinates.run(call)?,
            Self::Quantize => quantize::quantize(call)?,
            Self::Dequantize => quantize::dequantize(call, None)?,
            Self::Combine(arithmetic) => quantize::dequantize(call, Some(*arithmetic))?,
            Self::QuantizeDynamic => return quantize::dynamic(cx, call.input(0)?, None),
            Self::ByteWeights(axes) => return byte_matmul::weights(call, axes),
            Self::MatMulNBits(nbits) => nbits.pack(&call.inputs[1..])?.run(call)?,
            Self::Linear(linear) => linear.run(call)?,
            Self::Projections(projections) => return projections.run(call),
            Self::Attend => attention::attend(call)?,
            Self::MultiHead(multi_head) => return multi_head.run(call),
            Self::Rotate(rotate) => rotate.run(call)?,
            Self::RotateHalves => rotary::halves(call)?,
            Self::Lookup => quantize::lookup(call)?,
            Self::Recurrent(recurrent) => return recurrent.run(call),
            Self::Constant(tensor) => tensor.clone(),
            Self::Input | Self::Removed => bail!("{self:?} does not run"),
        }])
    }
}
