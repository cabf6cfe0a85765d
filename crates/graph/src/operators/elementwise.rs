//! Elementwise operators that millstone has no routine for: casts, comparisons, selection and integer arithmetic.

use std::array;

use anyhow::{Result, ensure};
use millstone::{Operand, Step};
use num_traits::AsPrimitive;

use super::context::Context;
use crate::tensor::{Dims, Layout, Number, Tensor, Type, Walk, broadcast, with_type};

/// An operator on two `f32`, or two integers of one type. `Min` and `Max` keep NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "they are ONNX's own")]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
}

/// A comparison of two numbers of one type.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "they are ONNX's own")]
pub enum Comparison {
    Equal,
    Less,
    LessOrEqual,
}

/// A function of one `f32`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "they are ONNX's own")]
pub enum Function {
    Abs,
    Ceil,
    Floor,
    IsNan,
}

impl Arithmetic {
    pub(crate) fn with(self, operand: Operand<'_>) -> Step<'_> {
        match self {
            Self::Add => Step::Add(operand),
            Self::Sub => Step::Sub(operand),
            Self::Mul => Step::Mul(operand),
            Self::Div => Step::Div(operand),
            Self::Min => Step::Min(operand),
            Self::Max if matches!(operand, Operand::Scalar(0.0)) => Step::Relu,
            Self::Max => Step::Max(operand),
        }
    }
}

/// The layout for a result of these strided tensors of one shape. It has the order of the first that repeats nothing,
/// and itself repeats along any axis on which they all do. So a mask that was expanded is still computed only once.
pub fn layout_like<'a>(tensors: impl Iterator<Item = &'a Tensor> + Clone, dims: &[usize]) -> Layout {
    if let Some(whole) = tensors.clone().map(|x| &x.layout).find(|layout| layout.distinct() == layout.len()) {
        let order = if whole.is_dense() { None } else { whole.stored_order() };
        return order.map_or_else(|| Layout::dense(dims), |order| Layout::ordered(dims, &order));
    }
    let strides = Vec::from_iter(tensors.filter_map(|x| x.layout.strides()));
    Layout::ordered(dims, &(0..dims.len()).filter(|&axis| strides.iter().any(|own| own[axis] > 0)).collect::<Dims>())
}

