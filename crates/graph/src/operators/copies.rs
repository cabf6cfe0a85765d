//! Operators that copy elements, and the copies that are made where a view will not do.

use anyhow::{Context as _, Result, ensure};
use millstone::inventory::Operation;
use millstone::{Element, bf16, f16};

use super::context::{Call, Context};
use super::elementwise::layout_like;
use super::views::{View, axis_of};
use crate::tensor::{Dims, Layout, Number, Tensor, Type, Walk, fits, volume, with_type};

/// millstone's views have no more axes.
pub const MAX_RANK: usize = 8;
/// A plain loop copies fewer elements sooner than a routine is set up.
const MIN_ROUTINE_LEN: usize = 256;
/// With fewer rows, finding a matrix in its batch takes longer than copying it.
const MIN_ROWS: usize = 8;
/// The same for one of fewer bytes.
const MIN_MATRIX_BYTES: usize = 1 << 10;

/// A table with longer rows holds embeddings, and not a bias for each head.
const MAX_HEADS: usize = 32;

impl Tensor {
    /// A copy that borrows nothing.
    pub fn to_own(&self) -> Result<Self> {
        Context::detached().converted(self, self.kind())
    }
}

impl Layout {
    /// That of a new tensor that is filled from this one. Only the program's outputs must be row-major.
    pub fn for_copy(&self, dims: &[usize], target: Option<usize>) -> Self {
        let order = (target.is_none() && !self.is_dense()).then(|| self.nearest_order()).flatten();
        order.map_or_else(|| Self::dense(dims), |order| Self::ordered(dims, &order))
    }
}

