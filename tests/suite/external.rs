//! Another crate's rows, with shapes that no vector has: the driver serves them, and `selftest` judges them.

use std::sync::LazyLock;

use millstone::dispatch::Reason;
use millstone::inventory::{
    Entry, Extraction, Extractor, ExtractorSpec, Form, Inventory, Job, Kernel, KernelSpec, Layout, Operation, Order,
    Pass, Proof, Routine, RoutineSpec, Row, Rows, Summation, Tile, TileEntry,
};
use millstone::isa::{Caches, Host, IsaSet};
use millstone::selftest::{self, Cause};
use millstone::{DataType, Engine, Format};
use proptest::prelude::*;

use crate::support::case::{Api, Case};
use crate::support::matrix::{Lay, places};
use crate::support::{Spawner, cases};

const WIDTH: usize = 5;
const PANELS: Layout = Layout { format: Format::F32, order: Order::Panels(WIDTH as u16) };

// What a row gets wrong.
const SOUND: u8 = 0;
const NEVER_ACCUMULATES: u8 = 1;
const DROPS_ONE_EDGE: u8 = 2;
const PADS_WITH_ONES: u8 = 3;

/// A scalar kernel that copes with any job, and aborts on one that its tile does not promise.
unsafe extern "C" fn kernel<const FEATURES: usize, const FLAW: u8>(
    job: &Job,
    weights: *const u8,
    activations: *const u8,
    sums: *mut u8,
) {
    assert!(job.depth > 0 && job.features > 0 && job.tokens > 0, "{job:?}");
    assert!(job.features.is_multiple_of(FEATURES) || job.features < FEATURES, "{job:?}");
    for (token, feature) in places(job.tokens, job.features) {
        let depth = job.depth - usize::from(FLAW == DROPS_ONE_EDGE && (job.features, job.tokens) == (2, 2));
        // SAFETY: the token, the feature and the depths are within the job.
        unsafe {
            let w = weights.offset((feature / WIDTH) as isize * job.weight_stride).cast::<f32>().add(feature % WIDTH);
            let x = activations.offset(token as isize * job.activation_stride).cast::<f32>();
            let y = sums.offset(token as isize * job.sum_stride).cast::<f32>().add(feature);
            let sum = (0..depth).fold(0.0, |sum, p| sum + *w.add(p * WIDTH) * *x.add(p));
            *y = if job.accumulate && FLAW != NEVER_ACCUMULATES { *y + sum } else { sum };
        }
    }
}

const fn spec(name: &'static str, features: usize, tokens: usize) -> KernelSpec {
    KernelSpec {
        name,
        needs: IsaSet::EMPTY,
        proof: Proof::Hardware,
        packing: PANELS,
        activations: Form::F32,
        accumulator: DataType::F32,
        tile: Tile { features, tokens },
        lanes: 1,
        boost: 1,
        summation: Summation::Chain,
        takes_bias: false,
        fused: false,
    }
}

const fn row<const FEATURES: usize, const TOKENS: usize, const FLAW: u8>(name: &'static str, fused: bool) -> Kernel {
    let entry: TileEntry = |tile| {
        assert!((1..=FEATURES).contains(&tile.features) && (1..=TOKENS).contains(&tile.tokens), "{tile}");
        kernel::<FEATURES, FLAW>
    };
    // SAFETY: it stays within its job. The flaws only give wrong values.
    unsafe { Row::new(KernelSpec { fused, ..spec(name, FEATURES, TOKENS) }, Some(entry)) }
}

unsafe extern "C" fn pack<const FLAW: u8>(job: &Extraction, source: *const u8, _: *const u8, panels: *mut u8) {
    let padding = if FLAW == PADS_WITH_ONES { 1.0 } else { 0.0 };
    for (feature, depth) in places(job.features.next_multiple_of(WIDTH), job.depth) {
        // SAFETY: only the job's features are read, and only their panels are written.
        unsafe {
            let target = panels.cast::<f32>().add((feature / WIDTH * job.depth + depth) * WIDTH + feature % WIDTH);
            *target = if feature < job.features {
                *source.offset(job.strides.offset(feature, depth)).cast()
            } else {
                padding
            };
        }
    }
}

const fn packer(name: &'static str, order: Order, entry: Entry<Extraction>) -> Extractor {
    let from = Layout { order, ..PANELS };
    let spec = ExtractorSpec { name, needs: IsaSet::EMPTY, proof: Proof::Hardware, from, to: PANELS, break_even: 1 };
    // SAFETY: `pack` reads any strides, and writes panels of this width.
    unsafe { Row::new(spec, Some(entry)) }
}

/// Rows have no extractor, so the library packs them itself.
const ODD: Rows = Rows {
    kernels: &[
        row::<15, 1, SOUND>("odd_15x1", false),
        row::<5, 3, SOUND>("odd_5x3", false),
        row::<10, 7, SOUND>("odd_10x7", false),
    ],
    extractors: &[
        packer("odd_pack_scattered", Order::Scattered, pack::<SOUND>),
        packer("odd_pack_columns", Order::Columns, pack::<SOUND>),
    ],
    ..Rows::NONE
};

