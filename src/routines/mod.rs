//! The safe API for what lies between products: elementwise work, conversions and operators on rows.

mod io;
mod map;
mod moves;
mod quantize;
mod rotary;
mod rows;
mod split;
mod stack;

pub use self::io::{InOut, Input, Output};
pub use self::rotary::{Pairing, Rotary};
pub use self::rows::Norm;
#[cfg(feature = "convolution")]
pub(crate) use self::rows::are_surely_finite;
use crate::context::{Context, context_methods};

/// The options of one call of an elementwise or row operator.
///
/// Each works [in place or not](InOut), on slices, matrices or tensors with any strides. Floats may be `f32`, `f16` or
/// `bf16` on either side, and are computed in `f32`.
///
/// ```
/// use millstone::{MatMut, Norm, Operand, Pool, Routines, Step, f16};
///
/// let mut x = [-1.0f32, 0.0, 1.0, 2.0];
/// Routines::new().map(&[Step::Relu], &mut x)?;
///
/// // Several steps in one trip through memory, into another type.
/// let (gate, mut y) = ([1.0, 2.0, 3.0, 4.0], [f16::ZERO; 4]);
/// Routines::new().map(&[Step::Silu, Step::Mul(Operand::PerColumn(&gate))], (&x, &mut y))?;
///
/// let pool = Pool::new();
/// Routines::new().executor(&pool).rms_norm(Norm::new(1e-5).scale(&gate), &mut x)?;
/// Routines::new().softmax(MatMut::row_major(&mut x, 2, 2)?)?;
/// assert_eq!(x[..2], [0.5, 0.5]);
/// # Ok::<(), millstone::Error>(())
/// ```
#[derive(Default)]
#[must_use = "it does nothing until it is given an operator"]
pub struct Routines<'a> {
    context: Context<'a>,
}

impl<'a> Routines<'a> {
    /// A call on the native engine and the calling thread.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    context_methods!('a);
}
