//! The steps of epilogues and of `millstone_map`.

use std::mem::MaybeUninit;

use millstone::{Channels, Float, Operand, Step, TensorRef};

use crate::pointers::array;
use crate::status::{Result, unknown};
use crate::tensor::millstone_tensor;
use crate::types::{MILLSTONE_BF16, MILLSTONE_F16, Tagged};
use crate::view::{Output, Span};

/// The most steps in one list.
pub const MILLSTONE_MAX_STEPS: usize = 16;

/// What a step makes of each value `x`, from `MILLSTONE_ADD` to `MILLSTONE_COS`. F64 products take only
/// ADD, MUL, CLAMP and RELU.
pub type millstone_step_kind = u32;
/// `x + operand`.
pub const MILLSTONE_ADD: millstone_step_kind = 1;
/// `x - operand`.
pub const MILLSTONE_SUB: millstone_step_kind = 2;
/// `x * operand`.
pub const MILLSTONE_MUL: millstone_step_kind = 3;
/// `x / operand`.
pub const MILLSTONE_DIV: millstone_step_kind = 4;
/// The lesser of `x` and the operand, or NaN if either is.
pub const MILLSTONE_MIN: millstone_step_kind = 5;
/// The greater of `x` and the operand, or NaN if either is.
pub const MILLSTONE_MAX: millstone_step_kind = 6;
/// `x` held between `a` and `b`.
pub const MILLSTONE_CLAMP: millstone_step_kind = 7;
/// `x`, or 0 if it is negative.
pub const MILLSTONE_RELU: millstone_step_kind = 8;
/// `x`, or `a * x` if it is negative.
pub const MILLSTONE_LEAKY_RELU: millstone_step_kind = 9;
/// `a * x + b`, held between 0 and 1.
pub const MILLSTONE_HARD_SIGMOID: millstone_step_kind = 10;
/// `x` times `x / 6 + 1 / 2` held between 0 and 1.
pub const MILLSTONE_HARD_SWISH: millstone_step_kind = 11;
/// `exp(x)`.
pub const MILLSTONE_EXP: millstone_step_kind = 12;
/// `tanh(x)`.
pub const MILLSTONE_TANH: millstone_step_kind = 13;
/// `1 / (1 + exp(-x))`.
pub const MILLSTONE_SIGMOID: millstone_step_kind = 14;
/// `x` times its sigmoid.
pub const MILLSTONE_SILU: millstone_step_kind = 15;
/// `erf(x)`.
pub const MILLSTONE_ERF: millstone_step_kind = 16;
/// `x * (1 + erf(x / sqrt(2))) / 2`.
pub const MILLSTONE_GELU: millstone_step_kind = 17;
/// GELU's approximation by `tanh`.
pub const MILLSTONE_GELU_TANH: millstone_step_kind = 18;
/// `log(1 + exp(x))`.
pub const MILLSTONE_SOFTPLUS: millstone_step_kind = 19;
/// `log(x)`.
pub const MILLSTONE_LOG: millstone_step_kind = 20;
/// `sqrt(x)`.
pub const MILLSTONE_SQRT: millstone_step_kind = 21;
/// gpt-oss's `g * sigmoid(a * g) * (u + 1)`, where `g` is `x` held under `b`, and `u` is the operand held between `-b`
/// and `b`. The operand's tensor must be present.
pub const MILLSTONE_CLAMPED_SWIGLU: millstone_step_kind = 22;
/// `sin(x)`.
pub const MILLSTONE_SIN: millstone_step_kind = 23;
/// `cos(x)`.
pub const MILLSTONE_COS: millstone_step_kind = 24;

/// One step of an epilogue or a map. Each rounds on its own, and NaN stays NaN.
#[repr(C)]
pub struct millstone_step {
    /// What it computes.
    kind: millstone_step_kind,
    /// Its first parameter; or its operand, if the tensor is absent.
    a: f64,
    /// Its second parameter.
    b: f64,
    /// Floats that broadcast to the output as in NumPy, so a vector has a value for each column. Only a vector or a
    /// matrix may have 16 bits. In a convolution it is a vector with one for each channel, or has the output's size.
    operand: millstone_tensor,
}

/// The output that steps apply to.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    /// Those of all the call's outputs.
    pub spans: &'a [Span],
    pub size: [usize; 2],
    /// Present if it holds images.
    pub channels: Option<Channels>,
}

impl<'a> Target<'a> {
    #[inline(always)]
    pub fn new(output: &Output<'_>, spans: &'a [Span]) -> Self {
        Self { spans, size: output.size(), channels: None }
    }
}

/// What a step lends to its translation.
struct Room<'a, T> {
    broadcast: Option<millstone_tensor>,
    batch: Option<TensorRef<'a, T>>,
}

