//! The promise of the same bits, on data whose sums show any change of order.

use millstone::isa::Caches;
use millstone::{DataType, Engine};

use crate::support::case::{Api, Case, Kind, Op, Values};
use crate::support::matrix::Lay;
use crate::support::{FLOATS, Spawner, engines, float_kernels, sample};

/// Weights that are packed as panels and as rows, each with several segments.
const WEIGHTS: [(usize, usize); 2] = [(37, 4133), (3, 4133)];

fn layer(data: DataType, (m, k): (usize, usize), n: usize) -> Case {
    Case { data, alpha: 0.3, steps: vec![Op::Add(Kind::PerColumn), Op::Clamp(-9.5, 9.5)], ..Case::new(m, k, n) }
}

fn layers() -> impl Iterator<Item = (DataType, (usize, usize))> {
    FLOATS.into_iter().flat_map(|data| WEIGHTS.map(|weights| (data, weights)))
}

#[test]
fn threads_never_change_a_result() {
    let apis = [
        (Api::Packed, Lay::ROWS),
        (Api::Matmul, Lay::ROWS),
        (Api::Matmul, Lay::COLUMNS),
        (Api::Planned, Lay::SCATTERED),
    ];
    let shapes = [(70, 1100, 29), (700, 1100, 1), (3, 2100, 300)];
    for ((api, weights), (m, k, n)) in sample(apis.into_iter().flat_map(|api| shapes.map(|shape| (api, shape)))) {
        for engine in engines() {
            let case = Case { api, weights, ..layer(DataType::F32, (m, k), n) };
            let alone = case.run(engine, None, Values::INEXACT);
            for spawner in sample([7, 2, 3]).map(Spawner::new) {
                case.assert_same(&case.run(engine, Some(&spawner), Values::INEXACT), &alone, "with threads");
                assert!(spawner.most_used() > 1, "{case:?} is too small for threads");
            }
        }
    }
}

#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn a_token_does_not_depend_on_the_others_or_on_its_position() {
    const TOKENS: usize = 27;
    for (engine, (data, weights)) in
        sample(engines().iter().flat_map(|engine| layers().map(move |layer| (engine, layer))))
    {
        let all = layer(data, weights, TOKENS).run(engine, None, Values::INEXACT);
        for (first, n) in sample([(26, 1), (0, 1), (5, 2), (1, 3), (7, 4), (2, 5), (9, 7), (3, 13), (1, 16)]) {
            let shifted = |token, depth| (Values::INEXACT.activations)(first + token, depth);
            let (case, values) = (layer(data, weights, n), Values { activations: &shifted, ..Values::INEXACT });
            case.assert_same(&case.run(engine, None, values), &all[first * case.m..][..n * case.m], "among others");
        }
    }
}

#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn strides_and_cache_sizes_do_not_change_a_packed_result() {
    for (engine, (data, weights)) in
        sample(engines().iter().flat_map(|engine| layers().map(move |layer| (engine, layer))))
    {
        let plain = layer(data, weights, 5);
        let expected = plain.run(engine, None, Values::INEXACT);
        let cramped = Engine::new(engine.host().with_caches(Caches { l1: 1, l2: 1, l3: 1 })).unwrap();
        let case = Case { weights: Lay::COLUMNS, activations: Lay::COLUMNS, output: Lay::SCATTERED, ..plain };
        case.assert_same(&case.run(&cramped, None, Values::INEXACT), &expected, "in small caches");
    }
}

/// FNV-1a over whole words.
pub fn checksum(results: &[f64]) -> u64 {
    results.iter().fold(0xcbf2_9ce4_8422_2325, |sum, value| {
        // Adding zero makes both zeros one. The rotation lets high bits reach low ones.
        (sum ^ (value + 0.0).to_bits()).wrapping_mul(0x100_0000_01b3).rotate_left(23)
    })
}

/// Every CPU must get these. A change to them changes users' results, and so is a breaking one.
#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn packed_results_are_the_same_on_every_cpu() {
    // For each of `layers`: with fused multiply-add, and without.
    const PINNED: [[u64; 2]; 4] = [
        [0xcff6_ab98_7686_49dc, 0xd958_3985_75f7_5d66],
        [0xce0c_22bd_67d7_9e6c, 0xf2e9_3428_3e3a_21e4],
        [0x4c5b_aa8f_c572_d1dc, 0x7ffd_d35b_6854_dc37],
        [0x96d5_def3_9638_e4ad, 0xfd06_f00b_797d_df04],
    ];
    let mut wrong = vec![];
    for ((data, weights), [fused, unfused]) in layers().zip(PINNED) {
        let case = layer(data, weights, 3);
        let forced: Vec<_> = float_kernels().filter(|forced| case.kernel(&forced.engine) == forced.kernel).collect();
        assert!(!forced.is_empty());
        for engine in engines().iter().chain(sample(&forced).map(|forced| &forced.engine)) {
            let (kernel, found) = (case.kernel(engine), checksum(&case.run(engine, None, Values::INEXACT)));
            if found != if kernel.fused { fused } else { unfused } {
                wrong.push(format!("{} gives {found:#018x} on {weights:?}", kernel.name));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
