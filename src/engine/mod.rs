//! The native dispatcher, whose plans can be run.

mod passes;
mod small_kernels;

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use once_cell::race::OnceBox;

pub(crate) use self::small_kernels::SmallKernel;
use self::small_kernels::SmallKernels;
use crate::backend::{Backend, SystemBlas};
use crate::dispatch::Dispatcher;
use crate::generic;
use crate::inventory::{Code, Entry, Inventory, Layout, Operation, RoutineJob};
use crate::isa::Host;
use crate::tuning::Tuning;
use crate::types::{DataType, Error, Result};

/// A dispatcher for the running CPU. Clones are cheap, and engines for different feature sets can work side by side.
#[derive(Clone, Debug)]
pub struct Engine(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    host: Host,
    dispatcher: Dispatcher,
    /// The code of the dispatcher's routines, by their [slots](Operation::slot).
    routines: Vec<Option<Code>>,
    small_kernels: SmallKernels,
}

impl Engine {
    /// The engine that products use by default: the built-in rows on [`Host::from_env`], read at the first call.
    #[inline]
    pub fn native() -> Result<&'static Self> {
        static NATIVE: OnceBox<Result<Engine>> = OnceBox::new();
        NATIVE.get_or_init(|| Box::new(Host::from_env().and_then(Engine::new))).as_ref().map_err(Error::clone)
    }

    /// The built-in rows on this host.
    pub fn new(host: Host) -> Result<Self> {
        Self::with_inventory(Inventory::builtin(), host)
    }

    /// An inventory of the caller's on this host.
    pub fn with_inventory(inventory: Inventory, host: Host) -> Result<Self> {
        Self::build(Dispatcher::native(inventory, host), host)
    }

    /// This engine with one kernel [ahead of all tiers](Dispatcher::forcing).
    pub fn forcing(&self, kernel: &str) -> Result<Self> {
        Self::build(self.dispatcher().forcing(kernel)?, self.0.host)
    }

    /// This engine with one algorithm [ahead of all others](Dispatcher::forcing_algorithm).
    pub fn forcing_algorithm(&self, algorithm: &'static str) -> Result<Self> {
        Self::build(self.dispatcher().forcing_algorithm(algorithm), self.0.host)
    }

    /// This engine with [other tuning](Dispatcher::with_tuning).
    pub fn with_tuning(&self, tuning: Tuning) -> Result<Self> {
        Self::build(self.dispatcher().with_tuning(tuning), self.0.host)
    }

    /// This engine with a back end, which is offered each product before its kernels and any earlier back ends.
    pub fn with_backend(&self, backend: Arc<dyn Backend>) -> Result<Self> {
        Self::build(self.dispatcher().with_backend(backend), self.0.host)
    }

    /// This engine with a system BLAS as a [back end](Engine::with_backend), in place of any other system BLAS.
    pub fn with_system_blas(&self, blas: SystemBlas) -> Result<Self> {
        self.with_backend(Arc::new(blas))
    }

    fn build(dispatcher: Dispatcher, host: Host) -> Result<Self> {
        let routines: Vec<_> = dispatcher.routines().map(|row| Some(row?.entry()?.0)).collect();
        // Calls need only the routines that have a portable row.
        let mut needed = generic::ROWS.iter().flat_map(|rows| rows.routines);
        if let Some(missing) = needed.find(|row| routines[row.operation.slot(row.data)].is_none()) {
            return Err(Error::InvalidRow { name: missing.name, why: "is missing, and products need it" });
        }
        Ok(Self(Arc::new(Shared { host, dispatcher, routines, small_kernels: SmallKernels::new() })))
    }

    /// The CPU that it runs on, with the features in force.
    pub fn host(&self) -> &Host {
        &self.0.host
    }

    /// Its dispatcher, to ask what would run and why.
    #[inline]
    pub fn dispatcher(&self) -> &Dispatcher {
        &self.0.dispatcher
    }

    /// Where the kernel of a small product is remembered.
    #[inline(always)]
    pub(crate) fn small_kernel(&self, layout: Layout, features: usize, tokens: usize) -> &SmallKernel {
        self.0.small_kernels.get(layout, features, tokens)
    }

    /// Code that this CPU can run.
    #[inline]
    pub(crate) fn routine<J: RoutineJob>(&self, operation: Operation, data: DataType) -> Entry<J> {
        self.0.routines[operation.slot(data)].and_then(J::entry).expect("a plan names only routines that there are")
    }
}
