//! 64-bit Arm: its rows, tiers, described CPUs and detection.

use crate::isa::Architecture;

pub(crate) const ARCHITECTURE: Architecture = Architecture { cpus: &[], rows: &[], detect: None };