/// With only the portable kernels as rivals, a boost of 1 wins. Small caches make for many blocks.
fn engine_with(groups: &[Rows]) -> Engine {
    let inventory = groups.iter().try_fold(Inventory::builtin(), |inventory, &rows| inventory.with(rows)).unwrap();
    let host = Host::detect().edited("=generic").unwrap().with_caches(Caches { l1: 1, l2: 1, l3: 1 });
    Engine::with_inventory(inventory, host).unwrap()
}

static ENGINE: LazyLock<Engine> = LazyLock::new(|| engine_with(&[ODD]));

#[test]
fn odd_rows_pass_selftest() {
    ODD.kernels.iter().for_each(|kernel| assert!(selftest::check_kernel(&ENGINE, kernel).unwrap() > 0));
    ODD.extractors.iter().for_each(|extractor| assert!(selftest::check_extractor(&ENGINE, extractor).unwrap() > 0));
}

#[test]
fn odd_rows_are_chosen_by_the_general_rules() {
    assert!(ENGINE.dispatcher().packings(Format::F32).contains(&PANELS));
    assert_eq!(Case::new(30, 9, 1).kernel(&ENGINE).name, "odd_15x1");
    assert_eq!(Case::new(30, 9, 70).kernel(&ENGINE).packing, PANELS);
    assert_eq!(
        Case { api: Api::Matmul, weights: Lay::SCATTERED, ..Case::new(30, 9, 70) }.kernel(&ENGINE).packing,
        PANELS
    );
}

proptest! {
    #![proptest_config(cases(400))]

    #[test]
    fn the_driver_serves_odd_tiles(
        case in Case::any(prop_oneof![9 => (0..50usize, 0..20usize, 0..20usize), 1 => (5..70usize, 900..1200usize, 1..16usize)]),
        kernel in prop::sample::select(ODD.kernels),
    ) {
        Case { data: DataType::F32, ..case }.check(&ENGINE.forcing(kernel.name).unwrap(), Some(&Spawner::new(3)));
    }
}

unsafe extern "C" fn do_nothing(_: &Pass, _: *const u8, _: *const u8, _: *mut u8) {}

const IDLE: Routine = {
    let spec = RoutineSpec {
        name: "idle",
        needs: IsaSet::EMPTY,
        proof: Proof::Unproven,
        operation: Operation::Add,
        data: DataType::F32,
    };
    // SAFETY: it touches nothing, and an unproven routine is never dispatched.
    unsafe { Row::new(spec, Some(millstone::inventory::RoutineEntry::pass(do_nothing))) }
};

#[test]
fn selftest_catches_flawed_rows() {
    const FLAWED: Rows = Rows {
        kernels: &[
            row::<5, 3, NEVER_ACCUMULATES>("forgetful", false),
            row::<5, 3, DROPS_ONE_EDGE>("ragged", false),
            row::<5, 3, SOUND>("not_really_fused", true),
        ],
        extractors: &[packer("untidy", Order::Rows, pack::<PADS_WITH_ONES>)],
        routines: &[IDLE],
        tiers: &[],
    };
    let engine = engine_with(&[ODD, Rows { kernels: FLAWED.kernels, ..Rows::NONE }]);
    for kernel in FLAWED.kernels {
        let failure = selftest::check_kernel(&engine, kernel).unwrap_err();
        assert!(matches!(failure.cause, Cause::Wrong { at: Some(_), .. }), "{failure}");
        assert!(failure.to_string().starts_with(&format!("`{}` is wrong at m = ", kernel.name)), "{failure}");
    }
    let failure = selftest::check_extractor(&engine, &FLAWED.extractors[0]).unwrap_err();
    assert_eq!(failure.to_string(), "`untidy` is wrong at m = 1, k = 1: row 0, column 1 is 1.0, not 0.0");
    let failure = selftest::check_routine(&engine, &FLAWED.routines[0]).unwrap_err();
    assert!(matches!(failure.cause, Cause::Wrong { at: Some((0, 0)), .. }), "{failure}");
}

#[test]
fn selftest_never_passes_a_row_that_it_did_not_run() {
    let inventory = ENGINE.dispatcher().inventory();
    for kernel in inventory.kernels().filter(|kernel| !kernel.needs.is_empty()) {
        assert!(matches!(selftest::check_kernel(&ENGINE, kernel).unwrap_err().cause, Cause::NotRunnable(_)));
    }
    // Alone on its panels, with no GEMV and no extractor, a kernel cannot be reached.
    let lonely = engine_with(&[Rows { kernels: &ODD.kernels[1..2], ..Rows::NONE }]);
    let failure = selftest::check_kernel(&lonely, &ODD.kernels[1]).unwrap_err();
    assert!(matches!(failure.cause, Cause::NotChosen(Reason::IncompletePacking)), "{failure}");
}
