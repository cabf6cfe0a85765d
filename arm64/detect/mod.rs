//! Describes a 64-bit Arm CPU. Its registers are privileged, so each operating system is asked in its own way.
//!
//! Each system's module is a pure function of answers that tests make up, and a `native` function that gets real ones.

#[cfg(any(test, all(feature = "std", target_vendor = "apple")))]
mod apple;
#[cfg(any(test, all(feature = "std", any(target_os = "linux", target_os = "android", windows))))]
mod cores;
#[cfg(any(test, all(feature = "std", any(target_os = "linux", target_os = "android"))))]
mod linux;
#[cfg(any(test, all(feature = "std", windows)))]
mod windows;

use crate::isa::Feature::*;
use crate::isa::{Arch, Caches, Cpu, Feature, IsaSet, Sharing};

#[cfg(target_arch = "aarch64")]
pub(super) fn native() -> Cpu {
    use core::arch::asm;

    let ask_system: Option<fn() -> Cpu> = match () {
        #[cfg(all(feature = "std", any(target_os = "linux", target_os = "android")))]
        () => Some(linux::native),
        #[cfg(all(feature = "std", target_vendor = "apple"))]
        () => Some(apple::native),
        #[cfg(all(feature = "std", windows))]
        () => Some(windows::native),
        #[allow(unreachable_patterns, reason = "it is for the builds that have no arm above")]
        () => None,
    };
    let compiled_for = offered([
        (Neon, cfg!(target_feature = "neon")),
        (Fp16, cfg!(target_feature = "fp16")),
        (Dotprod, cfg!(target_feature = "dotprod")),
        (I8mm, cfg!(target_feature = "i8mm")),
        (Bf16, cfg!(target_feature = "bf16")),
        (Sve, cfg!(target_feature = "sve")),
        (Sve2, cfg!(target_feature = "sve2")),
        (Sme, cfg!(target_feature = "sme")),
        (Sme2, cfg!(target_feature = "sme2")),
    ]);
    let cpu = ask_system.map_or(described(Cpu::UNKNOWN_CORE, compiled_for, UNREPORTED), |ask| ask());
    with_vector_lengths(cpu, |feature| {
        let bytes;
        // SAFETY: it is asked only about a feature that the CPU has. Both instructions just write x0.
        unsafe {
            match feature {
                Sve => asm!(".inst 0x04bf5020 // rdvl x0, #1", out("x0") bytes, options(nomem, nostack)),
                _ => asm!(".inst 0x04bf5820 // rdsvl x0, #1", out("x0") bytes, options(nomem, nostack)),
            }
        }
        bytes
    })
}

fn offered(features: impl IntoIterator<Item = (Feature, bool)>) -> IsaSet {
    features.into_iter().filter_map(|(feature, offered)| offered.then_some(feature)).collect()
}

const UNREPORTED: (Caches, Sharing) = (Caches::kib(0, 0, 0), Sharing::PRIVATE);

/// Many boards report no cache sizes. They get those of the described CPU with their core.
fn described(core: &'static str, features: IsaSet, reported: (Caches, Sharing)) -> Cpu {
    let usual = super::cpus::DESCRIBED.iter().find(|cpu| cpu.core == core && reported.0 == Caches::default());
    let isa = features.union(Arch::Aarch64.baseline()).consistent(Arch::Aarch64);
    let (caches, Sharing { l2, l3 }) = usual.map_or(reported, |cpu| (cpu.caches, cpu.sharing));
    Cpu { isa, sharing: Sharing { l2: l2.max(1), l3: l3.max(1) }, ..Cpu::new(core, Arch::Aarch64, &[], caches) }
}

/// Asks for the bytes in a vector of SVE and of SME, each only if the CPU has it: the question itself would fault.
fn with_vector_lengths(cpu: Cpu, bytes: impl Fn(Feature) -> usize) -> Cpu {
    let bits = |feature| if cpu.isa.contains(feature) { 8 * bytes(feature) } else { 0 };
    Cpu { scalable_bits: bits(Sve), streaming_bits: bits(Sme), ..cpu }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sme_without_sve_is_never_asked_about_sve() {
        let cpu = described(Cpu::UNKNOWN_CORE, IsaSet::of(&[Neon, Fp16, Sme, Sme2]), UNREPORTED);
        let cpu = with_vector_lengths(cpu, |feature| if feature == Sme { 64 } else { panic!("asked for {feature}") });
        assert_eq!((cpu.scalable_bits, cpu.streaming_bits), (0, 512));
    }

    #[cfg(all(feature = "std", target_arch = "aarch64", target_os = "linux"))]
    #[test]
    fn the_running_cpu_agrees_with_std_and_the_emulator() {
        use std::arch::is_aarch64_feature_detected as has;

        let cpu = native();
        let by_std = [has!("neon"), has!("fp16"), has!("dotprod"), has!("i8mm"), has!("bf16"), has!("sve")];
        assert_eq!([Neon, Fp16, Dotprod, I8mm, Bf16, Sve].map(|feature| cpu.isa.contains(feature)), by_std);
        if let Some(emulated) = std::env::var("QEMU_CPU").ok().and_then(|name| Cpu::named(&name).ok()) {
            let summary = |cpu: Cpu| (cpu.core, cpu.scalable_bits, cpu.caches);
            assert_eq!(summary(cpu), summary(emulated));
        }
    }
}
