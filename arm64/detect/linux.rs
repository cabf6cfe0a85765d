//! Linux and Android: features from the auxiliary vector, cores and caches from sysfs.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::{UNREPORTED, cores, described, offered};
use crate::isa::Feature::*;
use crate::isa::{Caches, Cpu, IsaSet, Sharing};

/// What the kernel says. Tests make this up.
trait Probe {
    /// `AT_HWCAP` and `AT_HWCAP2`: what every core has and the kernel has enabled.
    fn capabilities(&self) -> [u64; 2];
    /// The CPUs that this process may run on.
    fn allowed_cpus(&self) -> Vec<usize>;
    /// A file in a CPU's folder of sysfs.
    fn file(&self, cpu: usize, path: &str) -> Option<String>;
    /// The text of `/proc/cpuinfo`, which is slow to get on a large server.
    fn cpuinfo(&self) -> String;
    /// The MIDR of the core that is running. Asked only if the kernel emulates that instruction.
    fn own_midr(&self) -> u32;
}

#[cfg(all(feature = "std", target_arch = "aarch64", any(target_os = "linux", target_os = "android")))]
pub(super) fn native() -> Cpu {
    struct Native;

    impl Probe for Native {
        fn capabilities(&self) -> [u64; 2] {
            // SAFETY: any key may be asked for.
            let [first, second] = [libc::AT_HWCAP, libc::AT_HWCAP2].map(|key| unsafe { libc::getauxval(key) });
            // Android on the Exynos 9810 reports features that only its little cores have. `std` knows that chip.
            let overstates = cfg!(target_os = "android") && !std::arch::is_aarch64_feature_detected!("fp16");
            [if overstates { first & !(FP16 | DOTPROD) } else { first }, second]
        }

        fn allowed_cpus(&self) -> Vec<usize> {
            // SAFETY: zeros are an empty set, which a failed call leaves as it is. Every index is within its bits.
            unsafe {
                let mut set: libc::cpu_set_t = core::mem::zeroed();
                // The process's, since the thread that happens to ask first may be pinned to a little core.
                libc::sched_getaffinity(libc::getpid(), size_of_val(&set), &mut set);
                (0..8 * size_of_val(&set)).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
            }
        }

        fn file(&self, cpu: usize, path: &str) -> Option<String> {
            std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{path}")).ok()
        }

        fn cpuinfo(&self) -> String {
            std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default()
        }

        fn own_midr(&self) -> u32 {
            let midr: u64;
            // SAFETY: the caller has seen that the kernel answers this.
            unsafe { core::arch::asm!("mrs {}, midr_el1", out(reg) midr, options(nomem, nostack, preserves_flags)) };
            midr as u32
        }
    }

    describe(&Native)
}

// Bits of `AT_HWCAP`. With `CPUID`, programs may read identification registers.
const FP16: u64 = 0b11 << 9;
const CPUID: u64 = 1 << 11;
const DOTPROD: u64 = 1 << 20;

fn describe(probe: &impl Probe) -> Cpu {
    let capabilities = probe.capabilities();
    let allowed = probe.allowed_cpus();
    let (core, caches) = match cores::strongest(cores::sample(&allowed).map(|cpu| (cpu, listed_midr(probe, cpu)))) {
        Some((cpu, core)) => (core, caches(probe, cpu)),
        // Sysfs is hidden, or describes the host of an emulator, so its caches are not believed either.
        None => {
            let cpuinfo = probe.cpuinfo();
            let printed = cores::strongest(cores::sample(&allowed).map(|cpu| (cpu, printed_midr(&cpuinfo, cpu))));
            // The last resort, since this thread may happen to be on a little core.
            let own = || cores::strongest([(0, (capabilities[0] & CPUID != 0).then(|| probe.own_midr()))].into_iter());
            (printed.or_else(own).map_or(Cpu::UNKNOWN_CORE, |(_, core)| core), UNREPORTED)
        }
    };
    described(core, features(capabilities), caches)
}

