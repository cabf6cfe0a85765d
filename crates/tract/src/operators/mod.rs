//! Our nodes of a tract model.

mod island;
mod moves;
mod onnx_node;
mod tensors;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use tract_onnx::tract_core::internal::*;

pub use self::island::Island;
pub use self::moves::{Measure, ResolveShape, SliceAt};
pub use self::onnx_node::OnnxNode;
pub use self::tensors::{datum_type_of, declare, elements, lend, type_of, value_of};

/// What one of our nodes does.
pub trait Operator: Any + Debug + Send + Sync {
    fn name(&self) -> &str;

    fn run(&self, inputs: &[TValue]) -> TractResult<TVec<TValue>>;

    /// Whether its output may have a length that depends on the data, whose symbol tract then learns from it.
    fn defines_lengths(&self) -> bool {
        false
    }
}

/// The value of a fact that has no elements at these lengths.
pub fn empty(fact: &TypedFact, lengths: &SymbolValues) -> Option<Tensor> {
    let shape =
        fact.shape.iter().map(|len| len.maybe_eval_to_i64(lengths)?.try_into().ok()).collect::<Option<TVec<_>>>()?;
    (shape.contains(&0) && fact.is_plain()).then(|| Tensor::zero_dt(fact.datum_type, &shape).ok())?
}

/// An operator whose outputs' facts are given.
#[derive(Clone, Debug)]
pub struct Own {
    operator: Arc<dyn Operator>,
    outputs: TVec<TypedFact>,
}

impl Own {
    pub fn new(operator: impl Operator, outputs: TVec<TypedFact>) -> Self {
        Self { operator: Arc::new(operator), outputs }
    }

    /// A node's operator, if it is ours and of this type.
    pub fn operator_of<T: Operator>(op: &dyn TypedOp) -> Option<&T> {
        (&*op.downcast_ref::<Self>()?.operator as &dyn Any).downcast_ref()
    }
}

/// tract merges equal nodes. No two of these share an operator, unless one is a copy of the other.
impl PartialEq for Own {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.operator, &other.operator)
    }
}

impl Eq for Own {}

impl Op for Own {
    fn name(&self) -> StaticName {
        format!("Millstone{}", self.operator.name()).into()
    }

    fn info(&self) -> TractResult<Vec<String>> {
        Ok(vec![format!("{:?}", self.operator)])
    }

    fn mints_runtime_symbols(&self) -> bool {
        self.operator.defines_lengths()
    }

    fn validation(&self) -> Validation {
        Validation::Rounding
    }

    op_as_typed_op!();
}

impl EvalOp for Own {
    op_out_of_plan!();

    fn eval(&self, context: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        // millstone refuses a window on an image that has no pixels, even where the output has none either.
        if inputs.iter().any(|input| input.len() == 0)
            && let Some(outputs) =
                self.outputs.iter().map(|fact| empty(fact, context.symbols)).collect::<Option<TVec<_>>>()
        {
            return Ok(outputs.into_iter().map(TValue::from).collect());
        }
        self.operator.run(&inputs)
    }
}

impl TypedOp for Own {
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
        let mut own = self.clone();
        for fact in &mut own.outputs {
            fact.shape = fact.shape.iter().map(|len| len.substitute_all(values)).collect::<TractResult<_>>()?;
        }
        target.wire_node(&node.name, own, &node.inputs.iter().map(|input| mapping[input]).collect::<TVec<_>>())
    }

    as_op!();
}
