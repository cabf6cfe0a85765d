//! Small products of plain floats, whose arithmetic takes less time than a schedule would.
//!
//! They need no blocks and no threads, and their kernels are remembered by width and height alone. So a shape that has
//! never been seen costs no more than one that has. The bits are those of the full driver, unless a tier
//! would have it transpose unpacked rows.

use alloc::boxed::Box;
use core::mem::MaybeUninit;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;
use core::{fmt, ptr};

use super::blocking::even_segment;
use super::{Geometry, Operands, Scratch};
use crate::buffer::CACHE_LINE;
use crate::dispatch::{Costs, Query};
use crate::inventory::{Cover, Entry, Job, Kernel, Layout, Operation, Order, PACKED_SEGMENT, Pass, Region, Strides};
use crate::{DataType, Engine, Error, Float, Result};

/// No more than what stays in the least L2 cache.
pub(super) const MAX_WEIGHT_BYTES: usize = 64 << 10;
/// Of the weights times the tokens: too little for a second thread.
const MAX_WORK: usize = 1 << 20;
const MAX_TOKENS: usize = 128;

/// Sizes from these on share their choice.
const WIDTHS: usize = 65;
const HEIGHTS: usize = 17;
/// What dispatch is asked about in place of those, and of any depth: sizes that suit all tiles, and stay in cache.
const TYPICAL: [usize; 3] = [384, 32, 24];
/// Columns, rows and panels.
const ORDERS: usize = 3;

/// An engine's choices for small products, by type, order, width and height. Each is made when it is first needed.
pub(crate) struct Shortcuts(Box<[Shortcut; 2 * ORDERS * WIDTHS * HEIGHTS]>);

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
        let order = usize::from(order != Order::Columns) + usize::from(matches!(order, Order::Panels(_)));
        let table = ORDERS * usize::from(T::TYPE == DataType::F64) + order;
        &self.0[(table * WIDTHS + features.min(WIDTHS) - 1) * HEIGHTS + tokens.min(HEIGHTS) - 1]
    }
}

impl fmt::Debug for Shortcuts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Shortcuts")
    }
}

impl Shortcut {
    #[inline(always)]
    fn kernel(&self) -> Option<&'static Kernel> {
        // SAFETY: only the rows of an inventory are stored, and those are static.
        unsafe { self.kernel.load(Relaxed).as_ref() }
    }

    #[cold]
    fn fill(&self, engine: &Engine, layout: Layout, features: usize, tokens: usize) -> Result<&'static Kernel> {
        let (m, n) = ((features < WIDTHS).then_some(features), (tokens < HEIGHTS).then_some(tokens));
        let query = Query::stored(layout).m(m.unwrap_or(TYPICAL[0])).k(TYPICAL[1]).n(n.unwrap_or(TYPICAL[2]));
        let query = Query { allow_extractor: false, ..query };
        let kernel = engine.dispatcher().choose_kernel(&query)?.kernel;
        let tiles = kernel.entry().ok_or(Error::NoKernel(query))?;
        let mut regions = Cover::new(kernel, features, tokens);
        if let (Some(_), Some(_), Some(only), None) = (m, n, regions.next(), regions.next()) {
            self.entry.store(tiles(only.tile) as *mut (), Relaxed);
        }
        self.kernel.store(ptr::from_ref(kernel).cast_mut(), Relaxed);
        Ok(kernel)
    }
}

/// The input that is transposed before a kernel can read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Transposed {
    Neither,
    Weights,
    Activations,
}

/// `output = alpha * sums + beta * output`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Small<T> {
    m: usize,
    k: usize,
    n: usize,
    segment: usize,
    order: Order,
    transposed: Transposed,
    weights: Strides,
    activations: Strides,
    output: Strides,
    alpha: T,
    beta: T,
}

impl<T: Float> Small<T> {
    const SIZE: usize = size_of::<T>();

