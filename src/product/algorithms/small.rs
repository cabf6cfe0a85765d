//! The direct small GEMM, for plain floats whose arithmetic takes less time than finding a schedule would.
//!
//! It needs no blocks and no threads, and its kernels are remembered by width and height alone. An operand that a
//! kernel cannot read where it lies is transposed whole.

use core::mem::MaybeUninit;

use super::{ProductPlan, Row, Scheduled};
use crate::context::Scratch;
use crate::dispatch::{Applies, Dispatcher, Planner, Query, needs};
use crate::driver::{Addresses, DirectCalls, Geometry, for_each_call};
use crate::engine::{Engine, SmallKernel};
use crate::epilogue::Epilogue;
use crate::executor::{Scheduler, pieces};
use crate::inventory::{Job, Kernel, Layout, Order, Strides};
use crate::numerics::{PACKED_SEGMENT, unpacked};
use crate::product::problem::Blend;
use crate::types::{DataType, Float, Result};
use crate::view::{RawMatrix, RawShape, Regions, Room};

pub(super) const NAME: &str = "small";

/// It is the cheapest wherever it applies, so a call may test [`Small::new`] first and ask no other row.
pub(super) const fn row<'a>() -> Row<'a> {
    Row {
        name: NAME,
        applies,
        cost: |planner, scheduled| scheduled.work() + planner.model.call,
        plan: |_, Scheduled { problem, .. }, storage| {
            ProductPlan::Small(storage.small.insert(Small::planned(&problem.shape.geometry, problem.blend)))
        },
    }
}

#[inline]
fn applies(planner: &Planner<'_>, Scheduled { problem, prepared }: &Scheduled<'_>) -> Applies {
    Small::applies(&problem.shape.geometry)?;
    needs(problem.steps == 0 && problem.items == 1, "takes no batch, and no epilogue but alpha and beta")?;
    planner.dispatcher.allows_small_products(prepared.schedule.choice.tier)
}

/// The input that is transposed before a kernel can read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Transposed {
    Neither,
    Weights,
    Activations,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::product) struct Small {
    sizes: [usize; 3],
    pub(super) segment: usize,
    /// What the kernel reads.
    layout: Layout,
    transposed: Transposed,
    /// Of the weights, the activations and the output.
    strides: [Strides; 3],
    /// Whether the kernel's sums are stored in the output, or added to it. Otherwise they are kept in scratch.
    writes_output: bool,
    accumulates: bool,
    has_epilogue: bool,
}

impl Small {
    /// The plan of a product that has no steps, if this algorithm applies and nothing could overrule it.
    #[inline(always)]
    pub fn new(dispatcher: &Dispatcher, geometry: &Geometry, blend: Blend) -> Option<Self> {
        let is_chosen =
            Self::applies(geometry).is_ok() && dispatcher.leaves_to_costs(geometry.m * geometry.k * geometry.n);
        is_chosen.then(|| Self::planned(geometry, blend))
    }

    #[inline(always)]
    fn applies(&Geometry { m, k, n, layout, activation_type: data, output_type, .. }: &Geometry) -> Applies {
        /// Of the weights times the tokens: too little for a second thread.
        const MAX_WORK: usize = 1 << 20;
        const MAX_TOKENS: usize = 128;
        // A build without a type has none of its routines either.
        let is_in_build = cfg!(feature = "f64") || data != DataType::F64;
        needs(
            layout.format.as_plain() == Some(data) && output_type == data && is_in_build,
            "takes only f32 or f64 throughout",
        )?;
        let has_order = matches!(layout.order, Order::Columns | Order::Rows) || layout == Layout::panels(layout.format);
        needs(has_order, "the weights need an extractor")?;
        let (most, within) =
            (unpacked::IN_ANY_L2 / data.size(), |size: usize, most: usize| size.wrapping_sub(1) < most);
        let has_sizes = within(m, most) && within(k, most) && within(n, MAX_TOKENS);
        needs(
            has_sizes && m * k <= most && m * n <= most && m * k * n < MAX_WORK / data.size(),
            "the product is too large, or empty",
        )
    }

