//! Describes a RISC-V CPU. The letter V alone proves little: vendors' kernels also report it for RVV 0.7.1, whose
//! instructions have the same encodings and other meanings.

use crate::isa::Feature::{Rvv, Vlen256, Zvfh};
use crate::isa::{Arch, Caches, Cpu};

/// Bits of hwprobe's `IMA_EXT_0`, which hold for every core.
const EXTENSION_V: u64 = 1 << 2;
const EXTENSION_ZVFH: u64 = 1 << 30;

/// What the system says, or failing that the build. Tests make this up.
#[derive(Clone, Copy, Default)]
struct Claims {
    /// Whether vector instructions may be executed.
    enabled: bool,
    /// `None` without hwprobe, which came with Linux 6.4.
    extensions: Option<u64>,
    caches: Caches,
}

/// `register_bytes` executes vector instructions, and answers only if they behave as in RVV 1.0.
fn describe(claims: Claims, register_bytes: impl FnOnce() -> Option<usize>) -> Cpu {
    let cpu = Cpu::new(Cpu::UNKNOWN_CORE, Arch::Riscv64, &[], claims.caches);
    let may_ask = claims.enabled && claims.extensions.is_none_or(|bits| bits & EXTENSION_V != 0);
    // The embedded subsets may have shorter registers than V.
    let Some(bytes) = may_ask.then(register_bytes).flatten().filter(|&bytes| bytes >= 16) else { return cpu };
    let has_zvfh = claims.extensions.is_some_and(|bits| bits & EXTENSION_ZVFH != 0);
    let features = [Some(Rvv), (bytes >= 32).then_some(Vlen256), has_zvfh.then_some(Zvfh)];
    Cpu { isa: cpu.isa.union(features.into_iter().flatten().collect()), scalable_bits: 8 * bytes, ..cpu }
}

#[cfg(target_arch = "riscv64")]
pub(super) fn native() -> Cpu {
    use core::arch::asm;

    describe(claims(), || {
        let (lanes, bytes): (usize, usize);
        // SAFETY: vectors are enabled, and both instructions only touch their state, which no caller keeps. Older
        // versions reserve the bits of `ta, ma`, so they refuse the type and leave no lanes. They may lack `vlenb`.
        unsafe {
            asm!(
                ".option push", ".option arch, +v",
                "vsetvli {lanes}, zero, e8, m1, ta, ma", "beqz {lanes}, 2f", "csrr {bytes}, vlenb", "2:",
                ".option pop",
                lanes = out(reg) lanes, bytes = out(reg) bytes, options(nomem, nostack),
            );
        }
        (lanes != 0).then_some(bytes)
    })
}

#[cfg(all(target_arch = "riscv64", not(all(feature = "std", any(target_os = "linux", target_os = "android")))))]
fn claims() -> Claims {
    let extensions = EXTENSION_V | if cfg!(target_feature = "zvfh") { EXTENSION_ZVFH } else { 0 };
    Claims { enabled: cfg!(target_feature = "v"), extensions: Some(extensions), ..Claims::default() }
}

#[cfg(all(target_arch = "riscv64", feature = "std", any(target_os = "linux", target_os = "android")))]
fn claims() -> Claims {
    /// A bit of `AT_HWCAP`. Linux clears it for a process that may not use vectors, which hwprobe ignores.
    const LETTER_V: usize = 1 << (b'V' - b'A');
    const HWPROBE: libc::c_long = 258;
    const IMA_EXT_0: u64 = 4;
    /// `AT_L1D_CACHESIZE`, `AT_L2_CACHESIZE` and `AT_L3_CACHESIZE`.
    const CACHE_SIZES: [u64; 3] = [42, 44, 46];

    // SAFETY: any key may be asked for.
    let auxiliary_value = |key| unsafe { libc::getauxval(key) } as usize;
    let mut pair = [IMA_EXT_0, 0];
    // SAFETY: it is given one pair of a key and a value, no set of CPUs, which means all, and no flags.
    let status = unsafe { libc::syscall(HWPROBE, pair.as_mut_ptr(), 1usize, 0usize, 0usize, 0usize) };
    let [l1, l2, l3] = CACHE_SIZES.map(auxiliary_value);
    Claims {
        enabled: auxiliary_value(libc::AT_HWCAP) & LETTER_V != 0,
        extensions: (status == 0 && pair[0] == IMA_EXT_0).then_some(pair[1]),
        caches: Caches { l1, l2, l3 },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isa::Feature::Riscv64;
    use crate::isa::IsaSet;

    fn features(enabled: bool, extensions: Option<u64>, bytes: impl FnOnce() -> Option<usize>) -> (IsaSet, usize) {
        let cpu = describe(Claims { enabled, extensions, ..Claims::default() }, bytes);
        (cpu.isa, cpu.scalable_bits)
    }

    fn features_of(core: &str) -> (IsaSet, usize) {
        let cpu = Cpu::named(core).unwrap();
        (cpu.isa, cpu.scalable_bits)
    }

    #[test]
    #[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
    fn each_vector_length_gives_its_features() {
        for (core, bytes) in [("xuantie-c908", 16), ("spacemit-x60", 32), ("sifive-x390", 128)] {
            assert_eq!(features(true, Some(EXTENSION_V | EXTENSION_ZVFH), || Some(bytes)), features_of(core));
        }
        assert_eq!(features(true, Some(EXTENSION_V), || Some(8)), features_of("sifive-u74"));
    }

    #[test]
    #[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
    fn no_vector_instruction_runs_unless_the_system_allows_it() {
        for (enabled, extensions) in [(false, None), (false, Some(EXTENSION_V)), (true, Some(EXTENSION_ZVFH))] {
            assert_eq!(features(enabled, extensions, || panic!("it would fault")), features_of("sifive-u74"));
        }
    }

    #[test]
    #[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
    fn without_hwprobe_the_core_itself_tells_the_version() {
        assert_eq!(features(true, None, || Some(32)), (IsaSet::of(&[Riscv64, Rvv, Vlen256]), 256));
        for extensions in [None, Some(EXTENSION_V)] {
            assert_eq!(features(true, extensions, || None), features_of("sifive-u74"));
        }
    }
}