    /// The product of this geometry, if it is small and all in `T`.
    #[inline(always)]
    pub fn new(geometry: &Geometry, alpha: T, beta: T) -> Option<Self> {
        let Geometry { m, k, n, layout, packed, weights, activations, output, .. } = *geometry;
        let within = |size: usize, most: usize| size.wrapping_sub(1) < most;
        let is_small = within(m, MAX_WEIGHT_BYTES / Self::SIZE)
            && within(k, MAX_WEIGHT_BYTES / Self::SIZE)
            && within(n, MAX_TOKENS)
            && m * k <= MAX_WEIGHT_BYTES / Self::SIZE
            && m * k * n < MAX_WORK / Self::SIZE
            && m * n <= MAX_WEIGHT_BYTES / Self::SIZE;
        let has_types = layout.format == T::FORMAT && [geometry.activation_type, geometry.output_type] == [T::TYPE; 2];
        let has_order = matches!(layout.order, Order::Columns | Order::Rows) || layout == Layout::panels(T::FORMAT);
        // A build without a type has none of its routines either, so dispatch must get to refuse it first.
        let is_in_build = cfg!(feature = "f64") || T::TYPE == DataType::F32;
        if !(is_small && has_types && has_order && is_in_build) || alpha.is_zero() {
            return None;
        }
        let transposes_rows = || Costs::new([m, k, n], Self::SIZE).repays_transposing_rows(Costs::SMALL_BREAK_EVEN);
        let transposed = match layout.order {
            Order::Columns => Transposed::Neither,
            Order::Rows if !packed && transposes_rows() => Transposed::Weights,
            _ if activations.col != Self::SIZE as isize => Transposed::Activations,
            _ => Transposed::Neither,
        };
        let segment = if packed || k <= PACKED_SEGMENT { PACKED_SEGMENT } else { even_segment(k, PACKED_SEGMENT) };
        Some(Self { m, k, n, segment, order: layout.order, transposed, weights, activations, output, alpha, beta })
    }

