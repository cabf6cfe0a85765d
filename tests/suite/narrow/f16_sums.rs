//! Sums in `f16`: who gets them, and what they promise.

use millstone::DataType::{Bf16, F16, F32};
use millstone::dispatch::{Dispatcher, Query};
use millstone::inventory::{Inventory, Kernel, Role};
use millstone::isa::{Cpu, Feature};
use millstone::{Engine, Format, Grouped, MatMut, MatRef, PackedWeights, Precision, Projection, f16};

use crate::support::case::{Values, fraction};
use crate::support::layer::{Layer, forcing, weights};
use crate::support::matrix::{Lay, Place, Value, places};
use crate::support::{Spawner, engine, engines, report_skipped, sample};

/// A whole tile of any kernel, and an edge.
const M: usize = 67;

fn kernels() -> Vec<(&'static Kernel, Engine)> {
    let kernels = engine().dispatcher().runnable().filter(|kernel| kernel.narrowest_sums() == F16);
    let forced: Vec<_> = kernels.map(|kernel| (kernel, forcing(kernel))).collect();
    if forced.is_empty() {
        report_skipped("f16 sums, which this CPU lacks");
    }
    forced
}

fn layer(packed: &PackedWeights, n: usize) -> Layer {
    Layer { f16_sums: true, ..Layer::new(packed, n, Precision::Exact) }
}

fn uniform(weight: f32, k: usize) -> PackedWeights {
    PackedWeights::new(MatRef::row_major(&vec![f16::from_f32(weight); M * k], M, k).unwrap()).unwrap()
}

#[test]
fn only_callers_who_allow_them_get_them() {
    for cpu in Cpu::described() {
        let dispatcher = Dispatcher::new(Inventory::builtin(), cpu).with_unproven(true);
        // A matrix unit or long vectors may well beat them with wider sums.
        let has_them = cpu.isa.contains(Feature::Fp16) || cpu.isa.contains(Feature::Avx512Fp16);
        let has_better = cpu.isa.contains(Feature::Sme) || cpu.scalable_bits >= 512;
        for (&precision, n) in itertools::iproduct!(Precision::ALL, [1, 2, 512]) {
            let query = Query::new(Format::F16).precision(precision).m(4096).k(4096).n(n);
            assert!(dispatcher.suitable(&query).all(|way| way.kernel.narrowest_sums() == F32), "{cpu:?}: {query}");
            let kernel = dispatcher.choose(&query.allow_f16_sums(true)).unwrap().kernel;
            assert!(has_better || (kernel.narrowest_sums() == F16) == has_them, "{cpu:?}: {query}: {kernel:?}");
            assert!(n > 1 || kernel.role() == Role::Gemv);
            assert_eq!(query.allow_f16_sums(true).allow_f16_sums(false), query);
        }
    }
}

#[test]
fn every_cpu_serves_them_within_the_bound() {
    const K: usize = 1280;
    let (sample, packed) = weights(Format::F16, 19, K, 1);
    // Outliers, and a token whose products are all subnormal.
    let x = |token: usize, depth| {
        f64::from(fraction(5, token, depth) as f32 * [if depth % 301 == 7 { 64.0 } else { 1.0 }, 1e-6][token])
    };
    for engine in kernels().iter().map(|(_, engine)| engine).chain(engines()) {
        let found = layer(&packed, 2).run(engine, &packed, Values { activations: &x, ..Values::ONES });
        for ((token, feature), found) in places(2, 19).zip(found) {
            let terms = (0..K).map(|depth| (f64::from(sample.dequantized()[feature * K + depth]), x(token, depth)));
            let exact: f64 = terms.clone().map(|(w, x)| w * x).sum();
            let bound: f64 = terms.map(|(w, x)| (w * x).abs() / 15.0 + (1.0 + w.abs()) / 2f64.powi(24)).sum();
            assert!((found - exact).abs() <= bound, "{found} is not within {bound} of {exact}");
        }
    }
}

