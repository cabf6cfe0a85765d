//! tract's tensors and facts, in the graph's terms.

use std::sync::Arc;

use millstone_graph::{Graph, Type, Value};
use tract_onnx::tract_core::internal::*;

const TYPES: [(DatumType, Type); 9] = [
    (DatumType::Bool, Type::Bool),
    (DatumType::U8, Type::U8),
    (DatumType::I8, Type::I8),
    (DatumType::I32, Type::I32),
    (DatumType::I64, Type::I64),
    (DatumType::F16, Type::F16),
    (DatumType::BF16, Type::Bf16),
    (DatumType::F32, Type::F32),
    (DatumType::F64, Type::F64),
];

pub fn type_of(datum_type: DatumType) -> TractResult<Type> {
    let pair = TYPES.into_iter().find(|&(own, _)| own == datum_type);
    Ok(pair.with_context(|| format!("millstone takes no {datum_type:?}"))?.1)
}

pub fn datum_type_of(kind: Type) -> DatumType {
    TYPES.into_iter().find(|&(_, own)| own == kind).map_or(DatumType::F32, |(datum_type, _)| datum_type)
}

/// A view that keeps the tensor alive.
pub fn lend(tensor: Arc<Tensor>) -> TractResult<millstone_graph::Tensor> {
    ensure!(tensor.is_plain_ram(), "millstone takes only plain tensors");
    let (kind, start) = (type_of(tensor.datum_type())?, tensor.as_bytes().as_ptr().cast_mut());
    // SAFETY: a tensor that is shared neither moves nor changes.
    unsafe { millstone_graph::Tensor::of_host(kind, tensor.shape(), start, Some(tensor.clone())) }
}

pub fn declare(graph: &mut Graph, value: Value, fact: &TypedFact) {
    graph.declare(value, fact.shape.iter().map(TDim::as_usize));
}

/// A constant if the fact has its value, or else the graph's next input.
pub fn value_of(graph: &mut Graph, fact: &TypedFact) -> TractResult<Value> {
    ensure!(fact.is_plain(), "millstone takes only plain tensors");
    let value = match &fact.konst {
        Some(tensor) => graph.constant(lend(tensor.clone())?),
        None => graph.input(type_of(fact.datum_type)?),
    };
    declare(graph, value, fact);
    Ok(value)
}

pub fn elements<T: Datum>(tensor: &Tensor) -> TractResult<&[T]> {
    tensor.try_as_plain_ram()?.as_slice()
}
