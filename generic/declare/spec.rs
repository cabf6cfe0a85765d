//! The descriptions of generated rows, derived from their target.

use crate::generic::Portable;
use crate::generic::target::Target;
use crate::inventory::{
    ExtractorSpec, Form, Kernel, KernelSpec, Layout, Operation, Order, RoutineSpec, Summation, Tile,
};
use crate::types::{DataType, Format};

pub(crate) const fn kernel_spec<T: Target>(
    name: &'static str,
    packing: Layout,
    activations: Form,
    [features, tokens, lanes]: [usize; 3],
    fused: bool,
) -> KernelSpec {
    let summation = match (activations, packing.order) {
        (Form::F32 | Form::F64, Order::Rows) => Summation::Interleaved,
        (Form::F32 | Form::F64, _) => Summation::Chain,
        (Form::F16, _) => Summation::F16Runs,
        (Form::Bf16Pairs, _) => Summation::Pairs,
        (Form::U8Quads | Form::I8Quads | Form::U16Quads, _) => Summation::Integer,
        (Form::Groups32 | Form::Groups256, _) => Summation::Groups,
    };
    let (accumulator, tile) = (activations.accumulator(), Tile { features, tokens });
    KernelSpec {
        name,
        needs: T::NEEDS,
        proof: T::PROOF,
        packing,
        activations,
        accumulator,
        tile,
        lanes,
        boost: 0,
        summation,
        fused,
        takes_bias: matches!((packing.format, packing.order), (Format::F32, Order::Panels(_))),
    }
}

pub(crate) const fn extractor_spec<T: Target>(
    name: &'static str,
    from: Layout,
    to: Layout,
    break_even: usize,
) -> ExtractorSpec {
    ExtractorSpec { name, needs: T::NEEDS, proof: T::PROOF, from, to, break_even }
}

pub(crate) const fn routine_spec<T: Target>(name: &'static str, operation: Operation, data: DataType) -> RoutineSpec {
    RoutineSpec { name, needs: T::NEEDS, proof: T::PROOF, operation, data }
}

pub(crate) const fn total_len<T>(parts: &[&[T]]) -> usize {
    match parts {
        [] => 0,
        [first, rest @ ..] => first.len() + total_len(rest),
    }
}

/// The rows of all parts in one array, since a macro cannot repeat over two lists at once.
pub(crate) const fn joined<const LEN: usize>(mut parts: &[&[Kernel]]) -> [Kernel; LEN] {
    let blank = kernel_spec::<Portable>("", Layout::panels(Format::F32), Form::F32, [0; 3], false);
    let (mut rows, mut filled) = ([Kernel::declared(blank); LEN], 0);
    while let [first, rest @ ..] = parts {
        rows.split_at_mut(filled).1.split_at_mut(first.len()).0.copy_from_slice(first);
        (filled, parts) = (filled + first.len(), rest);
    }
    rows
}
