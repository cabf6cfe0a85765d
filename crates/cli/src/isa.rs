//! `millstone isa`

use anyhow::Result;
use millstone::Pool;
use millstone::isa::{OVERRIDE_VARIABLE, UNPROVEN_VARIABLE};
use serde::Serialize;

use crate::input;
use crate::output::{self, Report, feature_names};

const EXAMPLES: &str = "\
Examples:
  millstone isa
  TRACT_CPU_ISA='=avx2' millstone isa --json";

/// Show this CPU's core, caches and features in force
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {}

#[derive(Serialize)]
pub struct Isa {
    arch: &'static str,
    core: &'static str,
    features: Vec<&'static str>,
    r#override: Option<String>,
    removed: Vec<&'static str>,
    unproven: bool,
    caches: Caches,
    sharing: Sharing,
    default_threads: usize,
    scalable_bits: usize,
    streaming_bits: usize,
}

#[derive(Serialize)]
struct Caches {
    l1: usize,
    l2: usize,
    l3: usize,
}

/// The physical cores that share one cache.
#[derive(Serialize)]
struct Sharing {
    l2: usize,
    l3: usize,
}

pub fn run() -> Result<Isa> {
    let host = input::native_engine()?.host();
    let cpu = host.cpu();
    Ok(Isa {
        arch: cpu.arch.name(),
        core: cpu.core,
        features: feature_names(cpu.isa),
        r#override: override_list(),
        removed: feature_names(host.removed()),
        unproven: host.admits_unproven(),
        caches: Caches { l1: cpu.caches.l1, l2: cpu.caches.l2, l3: cpu.caches.l3 },
        sharing: Sharing { l2: cpu.sharing.l2, l3: cpu.sharing.l3 },
        default_threads: Pool::default_threads(),
        scalable_bits: cpu.scalable_bits,
        streaming_bits: cpu.streaming_bits,
    })
}

/// The value of `TRACT_CPU_ISA`.
pub fn override_list() -> Option<String> {
    std::env::var_os(OVERRIDE_VARIABLE).map(|list| list.to_string_lossy().into_owned())
}

/// Feature names for people.
pub fn listed(features: &[&str]) -> String {
    if features.is_empty() { "none".into() } else { features.join(" ") }
}

impl Report for Isa {
    fn paragraphs(&self) -> Vec<String> {
        let size = |bytes: usize| if bytes == 0 { "unknown".into() } else { format!("{} KiB", bytes >> 10) };
        let shared = |bytes, cores| if cores > 1 { format!("{} for {cores} cores", size(bytes)) } else { size(bytes) };
        let Caches { l1, l2, l3 } = self.caches;
        let mut fields = vec![
            ("architecture", self.arch.into()),
            ("core", self.core.into()),
            (
                "caches",
                format!("L1 {}, L2 {}, L3 {}", size(l1), shared(l2, self.sharing.l2), shared(l3, self.sharing.l3)),
            ),
            ("threads", format!("{} by default", self.default_threads)),
            ("features", listed(&self.features)),
        ];
        for (label, bits) in [("scalable vectors", self.scalable_bits), ("streaming vectors", self.streaming_bits)] {
            fields.extend((bits > 0).then(|| (label, format!("{bits} bits"))));
        }
        if let Some(list) = &self.r#override {
            fields.extend([(OVERRIDE_VARIABLE, output::printable(list)), ("removed", listed(&self.removed))]);
        }
        fields.extend(self.unproven.then(|| (UNPROVEN_VARIABLE, "admits unproven rows".into())));
        vec![output::fields(fields)]
    }
}
