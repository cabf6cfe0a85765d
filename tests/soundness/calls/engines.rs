//! Engines that safe code can put together: at each ISA level, with rows left out, and under a tier that raves.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::LazyLock;

use millstone::dispatch::{Dispatcher, Query};
use millstone::inventory::{Inventory, Rows, Tier};
use millstone::isa::{Caches, Cpu, Host};
use millstone::{Engine, Executor, Scratch};

use super::{Dice, noise};

/// Names any kernel that the whole inventory would find suitable, which a part of it may lack or be unable to feed.
fn rave(_: &Cpu, query: &Query) -> Option<&'static str> {
    static WHOLE: LazyLock<Dispatcher> = LazyLock::new(|| Engine::new(Host::detect()).unwrap().dispatcher().clone());
    let ways: Vec<_> = WHOLE.suitable(query).collect();
    let choice = BuildHasherDefault::<DefaultHasher>::default().hash_one(query) as usize;
    Some(ways[choice.checked_rem(ways.len())?].kernel.name)
}

const RAVING: Rows = Rows { tiers: &[Tier { name: "raving", precedence: 1, choose: rave }], ..Rows::NONE };

/// Two thirds of the kernels and extractors.
fn thinned(seed: u64) -> Inventory {
    fn some<T: Copy>(seed: u64, rows: impl Iterator<Item = &'static T>) -> &'static [T] {
        Vec::from_iter(rows.zip(noise(seed)).filter_map(|(&row, bits)| (bits >> 8 & 0xff > 85).then_some(row))).leak()
    }
    let whole = Inventory::builtin();
    let (kernels, extractors) = (some(seed, whole.kernels()), some(seed, whole.extractors()));
    let routines = Vec::from_iter(whole.routines().copied()).leak();
    Inventory::default().with(Rows { kernels, extractors, routines, ..RAVING }).unwrap()
}

static ENGINES: LazyLock<Vec<Engine>> = LazyLock::new(|| {
    let host = Host::detect();
    let cramped = host.with_caches(Caches { l1: 1, l2: 1, l3: 1 });
    let roomy = host.with_caches(Caches { l1: usize::MAX, l2: usize::MAX, l3: usize::MAX });
    let capped = ["=avx2", "=neon", "=x86_64", "=generic"].map(|cap| cramped.edited(cap).unwrap());
    let raving = || Inventory::builtin().with(RAVING).unwrap();
    let odd = [(raving(), cramped), (raving(), roomy), (thinned(1), host), (thinned(2), cramped)];
    let whole = [host, roomy].into_iter().chain(capped).map(|host| (Inventory::builtin(), host));
    whole.chain(odd).map(|(inventory, host)| Engine::with_inventory(inventory, host).unwrap()).collect()
});

/// Claims any number of threads, and then runs only the last, twice.
pub struct Braggart(usize);

impl Executor for Braggart {
    fn threads(&self) -> usize {
        self.0
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        [threads - 1, threads, threads - 1].into_iter().for_each(work);
    }
}

/// Where one call runs.
pub struct Place {
    pub engine: &'static Engine,
    pub executor: Braggart,
    pub scratch: Scratch,
}

impl Dice<'_> {
    pub fn engine(&mut self) -> &'static Engine {
        &ENGINES[self.below(ENGINES.len())]
    }

    pub fn place(&mut self) -> Place {
        Place { engine: self.engine(), executor: Braggart(self.up_to(4)), scratch: Scratch::new() }
    }
}

/// Any of the library's builders, set to run in a [`Place`].
macro_rules! placed {
    ($builder:expr, $place:ident) => {
        $builder.engine($place.engine).executor(&$place.executor).scratch(&mut $place.scratch)
    };
}
pub(super) use placed;
