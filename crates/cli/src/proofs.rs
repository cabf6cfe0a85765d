//! `millstone proofs`

use std::collections::BTreeMap;

use itertools::Itertools;
use millstone::inventory::{Inventory, KernelSpec, Operation, Proof, Spec};
use millstone::isa::Arch;
use millstone::{DataType, Format};
use serde::Serialize;

use crate::output::{NONE, Report};

const TYPES: [&str; 9] = ["f32", "f64", "f16", "bf16", "int8", "Q4_0, Q8_0", "K-quants", "other blocks", "routines"];

/// Say, for each instruction set and type, whether its kernels have run on hardware, emulated, or not at all
#[derive(clap::Args)]
pub struct Args {}

#[derive(Serialize)]
pub struct Proofs {
    instruction_sets: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    arch: &'static str,
    /// What the names of its rows start with.
    rows: &'static str,
    /// The weakest proof among its rows of each type.
    proofs: BTreeMap<&'static str, &'static str>,
}

fn type_of(kernel: &KernelSpec) -> &'static str {
    match kernel.packing.format {
        _ if kernel.accumulator == DataType::I32 => "int8",
        format @ (Format::F32 | Format::F64 | Format::F16 | Format::Bf16) => format.name(),
        Format::Q4_0 | Format::Q8_0 => "Q4_0, Q8_0",
        format if format.name().ends_with("_k") => "K-quants",
        _ => "other blocks",
    }
}

pub fn run() -> Proofs {
    fn cell(row: &impl Spec, kind: &'static str) -> ((Option<Arch>, &'static str), (&'static str, Proof)) {
        let name = row.name();
        ((row.needs().arch(), name.split_once('_').map_or(name, |(prefix, _)| prefix)), (kind, row.proof()))
    }
    let inventory = Inventory::builtin();
    let kernels = inventory.kernels().map(|kernel| cell(&**kernel, type_of(kernel)));
    let activations = inventory.routines().filter(|routine| routine.operation == Operation::Gelu);
    let cells: Vec<_> = kernels.chain(activations.map(|routine| cell(&**routine, "routines"))).collect();
    let lines =
        cells.iter().map(|&(set, _)| set).unique().sorted_by_key(|&(arch, _)| arch).map(|set @ (arch, rows)| {
            let weakest = cells.iter().filter(|cell| cell.0 == set).map(|cell| cell.1).into_grouping_map().max();
            let proofs = weakest.into_iter().map(|(kind, proof)| (kind, proof.name())).collect();
            Line { arch: arch.map_or("any", Arch::name), rows, proofs }
        });
    Proofs { instruction_sets: lines.collect() }
}

impl Report for Proofs {
    /// In Markdown, since the manual shows it too.
    fn paragraphs(&self) -> Vec<String> {
        let line = |first: [&str; 2], rest: [&str; 9]| format!("| {} |", first.iter().chain(&rest).join(" | "));
        let lines = self.instruction_sets.iter().map(|Line { arch, rows, proofs }| {
            line([arch, &format!("`{rows}`")], TYPES.map(|kind| proofs.get(kind).copied().unwrap_or(NONE)))
        });
        vec![[line(["Architecture", "Rows"], TYPES), line(["---"; 2], ["---"; 9])].into_iter().chain(lines).join("\n")]
    }
}
