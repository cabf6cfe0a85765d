//! The shapes of the inputs that are made up.

use std::collections::BTreeMap;

use millstone_tract::{Dim, Input, Model};
use tract_onnx::dim_expr::parse_onnx_dim;
use tract_onnx::tract_core::internal::*;

use crate::npz::{MAX_ELEMENTS, Named, find};

const DEFAULT_LENGTH: usize = 128;

/// The length of each named dimension.
pub struct Lengths {
    by_name: BTreeMap<String, usize>,
    /// Those that the user chose.
    chosen: Vec<(String, usize)>,
}

fn names(input: &Input) -> impl Iterator<Item = (usize, &String)> {
    let dims = input.shape.iter().flatten().enumerate();
    dims.filter_map(|(axis, dim)| if let Dim::Named(name) = dim { Some((axis, name)) } else { None })
}

impl Lengths {
    /// A name takes its length from `dims`, or else from the given tensors, or else from what the model implies.
    pub fn settle(model: &Model, dims: &[(String, usize)], given: &Named) -> TractResult<Self> {
        let inputs = model.inputs();
        if let Some((name, _)) = given.iter().find(|(name, _)| inputs.iter().all(|input| input.name != *name)) {
            bail!(
                "the model has no input `{name}`; it has {:?}",
                Vec::from_iter(inputs.iter().map(|input| &input.name))
            );
        }
        let mut by_name: BTreeMap<_, _> = dims.iter().cloned().collect();
        for (input, tensor) in inputs.iter().filter_map(|input| Some((input, find(given, &input.name)?))) {
            for (name, &len) in names(input).filter_map(|(axis, name)| Some((name, tensor.shape().get(axis)?))) {
                by_name.entry(name.clone()).or_insert(len);
            }
        }

        // Exporters write sums such as `past_length + length` as names.
        let (scope, mut known) = (SymbolScope::default(), Vec::new());
        let (sums, plain): (Vec<_>, Vec<_>) = inputs
            .iter()
            .flat_map(names)
            .map(|(axis, name)| {
                (axis, name, parse_onnx_dim(&scope, name).ok().filter(|len| !matches!(len, TDim::Sym(_))))
            })
            .partition(|(_, _, sum)| sum.is_some());
        for (axis, name, sum) in plain.into_iter().chain(sums) {
            let default = |name: &str| model.implied_length(name).unwrap_or(if axis == 0 { 1 } else { DEFAULT_LENGTH });
            let mut values = SymbolValues::default();
            for symbol in sum.iter().flat_map(TDim::symbols) {
                let term = symbol.to_string();
                values.set(&symbol, *by_name.entry(term.clone()).or_insert(default(&term)) as i64);
                known.push(term);
            }
            let len = sum.and_then(|sum| sum.maybe_eval_to_i64(&values)?.try_into().ok());
            by_name.entry(name.clone()).or_insert(len.unwrap_or(default(name)));
            known.push(name.clone());
        }
        if let Some((name, _)) = dims.iter().find(|(name, _)| !known.contains(name)) {
            known.sort();
            known.dedup();
            bail!("the inputs have no dimension `{name}`; they have {known:?}");
        }
        Ok(Self { by_name, chosen: dims.to_vec() })
    }

    pub fn shape(&self, input: &Input) -> TractResult<TVec<usize>> {
        let dims = input.shape.as_ref().context("the model declares no shape for it, so give it with --inputs")?;
        let len = |dim: &Dim| match dim {
            Dim::Fixed(len) => *len,
            Dim::Named(name) => self.by_name[name],
        };
        let shape: TVec<_> = dims.iter().map(len).collect();
        let elements = shape.iter().fold(1, |count: usize, &len| count.saturating_mul(len.max(1)));
        ensure!(elements <= MAX_ELEMENTS, "{shape:?} is past the limit of {MAX_ELEMENTS} elements");
        Ok(shape)
    }

    /// Refuses a given tensor that goes against a chosen length.
    pub fn check(&self, input: &Input, shape: &[usize]) -> TractResult<()> {
        for (name, chosen) in &self.chosen {
            let differs =
                |(axis, own): (usize, &String)| own == name && shape.get(axis).is_some_and(|len| len != chosen);
            ensure!(!names(input).any(differs), "its shape is {shape:?}, but `{name}` is set to {chosen}");
        }
        Ok(())
    }
}
