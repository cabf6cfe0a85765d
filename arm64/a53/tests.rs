use super::*;
use crate::dispatch::Dispatcher;
use crate::inventory::{Inventory, Order, Role};

fn is_chosen(core: &str, query: Query) -> bool {
    let dispatcher = Dispatcher::new(Inventory::builtin(), Cpu::named(core).unwrap());
    let choice = dispatcher.choose(&query).unwrap();
    assert!(query.n != Some(1) || choice.kernel.role() == Role::Gemv);
    *choice.kernel == KERNEL
}

#[test]
fn only_its_own_core_gets_it() {
    for Cpu { core, .. } in Cpu::described() {
        assert_eq!(is_chosen(core, Query::new(Format::F32)), core == "cortex-a53", "{core}");
    }
}

#[test]
fn it_takes_only_shapes_that_fill_its_tiles() {
    let packed = Query::stored(SPEC.packing).m(256).k(256);
    assert!((1..=16).filter(|&n| is_chosen("cortex-a53", packed.n(n))).eq([5, 6, 9, 10, 11, 12, 14, 15, 16]));
    assert!(!is_chosen("cortex-a53", packed.m(17)));
    assert!(!is_chosen("cortex-a53", packed.k(3)));
    assert!(!is_chosen("cortex-a53", Query::new(Format::F64)));
}

#[test]
fn unpacked_weights_reach_it_only_where_n_repays_the_extractor() {
    for order in [Order::Rows, Order::Columns] {
        let unpacked = Query::stored(Layout { order, ..SPEC.packing }).m(256).k(256);
        assert_eq!([1, 6, 64].map(|n| is_chosen("cortex-a53", unpacked.n(n))), [false, false, true]);
    }
}
