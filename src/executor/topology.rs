//! How CPUs make up physical cores, which of those are performance cores, and which are near each other.

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::affinity::{self, MOST_CPUS};

/// The CPUs that a pool may use, and what the system says of them. Tests make this up.
///
/// Where a file is missing or garbled, a CPU counts as a performance core of its own.
pub(super) struct Topology<Read> {
    /// In ascending order, or empty if unknown.
    allowed: Vec<usize>,
    /// Gives the text of a file under Linux's `/sys/devices`.
    read: Read,
}

/// That of the calling thread.
pub(super) fn native() -> Topology<impl Fn(&str) -> Option<String>> {
    let read = |path: &str| std::fs::read_to_string(format!("/sys/devices/{path}")).ok();
    Topology { allowed: affinity::allowed(), read }
}

impl<Read: Fn(&str) -> Option<String>> Topology<Read> {
    /// The physical performance cores, if the system says. Efficiency cores count only if no others are allowed.
    pub fn performance_cores(&self) -> Option<usize> {
        if self.allowed.is_empty() {
            return sysctl(c"hw.perflevel0.physicalcpu").or_else(|| sysctl(c"hw.physicalcpu"));
        }
        let (efficient, cores) = (self.efficiency_cpus(), Vec::from_iter(self.cores()));
        let performance = cores.iter().filter(|core| !efficient.contains(&core[0])).count();
        Some(if performance == 0 { cores.len() } else { performance })
    }

    /// The most of so many threads that share a physical core, when they are spread over all the cores.
    pub fn threads_per_core(&self, threads: usize) -> usize {
        // Counting stops early, so that a small pool on a large server reads few files.
        let cores = match self.cores().take(threads).count() {
            0 => sysctl(c"hw.physicalcpu").unwrap_or(threads),
            cores => cores,
        };
        threads.div_ceil(cores)
    }

    /// The allowed CPUs in the order in which threads should take them: one of each performance core, one of each
    /// efficiency core, and then their SMT siblings. Each of those runs goes by NUMA node, and then by L3 cache.
    pub fn placement(&self) -> Vec<usize> {
        let (efficient, nodes) = (self.efficiency_cpus(), self.numa_nodes());
        let mut ranked = Vec::new();
        for core in self.cores() {
            let (is_efficient, l3) = (efficient.contains(&core[0]), self.l3_cache(core[0]));
            let node = nodes.iter().position(|node| node.contains(&core[0]));
            ranked.extend(core.iter().enumerate().map(|(sibling, &cpu)| ((sibling, is_efficient, node, l3), cpu)));
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(_, cpu)| cpu).collect()
    }

    /// The allowed CPUs of each physical core that has any. Each CPU is in just one, whatever the files say.
    fn cores(&self) -> impl Iterator<Item = Vec<usize>> {
        let mut left = self.allowed.clone();
        core::iter::from_fn(move || {
            let first = *left.first()?;
            let siblings = self.list(&format!("system/cpu/cpu{first}/topology/thread_siblings_list"));
            let siblings = siblings.filter(|siblings| siblings.contains(&first)).unwrap_or_default();
            Some(left.extract_if(.., |cpu| *cpu == first || siblings.contains(cpu)).collect())
        })
    }

    fn efficiency_cpus(&self) -> Vec<usize> {
        // Intel's hybrid CPUs have a performance monitoring unit for each kind of core.
        if let Some(performance) = self.list("cpu_core/cpus") {
            return self.allowed.iter().copied().filter(|cpu| !performance.contains(cpu)).collect();
        }
        self.list("cpu_atom/cpus").unwrap_or_else(|| self.lowest_capacity_tier())
    }

    /// The little cores of Arm's big.LITTLE, and none if all cores are nearly alike.
    fn lowest_capacity_tier(&self) -> Vec<usize> {
        let capacity = |cpu| (self.read)(&format!("system/cpu/cpu{cpu}/cpu_capacity"))?.trim().parse::<u16>().ok();
        // Tiers are those of the whole machine, or middle cores would be the lowest under a mask with no little ones.
        let cpus = self.list("system/cpu/present").unwrap_or_else(|| self.allowed.clone());
        let known = cpus.into_iter().filter_map(|cpu| Some((cpu, u32::from(capacity(cpu).filter(|&it| it > 0)?))));
        let capacities: BTreeMap<_, _> = known.collect();
        let (Some(&least), Some(&most)) = (capacities.values().min(), capacities.values().max()) else {
            return Vec::new();
        };
        // Cores of one kind differ a little in their top clock, so a tier is a range and not one value.
        let is_little = |capacity: u32| 4 * capacity <= 5 * least && 3 * capacity < 2 * most;
        capacities.iter().filter(|(_, capacity)| is_little(**capacity)).map(|(&cpu, _)| cpu).collect()
    }

