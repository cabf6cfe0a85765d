//! A model's inputs, given or made up.

use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::ops::array::Gather;
use tract_onnx::tract_core::ops::cast::Cast;

use crate::npz::{self, Named};

/// A tensor of its shape for each input: the given one if there is one.
pub fn complete(model: &TypedModel, shapes: &[TVec<usize>], given: &Named) -> TractResult<Named> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut tensor = |input: OutletId, name: &str, shape| {
        let datum_type = model.outlet_fact(input)?.datum_type;
        let tensor = match given.iter().find(|(given, _)| given == name) {
            Some((_, tensor)) => {
                let (actual, expected) = (tensor.datum_type(), npz::type_in_files(datum_type));
                ensure!(actual == expected, "its type is {actual:?}, but the model takes {expected:?}");
                Tensor::clone(tensor)
            }
            None => made_up(datum_type, shape, table_rows(model, input), &mut random)?,
        };
        Ok(tensor.cast_to_dt(datum_type)?.into_owned().into_tvalue())
    };
    let named = model.inputs.iter().zip(shapes).map(|(&input, shape)| {
        let name = &model.node(input.node).name;
        Ok((name.clone(), tensor(input, name, shape).with_context(|| format!("input `{name}`"))?))
    });
    named.collect()
}

/// Floats are between -1 and 1, and indices within their table. Other values are 1, which suits masks and lengths.
fn made_up(
    datum_type: DatumType,
    shape: &[usize],
    rows: Option<usize>,
    random: &mut fastrand::Rng,
) -> TractResult<Tensor> {
    ensure!(datum_type.is_copy() || datum_type == DatumType::TDim, "{datum_type:?} values cannot be made up");
    let mut tensor = Tensor::zero::<f64>(shape)?;
    tensor.to_plain_array_view_mut::<f64>()?.mapv_inplace(|_| match rows {
        _ if datum_type.is_float() => random.f64() * 2.0 - 1.0,
        Some(rows) => random.usize(..rows.max(1)) as f64,
        None => 1.0,
    });
    Ok(if datum_type == DatumType::TDim { tensor.cast_to::<i64>()?.into_owned() } else { tensor })
}

/// The length of the shortest table that these values index.
fn table_rows(model: &TypedModel, outlet: OutletId) -> Option<usize> {
    let rows = |reader: &InletId| {
        let node = model.node(reader.node);
        match node.op_as::<Gather>() {
            Some(gather) if reader.slot == 1 => {
                model.outlet_fact(node.inputs[0]).ok()?.shape[gather.axis].to_usize().ok()
            }
            _ if node.op_is::<AxisOp>() || node.op_is::<Cast>() => table_rows(model, node.id.into()),
            _ => None,
        }
    };
    model.outlet_successors(outlet).iter().filter_map(rows).min()
}
