//! Tensors, as views of shared memory.

mod buffer;
mod layout;
mod walk;

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;
use std::{fmt, slice};

use anyhow::{Context, Result, bail, ensure};
use millstone::{Element, MatRef, TensorMut, TensorRef, bf16, f16};
use num_traits::AsPrimitive;
use smallvec::SmallVec;

use self::buffer::{Buffer, Owner};
pub use self::buffer::{Spares, ask_for_huge_pages, release_free_memory};
pub use self::layout::{Dims, Layout, Run, broadcast, fits, volume};
pub use self::walk::Walk;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are Rust's own")]
pub enum Type {
    Bool,
    U8,
    I8,
    I32,
    I64,
    F16,
    Bf16,
    F32,
    F64,
}

impl Type {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    pub(crate) fn is_byte(self) -> bool {
        matches!(self, Self::U8 | Self::I8)
    }

    /// Whether it is a float of 16 bits.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    /// Whether it is computed in `f32`.
    pub(crate) fn is_float(self) -> bool {
        self.is_half() || self == Self::F32
    }
}

/// A Rust type that tensors hold. A boolean is a `u8` of 0 or 1.
///
/// # Safety
/// It has the size of its [`Type`], and any bits are a valid value.
pub unsafe trait Number: Copy + Default + PartialOrd + Send + Sync + 'static {
    /// Its run-time name.
    const TYPE: Type;
}

macro_rules! numbers {
    ($($number:ty => $name:ident),*) => {$(
        // SAFETY: it is a plain number of that size.
        unsafe impl Number for $number {
            const TYPE: Type = Type::$name;
        }
    )*};
}
numbers!(u8 => U8, i8 => I8, i32 => I32, i64 => I64, f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);

/// Evaluates an expression with `$T` as the Rust type for a [`Type`], which is one of those listed.
macro_rules! with_type {
    ($kind:expr, $T:ident in [$($number:ty),*], $body:expr) => {
        match $kind {
            $(kind if kind == <$number as $crate::tensor::Number>::TYPE => {
                type $T = $number;
                $body
            })*
            other => anyhow::bail!("it takes no {other:?}"),
        }
    };
}
pub(crate) use with_type;

/// An array of numbers. A clone shares its memory.
#[derive(Clone)]
pub struct Tensor {
    buffer: Arc<Buffer>,
    kind: Type,
    pub(crate) layout: Layout,
}

impl Tensor {
    /// A copy of these elements, which are in row-major order.
    pub fn new<T: Number>(dims: &[usize], elements: &[T]) -> Result<Self> {
        ensure!(volume(dims)? == elements.len(), "{} elements do not make a shape of {dims:?}", elements.len());
        let mut tensor = Self::allocate(T::TYPE, Layout::dense(dims), None)?;
        tensor.stored_mut()?.copy_from_slice(elements);
        Ok(tensor)
    }

    /// A view of a host's row-major tensor.
    ///
    /// # Safety
    /// `start` points at all its elements. They stay, and nothing else changes them, while `owner` lives; or with no
    /// owner, while this tensor and its clones do. Neither compiling nor running keeps any such clone. Only a tensor
    /// that a [`Host`](crate::Host) gives for an output is written.
    pub unsafe fn of_host(
        kind: Type,
        dims: &[usize],
        start: *mut u8,
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Result<Self> {
        let bytes = volume(dims)? * kind.size();
        let start = if bytes == 0 { std::ptr::dangling_mut::<u64>().cast() } else { start };
        ensure!(!start.is_null(), "a tensor has no data");
        let buffer = Arc::new(Buffer { start, bytes, owner: owner.map_or(Owner::Lent, Owner::Shared) });
        let tensor = Self { buffer, kind, layout: Layout::dense(dims) };
        if start.addr().is_multiple_of(kind.size()) {
            return Ok(tensor);
        }
        // Weights may lie anywhere in a mapped file.
        let mut copy = Self::allocate(kind, Layout::dense(dims), None)?;
        copy.stored_mut::<u8>()?.copy_from_slice(tensor.stored());
        Ok(copy)
    }

    pub(crate) fn allocate(kind: Type, layout: Layout, spares: Option<&Arc<Spares>>) -> Result<Self> {
        volume(layout.dims())?;
        Ok(Self { buffer: Arc::new(Buffer::new(layout.span() * kind.size(), spares)?), kind, layout })
    }

    /// The type of its elements.
    pub fn kind(&self) -> Type {
        self.kind
    }

    /// The length of each axis.
    pub fn dims(&self) -> &[usize] {
        self.layout.dims()
    }

    pub(crate) fn rank(&self) -> usize {
        self.dims().len()
    }

    pub(crate) fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether a program may hold it as it is: it outlives the call, and keeps no other elements alive.
    pub(crate) fn can_be_kept(&self) -> bool {
        !matches!(self.buffer.owner, Owner::Lent) && self.layout.distinct() * self.kind.size() == self.buffer.bytes
    }

    /// Whether it is sure to equal another, by being the same view of the same memory or the same one number.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        let is_same_number = || self.len() == 1 && self.dims() == other.dims() && self.stored::<u8>() == other.stored();
        let is_same_view = Arc::ptr_eq(&self.buffer, &other.buffer) && self.layout == other.layout;
        self.kind == other.kind && (is_same_view || is_same_number())
    }

    /// Another view of the same memory.
    pub(crate) fn viewed(&self, layout: Layout) -> Self {
        Self { buffer: self.buffer.clone(), kind: self.kind, layout }
    }

