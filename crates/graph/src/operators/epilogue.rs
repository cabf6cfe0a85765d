//! The stages that an operator applies while its results are still in cache.
//!
//! Which those are is settled on each run, from the operands' shapes. The rest follow as passes of their own.

use anyhow::Result;
use millstone::{MatRef, Operand, Product, Shape, Step};

use super::Op;
use super::context::{Call, Context, Stage};
use super::quantize::Affine;
use super::steps::{Placed, Steps, has_one_row};
use crate::tensor::{Layout, Tensor, Type};

pub struct Epilogue<'a> {
    pub steps: Steps<'a>,
    /// A first factor of integer sums, which their conversion to floats applies for nothing.
    pub sum_scale: f32,
    pub quantization: Option<Affine>,
    /// Those of the result, after the stages that were taken.
    pub kind: Type,
    pub layout: Layout,
    pub rest: &'a [Stage<'a>],
}

impl<'a> Epilogue<'a> {
    /// For results that are stored as a batch of matrices of the dimensions in `frame`.
    pub fn new(stages: &'a [Stage<'a>], kind: Type, layout: Layout, frame: &[usize]) -> Self {
        Self::limited(stages, kind, layout, frame, |_| true)
    }

    /// The same, up to the first stage that `allows` refuses.
    pub fn limited(
        stages: &'a [Stage<'a>],
        kind: Type,
        layout: Layout,
        frame: &[usize],
        allows: impl Fn(&Stage<'_>) -> bool,
    ) -> Self {
        let mut epilogue =
            Self { steps: Steps::default(), sum_scale: 1.0, quantization: None, kind, layout, rest: stages };
        while let Some((stage, rest)) = epilogue.rest.split_first()
            && allows(stage)
            && epilogue.take(stage, frame).is_some()
        {
            epilogue.rest = rest;
        }
        if let (Type::I32, Some(&Step::Mul(Operand::Scalar(scale)))) = (kind, epilogue.steps.list.first())
            && scale.is_normal()
            && scale > 0.0
        {
            epilogue.sum_scale = scale;
            epilogue.steps.remove_first();
        }
        epilogue
    }

    fn take(&mut self, stage: &Stage<'a>, frame: &[usize]) -> Option<()> {
        match (stage.op, self.kind) {
            (Op::View(view), _) if view.keeps_elements() => {
                self.layout = view.of(&self.layout, stage.operand()).ok()??
            }
            (Op::Cast(Type::F32), Type::I32) => self.kind = Type::F32,
            (Op::Quantize, Type::F32) => {
                let affine = Affine::of(&stage.inputs[1..])?;
                (self.kind, self.quantization) = (affine.kind, Some(affine));
            }
            (_, Type::F32) => {
                self.steps.push(stage, self.layout.dims(), |operand| place(operand, &self.layout, frame))?
            }
            _ => return None,
        }
        Some(())
    }

    pub fn allocate(&self, cx: &Context<'_>, target: Option<usize>) -> Result<Tensor> {
        cx.output(target.filter(|_| self.rest.is_empty()), self.kind, self.layout.clone())
    }

    /// Has `write` fill the result unless it is empty, and applies the other stages.
    pub fn run(&self, call: Call<'_, '_>, write: impl FnOnce(&mut Tensor) -> Result<()>) -> Result<Tensor> {
        let mut y = self.allocate(call.cx, call.target(0))?;
        if y.len() > 0 {
            write(&mut y)?;
            self.steps.note(call.cx);
        }
        call.cx.apply(y, self.rest, call.target(0))
    }

    /// The same for a product, which `multiply` is given with the epilogue set.
    pub fn run_product(
        &self,
        call: Call<'_, '_>,
        pass: &'static str,
        multiply: impl FnOnce(Product<'_>, &mut Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        self.run(call, |y| {
            self.steps
                .with(|steps| call.cx.product(pass, |product| multiply(options(product, steps, self.quantization), y)))
        })
    }
}

/// An operand of results that have this layout and frame, unless its rows would have gaps. Only a batch needs a view.
pub fn place<'a>(operand: &'a Tensor, layout: &Layout, frame: &[usize]) -> Option<Placed<'a>> {
    let (&[rows, cols], own) = (frame.last_chunk()?, &operand.layout);
    // A bias and a residual are known at a glance.
    if layout.is_dense() && own.is_dense() && own.len() == cols && own.dims().last() == Some(&cols) {
        return Some(Placed::Ready(Operand::PerColumn(operand.stored())));
    }
    if own.len() == rows * cols && own.runs() == layout.runs() {
        return Some(Placed::Ready(Operand::Matrix(MatRef::row_major(operand.stored(), rows, cols).ok()?)));
    }
    let whole = own.broadcast(layout.dims())?;
    let stored = if layout.is_dense() { whole } else { whole.permuted(&layout.stored_order()?)? };
    let framed = operand.viewed(stored.reshaped(frame));
    if has_one_row(&framed) {
        return Some(Placed::Ready(Operand::PerColumn(operand.stored())));
    }
    let strides = framed.layout.strides().filter(|strides| strides[frame.len() - 1] <= 1)?;
    if frame.len() == 2 {
        let shape = Shape::strided(rows, cols, strides[0] as isize, if cols == 1 { 1 } else { strides[1] as isize });
        return Some(Placed::Ready(Operand::Matrix(MatRef::new(operand.stored(), shape).ok()?)));
    }
    Some(Placed::View(framed))
}

pub fn options<'a>(product: Product<'a>, steps: &'a [Step<'a>], quantization: Option<Affine>) -> Product<'a> {
    match quantization {
        Some(Affine { scale, zero_point, .. }) => product.epilogue(steps).output_quantization(scale, zero_point),
        None => product.epilogue(steps),
    }
}