#[test]
fn the_usual_error_does_not_grow_with_the_depth() {
    for ((kernel, engine), k) in itertools::iproduct!(kernels(), [256, 4096]) {
        let (packed, n) = (weights(Format::F16, M, k, 2).1, 3);
        let [exact, found] = [false, true]
            .map(|f16_sums| Layer { f16_sums, ..layer(&packed, n) }.run(&engine, &packed, Values::INEXACT));
        let errors: f64 = exact.iter().zip(found).map(|(exact, found)| (exact - found).powi(2)).sum();
        let relative = (errors / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt();
        assert!((0.001..0.002).contains(&relative), "{kernel:?} at k = {k}: {relative}");
    }
}

#[test]
fn only_a_run_can_overflow_and_never_quietly() {
    for (kernel, engine) in kernels() {
        let sums = |weight, k, activations: Value| {
            let packed = uniform(weight, k);
            layer(&packed, 2).run(&engine, &packed, Values { activations, ..Values::ONES })
        };
        // One chain of f16 would stop at 2,048 ones, and could not hold the second sum at all.
        assert_eq!(sums(1.0, 4099, &|_, _| 1.0), [4099.0; 2 * M], "{kernel:?}");
        assert_eq!(sums(16.0, 301, &|_, _| 16.0), [77_056.0; 2 * M], "{kernel:?}");
        // The first token's true sum is 0 in one case, and 35,000 in the other. The second token is unharmed.
        let cancelling = |token, depth| [[256.0, -256.0][depth / 16], 1.0][token];
        for (weight, found) in [
            (256.0, sums(256.0, 32, &cancelling)),
            (0.5, sums(0.5, 32, &|token, depth| if token + depth == 0 { 7e4 } else { token as f64 })),
        ] {
            assert!(found[..M].iter().all(|sum| !sum.is_finite()), "{kernel:?}");
            assert_eq!(found[M..], [32.0 * weight; M], "{kernel:?}");
        }
    }
}

#[test]
fn any_activations_are_read_within_their_guard_pages() {
    let lays = [Lay::ROWS, Lay { direction: -1, ..Lay::ROWS.gapped(1) }, Lay::COLUMNS];
    for (kernel, engine) in kernels() {
        for (size, x, place) in
            sample(itertools::iproduct!(1..=33, [F16, F32, Bf16], [Place::BeforeGuard, Place::AfterGuard]))
        {
            let weights = weights(Format::F16, size + 15, 34 - size, size);
            let mut layer = layer(&weights.1, 1 + size % 7).types(x, [F32, F16][size / 2 % 2]);
            (layer.case.activations, layer.case.output, layer.case.place) =
                (lays[size % 3], Lay::ROWS.gapped(3), place);
            assert_eq!(layer.choice(&engine, &weights.1).kernel, kernel);
            layer.check(&engine, None, &weights, Values::INEXACT);
        }
    }
}

#[test]
fn threads_and_groups_change_no_bit() {
    const SIZES: (usize, usize, usize) = (130, 1100, 8);
    let ((m, k, n), spawner) = (SIZES, Spawner::new(2));
    let weights = weights(Format::F16, m, k, 3);
    let x: Vec<_> = places(n, k).map(|(token, depth)| (Values::INEXACT.activations)(token, depth) as f32).collect();
    for (_, engine) in sample(kernels()) {
        let (layer, mut y) = (layer(&weights.1, n), vec![0.0f32; n * m]);
        layer.check(&engine, Some(&spawner), &weights, Values::INEXACT);
        assert!(spawner.most_used() > 1);
        let projection = Projection::new(&weights.1, MatMut::row_major(&mut y, n, m).unwrap());
        let grouped = Grouped::new().engine(&engine).allow_f16_sums(true);
        grouped.linear(MatRef::row_major(&x, n, k).unwrap(), [projection]).unwrap();
        assert!(y.into_iter().map(f64::from).eq(layer.run(&engine, &weights.1, Values::INEXACT)));
    }
}
