//! All that can be settled about a product before its data is known.

use super::blocking::{Blocking, Needs};
use super::calls::KernelCall;
use super::{Operands, blocking, sections};
use crate::dispatch::{Choice, Query};
use crate::inventory::{Block, Cover, Entry, Extraction, Form, Job, Layout, Order, Strides, TileEntry, Upcoming};
use crate::isa::Caches;
use crate::{DataType, Engine, Error, Executor, Precision, Result};

/// The [`work`] that takes a few microseconds.
const WORK_PER_THREAD: usize = 1 << 20;

/// A product's sizes, types and strides, with its weights as m x k, its activations as n x k and its output as n x m.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub layout: Layout,
    pub block: Block,
    /// Whether the weights are [`PackedWeights`](crate::PackedWeights), whose order of summation is promised.
    pub packed: bool,
    pub precision: Precision,
    pub f16_sums: bool,
    pub activation_type: DataType,
    /// The form that the activations are in already, if a kernel could read them as they are.
    pub activation_form: Option<Form>,
    pub output_type: DataType,
    pub weights: Strides,
    pub activations: Strides,
    pub output: Strides,
}

impl Geometry {
    pub fn query(&self) -> Query {
        let query = if self.packed { Query::packed(self.layout) } else { Query::stored(self.layout) };
        let query = query.types(self.activation_type, self.output_type).precision(self.precision);
        query.allow_f16_sums(self.f16_sums).m(self.m).k(self.k).n(self.n)
    }
}

/// A geometry with its kernel.
#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub geometry: Geometry,
    pub choice: Choice,
    pub(super) tiles: TileEntry,
    pub(super) extract: Option<Entry<Extraction>>,
    pub(super) caches: Caches,
    /// The depth that one kernel call sums. It never depends on threads, since it shapes the result's bits.
    pub segment: usize,
    /// The depth of a [section](sections), if float sums have more than one.
    pub(super) section: Option<usize>,
    work: usize,
    /// Present if the product needs no scratch and no blocking.
    pub direct: Option<Direct>,
    /// Present if the product is so short that finding its blocks, for one thread, would be much of its time.
    pub(super) blocking: Option<Blocking>,
}

impl Schedule {
    pub fn new(engine: &Engine, geometry: Geometry) -> Result<Self> {
        let query = geometry.query();
        let choice = engine.dispatcher().choose_kernel(&query)?;
        // The caller's own `f16` can still be staged in any other form.
        let is_final = |form: &Form| form.rounds() && *form != Form::F16;
        if geometry.activation_form.filter(is_final).is_some_and(|form| form != choice.kernel.activations) {
            return Err(Error::InvalidArgument("the chosen kernel does not read these rounded activations"));
        }
        let caches = engine.host().cpu().caches.plausible();
        let segment = blocking::segment(&geometry, &choice, caches);
        let is_exact = choice.kernel.accumulator == DataType::I32;
        let mut schedule = Self {
            geometry,
            choice,
            tiles: choice.kernel.entry().ok_or(Error::NoKernel(query))?,
            extract: choice.extractor.and_then(|extractor| extractor.entry()),
            caches,
            segment,
            section: Some(sections::section_depth(segment)).filter(|&depth| geometry.k > depth && !is_exact),
            work: work(&geometry, &choice),
            direct: None,
            blocking: None,
        };
        schedule.direct = Direct::new(&schedule);
        if geometry.m > 0 && geometry.n > 0 && schedule.shares(1) == 0 {
            schedule.blocking = Some(Blocking::new(&schedule, Needs::USUAL, 1));
        }
        Ok(schedule)
    }

    /// Whether the kernel can read the activations where they are.
    pub(super) fn reads_activations_in_place(&self) -> bool {
        let (Geometry { activations, activation_type, activation_form, k, .. }, kernel) =
            (self.geometry, self.choice.kernel);
        let takes_steps = kernel.packing.order == Order::Columns && activation_type == kernel.accumulator;
        // A tile reads a line at each depth. Those that lie a power of two apart reach only part of the cache.
        let spacing = 1 << activations.col.trailing_zeros().clamp(6, 16);
        activation_form == Some(kernel.activations)
            || takes_steps && k.min(self.segment) * spacing <= self.caches.l2 / 4
    }

    /// Whether the activations lack only their form's padding, so that they are read in place wherever more follow.
    pub(super) fn lacks_only_padding(&self) -> bool {
        let Geometry { activations, activation_type, .. } = self.geometry;
        activations.col == 1
            && Form::of_contiguous(activation_type, self.segment) == Some(self.choice.kernel.activations)
    }

