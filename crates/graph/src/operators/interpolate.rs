//! Linear `Resize`, one axis at a time, in whatever order the elements are stored.

use anyhow::{Context as _, Result, ensure};

use super::context::{Call, Context};
use crate::tensor::{Dims, Layout, Tensor, Type, volume};

/// Where an index of the output lies in the input: ONNX's `coordinate_transformation_mode`.
#[derive(Clone, Copy, Debug)]
pub enum Coordinates {
    AlignCorners,
    Asymmetric,
    HalfPixel,
    PytorchHalfPixel,
}

impl Coordinates {
    /// The two indices of the input round this one of the output, and the weight of the second.
    fn neighbours(self, index: usize, [from, to]: [usize; 2], scale: f32) -> ([usize; 2], f32) {
        let (index, last) = (index as f32, (from - 1) as f32);
        let place = match self {
            Self::AlignCorners | Self::PytorchHalfPixel if to == 1 => 0.0,
            Self::AlignCorners => index * last / (to - 1) as f32,
            Self::Asymmetric => index / scale,
            Self::HalfPixel | Self::PytorchHalfPixel => (index + 0.5) / scale - 0.5,
        };
        let place = place.clamp(0.0, last);
        let first = (place as usize).min(from - 1);
        ([first, (first + 1).min(from - 1)], place - first as f32)
    }

    /// The other inputs are the scales and the sizes, of which one is absent or empty.
    pub(crate) fn run(self, call: Call<'_, '_>) -> Result<Tensor> {
        let (cx, x, list) = (call.cx, call.input(0)?, |slot| call.optional(slot).filter(|list| list.len() > 0));
        let given = list(1).xor(list(2)).filter(|list| list.len() == x.rank());
        let given = given.context("it takes either a scale or a size for each axis")?;
        let lengths = x.dims().iter().map(|&len| len as f32);
        let (dims, scales): (Dims, Vec<f32>) = if list(1).is_some() {
            lengths.zip(given.numbers::<f32>()?).map(|(len, scale)| ((len * scale) as usize, scale)).unzip()
        } else {
            lengths.zip(given.numbers::<i64>()?).map(|(len, size)| (size as usize, size as f32 / len)).unzip()
        };
        if volume(&dims)? == 0 {
            return cx.allocate(Type::F32, Layout::dense(&dims));
        }
        ensure!(x.len() > 0, "{x:?} has nothing to resize");
        // The last pass writes the most, so it is along the axis with the longest rows.
        let x = cx.compact(&cx.strided(x)?)?;
        let order = x.layout.stored_order().context("it is strided")?;
        let is_resized = x.dims() != &dims[..];
        let mut axes = order.iter().rev().filter(|&&axis| is_resized && scales[axis] != 1.0);
        axes.try_fold(x, |x, &axis| self.along(cx, &x, (&order, axis), dims[axis], scales[axis]))
    }

    /// For a compact tensor that is stored in this order.
    fn along(
        self,
        cx: &Context<'_>,
        x: &Tensor,
        (order, axis): (&[usize], usize),
        len: usize,
        scale: f32,
    ) -> Result<Tensor> {
        const TASK_LEN: usize = 1 << 13;
        let (mut dims, from) = (Dims::from_slice(x.dims()), x.dims()[axis]);
        dims[axis] = len;
        let width: usize = order.iter().rev().take_while(|&&own| own != axis).map(|&own| dims[own]).product();
        let taps = Vec::from_iter((0..len).map(|index| self.neighbours(index, [from, len], scale)));
        let (mut y, x) = (cx.allocate(Type::F32, Layout::ordered(&dims, order))?, x.stored::<f32>());
        let blend = |a: f32, b: f32, weight: f32| (1.0 - weight) * a + weight * b;
        // Rows of one element go whole lines at a time.
        let rows = TASK_LEN.div_ceil(width).next_multiple_of(if width == 1 { len } else { 1 });
        cx.note("Resize", None);
        cx.share(y.len(), y.stored_mut::<f32>()?.chunks_mut(rows * width).enumerate(), |(task, y)| {
            if width == 1 {
                for (y, x) in y.chunks_mut(len).zip(x[task * rows / len * from..].chunks(from)) {
                    y.iter_mut().zip(&taps).for_each(|(y, &([a, b], weight))| *y = blend(x[a], x[b], weight));
                }
                return Ok(());
            }
            for (row, y) in (task * rows..).zip(y.chunks_exact_mut(width)) {
                let (neighbours, weight) = taps[row % len];
                let [a, b] = neighbours.map(|own| &x[(row / len * from + own) * width..][..width]);
                y.iter_mut().zip(a.iter().zip(b)).for_each(|(y, (&a, &b))| *y = blend(a, b, weight));
            }
            Ok(())
        })?;
        Ok(y)
    }
}