    /// # Safety
    /// The operands must be valid for the geometry, and the shortcuts must be the engine's.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        engine: &Engine,
        known: &Shortcuts,
        operands: Operands,
        mut scratch: Option<&mut Scratch>,
    ) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe {
            if self.transposed == Transposed::Neither && self.k <= self.segment && self.kernel_finishes() {
                self.sum(engine, known, operands)?;
            } else {
                // Copies, so that the path above can keep the originals in registers.
                Self { ..*self }.run_in_room(engine, known, &Operands { ..operands }, scratch.as_deref_mut())?;
            }
        }
        if let Some(scratch) = scratch {
            let order = if self.transposed == Transposed::Weights { Order::Columns } else { self.order };
            scratch.last_kernel = known.get::<T>(order, self.m, self.n).kernel();
        }
        Ok(())
    }

    #[inline(always)]
    fn sums_fit_output(&self) -> bool {
        self.output.col == Self::SIZE as isize
    }

    /// Whether storing or adding the sums is all that there is to do with them.
    #[inline(always)]
    fn kernel_finishes(&self) -> bool {
        let adds = self.beta.is_one() && self.k <= self.segment;
        self.sums_fit_output() && self.alpha.is_one() && (self.beta.is_zero() || adds)
    }

    /// Stores the sums, or adds them if beta is not 0. A kernel must be able to reach all three matrices where they are.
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
            sum_stride: self.output.row,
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

    /// The bytes of the input that is transposed, and of the sums if they are kept apart from the output.
    #[inline(always)]
    fn staged_bytes(&self) -> [usize; 2] {
        let transposed_rows = match self.transposed {
            Transposed::Neither => 0,
            Transposed::Weights => self.m,
            Transposed::Activations => self.n,
        };
        let keeps_apart = !self.sums_fit_output() || !self.kernel_finishes() && !self.beta.is_zero();
        [transposed_rows * self.k, self.m * self.n * usize::from(keeps_apart)]
            .map(|count| (count * Self::SIZE).next_multiple_of(CACHE_LINE))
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
        struct Room(MaybeUninit<[u8; 3 << 10]>);
        let (bytes, mut room) = (self.staged_bytes().iter().sum(), Room(MaybeUninit::uninit()));
        // SAFETY: either room has the bytes.
        unsafe {
            if bytes <= size_of::<Room>() {
                return self.run_staged(engine, known, operands, room.0.as_mut_ptr().cast());
            }
            Scratch::with(scratch, |scratch| self.run_staged(engine, known, operands, scratch.workers().own(bytes)?))
        }
    }

    /// # Safety
    /// As for [`Self::run`], and `room` must hold the staged bytes.
    #[inline(never)]
    unsafe fn run_staged(&self, engine: &Engine, known: &Shortcuts, operands: &Operands, room: *mut u8) -> Result<()> {
        let (Self { m, k, n, alpha, beta, .. }, [transposed, kept_apart]) = (*self, self.staged_bytes());
        let dense = |cols: usize| Strides { row: (cols * Self::SIZE) as isize, col: Self::SIZE as isize };
        let copy = |[rows, cols]: [usize; 2], (from, input), (to, output)| {
            let pass = Pass { rows, cols, input, output, ..Pass::default() };
            // SAFETY: each caller has a matrix of this size on both sides.
            unsafe { engine.routine(Operation::Copy, T::TYPE)(&pass, from, ptr::null(), to) }
        };
        let (mut staged, mut at) = (*self, *operands);
        if self.transposed == Transposed::Weights {
            copy([k, m], (at.weights, self.weights.transposed()), (room, dense(m)));
            (at.weights, staged.order, staged.weights) = (room, Order::Columns, dense(m).transposed());
        } else if self.transposed == Transposed::Activations {
            copy([n, k], (at.activations, self.activations), (room, dense(k)));
            (at.activations, staged.activations) = (room, dense(k));
        }
        if kept_apart > 0 {
            (at.output, staged.output, staged.beta) = (room.wrapping_add(transposed), dense(m), T::zero());
        }
        for start in (0..).map(|index| index * self.segment).take_while(|&start| start < k) {
            let part =
                Self { k: self.segment.min(k - start), beta: if start > 0 { T::one() } else { staged.beta }, ..staged };
            // SAFETY: the operands are the caller's, or their copies, and have these depths.
            unsafe {
                let weights = at.weights.offset(staged.weights.offset(0, start));
                let activations = at.activations.offset(staged.activations.offset(0, start));
                part.sum(engine, known, Operands { weights, activations, ..at })?;
            }
        }

        if !alpha.is_one() || staged.beta != beta {
            let (operation, y, operand) = match beta.is_zero() {
                true => (Operation::Mul, ptr::from_ref(&self.alpha).cast(), Strides::default()),
                false => (Operation::Blend, operands.output.cast_const(), self.output),
            };
            let (to, output) =
                if self.sums_fit_output() { (operands.output, self.output) } else { (at.output, staged.output) };
            let pass =
                Pass { rows: n, cols: m, input: staged.output, operand, output, scalars: [alpha.as_(), beta.as_()] };
            // SAFETY: all three matrices have the output's size.
            unsafe { engine.routine(operation, T::TYPE)(&pass, at.output, y, to) };
        }
        if !self.sums_fit_output() {
            copy([n, m], (at.output, staged.output), (operands.output, self.output));
        }
        Ok(())
    }
}

/// The job is changed in place, since copying what was written a moment ago would stall.
#[inline(never)]
unsafe fn sum_regions(engine: &Engine, shortcut: &Shortcut, layout: Layout, job: &mut Job, at: Operands) -> Result<()> {
    let kernel = match shortcut.kernel() {
        Some(kernel) => kernel,
        None => shortcut.fill(engine, layout, job.features, job.tokens)?,
    };
    let Some(tiles) = kernel.entry() else { unreachable!("a kernel is stored only if it has code") };
    let size = kernel.accumulator.size() as isize;
    let feature_stride = match layout.order {
        Order::Columns => size,
        Order::Rows => job.weight_stride,
        _ => job.weight_stride * size / CACHE_LINE as isize,
    };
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
