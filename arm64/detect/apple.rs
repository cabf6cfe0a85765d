//! macOS and Apple's other systems: everything from `sysctl`.

use core::ffi::CStr;

use super::{described, offered};
use crate::isa::Feature::*;
use crate::isa::{Caches, Cpu, Sharing};

#[cfg(all(feature = "std", target_arch = "aarch64", target_vendor = "apple"))]
pub(super) fn native() -> Cpu {
    describe(|name| {
        let (mut value, mut size) = (0u64, size_of::<u64>());
        // SAFETY: it writes at most `size` bytes. Numbers are little-endian, so a shorter one fills the low ones.
        let status =
            unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut value).cast(), &mut size, core::ptr::null_mut(), 0) };
        if status == 0 { value } else { 0 }
    })
}

/// `sysctl` gives the number of that name, or 0 if there is none.
fn describe(sysctl: impl Fn(&CStr) -> u64) -> Cpu {
    let core = match sysctl(c"hw.cpufamily") as u32 {
        0x1b58_8bb3 => "apple-m1",
        0xda33_d83d => "apple-m2",
        0xfa33_415e | 0x5f4d_ea93 | 0x7201_5832 => "apple-m3",
        0x6f51_29ac | 0x17d5_b93a => "apple-m4",
        _ => Cpu::UNKNOWN_CORE,
    };
    let has = |name| sysctl(name) != 0;
    let features = offered([
        (Neon, true),
        (Fp16, has(c"hw.optional.arm.FEAT_FP16") || has(c"hw.optional.neon_fp16")),
        // macOS 11 has no name for it, but every chip that it runs on has it.
        (Dotprod, has(c"hw.optional.arm.FEAT_DotProd") || core != Cpu::UNKNOWN_CORE),
        (I8mm, has(c"hw.optional.arm.FEAT_I8MM")),
        (Bf16, has(c"hw.optional.arm.FEAT_BF16")),
        (Sme, has(c"hw.optional.arm.FEAT_SME")),
        (Sme2, has(c"hw.optional.arm.FEAT_SME2")),
        // Nothing reports AMX. The known chips all have it, but do not pass it to virtual machines.
        (AppleAmx, core != Cpu::UNKNOWN_CORE && !has(c"kern.hv_vmm_present")),
    ]);
    // Level 0 is the performance cores; the plain names describe the efficiency cores, if there are any.
    let size = |performance, plain| sysctl(performance).max(sysctl(plain)) as usize;
    let l1 = size(c"hw.perflevel0.l1dcachesize", c"hw.l1dcachesize");
    let l2 = size(c"hw.perflevel0.l2cachesize", c"hw.l2cachesize");
    let sharing = Sharing { l2: sysctl(c"hw.perflevel0.cpusperl2") as usize, l3: 1 };
    described(core, features, (Caches { l1, l2, l3: 0 }, sharing))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn m4(virtual_machine: bool) -> Cpu {
        describe(|name| match name.to_str().unwrap() {
            "hw.cpufamily" => 0x6f51_29ac,
            "kern.hv_vmm_present" => virtual_machine.into(),
            "hw.perflevel0.l1dcachesize" => 128 << 10,
            "hw.perflevel0.l2cachesize" => 16 << 20,
            "hw.perflevel0.cpusperl2" => 4,
            "hw.l1dcachesize" => 64 << 10,
            name => name.starts_with("hw.optional.arm.FEAT_").into(),
        })
    }

    #[test]
    #[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
    fn an_m4_has_sme_without_sve() {
        assert_eq!(m4(false), Cpu { streaming_bits: 0, ..Cpu::named("apple-m4").unwrap() });
    }

    #[test]
    fn a_virtual_machine_lacks_amx() {
        assert_eq!(m4(true).isa.with(AppleAmx), m4(false).isa);
        assert!(!m4(true).isa.contains(AppleAmx));
    }

    #[test]
    #[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
    fn an_m1_is_whole_on_a_system_that_predates_the_names_of_its_features() {
        let m1 = describe(|name| match name.to_str().unwrap() {
            "hw.cpufamily" => 0x1b58_8bb3,
            name => (name == "hw.optional.neon_fp16").into(),
        });
        assert_eq!(m1, Cpu::named("apple-m1").unwrap());
    }

    #[test]
    fn with_no_answers_there_is_still_neon() {
        assert_eq!(describe(|_| 0), Cpu::baseline(crate::isa::Arch::Aarch64));
    }
}
