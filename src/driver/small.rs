//! Small products on unpacked weights, whose arithmetic takes less time than a schedule would.
//!
//! They need no blocks and no threads, and their kernels are remembered by width and height alone. So a shape that has
//! never been seen costs no more than one that has. The bits are those of the full driver.

use alloc::boxed::Box;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;
use core::{fmt, ptr};

use super::{Geometry, Operands, Scratch};
use crate::buffer::CACHE_LINE;
use crate::dispatch::{Query, SMALL_BREAK_EVEN, repays_packing_rows};
use crate::inventory::{Cover, Entry, Job, Kernel, Layout, Operation, Order, Pass, Region, Strides};
use crate::{DataType, Engine, Error, Float, Result};

/// No more than one segment, and than what stays in the least L2 cache.
const MAX_DEPTH: usize = 512;
const MAX_WEIGHT_BYTES: usize = 64 << 10;
/// Of the weights times the tokens: too little for a second thread.
const MAX_WORK: usize = 1 << 20;
const MAX_TOKENS: usize = 128;

/// Sizes from these on are asked about as unknown.
const WIDTHS: usize = 65;
const HEIGHTS: usize = 17;

/// An engine's choices for small products, by type, order, width and height. Each is made when it is first needed.
pub(crate) struct Shortcuts(Box<[Shortcut; 4 * WIDTHS * HEIGHTS]>);

/// Threads that race to fill one store the same values, and each field is of use alone.
struct Shortcut {
    kernel: AtomicPtr<Kernel>,
    /// The code that computes the whole product in one job, if there is any.
    entry: AtomicPtr<()>,
}

impl Shortcuts {
    /// Every small product has fewer multiply-adds than this.
    pub const SIZE_LIMIT: usize = MAX_WORK / size_of::<f32>();

    pub fn new() -> Self {
        // SAFETY: zero bytes are null pointers.
        Self(unsafe { Box::new_zeroed().assume_init() })
    }

    #[inline(always)]
    fn get<T: Float>(&self, order: Order, features: usize, tokens: usize) -> &Shortcut {
        let table = 2 * usize::from(T::TYPE == DataType::F64) + usize::from(order == Order::Rows);
        &self.0[(table * WIDTHS + features.min(WIDTHS) - 1) * HEIGHTS + tokens.min(HEIGHTS) - 1]
    }
}

impl fmt::Debug for Shortcuts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Shortcuts")
    }
}

impl Shortcut {
    #[cold]
    fn fill(&self, engine: &Engine, layout: Layout, features: usize, tokens: usize) -> Result<&'static Kernel> {
        let (m, n) = ((features < WIDTHS).then_some(features), (tokens < HEIGHTS).then_some(tokens));
        let query = Query { allow_extractor: false, ..Query::stored(layout).m(m).n(n) };
        let kernel = engine.dispatcher().choose(&query)?.kernel;
        let tiles = kernel.entry().ok_or(Error::NoKernel(query))?;
        let mut regions = Cover::new(kernel, features, tokens);
        if let (Some(_), Some(_), Some(only), None) = (m, n, regions.next(), regions.next()) {
            self.entry.store(tiles(only.tile) as *mut (), Relaxed);
        }
        self.kernel.store(ptr::from_ref(kernel).cast_mut(), Relaxed);
        Ok(kernel)
    }
}

/// `output = alpha * sums + beta * output`, with contiguous rows of output.
#[derive(Clone, Copy)]
pub(crate) struct Small<T> {
    m: usize,
    k: usize,
    n: usize,
    order: Order,
    weights: Strides,
    activations: Strides,
    output_stride: isize,
    alpha: T,
    beta: T,
}

impl<T: Float> Small<T> {
    const SIZE: usize = size_of::<T>();

