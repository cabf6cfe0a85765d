//! Core models by their MIDR register, and which one stands for a chip that has several.

use crate::isa::Cpu;

const ARM: u32 = 0x41;
const FUJITSU: u32 = 0x46;
const QUALCOMM: u32 = 0x51;
const APPLE: u32 = 0x61;
const MICROSOFT: u32 = 0x6d;

/// Each model's implementers and part numbers, roughly from the weakest to the strongest.
/// An unknown core is taken to be stronger than the in-order ones, so that it never gets their schedules.
const MODELS: &[(&str, &[(u32, u32)])] = &[
    ("cortex-a35", &[(ARM, 0xd04)]),
    ("cortex-a53", &[(ARM, 0xd03), (QUALCOMM, 0x801)]),
    ("cortex-a55", &[(ARM, 0xd05), (QUALCOMM, 0x803), (QUALCOMM, 0x805)]),
    ("cortex-a510", &[(ARM, 0xd46)]),
    ("cortex-a520", &[(ARM, 0xd80)]),
    (Cpu::UNKNOWN_CORE, &[]),
    ("cortex-a57", &[(ARM, 0xd07)]),
    ("cortex-a72", &[(ARM, 0xd08)]),
    ("cortex-a73", &[(ARM, 0xd09), (QUALCOMM, 0x800)]),
    ("cortex-a75", &[(ARM, 0xd0a), (QUALCOMM, 0x802)]),
    ("cortex-a76", &[(ARM, 0xd0b), (QUALCOMM, 0x804)]),
    ("cortex-a77", &[(ARM, 0xd0d)]),
    ("cortex-a78", &[(ARM, 0xd41), (ARM, 0xd42), (ARM, 0xd4b)]),
    ("cortex-a710", &[(ARM, 0xd47)]),
    ("cortex-a715", &[(ARM, 0xd4d)]),
    ("cortex-a720", &[(ARM, 0xd81)]),
    ("cortex-a725", &[(ARM, 0xd87)]),
    ("cortex-x1", &[(ARM, 0xd44), (ARM, 0xd4c)]),
    ("cortex-x2", &[(ARM, 0xd48)]),
    ("cortex-x3", &[(ARM, 0xd4e)]),
    ("cortex-x4", &[(ARM, 0xd82)]),
    ("cortex-x925", &[(ARM, 0xd85)]),
    ("neoverse-n1", &[(ARM, 0xd0c)]),
    ("neoverse-n2", &[(ARM, 0xd49), (MICROSOFT, 0xd49)]),
    ("neoverse-n3", &[(ARM, 0xd8e)]),
    ("neoverse-v1", &[(ARM, 0xd40)]),
    ("neoverse-v2", &[(ARM, 0xd4f)]),
    ("neoverse-v3", &[(ARM, 0xd84)]),
    ("a64fx", &[(FUJITSU, 0x001)]),
    ("oryon", &[(QUALCOMM, 0x001)]),
    ("apple-m1", &[(APPLE, 0x023), (APPLE, 0x025), (APPLE, 0x029)]),
    ("apple-m2", &[(APPLE, 0x033), (APPLE, 0x035), (APPLE, 0x039)]),
];

/// The CPUs worth asking, of those listed. Clusters are numbered in runs, so the two ends show every kind of core,
/// and a server with hundreds costs no more than a phone.
pub(super) fn sample(cpus: &[usize]) -> impl Iterator<Item = usize> {
    const AT_EACH_END: usize = 8;
    let (first, rest) = cpus.split_at(cpus.len().min(AT_EACH_END));
    first.iter().chain(&rest[rest.len().saturating_sub(AT_EACH_END)..]).copied()
}

/// The number and model of the strongest of these CPUs, each given with its MIDR: most of the work will run there.
/// One whose MIDR is hidden counts as unknown, unless all are.
pub(super) fn strongest(cpus: impl Iterator<Item = (usize, Option<u32>)>) -> Option<(usize, &'static str)> {
    let mut any_shown = false;
    let cpus = cpus.inspect(|(_, midr)| any_shown |= midr.is_some());
    let (rank, cpu) = cpus.map(|(cpu, midr)| (rank(midr.unwrap_or(0)), cpu)).max()?;
    any_shown.then_some((cpu, MODELS[rank?].0))
}

fn rank(midr: u32) -> Option<usize> {
    let part = (midr >> 24, midr >> 4 & 0xfff);
    let known = MODELS.iter().position(|(_, parts)| parts.contains(&part));
    known.or_else(|| MODELS.iter().position(|&(name, _)| name == Cpu::UNKNOWN_CORE))
}
