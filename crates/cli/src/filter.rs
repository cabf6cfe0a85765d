//! The options that pick rows of the inventory.

use anyhow::Result;
use millstone::inventory::{ExtractorSpec, Inventory, KernelSpec, Role, RoutineSpec, Row, Spec};
use millstone::isa::Arch;
use millstone::{Error, Format};
use serde::Serialize;

#[derive(clap::Args)]
pub struct Filter {
    /// Only rows whose name contains this
    #[arg(value_parser = name_part)]
    name: Option<String>,
    /// Only rows of this kind
    #[arg(long, ignore_case = true)]
    kind: Option<Kind>,
    /// Only this architecture's own rows
    #[arg(long, value_name = "NAME")]
    arch: Option<Arch>,
    /// Only kernels and extractors that read this weight format
    #[arg(long, value_name = "FORMAT")]
    weights: Option<Format>,
    /// Only kernels of this role: gemv, few-token or gemm
    #[arg(long)]
    role: Option<Role>,
}

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[value(alias = "kernels")]
    Kernel,
    #[value(alias = "extractors")]
    Extractor,
    #[value(alias = "routines")]
    Routine,
}

/// A part of a row's name, however it is typed. A text that no name contains is taken for a misspelling.
fn name_part(text: &str) -> Result<String> {
    let (inventory, part) = (Inventory::builtin(), text.trim().to_lowercase().replace('-', "_"));
    let names = (inventory.kernels().map(|row| row.name))
        .chain(inventory.extractors().map(|row| row.name))
        .chain(inventory.routines().map(|row| row.name));
    if names.clone().any(|name| name.contains(&part)) {
        return Ok(part);
    }
    Err(Error::unknown_name("row", text, names.clone().chain(names.flat_map(|name| name.split('_')))).into())
}

/// What a kind of row can be picked by.
pub trait Filtered: Spec + 'static {
    const KIND: Kind;

    fn format_and_role(&self) -> (Option<Format>, Option<Role>) {
        (None, None)
    }
}

impl Filtered for KernelSpec {
    const KIND: Kind = Kind::Kernel;

    fn format_and_role(&self) -> (Option<Format>, Option<Role>) {
        (Some(self.packing.format), Some(self.role()))
    }
}

impl Filtered for ExtractorSpec {
    const KIND: Kind = Kind::Extractor;

    fn format_and_role(&self) -> (Option<Format>, Option<Role>) {
        (Some(self.from.format), None)
    }
}

impl Filtered for RoutineSpec {
    const KIND: Kind = Kind::Routine;
}

impl Filter {
    pub fn keeps<S: Filtered>(&self, row: &Row<S>) -> bool {
        let (format, role) = row.format_and_role();
        self.name.as_ref().is_none_or(|part| row.name().contains(part))
            && self.kind.is_none_or(|wanted| wanted == S::KIND)
            && (self.arch.is_none() || self.arch == row.needs().arch())
            && (self.weights.is_none() || self.weights == format)
            && (self.role.is_none() || self.role == role)
    }
}
