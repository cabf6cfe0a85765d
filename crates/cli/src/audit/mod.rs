//! `millstone audit`

mod check;
mod facts;
mod plans;
mod routines;
mod text;

use std::path::PathBuf;

pub use check::check;
use itertools::Itertools;
use millstone::dispatch::{Choice, Dispatcher, Query};
use millstone::inventory::{Inventory, Layout, Order, Role};
use millstone::isa::Cpu;
use millstone::{DataType, Format, Precision};
use serde::{Deserialize, Serialize};

use self::plans::{AuditedPlan, Calls};
use self::routines::AuditedRoutine;

const EXAMPLES: &str = "\
Examples:
  millstone audit | less
  millstone audit > audit.txt
  millstone audit --check audit.txt
  millstone audit --check audit.txt --unproven";

/// Show every described CPU's kernels and routines, with gaps flagged, and its plans for common calls
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Compare with a saved audit, text or JSON, and exit 1 on a change
    #[arg(long, value_name = "FILE")]
    pub check: Option<PathBuf>,
    /// Admit rows that no CPU or emulator has executed
    #[arg(long)]
    pub unproven: bool,
}

/// Of the saved forms. Version 1 has no plans, and does not state its version.
const VERSION: u32 = 2;
/// One token, a few, a batch and a prompt.
const TOKENS: [usize; 4] = [1, 3, 16, 512];
const LARGE: usize = 4096;
/// What a caller may allow. Each is shown wherever it changes a choice.
const RELAXATIONS: [fn(Query) -> Query; 2] =
    [|query| query.precision(Precision::Fast), |query| query.allow_f16_sums(true)];

#[derive(Serialize, Deserialize)]
pub struct Audit {
    #[serde(default = "facts::first_version")]
    version: u32,
    cpus: Vec<AuditedCpu>,
}

#[derive(Serialize, Deserialize)]
struct AuditedCpu {
    cpu: String,
    arch: String,
    features: Vec<String>,
    classes: Vec<AuditedClass>,
    routines: Vec<AuditedRoutine>,
    #[serde(default)]
    plans: Vec<AuditedPlan>,
}

/// What is absent is as usual: packed weights, float activations, exact precision and no `f16` sums.
#[derive(PartialEq, Serialize, Deserialize)]
struct AuditedClass {
    weights: String,
    m: usize,
    k: usize,
    order: Option<String>,
    activations: Option<String>,
    precision: Option<String>,
    sums: Option<String>,
    choices: Vec<Entry>,
}

