//! Stages as steps of millstone's epilogues and maps.

use anyhow::{Context as _, Result};
use millstone::{Operand, Step, TensorRef};
use smallvec::SmallVec;

use super::context::{Context, Stage};
use super::{Arithmetic, Op};
use crate::tensor::{Tensor, Type, fits};

#[derive(Clone, Copy)]
pub enum Link {
    Fixed(Step<'static>),
    /// With the next of the operands.
    Tensor(Arithmetic),
}

#[derive(Default)]
pub struct Steps {
    pub links: SmallVec<[Link; 6]>,
    /// Each is strided, and has the dimensions in which millstone sees the output.
    pub operands: SmallVec<[Tensor; 2]>,
}

impl Steps {
    pub fn push_fixed(&mut self, step: Step<'static>) {
        // Kernels apply a clamp in registers.
        let min = match self.links.last() {
            Some(Link::Fixed(Step::Relu)) => 0.0,
            Some(&Link::Fixed(Step::Max(Operand::Scalar(min)))) => min,
            _ => f32::NAN,
        };
        match (step, self.links.last_mut()) {
            (Step::Min(Operand::Scalar(max)), Some(last)) if min <= max => {
                *last = Link::Fixed(Step::Clamp { min, max })
            }
            _ => self.links.push(Link::Fixed(step)),
        }
    }

    /// Adds a stage on `f32` of this shape, if it is a step that keeps the shape, and `place` takes its operand.
    pub fn push(
        &mut self,
        stage: &Stage<'_>,
        dims: &[usize],
        place: impl FnOnce(&Tensor) -> Option<Tensor>,
    ) -> Option<()> {
        let arithmetic = match *stage.op {
            Op::Step(step) => {
                self.push_fixed(step);
                return Some(());
            }
            Op::Arithmetic(Arithmetic::Div) if stage.side == 1 => return None,
            Op::Arithmetic(arithmetic) => arithmetic,
            _ => return None,
        };
        let operand = stage.operand().filter(|operand| operand.kind() == Type::F32 && fits(operand.dims(), dims))?;
        let operand = if operand.len() == 1 { operand.clone() } else { place(operand)? };
        let negates = arithmetic == Arithmetic::Sub && stage.side == 1;
        if negates {
            self.push_fixed(Step::Mul(Operand::Scalar(-1.0)));
        }
        self.push_operand(if negates { Arithmetic::Add } else { arithmetic }, operand);
        Some(())
    }

    pub fn push_operand(&mut self, arithmetic: Arithmetic, operand: Tensor) {
        if let [scalar] = *operand.stored() {
            self.push_fixed(arithmetic.with(Operand::Scalar(scalar)));
        } else {
            self.links.push(Link::Tensor(arithmetic));
            self.operands.push(operand);
        }
    }

    /// An operand's values, if it has just one for each column.
    pub fn per_column(operand: &Tensor) -> Option<&[f32]> {
        let (row, cols) = (operand.layout.runs().last()?, *operand.dims().last()?);
        ((row.len, row.stride) == (cols, 1) && operand.layout.distinct() == cols).then(|| operand.stored())
    }

    /// Calls `run` with the steps.
    pub fn with(&self, run: impl FnOnce(&[Step<'_>]) -> Result<()>) -> Result<()> {
        let batches = self.operands.iter().filter(|operand| operand.rank() > 2).map(Tensor::view);
        run(&self.list(&batches.collect::<Result<Vec<_>>>()?)?)
    }

    /// `batches` views the operands that have more than two axes. Epilogues have faster paths for a row of values.
    pub fn list<'a>(&'a self, batches: &'a [TensorRef<'a, f32>]) -> Result<SmallVec<[Step<'a>; 6]>> {
        let mut operands = self.operands.iter().enumerate();
        let step = |link: &Link| match *link {
            Link::Fixed(step) => Ok(step),
            Link::Tensor(arithmetic) => {
                let (index, operand) = operands.next().context("a step lacks its operand")?;
                Ok(arithmetic.with(match (Self::per_column(operand), batches.get(index)) {
                    (Some(row), _) => Operand::PerColumn(row),
                    (None, Some(batch)) => Operand::Batch(batch),
                    (None, None) => Operand::Matrix(operand.matrix()?),
                }))
            }
        };
        self.links.iter().map(step).collect()
    }

    pub fn note(&self, cx: &Context<'_>) {
        let step = |link: &Link| match *link {
            Link::Fixed(step) => step,
            Link::Tensor(arithmetic) => arithmetic.with(Operand::PerColumn(&[])),
        };
        cx.note_routines(self.links.iter().map(|link| step(link).operation()));
    }
}
