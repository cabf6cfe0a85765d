//! Rows like the built-in ones, whose code notes each job before it calls the real code.

use std::sync::LazyLock;

use millstone::Engine;
use millstone::inventory::{Entry, Extraction, Extractor, Inventory, Job, Kernel, Row, Rows, Spec, Tile, TileEntry};

use super::trace::{Event, note};
use crate::support;

static KERNELS: LazyLock<Vec<&Kernel>> = LazyLock::new(|| runnable(Inventory::builtin().kernels()));
static EXTRACTORS: LazyLock<Vec<&Extractor>> = LazyLock::new(|| runnable(Inventory::builtin().extractors()));

fn runnable<S: Spec>(rows: impl Iterator<Item = &'static Row<S>>) -> Vec<&'static Row<S>> {
    rows.filter(|row| support::engine().dispatcher().check_runnable(row).is_ok()).collect()
}

/// A generic function for each index under 512, which it is given as two digits.
macro_rules! indexed {
    ($function:ident) => {
        indexed!(@rows $function; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31)
    };
    (@rows $function:ident; $($high:literal)*) => {
        [$(indexed!(@row $function, $high; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)),*].as_flattened()
    };
    (@row $function:ident, $high:literal; $($low:literal)*) => {
        [$($function::<$high, $low> as _),*]
    };
}

fn tiles<const HIGH: usize, const LOW: usize>(_: Tile) -> Entry<Job> {
    kernel::<HIGH, LOW>
}

unsafe extern "C" fn kernel<const HIGH: usize, const LOW: usize>(job: &Job, w: *const u8, x: *const u8, y: *mut u8) {
    // SAFETY: the real kernel has the spy's contract.
    unsafe { noted_kernel(16 * HIGH + LOW, job)(job, w, x, y) }
}

unsafe extern "C" fn extractor<const HIGH: usize, const LOW: usize>(
    job: &Extraction,
    source: *const u8,
    unused: *const u8,
    panels: *mut u8,
) {
    // SAFETY: the real extractor has the spy's contract.
    unsafe { noted_extractor(16 * HIGH + LOW, job)(job, source, unused, panels) }
}

/// A job does not say how tall its tiles are, but any height that divides its tokens serves.
#[inline(never)]
fn noted_kernel(index: usize, job: &Job) -> Entry<Job> {
    let real = KERNELS[index];
    note(Event::Kernel { name: real.name, features: job.features, depths: job.depth, tokens: job.tokens });
    let tokens = (1..=real.tile.tokens).rfind(|&height| job.tokens.is_multiple_of(height)).unwrap();
    real.entry().unwrap()(Tile { features: job.features.min(real.tile.features), tokens })
}

#[inline(never)]
fn noted_extractor(index: usize, job: &Extraction) -> Entry<Extraction> {
    let real = EXTRACTORS[index];
    note(Event::Extractor { name: real.name, features: job.features, depths: job.depth });
    real.entry().unwrap()
}

fn spies<S: Spec + Copy>(real: &[&'static Row<S>], entries: &[S::Entry]) -> &'static [Row<S>] {
    assert!(real.len() <= entries.len(), "{} rows need more spies", real.len());
    // SAFETY: each entry hands its job on to the real row of the same index.
    Vec::from_iter(real.iter().zip(entries).map(|(&row, &entry)| unsafe { Row::new(**row, Some(entry)) })).leak()
}

/// An engine of spies for each of the host's ISA levels.
pub fn engines() -> &'static [Engine] {
    static ENGINES: LazyLock<Vec<Engine>> = LazyLock::new(|| {
        let (kernels, extractors): (&[TileEntry], &[Entry<Extraction>]) = (indexed!(tiles), indexed!(extractor));
        let rows = Rows {
            kernels: spies(&KERNELS, kernels),
            extractors: spies(&EXTRACTORS, extractors),
            routines: Vec::from_iter(Inventory::builtin().routines().copied()).leak(),
            tiers: Vec::from_iter(Inventory::builtin().tiers().copied()).leak(),
        };
        let inventory = Inventory::default().with(rows).unwrap();
        let spying = |engine: &Engine| Engine::with_inventory(inventory.clone(), *engine.host()).unwrap();
        support::engines().iter().map(spying).collect()
    });
    &ENGINES
}