    /// The CPUs of each.
    fn numa_nodes(&self) -> Vec<Vec<usize>> {
        let nodes = self.list("system/node/online").unwrap_or_default();
        nodes.iter().filter_map(|node| self.list(&format!("system/node/node{node}/cpulist"))).collect()
    }

    /// Names a CPU's L3 cache by the first CPU that shares it. Linux lists it after two L1 caches and the L2.
    fn l3_cache(&self, cpu: usize) -> Option<usize> {
        self.list(&format!("system/cpu/cpu{cpu}/cache/index3/shared_cpu_list"))?.first().copied()
    }

    /// The numbers in a file such as `0-3,8`, unless it is missing, empty or garbled.
    fn list(&self, path: &str) -> Option<Vec<usize>> {
        let mut numbers = Vec::new();
        for range in (self.read)(path)?.trim().split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
            if first > last || last >= MOST_CPUS {
                return None;
            }
            numbers.extend(first..=last);
        }
        Some(numbers)
    }
}

/// A positive count from Apple's `sysctl`. Its performance level 0 is the fastest cores.
#[cfg(target_vendor = "apple")]
fn sysctl(name: &core::ffi::CStr) -> Option<usize> {
    let (mut count, mut size) = (0u32, size_of::<u32>());
    // SAFETY: it writes at most `size` bytes.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut count).cast(), &mut size, core::ptr::null_mut(), 0) };
    (status == 0 && count > 0).then_some(count as usize)
}

