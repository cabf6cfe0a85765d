use super::*;
use crate::DataType;
use crate::dispatch::Dispatcher;
use crate::inventory::{Inventory, Role};

const CORES: [(&str, &str); 2] = [("cortex-a53", "a53_f32_16x6"), ("cortex-a55", "a55_f32_16x6")];
/// Up to 16, the numbers of tokens that fill three quarters of their tiles of six.
const FILLING: [usize; 9] = [5, 6, 9, 10, 11, 12, 14, 15, 16];

/// The kernel that is chosen, if it is one of these.
fn chosen(core: &str, query: Query) -> Option<&'static str> {
    let dispatcher = Dispatcher::new(Inventory::builtin(), Cpu::named(core).unwrap());
    let kernel = dispatcher.choose(&query).unwrap().kernel;
    assert!(query.n != Some(1) || kernel.role() == Role::Gemv);
    ROWS.kernels.contains(kernel).then_some(kernel.name)
}

fn packed(format: Format) -> Query {
    Query::packed(Layout::panels(format)).m(256).k(256)
}

/// A query that a kernel suits.
fn query_for(kernel: &Kernel) -> Query {
    match kernel.activations {
        Form::I8Quads => packed(Format::I8).types(DataType::U8, DataType::I32),
        _ => packed(kernel.packing.format).precision(Precision::Fast),
    }
}

#[test]
fn each_kernel_goes_to_its_own_core_alone() {
    for kernel in ROWS.kernels {
        for Cpu { core, .. } in Cpu::described() {
            let is_own = core.strip_prefix("cortex-") == kernel.name.split('_').next();
            assert_eq!(chosen(core, query_for(kernel)) == Some(kernel.name), is_own, "{core}: {}", kernel.name);
        }
    }
}

#[test]
fn they_take_only_shapes_that_fill_their_tiles() {
    for kernel in ROWS.kernels {
        let (core, query) = (CORES[usize::from(*kernel != A53_F32)].0, query_for(kernel));
        let taken = (1..=16).filter(|&n| chosen(core, query.n(n)) == Some(kernel.name));
        if kernel.activations.rounds() {
            assert!(taken.eq(6..=16), "{}", kernel.name);
        } else {
            assert!(taken.eq(FILLING), "{}", kernel.name);
            assert_eq!([query.m(17), query.k(3)].map(|query| chosen(core, query)), [None; 2]);
        }
    }
}

#[test]
fn unpacked_weights_reach_them_only_where_n_repays_the_extractor() {
    for ((core, name), order) in itertools::iproduct!(CORES, [Order::Rows, Order::Columns]) {
        let unpacked = Query::stored(Layout { order, format: Format::F32 }).m(256).k(256);
        assert_eq!([1, 6, 64].map(|n| chosen(core, unpacked.n(n))), [None, None, Some(name)]);
    }
}

#[cfg(feature = "q4_0")]
#[test]
fn exact_precision_on_narrow_weights_gets_the_f32_schedule() {
    for (core, name) in CORES {
        assert_eq!([2, 64].map(|n| chosen(core, packed(Format::Q4_0).n(n))), [None, Some(name)]);
    }
}