impl Context<'_> {
    /// Copies `x` to a strided part of a new tensor, and converts one type of float to another.
    pub fn copy(&self, x: &Tensor, y: &mut Tensor, part: &Layout) -> Result<()> {
        if x.len() == 0 {
            return Ok(());
        }
        if !x.layout.is_strided() {
            // Each run becomes an axis on both sides.
            let Some(axes) = x.layout.by_axis() else { return self.copy(&self.dense(x)?, y, part) };
            let dims: Dims = axes.runs().map(|run| run.len).collect();
            return self.copy(&x.reshaped(&dims), y, &part.reshaped(&dims));
        }
        let mut walk = Walk::new(part, [&x.layout])?;
        let rows = walk.dims[walk.dims.len() - 2];
        if walk.step(1) == 1 && (rows < MIN_ROWS || rows * walk.row_len() * x.kind().size() < MIN_MATRIX_BYTES) {
            walk = walk.with_tallest_matrices();
        }
        let (x, part) = (x.viewed(walk.layout(1, x.layout.offset)), walk.layout(0, part.offset));
        if x.kind() != y.kind() {
            return with_type!(x.kind(), X in [f32, f16, bf16], with_type!(y.kind(), Y in [f32, f16, bf16], {
                Ok(self.routines().map(&[], (x.view::<X>()?, y.part_mut::<Y>(&part)?))?)
            }));
        }
        match x.kind().size() {
            1 => self.copy_as::<u8>(&x, y, &part, &walk),
            2 => self.copy_as::<f16>(&x, y, &part, &walk),
            4 => self.copy_as::<f32>(&x, y, &part, &walk),
            _ => self.copy_as::<f64>(&x, y, &part, &walk),
        }
    }

    fn copy_as<T: Number + Element>(&self, x: &Tensor, y: &mut Tensor, part: &Layout, walk: &Walk) -> Result<()> {
        if x.len() >= MIN_ROUTINE_LEN && x.rank() <= MAX_RANK {
            return Ok(self.routines().transpose_batch(x.view::<T>()?.t(), y.part_mut::<T>(part)?)?);
        }
        let (from, to, steps) =
            (x.stored::<T>(), &mut y.stored_mut::<T>()?[part.offset..], [walk.step(0), walk.step(1)]);
        let len = walk.row_len();
        walk.rows(&mut |starts| match (&mut to[starts[0]..], &from[starts[1]..], steps) {
            (to, from, [1, 1]) => to[..len].copy_from_slice(&from[..len]),
            (to, from, _) => (0..len).for_each(|index| to[index * steps[0]] = from[index * steps[1]]),
        });
        Ok(())
    }

    /// Copies `x` to a new row-major tensor of its shape.
    pub fn copy_whole(&self, x: &Tensor, y: &mut Tensor) -> Result<()> {
        if !x.layout.is_dense() {
            self.note("Rearrange", Some(Operation::Copy));
        }
        let dims: Dims = x.layout.runs().iter().map(|run| run.len).collect();
        self.copy(&x.reshaped(&dims), y, &Layout::dense(&dims))
    }

    /// The same elements in row-major order.
    pub fn dense(&self, x: &Tensor) -> Result<Tensor> {
        if x.layout.is_dense() {
            return Ok(x.clone());
        }
        let mut y = self.allocate(x.kind(), Layout::dense(x.dims()))?;
        self.copy_whole(x, &mut y)?;
        Ok(y)
    }

    /// The same with one stride for each axis.
    pub fn strided(&self, x: &Tensor) -> Result<Tensor> {
        if x.layout.is_strided() { Ok(x.clone()) } else { self.gathered(x) }
    }

    /// The same matrix with contiguous rows, which may lie any distance apart.
    pub fn with_contiguous_rows(&self, x: &Tensor) -> Result<Tensor> {
        let has_them = x.layout.strides().is_some_and(|strides| strides[1] == 1 || x.dims()[1] == 1);
        if has_them { Ok(x.clone()) } else { self.dense(x) }
    }

    /// The same with no gaps and no repeats, in any order.
    pub fn compact(&self, x: &Tensor) -> Result<Tensor> {
        if x.layout.is_compact() { Ok(x.clone()) } else { self.gathered(x) }
    }

    /// A copy with no gaps, whose axes lie as they do in `x`. So images stay in NHWC.
    fn gathered(&self, x: &Tensor) -> Result<Tensor> {
        self.laid_out(x, x.layout.for_copy(x.dims(), None))
    }

    /// A copy whose axes are stored in this order.
    pub fn rearranged(&self, x: &Tensor, order: &[usize]) -> Result<Tensor> {
        self.laid_out(x, Layout::ordered(x.dims(), order))
    }

    /// A copy in this layout, which has no gaps.
    pub fn laid_out(&self, x: &Tensor, layout: Layout) -> Result<Tensor> {
        if layout.is_dense() && !x.layout.is_dense() {
            return self.dense(x);
        }
        self.note("Rearrange", Some(Operation::Copy));
        let mut y = self.allocate(x.kind(), layout.clone())?;
        self.copy(x, &mut y, &layout)?;
        Ok(y)
    }

    /// A copy in its own type, or in another type of float. What `x` repeats is stored once.
    pub fn converted(&self, x: &Tensor, kind: Type) -> Result<Tensor> {
        let x = self.strided(x)?;
        let layout = layout_like([&x].into_iter(), x.dims());
        let mut y = self.allocate(kind, layout.clone())?;
        self.copy(&x, &mut y, &layout)?;
        Ok(y)
    }

    /// Another view of `x`, or of a dense copy if `x` has no such view.
    pub fn viewed(&self, x: &Tensor, view: impl Fn(&Layout) -> Option<Layout>) -> Result<Tensor> {
        self.try_viewed(x, |layout| Ok(view(layout)))
    }

    /// The same for a view that may not suit the shape.
    pub fn try_viewed(&self, x: &Tensor, view: impl Fn(&Layout) -> Result<Option<Layout>>) -> Result<Tensor> {
        if let Some(layout) = view(&x.layout)? {
            return Ok(x.viewed(layout));
        }
        let x = self.dense(x)?;
        Ok(x.viewed(view(&x.layout)?.context("a dense tensor has any view")?))
    }

    pub fn permuted(&self, x: &Tensor, order: &[usize]) -> Result<Tensor> {
        self.viewed(x, |layout| layout.permuted(order))
    }

    /// With its last two axes exchanged.
    pub fn transposed(&self, x: &Tensor) -> Result<Tensor> {
        self.try_viewed(x, |layout| View::TransposeMatrices.of(layout, None))
    }

    pub fn broadcast(&self, x: &Tensor, dims: &[usize]) -> Result<Tensor> {
        ensure!(fits(x.dims(), dims), "shape {:?} does not broadcast to {dims:?}", x.dims());
        self.viewed(x, |layout| layout.broadcast(dims))
    }

    pub fn sliced(&self, x: &Tensor, axis: usize, start: usize, len: usize) -> Result<Tensor> {
        ensure!(start + len <= x.dims()[axis], "axis {axis} of {x:?} has no part of {len} from {start}");
        self.viewed(x, |layout| layout.sliced(axis, start, len, 1))
    }

    /// The output has the first part's type. It keeps the order of the largest, as the next convolution wants NHWC.
    pub fn concat(&self, parts: &[&Tensor], axis: i64, target: Option<usize>) -> Result<Tensor> {
        let largest = parts.iter().max_by_key(|part| part.layout.distinct()).context("it has no input")?;
        let (axis, mut dims) = (axis_of(axis, largest.rank())?, Dims::from_slice(largest.dims()));
        let is_alike = |part: &Tensor| {
            part.rank() == dims.len() && (0..dims.len()).all(|own| own == axis || part.dims()[own] == dims[own])
        };
        // ONNX Runtime ignores the other lengths of an empty input, and some exports rely on that.
        ensure!(parts.iter().all(|part| is_alike(part) || part.len() == 0), "{parts:?} cannot be joined");
        let joined = Vec::from_iter(parts.iter().filter(|part| is_alike(part)));
        dims[axis] = joined.iter().map(|part| part.dims()[axis]).sum();
        let layout = largest.layout.for_copy(&dims, target);
        let (mut y, mut start) = (self.output(target, parts[0].kind(), layout.clone())?, 0);
        self.note("Concat", None);
        for part in joined {
            let len = part.dims()[axis];
            self.copy(part, &mut y, &layout.sliced(axis, start, len, 1).context("a new tensor is strided")?)?;
            start += len;
        }
        Ok(y)
    }

    /// ONNX's `Gather`, whose indices have these dimensions.
    pub fn gather(&self, x: &Tensor, axis: usize, indices: &[i64], index_dims: &[usize]) -> Result<Tensor> {
        let (len, (outer, inner)) = (x.dims()[axis], (&x.dims()[..axis], &x.dims()[axis + 1..]));
        let place = |index: i64| axis_of(index, len).ok().with_context(|| format!("index {index} is not within {len}"));
        let dims: Dims = outer.iter().chain(index_dims).chain(inner).copied().collect();
        if let [index] = *indices {
            return Ok(self.sliced(x, axis, place(index)?, 1)?.reshaped(&dims));
        }
        // Checked apart, so that both loops are in vectors.
        let bounds = indices.iter().fold([0; 2], |[least, greatest], &index| [index.min(least), index.max(greatest)]);
        bounds.into_iter().filter(|_| !indices.is_empty()).try_for_each(|index| place(index).map(drop))?;
        let places = Vec::from_iter(indices.iter().map(|&index| (index + (index >> 63 & len as i64)) as usize));
        // A bias for each head is picked by a matrix of relative positions, and attention reads it head by head.
        if let ([], &[heads @ 2..=MAX_HEADS], [_, _]) = (outer, inner, index_dims)
            && x.len() <= indices.len()
        {
            let by_head = self.gather_places(&self.transposed(x)?, 1, &places, &[heads, dims[0], dims[1]])?;
            return self.permuted(&by_head, &[1, 2, 0]);
        }
        self.gather_places(x, axis, &places, &dims)
    }

    fn gather_places(&self, x: &Tensor, axis: usize, places: &[usize], dims: &[usize]) -> Result<Tensor> {
        let (x, mut y) = (self.dense(x)?, self.allocate(x.kind(), Layout::dense(dims))?);
        self.note("Gather", None);
        if y.len() > 0 {
            let gather = if x.kind().size() >= size_of::<i32>() { gather_rows::<i32> } else { gather_rows::<u8> };
            gather(&x, [x.dims()[..axis].iter().product(), x.dims()[axis]], places, &mut y)?;
        }
        Ok(y)
    }
}

