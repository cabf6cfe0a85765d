//! Descriptions of CPUs.

use super::{Arch, Feature, IsaSet};
use crate::types::Result;

/// Everything that dispatch knows about a CPU. It is only a description: nothing runs on its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cpu {
    /// The core's model, such as `zen3` or `cortex-a53`, or [`Cpu::UNKNOWN_CORE`].
    pub core: &'static str,
    /// Its architecture.
    pub arch: Arch,
    /// The features in force.
    pub isa: IsaSet,
    /// The length of its scalable vectors (SVE or RVV) in bits, or 0.
    pub scalable_bits: usize,
    /// The length of its streaming vectors (SME) in bits, or 0.
    pub streaming_bits: usize,
    /// Its data caches.
    pub caches: Caches,
    /// How many cores share each of the outer ones.
    pub sharing: Sharing,
}

/// The physical cores that share one cache. Hardware threads of a core are not counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharing {
    /// Of a level 2 cache: 1, except in clusters such as Apple's cores and Intel's efficiency cores.
    pub l2: usize,
    /// Of a level 3 cache.
    pub l3: usize,
}

impl Sharing {
    /// What is assumed where the system does not say.
    pub const PRIVATE: Self = Self { l2: 1, l3: 1 };
}

/// Cache sizes in bytes, as reported; 0 where there is none or the size is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caches {
    /// One core's level 1 data cache.
    pub l1: usize,
    /// The level 2 cache that one core sees.
    pub l2: usize,
    /// The level 3 cache that one core sees.
    pub l3: usize,
}

impl Caches {
    pub(crate) const fn kib(l1: usize, l2: usize, l3: usize) -> Self {
        Self { l1: l1 << 10, l2: l2 << 10, l3: l3 << 10 }
    }
}

impl Cpu {
    /// The model of a core that detection does not know.
    pub const UNKNOWN_CORE: &str = "unknown";

    /// An unknown core with only what every CPU of its architecture has.
    pub const fn baseline(arch: Arch) -> Self {
        let features: &[Feature] = if matches!(arch, Arch::Aarch64) { &[Feature::Neon] } else { &[] };
        Self::new(Self::UNKNOWN_CORE, arch, features, Caches::kib(0, 0, 0))
    }

    pub(crate) const fn new(core: &'static str, arch: Arch, features: &[Feature], caches: Caches) -> Self {
        let isa = arch.baseline().union(IsaSet::of(features));
        Self { core, arch, isa, scalable_bits: 0, streaming_bits: 0, caches, sharing: Sharing::PRIVATE }
    }

    /// This description with its features [edited](IsaSet::edited). Any feature of its architecture can be added.
    pub fn edited(self, list: &str) -> Result<Self> {
        Ok(Self { isa: self.isa.edited(list, self.arch, self.arch.features())?, ..self })
    }
}