impl Context<'_> {
    /// Broadcasts the inputs together, and applies a function to each set of their elements.
    pub fn zip<T: Number, Y: Number, const N: usize>(
        &self,
        inputs: [&Tensor; N],
        function: impl Fn([T; N]) -> Y + Sync,
    ) -> Result<Tensor> {
        const TASK_LEN: usize = 1 << 13;
        if inputs.iter().all(|x| x.len() == 1) {
            let dims = inputs.iter().map(|x| x.dims()).max_by_key(|dims| dims.len()).unwrap_or_default();
            return Tensor::new(dims, &[function(inputs.map(|x| x.stored()[0]))]);
        }
        let (inputs, mut y, walk) = self.prepare_zip(&inputs, Y::TYPE)?;
        let (from, to): ([&[T]; N], &mut [Y]) = (array::from_fn(|side| inputs[side].stored()), y.stored_mut()?);
        let steps: [usize; N] = array::from_fn(|side| walk.step(side + 1));
        let row = |starts: [usize; N], to: &mut [Y]| {
            if steps == [1; N] {
                let from: [&[T]; N] = array::from_fn(|side| &from[side][starts[side]..][..to.len()]);
                to.iter_mut().enumerate().for_each(|(at, y)| *y = function(array::from_fn(|side| from[side][at])));
            } else {
                let element = |side: usize, at: usize| from[side][starts[side] + at * steps[side]];
                to.iter_mut().enumerate().for_each(|(at, y)| *y = function(array::from_fn(|side| element(side, at))));
            }
        };
        if walk.row_len() == to.len() {
            self.share(to.len(), to.chunks_mut(TASK_LEN).enumerate(), |(task, to)| {
                row(steps.map(|step| task * TASK_LEN * step), to);
                Ok(())
            })?;
        } else if !to.is_empty() {
            walk.rows(&mut |starts| {
                row(array::from_fn(|side| starts[side + 1]), &mut to[starts[0]..][..walk.row_len()])
            });
        }
        Ok(y)
    }

    fn prepare_zip(&self, inputs: &[&Tensor], kind: Type) -> Result<(Vec<Tensor>, Tensor, Walk)> {
        self.note("Elementwise", None);
        let dims = inputs.iter().try_fold(Dims::new(), |dims, x| broadcast(&dims, x.dims()))?;
        let inputs = inputs.iter().map(|x| self.strided(&self.broadcast(x, &dims)?)).collect::<Result<Vec<_>>>()?;
        let y = self.allocate(kind, layout_like(inputs.iter(), &dims))?;
        let walk = Walk::new(&y.layout, inputs.iter().map(|x| &x.layout))?;
        Ok((inputs, y, walk))
    }

    pub fn cast(&self, x: &Tensor, to: Type) -> Result<Tensor> {
        Ok(match (x.kind(), to) {
            (from, to) if from == to => x.clone(),
            (Type::Bool, _) => self.cast(&x.clone().reinterpreted(Type::U8), to)?,
            (from, to) if from.is_float() && to.is_float() => {
                self.note("Convert", None);
                self.converted(x, to)?
            }
            (from, to) if from.is_half() || to.is_half() => self.cast(&self.cast(x, Type::F32)?, to)?,
            (from, to) => with_type!(from, X in [u8, i8, i32, i64, f32, f64], match to {
                Type::Bool => self.zip([x], |[x]: [X; 1]| u8::from(x != X::default()))?.reinterpreted(Type::Bool),
                _ => with_type!(to, Y in [u8, i8, i32, i64, f32, f64], self.zip([x], |[x]: [X; 1]| AsPrimitive::<Y>::as_(x))?),
            }),
        })
    }

    /// On integers, which wrap, or on booleans as 0 and 1.
    pub fn arithmetic(&self, arithmetic: Arithmetic, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let y = match (arithmetic, a.kind()) {
            (Arithmetic::Min, Type::Bool) => self.zip([a, b], |[a, b]: [u8; 2]| a & b)?,
            (Arithmetic::Max, Type::Bool) => self.zip([a, b], |[a, b]: [u8; 2]| a | b)?,
            _ => {
                let wide = [self.cast(a, Type::I64)?, self.cast(b, Type::I64)?];
                ensure!(arithmetic != Arithmetic::Div || !wide[1].integers()?.contains(&0), "it divides by 0");
                let wide = wide.each_ref();
                let y = match arithmetic {
                    Arithmetic::Add => self.zip(wide, |[a, b]| i64::wrapping_add(a, b)),
                    Arithmetic::Sub => self.zip(wide, |[a, b]| i64::wrapping_sub(a, b)),
                    Arithmetic::Mul => self.zip(wide, |[a, b]| i64::wrapping_mul(a, b)),
                    Arithmetic::Div => self.zip(wide, |[a, b]| i64::wrapping_div(a, b)),
                    Arithmetic::Min => self.zip(wide, |[a, b]| i64::min(a, b)),
                    Arithmetic::Max => self.zip(wide, |[a, b]| i64::max(a, b)),
                };
                return self.cast(&y?, a.kind());
            }
        };
        Ok(y.reinterpreted(Type::Bool))
    }

    pub fn compare(&self, comparison: Comparison, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let kind = if a.kind() == Type::Bool { Type::U8 } else { a.kind() };
        let y = with_type!(kind, T in [u8, i8, i32, i64, f32], match comparison {
            Comparison::Equal => self.zip([a, b], |[a, b]: [T; 2]| u8::from(a == b)),
            Comparison::Less => self.zip([a, b], |[a, b]: [T; 2]| u8::from(a < b)),
            Comparison::LessOrEqual => self.zip([a, b], |[a, b]: [T; 2]| u8::from(a <= b)),
        });
        Ok(y?.reinterpreted(Type::Bool))
    }

    pub fn function(&self, function: Function, x: &Tensor) -> Result<Tensor> {
        match function {
            Function::Abs => self.zip([x], |[x]: [f32; 1]| x.abs()),
            Function::Ceil => self.zip([x], |[x]: [f32; 1]| x.ceil()),
            Function::Floor => self.zip([x], |[x]: [f32; 1]| x.floor()),
            Function::IsNan => Ok(self.zip([x], |[x]: [f32; 1]| u8::from(x.is_nan()))?.reinterpreted(Type::Bool)),
        }
    }

    /// ONNX's `Where`.
    pub fn select(&self, condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let bits = match a.kind().size() {
            1 => Type::U8,
            4 => Type::I32,
            _ => Type::I64,
        };
        let condition = self.cast(condition, bits)?;
        let y = with_type!(bits, T in [u8, i32, i64], {
            self.zip([a, b, &condition], |[a, b, is_first]: [T; 3]| if is_first != 0 { a } else { b })?
        });
        Ok(y.reinterpreted(a.kind()))
    }
}
