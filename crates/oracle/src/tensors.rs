//! Typed access to the tensors that cases name.

use anyhow::{Result, ensure};
use millstone::{Element, MatRef, TensorRef, bf16, f16};
use safetensors::{Dtype, SafeTensors};

pub trait Stored: Copy + Into<f64> {
    const DTYPE: Dtype;
    fn read(bytes: &[u8]) -> Vec<Self>;
}

/// An element of an output that is computed in `f32`.
pub trait Output: Stored + Element<Epilogue = f32> {}
impl<T: Stored + Element<Epilogue = f32>> Output for T {}

macro_rules! stored {
    ($($rust:ty: $dtype:ident),*) => {$(
        impl Stored for $rust {
            const DTYPE: Dtype = Dtype::$dtype;
            fn read(bytes: &[u8]) -> Vec<Self> {
                bytes.as_chunks().0.iter().copied().map(Self::from_le_bytes).collect()
            }
        }
    )*};
}
stored!(f32: F32, f16: F16, bf16: BF16, i8: I8, u8: U8, i32: I32);

/// Evaluates the body with `$T` as the Rust type of a tensor.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T => $body; F16: millstone::f16, BF16: millstone::bf16, I8: i8, U8: u8, I32: i32, F32: f32)
    };
    ($dtype:expr, $T:ident => $body:expr; $($name:ident: $rust:ty),*) => {
        match $dtype {
            $(safetensors::Dtype::$name => {
                type $T = $rust;
                $body
            })*
            other => Err(anyhow::anyhow!("no call takes {other}")),
        }
    };
}
pub(crate) use with_type;

/// A tensor's values, aligned for their type.
pub struct Loaded<T> {
    pub values: Vec<T>,
    pub dims: Vec<usize>,
}

impl<T: Element> Loaded<T> {
    pub fn tensor(&self) -> Result<TensorRef<'_, T>> {
        Ok(TensorRef::new(&self.values, &self.dims)?)
    }

    pub fn matrix(&self) -> Result<MatRef<'_, T>> {
        let [rows, cols] = self.dims[..].try_into()?;
        Ok(MatRef::row_major(&self.values, rows, cols)?)
    }
}

pub struct Tensors<'a>(pub SafeTensors<'a>);

impl Tensors<'_> {
    pub fn dtype(&self, name: &str) -> Result<Dtype> {
        Ok(self.0.tensor(name)?.dtype())
    }

    /// The rows and columns of a matrix.
    pub fn sizes(&self, name: &str) -> Result<[usize; 2]> {
        Ok(self.0.tensor(name)?.shape().try_into()?)
    }

    pub fn load<T: Stored>(&self, name: &str) -> Result<Loaded<T>> {
        Ok(Loaded { values: self.get(name)?, dims: self.0.tensor(name)?.shape().into() })
    }

    pub fn get<T: Stored>(&self, name: &str) -> Result<Vec<T>> {
        let tensor = self.0.tensor(name)?;
        ensure!(tensor.dtype() == T::DTYPE, "tensor {name} is {}, not {}", tensor.dtype(), T::DTYPE);
        Ok(T::read(tensor.data()))
    }
}
