//! A model that is loaded from its file, and planned for the inputs that it is given.

mod external;
mod file;
mod signature;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use tract_onnx::tract_core::internal::*;

pub use self::external::ExternalData;
use self::file::File;
pub use self::file::{Dim, Input};
use self::signature::Signature;
use crate::Millstone;

/// Each plan has its own packed weights.
const MAX_PLANS: usize = 4;

/// An ONNX model on millstone, from [`Millstone::load`]. Any number of threads can run it at once.
///
/// Most models have one [`Plan`] for inputs of all lengths. Inputs that no plan serves get another, for which the file
/// is read again.
#[derive(Debug)]
pub struct Model {
    millstone: Millstone,
    path: PathBuf,
    /// The file's size and date when it was first read.
    stamp: (u64, Option<SystemTime>),
    inputs: Vec<Input>,
    outputs: Vec<String>,
    implied_lengths: HashMap<String, usize>,
    /// The latest used is the last.
    plans: Mutex<Vec<Arc<Plan>>>,
}

/// A model as it runs on some inputs.
#[derive(Debug)]
pub struct Plan {
    runnable: Arc<TypedRunnableModel>,
    signature: Signature,
}

impl Plan {
    /// tract's plan, for those who step through its nodes. It is right only for inputs that [`Model::plan`] gives it for.
    pub fn runnable(&self) -> &Arc<TypedRunnableModel> {
        &self.runnable
    }

    /// The dimensions that it has only one length of, and the small inputs that it has only one value of.
    pub fn fixed(&self) -> &[String] {
        &self.signature.fixed
    }
}

fn stamp(path: &Path) -> TractResult<(u64, Option<SystemTime>)> {
    let metadata = fs::metadata(path)?;
    Ok((metadata.len(), metadata.modified().ok()))
}

impl Model {
    pub(crate) fn load(millstone: &Millstone, path: &Path) -> TractResult<Self> {
        let path = std::path::absolute(path)?;
        let (stamp, file) = (stamp(&path)?, File::read(&path)?);
        file.check()?;
        let (inputs, outputs) =
            (file.inputs.clone(), file.graph().output.iter().map(|output| output.name.clone()).collect());
        let general = match signature::most_general(&file, None, false) {
            // The first run's inputs may settle what is open.
            Err(_) if signature::is_open(&inputs) => None,
            general => Some(general?),
        };
        let implied_lengths =
            general.iter().flat_map(|(_, signature)| signature.assumptions.forced_lengths()).collect();
        let (millstone, plans) = (millstone.clone(), Mutex::default());
        let mut model = Self { millstone, path, stamp, inputs, outputs, implied_lengths, plans };
        if let Some(general) = general.filter(|_| !model.millstone.fixes_shapes) {
            match model.finish(general, file) {
                Err(_) if signature::is_open(&model.inputs) => {}
                plan => model.plans = vec![plan?].into(),
            }
        }
        Ok(model)
    }

    fn finish(&self, (graph, signature): (TypedModel, Signature), file: File) -> TractResult<Arc<Plan>> {
        // The graph now has the only copy of the weights, so each is freed as soon as it is packed.
        drop(file);
        Ok(Arc::new(Plan { runnable: self.millstone.lower(graph, &self.outputs)?.into_runnable()?, signature }))
    }

    /// In the order in which [`run`](Model::run) takes them.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// In the order in which [`run`](Model::run) gives them.
    pub fn output_names(&self) -> &[String] {
        &self.outputs
    }

    /// The one length that a named dimension is known to take, such as the channels that a convolution expects.
    pub fn implied_length(&self, name: &str) -> Option<usize> {
        self.implied_lengths.get(name).copied()
    }

    /// Runs the model.
    pub fn run(&self, inputs: TVec<TValue>) -> TractResult<TVec<TValue>> {
        self.plan(&inputs)?.runnable.run(inputs)
    }

    /// The plan for these inputs, which is built now if there is none.
    pub fn plan(&self, inputs: &[TValue]) -> TractResult<Arc<Plan>> {
        self.check(inputs)?;
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        let plan = match plans.iter().rposition(|plan| plan.signature.accepts(inputs)) {
            Some(index) => plans.remove(index),
            None => self.build(inputs).with_context(|| {
                let shapes = Vec::from_iter(inputs.iter().map(|input| input.shape()));
                format!("cannot load {} for inputs of shapes {shapes:?}", self.path.display())
            })?,
        };
        if plans.len() == MAX_PLANS {
            plans.remove(0);
        }
        plans.push(plan.clone());
        Ok(plan)
    }

    fn build(&self, inputs: &[TValue]) -> TractResult<Arc<Plan>> {
        ensure!(stamp(&self.path)? == self.stamp, "the file has changed since it was loaded");
        let file = File::read(&self.path)?;
        let general = signature::most_general(&file, Some(inputs), self.millstone.fixes_shapes)?;
        // tract generates the code for some of its nodes only if their lengths are numbers.
        self.finish(general, file).or_else(|_| {
            let file = File::read(&self.path)?;
            self.finish(signature::most_general(&file, Some(inputs), true)?, file)
        })
    }

    fn check(&self, inputs: &[TValue]) -> TractResult<()> {
        ensure!(
            inputs.len() == self.inputs.len(),
            "the model takes {} inputs, not {}",
            self.inputs.len(),
            inputs.len()
        );
        for (Input { name, datum_type, shape, .. }, input) in self.inputs.iter().zip(inputs) {
            let (own_type, own) = (input.datum_type(), input.shape());
            ensure!(
                own_type == *datum_type,
                "input `{name}`: its type is {own_type:?}, but the model takes {datum_type:?}"
            );
            let fits = |(dim, &len): (&Dim, &usize)| matches!(dim, Dim::Named(_)) || *dim == Dim::Fixed(len);
            if let Some(shape) =
                shape.as_ref().filter(|shape| shape.len() != own.len() || !shape.iter().zip(own).all(fits))
            {
                let shape = Vec::from_iter(shape.iter().map(Dim::to_string)).join(", ");
                bail!("input `{name}`: its shape is {own:?}, but the model takes [{shape}]");
            }
        }
        Ok(())
    }
}
