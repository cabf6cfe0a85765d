//! The CPU and the threads that a question is about.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use millstone::dispatch::Dispatcher;
use millstone::inventory::Inventory;
use millstone::isa::{Arch, Cpu, Host, OVERRIDE_VARIABLE, environment_admits_unproven};
use millstone::{Engine, Executor, SystemBlas};

use crate::{input, isa};

const MAX_THREADS: usize = 4096;

#[derive(clap::Args)]
pub struct Target {
    /// Ask about a described CPU, as `millstone audit` lists them, instead of this one
    #[arg(long, global = true, display_order = 80, value_name = "NAME", value_parser = Cpu::named)]
    cpu: Option<Cpu>,
    /// Ask about a CPU with only this architecture's baseline
    #[arg(long, global = true, display_order = 81, value_name = "NAME", conflicts_with = "cpu")]
    arch: Option<Arch>,
    /// Edit the CPU's features: -x removes, +x adds, =x caps [default: $TRACT_CPU_ISA]
    #[arg(long, global = true, display_order = 82, value_name = "LIST", allow_hyphen_values = true)]
    isa: Option<String>,
    /// Admit rows that no CPU or emulator has executed [default: $MILLSTONE_UNPROVEN]
    #[arg(long, global = true, display_order = 83)]
    unproven: bool,
    /// The threads that the call may use, each on a core of its own
    #[arg(long, global = true, display_order = 84, value_name = "N", default_value = "1", value_parser = Threads::parse)]
    pub threads: Threads,
    /// Load this CBLAS as a back end, for unpacked f32 and f64 products of known size
    #[arg(long, display_order = 85, value_name = "LIBRARY", conflicts_with_all = ["cpu", "arch"])]
    system_blas: Option<OsString>,
    /// The multiply-adds from which the system BLAS takes a product
    #[arg(long, display_order = 86, value_name = "SIZE", default_value_t = 0, requires = "system_blas")]
    least_size: usize,
}

impl Target {
    pub fn is_native(&self) -> bool {
        self.cpu.is_none() && self.arch.is_none()
    }

    pub fn has_backend(&self) -> bool {
        self.system_blas.is_some()
    }

    pub fn dispatcher(&self) -> Result<Dispatcher> {
        // clap sees no conflict between options on either side of an operator's name.
        ensure!(self.cpu.is_none() || self.arch.is_none(), "--cpu cannot be used with --arch");
        let list = self.isa.clone().or_else(isa::override_list).unwrap_or_default();
        let blame = || format!("bad {}", if self.isa.is_some() { "--isa" } else { OVERRIDE_VARIABLE });
        let dispatcher = match self.cpu.or(self.arch.map(Cpu::baseline)) {
            Some(cpu) => Dispatcher::new(Inventory::builtin(), cpu.edited(&list).with_context(blame)?),
            None => self.engine(Host::detect().edited(&list).with_context(blame)?)?.dispatcher().clone(),
        };
        Ok(dispatcher.with_unproven(self.unproven || environment_admits_unproven()?))
    }

    fn engine(&self, host: Host) -> millstone::Result<Engine> {
        let engine = Engine::new(host)?;
        let Some(library) = &self.system_blas else { return Ok(engine) };
        // SAFETY: the user says that it is a CBLAS.
        engine.with_system_blas(unsafe { SystemBlas::load(library, self.least_size) }?)
    }
}

/// An executor that only reports a count, since planning starts no thread.
#[derive(Clone, Copy)]
pub struct Threads(usize);

impl Threads {
    fn parse(text: &str) -> Result<Self> {
        let count = input::size(text)?;
        ensure!(count <= MAX_THREADS, "it is past the limit of {MAX_THREADS} threads");
        Ok(Self(count))
    }
}

impl Executor for Threads {
    fn threads(&self) -> usize {
        self.0
    }

    fn run(&self, _threads: usize, work: &(dyn Fn(usize) + Sync)) {
        work(0);
    }
}