    /// The block of the weights that the kernel reads.
    pub(super) fn kernel_block(&self) -> Block {
        self.choice.extractor.map_or(self.geometry.block, |extractor| extractor.to.block())
    }

    /// Whether one kernel call makes whole sums.
    #[inline]
    pub fn is_one_segment(&self) -> bool {
        (1..=self.segment).contains(&self.geometry.k)
    }

    /// Whether the kernel can apply a bias.
    pub fn takes_bias(&self) -> bool {
        self.choice.kernel.takes_bias && self.is_one_segment()
    }

    /// Whether the kernel can write its sums to the output.
    pub fn sums_fit_output(&self) -> bool {
        let (geometry, data) = (&self.geometry, self.choice.kernel.accumulator);
        // Integer sums become f32 where they lie.
        let fits = geometry.output_type == data || (data, geometry.output_type) == (DataType::I32, DataType::F32);
        fits && geometry.output.col == data.size() as isize
    }

    /// How many pieces of a few microseconds the work makes.
    #[inline]
    pub(super) fn shares(&self, items: usize) -> usize {
        self.work.saturating_mul(items) / WORK_PER_THREAD
    }

    /// Its kernel calls, if it needs no more than those, and no other thread.
    #[inline]
    pub fn direct_on(&self, items: usize, executor: Option<&dyn Executor>) -> Option<&Direct> {
        self.direct.as_ref().filter(|_| self.useful_threads(items, executor) == 1)
    }

    /// How many of the executor's threads would each get enough work to repay waking them.
    #[inline]
    pub fn useful_threads(&self, items: usize, executor: Option<&dyn Executor>) -> usize {
        let shares = self.shares(items);
        executor.filter(|_| shares > 1).map_or(1, |executor| executor.threads().clamp(1, shares))
    }
}

/// A measure of a product's time: multiply-adds with those of empty lanes, weighted by the bytes of their activations.
fn work(geometry: &Geometry, choice: &Choice) -> usize {
    /// With fewer tokens than this, reading the weights takes longer than the arithmetic.
    const READ_BOUND_TOKENS: usize = 4;
    /// Storing a sum takes as long as multiplying this many bytes for it.
    const STORING: usize = 24;
    let (form, Geometry { m, k, n, .. }) = (choice.kernel.activations, *geometry);
    // In the features that could be multiplied meanwhile.
    let staging = match geometry.activation_form {
        Some(own) if own == form => 0,
        _ if form.rounds() => 64,
        _ => 16,
    };
    let features = m.div_ceil(choice.kernel.lanes).saturating_mul(choice.kernel.lanes).saturating_add(staging);
    let bytes = k.saturating_mul(form.quant_size()).saturating_add(STORING);
    features.saturating_mul(bytes).saturating_mul(n.max(READ_BOUND_TOKENS))
}

/// The few kernel calls that make up a whole small product.
#[derive(Clone, Debug)]
pub(crate) struct Direct {
    first: KernelCall,
    rest: [Option<KernelCall>; Cover::MAX_REGIONS - 1],
}

impl Direct {
    fn new(schedule: &Schedule) -> Option<Self> {
        let Geometry { m, n, weights, .. } = schedule.geometry;
        let in_place =
            schedule.extract.is_none() && schedule.reads_activations_in_place() && schedule.sums_fit_output();
        let one_block = schedule.is_one_segment() && (1..=blocking::cached_features(schedule)).contains(&m);
        if !in_place || !one_block || n == 0 {
            return None;
        }
        let job = Job { upcoming: Upcoming::default(), ..schedule.job(core::ptr::null()) };
        let mut calls = KernelCall::covering(schedule.choice.kernel, schedule.tiles, job, weights);
        Some(Self { first: calls.next()?, rest: core::array::from_fn(|_| calls.next()) })
    }

    /// # Safety
    /// The operands must be valid for the schedule's geometry.
    #[inline(always)]
    pub unsafe fn run(&self, operands: Operands) {
        // SAFETY: the calls were made for the whole product.
        unsafe {
            if self.rest[0].is_none() {
                self.first.run_at_origin(operands);
            } else {
                self.run_all(operands.weights, operands.activations, operands.output);
            }
        }
    }

    /// Out of line, so that a product of one call saves no registers.
    #[inline(never)]
    unsafe fn run_all(&self, weights: *const u8, activations: *const u8, output: *mut u8) {
        for call in core::iter::once(&self.first).chain(self.rest.iter().map_while(Option::as_ref)) {
            // SAFETY: as for `run`.
            unsafe { call.run(Operands { weights, activations, output }) };
        }
    }
}
