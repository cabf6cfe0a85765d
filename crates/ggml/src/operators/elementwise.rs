//! Arithmetic, activations and gated linear units (GLUs), as millstone's steps.

use arrayvec::ArrayVec;
use millstone::{Operand, Result, Step};

use super::copies::copy;
use crate::context::Context;
use crate::graph::Later;
use crate::host::{Tensor, Type};
use crate::view::{View, with_float};

/// Runs a routine from the floats of one view to those of another of its type, in place if they are the same.
macro_rules! transform {
    ($x:expr, $y:expr, $io:ident => $call:expr) => {
        $crate::view::with_float!($y.kind(), T => match ($x.is(&$y), $x.row_stride().and($y.row_stride())) {
            (true, Some(_)) => { let $io = $y.matrix_mut::<T>()?; $call }
            (true, None) => { let $io = $y.tensor_mut::<T>()?; $call }
            (false, Some(_)) => { let $io = ($x.matrix::<T>()?, $y.matrix_mut::<T>()?); $call }
            (false, None) => { let $io = ($x.tensor::<T>()?, $y.tensor_mut::<T>()?); $call }
        })
    };
}
pub(super) use transform;

#[derive(Clone, Copy, PartialEq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    ClampedSwiglu { alpha: f32, limit: f32 },
}

/// `y` is `x` after some steps with no operand, and then perhaps one with an operand that has the dimensions of `y`.
pub struct Elementwise<'g> {
    x: View<'g>,
    unary: ArrayVec<Step<'static>, 2>,
    binary: Option<(Binary, View<'g>)>,
    y: View<'g>,
}

pub type Steps<'a> = ArrayVec<Step<'a>, 3>;

impl<'g> Elementwise<'g> {
    fn of(node: Tensor<'g>) -> Option<Self> {
        let (mut x, y, mut unary) = (node.source(0).view(), node.view(), ArrayVec::new());
        let mut operand = node.optional_source(1).map(Tensor::view);
        if node.op_name() == b"GLU" && operand.is_none() {
            let (len, gate) = (y.dims()[0], usize::from(node.int(1) != 0));
            let half = |index: usize| x.slice(0, index * len..(index + 1) * len);
            (x, operand) = (half(gate), Some(half(1 - gate)));
        }
        let (scalar, name) = (|param| Operand::Scalar(node.float(param)), node.function_name());
        match name {
            b"SILU" | b"SWIGLU" => unary.push(Step::Silu),
            b"RELU" | b"REGLU" => unary.push(Step::Relu),
            b"GELU" | b"GEGLU" => unary.push(Step::GeluTanh),
            b"GELU_ERF" | b"GEGLU_ERF" => unary.push(Step::Gelu),
            b"GELU_QUICK" => unary.extend([Step::Mul(Operand::Scalar(1.702)), Step::Sigmoid]),
            b"TANH" => unary.push(Step::Tanh),
            b"SIGMOID" => unary.push(Step::Sigmoid),
            b"HARDSWISH" => unary.push(Step::HardSwish),
            b"HARDSIGMOID" => unary.push(Step::HardSigmoid { alpha: 1.0 / 6.0, beta: 0.5 }),
            b"SOFTPLUS" => unary.push(Step::Softplus),
            b"EXP" => unary.push(Step::Exp),
            b"LOG" => unary.push(Step::Log),
            b"SQRT" => unary.push(Step::Sqrt),
            b"NEG" => unary.push(Step::Mul(Operand::Scalar(-1.0))),
            b"LEAKY_RELU" => unary.push(Step::LeakyRelu(node.float(0))),
            b"CLAMP" if node.float(0) <= node.float(1) => {
                unary.push(Step::Clamp { min: node.float(0), max: node.float(1) })
            }
            b"SCALE" if node.float(1) == 0.0 => unary.push(Step::Mul(scalar(0))),
            b"SCALE" => unary.extend([Step::Mul(scalar(0)), Step::Add(scalar(1))]),
            b"ADD" | b"SUB" | b"MUL" | b"DIV" | b"SQR" | b"SWIGLU_OAI" => {}
            _ => return None,
        }
        let binary = match (name, operand) {
            (b"SQR" | b"GELU_QUICK", _) => Some((Binary::Mul, x)),
            (_, None) => None,
            (b"ADD", Some(operand)) => Some((Binary::Add, operand)),
            (b"SUB", Some(operand)) => Some((Binary::Sub, operand)),
            (b"DIV", Some(operand)) => Some((Binary::Div, operand)),
            (b"SWIGLU_OAI", Some(up)) => {
                Some((Binary::ClampedSwiglu { alpha: node.float(2), limit: node.float(3) }, up))
            }
            (_, Some(operand)) => Some((Binary::Mul, operand)),
        };
        let mut binary = match binary {
            Some((binary, operand)) if operand.kind().is_float() => Some((binary, operand.broadcast(y.dims())?)),
            Some(_) => return None,
            None => None,
        };
        // ggml may have put the result over either source.
        if let Some((Binary::Add | Binary::Mul, operand)) =
            binary.as_mut().filter(|(_, own)| unary.is_empty() && own.is(&y))
        {
            std::mem::swap(&mut x, operand);
        }
        (y.kind().is_float() && x.kind() == y.kind()).then_some(Self { x, unary, binary, y })
    }

