//! The inputs that a graph serves, and the search for the graph that serves the most.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tract_onnx::model::ParsingContext;
use tract_onnx::tract_hir::internal::*;

use super::file::{Dim, File, Input};
use crate::graph::{Assumptions, Graph};
use crate::import::Importer;

/// An input of up to so many elements may be a shape, a list of axes or a switch, whose value a node must know.
const MAX_PARAMETERS: usize = 16;

/// By the dimensions' names.
type Lengths = BTreeMap<String, usize>;

/// What a graph can be built for one value of.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fixed {
    /// An input's elements, by its place.
    Value(usize),
    Length(String),
}

#[derive(Debug)]
pub struct Signature {
    /// Each input's numbers and symbols, and its value if that is built in.
    inputs: Vec<(TVec<TDim>, Option<Arc<Tensor>>)>,
    pub assumptions: Assumptions,
    /// The names of the dimensions and the inputs that are fixed.
    pub fixed: Vec<String>,
}

impl Signature {
    /// For inputs that agree with what the file declares.
    pub fn accepts(&self, inputs: &[TValue]) -> bool {
        let mut lengths = SymbolValues::default();
        let mut fits = |(dim, &len): (&TDim, &usize)| {
            if let TDim::Sym(symbol) = dim
                && lengths.get(symbol).is_none()
            {
                lengths.set(symbol, len as i64);
            }
            dim.maybe_eval_to_i64(&lengths) == Some(len as i64)
        };
        let all_fit = self.inputs.iter().zip(inputs).all(|((shape, value), input)| {
            shape.len() == input.rank()
                && shape.iter().zip(input.shape()).all(&mut fits)
                && value.as_ref().is_none_or(|value| **value == **input)
        });
        all_fit && self.assumptions.hold_for(&lengths)
    }
}

/// The inputs' shapes, and the length of each name in an example. Axes of one name that differ there get their own.
fn named_shapes(inputs: &[Input], example: Option<&[TValue]>) -> TractResult<(Vec<Vec<Dim>>, Lengths)> {
    let (mut shapes, mut lengths) = (Vec::new(), BTreeMap::new());
    for (index, input) in inputs.iter().enumerate() {
        let own_name = |axis: usize| format!("{}.{axis}", input.name);
        let actual = example.map(|example| example[index].shape());
        let open = actual.map(|actual| (0..actual.len()).map(own_name).map(Dim::Named).collect());
        let mut shape = input.shape.clone().or(open).with_context(|| format!("input `{}` has no shape", input.name))?;
        for (axis, (dim, &len)) in shape.iter_mut().zip(actual.unwrap_or_default()).enumerate() {
            if let Dim::Named(name) = dim
                && *lengths.entry(name.clone()).or_insert(len) != len
            {
                *name = own_name(axis);
                lengths.insert(name.clone(), len);
            }
        }
        shapes.push(shape);
    }
    Ok((shapes, lengths))
}

/// Whether a graph that cannot be built for all inputs might be built for some.
pub fn is_open(inputs: &[Input]) -> bool {
    let len = |dim: &Dim| if let Dim::Fixed(len) = dim { Some(*len) } else { None };
    let elements = |shape: &Vec<Dim>| shape.iter().try_fold(1, |all: usize, dim| Some(all.saturating_mul(len(dim)?)));
    inputs.iter().any(|input| input.shape.as_ref().and_then(elements).is_none_or(|elements| elements <= MAX_PARAMETERS))
}

/// The graph that fixes the least, or all lengths if asked to, among those that serve the example.
pub fn most_general(
    file: &File,
    example: Option<&[TValue]>,
    fixes_lengths: bool,
) -> TractResult<(TypedModel, Signature)> {
    // Shapes that only a run can tell hide too much from later nodes, so they are the last resort.
    match search(file, example, fixes_lengths, false) {
        Err(_) if example.is_some() || !is_open(&file.inputs) => search(file, example, fixes_lengths, true),
        found => found,
    }
}

