//! Where a tensor's elements lie, so that reshapes, transposes, slices and repeats need no copy.

use std::cmp::Reverse;

use anyhow::{Context, Result, bail};
use smallvec::{SmallVec, smallvec};

pub type Dims = SmallVec<[usize; 5]>;

/// So many elements, or groups of them, at even distances.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    pub len: usize,
    pub stride: usize,
}

/// A layout's runs, cut where its axes end, innermost first. Each has its axis, and an axis of length 1 has none.
#[derive(Default)]
pub struct ByAxis(SmallVec<[(usize, Run); 6]>);

impl ByAxis {
    /// All runs, outermost first.
    pub fn runs(&self) -> impl Iterator<Item = Run> {
        self.0.iter().rev().map(|&(_, run)| run)
    }

    /// Those of one axis.
    pub fn of(&self, axis: usize) -> impl Iterator<Item = Run> {
        self.0.iter().rev().filter(move |&&(own, _)| own == axis).map(|&(_, run)| run)
    }
}

/// Nested runs lead through the elements in row-major order, and the dimensions only count them. So an axis may span
/// several runs, as the heads of a KV cache do once they are repeated.
#[derive(Debug, PartialEq)]
pub struct Layout {
    dims: Dims,
    /// None has a length of 1, and no two neighbours could be one.
    runs: SmallVec<[Run; 3]>,
    pub offset: usize,
}

// A `SmallVec` is cloned an element at a time, but copied from a slice at once.
impl Clone for Layout {
    fn clone(&self) -> Self {
        self.reshaped(&self.dims)
    }
}

/// The number of elements, if memory could hold them.
pub fn volume(dims: &[usize]) -> Result<usize> {
    let bytes =
        dims.iter().try_fold(size_of::<u64>() as isize, |all, &len| all.checked_mul(len.max(1).try_into().ok()?));
    bytes.map(|_| dims.iter().product()).with_context(|| format!("a tensor of shape {dims:?} is too large"))
}

/// The shape that both broadcast to, as in NumPy.
pub fn broadcast(a: &[usize], b: &[usize]) -> Result<Dims> {
    let (longer, shorter) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let mut dims = Dims::from_slice(longer);
    for (len, &other) in dims.iter_mut().rev().zip(shorter.iter().rev()) {
        match (*len, other) {
            (1, _) => *len = other,
            (own, other) if own == other || other == 1 => {}
            _ => bail!("shapes {a:?} and {b:?} do not broadcast"),
        }
    }
    volume(&dims).map(|_| dims)
}

/// Whether `from` broadcasts to `to` and leaves it as it is.
pub fn fits(from: &[usize], to: &[usize]) -> bool {
    from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(|(&from, &to)| from == to || from == 1)
}

impl Layout {
    pub fn from_runs(dims: &[usize], all: impl IntoIterator<Item = Run>, offset: usize) -> Self {
        let mut layout = Self { dims: Dims::from_slice(dims), runs: SmallVec::new(), offset };
        if dims.contains(&0) {
            return Self { runs: smallvec![Run { len: 0, stride: 1 }], offset: 0, ..layout };
        }
        all.into_iter().for_each(|run| layout.nest(run));
        layout
    }

    /// Adds a run inside all the others.
    fn nest(&mut self, run: Run) {
        match self.runs.last_mut() {
            _ if run.len == 1 => {}
            Some(outer) if outer.stride == run.len * run.stride => *outer = Run { len: outer.len * run.len, ..run },
            _ => self.runs.push(run),
        }
    }

    /// Row-major, with no gaps.
    pub fn dense(dims: &[usize]) -> Self {
        Self::from_runs(dims, [Run { len: dims.iter().product(), stride: 1 }], 0)
    }

    pub fn strided(dims: &[usize], strides: &[usize], offset: usize) -> Self {
        Self::from_runs(dims, dims.iter().zip(strides).map(|(&len, &stride)| Run { len, stride }), offset)
    }