    pub(crate) fn reshaped(&self, dims: &[usize]) -> Self {
        self.viewed(self.layout.reshaped(dims))
    }

    pub(crate) fn into_shape(mut self, dims: &[usize]) -> Self {
        self.layout.reshape(dims);
        self
    }

    /// The same bits as another type of that size.
    pub(crate) fn reinterpreted(self, kind: Type) -> Self {
        assert_eq!(kind.size(), self.kind.size());
        Self { kind, ..self }
    }

    pub(crate) fn address(&self) -> *mut u8 {
        self.buffer.start.wrapping_add(self.layout.offset * self.kind.size())
    }

    /// How many of `T` lie from its first element to its last.
    fn checked_span<T: Number>(&self) -> usize {
        let (size, span) = (self.kind.size(), self.layout.span());
        assert!(size >= size_of::<T>() && (self.layout.offset + span) * size <= self.buffer.bytes);
        span * size / size_of::<T>()
    }

    /// The memory from its first element to its last, as its own type or as any that is no wider.
    pub(crate) fn stored<T: Number>(&self) -> &[T] {
        // SAFETY: that lies in the buffer, which is aligned for the tensor's type. Any bits are a `T`.
        unsafe { slice::from_raw_parts(self.address().cast(), self.checked_span::<T>()) }
    }

    /// The same for a new tensor, which has no other view.
    pub(crate) fn stored_mut<T: Number>(&mut self) -> Result<&mut [T]> {
        ensure!(Arc::get_mut(&mut self.buffer).is_some(), "only a tensor with no other view is written");
        // SAFETY: as above, and nothing else can reach it.
        Ok(unsafe { slice::from_raw_parts_mut(self.address().cast(), self.checked_span::<T>()) })
    }

    /// Its elements in row-major order, converted as by `as`. It is meant for small tensors.
    pub fn numbers<T: Number>(&self) -> Result<Vec<T>>
    where
        i64: AsPrimitive<T>,
        f64: AsPrimitive<T>,
    {
        let place = |mut index: usize| {
            let along = |run: &Run| {
                let own = index % run.len;
                index /= run.len;
                own * run.stride
            };
            self.layout.runs().iter().rev().map(along).sum::<usize>()
        };
        let places = (0..self.len()).map(|index| if self.layout.is_dense() { index } else { place(index) });
        Ok(match self.kind {
            Type::Bool => self.clone().reinterpreted(Type::U8).numbers()?,
            Type::I64 => places.map(|place| self.stored::<i64>()[place].as_()).collect(),
            kind => with_type!(kind, Own in [f32, i32, u8, i8, f16, bf16, f64], {
                places.map(|place| Into::<f64>::into(self.stored::<Own>()[place]).as_()).collect()
            }),
        })
    }

    pub(crate) fn integers(&self) -> Result<Cow<'_, [i64]>> {
        Ok(if self.kind == Type::I64 && self.layout.is_dense() { self.stored().into() } else { self.numbers()?.into() })
    }

    /// Its last element, of which it usually has just one.
    pub(crate) fn integer(&self) -> Option<i64> {
        self.integers().ok()?.last().copied()
    }

    /// Its element, if it has just one.
    pub(crate) fn single(&self) -> Option<f32> {
        match self.kind {
            _ if self.len() != 1 => None,
            Type::F32 => Some(self.stored()[0]),
            Type::U8 => Some(self.stored::<u8>()[0].into()),
            Type::I8 => Some(self.stored::<i8>()[0].into()),
            _ => Some(self.numbers().ok()?[0]),
        }
    }

    /// For millstone. It has a stride for each of its 2 to 8 axes.
    pub(crate) fn view<T: Number + Element>(&self) -> Result<TensorRef<'_, T>> {
        Ok(TensorRef::strided(self.stored(), self.dims(), &signed_strides(&self.layout)?)?)
    }

    pub(crate) fn matrix<T: Number + Element>(&self) -> Result<MatRef<'_, T>> {
        let &[rows, cols] = self.dims() else { bail!("a matrix has 2 axes, not {}", self.rank()) };
        self.as_matrix([rows, cols])
    }

    /// Its elements as a matrix of this shape, for which it must have [strides](Layout::matrix_strides).
    pub(crate) fn as_matrix<T: Number + Element>(&self, [rows, cols]: [usize; 2]) -> Result<MatRef<'_, T>> {
        let [down, across] = self.layout.matrix_strides(cols).context("a matrix has a stride for each axis")?;
        Ok(MatRef::new(self.stored(), millstone::Shape::strided(rows, cols, down as isize, across as isize))?)
    }

    /// A part of a new tensor, for millstone to write. The part's offset counts from the tensor's first element.
    pub(crate) fn part_mut<T: Number + Element>(&mut self, part: &Layout) -> Result<TensorMut<'_, T>> {
        Ok(TensorMut::strided(&mut self.stored_mut()?[part.offset..], part.dims(), &signed_strides(part)?)?)
    }
}

/// A last axis of length 1 is said to be contiguous, which is what millstone's fast paths look for.
fn signed_strides(layout: &Layout) -> Result<SmallVec<[isize; 6]>> {
    let strides = layout.strides().context("a view has a stride for each axis")?;
    let mut strides: SmallVec<_> = strides.iter().map(|&stride| stride as isize).collect();
    if let (Some(1), Some(last)) = (layout.dims().last(), strides.last_mut()) {
        *last = 1;
    }
    Ok(strides)
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?}", self.kind, self.dims())
    }
}
