//! Many nodes of the model, as one program.

use std::fmt;
use std::sync::{Arc, OnceLock};

use millstone::Executor;
use millstone_graph::{Host, Profile, Program, Type};
use tract_onnx::tract_core::internal::*;

use super::{Operator, datum_type_of, lend};

const CACHE_LINE: usize = 64;

#[derive(Default)]
pub struct Island {
    /// It is compiled once the model has let go of the weights, so that each is freed as soon as it is packed.
    pub program: Arc<OnceLock<Program>>,
    pub executor: Option<Arc<dyn Executor + Send>>,
    pub defines_lengths: bool,
}

struct Outputs(Vec<Option<Tensor>>);

impl Host for Outputs {
    fn output(&mut self, index: usize, kind: Type, dims: &[usize]) -> TractResult<millstone_graph::Tensor> {
        self.0.resize_with(self.0.len().max(index + 1), || None);
        // SAFETY: the program writes each element before anything reads it. The tensor's memory stays put until then.
        unsafe {
            let tensor = self.0[index].insert(Tensor::uninitialized_aligned_dt(datum_type_of(kind), dims, CACHE_LINE)?);
            millstone_graph::ask_for_huge_pages(tensor.as_bytes_mut());
            millstone_graph::Tensor::of_host(kind, dims, tensor.as_bytes_mut().as_mut_ptr(), None)
        }
    }
}

fn lend_all(inputs: &[TValue]) -> TractResult<Vec<millstone_graph::Tensor>> {
    inputs.iter().map(|input| lend(input.clone().into_arc_tensor())).collect()
}

impl Island {
    fn parts(&self) -> TractResult<(&Program, Option<&dyn Executor>)> {
        Ok((self.program.get().context("it was not compiled")?, self.executor.as_deref().map(|executor| executor as _)))
    }

    pub fn profile(&self, inputs: &[TValue], traces: bool) -> TractResult<Vec<Profile>> {
        let (program, executor) = self.parts()?;
        program.profile(lend_all(inputs)?, executor, traces)
    }
}

impl Operator for Island {
    fn name(&self) -> &str {
        "Island"
    }

    fn run(&self, inputs: &[TValue]) -> TractResult<TVec<TValue>> {
        let ((program, executor), mut outputs) = (self.parts()?, Outputs(Vec::new()));
        program.run(lend_all(inputs)?, executor, &mut outputs)?;
        Ok(outputs.0.into_iter().flatten().map(TValue::from).collect())
    }

    fn defines_lengths(&self) -> bool {
        self.defines_lengths
    }
}

impl fmt::Debug for Island {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Island({} threads)", self.executor.as_ref().map_or(1, |executor| executor.threads()))
    }
}
