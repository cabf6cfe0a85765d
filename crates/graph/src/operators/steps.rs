//! Stages as steps of millstone's epilogues and maps.

use anyhow::Result;
use millstone::{Operand, Step};
use smallvec::SmallVec;

use super::context::{Context, Stage};
use super::{Arithmetic, Op};
use crate::tensor::{Tensor, Type, fits};

/// An operand, as millstone will see it.
pub enum Placed<'a> {
    /// It borrows the stage's own tensor, and costs nothing more.
    Ready(Operand<'a>),
    /// A strided tensor, with the dimensions in which millstone sees the output.
    View(Tensor),
}

/// An operand that is a [view](Placed::View), and the step that waits for it.
#[derive(Clone)]
pub struct Pending {
    pub tensor: Tensor,
    step: usize,
    arithmetic: Arithmetic,
}

#[derive(Clone, Default)]
pub struct Steps<'a> {
    /// Those that are pending have an empty operand here.
    pub list: SmallVec<[Step<'a>; 4]>,
    pub pending: Vec<Pending>,
}

impl<'a> Steps<'a> {
    fn push_ready(&mut self, step: Step<'a>) {
        // Kernels apply a clamp in registers.
        let min = match self.list.last() {
            Some(Step::Relu) => 0.0,
            Some(&Step::Max(Operand::Scalar(min))) => min,
            _ => f32::NAN,
        };
        match (step, self.list.last_mut()) {
            (Step::Min(Operand::Scalar(max)), Some(last)) if min <= max => *last = Step::Clamp { min, max },
            _ => self.list.push(step),
        }
    }

    /// Adds a stage on `f32` of this shape, if it is a step that keeps the shape, and `place` takes its operand.
    pub fn push(
        &mut self,
        stage: &Stage<'a>,
        dims: &[usize],
        place: impl FnOnce(&'a Tensor) -> Option<Placed<'a>>,
    ) -> Option<()> {
        let arithmetic = match *stage.op {
            Op::Step(step) => {
                self.push_ready(step);
                return Some(());
            }
            Op::Arithmetic(Arithmetic::Div) if stage.side == 1 => return None,
            Op::Arithmetic(arithmetic) => arithmetic,
            _ => return None,
        };
        let operand = stage.operand().filter(|operand| operand.kind() == Type::F32 && fits(operand.dims(), dims))?;
        let operand =
            operand.single().map(|scalar| Placed::Ready(Operand::Scalar(scalar))).or_else(|| place(operand))?;
        let negates = arithmetic == Arithmetic::Sub && stage.side == 1;
        if negates {
            self.push_ready(Step::Mul(Operand::Scalar(-1.0)));
        }
        self.push_operand(if negates { Arithmetic::Add } else { arithmetic }, operand);
        Some(())
    }

    pub fn push_operand(&mut self, arithmetic: Arithmetic, operand: Placed<'a>) {
        let operand = match operand {
            Placed::Ready(operand) => operand,
            Placed::View(tensor) if tensor.layout.span() == 1 => Operand::Scalar(tensor.stored()[0]),
            Placed::View(tensor) => {
                self.pending.push(Pending { tensor, step: self.list.len(), arithmetic });
                Operand::PerRow(&[])
            }
        };
        self.push_ready(arithmetic.with(operand));
    }

    pub fn remove_first(&mut self) {
        self.list.remove(0);
        self.pending.iter_mut().for_each(|own| own.step -= 1);
    }

    /// Whether all rows get the same operands.
    pub fn treats_rows_alike(&self) -> bool {
        use Step::{Add, Div, Max, Min, Mul, Sub};
        self.list.iter().all(|step| match step {
            Add(own) | Sub(own) | Mul(own) | Div(own) | Min(own) | Max(own) => {
                matches!(own, Operand::Scalar(_) | Operand::PerColumn(_))
            }
            _ => true,
        })
    }

    /// Calls `run` with the steps.
    pub fn with<T>(&self, run: impl FnOnce(&[Step<'_>]) -> Result<T>) -> Result<T> {
        if self.pending.is_empty() {
            return run(&self.list);
        }
        let views = self.pending.iter().map(|own| own.tensor.view()).collect::<Result<Vec<_>>>()?;
        let mut steps = self.list.to_vec();
        for (Pending { tensor, step, arithmetic }, view) in self.pending.iter().zip(&views) {
            steps[*step] = arithmetic.with(match tensor.rank() {
                _ if has_one_row(tensor) => Operand::PerColumn(tensor.stored()),
                2 => Operand::Matrix(tensor.matrix()?),
                _ => Operand::Batch(view),
            });
        }
        run(&steps)
    }

    pub fn note(&self, cx: &Context<'_>) {
        cx.note_routines(self.list.iter().map(Step::operation));
    }
}

/// Whether an operand only repeats one contiguous row, for which epilogues have faster paths.
pub fn has_one_row(operand: &Tensor) -> bool {
    let (row, cols) = (operand.layout.runs().last(), operand.dims().last().copied());
    row.map(|row| (Some(row.len), row.stride)) == Some((cols, 1)) && Some(operand.layout.distinct()) == cols
}
