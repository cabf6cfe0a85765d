//! The CPU that is running.

use super::{Arch, Caches, Cpu, IsaSet};
use crate::{ARCHITECTURES, Result};

/// A description that is true of the running CPU: the only thing that an [`Engine`](crate::Engine) can be built on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host {
    cpu: Cpu,
    detected: IsaSet,
}

lazy_static::lazy_static! {
    // A hypervisor traps each question to the CPU, so they are asked once.
    static ref DETECTED: Cpu = {
        let detect = ARCHITECTURES.iter().find_map(|architecture| architecture.detect);
        let cpu = detect.map_or(Cpu::baseline(Arch::NATIVE), |detect| detect());
        Cpu { isa: cpu.isa.consistent(cpu.arch), ..cpu }
    };
}

impl Host {
    /// All that the CPU offers and its operating system has enabled.
    pub fn detect() -> Self {
        Self { cpu: *DETECTED, detected: DETECTED.isa }
    }

    /// [`Host::detect`], narrowed by `TRACT_CPU_ISA`. Without the `std` feature there is no environment to read.
    pub fn from_env() -> Result<Self> {
        #[cfg(feature = "std")]
        if let Some(list) = std::env::var_os(super::OVERRIDE_VARIABLE) {
            return Self::detect().edited(&list.to_string_lossy());
        }
        Ok(Self::detect())
    }

    /// This host with its features [edited](IsaSet::edited). Only detected features can be added back.
    pub fn edited(self, list: &str) -> Result<Self> {
        let isa = self.cpu.isa.edited(list, self.cpu.arch, self.detected)?;
        Ok(Self { cpu: Cpu { isa, ..self.cpu }, ..self })
    }

    /// This host with other cache sizes, for callers who know better. They change speed, never safety.
    pub fn with_caches(self, caches: Caches) -> Self {
        Self { cpu: Cpu { caches, ..self.cpu }, ..self }
    }

    /// Its description, with the features in force.
    pub fn cpu(&self) -> &Cpu {
        &self.cpu
    }

    /// The detected features that edits have removed.
    pub fn removed(&self) -> IsaSet {
        self.detected.difference(self.cpu.isa)
    }
}
