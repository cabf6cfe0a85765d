//! Described 64-bit Arm CPUs. Cores are sold with caches of many sizes; these are those of a well-known chip.

use crate::isa::Feature::*;
use crate::isa::{Arch, Caches, Cpu, Feature};

const fn cpu(core: &'static str, features: &[Feature], l1: usize, l2: usize, l3: usize) -> Cpu {
    Cpu::new(core, Arch::Aarch64, features, Caches::kib(l1, l2, l3))
}

#[rustfmt::skip]
pub(super) const DESCRIBED: &[Cpu] = &[
    cpu("cortex-a53", &[Neon], 32, 512, 0),
    cpu("cortex-a55", &[Neon, Fp16, Dotprod], 32, 128, 2048),
    cpu("cortex-a72", &[Neon], 32, 1024, 0),
    cpu("cortex-a76", &[Neon, Fp16, Dotprod], 64, 512, 2048),
    cpu("neoverse-n1", &[Neon, Fp16, Dotprod], 64, 1024, 32768),
    Cpu { scalable_bits: 256, ..cpu("neoverse-v1", &[Neon, Fp16, Dotprod, I8mm, Bf16, Sve], 64, 1024, 32768) },
    Cpu { scalable_bits: 128, ..cpu("neoverse-n2", &[Neon, Fp16, Dotprod, I8mm, Bf16, Sve, Sve2], 64, 1024, 131072) },
    Cpu { scalable_bits: 128, ..cpu("neoverse-v2", &[Neon, Fp16, Dotprod, I8mm, Bf16, Sve, Sve2], 64, 2048, 36864) },
    Cpu { scalable_bits: 512, ..cpu("a64fx", &[Neon, Fp16, Sve], 64, 8192, 0) },
    cpu("apple-m1", &[Neon, Fp16, Dotprod, AppleAmx], 128, 12288, 0),
    Cpu { streaming_bits: 512, ..cpu("apple-m4", &[Neon, Fp16, Dotprod, I8mm, Bf16, Sme, Sme2, AppleAmx], 128, 16384, 0) },
];
