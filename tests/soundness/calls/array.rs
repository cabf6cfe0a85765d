//! The memory behind views, with any sizes and strides.

use millstone::{Element, Error, MatMut, MatRef, Quantization, Result, Shape, TensorMut, TensorRef, bf16, f16};

use super::{Dice, noise};

/// The most elements of an array. A view that repeats more would be right, but slow.
const MOST: usize = 1 << 15;
pub const TOO_LARGE: Error = Error::InvalidArgument("this case would take too long");

pub trait Value: Element {
    fn nearest(value: f32) -> Self;
}

macro_rules! values {
    ($($type:ty: $nearest:expr;)*) => {$(
        impl Value for $type {
            fn nearest(value: f32) -> Self {
                $nearest(value)
            }
        }
    )*};
}

values! {
    f32: f32::from;
    f64: f64::from;
    f16: f16::from_f32;
    bf16: bf16::from_f32;
    i8: |value| (value * 130.0) as i8;
    u8: |value| (value * 130.0) as i8 as u8;
    i32: |value| (value * 1e6) as i32;
}

/// The product of some sizes, unless an array of that many would be too large.
pub fn count(sizes: &[usize]) -> Result<usize> {
    Some(sizes.iter().fold(1, |count: usize, &len| count.saturating_mul(len)))
        .filter(|&count| count <= MOST)
        .ok_or(TOO_LARGE)
}

impl Dice<'_> {
    /// About this many values from -1 to 1, a few of which may be extreme instead.
    pub fn values<T: Value>(&mut self, len: usize) -> Result<Box<[T]>> {
        let (len, extreme) = (count(&[self.about(len)])?, self.float());
        let value = |bits: u32| if bits >> 28 == 0 { extreme } else { bits as i32 as f32 / 2f32.powi(31) };
        Ok(noise(self.byte().into()).take(len).map(|bits| T::nearest(value(bits))).collect())
    }

    pub fn input<T: Value>(&mut self, dims: &[usize]) -> Result<Array<T>> {
        let dims: Vec<_> = dims.iter().map(|&len| self.about(len)).collect();
        let strides = self.strides(&dims, count(&dims)? == 0);
        let reach = |(len, stride): (&usize, &isize)| len.saturating_sub(1).saturating_mul(stride.unsigned_abs());
        let span = dims.iter().zip(&strides).map(reach).fold(1, usize::saturating_add);
        let len = if dims.contains(&0) { 0 } else { span.min(MOST) };
        Ok(Array { data: self.values(len)?, dims, strides })
    }

    /// Its values are all one number, so that they can be compared.
    pub fn output<T: Value>(&mut self, dims: &[usize]) -> Result<Array<T>> {
        let mut array = self.input(dims)?;
        array.data.fill(T::nearest(0.7));
        Ok(array)
    }

    /// Mostly those of rows that follow one another. Nothing checks the strides of an empty view.
    fn strides(&mut self, dims: &[usize], is_empty: bool) -> Vec<isize> {
        let mut order: Vec<_> = (0..dims.len()).rev().collect();
        if self.one_in(3) {
            order.swap(0, self.below(dims.len()));
        }
        let (mut strides, mut next, is_odd) = (vec![0; dims.len()], 1isize, self.one_in(3));
        for axis in order {
            next = next.wrapping_add(isize::from(is_odd && self.one_in(3)));
            strides[axis] = match if is_odd || is_empty { self.below(12) } else { 0 } {
                11 => 0,
                10 => self.huge() as isize,
                ..6 => next,
                6..10 if is_empty || dims[axis] == 1 => self.huge() as isize,
                _ => next.wrapping_neg(),
            };
            next = next.wrapping_mul(dims[axis] as isize);
        }
        strides
    }

    /// Scales and zero points, in all or for each of these rows.
    pub fn terms(&mut self, rows: usize) -> Result<Terms> {
        let [scales, zero_points] = [(); 2].map(|()| if self.one_in(3) { self.about(rows) } else { 1 });
        Ok(Terms(vec![self.float(); count(&[scales])?], vec![self.zero_point(); count(&[zero_points])?]))
    }
}

pub struct Terms(Vec<f32>, Vec<i32>);

impl Terms {
    pub fn get(&self) -> Quantization<'_> {
        Quantization { scales: &self.0, zero_points: &self.1 }
    }
}

pub struct Array<T> {
    pub data: Box<[T]>,
    dims: Vec<usize>,
    strides: Vec<isize>,
}

impl<T: Value> Array<T> {
    pub fn shape(&self) -> Shape {
        Shape::strided(self.dims[0], self.dims[1], self.strides[0], self.strides[1])
    }

    pub fn matrix(&self) -> Result<MatRef<'_, T>> {
        MatRef::new(&self.data, self.shape())
    }

    pub fn matrix_mut(&mut self) -> Result<MatMut<'_, T>> {
        let shape = self.shape();
        MatMut::new(&mut self.data, shape)
    }

    pub fn tensor(&self) -> Result<TensorRef<'_, T>> {
        TensorRef::strided(&self.data, &self.dims, &self.strides)
    }

    pub fn tensor_mut(&mut self) -> Result<TensorMut<'_, T>> {
        TensorMut::strided(&mut self.data, &self.dims, &self.strides)
    }

    /// Lends an [output](Dice::output) to a call, and checks that it wrote only what it may.
    pub fn written(&mut self, call: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outcome = call(self);
        let before = T::nearest(0.7);
        if outcome.is_ok() && !self.dims.contains(&0) {
            let along = |places: Vec<usize>, (&len, stride): (&usize, &isize)| {
                places.iter().flat_map(|place| (0..len).map(move |at| place + at * stride.unsigned_abs())).collect()
            };
            for place in self.dims.iter().zip(&self.strides).fold(vec![0], along) {
                self.data[place] = before;
            }
        }
        assert!(self.data.iter().all(|&value| value == before), "a stray write by a call that gave {outcome:?}");
        outcome
    }
}
