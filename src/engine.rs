//! The native dispatcher, whose choices can be run.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering};

use once_cell::race::OnceBox;

use crate::dispatch::Dispatcher;
use crate::driver::Shortcuts;
use crate::inventory::{Code, Entry, Inventory, Operation, Order, RoutineJob};
use crate::isa::Host;
use crate::{DataType, Error, Result, SystemBlas, generic};

/// A dispatcher for the running CPU. Clones are cheap, and engines for different feature sets can work side by side.
#[derive(Clone, Debug)]
pub struct Engine(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// Tells engines apart in caches, which an address would not once an engine is dropped.
    id: usize,
    host: Host,
    dispatcher: Dispatcher,
    routines: Vec<Option<Code>>,
    /// None if the path of small products would pass over a forced kernel, or a system BLAS.
    shortcuts: Option<Shortcuts>,
}

#[inline]
fn slot(operation: Operation, data: DataType) -> usize {
    operation as usize * DataType::ALL.len() + data as usize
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
        Self::build(Dispatcher::native(inventory, host), host, Some(Shortcuts::new()))
    }

    /// This engine with one kernel [ahead of all tiers](Dispatcher::forcing).
    pub fn forcing(&self, kernel: &str) -> Result<Self> {
        let reads_columns = self.dispatcher().inventory().kernel(kernel)?.packing.order == Order::Columns;
        Self::build(self.dispatcher().forcing(kernel)?, self.0.host, reads_columns.then(Shortcuts::new))
    }

    /// This engine with a system BLAS ahead of all tiers.
    pub fn with_system_blas(&self, blas: SystemBlas) -> Result<Self> {
        Self::build(self.dispatcher().with_system_blas(blas), self.0.host, self.shortcuts().map(|_| Shortcuts::new()))
    }

    fn build(dispatcher: Dispatcher, host: Host, shortcuts: Option<Shortcuts>) -> Result<Self> {
        static ENGINES: AtomicUsize = AtomicUsize::new(0);
        let leaves_small_products = |blas: &SystemBlas| blas.least_size() >= Shortcuts::SIZE_LIMIT;
        let shortcuts = shortcuts.filter(|_| dispatcher.system_blas().is_none_or(leaves_small_products));
        let mut routines = alloc::vec![None; Operation::ALL.len() * DataType::ALL.len()];
        // Calls need only the routines that have a portable row.
        for needed in generic::ROWS.iter().flat_map(|rows| rows.routines) {
            let entry = dispatcher.routine(needed.operation, needed.data).and_then(|routine| routine.entry());
            let missing = Error::InvalidRow { name: needed.name, why: "is missing, and products need it" };
            routines[slot(needed.operation, needed.data)] = Some(entry.ok_or(missing)?.0);
        }
        for data in [DataType::F32, DataType::U8] {
            let entry = dispatcher.routine(Operation::Convolve, data).and_then(|routine| routine.entry());
            routines[slot(Operation::Convolve, data)] = entry.map(|entry| entry.0);
        }
        Ok(Self(Arc::new(Shared {
            id: ENGINES.fetch_add(1, Ordering::Relaxed),
            host,
            dispatcher,
            routines,
            shortcuts,
        })))
    }

    /// The CPU that it runs on, with the features in force.
    pub fn host(&self) -> &Host {
        &self.0.host
    }

    /// Its dispatcher, to ask what would run and why.
    pub fn dispatcher(&self) -> &Dispatcher {
        &self.0.dispatcher
    }

    #[inline]
    pub(crate) fn id(&self) -> usize {
        self.0.id
    }

    #[inline]
    pub(crate) fn shortcuts(&self) -> Option<&Shortcuts> {
        self.0.shortcuts.as_ref()
    }

    /// Code that this CPU can run.
    #[inline]
    pub(crate) fn routine<J: RoutineJob>(&self, operation: Operation, data: DataType) -> Entry<J> {
        self.optional_routine(operation, data).expect("every routine in use has a portable row")
    }

    /// The same for a routine that only some CPUs have.
    #[inline]
    pub(crate) fn optional_routine<J: RoutineJob>(&self, operation: Operation, data: DataType) -> Option<Entry<J>> {
        self.0.routines[slot(operation, data)].and_then(J::entry)
    }
}