/// Room for the translation of a list of steps, so that a call allocates nothing. Clearing it all would take longer than
/// a small product does.
pub(crate) struct Steps<'a, T> {
    rooms: [MaybeUninit<Room<'a, T>>; MILLSTONE_MAX_STEPS],
    steps: [MaybeUninit<Step<'a, T>>; MILLSTONE_MAX_STEPS],
}

impl<'a, T: Float + Tagged> Steps<'a, T> {
    pub fn new() -> Self {
        Self {
            rooms: [const { MaybeUninit::uninit() }; MILLSTONE_MAX_STEPS],
            steps: [const { MaybeUninit::uninit() }; MILLSTONE_MAX_STEPS],
        }
    }

    /// # Safety
    /// The steps must keep the header's contract for `'a`.
    #[inline(always)]
    pub unsafe fn translate(
        &'a mut self,
        steps: *const millstone_step,
        count: usize,
        target: Target<'_>,
    ) -> Result<&'a [Step<'a, T>]> {
        // SAFETY: the caller's promise is the same.
        let steps = unsafe { array(steps, count, MILLSTONE_MAX_STEPS, "steps") }?;
        for ((step, room), translation) in steps.iter().zip(&mut self.rooms).zip(&mut self.steps) {
            translation.write(step.translate(room.write(Room { broadcast: None, batch: None }), target)?);
        }
        // SAFETY: the loop has written these.
        Ok(unsafe { self.steps[..count].assume_init_ref() })
    }
}

impl millstone_step {
    fn translate<'a, T: Float + Tagged>(
        &'a self,
        room: &'a mut Room<'a, T>,
        target: Target<'_>,
    ) -> Result<Step<'a, T>> {
        let (a, b) = (T::from_f64(self.a), T::from_f64(self.b));
        Ok(match self.kind {
            MILLSTONE_ADD => Step::Add(self.operand(room, target)?),
            MILLSTONE_SUB => Step::Sub(self.operand(room, target)?),
            MILLSTONE_MUL => Step::Mul(self.operand(room, target)?),
            MILLSTONE_DIV => Step::Div(self.operand(room, target)?),
            MILLSTONE_MIN => Step::Min(self.operand(room, target)?),
            MILLSTONE_MAX => Step::Max(self.operand(room, target)?),
            MILLSTONE_CLAMP => Step::Clamp { min: a, max: b },
            MILLSTONE_RELU => Step::Relu,
            MILLSTONE_LEAKY_RELU => Step::LeakyRelu(a),
            MILLSTONE_HARD_SIGMOID => Step::HardSigmoid { alpha: a, beta: b },
            MILLSTONE_HARD_SWISH => Step::HardSwish,
            MILLSTONE_EXP => Step::Exp,
            MILLSTONE_TANH => Step::Tanh,
            MILLSTONE_SIGMOID => Step::Sigmoid,
            MILLSTONE_SILU => Step::Silu,
            MILLSTONE_ERF => Step::Erf,
            MILLSTONE_GELU => Step::Gelu,
            MILLSTONE_GELU_TANH => Step::GeluTanh,
            MILLSTONE_SOFTPLUS => Step::Softplus,
            MILLSTONE_LOG => Step::Log,
            MILLSTONE_SQRT => Step::Sqrt,
            MILLSTONE_SIN => Step::Sin,
            MILLSTONE_COS => Step::Cos,
            MILLSTONE_CLAMPED_SWIGLU => {
                // `a` is alpha here, so it cannot stand for an absent operand.
                self.operand.input("operand", target.spans)?;
                Step::ClampedSwiglu { up: self.operand(room, target)?, alpha: a, limit: b }
            }
            kind => return unknown("millstone_step_kind", kind),
        })
    }

    fn operand<'a, T: Float + Tagged>(
        &'a self,
        room: &'a mut Room<'a, T>,
        target: Target<'_>,
    ) -> Result<Operand<'a, T>> {
        let Some(operand) = self.operand.optional("operand", target.spans)? else {
            return Ok(Operand::Scalar(T::from_f64(self.a)));
        };
        match (target.channels, operand.dims()) {
            (Some(channels), [_]) => return Ok(channels.per_channel(operand.slice()?)),
            (Some(channels), _) => return Ok(Operand::Batch(room.batch.insert(channels.matrices(operand.tensor()?)?))),
            (None, &[len]) if len == target.size[1] && operand.tag() == T::TAG && operand.is_dense() => {
                return Ok(Operand::PerColumn(operand.slice()?));
            }
            (None, _) => {}
        }
        let operand = room.broadcast.insert(self.operand.broadcast(target.size)).input("operand", target.spans)?;
        Ok(match (operand.dims().len(), operand.tag()) {
            (3.., _) => Operand::Batch(room.batch.insert(operand.tensor()?)),
            (_, MILLSTONE_F16) => Operand::F16(operand.matrix()?),
            (_, MILLSTONE_BF16) => Operand::Bf16(operand.matrix()?),
            _ => Operand::Matrix(operand.matrix()?),
        })
    }
}
