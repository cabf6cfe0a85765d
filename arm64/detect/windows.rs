//! Windows: features and caches from system calls, cores from the registry.

use alloc::vec::Vec;

use super::{cores, described, offered};
use crate::isa::Feature::*;
use crate::isa::{Caches, Cpu, Sharing};

/// What the system says. Tests make this up.
trait Probe {
    /// `IsProcessorFeaturePresent`, which denies the features that it does not know.
    fn has(&self, feature: u32) -> bool;
    /// The CPUs that this process may run on, a bit each.
    fn allowed_cpus(&self) -> usize;
    fn midr(&self, cpu: usize) -> Option<u32>;
    /// The level, size and number of CPUs of each cache that holds this CPU's data.
    fn data_caches(&self, cpu: usize) -> Vec<(u8, usize, usize)>;
}

#[cfg(all(feature = "std", target_arch = "aarch64", windows))]
pub(super) fn native() -> Cpu {
    use core::ptr::null_mut;

    use windows_sys::Win32::System::Registry::{HKEY_LOCAL_MACHINE, RRF_RT_REG_QWORD, RegGetValueA};
    use windows_sys::Win32::System::SystemInformation::*;
    use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessAffinityMask, IsProcessorFeaturePresent};

    struct Native;

    impl Probe for Native {
        fn has(&self, feature: u32) -> bool {
            // SAFETY: any number may be asked about.
            unsafe { IsProcessorFeaturePresent(feature) != 0 }
        }

        fn allowed_cpus(&self) -> usize {
            let (mut process, mut system) = (0, 0);
            // SAFETY: it writes just the two masks.
            unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut process, &mut system) };
            // A process that spans groups of processors has no mask.
            process.max(1)
        }

        fn midr(&self, cpu: usize) -> Option<u32> {
            let key = alloc::format!("HARDWARE\\DESCRIPTION\\System\\CentralProcessor\\{cpu}\0");
            let (name, mut midr, mut size) = (c"CP 4000".as_ptr().cast(), 0u64, 8);
            let value = (&raw mut midr).cast();
            // SAFETY: both names end in a zero, and it writes at most `size` bytes.
            let status = unsafe {
                RegGetValueA(HKEY_LOCAL_MACHINE, key.as_ptr(), name, RRF_RT_REG_QWORD, null_mut(), value, &mut size)
            };
            (status == 0).then_some(midr as u32)
        }

        fn data_caches(&self, cpu: usize) -> Vec<(u8, usize, usize)> {
            type Record = SYSTEM_LOGICAL_PROCESSOR_INFORMATION;
            let mut bytes = 0;
            // SAFETY: the first call only gives the size, and the second writes no more. A failure leaves zeros, which
            // are records of no cache. The union is read as its tag says.
            unsafe {
                GetLogicalProcessorInformation(null_mut(), &mut bytes);
                let mut records = alloc::vec![Record::default(); (bytes as usize).div_ceil(size_of::<Record>())];
                GetLogicalProcessorInformation(records.as_mut_ptr(), &mut bytes);
                (records.iter())
                    .filter(|record| record.Relationship == RelationCache && record.ProcessorMask >> cpu & 1 == 1)
                    .map(|record| (record.Anonymous.Cache, record.ProcessorMask))
                    .filter(|(cache, _)| cache.Type != CacheInstruction)
                    .map(|(cache, cpus)| (cache.Level, cache.Size as usize, cpus.count_ones() as usize))
                    .collect()
            }
        }
    }

    describe(&Native)
}

fn describe(probe: &impl Probe) -> Cpu {
    // The numbers of the `PF_ARM_` constants. Older systems lack those of fp16, i8mm and bf16, but have their SVE forms.
    let any = |features: &[u32]| features.iter().any(|&feature| probe.has(feature));
    let features = offered([
        (Neon, true),
        (Dotprod, any(&[43])),
        (Sve, any(&[46])),
        (Sve2, any(&[47])),
        (I8mm, any(&[66, 57])),
        (Fp16, any(&[67, 46])),
        (Bf16, any(&[68, 52])),
        (Sme, any(&[70])),
        (Sme2, any(&[71])),
    ]);
    let mask = probe.allowed_cpus();
    let allowed: Vec<_> = (0..usize::BITS as usize).filter(|cpu| mask >> cpu & 1 == 1).collect();
    let listed = cores::sample(&allowed).map(|cpu| (cpu, probe.midr(cpu)));
    let (cpu, core) = cores::strongest(listed).unwrap_or((0, Cpu::UNKNOWN_CORE));
    let caches = probe.data_caches(cpu);
    let [l1, l2, l3] = [1, 2, 3].map(|level| caches.iter().find(|cache| cache.0 == level).copied().unwrap_or_default());
    // No Arm core that runs Windows has SMT, so CPUs are cores.
    described(core, features, (Caches { l1: l1.1, l2: l2.1, l3: l3.1 }, Sharing { l2: l2.2, l3: l3.2 }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four Cortex-A55 and four Cortex-A76, with these features.
    struct MadeUp(&'static [u32]);

    impl Probe for MadeUp {
        fn has(&self, feature: u32) -> bool {
            self.0.contains(&feature)
        }

        fn allowed_cpus(&self) -> usize {
            0xff
        }

        fn midr(&self, cpu: usize) -> Option<u32> {
            Some(if cpu < 4 { 0x517f_805e } else { 0x517f_804e })
        }

        fn data_caches(&self, cpu: usize) -> Vec<(u8, usize, usize)> {
            alloc::vec![(1, 64 << 10, 1), (2, if cpu < 4 { 128 << 10 } else { 512 << 10 }, 1), (3, 2 << 20, 8)]
        }
    }

    #[test]
    #[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
    fn reads_features_and_the_big_cores() {
        assert_eq!(describe(&MadeUp(&[43, 67])), Cpu::named("cortex-a76").unwrap());
    }

    #[test]
    #[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
    fn sve_forms_vouch_for_their_neon_forms() {
        assert_eq!(describe(&MadeUp(&[43, 46, 47, 52, 57])).isa, Cpu::named("neoverse-n2").unwrap().isa);
    }
}
