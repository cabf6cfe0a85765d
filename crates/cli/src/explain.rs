//! `millstone explain`

use std::ffi::OsString;

use anyhow::{Context, Result};
use itertools::Itertools;
use millstone::dispatch::{Dispatcher, Query, Reason};
use millstone::inventory::{Inventory, Kernel, Layout, Order};
use millstone::isa::{Arch, Cpu, Host, OVERRIDE_VARIABLE, environment_admits_unproven};
use millstone::{DataType, DataTypes, Engine, Format, Precision, SystemBlas};
use serde::Serialize;

use crate::output::Column::{Prose, Word};
use crate::output::{self, Report, feature_names};
use crate::{input, isa};

const EXAMPLES: &str = "\
Examples:
  millstone explain --weights f32 -m 4096 -k 4096 -n 1
  millstone explain --weights q4_k --precision fast -n 512
  millstone explain --weights i8 --activations i8 --store u8
  millstone explain --cpu cortex-a53 -n 128
  millstone explain --cpu neoverse-n1 --weights f16 --f16-sums
  millstone explain --cpu sapphire-rapids --weights i8 -n 64 --unproven
  millstone explain --cpu zen5 --isa -avx512f --layout rows --no-extractor
  millstone explain --system-blas libopenblas.so.0 --layout columns -m 512 -k 512 -n 512
  millstone explain --arch x86_64 --isa +avx2,+fma --json";

