//! Each shape rule on both sides of its threshold, on made-up rows where the built-in ones would blur it.

use millstone::Format;
use millstone::dispatch::{Dispatcher, Query, Reason};
use millstone::inventory::{ExtractorSpec, Inventory, KernelSpec, Layout, Order, Row, Rows, Tile};
use millstone::isa::{Arch, Cpu};

const PANELS: Layout = Layout::panels(Format::F32);

/// A kernel on f32 panels that outranks the portable ones.
fn kernel(name: &'static str, features: usize, tokens: usize) -> KernelSpec {
    let portable = Inventory::builtin().kernels().find(|row| row.needs.is_empty() && row.packing == PANELS).unwrap();
    KernelSpec { name, tile: Tile { features, tokens }, lanes: 16, boost: 2, fused: true, ..**portable }
}

fn dispatcher(kernels: &[KernelSpec], extractors: &[ExtractorSpec]) -> Dispatcher {
    let kernels = Vec::from_iter(kernels.iter().copied().map(Row::declared)).leak();
    let extractors = Vec::from_iter(extractors.iter().copied().map(Row::declared)).leak();
    let inventory = Inventory::builtin().with(Rows { kernels, extractors, ..Rows::NONE }).unwrap();
    Dispatcher::new(inventory, Cpu::baseline(Arch::Other))
}

fn loss(dispatcher: &Dispatcher, query: Query, name: &str) -> Option<Reason> {
    dispatcher.explain(&query).losers.into_iter().find_map(|(kernel, reason)| (kernel.name == name).then_some(reason))
}

#[test]
fn few_features_are_packed_as_rows_if_they_are_deep() {
    let plain = dispatcher(&[], &[]);
    let is_rows = |(m, k)| plain.choose(&Query::new(Format::F32).m(m).k(k)).unwrap().packing.order == Order::Rows;
    assert_eq!([(1, 4), (5, 48), (12, 144), (15, 4096)].map(is_rows), [true; 4]);
    assert_eq!([(2, 2), (5, 8), (12, 32), (16, 4096)].map(is_rows), [false; 4]);
}

#[test]
fn a_packing_with_a_gemv_alone_is_passed_over() {
    let packing = Layout { order: Order::Panels(32), ..PANELS };
    let lonely = dispatcher(&[KernelSpec { packing, ..kernel("gemv", 32, 1) }], &[]);
    assert_eq!(loss(&lonely, Query::new(Format::F32), "gemv"), Some(Reason::IncompletePacking));
}

#[test]
fn views_are_packed_if_their_columns_leave_the_cache_or_their_rows_are_very_short() {
    // The small algorithm has no use for extractors.
    let plain = dispatcher(&[], &[]).forcing_algorithm("blocked");
    let is_packed = |order, k, n| {
        plain.choose(&Query::stored(Layout { order, ..PANELS }).m(64).k(k).n(n)).unwrap().extractor.is_some()
    };
    assert_eq!([64, 8192].map(|k| is_packed(Order::Columns, k, 512)), [false, true]);
    assert_eq!([8, 8192].map(|k| is_packed(Order::Rows, k, 4)), [true, false]);
}

#[test]
#[cfg_attr(not(feature = "audit"), ignore = "needs the described CPUs")]
fn cached_columns_are_packed_for_hundreds_of_tokens() {
    let zen = Dispatcher::new(Inventory::builtin(), Cpu::named("zen5").unwrap());
    let query = Query::stored(Layout { order: Order::Columns, ..PANELS }).m(256).k(256);
    assert_eq!([319, 320].map(|n| zen.choose(&query.n(n)).unwrap().extractor.is_some()), [false, true]);
}

#[test]
fn an_extractor_of_rows_may_break_even_at_once() {
    let from = Layout { order: Order::Rows, ..PANELS };
    let portable = Inventory::builtin().extractors().find(|row| row.needs.is_empty() && row.from == from).unwrap();
    let eager = dispatcher(&[], &[ExtractorSpec { name: "an_eager_packer", break_even: 0, ..**portable }]);
    let choice = eager.choose(&Query::stored(from).m(1024).k(1024).n(2)).unwrap();
    assert_eq!(choice.extractor.map(|row| row.name), Some("an_eager_packer"));
}

#[test]
fn a_direct_kernel_spares_an_extractor_only_if_it_rounds_alike() {
    let from = Layout::panels(Format::F16);
    let unpacker = ExtractorSpec {
        name: "a_dear_unpacker",
        from,
        to: PANELS,
        break_even: 100,
        ..**Inventory::builtin().extractors().find(|row| row.needs.is_empty()).unwrap()
    };
    for (fused, expected) in [(true, "direct"), (false, "leader")] {
        let direct = KernelSpec { packing: from, boost: 1, fused, ..kernel("direct", 16, 4) };
        let choice = dispatcher(&[kernel("leader", 16, 4), direct], &[unpacker]).choose(&Query::packed(from).n(4));
        assert_eq!(choice.unwrap().kernel.name, expected);
    }
}

#[test]
fn a_tile_of_too_few_sums_pays_for_idle_pipes() {
    // The short vectors take four times the instructions, in the time that the long ones spend waiting.
    let both = dispatcher(&[kernel("long", 16, 2), KernelSpec { lanes: 4, ..kernel("short", 16, 2) }], &[]);
    let reason = loss(&both, Query::packed(PANELS).m(16).k(64).n(2), "short");
    assert!(matches!(reason, Some(Reason::MoreWork(..200))), "{reason:?}");
}

#[test]
fn a_gemv_on_weights_past_the_cache_reads_few_panels_at_once() {
    let both = dispatcher(&[kernel("wide", 128, 1), kernel("narrow", 64, 1)], &[]);
    let wide_loses = |k| loss(&both, Query::packed(PANELS).m(1024).k(k).n(1), "wide");
    assert_eq!([wide_loses(16), wide_loses(8192)], [None, Some(Reason::TooManyStreams)]);
}