    #[inline(always)]
    fn planned(geometry: &Geometry, blend: Blend) -> Self {
        let Geometry { m, k, n, mut layout, packed, weights, activations, output, .. } = *geometry;
        let size = geometry.activation_type.size();
        let transposed = match layout.order {
            Order::Columns => Transposed::Neither,
            Order::Rows if !packed && unpacked::transposes_rows([m, k, n], size, unpacked::SMALL_BREAK_EVEN) => {
                layout.order = Order::Columns;
                Transposed::Weights
            }
            _ if activations.col != size as isize => Transposed::Activations,
            _ => Transposed::Neither,
        };
        let segment =
            if packed || k <= PACKED_SEGMENT { PACKED_SEGMENT } else { unpacked::even_segment(k, PACKED_SEGMENT) };
        let fits = output.col == size as isize;
        let accumulates = fits && blend == Blend::Add && k <= segment;
        let writes_output = accumulates || fits && matches!(blend, Blend::Nothing | Blend::Scale);
        let has_epilogue = !accumulates && (!fits || blend != Blend::Nothing);
        let (sizes, strides) = ([m, k, n], [weights, activations, output]);
        Self { sizes, segment, layout, transposed, strides, writes_output, accumulates, has_epilogue }
    }

    /// What dispatch is asked for its kernel.
    pub fn query(&self) -> Query {
        Dispatcher::small_query(self.layout, self.sizes[0], self.sizes[2])
    }

