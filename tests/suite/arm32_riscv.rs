//! Which kernels the described 32-bit Arm and RISC-V cores get.

use itertools::iproduct;
use millstone::dispatch::{Choice, Dispatcher, Query};
use millstone::inventory::{Inventory, Layout, Order, Role};
use millstone::isa::Cpu;
use millstone::{DataType, Format};

use crate::support::layer::narrow_formats;

const NEON: [&str; 3] = ["cortex-a7", "cortex-a9", "cortex-a15"];
const RVV: [&str; 4] = ["xuantie-c908", "spacemit-x60", "sifive-x280", "sifive-x390"];
const TOKENS: [usize; 7] = [1, 2, 3, 4, 7, 13, 512];

fn dispatcher(core: &str) -> Dispatcher {
    Dispatcher::new(Inventory::builtin(), Cpu::named(core).unwrap())
}

/// Each core, with the prefix of its kernels.
fn cores() -> impl Iterator<Item = (Dispatcher, &'static str)> {
    let all = [(&NEON[..], "neon32_"), (&RVV, "rvv_"), (&["arm1176", "sifive-u74"], "generic_")];
    all.into_iter().flat_map(|(cores, prefix)| cores.iter().map(move |core| (dispatcher(core), prefix)))
}

/// The choice for a query, whose kernel must have this prefix, and be a GEMV for one token and only then.
#[track_caller]
fn choice(dispatcher: &Dispatcher, query: Query, prefix: &str) -> Choice {
    let choice = dispatcher.choose(&query).unwrap();
    let suits = choice.kernel.name.starts_with(prefix) && (choice.kernel.role() == Role::Gemv) == (query.n == Some(1));
    assert!(suits, "{}: {query}: {choice:?}", dispatcher.cpu().core);
    choice
}

fn packed(format: Format) -> Query {
    Query::packed(Layout::panels(format)).m(4096).k(4096)
}

/// The portable kernels round otherwise than both units, so one that served some n would change a token's bits.
#[test]
fn exact_precision_takes_the_vector_unit_for_every_format_and_n() {
    for (dispatcher, prefix) in cores() {
        for (format, n) in iproduct!(narrow_formats().chain([Format::F32]), TOKENS) {
            let choice = choice(&dispatcher, packed(format).n(n), prefix);
            assert_eq!(choice.kernel.packing, Layout::panels(Format::F32));
        }
    }
}

#[test]
#[cfg(feature = "i8")]
fn integers_are_read_where_they_are_packed() {
    for (dispatcher, prefix) in cores() {
        for (activations, n) in iproduct!([DataType::U8, DataType::I8], TOKENS) {
            let query = packed(Format::I8).types(activations, DataType::I32).n(n);
            assert_eq!(choice(&dispatcher, query, prefix).extractor, None);
        }
    }
}

#[test]
fn views_are_packed_for_the_vector_unit_once_tokens_repay_it() {
    for (dispatcher, prefix) in cores() {
        for (order, n) in iproduct!([Order::Rows, Order::Columns], TOKENS) {
            let query = Query::stored(Layout { format: Format::F32, order }).m(1024).k(1024).n(n);
            let is_packed = n >= 13;
            let prefix = if is_packed || prefix == "rvv_" { prefix } else { "generic_" };
            assert_eq!(choice(&dispatcher, query, prefix).extractor.is_some(), is_packed, "{query}");
        }
    }
}

#[test]
fn rvv_is_fused_on_weights_of_few_features_too() {
    for dispatcher in RVV.map(dispatcher) {
        let packing = dispatcher.choose(&Query::new(Format::F32).m(3).k(4096)).unwrap().packing;
        assert_eq!(packing.order, Order::Rows);
        for n in TOKENS {
            assert!(choice(&dispatcher, Query::packed(packing).m(3).k(4096).n(n), "rvv_").kernel.fused);
        }
    }
}