#[cfg(not(target_vendor = "apple"))]
fn sysctl(_: &core::ffi::CStr) -> Option<usize> {
    None
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;
    use core::cell::Cell;

    use super::*;

    #[derive(Default)]
    struct Sysfs {
        files: BTreeMap<String, String>,
        reads: Cell<usize>,
    }

    impl Sysfs {
        fn with(mut self, path: &str, text: &str) -> Self {
            self.files.insert(path.into(), format!("{text}\n"));
            self
        }

        fn with_each(self, cpus: usize, path: &str, text: impl Fn(usize) -> String) -> Self {
            (0..cpus).fold(self, |sysfs, cpu| sysfs.with(&format!("system/cpu/cpu{cpu}/{path}"), &text(cpu)))
        }

        fn allowing(&self, cpus: impl IntoIterator<Item = usize>) -> Topology<impl Fn(&str) -> Option<String>> {
            let read = |path: &str| {
                self.reads.update(|reads| reads + 1);
                self.files.get(path).cloned()
            };
            Topology { allowed: cpus.into_iter().collect(), read }
        }
    }

    const SIBLINGS: &str = "topology/thread_siblings_list";

    /// Two sockets, each with two L3 caches of two cores. The sockets' CPUs alternate, and CPU `n + 8` is `n`'s sibling.
    fn server() -> Sysfs {
        let l3 = |cpu: usize| [0, 4, 8, 12].map(|step| (cpu % 4 + step).to_string()).join(",");
        (Sysfs::default().with("system/node/online", "0-2"))
            .with("system/node/node0/cpulist", "0,2,4,6,8,10,12,14")
            .with("system/node/node1/cpulist", "1,3,5,7,9,11,13,15")
            .with("system/node/node2/cpulist", "")
            .with_each(16, SIBLINGS, |cpu| format!("{},{}", cpu % 8, cpu % 8 + 8))
            .with_each(16, "cache/index3/shared_cpu_list", l3)
    }

    /// Four performance cores with SMT, and four efficiency cores.
    fn alder_lake() -> Sysfs {
        let siblings = |cpu: usize| if cpu < 8 { format!("{}-{}", cpu & !1, cpu | 1) } else { cpu.to_string() };
        Sysfs::default().with("cpu_core/cpus", "0-7").with("cpu_atom/cpus", "8-11").with_each(12, SIBLINGS, siblings)
    }

    fn arm(capacities: &[u32]) -> Sysfs {
        (Sysfs::default().with("system/cpu/present", &format!("0-{}", capacities.len() - 1)))
            .with_each(capacities.len(), SIBLINGS, |cpu| cpu.to_string())
            .with_each(capacities.len(), "cpu_capacity", |cpu| capacities[cpu].to_string())
    }

    const THREE_TIERS: &[u32] = &[160, 160, 160, 160, 498, 498, 1024, 1024];

    #[test]
    fn a_server_fills_one_cache_and_one_node_at_a_time_and_siblings_last() {
        let server = server();
        let topology = server.allowing(0..16);
        assert_eq!(topology.performance_cores(), Some(8));
        assert_eq!(topology.placement(), [0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15]);
        assert_eq!([1, 8, 9, 16].map(|threads| topology.threads_per_core(threads)), [1, 1, 2, 2]);
    }

    #[test]
    fn a_small_pool_reads_few_files() {
        let server = server();
        assert_eq!((server.allowing(0..16).threads_per_core(2), server.reads.get()), (1, 2));
    }

    #[test]
    fn intels_efficiency_cores_come_after_performance_cores_and_before_siblings() {
        for sysfs in [alder_lake(), alder_lake().with("cpu_core/cpus", "?"), alder_lake().with("cpu_atom/cpus", "")] {
            let topology = sysfs.allowing(0..12);
            assert_eq!(topology.performance_cores(), Some(4));
            assert_eq!(topology.placement(), [0, 2, 4, 6, 8, 9, 10, 11, 1, 3, 5, 7]);
        }
    }

    #[test]
    fn only_the_lowest_tier_of_capacity_is_left_out() {
        assert_eq!(arm(THREE_TIERS).allowing(0..8).placement(), [4, 5, 6, 7, 0, 1, 2, 3]);
        for (capacities, cores) in [
            (THREE_TIERS, 4),
            (&[414, 414, 414, 414, 1024, 1024], 2),
            (&[1024, 1024, 380, 380, 420, 420], 2),
            (&[379, 379, 923, 923, 923, 867, 867, 1024], 6),
            (&[1024, 1024, 1024, 1024], 4),
            (&[1024, 997, 1010, 765], 4),
        ] {
            assert_eq!(
                arm(capacities).allowing(0..capacities.len()).performance_cores(),
                Some(cores),
                "{capacities:?}"
            );
        }
    }

    #[test]
    fn a_narrow_mask_counts_the_best_cores_that_it_holds() {
        let (server, hybrid, phone) = (server(), alder_lake(), arm(THREE_TIERS));
        for (sysfs, allowed, cores, threads_per_core, placement) in [
            (&server, &[3, 11][..], 1, 2, &[3, 11][..]),
            (&server, &[9, 10, 12], 3, 1, &[12, 10, 9]),
            (&hybrid, &[8, 9, 10], 3, 1, &[8, 9, 10]),
            (&hybrid, &[1, 8, 9], 1, 1, &[1, 8, 9]),
            (&phone, &[0, 1], 2, 1, &[0, 1]),
            (&phone, &[4, 5, 6], 3, 1, &[4, 5, 6]),
            (&phone, &[2, 3, 4], 1, 1, &[4, 2, 3]),
        ] {
            let topology = sysfs.allowing(allowed.iter().copied());
            assert_eq!(topology.performance_cores(), Some(cores), "{allowed:?}");
            assert_eq!(topology.threads_per_core(allowed.len()), threads_per_core, "{allowed:?}");
            assert_eq!(topology.placement(), placement);
        }
    }

    #[test]
    fn with_missing_or_garbled_files_each_cpu_is_a_core() {
        let garbled =
            ["", "x", "-", "3-1", "0,,1", "0-", "-1", "0-4000000000", "99999999999999999999999", "\0"].map(|text| {
                let paths =
                    [server(), alder_lake(), arm(THREE_TIERS)].into_iter().flat_map(|sysfs| sysfs.files.into_keys());
                paths.fold(Sysfs::default(), |sysfs, path| sysfs.with(&path, text))
            });
        let siblings_of_others = Sysfs::default().with_each(4, SIBLINGS, |cpu| (cpu + 1).to_string());
        for sysfs in garbled.into_iter().chain([Sysfs::default(), siblings_of_others, arm(&[0, 0, 1024, 1024])]) {
            let topology = sysfs.allowing(0..4);
            assert_eq!((topology.performance_cores(), topology.threads_per_core(4)), (Some(4), 1));
            assert_eq!(topology.placement(), [0, 1, 2, 3]);
        }
    }

    #[test]
    #[cfg(not(target_vendor = "apple"))]
    fn with_no_mask_nothing_is_known() {
        let server = server();
        let topology = server.allowing([]);
        assert_eq!((topology.performance_cores(), topology.threads_per_core(4)), (None, 1));
        assert_eq!(topology.placement(), []);
    }
}
