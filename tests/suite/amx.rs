//! When AMX is chosen, and its kernels on a software model of the unit.

use millstone::DataType::{I8, I32, U8};
use millstone::dispatch::{Dispatcher, Query, Reason};
use millstone::inventory::{Inventory, Layout};
use millstone::isa::Cpu;
use millstone::{Format, Precision};

fn queries() -> [Query; 3] {
    let packed = |format| Query::packed(Layout::panels(format)).m(4096).k(4096);
    let [unsigned, signed] = [U8, I8].map(|activations| packed(Format::I8).types(activations, I32));
    [unsigned, signed, packed(Format::Bf16).precision(Precision::Fast)]
}

fn sapphire_rapids(edits: &str) -> Dispatcher {
    Dispatcher::new(Inventory::builtin(), Cpu::named("sapphire-rapids").unwrap().edited(edits).unwrap())
}

fn takes(dispatcher: &Dispatcher, query: Query) -> bool {
    dispatcher.choose(&query).unwrap().kernel.name.starts_with("amx_")
}

#[test]
fn naming_the_feature_does_not_admit_it() {
    let dispatcher = sapphire_rapids("+amx-int8 +amx-bf16");
    for query in queries() {
        let losers = dispatcher.explain(&query.n(512)).losers.into_iter();
        let reasons = losers.filter_map(|(kernel, reason)| kernel.name.starts_with("amx_").then_some(reason));
        assert!(reasons.eq([Reason::Unproven; 2]), "{query}");
    }
}

#[test]
fn once_admitted_it_takes_only_products_that_fill_it() {
    let dispatcher = sapphire_rapids("").with_unproven(true);
    for query in queries() {
        assert!((1..=64).filter(|&n| takes(&dispatcher, query.n(n))).eq(5..=64), "{query}");
        for small in [query.m(7).n(512), query.k(15).n(512), query.m(32).k(64).n(16)] {
            assert!(!takes(&dispatcher, small), "{small}");
        }
        assert!(takes(&dispatcher, query.m(usize::MAX).k(usize::MAX).n(usize::MAX)));
        assert!(!takes(&sapphire_rapids("-amx-int8 -amx-bf16").with_unproven(true), query.n(512)));
    }
    assert!(!takes(&dispatcher, queries()[2].precision(Precision::Exact).n(512)));
}

/// The sweep that all kernels get has too few tokens and depths for these tiles.
#[cfg(modelled)]
#[test]
fn the_model_touches_nothing_past_a_guard_page() {
    use millstone::DataType::F32;

    use crate::support::case::Values;
    use crate::support::layer::{Layer, forcing, weights};
    use crate::support::matrix::{Lay, Place};
    use crate::support::{engine, hash, sample};

    let sizes = itertools::iproduct!([16, 17, 29, 31, 32, 49], [1, 32, 33, 64, 96, 131, 1057], [1, 16, 17, 32, 35]);
    for (seed, (m, k, n)) in sample(sizes.enumerate()) {
        let bit = |index| hash(seed, index, 0) & 1 << 40 != 0;
        for (name, precision, x, y) in [("int8", Precision::Exact, U8, I32), ("bf16", Precision::Fast, F32, F32)] {
            let kernel = engine().dispatcher().inventory().kernel(&format!("modelled_amx_{name}_32x32")).unwrap();
            let (engine, weights) = (forcing(kernel), weights(kernel.packing.format, m, k, seed));
            let mut layer = Layer::new(&weights.1, n, precision).types(x, y);
            let lay = |index| Lay { direction: if bit(index) { -1 } else { 1 }, ..Lay::ROWS.gapped(3) };
            (layer.case.activations, layer.case.output) = (lay(0), lay(1));
            layer.case.place = if bit(2) { Place::AfterGuard } else { Place::BeforeGuard };
            layer.case.beta = if y == F32 && bit(3) { 1.0 } else { 0.0 };
            let bytes = |token, depth| (hash(seed, token, depth) % 256) as f64;
            let values = if x == U8 { Values { activations: &bytes, ..Values::INEXACT } } else { Values::INEXACT };
            assert_eq!(layer.choice(&engine, &weights.1).kernel, kernel);
            layer.check(&engine, None, &weights, values);
        }
    }
}
