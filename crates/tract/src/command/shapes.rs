//! The shapes of a model's inputs, settled before tract infers the rest.

use std::collections::BTreeMap;

use tract_onnx::tract_hir::internal::*;

use crate::npz::{MAX_ELEMENTS, Named};

const DEFAULT_LENGTH: usize = 128;

/// An input's name and dimensions. One that the model leaves unnamed is called `INPUT.AXIS`.
fn declared(model: &InferenceModel, input: OutletId) -> TractResult<(&str, TVec<TDim>)> {
    let (name, shape) = (&model.node(input.node).name, &model.outlet_fact(input)?.shape);
    let named = |(axis, len): (usize, &DimFact)| {
        len.concretize().unwrap_or_else(|| model.sym(&format!("{name}.{axis}")).into())
    };
    Ok((name, shape.dims().enumerate().map(named).collect()))
}

/// Each input's shape. A symbol takes its length from `dims`, or else from the given tensors, which must all agree.
pub fn settle(model: &InferenceModel, dims: &[(String, usize)], given: &Named) -> TractResult<Vec<TVec<usize>>> {
    let inputs = model.inputs.iter().map(|&input| declared(model, input)).collect::<TractResult<Vec<_>>>()?;
    let mut lengths = BTreeMap::new();
    for (axis, len) in inputs.iter().flat_map(|(_, shape)| shape.iter().enumerate()) {
        for symbol in len.symbols() {
            lengths.entry(symbol.to_string()).or_insert(if axis == 0 { 1 } else { DEFAULT_LENGTH });
        }
    }
    if let Some((name, _)) = dims.iter().find(|(name, _)| !lengths.contains_key(name)) {
        bail!("the inputs have no dimension `{name}`; they have {:?}", lengths.keys());
    }
    for (name, tensor) in given.iter().rev() {
        let Some((_, shape)) = inputs.iter().find(|(input, _)| input == name) else {
            bail!("the model has no input `{name}`; it has {:?}", Vec::from_iter(inputs.iter().map(|(name, _)| name)));
        };
        let symbols = shape.iter().zip(tensor.shape()).filter(|(len, _)| matches!(len, TDim::Sym(_)));
        lengths.extend(symbols.map(|(symbol, &len)| (symbol.to_string(), len)));
    }
    lengths.extend(dims.iter().cloned());

    let values =
        lengths.iter().fold(SymbolValues::default(), |all, (name, &len)| all.with(&model.sym(name), len as i64));
    let settle_one = |(name, declared): (&str, TVec<TDim>)| {
        let shape = declared.iter().map(|len| len.eval(&values).to_usize()).collect::<Result<TVec<_>, _>>()?;
        if let Some((_, tensor)) = given.iter().find(|(given, tensor)| given == name && *tensor.shape() != *shape) {
            let (actual, declared) = (tensor.shape(), ShapeFact::from(declared));
            bail!("input `{name}`: its shape is {actual:?}, but the model takes [{declared:?}], here {shape:?}");
        }
        let elements = shape.iter().fold(1, |count: usize, &len| count.saturating_mul(len.max(1)));
        ensure!(elements <= MAX_ELEMENTS, "input `{name}`: {shape:?} is past the limit of {MAX_ELEMENTS} elements");
        Ok(shape)
    };
    inputs.into_iter().map(settle_one).collect()
}

pub fn fix(model: &mut InferenceModel, shapes: &[TVec<usize>]) -> TractResult<()> {
    for (input, shape) in shapes.iter().enumerate() {
        model.input_fact_mut(input)?.shape = shape.iter().map(TDim::from).collect();
    }
    Ok(())
}
