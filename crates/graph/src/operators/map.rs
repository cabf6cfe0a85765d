//! Stages that run on their own: as many steps in each pass as fit its shape.

use anyhow::{Context as _, Result};
use smallvec::SmallVec;

use super::context::{Call, Context, Stage};
use super::copies::MAX_RANK;
use super::elementwise::layout_like;
use super::steps::{Placed, Steps};
use super::{Arithmetic, Op};
use crate::tensor::{Tensor, Type, Walk, broadcast};

impl Context<'_> {
    pub fn apply(&self, mut x: Tensor, mut stages: &[Stage<'_>], target: Option<usize>) -> Result<Tensor> {
        while let Some((first, rest)) = stages.split_first() {
            if x.kind() == Type::F32 && matches!(first.op, Op::Step(_) | Op::Arithmetic(_)) {
                x = self.map(x, &mut stages, target)?;
                continue;
            }
            let mut inputs = first.inputs;
            inputs[first.side] = Some(&x);
            (x, stages) = (first.op.run(Call::new(self, &inputs))?.swap_remove(0), rest);
        }
        Ok(x)
    }

    /// One pass, which takes at least the first stage.
    fn map<'a>(&self, mut x: Tensor, stages: &mut &[Stage<'a>], target: Option<usize>) -> Result<Tensor> {
        let mut steps = Steps::default();
        if let (&Op::Arithmetic(arithmetic), Some(operand)) = (stages[0].op, stages[0].operand()) {
            let (dims, mut operand) = (broadcast(x.dims(), operand.dims())?, operand.clone());
            let commutes = !matches!(arithmetic, Arithmetic::Sub | Arithmetic::Div);
            if if commutes { operand.layout.distinct() > x.layout.distinct() } else { stages[0].side == 1 } {
                std::mem::swap(&mut x, &mut operand);
            }
            x = self.broadcast(&x, &dims)?;
            let operand = if operand.len() == 1 { operand } else { self.broadcast(&operand, &dims)? };
            steps.push_operand(arithmetic, Placed::View(operand));
            stages.split_off_first();
        }
        let place = |operand: &Tensor| self.broadcast(operand, x.dims()).ok().map(Placed::View);
        while stages.first().and_then(|stage| steps.push(stage, x.dims(), place)).is_some() {
            stages.split_off_first();
        }

        let x = self.strided(&x)?;
        for own in &mut steps.pending {
            own.tensor = self.strided(&own.tensor)?;
        }
        let layout = layout_like([&x].into_iter().chain(steps.pending.iter().map(|own| &own.tensor)), x.dims());
        let mut y = self.output(target.filter(|_| stages.is_empty()), Type::F32, layout)?;
        if y.len() > 0 {
            self.note("Map", None);
            steps.note(self);
            self.run_steps(x, steps, &mut y)?;
        }
        Ok(y)
    }

    fn run_steps(&self, x: Tensor, mut steps: Steps<'_>, y: &mut Tensor) -> Result<()> {
        if x.layout.is_dense() && steps.pending.iter().all(|own| own.tensor.layout.is_dense()) {
            steps.pending.iter_mut().for_each(|own| own.tensor = own.tensor.reshaped(&[1, x.len()]));
            return steps.with(|steps| Ok(self.routines().map(steps, (x.stored::<f32>(), y.stored_mut::<f32>()?))?));
        }
        let mut inputs: SmallVec<[Tensor; 3]> =
            [x].into_iter().chain(steps.pending.iter().map(|own| own.tensor.clone())).collect();
        let mut walk = Walk::new(&y.layout, inputs.iter().map(|input| &input.layout))?;
        // A transpose of its own is faster than reading across rows.
        if walk.dims.len() > MAX_RANK || (1..=inputs.len()).any(|side| walk.step(side) > 1) {
            let order = y.layout.stored_order().context("a new tensor is strided")?;
            for (side, input) in (1..).zip(&mut inputs) {
                if walk.dims.len() > MAX_RANK || walk.step(side) > 1 {
                    *input = self.rearranged(input, &order)?;
                }
            }
            walk = Walk::new(&y.layout, inputs.iter().map(|input| &input.layout))?;
        }
        let walked = |side: usize| inputs[side].viewed(walk.layout(side + 1, inputs[side].layout.offset));
        (1..).zip(&mut steps.pending).for_each(|(side, own)| own.tensor = walked(side));
        let (x, part) = (walked(0), walk.layout(0, 0));
        steps.with(|steps| Ok(self.routines().map(steps, (x.view::<f32>()?, y.part_mut::<f32>(&part)?))?))
    }
}
