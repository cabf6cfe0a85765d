//! A model's inputs, given or made up.

use millstone_tract::{Input, Model};
use tract_onnx::tract_core::internal::*;

use crate::npz::{self, Named};
use crate::shapes::Lengths;

/// A tensor for each input: the given one if there is one.
pub fn complete(model: &Model, dims: &[(String, usize)], given: &Named) -> TractResult<Named> {
    let (lengths, mut random) = (Lengths::settle(model, dims, given)?, fastrand::Rng::with_seed(0));
    let mut tensor = |input: &Input| {
        let tensor = match npz::find(given, &input.name) {
            Some(tensor) => {
                let (actual, expected) = (tensor.datum_type(), input.datum_type);
                let are_alike = npz::type_in_files(actual) == npz::type_in_files(expected);
                ensure!(are_alike, "its type is {actual:?}, but the model takes {expected:?}");
                lengths.check(input, tensor.shape())?;
                Tensor::clone(tensor)
            }
            None => made_up(input.datum_type, &lengths.shape(input)?, input.table_rows, &mut random)?,
        };
        Ok(tensor.cast_to_dt(input.datum_type)?.into_owned().into_tvalue())
    };
    let named =
        |input: &Input| Ok((input.name.clone(), tensor(input).with_context(|| format!("input `{}`", input.name))?));
    model.inputs().iter().map(named).collect()
}

/// Floats are between -1 and 1, and indices within their table. Other values are 1, which suits masks and lengths.
fn made_up(
    datum_type: DatumType,
    shape: &[usize],
    rows: Option<usize>,
    random: &mut fastrand::Rng,
) -> TractResult<Tensor> {
    ensure!(datum_type.is_copy(), "{datum_type:?} values cannot be made up");
    let mut tensor = Tensor::zero::<f64>(shape)?;
    tensor.to_plain_array_view_mut::<f64>()?.mapv_inplace(|_| match rows {
        _ if datum_type.is_float() => random.f64() * 2.0 - 1.0,
        Some(rows) => random.usize(..rows.max(1)) as f64,
        None => 1.0,
    });
    Ok(tensor)
}
