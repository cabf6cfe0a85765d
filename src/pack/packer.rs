//! The options of packing, and how its threads share a matrix.

use core::fmt;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::PackedWeights;
use crate::buffer::{Buffer, Storage};
use crate::engine::Engine;
use crate::executor::{Executor, Scheduler, Tasks, WorkerStates};
use crate::generic;
use crate::types::{Block, DataType, Error, Format, Layout, Quantization, Result, Weight};
use crate::view::{MatRef, RawMatrix, Room, WeightShape, require};

/// The weights that repay a thread. A GEMV needs about as many, so what it spreads over all threads is packed by all.
const WEIGHTS_PER_THREAD: usize = 1 << 16;
/// Enough that each thread's own range of tasks is close to an even share of the features.
const TASKS_PER_THREAD: usize = 16;

/// Writes the part of an output that belongs to some features.
pub(super) type WriteRange<'a, T> = dyn Fn(Range<usize>, &mut [T]) -> Result<()> + Sync + 'a;

/// Makes [`PackedWeights`] on several threads, or for another engine. One packer serves any number of matrices.
///
/// Each thread starts on its own contiguous share of the features, as it does in a [`linear`](crate::Product::linear)
/// product of few tokens. It is the first to touch those pages, which puts them on its NUMA node.
///
/// ```
/// # #[cfg(feature = "std")] {
/// use millstone::{Format, MatRef, Packer};
///
/// let weights = vec![0.5f32; 512 * 512];
/// let pool = millstone::Pool::with_threads(2);
/// let packed = Packer::new().executor(&pool).pack(MatRef::row_major(&weights, 512, 512)?)?;
/// assert_eq!(packed.layout().format, Format::F32);
/// # }
/// # Ok::<(), millstone::Error>(())
/// ```
#[derive(Clone, Copy, Default)]
#[must_use = "a packer does nothing until it is given weights"]
pub struct Packer<'a> {
    engine: Option<&'a Engine>,
    executor: Option<&'a dyn Executor>,
    /// Where its one matrix goes, if the caller lends memory.
    #[cfg(feature = "saved")]
    pub(super) memory: Option<&'a crate::types::Borrowed<u8>>,
}

impl<'a> Packer<'a> {
    /// Packs for the native engine, on the calling thread.
    pub const fn new() -> Self {
        Self {
            engine: None,
            executor: None,
            #[cfg(feature = "saved")]
            memory: None,
        }
    }

    /// Uses these threads if a matrix is large enough to gain. The packed bytes are the same.
    pub fn executor(self, executor: &'a dyn Executor) -> Self {
        Self { executor: Some(executor), ..self }
    }

    /// Lets this engine choose the layout of `f32` and `f64` weights. Other formats have just one.
    pub fn engine(self, engine: &'a Engine) -> Self {
        Self { engine: Some(engine), ..self }
    }

    /// As [`PackedWeights::new`].
    pub fn pack<T: Weight>(&self, weights: MatRef<'_, T>) -> Result<PackedWeights> {
        match T::FORMAT {
            Format::I8 => self.from_integers(weights, Quantization::NONE),
            Format::F16 | Format::Bf16 => self.halves(T::FORMAT, weights.raw()),
            format => self.wide_floats(format, weights.raw()),
        }
    }

    /// As [`PackedWeights::from_bytes`].
    pub fn from_bytes(&self, format: Format, bytes: &[u8], features: usize, depth: usize) -> Result<PackedWeights> {
        let dims = [features, depth];
        check_bytes(format, bytes, dims)?;
        match format {
            Format::F32 | Format::F64 => {
                self.viewing(bytes, format.decoded(), dims, |rows| self.wide_floats(format, rows))
            }
            Format::F16 | Format::Bf16 => self.half_bytes(format, bytes, features, depth),
            Format::I8 => self.viewing(bytes, DataType::I8, dims, |rows| self.integers(rows, Quantization::NONE)),
            Format::Fp8 => self.unscaled_fp8(MatRef::row_major(bytes, features, depth)?),
            _ => self.gguf(format, bytes, features, depth),
        }
    }

    /// As [`PackedWeights::from_transposed_bytes`].
    pub fn from_transposed_bytes(
        &self,
        format: Format,
        bytes: &[u8],
        features: usize,
        depth: usize,
    ) -> Result<PackedWeights> {
        let data = match format {
            Format::F32 | Format::F64 => format.decoded(),
            // Their bits are only moved.
            Format::F16 | Format::Bf16 => DataType::F16,
            Format::I8 => DataType::I8,
            _ => {
                return Err(Error::InvalidArgument(
                    "blocks run along the depth, so only floats and i8 can be transposed",
                ));
            }
        };
        check_bytes(format, bytes, [depth, features])?;
        self.viewing(bytes, data, [depth, features], |rows| match data {
            DataType::F16 => self.halves(format, rows.transposed()),
            DataType::I8 => self.integers(rows.transposed(), Quantization::NONE),
            _ => self.wide_floats(format, rows.transposed()),
        })
    }

