//! Describes a 32-bit Arm CPU. Only the system knows whether it has NEON, and whether it saves those registers.

use crate::isa::{Arch, Caches, Cpu, Feature};

#[cfg(target_arch = "arm")]
pub(super) fn native() -> Cpu {
    let capabilities = match () {
        #[cfg(all(feature = "std", any(target_os = "linux", target_os = "android")))]
        // SAFETY: any key may be asked for.
        () => Some(unsafe { libc::getauxval(libc::AT_HWCAP) }),
        #[allow(unreachable_patterns, reason = "it is for the builds that have no arm above")]
        () => None,
    };
    describe(capabilities, cfg!(target_feature = "neon"))
}

/// `capabilities` is `AT_HWCAP`, on a system that has it.
fn describe(capabilities: Option<u32>, compiled_for_neon: bool) -> Cpu {
    const NEON: u32 = 1 << 12;
    let has_neon = capabilities.map_or(compiled_for_neon, |bits| bits & NEON != 0);
    Cpu::new(Cpu::UNKNOWN_CORE, Arch::Arm, if has_neon { &[Feature::Neon] } else { &[] }, Caches::default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_system_decides_and_otherwise_the_build() {
        let (with_vfp_only, with_neon) = (0x0000_a8d7, 0x0008_b8d7);
        for (capabilities, compiled, expected) in [
            (Some(with_neon), false, true),
            (Some(with_vfp_only), false, false),
            (Some(with_vfp_only), true, false),
            (None, true, true),
            (None, false, false),
        ] {
            assert_eq!(describe(capabilities, compiled).isa.contains(Feature::Neon), expected, "{capabilities:x?}");
        }
    }
}
