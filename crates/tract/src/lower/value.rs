//! The values of the original model, as views of the new model's tensors.

use std::sync::Arc;

use tract_onnx::tract_core::internal::*;

use crate::graph::Reshape;
use crate::layout::Layout;

#[derive(Clone, Debug)]
pub enum Store {
    /// It joins the new model only if a node reads it, so weights that are packed leave nothing behind.
    Constant(Arc<Tensor>),
    Outlet(OutletId),
}

#[derive(Clone, Debug)]
pub struct Value {
    pub store: Store,
    /// The shape of the tensor that stores it.
    pub stored: TVec<TDim>,
    pub layout: Layout,
    pub shape: TVec<TDim>,
    pub datum_type: DatumType,
    /// Whether one node alone reads the stored tensor, so that its work can move into the tensor's producer.
    pub is_exclusive: bool,
    /// Whether it is a constant that the model stores in `f16`.
    pub was_f16: bool,
    /// The same value as a tensor of its own shape, if the new model has one.
    pub plain: Option<OutletId>,
}

impl Value {
    /// A whole tensor, as it is stored.
    pub fn dense(store: Store, shape: &[TDim], datum_type: DatumType) -> Self {
        let (stored, layout) = (TVec::from(shape), Layout::dense(shape));
        Self {
            store,
            shape: stored.clone(),
            stored,
            layout,
            datum_type,
            is_exclusive: true,
            was_f16: false,
            plain: None,
        }
    }

    pub fn constant(tensor: Arc<Tensor>) -> Self {
        let (shape, datum_type): (TVec<TDim>, _) =
            (tensor.shape().iter().map(TDim::from).collect(), tensor.datum_type());
        Self::dense(Store::Constant(tensor), &shape, datum_type)
    }

    /// The stored tensor, if it is a constant.
    pub fn tensor(&self) -> Option<&Arc<Tensor>> {
        if let Store::Constant(tensor) = &self.store { Some(tensor) } else { None }
    }

    /// Its one element, if it is such a constant.
    pub fn scalar<T: Datum + Copy>(&self) -> Option<T> {
        self.tensor().filter(|tensor| tensor.len() == 1)?.cast_to_scalar().ok()
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn is_f32(&self) -> bool {
        self.datum_type == DatumType::F32
    }

    /// Another view of the same tensor.
    pub fn viewed(&self, layout: Layout) -> Self {
        let shape = layout.0.iter().map(|factors| factors.iter().map(|factor| &factor.len).product()).collect();
        Self { layout, shape, plain: None, ..self.clone() }
    }

    /// The view with one axis for each group of these axes. Only axes of length 1 may be left out.
    pub fn grouped(&self, groups: &[impl AsRef<[usize]>]) -> Self {
        self.viewed(self.layout.grouped(groups))
    }

    /// The view whose axis `i` is this one's `order[i]`.
    pub fn permuted(&self, order: &[usize]) -> Self {
        let shape = order.iter().map(|&axis| self.shape[axis].clone()).collect();
        Self { shape, ..self.grouped(&order.iter().map(|&axis| [axis]).collect::<Vec<_>>()) }
    }

    /// Undoes [`permuted`](Value::permuted).
    pub fn unpermuted(&self, order: &[usize]) -> Self {
        let mut inverse: Vec<usize> = (0..order.len()).collect();
        inverse.sort_by_key(|&axis| order[axis]);
        self.permuted(&inverse)
    }

    pub fn reshaped(&self, shape: &[TDim]) -> Option<Self> {
        Some(Self { layout: self.layout.reshaped(shape)?, shape: shape.into(), plain: None, ..self.clone() })
    }

    /// The view after a node, if that only reshapes or transposes.
    pub fn changed(&self, node: &TypedNode) -> Option<Self> {
        let Some(&AxisOp::Move(from, to)) = node.op_as() else {
            let reshapes = node.op_is::<AxisOp>() || node.op_is::<Reshape>();
            return reshapes.then(|| self.reshaped(&node.outputs[0].fact.shape))?;
        };
        let mut order: Vec<usize> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        Some(self.permuted(&order))
    }

    /// This view of another tensor that has the stored one's shape.
    pub fn moved_to(&self, other: &Self) -> Self {
        Self {
            store: other.store.clone(),
            datum_type: other.datum_type,
            is_exclusive: true,
            was_f16: false,
            plain: None,
            ..self.clone()
        }
    }
}