    /// Gives `pack` the matrix that the bytes hold exactly. They are copied only if they are not aligned for its type.
    fn viewing(
        &self,
        bytes: &[u8],
        data: DataType,
        dims @ [rows, cols]: [usize; 2],
        pack: impl FnOnce(RawMatrix<'_>) -> Result<PackedWeights>,
    ) -> Result<PackedWeights> {
        if let Some(elements) = RawMatrix::of_slice(bytes).bytes_as(data) {
            return pack(elements.runs(0, 1, rows, cols, cols));
        }
        let (mut aligned, row_bytes) = (Buffer::new(bytes.len())?, cols * data.size());
        self.for_each_range(dims, 1, (aligned.as_uninit(), row_bytes), &|rows, copy| {
            copy.write_copy_of_slice(&bytes[rows.start * row_bytes..rows.end * row_bytes]);
            Ok(())
        })?;
        pack(Room::of(aligned.as_uninit()).matrix(data, dims))
    }

    /// Weights whose bytes are still to be written.
    pub(super) fn uninitialised(
        &self,
        layout: Layout,
        block: Block,
        features: usize,
        depth: usize,
    ) -> Result<PackedWeights> {
        generic::check_in_build(layout.format)?;
        let shape = WeightShape::packed(layout, block, features, depth);
        let bytes = shape.checked_bytes().ok_or(Error::SizeOverflow)?;
        #[cfg(feature = "saved")]
        if let Some(memory) = self.memory {
            return Ok(PackedWeights::stored(shape, super::lent::storage(memory, bytes)?));
        }
        Ok(PackedWeights::stored(shape, Storage::Own(Buffer::for_streaming(bytes)?)))
    }

    pub(super) fn chosen_engine(&self) -> Result<&'a Engine> {
        if let Some(engine) = self.engine { Ok(engine) } else { Engine::native() }
    }

    /// Gives `work` each range of whole panels of `width` features once, with its part of `output`. That has `each`
    /// elements for each feature, those that pad the last panel included. An error is that of the first range to fail.
    pub(super) fn for_each_range<T: Send>(
        &self,
        [features, depth]: [usize; 2],
        width: usize,
        (output, each): (&mut [T], usize),
        work: &WriteRange<'_, T>,
    ) -> Result<()> {
        if features == 0 || depth == 0 {
            return Ok(());
        }
        let panels = features.div_ceil(width);
        let output = &mut output[..panels * width * each];
        let shares = (features.saturating_mul(depth) / WEIGHTS_PER_THREAD).min(panels);
        let threads = self.executor.map_or(1, |executor| executor.threads().min(shares));
        if threads <= 1 {
            return work(0..features, output);
        }

        let tasks = Tasks::new([features], [(panels / threads / TASKS_PER_THREAD).max(1) * width], threads);
        let part = |range: &Range<usize>| range.start * each..range.end.next_multiple_of(width) * each;
        let (shared, failed) = (Parts { origin: output.as_mut_ptr(), len: output.len() }, AtomicUsize::new(usize::MAX));
        Scheduler::new(self.executor, &mut WorkerStates::new()).run(&tasks, |[range], _, (): &mut ()| {
            let (task, part) = (range.start / tasks.block[0], shared.get(part(&range)));
            // SAFETY: the part lies within the output, and the scheduler gives its range to this task alone.
            if work(range, unsafe { &mut *part }).is_err() {
                failed.fetch_min(task, Relaxed);
            }
        })?;
        match failed.into_inner() {
            usize::MAX => Ok(()),
            // Without `std` there is no lock to keep an error under, so the task is run again for it.
            task => {
                let [range] = tasks.block(task);
                work(range.clone(), &mut output[part(&range)])
            }
        }
    }
}

fn check_bytes(format: Format, bytes: &[u8], [rows, cols]: [usize; 2]) -> Result<()> {
    let expected = format.row_bytes(cols)?.checked_mul(rows).ok_or(Error::SizeOverflow)?;
    Error::check_size("bytes of weights", expected, bytes.len())
}

impl fmt::Debug for Packer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packer({} threads)", self.executor.map_or(1, Executor::threads))
    }
}

/// A slice of which each task writes its own part.
struct Parts<T> {
    origin: *mut T,
    len: usize,
}

// SAFETY: it only hands out pointers, to elements that may cross threads.
unsafe impl<T: Send> Sync for Parts<T> {}

impl<T> Parts<T> {
    fn get(&self, range: Range<usize>) -> *mut [T] {
        require(range.start <= range.end && range.end <= self.len);
        core::ptr::slice_from_raw_parts_mut(self.origin.wrapping_add(range.start), range.len())
    }
}
