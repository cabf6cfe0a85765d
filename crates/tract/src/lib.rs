//! Runs [tract](tract_onnx)'s ONNX models on [millstone]'s kernels.
//!
//! ```no_run
//! use millstone_tract::Millstone;
//! use tract_onnx::prelude::*;
//!
//! let mut model = millstone_tract::onnx().model_for_path("model.onnx")?.into_typed()?;
//! model.transform(&Millstone::new())?;
//! let model = model.into_optimized()?.into_runnable()?;
//! # TractResult::Ok(())
//! ```
//!
//! [`Millstone`] replaces the nodes that it recognises, and leaves all others to tract. [`onnx`] is tract's own loader,
//! except that it keeps the scales and the accuracy level of `MatMulNBits`.

mod layout;
mod lower;
mod nbits;
mod operators;

use std::fmt;
use std::sync::Arc;

use millstone::{Engine, Executor, Pool};
use tract_onnx::Onnx;
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::transform::ModelTransform;

use self::operators::{Fused, Runtime};

/// The transform that puts a model on millstone. Apply it before tract optimises the model.
///
/// Weights are packed once, for any batch and sequence length, and the model lets go of the originals.
#[derive(Clone, Default)]
pub struct Millstone {
    executor: Option<Arc<dyn Executor + Send>>,
    avoids_winograd: bool,
}

impl Millstone {
    /// A transform whose models run on the calling thread.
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

    /// Convolves with plain sums only. By default, 3 x 3 filters use [Winograd's](millstone::Filters::winograd), which
    /// are faster but take more memory and round otherwise.
    #[must_use]
    pub fn without_winograd(self) -> Self {
        Self { avoids_winograd: true, ..self }
    }
}

impl ModelTransform for Millstone {
    fn name(&self) -> StaticName {
        "millstone".into()
    }

    fn transform(&self, model: &mut TypedModel) -> TractResult<()> {
        // A bad `TRACT_CPU_ISA` is reported here, while the model is still whole.
        Engine::native()?;
        model.declutter()?;
        *model = lower::lower(std::mem::take(model), Runtime::new(self.executor.clone()), !self.avoids_winograd)?;
        // glibc would keep the original weights' pages for as long as anything lies above them in its heap.
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        // SAFETY: it only releases memory that is already free.
        unsafe {
            libc::malloc_trim(0)
        };
        Ok(())
    }
}

impl fmt::Debug for Millstone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Millstone({} threads)", self.executor.as_ref().map_or(1, |executor| executor.threads()))
    }
}

/// [`tract_onnx::onnx`], with `MatMulNBits` on millstone.
///
/// tract's own rounds the scales to `f16` and forgets `accuracy_level` as it loads, too early for a transform.
pub fn onnx() -> Onnx {
    let mut onnx = tract_onnx::onnx();
    onnx.op_register.insert(nbits::NAME, nbits::parse);
    onnx
}

/// The names of the kernels and routines that serve a node on these inputs, or `None` if the node is tract's.
///
/// It runs the node once to find out.
pub fn kernels(node: &TypedNode, inputs: &[TValue]) -> TractResult<Option<Vec<&'static str>>> {
    node.op_as::<Fused>().map(|fused| fused.kernels(inputs)).transpose()
}
