//! Which rows each kind of WebAssembly engine gets.

use millstone::dispatch::{Dispatcher, Query};
use millstone::inventory::{Inventory, Layout, Role};
use millstone::isa::{Arch, Cpu, Feature, IsaSet};
use millstone::{DataType, Format, Precision};

/// Each described engine, with the prefixes of its rows for floats and for exact integer sums.
const ENGINES: [(&str, &str, &str); 3] = [
    ("wasm-plain", "generic_", "generic_"),
    ("wasm-simd128", "simd128_", "simd128_"),
    ("wasm-relaxed", "relaxed_", "simd128_"),
];

fn dispatcher(engine: &str) -> Dispatcher {
    Dispatcher::new(Inventory::builtin(), Cpu::named(engine).unwrap())
}

fn assert_served_by(dispatcher: &Dispatcher, query: Query, prefix: &str) {
    for n in [1, 2, 3, 4, 9, 64] {
        let query = query.m(4096).k(4096).n(n);
        let choice = dispatcher.choose(&query).unwrap();
        assert!(choice.kernel.name.starts_with(prefix), "{query}: {choice:?}");
        assert!(choice.extractor.is_none_or(|row| row.name.starts_with(prefix)), "{query}: {choice:?}");
        let is_direct_gemv = choice.kernel.role() == Role::Gemv && choice.extractor.is_none();
        assert!(n > 1 || choice.kernel.needs.is_empty() || is_direct_gemv, "{query}: {choice:?}");
    }
}

/// A relaxed module holds no SIMD128 row that multiplies floats, so an audit must never choose one for it.
#[test]
fn every_format_and_routine_gets_the_rows_of_its_engine() {
    for (engine, prefix, _) in ENGINES {
        let dispatcher = dispatcher(engine);
        let is_declared = |format| dispatcher.inventory().extractors().any(|row| row.from.format == format);
        for &format in Format::ALL.iter().filter(|&&format| format != Format::F64 && is_declared(format)) {
            for precision in [Precision::Exact, Precision::Fast] {
                assert_served_by(&dispatcher, Query::packed(Layout::panels(format)).precision(precision), prefix);
            }
        }
        for portable in
            dispatcher.inventory().routines().filter(|row| row.needs.is_empty() && row.data != DataType::F64)
        {
            let chosen = dispatcher.routine(portable.operation, portable.data).unwrap();
            assert!(chosen.name.starts_with(prefix), "{engine}: {chosen:?}");
        }
    }
}

#[test]
#[cfg(feature = "i8")]
fn exact_integer_sums_take_no_relaxed_instruction() {
    for (engine, _, prefix) in ENGINES {
        for activations in [DataType::U8, DataType::I8] {
            let query = Query::packed(Layout::panels(Format::I8)).types(activations, DataType::I32);
            assert_served_by(&dispatcher(engine), query, prefix);
        }
    }
}

#[test]
fn no_float_kernel_claims_to_be_fused() {
    let inventory = Inventory::builtin();
    let own: Vec<_> = inventory.kernels().filter(|row| row.needs.arch() == Some(Arch::Wasm32)).collect();
    assert!(own.iter().any(|row| row.needs.contains(Feature::RelaxedSimd)));
    assert!(own.iter().all(|row| !row.fused || row.accumulator == DataType::I32));
}

#[test]
fn relaxed_simd_needs_simd128() {
    let relaxed = Cpu::named("wasm-relaxed").unwrap();
    assert_eq!(relaxed.edited("-simd128").unwrap().isa, IsaSet::of(&[Feature::Wasm32]));
    assert_eq!(relaxed.edited("=simd128").unwrap().isa, Cpu::named("wasm-simd128").unwrap().isa);
}