    /// The product of this geometry, which must be an unpacked one in `T`, if it is small.
    #[inline(always)]
    pub fn new(geometry: &Geometry, alpha: T, beta: T) -> Option<Self> {
        let Geometry { m, k, n, layout: Layout { order, .. }, weights, activations, output, .. } = *geometry;
        let within = |size: usize, most: usize| size.wrapping_sub(1) < most;
        let is_small = within(m, MAX_WEIGHT_BYTES)
            && within(k, MAX_DEPTH)
            && within(n, MAX_TOKENS)
            && m * k <= MAX_WEIGHT_BYTES / Self::SIZE
            && m * k * n < MAX_WORK / Self::SIZE
            && m * n <= MAX_WEIGHT_BYTES / Self::SIZE;
        let suits = order != Order::Scattered && output.col == Self::SIZE as isize && !alpha.is_zero();
        // A build without a type has none of its routines either, so dispatch must get to refuse it first.
        let is_in_build = cfg!(feature = "f64") || T::TYPE == DataType::F32;
        (is_small && suits && is_in_build).then_some(Self {
            m,
            k,
            n,
            order,
            weights,
            activations,
            output_stride: output.row,
            alpha,
            beta,
        })
    }

    /// # Safety
    /// The operands must be valid for the geometry, and the shortcuts must be the engine's.
    #[inline(always)]
    pub unsafe fn run(
        self,
        engine: &Engine,
        known: &Shortcuts,
        operands: Operands,
        scratch: Option<&mut Scratch>,
    ) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe {
            if self.order == Order::Columns && self.kernel_finishes() {
                return self.sum(engine, known, operands);
            }
            // Copies, so that the path above can keep the originals in registers.
            Self { ..self }.run_in_room(engine, known, &Operands { ..operands }, scratch)
        }
    }

    /// Whether storing or adding the sums is all the epilogue that there is.
    #[inline(always)]
    fn kernel_finishes(&self) -> bool {
        self.alpha.is_one() && (self.beta.is_zero() || self.beta.is_one())
    }

    /// Stores the sums, or adds them if beta is not 0. A kernel must be able to read both inputs where they are.
    #[inline(always)]
    unsafe fn sum(&self, engine: &Engine, known: &Shortcuts, operands: Operands) -> Result<()> {
        let layout = Layout { format: T::FORMAT, order: self.order };
        let mut job = Job {
            depth: self.k,
            features: self.m,
            tokens: self.n,
            weight_stride: layout.kernel_stride(self.weights),
            activation_stride: self.activations.row,
            activation_step: self.activations.col,
            sum_stride: self.output_stride,
            accumulate: !self.beta.is_zero(),
            block: const { Layout::panels(T::FORMAT).block() },
            bias: Default::default(),
            upcoming: Default::default(),
        };
        let shortcut = known.get::<T>(self.order, self.m, self.n);
        // SAFETY: an entry is stored only for just this width and height.
        unsafe {
            match core::mem::transmute::<*mut (), Option<Entry<Job>>>(shortcut.entry.load(Relaxed)) {
                Some(entry) => entry(&job, operands.weights, operands.activations, operands.output),
                None => sum_regions(engine, shortcut, layout, &mut job, operands)?,
            }
        }
        Ok(())
    }

    /// Whether the weights are rows that are better read as columns.
    #[inline(always)]
    fn turns_weights(&self) -> bool {
        self.order == Order::Rows && repays_packing_rows([self.m, self.k, self.n], SMALL_BREAK_EVEN)
    }

    /// The bytes of the input that is copied, and of the sums if they are kept apart to be blended.
    #[inline(always)]
    fn staged_bytes(&self) -> [usize; 2] {
        let gathers = self.order == Order::Rows && self.activations.col != Self::SIZE as isize;
        let copied_rows = if self.turns_weights() { self.m } else { self.n * usize::from(gathers) };
        let blends = !self.kernel_finishes() && !self.beta.is_zero();
        [copied_rows * self.k, self.m * self.n * usize::from(blends)]
            .map(|count| (count * Self::SIZE).next_multiple_of(CACHE_LINE))
    }

    /// # Safety
    /// As for [`Self::run`], and `room` must hold the staged bytes.
    #[inline(never)]
    unsafe fn run_staged(&self, engine: &Engine, known: &Shortcuts, operands: &Operands, room: *mut u8) -> Result<()> {
        let (Self { m, k, n, alpha, beta, .. }, [copied, kept_apart]) = (*self, self.staged_bytes());
        let dense = |cols: usize| Strides { row: (cols * Self::SIZE) as isize, col: Self::SIZE as isize };
        let (mut staged, mut at) = (*self, *operands);
        if copied > 0 {
            let (source, rows, cols, input) = if self.turns_weights() {
                (staged.order, staged.weights) = (Order::Columns, dense(m).transposed());
                (&mut at.weights, k, m, self.weights.transposed())
            } else {
                staged.activations = dense(k);
                (&mut at.activations, n, k, self.activations)
            };
            let pass = Pass { rows, cols, input, output: dense(cols), ..Pass::default() };
            // SAFETY: the room starts with space for it.
            unsafe { engine.routine(Operation::Copy, T::TYPE)(&pass, *source, ptr::null(), room) };
            *source = room;
        }
        if kept_apart > 0 {
            (staged.beta, staged.output_stride, at.output) = (T::zero(), dense(m).row, room.wrapping_add(copied));
        }
        // SAFETY: the operands are the caller's, or their copies.
        unsafe { staged.sum(engine, known, at)? };

        if !self.kernel_finishes() {
            let [input, output] = [staged.output_stride, self.output_stride].map(|row| Strides { row, ..dense(m) });
            let (operation, y, operand) = match kept_apart {
                0 => (Operation::Mul, ptr::from_ref(&self.alpha).cast(), Strides::default()),
                _ => (Operation::Blend, operands.output.cast_const(), output),
            };
            let pass = Pass { rows: n, cols: m, input, operand, output, scalars: [alpha.as_(), beta.as_()] };
            // SAFETY: all three matrices have the output's size.
            unsafe { engine.routine(operation, T::TYPE)(&pass, at.output, y, operands.output) };
        }
        Ok(())
    }

    #[inline(never)]
    unsafe fn run_in_room(
        &self,
        engine: &Engine,
        known: &Shortcuts,
        operands: &Operands,
        scratch: Option<&mut Scratch>,
    ) -> Result<()> {
        /// Finding the thread's scratch would take much of the time of a product this small.
        #[repr(align(64))]
        struct Room(MaybeUninit<[u8; 2048]>);
        let (bytes, mut room) = (self.staged_bytes().iter().sum(), Room(MaybeUninit::uninit()));
        // SAFETY: either room has the bytes.
        unsafe {
            if bytes <= size_of::<Room>() {
                return self.run_staged(engine, known, operands, room.0.as_mut_ptr().cast());
            }
            Scratch::with(scratch, |scratch| self.run_staged(engine, known, operands, scratch.seats().own(bytes)?))
        }
    }
}

