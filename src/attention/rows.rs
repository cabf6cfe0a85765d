//! The queries of a task, and the moving of their rows between the caller's tensors and scratch.

use core::cell::Cell;
use core::ops::Range;

use super::batch::Sequence;
use super::mask::booleans_to_bias;
use crate::engine::Engine;
use crate::types::DataType;
use crate::view::{Raw, RawMatrix};

/// Some of the queries of one KV head, from all query heads of its GQA group. They are numbered token by token, and
/// then by query head, so that neighbours see about the same keys.
pub(super) struct Queries<'s> {
    pub sequence: &'s Sequence<'s>,
    /// The KV head.
    pub head: usize,
    pub group: usize,
    pub rows: Range<usize>,
    /// Counted from the sequence's first.
    pub tokens: Range<usize>,
}

impl<'s> Queries<'s> {
    #[inline(always)]
    pub fn new(sequence: &'s Sequence<'s>, head: usize, group: usize, rows: Range<usize>) -> Self {
        // Dividing takes much of a small task's time, and the usual ones need none.
        let all = sequence.tokens.len();
        let tokens =
            if rows.len() == all.wrapping_mul(group) { 0..all } else { rows.start / group..rows.end.div_ceil(group) };
        Self { sequence, head, group, rows, tokens }
    }

    /// The first of them alone.
    pub fn first(&self) -> Self {
        Self { rows: self.rows.start..self.rows.start + 1, tokens: self.tokens.start..self.tokens.start + 1, ..*self }
    }

    /// The keys that causality and the window leave to any of them.
    #[inline(always)]
    pub fn seen(&self) -> Range<usize> {
        self.sequence.seen_by(&self.tokens)
    }

    /// Which query head of the group the first one has.
    fn first_head(&self) -> usize {
        self.rows.start - self.tokens.start * self.group
    }

    /// Their rows of a tensor that has all query heads, as few matrices as will do.
    #[inline(always)]
    pub fn runs<'a>(&self, tensor: &Raw<'a, 4>) -> impl Iterator<Item = Run<'a>> + use<'a> {
        let (rows, group, head) = (self.rows.len(), self.group, self.first_head());
        let (item, first_token) = (self.sequence.item, self.sequence.tokens.start);
        let heads = tensor.slice(0, item..item + 1).slice(1, self.head * group..(self.head + 1) * group);
        let own = heads.slice(2, first_token + self.tokens.start..first_token + self.tokens.end).axes([1, 2, 3]);
        let is_one_token = self.tokens.len() == 1;
        let step = if is_one_token { 1 } else { group };
        (0..step.min(rows)).map(move |first| {
            if is_one_token {
                return Run { matrix: own.slice(0, head..head + rows).axes([0, 2]), first, step };
            }
            let (token, head) = if head + first < group { (0, head + first) } else { (1, head + first - group) };
            let tokens = if step == 1 { rows } else { (rows - first).div_ceil(step) };
            Run { matrix: own.slice(0, head..head + 1).slice(1, token..token + tokens).axes([1, 2]), first, step }
        })
    }

    /// Their rows, if those are one matrix of `f32` and so can be transposed where they lie.
    #[inline]
    pub fn as_floats<'a>(&self, tensor: &Raw<'a, 4>) -> Option<RawMatrix<'a>> {
        if tensor.data == DataType::F32 { self.as_matrix(tensor) } else { None }
    }

    /// Their rows, if those are one matrix.
    #[inline]
    pub fn as_matrix<'a>(&self, tensor: &Raw<'a, 4>) -> Option<RawMatrix<'a>> {
        self.runs(tensor).next().map(|run| run.matrix).filter(|matrix| matrix.rows() == self.rows.len())
    }

    /// Whether they all have the same row of a mask.
    pub fn share_a_row_of(&self, mask: &Raw<'_, 4>) -> bool {
        (mask.strides[1] == 0 || self.group == 1) && (mask.strides[2] == 0 || self.tokens.len() == 1)
    }

    /// Copies these columns of their rows to the first rows and columns of `to`.
    pub fn gather(&self, engine: &Engine, tensor: &Raw<'_, 4>, cols: Range<usize>, to: &RawMatrix<'_>) {
        for run in self.runs(tensor) {
            to_floats(engine, run.matrix.slice(1, cols.clone()), run.among(to).slice(1, 0..cols.len()));
        }
    }

    /// Writes their rows from the first rows and columns of `from`.
    pub fn scatter(&self, engine: &Engine, from: &RawMatrix<'_>, tensor: &Raw<'_, 4>) {
        for run in self.runs(tensor) {
            engine.copy(run.among(from).slice(1, 0..tensor.dims[3]), run.matrix);
        }
    }

    /// Writes each one's token, counted from the first. Any padding repeats the last.
    pub fn write_positions(&self, positions: &[Cell<f32>]) {
        let (mut token, mut head, last) = (0.0, self.first_head(), (self.tokens.len() - 1) as f32);
        for position in positions {
            position.set(token);
            head += 1;
            if head == self.group && token < last {
                (token, head) = (token + 1.0, 0);
            }
        }
    }

    /// Writes each one's own of some values, of which each query head has one. Any padding goes on in turn.
    pub fn write_by_head(&self, values: &[f32], to: &[Cell<f32>]) {
        let own = values[self.head * self.group..][..self.group].iter().cycle().skip(self.first_head());
        to.iter().zip(own).for_each(|(to, &value)| to.set(value));
    }
}

/// Copies to contiguous rows of `f32`. Bytes are booleans, and become a bias.
#[inline(always)]
pub(super) fn to_floats(engine: &Engine, from: RawMatrix<'_>, to: RawMatrix<'_>) {
    if from.data == DataType::U8 { booleans_to_bias(from, to) } else { engine.copy(from, to) }
}

/// The rows of every `step`th of some queries, from `first` on.
pub(super) struct Run<'a> {
    pub matrix: RawMatrix<'a>,
    first: usize,
    step: usize,
}

impl Run<'_> {
    /// Its rows in a matrix of all the queries.
    #[inline(always)]
    fn among<'a>(&self, all: &RawMatrix<'a>) -> RawMatrix<'a> {
        all.stepped(0, self.first, self.step, self.matrix.rows())
    }
}
