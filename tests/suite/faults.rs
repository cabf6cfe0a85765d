//! Faults that users of other kernel libraries have met, each on every runnable kernel.

use millstone::isa::Arch;

use crate::support::case::{Api, Case, Kind, Op, Values};
use crate::support::matrix::{Lay, Place, places};
use crate::support::{FLOATS, Forced, effort, engine, engines, float_kernels, sample, sample_at_least};

const NAN: f64 = f64::NAN;

/// Runs every kernel on a whole tile and an edge, for one token and for several, and asserts each output.
#[track_caller]
fn assert_on_every_kernel(
    k: usize,
    edit: impl Fn(Case) -> Case,
    values: Values,
    expected: impl Fn(usize, usize) -> f64,
) {
    assert_on(float_kernels(), k, edit, values, expected);
}

#[track_caller]
fn assert_on(
    kernels: impl IntoIterator<Item = Forced>,
    k: usize,
    edit: impl Fn(Case) -> Case,
    values: Values,
    expected: impl Fn(usize, usize) -> f64,
) {
    for forced in kernels {
        let tile = forced.kernel.tile;
        for n in [1, tile.tokens + 1] {
            let case = edit(forced.case(tile.features + 5, k, n));
            // One scattered row of output may be computed as a column.
            let may_miss = k == 0 || n == 1 && case.output.step != 1;
            assert!(may_miss || case.kernel(&forced.engine) == forced.kernel, "{case:?} misses {}", forced.kernel.name);
            let expected: Vec<_> = places(case.n, case.m).map(|(token, feature)| expected(token, feature)).collect();
            case.assert_same(&case.run(&forced.engine, None, values), &expected, forced.kernel.name);
        }
    }
}

#[test]
fn beta_zero_does_not_read_the_output() {
    let values = Values { output: &|_, _| NAN, ..Values::ONES };
    assert_on_every_kernel(3, |case| case, values, |_, _| 3.0);
    assert_on_every_kernel(3, |case| Case { alpha: 2.0, output: Lay::SCATTERED, ..case }, values, |_, _| 6.0);
}

#[test]
fn alpha_zero_does_not_read_the_inputs() {
    let values = Values { activations: &|_, _| NAN, weights: &|_, _| NAN, ..Values::ONES };
    assert_on_every_kernel(3, |case| Case { alpha: 0.0, beta: 2.0, ..case }, values, |_, _| 2.0);
}

#[test]
fn no_depth_gives_zero_and_still_runs_the_epilogue() {
    let values = Values { output: &|_, _| NAN, operands: &|_, _| 2.0, ..Values::ONES };
    assert_on_every_kernel(0, |case| case, values, |_, _| 0.0);
    let with_bias = |case| Case { steps: vec![Op::Add(Kind::PerColumn), Op::Relu], ..case };
    assert_on_every_kernel(0, with_bias, values, |_, _| 2.0);
}

#[test]
fn an_empty_output_succeeds_and_touches_nothing() {
    for forced in float_kernels() {
        for (m, n) in [(0, 1), (0, 9), (9, 0), (0, 0)] {
            // The output's address is on the guard page itself.
            let steps = vec![Op::Add(Kind::PerColumn)];
            let case = Case { place: Place::BeforeGuard, beta: 1.0, steps, ..forced.case(m, 3, n) };
            assert_eq!(case.run(&forced.engine, None, Values::ONES), []);
        }
    }
}

#[test]
fn zeros_are_not_skipped() {
    // The first depth is in the vector body and the last in the tail. Odd rows stay finite.
    for (depth, special) in [(0, f64::INFINITY), (0, NAN), (34, f64::NEG_INFINITY), (34, NAN)] {
        let spiked = |row: usize, col| if row.is_multiple_of(2) && col == depth { special } else { 1.0 };
        let spoilt = |row: usize| if row.is_multiple_of(2) { NAN } else { 0.0 };
        let values = Values { weights: &spiked, activations: &|_, _| 0.0, ..Values::ONES };
        assert_on_every_kernel(35, |case| case, values, |_, feature| spoilt(feature));
        let values = Values { weights: &|_, _| 0.0, activations: &spiked, ..Values::ONES };
        assert_on_every_kernel(35, |case| case, values, |token, _| spoilt(token));
    }
}

#[test]
fn nan_stays_in_its_token_and_its_call() {
    let staged = |case| Case { activations: Lay::SCATTERED, output: Lay::SCATTERED, ..case };
    let values = Values { activations: &|token, _| if token == 0 { 1.0 } else { NAN }, ..Values::ONES };
    let expected = |token, _| if token == 0 { 33.0 } else { NAN };
    assert_on_every_kernel(33, |case| case, values, expected);
    assert_on_every_kernel(33, staged, values, expected);
}

#[test]
fn nan_survives_clamps() {
    let values = Values { weights: &|feature, _| if feature % 2 == 0 { NAN } else { -1.0 }, ..Values::ONES };
    let clamped = |case| Case { steps: vec![Op::Relu, Op::Clamp(1.0, 2.0)], ..case };
    assert_on_every_kernel(3, clamped, values, |_, feature| if feature % 2 == 0 { NAN } else { 1.0 });
}