/// The numbers of tokens that are served alike.
#[derive(PartialEq, Serialize, Deserialize)]
struct Entry {
    n: Vec<usize>,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Answer {
    packing: Option<String>,
    kernel: Option<String>,
    extractor: Option<String>,
    gaps: Vec<String>,
}

pub fn run(unproven: bool) -> Audit {
    let calls = Calls::new();
    let cpus = Cpu::described().map(|cpu| {
        let dispatcher = Dispatcher::new(Inventory::builtin(), cpu).with_unproven(unproven);
        let audited =
            |queries: &[Query]| queries.iter().map(|query| AuditedClass::new(&dispatcher, query)).collect_vec();
        let exact = Format::ALL.iter().flat_map(|&format| exact_queries(format)).collect_vec();
        let bytes = Query::new(Format::I8).types(DataType::U8, DataType::I32).m(LARGE).k(LARGE);

        let mut classes = audited(&exact);
        for relaxed in RELAXATIONS {
            let pairs = audited(&exact.iter().copied().map(relaxed).collect_vec()).into_iter().zip(&classes);
            let differing = pairs.filter(|(relaxed, exact)| relaxed.choices != exact.choices);
            classes.extend(differing.map(|(relaxed, _)| relaxed).collect_vec());
        }
        classes.extend(audited(&[bytes]));
        let features = cpu.isa.iter().map(|feature| feature.to_string()).collect();
        let (routines, plans) = (routines::audit(&dispatcher), calls.audit(&dispatcher));
        AuditedCpu { cpu: cpu.core.into(), arch: cpu.arch.to_string(), features, classes, routines, plans }
    });
    Audit { version: VERSION, cpus: cpus.collect() }
}

/// A query of unknown n for each order and size of weights.
fn exact_queries(format: Format) -> Vec<Query> {
    let mut classes = vec![(Query::new(format), LARGE, LARGE)];
    // Plain floats are also multiplied unpacked, and have kernels of their own for few features.
    if format.name() == format.decoded().name() {
        let [rows, columns] = [Order::Rows, Order::Columns].map(|order| Query::stored(Layout { format, order }));
        classes.extend([
            (Query::new(format), 4, LARGE),
            (rows, LARGE, LARGE),
            (columns, LARGE, LARGE),
            (columns, 32, 32),
        ]);
    }
    classes.into_iter().map(|(query, m, k)| query.m(m).k(k)).collect()
}

impl AuditedClass {
    fn new(dispatcher: &Dispatcher, query: &Query) -> Self {
        let f16_sums = query.accumulators.contains(DataType::F16);
        let stored = match query.packing {
            Some(_) => Some(*query),
            // Weights are packed before n, the precision and the activations are known.
            None => dispatcher.choose(&Query::new(query.weights).m(query.m).k(query.k)).ok().map(|choice| {
                let packed = Query::packed(choice.packing).m(query.m).k(query.k);
                packed.precision(query.precision).allow_f16_sums(f16_sums).types(query.activations, query.store)
            }),
        };
        let answer = |n| Answer::new(stored.and_then(|query| dispatcher.choose(&query.n(n)).ok()), n);
        let runs = TOKENS.into_iter().chunk_by(|&n| answer(n));
        Self {
            weights: query.weights.to_string(),
            m: query.m.unwrap_or(LARGE),
            k: query.k.unwrap_or(LARGE),
            order: query.packing.map(|layout| format!("{:?}", layout.order).to_lowercase()),
            activations: query.activations.is_byte().then(|| query.activations.to_string()),
            precision: (query.precision != Precision::Exact).then(|| query.precision.to_string()),
            sums: f16_sums.then(|| DataType::F16.to_string()),
            choices: runs.into_iter().map(|(answer, n)| Entry { n: n.collect(), answer }).collect(),
        }
    }
}

impl Answer {
    fn new(choice: Option<Choice>, tokens: usize) -> Self {
        let Some(Choice { kernel, packing, extractor, .. }) = choice else {
            return Self { gaps: vec!["no kernel".into()], ..Self::default() };
        };
        let gaps = [
            (kernel.needs.is_empty(), "portable"),
            (extractor.is_some_and(|row| row.needs.is_empty()) && !kernel.needs.is_empty(), "portable extractor"),
            (tokens == 1 && kernel.role() != Role::Gemv, "no GEMV"),
        ];
        Self {
            packing: Some(packing.to_string()),
            kernel: Some(kernel.name.into()),
            extractor: extractor.map(|row| row.name.into()),
            gaps: gaps.into_iter().filter(|&(found, _)| found).map(|(_, gap)| gap.into()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_flagged() {
        let dispatcher = Dispatcher::new(Inventory::builtin(), Cpu::named("haswell").unwrap());
        let gemm = Query::new(Format::F32).n(512);
        let portable = dispatcher.suitable(&gemm).find(|choice| choice.kernel.needs.is_empty());
        assert!(Answer::new(dispatcher.choose(&gemm).ok(), 512).gaps.is_empty());
        assert_eq!(Answer::new(dispatcher.choose(&gemm).ok(), 1).gaps, ["no GEMV"]);
        assert_eq!(Answer::new(portable, 512).gaps, ["portable"]);
        assert_eq!(Answer::new(None, 1).gaps, ["no kernel"]);
    }
}
