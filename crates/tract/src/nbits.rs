//! ONNX Runtime's `MatMulNBits`, packed as the model loads.

use std::sync::Arc;

use millstone::{MatMut, MatRef, NBits, PackedWeights, Precision, Product, Scales, ZeroPoints};
use tract_onnx::model::{ParsingContext, optional_inputs};
use tract_onnx::pb::NodeProto;
use tract_onnx::tract_core::ops::cast::cast;
use tract_onnx::tract_core::ops::math::add;
use tract_onnx::tract_hir::internal::*;
use tract_onnx::tract_hir::ops::logic::wire_with_rank_broadcast;

use crate::operators::{Runtime, elements};

pub const NAME: &str = "MatMulNBits";
/// The `accuracy_level` that lets activations be rounded to 8 bits.
const INT8_ACCURACY: i64 = 4;

pub fn parse(context: &ParsingContext, node: &NodeProto) -> TractResult<(Box<dyn InferenceOp>, Vec<String>)> {
    let tract = tract_onnx::onnx().op_register.0[NAME];
    let optional: Vec<_> = optional_inputs(node).skip(3).take(3).collect();
    if optional[1].is_some() {
        // `g_idx` reorders the depth.
        return tract(context, node);
    }
    let is_fast = node.get_attr_opt("accuracy_level")? == Some(INT8_ACCURACY);
    let parsed = Parsed {
        features: node.get_attr("N")?,
        depth: node.get_attr("K")?,
        bits: node.get_attr_opt("bits")?.unwrap_or(4),
        block_size: node.get_attr("block_size")?,
        precision: if is_fast { Precision::Fast } else { Precision::Exact },
        zero_points: optional[0],
        bias: optional[2],
        original: tract(context, node).ok().and_then(|(op, _)| op.as_op().downcast_ref().cloned()),
    };
    Ok((expand(parsed), Vec::new()))
}

#[derive(Clone, Debug)]
struct Parsed {
    features: usize,
    depth: usize,
    bits: usize,
    block_size: usize,
    precision: Precision,
    /// The places of the optional inputs.
    zero_points: Option<usize>,
    bias: Option<usize>,
    /// tract's own, for weights that cannot be packed now.
    original: Option<Box<dyn Expansion>>,
}

fn scales(tensor: &Tensor) -> TractResult<Scales<'_>> {
    Ok(if tensor.datum_type() == DatumType::F16 {
        Scales::F16(elements(tensor)?)
    } else {
        Scales::F32(elements(tensor)?)
    })
}

impl Parsed {
    fn pack(&self, model: &TypedModel, inputs: &[OutletId]) -> TractResult<PackedWeights> {
        let constant =
            |slot: usize| model.outlet_fact(inputs[slot])?.konst.as_deref().context("weights must be constant");
        let zero_points = match self.zero_points.map(constant).transpose()? {
            None => ZeroPoints::Absent,
            Some(packed) if packed.datum_type() == DatumType::U8 => ZeroPoints::Packed(elements(packed)?),
            Some(floats) => ZeroPoints::Floats(scales(floats)?),
        };
        let Self { features, depth, bits, block_size, .. } = *self;
        let (quants, scales) = (elements(constant(1)?)?, scales(constant(2)?)?);
        Ok(PackedWeights::from_nbits(NBits { features, depth, bits, block_size, quants, scales, zero_points })?)
    }
}

impl Expansion for Parsed {
    fn name(&self) -> StaticName {
        NAME.into()
    }

    fn rules<'r, 'p: 'r, 's: 'r>(
        &'s self,
        solver: &mut Solver<'r>,
        inputs: &'p [TensorProxy],
        outputs: &'p [TensorProxy],
    ) -> InferenceResult {
        check_input_arity(inputs, 3 + self.zero_points.iter().chain(&self.bias).count())?;
        check_output_arity(outputs, 1)?;
        solver.equals(&outputs[0].datum_type, &inputs[0].datum_type)?;
        solver.given(&inputs[0].shape, move |solver, mut shape| {
            *shape.last_mut().context("MatMulNBits takes no scalar")? = self.features.into();
            solver.equals(&outputs[0].shape, shape)
        })
    }

    fn wire(&self, name: &str, model: &mut TypedModel, inputs: &[OutletId]) -> TractResult<TVec<OutletId>> {
        let weights = match (self.pack(model, inputs), &self.original) {
            (Err(_), Some(original)) => return original.wire(name, model, inputs),
            (weights, _) => Arc::new(weights?),
        };
        let datum_type = model.outlet_fact(inputs[0])?.datum_type;
        let x = model.wire_node(format!("{name}.widen"), cast(DatumType::F32), &inputs[..1])?;
        let y = model.wire_node(name, MatMulNBits { weights, precision: self.precision }, &x)?;
        let y = model.wire_node(format!("{name}.narrow"), cast(datum_type), &y)?;
        match self.bias {
            Some(bias) => wire_with_rank_broadcast(format!("{name}.bias"), model, add(), &[y[0], inputs[bias]]),
            None => Ok(y),
        }
    }
}

/// The node until the transform gives it threads and steps. It can run as it is.
#[derive(Clone, Debug)]
pub struct MatMulNBits {
    pub weights: Arc<PackedWeights>,
    pub precision: Precision,
}

impl PartialEq for MatMulNBits {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.weights, &other.weights)
    }
}

impl Eq for MatMulNBits {}

impl Op for MatMulNBits {
    fn name(&self) -> StaticName {
        NAME.into()
    }

    op_as_typed_op!();
}

impl EvalOp for MatMulNBits {
    op_out_of_plan!();

    fn eval(&self, _: &EvalContext, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        let (&depth, tokens) = inputs[0].shape().split_last().context("MatMulNBits takes no scalar")?;
        let (features, rows) = (self.weights.features(), tokens.iter().product());
        let output = Runtime::default().output::<f32>(&[tokens, &[features]].concat(), |y| {
            let (x, y) =
                (MatRef::row_major(elements::<f32>(&inputs[0])?, rows, depth)?, MatMut::row_major(y, rows, features)?);
            Ok(Product::new().precision(self.precision).linear(x, &self.weights, y)?)
        })?;
        Ok(tvec!(output))
    }
}

impl TypedOp for MatMulNBits {
    fn output_facts(&self, inputs: &[&TypedFact]) -> TractResult<TVec<TypedFact>> {
        let mut shape = inputs[0].shape.to_tvec();
        *shape.last_mut().context("MatMulNBits takes no scalar")? = self.weights.features().into();
        Ok(tvec!(f32::fact(shape)))
    }

    as_op!();
}
