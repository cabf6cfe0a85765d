//! Elementwise steps whose operands are tensors of the model.

use std::ops::Range;

use millstone::inventory::Operation;
use millstone::{DataType, MatRef, Operand, Shape, Step, TensorRef};
use tract_onnx::tract_core::internal::*;

use super::elements;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
}

impl Binary {
    pub fn with(self, operand: Operand<'_>) -> Step<'_> {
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

#[derive(Clone, Debug)]
pub enum Stage {
    /// A step that needs no tensor.
    Fixed(Step<'static>),
    /// Its operand is dense and in the output's order.
    Tensor { binary: Binary, spans: Spans },
}

/// For each of an output's axes, whether an operand has it or broadcasts along it; `None` if its length is 1.
pub type Spans = Vec<Option<bool>>;

/// The operand's shape, given the output's.
pub fn spanned(spans: &Spans, shape: &[usize]) -> TVec<usize> {
    spans.iter().zip(shape).map(|(&spans, &len)| if spans == Some(true) { len } else { 1 }).collect()
}

/// An output's axes in runs that each count as one. They make a batch of matrices.
pub type Frame<const RUNS: usize> = [Range<usize>; RUNS];

#[derive(Clone, Debug, Default)]
pub struct Steps(pub Vec<Stage>);

impl Steps {
    fn spans(&self) -> impl Iterator<Item = &[Option<bool>]> {
        self.0.iter().filter_map(|stage| if let Stage::Tensor { spans, .. } = stage { Some(&**spans) } else { None })
    }

    pub fn operands(&self) -> usize {
        self.spans().count()
    }

    /// Whether each operand has all of these axes, or none.
    fn is_even(&self, axes: Range<usize>) -> bool {
        self.spans().all(|spans| [true, false].iter().any(|&kind| !spans[axes.clone()].contains(&Some(kind))))
    }

    pub fn fits(&self, frame: &[Range<usize>]) -> bool {
        frame.iter().all(|axes| self.is_even(axes.clone()))
    }

    /// The frame with the largest matrices that can fit.
    pub fn widest_frame(&self, rank: usize) -> Frame<3> {
        let start = |end| (0..end).find(|&start| self.is_even(start..end)).unwrap_or(end);
        let cols = start(rank);
        let rows = start(cols);
        [0..rows, rows..cols, cols..rank]
    }

    pub fn routines(&self) -> Vec<(Operation, DataType)> {
        let step = |stage: &Stage| match stage {
            Stage::Fixed(step) => *step,
            Stage::Tensor { binary, .. } => binary.with(Operand::PerColumn(&[])),
        };
        self.0.iter().map(|stage| (step(stage).operation(), DataType::F32)).collect()
    }

    /// Pairs the steps with their operands, for an output of this shape in a frame that [fits](Steps::fits).
    pub fn bind<'a>(
        &'a self,
        operands: &'a [TValue],
        shape: &[usize],
        frame: &[Range<usize>],
    ) -> TractResult<Bound<'a>> {
        let dims: TVec<usize> = frame.iter().map(|axes| shape[axes.clone()].iter().product()).collect();
        let mut bound = Bound { steps: self, dims, operands: TVec::new() };
        for (spans, operand) in self.spans().zip(operands) {
            let (mut strides, mut len) = (tvec![0; frame.len()], 1);
            for run in (0..frame.len()).rev().filter(|&run| spans[frame[run].clone()].contains(&Some(true))) {
                (strides[run], len) = (len as isize, len * bound.dims[run]);
            }
            ensure!(operand.len() == len, "an operand of shape {:?} does not fit {shape:?}", operand.shape());
            bound.operands.push((elements(operand)?, strides));
        }
        Ok(bound)
    }
}

pub struct Bound<'a> {
    steps: &'a Steps,
    /// The length of each run of the frame.
    pub dims: TVec<usize>,
    operands: TVec<(&'a [f32], TVec<isize>)>,
}

impl<'a> Bound<'a> {
    /// The steps for one matrix of an output whose frame has three runs.
    pub fn of_item(&self, item: usize) -> TractResult<TVec<Step<'a>>> {
        self.list(|index| {
            let (values, strides) = &self.operands[index];
            let shape = Shape::strided(self.dims[1], self.dims[2], strides[1], strides[2]);
            Ok(Operand::Matrix(MatRef::new(&values[item * strides[0] as usize..], shape)?))
        })
    }

    /// Calls `run` with the steps for the whole batch.
    pub fn of_batch(&self, run: impl FnOnce(&[Step<'_>]) -> TractResult<()>) -> TractResult<()> {
        let tensors = self.operands.iter().map(|(values, strides)| TensorRef::strided(values, &self.dims, strides));
        let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
        run(&self.list(|index| Ok(Operand::Batch(&tensors[index])))?)
    }

    /// `operand` makes those that are more than one row of values. Epilogues have faster paths for the others.
    fn list<'b>(&self, operand: impl Fn(usize) -> TractResult<Operand<'b>>) -> TractResult<TVec<Step<'b>>>
    where
        'a: 'b,
    {
        let mut operands = self.operands.iter().enumerate();
        let step = |stage: &Stage| match stage {
            Stage::Fixed(step) => Ok(*step),
            Stage::Tensor { binary, .. } => {
                let (index, (values, strides)) = operands.next().context("a step lacks its operand")?;
                let is_row =
                    matches!(strides.split_last(), Some((1, outer)) if outer.iter().all(|&stride| stride == 0));
                Ok(binary.with(if is_row { Operand::PerColumn(values) } else { operand(index)? }))
            }
        };
        self.steps.0.iter().map(step).collect()
    }
}