    /// With no gaps, and with the axes stored in this order. It repeats along those that are left out.
    pub fn ordered(dims: &[usize], order: &[usize]) -> Self {
        let (mut strides, mut stride): (Dims, _) = (smallvec![0; dims.len()], 1);
        for &axis in order.iter().rev() {
            (strides[axis], stride) = (stride, stride * dims[axis]);
        }
        Self::strided(dims, &strides, 0)
    }

    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub fn len(&self) -> usize {
        self.runs.iter().map(|run| run.len).product()
    }

    /// The number of elements, if those that repeat count once.
    pub fn distinct(&self) -> usize {
        self.runs.iter().filter(|run| run.stride > 0).map(|run| run.len).product()
    }

    /// How many elements lie from its first to its last.
    pub fn span(&self) -> usize {
        if self.len() == 0 { 0 } else { 1 + self.runs.iter().map(|run| (run.len - 1) * run.stride).sum::<usize>() }
    }

    pub fn is_dense(&self) -> bool {
        matches!(self.runs[..], [] | [Run { stride: 1, .. }])
    }

    /// Whether it has no gaps and no repeats, in whatever order.
    pub fn is_compact(&self) -> bool {
        self.span() == self.len() && self.distinct() == self.len()
    }

    /// The dimensions must count as many elements.
    pub fn reshaped(&self, dims: &[usize]) -> Self {
        Self { dims: Dims::from_slice(dims), runs: SmallVec::from_slice(&self.runs), offset: self.offset }
    }

    pub fn reshape(&mut self, dims: &[usize]) {
        self.dims = Dims::from_slice(dims);
    }

    /// Gives each axis its runs, innermost first. It fails if an axis ends where a run cannot be cut.
    fn cut(&self, mut take: impl FnMut(usize, Run) -> Option<()>) -> Option<()> {
        let mut axes = self.dims.iter().copied().enumerate().rev().filter(|&(_, len)| len != 1);
        if self.len() == 0 {
            return axes.try_for_each(|(axis, len)| take(axis, Run { len, stride: 1 }));
        }
        // The axes so far have covered so much of the run. Only one that goes on past its end takes a division.
        let (mut runs, mut run, mut covered) = (self.runs.iter().rev(), Run { len: 1, stride: 0 }, 1);
        for (axis, mut wanted) in axes {
            while wanted != 1 {
                if covered == run.len {
                    (run, covered) = (*runs.next()?, 1);
                }
                let mut len = std::mem::replace(&mut wanted, 1);
                if covered * len > run.len {
                    let left = run.len / covered;
                    (run.len.is_multiple_of(covered) && len.is_multiple_of(left)).then_some(())?;
                    (len, wanted) = (left, len / left);
                }
                take(axis, Run { len, stride: run.stride * covered })?;
                covered *= len;
            }
        }
        Some(())
    }

    /// One for each axis, if each is one run. It is 0 for an axis of length 1.
    pub fn strides(&self) -> Option<Dims> {
        let mut strides: Dims = smallvec![0; self.dims.len()];
        self.cut(|axis, run| (run.len == self.dims[axis]).then(|| strides[axis] = run.stride))?;
        Some(strides)
    }

    pub fn is_strided(&self) -> bool {
        self.runs.len() <= 1 || self.cut(|axis, run| (run.len == self.dims[axis]).then_some(())).is_some()
    }

    /// Its strides as a matrix with rows of this length, if it is one. A row of one element is said to be contiguous.
    pub fn matrix_strides(&self, cols: usize) -> Option<[usize; 2]> {
        match self.runs[..] {
            [] => Some([1, 1]),
            [Run { stride, .. }] if cols == 1 => Some([stride, 1]),
            [Run { stride, .. }] => Some([cols * stride, stride]),
            [down, across] if across.len == cols => Some([down.stride, across.stride]),
            _ => None,
        }
    }

    pub fn by_axis(&self) -> Option<ByAxis> {
        let mut axes = ByAxis::default();
        self.cut(|axis, run| {
            axes.0.push((axis, run));
            Some(())
        })?;
        Some(axes)
    }

    /// The axes from the longest stride to the shortest, if each has one. Those with none come first.
    pub fn stored_order(&self) -> Option<Dims> {
        let (strides, mut order) = (self.strides()?, Dims::from_iter(0..self.dims.len()));
        order.sort_by_key(|&axis| Reverse(strides[axis].wrapping_sub(1)));
        Some(order)
    }