/// Show which kernel serves a product, and why each other one lost
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Args {
    /// The format of the weights
    #[arg(long, value_name = "FORMAT", default_value = "f32")]
    weights: Format,
    /// Output features [default: unknown]
    #[arg(short, value_parser = input::size)]
    m: Option<usize>,
    /// Depth [default: unknown]
    #[arg(short, value_parser = input::size)]
    k: Option<usize>,
    /// Tokens [default: unknown]
    #[arg(short, value_parser = input::size)]
    n: Option<usize>,
    /// exact (or default), or fast to let activations be rounded
    #[arg(long, default_value = "exact")]
    precision: Precision,
    /// How the weights lie
    #[arg(long, default_value = "packed", ignore_case = true)]
    layout: Lie,
    /// The type of the activations [default: what the weights decode to; u8 for exact 8-bit weights]
    #[arg(long, value_name = "TYPE")]
    activations: Option<DataType>,
    /// The types that sums may be kept in [default: what the weights decode to, and i32]
    #[arg(long, alias = "accumulator", value_name = "TYPES", value_delimiter = ',')]
    accumulators: Vec<DataType>,
    /// Add f16 to those types
    #[arg(long)]
    f16_sums: bool,
    /// The type of the output [default: what the weights decode to; i32 for 8-bit activations]
    #[arg(long, value_name = "TYPE")]
    store: Option<DataType>,
    /// Forbid panel extractors
    #[arg(long)]
    no_extractor: bool,
    /// Ask about a described CPU, as `millstone audit` lists them, instead of this one
    #[arg(long, value_name = "NAME", value_parser = Cpu::named)]
    cpu: Option<Cpu>,
    /// Ask about a CPU with only this architecture's baseline
    #[arg(long, value_name = "NAME", conflicts_with = "cpu")]
    arch: Option<Arch>,
    /// Edit the CPU's features: -x removes, +x adds, =x caps [default: $TRACT_CPU_ISA]
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    isa: Option<String>,
    /// Admit rows that no CPU or emulator has executed [default: $MILLSTONE_UNPROVEN]
    #[arg(long)]
    unproven: bool,
    /// Load this CBLAS as a tier, for unpacked f32 and f64 products of known size
    #[arg(long, value_name = "LIBRARY", conflicts_with_all = ["cpu", "arch"])]
    system_blas: Option<OsString>,
    /// The multiply-adds from which the system BLAS takes a product
    #[arg(long, value_name = "SIZE", default_value_t = 0, requires = "system_blas")]
    least_size: usize,
    /// List every kernel, instead of counting those that were never in the running
    #[arg(long)]
    all: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Lie {
    /// Packed, as dispatch sees fit
    Packed,
    /// Unpacked, with each feature's weights contiguous
    Rows,
    /// Unpacked, with each depth's weights contiguous
    Columns,
    /// Unpacked, with any strides
    Scattered,
}

impl Args {
    fn query(&self) -> Query {
        let stored = |order| Query::stored(Layout { format: self.weights, order });
        let mut query = match self.layout {
            Lie::Packed => Query::new(self.weights),
            Lie::Rows => stored(Order::Rows),
            Lie::Columns => stored(Order::Columns),
            Lie::Scattered => stored(Order::Scattered),
        };
        // Fast precision is for float activations, so asking for it rules out an integer product.
        let is_integer = self.weights == Format::I8 && self.precision == Precision::Exact;
        query.activations = self.activations.unwrap_or(if is_integer { DataType::U8 } else { query.activations });
        query.store = self.store.unwrap_or(if query.activations.is_byte() { DataType::I32 } else { query.store });
        query.allow_extractor = !self.no_extractor;
        if !self.accumulators.is_empty() {
            query.accumulators = DataTypes::of(&self.accumulators);
        }
        if self.f16_sums {
            query = query.allow_f16_sums(true);
        }
        query.precision(self.precision).m(self.m).k(self.k).n(self.n)
    }

    fn described(&self) -> Option<Cpu> {
        self.cpu.or(self.arch.map(Cpu::baseline))
    }

    fn dispatcher(&self) -> Result<Dispatcher> {
        let list = self.isa.clone().or_else(isa::override_list).unwrap_or_default();
        let blame = || format!("bad {}", if self.isa.is_some() { "--isa" } else { OVERRIDE_VARIABLE });
        let dispatcher = match self.described() {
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

#[derive(Serialize)]
pub struct Explained {
    cpu: &'static str,
    arch: &'static str,
    native: bool,
    features: Vec<&'static str>,
    query: String,
    kernel: Option<&'static str>,
    packing: Option<String>,
    extractor: Option<&'static str>,
    tier: Option<&'static str>,
    losers: Vec<Loser>,
}

#[derive(Serialize)]
struct Loser {
    kernel: &'static str,
    reason: String,
    runnable: bool,
    suitable: bool,
    /// The group that the table counts it in, instead of listing it.
    #[serde(skip)]
    folded: Option<String>,
}

pub fn run(args: &Args) -> Result<Explained> {
    let (dispatcher, query) = (args.dispatcher()?, args.query());
    let (cpu, explanation) = (dispatcher.cpu(), dispatcher.explain(&query));
    let choice = explanation.choice;
    let losers = explanation.losers.iter().map(|&(kernel, reason)| Loser {
        kernel: kernel.name,
        reason: reason.to_string(),
        runnable: reason.was_runnable(),
        suitable: reason.was_suitable(),
        folded: unrelated(kernel, reason, &query).filter(|_| !args.all),
    });
    Ok(Explained {
        cpu: cpu.core,
        arch: cpu.arch.name(),
        native: args.described().is_none(),
        features: feature_names(cpu.isa),
        query: query.to_string(),
        kernel: choice.map(|choice| choice.kernel.name),
        packing: choice.map(|choice| choice.packing.to_string()),
        extractor: choice.and_then(|choice| choice.extractor).map(|extractor| extractor.name),
        tier: choice.and_then(|choice| choice.tier),
        losers: losers.collect(),
    })
}

/// What a kernel is for, if it was never in the running.
fn unrelated(kernel: &Kernel, reason: Reason, query: &Query) -> Option<String> {
    match reason {
        Reason::OtherArchitecture(arch) => Some(arch.to_string()),
        _ if reason.was_suitable() || reason == Reason::ExtractorForbidden => None,
        _ => (kernel.packing.format != query.weights).then(|| "other types".into()),
    }
}

impl Report for Explained {
    fn paragraphs(&self) -> Vec<String> {
        let whose = if self.native { "this machine" } else { "described" };
        let mut fields = vec![
            ("cpu", format!("{} ({}, {whose})", self.cpu, self.arch)),
            ("features", isa::listed(&self.features)),
            ("query", self.query.clone()),
            ("kernel", self.kernel.unwrap_or("none suits this query").into()),
        ];
        if let Some(packing) = &self.packing {
            fields.extend([
                ("packing", packing.clone()),
                ("extractor", self.extractor.unwrap_or("none").into()),
                ("tier", self.tier.unwrap_or("none: preference and the shape rules chose").into()),
            ]);
        }
        let listed = self.losers.iter().filter(|loser| loser.folded.is_none());
        let groups = self.losers.iter().filter_map(|loser| loser.folded.as_ref()).sorted().dedup_with_count();
        let folded = groups.map(|(kernels, group)| format!("{kernels} for {group}")).join(", ");
        vec![
            output::fields(fields),
            output::table(
                [Word("lost"), Prose("why")],
                listed.map(|loser| [loser.kernel.into(), loser.reason.clone()]),
            ),
            if folded.is_empty() { folded } else { format!("Kernels that --all would list too: {folded}.") },
        ]
    }

    fn passed(&self) -> bool {
        self.kernel.is_some()
    }
}