/// The job is changed in place, since copying what was written a moment ago would stall.
#[inline(never)]
unsafe fn sum_regions(engine: &Engine, shortcut: &Shortcut, layout: Layout, job: &mut Job, at: Operands) -> Result<()> {
    // SAFETY: only the rows of an inventory are stored, and those are static.
    let kernel = match unsafe { shortcut.kernel.load(Relaxed).as_ref() } {
        Some(kernel) => kernel,
        None => shortcut.fill(engine, layout, job.features, job.tokens)?,
    };
    let Some(tiles) = kernel.entry() else { unreachable!("a kernel is stored only if it has code") };
    let size = kernel.accumulator.size() as isize;
    let feature_stride = if layout.order == Order::Rows { job.weight_stride } else { size };
    for Region { features, tokens, tile } in Cover::new(kernel, job.features, job.tokens) {
        let (feature, token) = (features.start as isize, tokens.start as isize);
        (job.features, job.tokens) = (features.len(), tokens.len());
        // SAFETY: the region lies within the product.
        unsafe {
            let (weights, sums) = (at.weights.offset(feature * feature_stride), at.output.offset(feature * size));
            tiles(tile)(
                job,
                weights,
                at.activations.offset(token * job.activation_stride),
                sums.offset(token * job.sum_stride),
            );
        }
    }
    Ok(())
}
