//! What runs: millstone's operators as nodes of a tract model.

mod attention;
mod elementwise;
mod images;
mod linear;
mod matmul;
mod moves;
mod multi_head;
mod nbits;
mod recurrent;
mod reduce;
mod rows;
mod runtime;
mod steps;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use millstone::inventory::Operation;
use millstone::{DataType, Engine, Scratch};
use tract_onnx::tract_core::internal::*;

pub use self::attention::{Attend, Masking};
pub use self::elementwise::{Fill, Map, Quantize, QuantizeDynamic};
pub use self::images::{Convolve, Pool, Pooled};
pub use self::linear::{Arithmetic, Linear, Projections};
pub use self::matmul::MatMul;
pub use self::moves::{Measure, Rearrange, ResolveShape, SliceAt, rearranged};
pub use self::multi_head::{AppendToCache, MultiHead, Rotate};
pub use self::nbits::MatMulNBits;
pub use self::recurrent::{Cell, Recurrent};
pub use self::reduce::Reduce;
pub use self::rows::{Normalize, Softmax};
pub use self::runtime::{Runtime, elements};
pub use self::steps::{Binary, Spans, Stage, Steps};

/// One call of millstone.
pub trait Operator: Any + Debug + Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether it can apply these steps to its output, which has this many axes.
    fn accepts(&self, _steps: &Steps, _rank: usize) -> bool {
        false
    }

    fn run(&self, call: Call<'_>) -> TractResult<TVec<TValue>>;

    /// Whether its output may have a length that depends on the data, whose symbol tract then learns from it.
    fn defines_lengths(&self) -> bool {
        false
    }

    /// The routines that it runs, besides a product's kernel.
    fn routines(&self, _inputs: &[TValue], steps: &Steps) -> Vec<(Operation, DataType)> {
        steps.routines()
    }
}

/// What an operator is given.
pub struct Call<'a> {
    inputs: &'a [TValue],
    steps: &'a Steps,
    /// One for each step that takes a tensor.
    operands: &'a [TValue],
    runtime: &'a Runtime,
    scratch: Option<&'a mut Scratch>,
}

/// The value of a fact that has no elements at these lengths.
pub fn empty(fact: &TypedFact, lengths: &SymbolValues) -> Option<Tensor> {
    let shape =
        fact.shape.iter().map(|len| len.maybe_eval_to_i64(lengths)?.try_into().ok()).collect::<Option<TVec<_>>>()?;
    (shape.contains(&0) && fact.is_plain()).then(|| Tensor::zero_dt(fact.datum_type, &shape).ok())?
}

/// Gives a call's threads and scratch to any of millstone's builders.
macro_rules! on {
    ($call:ident, $builder:expr) => {{
        let mut builder = $builder;
        if let Some(executor) = $call.runtime.executor() {
            builder = builder.executor(executor);
        }
        if let Some(scratch) = $call.scratch.as_deref_mut() {
            builder = builder.scratch(scratch);
        }
        builder
    }};
}
use on;

/// An operator and the steps that follow it. The steps' operands are the node's last inputs.
#[derive(Clone, Debug)]
pub struct Fused {
    pub operator: Arc<dyn Operator>,
    pub steps: Steps,
    pub outputs: TVec<TypedFact>,
    pub runtime: Arc<Runtime>,
}

impl Fused {
    pub fn new(operator: impl Operator, outputs: TVec<TypedFact>, runtime: Arc<Runtime>) -> Self {
        Self { operator: Arc::new(operator), steps: Steps::default(), outputs, runtime }
    }

    pub fn operator_as<T: Operator>(&self) -> Option<&T> {
        (&*self.operator as &dyn Any).downcast_ref()
    }

    fn run(&self, inputs: &[TValue], scratch: Option<&mut Scratch>) -> TractResult<TVec<TValue>> {
        let (inputs, operands) = inputs.split_at(inputs.len() - self.steps.operands());
        self.operator.run(Call { inputs, steps: &self.steps, operands, runtime: &self.runtime, scratch })
    }

    pub fn kernels(&self, inputs: &[TValue]) -> TractResult<Vec<&'static str>> {
        let (mut scratch, dispatcher) = (Scratch::new(), Engine::native()?.dispatcher());
        self.run(inputs, Some(&mut scratch))?;
        let routines = self.operator.routines(inputs, &self.steps).into_iter();
        let routines = routines.filter_map(|(operation, data)| Some(dispatcher.routine(operation, data)?.name));
        Ok(scratch.last_kernel().map(|kernel| kernel.name).into_iter().chain(routines).collect())
    }
}

/// tract merges equal nodes. No two of these share an operator, unless one is a copy of the other.
impl PartialEq for Fused {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.operator, &other.operator)
    }
}

impl Eq for Fused {}

impl Op for Fused {
    fn name(&self) -> StaticName {
        format!("Millstone{}", self.operator.name()).into()
    }

    fn info(&self) -> TractResult<Vec<String>> {
        Ok(vec![format!("{:?}", self.operator), format!("{:?}", self.steps)])
    }

    fn mints_runtime_symbols(&self) -> bool {
        self.operator.defines_lengths()
    }

    fn validation(&self) -> Validation {
        Validation::Rounding
    }

    op_as_typed_op!();
}

impl EvalOp for Fused {
    op_out_of_plan!();

    fn eval(&self, context: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        // millstone refuses a window on an image that has no pixels, even where the output has none either.
        if inputs[0].len() == 0
            && let Some(outputs) =
                self.outputs.iter().map(|fact| empty(fact, context.symbols)).collect::<Option<TVec<_>>>()
        {
            return Ok(outputs.into_iter().map(TValue::from).collect());
        }
        let outputs = self.run(&inputs, None)?;
        inputs.into_iter().for_each(|input| self.runtime.recycle(input));
        Ok(outputs)
    }
}

impl TypedOp for Fused {
    fn output_facts(&self, _: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        Ok(self.outputs.clone())
    }

    fn set_symbols(
        &self,
        _: &TypedModel,
        node: &TypedNode,
        target: &mut TypedModel,
        mapping: &HashMap<OutletId, OutletId>,
        values: &HashMap<Symbol, TDim>,
    ) -> TractResult<TVec<OutletId>> {
        let mut fused = self.clone();
        for fact in &mut fused.outputs {
            fact.shape = fact.shape.iter().map(|len| len.substitute_all(values)).collect::<TractResult<_>>()?;
        }
        target.wire_node(&node.name, fused, &node.inputs.iter().map(|input| mapping[input]).collect::<TVec<_>>())
    }

    as_op!();
}