fn features([first, second]: [u64; 2]) -> IsaSet {
    let has = |word: u64, bit: u32| word >> bit & 1 == 1;
    offered([
        (Neon, has(first, 1)),
        (Fp16, first & FP16 == FP16),
        (Dotprod, first & DOTPROD != 0),
        (Sve, has(first, 22)),
        (Sve2, has(second, 1)),
        (I8mm, has(second, 13)),
        (Bf16, has(second, 14)),
        (Sme, has(second, 23)),
        (Sme2, has(second, 37)),
    ])
}

fn listed_midr(probe: &impl Probe, cpu: usize) -> Option<u32> {
    let text = probe.file(cpu, "regs/identification/midr_el1")?;
    u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
}

/// The implementer and the part of a CPU's MIDR, from its paragraph of `/proc/cpuinfo`.
fn printed_midr(cpuinfo: &str, cpu: usize) -> Option<u32> {
    fn field<'a>(paragraph: &'a str, name: &str) -> Option<&'a str> {
        paragraph.lines().find_map(|line| Some(line.strip_prefix(name)?.trim_start().strip_prefix(':')?.trim()))
    }
    let paragraph =
        cpuinfo.split("\n\n").find(|text| field(text, "processor").is_some_and(|at| at.parse() == Ok(cpu)))?;
    let number = |name| u32::from_str_radix(field(paragraph, name)?.strip_prefix("0x")?, 16).ok();
    Some(number("CPU implementer")? << 24 | number("CPU part")? << 4)
}

