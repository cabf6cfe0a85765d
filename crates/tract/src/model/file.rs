//! An ONNX file, and the inputs that it declares.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use tract_onnx::Onnx;
use tract_onnx::model::ParsingContext;
use tract_onnx::pb::tensor_proto::DataType;
use tract_onnx::pb::tensor_shape_proto::dimension;
use tract_onnx::pb::{GraphProto, ModelProto, ValueInfoProto, type_proto};
use tract_onnx::tract_hir::internal::*;

use super::external::ExternalData;
use crate::import::{check_operator, needed_nodes};

/// One of a model's inputs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Input {
    /// Its name in the file.
    pub name: String,
    /// The type of its elements.
    pub datum_type: DatumType,
    /// Nothing if the file leaves even the number of axes open.
    pub shape: Option<Vec<Dim>>,
    /// The length of the shortest table of weights that its values index, such as the size of a vocabulary.
    pub table_rows: Option<usize>,
}

/// The length of an input's axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// Always this.
    Fixed(usize),
    /// Any length. An axis that the file leaves unnamed is called `INPUT.AXIS`.
    Named(String),
}

impl Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(len) => len.fmt(f),
            Self::Named(name) => name.fmt(f),
        }
    }
}

pub struct File {
    /// Without its initializers.
    proto: ModelProto,
    /// Each with the reason, if it cannot be read. That is an error only for a node that needs it.
    pub initializers: Vec<(String, TractResult<Arc<Tensor>>)>,
    pub inputs: Vec<Input>,
    onnx: Onnx,
    folder: String,
}

impl File {
    pub fn read(path: &Path) -> TractResult<Self> {
        let real_folder = path.canonicalize()?.parent().map(Path::to_path_buf);
        let onnx = Onnx { provider: Arc::new(ExternalData { real_folder }), ..tract_onnx::onnx() };
        let folder = path.parent().unwrap_or(path).to_string_lossy().into_owned();
        let mut proto = onnx.proto_model_for_path(path)?;
        let tensors = std::mem::take(&mut proto.graph.as_mut().context("it has no graph")?.initializer);
        let mut file = Self { proto, initializers: Vec::new(), inputs: Vec::new(), onnx, folder };
        // Each tensor's bytes are freed as soon as they are copied.
        let context = file.context();
        let load = |tensor| (context.load_tensor(&tensor).map(Arc::new), tensor.name);
        file.initializers = tensors.into_iter().map(load).map(|(tensor, name)| (name, tensor)).collect();
        let is_input = |info: &&ValueInfoProto| file.initializers.iter().all(|(name, _)| *name != info.name);
        let declared = |info: &ValueInfoProto| file.declared(info).with_context(|| format!("input `{}`", info.name));
        file.inputs = file.graph().input.iter().filter(is_input).map(declared).collect::<TractResult<_>>()?;
        Ok(file)
    }

    /// Refuses the first node that no input could make runnable, for lack of its operator or its weights.
    pub fn check(&self) -> TractResult<()> {
        let unreadable = self.initializers.iter().filter_map(|(name, tensor)| Some((name, tensor.as_ref().err()?)));
        let (context, unreadable) = (self.context(), HashMap::<_, _>::from_iter(unreadable));
        for node in needed_nodes(self.graph())? {
            check_operator(&context, node)?;
            if let Some((name, error)) = node.input.iter().find_map(|name| unreadable.get_key_value(name)) {
                bail!("cannot read `{name}`: {error:#}");
            }
        }
        Ok(())
    }

    pub fn graph(&self) -> &GraphProto {
        self.proto.graph.as_ref().expect("reading checked that it has one")
    }

    pub fn context(&self) -> ParsingContext<'_> {
        let standard = self.proto.opset_import.iter().find(|import| matches!(&*import.domain, "" | "ai.onnx"));
        ParsingContext {
            onnx_operator_set_version: standard.map_or(0, |import| import.version),
            framework: &self.onnx,
            model: &self.proto,
            parent_graphs: vec![self.graph()],
            model_dir: Some(&self.folder),
            template: InferenceModel::default(),
        }
    }

    fn declared(&self, info: &ValueInfoProto) -> TractResult<Input> {
        let Some(type_proto::Value::TensorType(tensor)) = info.r#type.as_ref().and_then(|r#type| r#type.value.as_ref())
        else {
            bail!("it is not a tensor");
        };
        let dim = |(axis, value): (usize, &Option<dimension::Value>)| match value {
            Some(dimension::Value::DimValue(len @ 0..)) => Dim::Fixed(*len as usize),
            Some(dimension::Value::DimParam(name)) if !["", "?"].contains(&&**name) => Dim::Named(name.clone()),
            _ => Dim::Named(format!("{}.{axis}", info.name)),
        };
        Ok(Input {
            name: info.name.clone(),
            datum_type: DataType::try_from(tensor.elem_type)?.try_into()?,
            shape: tensor
                .shape
                .as_ref()
                .map(|shape| shape.dim.iter().map(|dim| &dim.value).enumerate().map(dim).collect()),
            table_rows: self.table_rows(&info.name, 0),
        })
    }

    fn table_rows(&self, indices: &str, depth: usize) -> Option<usize> {
        const MAX_DEPTH: usize = 8;
        let rows = self.graph().node.iter().filter_map(|node| match (&*node.op_type, &node.input[..]) {
            ("Gather" | "GatherBlockQuantized", [table, own, ..]) if own == indices => {
                let table = self.initializers.iter().find(|(name, _)| name == table)?.1.as_ref().ok()?;
                let axis = node.get_attr_opt::<i64>("axis").ok()?.unwrap_or(0);
                table.shape().get(axis.checked_rem_euclid(table.rank() as i64)? as usize).copied()
            }
            ("Cast" | "Flatten" | "Identity" | "Reshape" | "Squeeze" | "Transpose" | "Unsqueeze", [own, ..])
                if own == indices && depth < MAX_DEPTH =>
            {
                self.table_rows(node.output.first()?, depth + 1)
            }
            _ => None,
        });
        rows.min()
    }
}