fn search(
    file: &File,
    example: Option<&[TValue]>,
    fixes_lengths: bool,
    measures_shapes: bool,
) -> TractResult<(TypedModel, Signature)> {
    let (shapes, lengths) = named_shapes(&file.inputs, example)?;
    let import =
        |fixed: &[Fixed]| import(file, &shapes, example.map(|example| (example, &lengths)), fixed, measures_shapes);
    let all_lengths = lengths.keys().cloned().map(Fixed::Length);
    let asked: Vec<_> = all_lengths.clone().filter(|_| fixes_lengths).collect();
    let Some(example) = example else { return import(&asked) };
    if let Ok(general) = import(&asked) {
        return Ok(general);
    }
    // With everything fixed, an error is the model's or the example's own. From there, each is freed if it can be.
    let values = (0..example.len()).filter(|&index| example[index].len() <= MAX_PARAMETERS).map(Fixed::Value);
    let mut fixed: Vec<_> = values.chain(all_lengths).collect();
    let mut best = import(&fixed)?;
    for candidate in fixed.clone().iter().filter(|candidate| !asked.contains(candidate)) {
        let fewer: Vec<_> = fixed.iter().filter(|other| *other != candidate).cloned().collect();
        if let Ok(freer) = import(&fewer) {
            (best, fixed) = (freer, fewer);
        }
    }
    Ok(best)
}

fn import(
    file: &File,
    shapes: &[Vec<Dim>],
    example: Option<(&[TValue], &Lengths)>,
    fixed: &[Fixed],
    measures_shapes: bool,
) -> TractResult<(TypedModel, Signature)> {
    let symbols = SymbolScope::default();
    let dim = |dim: &Dim| match (dim, example) {
        (Dim::Fixed(len), _) => TDim::from(len),
        (Dim::Named(name), Some((_, lengths))) if fixed.contains(&Fixed::Length(name.clone())) => lengths[name].into(),
        (Dim::Named(name), _) => symbols.sym(name).into(),
    };
    let value = |index| {
        let (inputs, _) = example.filter(|_| fixed.contains(&Fixed::Value(index)))?;
        Some(Arc::new(Tensor::clone(&inputs[index])))
    };
    let inputs: Vec<(TVec<_>, _)> =
        shapes.iter().enumerate().map(|(index, shape)| (shape.iter().map(dim).collect(), value(index))).collect();
    let free: HashSet<_> = symbols.all_symbols().into_iter().collect();
    let values = example.map(|(_, lengths)| {
        free.iter().fold(SymbolValues::default(), |all, symbol| all.with(symbol, lengths[&symbol.to_string()] as i64))
    });

    let (mut graph, mut known) = (Graph::new(symbols.clone(), Assumptions::new(free, values)), HashMap::new());
    graph.measures_shapes = measures_shapes;
    for (input, (shape, value)) in file.inputs.iter().zip(&inputs) {
        let source = graph.input(&input.name, input.datum_type.fact(shape))?;
        known.insert(input.name.clone(), value.clone().map_or(Ok(source), |value| graph.constant(value)));
    }
    for (name, tensor) in &file.initializers {
        graph.name.clone_from(name);
        let tensor = tensor.as_ref().map_err(|error| anyhow!("cannot read `{name}`: {error:#}"));
        known.insert(name.clone(), tensor.and_then(|tensor| graph.constant(tensor.clone())));
    }
    let context = ParsingContext {
        template: InferenceModel { symbols: symbols.clone(), ..Default::default() },
        ..file.context()
    };
    let mut importer = Importer::new(graph, &context, known);
    let outputs = importer.import(file.graph())?;
    importer.graph.finish(outputs.into_vec())?;

    let Graph { model, assumptions, .. } = importer.graph;
    let name = |fixed: &Fixed| match fixed {
        Fixed::Value(index) => file.inputs[*index].name.clone(),
        Fixed::Length(name) => name.clone(),
    };
    Ok((model.into_compact()?, Signature { inputs, assumptions, fixed: fixed.iter().map(name).collect() }))
}