    /// The same for axes of several runs, each of which goes by its shortest step. None may only repeat.
    pub fn nearest_order(&self) -> Option<Dims> {
        let (axes, mut order) = (self.by_axis()?, Dims::from_iter(0..self.dims.len()));
        let step = |axis: usize| match self.dims[axis] {
            1 => Some(usize::MAX),
            _ => axes.of(axis).map(|run| run.stride).filter(|&stride| stride > 0).min(),
        };
        let steps = (0..self.dims.len()).map(step).collect::<Option<Dims>>()?;
        order.sort_by_key(|&axis| Reverse(steps[axis]));
        Some(order)
    }

    /// The layout whose axis `i` is this one's `order[i]`.
    pub fn permuted(&self, order: &[usize]) -> Option<Self> {
        let (axes, mut dims) = (self.by_axis()?, Dims::from_slice(order));
        dims.iter_mut().for_each(|axis| *axis = self.dims[*axis]);
        Some(Self::from_runs(&dims, order.iter().flat_map(|&axis| axes.of(axis)), self.offset))
    }

    /// For dimensions that its own [fit](fits).
    pub fn broadcast(&self, dims: &[usize]) -> Option<Self> {
        if dims.iter().product::<usize>() == self.len() {
            return Some(self.reshaped(dims));
        }
        let (axes, added) = (self.by_axis()?, dims.len() - self.dims.len());
        let runs = dims.iter().enumerate().flat_map(|(axis, &len)| {
            let own = axis.wrapping_sub(added);
            axes.of(own).chain((self.dims.get(own) != Some(&len)).then_some(Run { len, stride: 0 }))
        });
        Some(Self::from_runs(dims, runs, self.offset))
    }

    /// Each index of each axis, so many times in a row.
    pub fn repeated(&self, times: &[usize]) -> Option<Self> {
        let (axes, dims): (_, Dims) = (self.by_axis()?, self.dims.iter().zip(times).map(|(a, b)| a * b).collect());
        let runs = times.iter().enumerate().flat_map(|(axis, &len)| axes.of(axis).chain([Run { len, stride: 0 }]));
        Some(Self::from_runs(&dims, runs, self.offset))
    }

    /// `len` indices of an axis, which all lie within it.
    pub fn sliced(&self, axis: usize, start: usize, len: usize, step: usize) -> Option<Self> {
        if len == self.dims[axis] {
            return Some(self.clone());
        }
        let (mut axes, mut dims) = (self.by_axis()?, Dims::from_slice(&self.dims));
        let (mut offset, whole) = (self.offset, std::mem::replace(&mut dims[axis], len));
        if let Some((_, run)) = axes.0.iter_mut().find(|(own, _)| *own == axis) {
            (run.len == whole).then_some(())?;
            offset += start * run.stride;
            *run = Run { len, stride: if len > 1 { run.stride * step } else { run.stride } };
        }
        Some(Self::from_runs(&dims, axes.runs(), offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(layout: &Layout) -> Vec<usize> {
        let along = |run: Run| move |start| (0..run.len).map(move |index| start + index * run.stride);
        layout.runs.iter().fold(vec![layout.offset], |starts, &run| starts.into_iter().flat_map(along(run)).collect())
    }

    #[test]
    fn repeated_heads_stay_a_view_through_a_reshape_and_a_transpose() {
        let heads = Layout::dense(&[2, 1, 1, 3]).broadcast(&[2, 2, 1, 3]).unwrap().reshaped(&[4, 3]);
        assert_eq!(heads.strides(), None);
        assert_eq!(places(&heads.permuted(&[1, 0]).unwrap()), [0, 0, 3, 3, 1, 1, 4, 4, 2, 2, 5, 5]);
    }

    #[test]
    fn an_axis_that_ends_inside_a_run_has_no_view() {
        let transposed = Layout::dense(&[2, 3]).permuted(&[1, 0]).unwrap();
        assert!(transposed.reshaped(&[2, 3]).permuted(&[1, 0]).is_none());
        assert_eq!(places(&transposed.sliced(0, 0, 2, 2).unwrap()), [0, 3, 2, 5]);
    }
}