fn caches(probe: &impl Probe, cpu: usize) -> (Caches, Sharing) {
    let (mut caches, mut sharers) = (Caches::default(), [0; 3]);
    for index in 0..4 {
        let field = |name| probe.file(cpu, &format!("cache/index{index}/{name}")).unwrap_or_default();
        let Some(kib) = field("size").trim().strip_suffix('K').and_then(|kib| kib.parse::<usize>().ok()) else {
            continue;
        };
        let (size, cpus) = match field("level").trim() {
            "1" if field("type").trim() != "Instruction" => (&mut caches.l1, &mut sharers[0]),
            "2" => (&mut caches.l2, &mut sharers[1]),
            "3" => (&mut caches.l3, &mut sharers[2]),
            _ => continue,
        };
        *size = kib.saturating_mul(1024);
        let digits = field("shared_cpu_map");
        *cpus = digits.bytes().filter_map(|digit| char::from(digit).to_digit(16)).map(u32::count_ones).sum();
    }
    // The CPUs that share an L1 cache are the hardware threads of one core.
    let [_, l2, l3] = sharers.map(|cpus: u32| (cpus / sharers[0].max(1)) as usize);
    (caches, Sharing { l2, l3 })
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;
    use core::ops::Range;

    use super::*;

    const A53: u32 = 0x410f_d034;
    const A72: u32 = 0x410f_d083;
    const NEON: u64 = 0b11;

    /// CPU number `n` has an L2 cache of `n + 1` MiB.
    #[derive(Default)]
    struct MadeUp<'a> {
        capabilities: [u64; 2],
        allowed: Range<usize>,
        listed: &'a [u32],
        printed: &'a [u32],
        own: Option<u32>,
        /// The masks of the CPUs that share the L1 and the L2 cache.
        maps: [&'a str; 2],
        reads: Cell<usize>,
    }

    impl Probe for MadeUp<'_> {
        fn capabilities(&self) -> [u64; 2] {
            self.capabilities
        }

        fn allowed_cpus(&self) -> Vec<usize> {
            self.allowed.clone().collect()
        }

        fn file(&self, cpu: usize, path: &str) -> Option<String> {
            self.reads.update(|reads| reads + 1);
            let text = match path {
                "regs/identification/midr_el1" => &format!("{:#018x}", self.listed.get(cpu)?),
                "cache/index0/level" | "cache/index1/level" => "1",
                "cache/index0/type" => "Data",
                "cache/index0/size" => "32K",
                "cache/index1/type" => "Instruction",
                "cache/index1/size" => "48K",
                "cache/index2/level" => "2",
                "cache/index2/size" => &format!("{}K", 1024 * (cpu + 1)),
                "cache/index0/shared_cpu_map" => self.maps[0],
                "cache/index2/shared_cpu_map" => self.maps[1],
                "cache/index3/size" => "nonsense",
                _ => return None,
            };
            Some(format!("{text}\n"))
        }

        fn cpuinfo(&self) -> String {
            let paragraph = |(cpu, midr): (usize, &u32)| {
                let (implementer, part) = (midr >> 24, midr >> 4 & 0xfff);
                format!("processor\t: {cpu}\nCPU implementer\t: {implementer:#x}\nCPU part\t: {part:#x}\n\n")
            };
            self.printed.iter().enumerate().map(paragraph).collect()
        }

        fn own_midr(&self) -> u32 {
            self.own.expect("this kernel lets the instruction fault")
        }
    }

    fn chip(listed: &[u32], allowed: Range<usize>) -> MadeUp<'_> {
        MadeUp { capabilities: [NEON, 0], allowed, listed, ..MadeUp::default() }
    }

    #[test]
    #[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
    fn each_capability_gives_its_feature() {
        let (n1, v1) = (NEON | 1 << 9 | 1 << 10 | 1 << 20, 1 << 13 | 1 << 14);
        for (name, capabilities) in [
            ("cortex-a53", [NEON, 0]),
            ("neoverse-n1", [n1, 0]),
            ("neoverse-v1", [n1 | 1 << 22, v1]),
            ("neoverse-v2", [n1 | 1 << 22, v1 | 1 << 1]),
        ] {
            assert_eq!(describe(&MadeUp { capabilities, ..MadeUp::default() }).isa, Cpu::named(name).unwrap().isa);
        }
    }

    #[test]
    fn sme_does_not_imply_sve() {
        let capabilities = [NEON, 1 << 1 | 1 << 23 | 1 << 37];
        let cpu = describe(&MadeUp { capabilities, ..MadeUp::default() });
        assert_eq!(cpu.isa, IsaSet::of(&[Aarch64, Neon, Sme, Sme2]));
    }

    #[test]
    fn the_strongest_allowed_core_names_the_chip_and_gives_its_caches() {
        let summary = |cpu: Cpu| (cpu.core, cpu.caches);
        assert_eq!(summary(describe(&chip(&[A53, A72, A53], 0..3))), ("cortex-a72", Caches::kib(32, 2048, 0)));
        assert_eq!(summary(describe(&chip(&[A53, A72, A53], 0..1))), ("cortex-a53", Caches::kib(32, 1024, 0)));
        assert_eq!(describe(&chip(&[0x410f_fff0, A53], 0..2)).core, Cpu::UNKNOWN_CORE);
    }

    #[test]
    fn counts_the_physical_cores_that_share_a_cache() {
        for (maps, l2) in [(["01", "0f"], 4), (["1,00000001", "3f,0000003f"], 6), (["", "3"], 2), (["?", "?"], 1)] {
            assert_eq!(describe(&MadeUp { maps, ..chip(&[A72], 0..1) }).sharing, Sharing { l2, l3: 1 }, "{maps:?}");
        }
    }

    #[test]
    fn little_cores_never_speak_for_hidden_ones() {
        assert_eq!(describe(&chip(&[A53], 0..2)).core, Cpu::UNKNOWN_CORE);
        for (allowed, core) in [(0..2, "cortex-a72"), (0..1, "cortex-a53")] {
            let on_little = MadeUp { capabilities: [NEON | CPUID, 0], own: Some(A53), ..chip(&[], allowed) };
            assert_eq!(describe(&MadeUp { printed: &[A53, A72], ..on_little }).core, core);
        }
    }

    #[test]
    #[cfg_attr(not(feature = "audit"), ignore = "needs the other CPUs")]
    fn an_emulators_host_is_not_believed() {
        let emulated = MadeUp { capabilities: [NEON | CPUID, 0], own: Some(A53), ..chip(&[], 0..2) };
        assert_eq!(describe(&emulated), Cpu::named("cortex-a53").unwrap());
    }

    #[test]
    fn with_nothing_to_read_the_core_is_unknown() {
        assert_eq!(describe(&chip(&[], 0..0)), Cpu::baseline(crate::isa::Arch::Aarch64));
    }

    #[test]
    fn a_large_server_takes_few_reads() {
        let server = chip(&[0x410f_d4f0; 384], 0..384);
        assert_eq!(describe(&server).core, "neoverse-v2");
        assert!(server.reads.get() <= 31);
    }
}