#[test]
fn denormals_are_flushed_only_by_32_bit_neon() {
    let tiny = f64::from(f32::from_bits(1));
    for forced in float_kernels() {
        let sum = if forced.kernel.needs.arch() == Some(Arch::Arm) { 0.0 } else { 3.0 * tiny };
        assert_on([forced], 3, |case| case, Values { weights: &|_, _| tiny, ..Values::ONES }, |_, _| sum);
    }
}

#[test]
fn what_an_earlier_call_left_in_scratch_does_not_matter() {
    for forced in float_kernels() {
        for (junk, n) in [(NAN, 1), (1e-40, 7), (NAN, 7)] {
            let staged = |case| Case { activations: Lay::SCATTERED, output: Lay::SCATTERED, ..case };
            let extracted = |case| Case { api: Api::Matmul, weights: Lay::SCATTERED, ..staged(case) };
            let dirt = Values { weights: &|_, _| junk, activations: &|_, _| junk, ..Values::ONES };
            for clean in [staged(forced.case(13, 33, n)), extracted(forced.case(13, 33, n))] {
                extracted(forced.case(32, 40, 8)).run(engine(), None, dirt);
                clean.check(&forced.engine, None);
            }
        }
    }
}

#[test]
fn the_epilogue_never_sees_a_partial_sum() {
    let values = Values { weights: &|_, depth| if depth < 4096 { -1.0 } else { 1.0 }, ..Values::ONES };
    for forced in sample(float_kernels()) {
        for n in [1, 2] {
            let case = Case { steps: vec![Op::Add(Kind::PerColumn), Op::Relu], ..forced.case(9, 8192, n) };
            assert_eq!(case.run(&forced.engine, None, values), vec![1.0; 9 * n], "{}", forced.kernel.name);
        }
    }
}

#[test]
fn no_padding_is_asked_of_the_caller() {
    for forced in float_kernels() {
        for (m, n) in [1, 7, 9].into_iter().flat_map(|m| [(m, 1), (m, 3)]) {
            forced.case(m, 5, n).check(&forced.engine, None);
        }
    }
    const VOCABULARY: usize = 151_669;
    for forced in sample(float_kernels()) {
        for n in if effort() < 50 { 1..2 } else { 1..3 } {
            forced.case(VOCABULARY, 2, n).check(&forced.engine, None);
        }
    }
}

#[test]
fn operands_may_lie_flush_against_guard_pages() {
    let steps =
        [Op::Add(Kind::PerColumn), Op::Mul(Kind::PerRow), Op::Add(Kind::Matrix(Lay::ROWS)), Op::Mul(Kind::PerColumn)];
    let sweep = float_kernels().collect::<Vec<_>>();
    // For some kernels an emulator is the only check of their masks, so it keeps more of this sweep.
    for (forced, size) in sample_at_least(25, sweep.iter().flat_map(|forced| (1..=33).map(move |size| (forced, size))))
    {
        // Each of m, k and n takes every size.
        for (m, k, n) in [(size, 34 - size, 1), (size, 1 + size * 7 % 33, 1 + size * 5 % 33)] {
            for place in [Place::AfterGuard, Place::BeforeGuard] {
                let tight = Case { place, ..forced.case(m, k, n) };
                tight.check(&forced.engine, None);
                let [weights, activations, output] =
                    [tight.weights, tight.activations, tight.output].map(|lay| lay.gapped(67));
                Case { weights, activations, output, steps: steps.to_vec(), ..tight }.check(&forced.engine, None);
            }
        }
    }
}

#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn copies_and_extractors_stay_within_guard_pages() {
    let lays = [Lay::ROWS, Lay::COLUMNS, Lay::SCATTERED];
    let sweep = (1..=33).flat_map(|size| lays.into_iter().flat_map(move |lay| FLOATS.map(|data| (size, lay, data))));
    for (size, weights, data) in sample(sweep) {
        for (place, api) in [Place::AfterGuard, Place::BeforeGuard]
            .into_iter()
            .flat_map(|place| [(place, Api::Packed), (place, Api::Matmul)])
        {
            let (activations, output) = (Lay::COLUMNS, if api == Api::Packed { Lay::COLUMNS } else { Lay::ROWS });
            let case = Case {
                data,
                api,
                weights,
                activations,
                output,
                place,
                ..Case::new(size, 1 + size * 7 % 33, 34 - size)
            };
            engines().iter().for_each(|engine| case.check(engine, None));
        }
    }
}

#[test]
fn reversed_and_broadcast_strides_read_as_their_views() {
    for forced in float_kernels() {
        for (step, direction, n) in
            [(1, -1), (-1, 1), (-1, -1), (1, 0), (0, 1)].into_iter().flat_map(|(s, d)| [(s, d, 1), (s, d, 7)])
        {
            let (case, restride) = (forced.case(21, 19, n), |lay| Lay { step, direction, gap: 1, ..lay });
            Case { weights: restride(case.weights), ..case.clone() }.check(&forced.engine, None);
            Case { activations: restride(case.activations), ..case }.check(&forced.engine, None);
        }
    }
}