/// Picks rows from each of a batch of matrices that have so many.
fn gather_rows<T: Number>(x: &Tensor, [items, rows]: [usize; 2], places: &[usize], y: &mut Tensor) -> Result<()> {
    let (x, y) = (x.stored::<T>(), y.stored_mut::<T>()?);
    let width = x.len() / (items * rows);
    for (x, y) in x.chunks(rows * width).zip(y.chunks_mut(places.len() * width)) {
        if width == 1 {
            y.iter_mut().zip(places).for_each(|(y, &place)| *y = x[place]);
        } else {
            y.chunks_mut(width).zip(places).for_each(|(y, &place)| y.copy_from_slice(&x[place * width..][..width]));
        }
    }
    Ok(())
}

pub fn gather(call: Call<'_, '_>, axis: i64) -> Result<Tensor> {
    let (x, indices) = (call.input(0)?, call.input(1)?);
    call.cx.gather(x, axis_of(axis, x.rank())?, &indices.integers()?, indices.dims())
}

/// The other inputs are the widths before each axis and after each, the value, and perhaps the axes.
pub fn pad(call: Call<'_, '_>) -> Result<Tensor> {
    let (cx, mut x, widths, value) = (call.cx, call.input(0)?.clone(), call.input(1)?.integers()?, call.input(2)?);
    let axes = call.optional(3).map_or_else(|| Ok((0..x.rank() as i64).collect()), Tensor::integers)?;
    ensure!(widths.len() == 2 * axes.len(), "{widths:?} are not two widths for each of {} axes", axes.len());
    let (mut dims, mut corner) = (Dims::from_slice(x.dims()), Dims::from_elem(0, x.rank()));
    for (index, &axis) in axes.iter().enumerate() {
        let (axis, before, after) = (axis_of(axis, x.rank())?, widths[index], widths[axes.len() + index]);
        let len = x.dims()[axis] as i64;
        let padded = len.saturating_add(before).saturating_add(after);
        ensure!(padded >= 0, "widths of {before} and {after} cut more than axis {axis} of {x:?} has");
        // A negative width cuts, and may cut into what the other adds.
        let [start, end] = [before, before.saturating_add(len)].map(|place| place.clamp(0, padded) as usize);
        x = cx.sliced(&x, axis, before.saturating_neg().clamp(0, len) as usize, end - start)?;
        (corner[axis], dims[axis]) = (start, padded as usize);
    }
    volume(&dims)?;
    let mut inside = x.layout.for_copy(&dims, call.target(0));
    let mut y = cx.output(call.target(0), x.kind(), inside.clone())?;
    cx.note("Pad", None);
    for (axis, (&start, &len)) in corner.iter().zip(x.dims()).enumerate() {
        let part = |start, len| inside.sliced(axis, start, len, 1).context("a new tensor is strided");
        for border in [part(0, start)?, part(start + len, dims[axis] - start - len)?] {
            cx.copy(&cx.broadcast(value, border.dims())?, &mut y, &border)?;
        }
        inside = part(start, len)?;
    }
    cx.copy(&x, &mut y, &inside)?;
    Ok(y)
}

/// The inputs are the first integer, the limit and the step.
pub fn range(call: Call<'_, '_>) -> Result<Tensor> {
    let bound = |slot| call.input(slot)?.integer().context("a bound is empty");
    let (first, limit, step) = (bound(0)?, bound(1)?, bound(2)?);
    ensure!(step != 0, "its step is 0");
    let len = if (limit > first) == (step > 0) { limit.abs_diff(first).div_ceil(step.unsigned_abs()) } else { 0 };
    let mut y = call.cx.allocate(Type::I64, Layout::dense(&[len.try_into()?]))?;
    (0i64..).zip(y.stored_mut()?).for_each(|(index, y)| *y = first.wrapping_add(index.wrapping_mul(step)));
    call.cx.cast(&y, call.input(0)?.kind())
}
