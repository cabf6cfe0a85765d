//! `millstone audit`

mod check;

use std::path::PathBuf;

pub use check::check;
use itertools::Itertools;
use millstone::Format;
use millstone::dispatch::{Choice, Dispatcher, Query};
use millstone::inventory::{Inventory, Layout, Order, Role};
use millstone::isa::Cpu;
use serde::ser::Error;
use serde::{Deserialize, Serialize, Serializer};

use crate::output::Column::Word;
use crate::output::{self, NONE, Report};

const EXAMPLES: &str = "\
Examples:
  millstone audit | less
  millstone audit --json > audit.json
  millstone audit --check audit.json";

/// Show every described CPU's choice for each weight format and shape class, with gaps flagged
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Compare with a saved audit, text or JSON, and exit 1 on a change
    #[arg(long, value_name = "FILE")]
    pub check: Option<PathBuf>,
}

/// One token, a few, a batch and a prompt.
const TOKENS: [usize; 4] = [1, 3, 16, 512];
const LARGE: usize = 4096;
const HEADINGS: [&str; 7] = ["weights", "m x k", "n", "packing", "kernel", "extractor", "gaps"];

#[derive(Serialize, Deserialize)]
pub struct Audit {
    cpus: Vec<AuditedCpu>,
}

#[derive(Serialize, Deserialize)]
struct AuditedCpu {
    cpu: String,
    arch: String,
    #[serde(serialize_with = "on_one_line")]
    features: Vec<String>,
    #[serde(serialize_with = "one_to_a_line")]
    choices: Vec<Entry>,
}

/// Shape classes that differ only in n and are served alike.
#[derive(Serialize, Deserialize)]
struct Entry {
    weights: String,
    m: usize,
    k: usize,
    n: Vec<usize>,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Answer {
    packing: Option<String>,
    kernel: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extractor: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    gaps: Vec<String>,
}

fn on_one_line<S: Serializer>(value: &impl Serialize, serializer: S) -> Result<S::Ok, S::Error> {
    serde_json::value::to_raw_value(value).map_err(S::Error::custom)?.serialize(serializer)
}

/// Keeps a saved audit short, and each line of its diff meaningful alone.
fn one_to_a_line<S: Serializer>(entries: &[Entry], serializer: S) -> Result<S::Ok, S::Error> {
    let lines: Vec<_> = entries.iter().map(serde_json::value::to_raw_value).try_collect().map_err(S::Error::custom)?;
    lines.serialize(serializer)
}

pub fn run() -> Audit {
    let cpus = Cpu::described().map(|cpu| {
        let dispatcher = Dispatcher::new(Inventory::builtin(), cpu);
        let classes = Format::ALL.iter().flat_map(|&format| classes(format));
        AuditedCpu {
            cpu: cpu.core.into(),
            arch: cpu.arch.to_string(),
            features: cpu.isa.iter().map(|feature| feature.to_string()).collect(),
            choices: classes.flat_map(|class| class.entries(&dispatcher)).collect(),
        }
    });
    Audit { cpus: cpus.collect() }
}

/// Weights of one format, order and size.
struct Class {
    format: Format,
    /// `None` for packed weights.
    order: Option<Order>,
    m: usize,
    k: usize,
}

fn classes(format: Format) -> Vec<Class> {
    let class = |order, m, k| Class { format, order, m, k };
    let mut classes = vec![class(None, LARGE, LARGE)];
    // Plain floats are also multiplied unpacked, and have kernels of their own for few features.
    if format.name() == format.decoded().name() {
        let (rows, columns) = (Some(Order::Rows), Some(Order::Columns));
        classes.extend([class(None, 4, LARGE), class(rows, LARGE, LARGE), class(columns, LARGE, LARGE)]);
        classes.push(class(columns, 32, 32));
    }
    classes
}

impl Class {
    fn entries(&self, dispatcher: &Dispatcher) -> Vec<Entry> {
        let &Self { format, order, m, k } = self;
        let (weights, query) = match order.map(|order| Layout { format, order }) {
            Some(layout) => (layout.to_string(), Some(Query::stored(layout))),
            // Weights are packed before n is known.
            None => {
                let packed = dispatcher.choose(&Query::new(format).m(m).k(k)).ok();
                (format.to_string(), packed.map(|choice| Query::packed(choice.packing)))
            }
        };
        let answer = |n| Answer::new(query.and_then(|query| dispatcher.choose(&query.m(m).k(k).n(n)).ok()), n);
        let runs = TOKENS.into_iter().chunk_by(|&n| answer(n));
        runs.into_iter().map(|(answer, n)| Entry { weights: weights.clone(), m, k, n: n.collect(), answer }).collect()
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

impl Report for Audit {
    fn paragraphs(&self) -> Vec<String> {
        let cells = |Entry { weights, m, k, n, answer }: &Entry| {
            let [packing, kernel, extractor] =
                [&answer.packing, &answer.kernel, &answer.extractor].map(|name| name.as_deref().unwrap_or(NONE).into());
            let (shape, tokens) = (format!("{m}x{k}"), n.iter().join(","));
            [weights.clone(), shape, tokens, packing, kernel, extractor, answer.gaps.join(", ")]
        };
        // No column wraps, so the bytes do not depend on the terminal either.
        let section = |AuditedCpu { cpu, arch, features, choices }: &AuditedCpu| {
            let table = output::table(HEADINGS.map(Word), choices.iter().map(cells));
            format!("cpu {cpu} ({arch}): {}\n{table}", features.join(" "))
        };
        self.cpus.iter().map(section).collect()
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
