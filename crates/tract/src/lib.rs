//! Runs ONNX models on [millstone]'s kernels, with [tract](tract_onnx) for the other operators.
//!
//! ```no_run
//! use millstone_tract::Millstone;
//! use tract_onnx::prelude::*;
//!
//! let model = Millstone::new().load("model.onnx")?;
//! let outputs = model.run(tvec!(Tensor::zero::<f32>(&[1, 3, 224, 224])?.into()))?;
//! # TractResult::Ok(())
//! ```
//!
//! A program that builds its own tract models applies [`Millstone`] as a transform, best on one that [`onnx`] loaded:
//!
//! ```no_run
//! # use millstone_tract::Millstone;
//! # use tract_onnx::prelude::*;
//! let mut model = millstone_tract::onnx().model_for_path("model.onnx")?.into_typed()?;
//! model.transform(&Millstone::new())?;
//! let model = model.into_optimized()?.into_runnable()?;
//! # TractResult::Ok(())
//! ```

mod graph;
mod import;
mod lower;
mod model;
mod operators;
mod seal;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use millstone::{Engine, Executor, Pool};
pub use millstone_graph::{Profile, Trace};
use tract_onnx::Onnx;
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::transform::ModelTransform;

use self::model::ExternalData;
pub use self::model::{Dim, Input, Model, Plan};
use self::operators::{Island, Own};

/// Puts models on millstone: those that it [loads](Millstone::load), or as a transform, before tract optimises them.
///
/// Weights are packed once, for any batch and sequence length, and the model lets go of the originals.
#[derive(Clone, Default)]
pub struct Millstone {
    executor: Option<Arc<dyn Executor + Send>>,
    allows_winograd: bool,
    fixes_shapes: bool,
}

impl Millstone {
    /// For models that run on the calling thread.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives the models a [`Pool`] of at most this many threads, counting the caller's.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        self.executor(Arc::new(Pool::with_threads(threads)))
    }

    /// Runs the models on these threads.
    #[must_use]
    pub fn executor(self, executor: Arc<dyn Executor + Send>) -> Self {
        Self { executor: Some(executor), ..self }
    }

    /// Convolves with [Winograd's](millstone::Filters::winograd) sums where they are faster. Their error follows the
    /// largest inputs of a window, even under taps that are 0, and an infinite input gives NaN.
    #[must_use]
    pub fn with_winograd(self) -> Self {
        Self { allows_winograd: true, ..self }
    }

    /// Convolves with plain sums only, which is the default.
    #[must_use]
    pub fn without_winograd(self) -> Self {
        Self { allows_winograd: false, ..self }
    }

    /// Has a loaded model build a plan for each shape of its inputs, even if one plan could serve them all.
    #[must_use]
    pub fn with_fixed_shapes(self) -> Self {
        Self { fixes_shapes: true, ..self }
    }

    /// Loads an ONNX file, whose symbolic dimensions stay symbolic as far as its nodes allow.
    pub fn load(&self, path: impl AsRef<Path>) -> TractResult<Model> {
        Engine::native()?;
        Model::load(self, path.as_ref()).with_context(|| format!("cannot load {}", path.as_ref().display()))
    }

    fn lower(&self, simplified: TypedModel, output_names: &[String]) -> TractResult<TypedModel> {
        let model = lower::lower(simplified, self)?;
        let model = seal::seal(model, output_names)?;
        millstone_graph::release_free_memory();
        Ok(model)
    }
}

impl ModelTransform for Millstone {
    fn name(&self) -> StaticName {
        "millstone".into()
    }

    fn transform(&self, model: &mut TypedModel) -> TractResult<()> {
        // A bad `TRACT_CPU_ISA` is reported here, while the model is still whole.
        Engine::native()?;
        let name = |&output: &OutletId| model.outlet_label(output).unwrap_or(&model.node(output.node).name).to_owned();
        let names: Vec<_> = model.outputs.iter().map(name).collect();
        *model = self.lower(graph::simplified(std::mem::take(model))?, &names)?;
        Ok(())
    }
}

impl fmt::Debug for Millstone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Millstone({} threads)", self.executor.as_ref().map_or(1, |executor| executor.threads()))
    }
}

/// [`tract_onnx::onnx`], with our own versions of the operators that it misreads as it loads, too early for a transform.
///
/// Among them are attention, convolution, pooling and `MatMulNBits`. It also keeps the outputs' names, and finds
/// external data in Hugging Face's cache.
pub fn onnx() -> Onnx {
    let mut onnx = Onnx { provider: Arc::new(ExternalData::default()), ..tract_onnx::onnx() };
    import::register(&mut onnx);
    onnx
}

/// The names of the kernels and routines that serve a node on these inputs, or `None` if the node is tract's.
///
/// It runs the node once to find out.
pub fn kernels(node: &TypedNode, inputs: &[TValue]) -> TractResult<Option<Vec<&'static str>>> {
    Ok(profile(node, inputs, true)?.map(|parts| parts.into_iter().flat_map(|part| part.trace.kernels).collect()))
}

/// Runs one of millstone's nodes, each of which stands for many of the model's, and tells of each operator in it.
/// It gives `None` if the node is tract's.
pub fn profile(node: &TypedNode, inputs: &[TValue], traces: bool) -> TractResult<Option<Vec<Profile>>> {
    Own::operator_of::<Island>(&*node.op).map(|island| island.profile(inputs, traces)).transpose()
}