    /// Takes a later node that works in place on `output`, with an `f32` operand that `may_read` allows.
    ///
    /// No other node can need what it overwrites, so its steps can join the routine or the product that writes `output`.
    pub fn take_in_place(later: &mut Later<'g>, output: &View<'g>, fits: impl FnOnce(&Self) -> bool) -> Option<Self> {
        later.take(
            |node| node.view().starts_with(output),
            |node| {
                let own = Self::of(node).filter(|own| own.x.is(output) && own.y.is(output))?;
                let is_matrix = |operand: &View<'_>| operand.kind() == Type::F32 && operand.row_stride().is_some();
                (own.operand().is_none_or(|operand| is_matrix(&operand) && !operand.overlaps(output)) && fits(&own))
                    .then_some(own)
            },
        )
    }

    pub fn operand(&self) -> Option<View<'g>> {
        self.binary.map(|(_, operand)| operand)
    }

    /// What it multiplies each column by, if it does just that.
    pub fn column_scales(&self) -> Option<&'g [f32]> {
        let (Binary::Mul, operand) = self.binary.filter(|_| self.unary.is_empty())? else { return None };
        if let Ok(Operand::PerColumn(scales)) = matrix_operand(&operand) { Some(scales) } else { None }
    }

    /// Its steps, if the rows of its operand are evenly spaced `f32`.
    pub fn steps(&self) -> Result<Steps<'g>> {
        Ok(self.steps_with(self.operand().as_ref().map(matrix_operand).transpose()?))
    }

    fn steps_with<'a>(&self, operand: Option<Operand<'a>>) -> Steps<'a> {
        let last = self.binary.zip(operand).map(|((binary, _), operand)| match binary {
            Binary::Add => Step::Add(operand),
            Binary::Sub => Step::Sub(operand),
            Binary::Mul => Step::Mul(operand),
            Binary::Div => Step::Div(operand),
            Binary::ClampedSwiglu { alpha, limit } => Step::ClampedSwiglu { up: operand, alpha, limit },
        });
        self.unary.iter().copied().chain(last).collect()
    }
}

fn matrix_operand<'a>(operand: &View<'a>) -> Result<Operand<'a>> {
    if operand.row_stride() == Some(0) && operand.has_contiguous_rows() {
        return Ok(Operand::PerColumn(operand.row([0; 3]).values()?));
    }
    operand.matrix().map(Operand::Matrix)
}

pub fn accepts(node: Tensor<'_>) -> bool {
    Elementwise::of(node).is_some()
}

pub fn run<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (calls, [temporary, ..]) = (&mut context.calls, &mut *context.temporaries);
    let mut own: Elementwise<'_> = Elementwise::of(node).expect("it was accepted");
    let (x, y) = (own.x, own.y);
    if let Some((_, operand)) = own.binary.as_mut().filter(|(_, own)| own.kind() != Type::F32 || own.overlaps(&y)) {
        let apart = temporary.view(Type::F32, y.dims())?;
        copy(std::mem::replace(operand, apart), apart, calls)?;
    }
    match own.operand() {
        Some(operand) if [operand, x, y].iter().any(|view| view.row_stride().is_none()) => {
            let operand = operand.tensor()?;
            let steps = own.steps_with(Some(Operand::Batch(&operand)));
            with_float!(y.kind(), T => match x.is(&y) {
                true => calls.routines().map(&steps, y.tensor_mut::<T>()?),
                false => calls.routines().map(&steps, (x.tensor::<T>()?, y.tensor_mut::<T>()?)),
            })
        }
        _ => {
            let steps = own.steps()?;
            transform!(x, y, io => calls.routines().map(&steps, io))
        }
    }
}