    #[inline]
    pub fn kernel(&self, engine: &Engine) -> Result<&'static Kernel> {
        let [m, _, n] = self.sizes;
        engine.small_kernel(self.layout, m, n).kernel(engine.dispatcher(), self.layout, m, n)
    }

    /// Whether kernel calls on the operands are all that there is to it.
    #[inline(always)]
    fn is_in_place(&self) -> bool {
        self.transposed == Transposed::Neither && self.sizes[1] <= self.segment && !self.has_epilogue
    }

    /// Those calls, if they are.
    pub fn calls(&self, engine: &Engine) -> Option<DirectCalls> {
        DirectCalls::new(self.kernel(engine).ok().filter(|_| self.is_in_place())?, self.job(), self.strides[0].row)
    }

    #[inline(always)]
    fn job(&self) -> Job {
        let ([features, depth, tokens], [weights, activations, sums]) = (self.sizes, self.strides);
        Job {
            depth,
            features,
            tokens,
            weight_stride: self.layout.kernel_stride(weights),
            activation_stride: activations.row,
            activation_step: activations.col,
            sum_stride: sums.row,
            accumulate: self.accumulates,
            block: crate::types::Block::plain(1, self.layout.format.decoded().size()),
            ..Job::default()
        }
    }

    /// Where the sums start in scratch, after the transposed input, and the bytes of both.
    #[inline(always)]
    fn regions(&self) -> [usize; 2] {
        let ([m, k, n], size, mut regions) = (self.sizes, self.layout.format.decoded().size(), Regions::default());
        regions.add([0, m, n][self.transposed as usize] * k * size);
        [regions.add(if self.writes_output { 0 } else { m * n * size }), regions.bytes]
    }

    pub(super) fn scratch_bytes(&self) -> usize {
        self.regions()[1]
    }

    /// With no scheduler, any scratch that it needs is the thread's own.
    ///
    /// # Safety
    /// The addresses must be valid for the geometry that it was planned for, whose type is `T`.
    #[inline(always)]
    pub unsafe fn run<T: Float>(
        &self,
        engine: &Engine,
        at: Addresses,
        epilogue: &Epilogue<'_, T>,
        scheduler: Option<&mut Scheduler<'_>>,
    ) -> Result<()> {
        // SAFETY: the caller's promises are the same.
        unsafe {
            if self.is_in_place() {
                return self.multiply(engine, at);
            }
            // Copies, so that the path above can keep the originals in registers.
            Self { ..*self }.run_staged(engine, &Addresses(at.0, at.1, at.2), &Epilogue { ..*epilogue }, scheduler)
        }
    }

    /// # Safety
    /// A kernel must be able to reach all three matrices at these addresses, with its sizes and strides.
    #[inline(always)]
    unsafe fn multiply(&self, engine: &Engine, at @ Addresses(weights, activations, sums): Addresses) -> Result<()> {
        /// # Safety
        /// The addresses must be valid for the job.
        #[inline(never)]
        unsafe fn by_regions(
            engine: &Engine,
            known: &SmallKernel,
            layout: Layout,
            job: &mut Job,
            stride: isize,
            at: Addresses,
        ) -> Result<()> {
            let kernel = known.kernel(engine.dispatcher(), layout, job.features, job.tokens)?;
            let Some(tiles) = kernel.entry() else { unreachable!("an engine's kernels have code") };
            for_each_call((kernel, tiles), job, stride, |entry, job, offsets| {
                let Addresses(weights, activations, sums) = at.offset(offsets);
                // SAFETY: the region lies within the product.
                unsafe { entry(job, weights, activations, sums) }
            });
            Ok(())
        }
        let (known, mut job) = (engine.small_kernel(self.layout, self.sizes[0], self.sizes[2]), self.job());
        // SAFETY: an entry is stored only for just this width and height.
        unsafe {
            match known.entry() {
                Some(entry) => entry(&job, weights, activations, sums),
                None => by_regions(engine, known, self.layout, &mut job, self.strides[0].row, at)?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(never)]
    unsafe fn run_staged<T: Float>(
        &self,
        engine: &Engine,
        at: &Addresses,
        epilogue: &Epilogue<'_, T>,
        scheduler: Option<&mut Scheduler<'_>>,
    ) -> Result<()> {
        /// Finding the thread's scratch would take much of the time of a product this small.
        #[repr(align(64))]
        struct Stack([MaybeUninit<u8>; 3 << 10]);
        let ([m, k, n], [sums_offset, bytes]) = (self.sizes, self.regions());
        let view = |origin: *const u8, dims, index: usize| {
            let Strides { row, col } = self.strides[index];
            // SAFETY: the caller vouches for the operands. The weights are viewed only if they are unpacked.
            unsafe { RawMatrix::new(origin, RawShape { data: T::TYPE, dims, strides: [row, col] }, index == 2) }
        };
        let run = |room: Room<'_>| {
            let (mut staged, mut from, output) = (*self, *at, view(at.2, [n, m], 2));
            if self.transposed == Transposed::Weights {
                let columns = room.matrix(T::TYPE, [k, m]);
                engine.copy(view(at.0, [m, k], 0).transposed(), columns);
                (from.0, staged.strides[0]) = (columns.origin(), columns.transposed().job_strides());
            } else if self.transposed == Transposed::Activations {
                let rows = room.matrix(T::TYPE, [n, k]);
                engine.copy(view(at.1, [n, k], 1), rows);
                (from.1, staged.strides[1]) = (rows.origin(), rows.job_strides());
            }
            let sums = if self.writes_output { output } else { room.at(sums_offset).matrix(T::TYPE, [n, m]) };
            (from.2, staged.strides[2]) = (sums.origin_mut(), sums.job_strides());
            for depth in pieces(0..k, self.segment) {
                let part =
                    Self { sizes: [m, depth.len(), n], accumulates: self.accumulates || depth.start > 0, ..staged };
                let [weights, activations] = [0, 1].map(|index| staged.strides[index].offset(0, depth.start));
                // SAFETY: the operands are the caller's, or their copies, and have these depths.
                unsafe { part.multiply(engine, from.offset([weights, activations, 0]))? };
            }
            let fits = self.strides[2].col == size_of::<T>() as isize;
            if self.has_epilogue && epilogue.blends() {
                epilogue.blend(engine, [sums, output, if fits { output } else { sums }]);
            }
            if !fits {
                engine.copy(sums, output);
            }
            Ok(())
        };
        let run: &dyn Fn(Room<'_>) -> Result<()> = &run;
        match scheduler {
            _ if bytes <= size_of::<Stack>() => run(Room::of(&mut Stack([MaybeUninit::uninit(); _]).0)),
            Some(scheduler) => run(scheduler.own(bytes)?),
            None => Scratch::with(None, |scratch| run(scratch.resources(None).scheduler.own(bytes)?)),
        }
    }
}
