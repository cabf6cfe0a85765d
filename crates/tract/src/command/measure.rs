//! Loading a model on either backend, and timing it.

use std::path::Path;
use std::time::{Duration, Instant};

use millstone_tract::Millstone;
use serde::Serialize;
use tract_linalg::multithread::Executor;
use tract_onnx::prelude::InferenceModel;
use tract_onnx::tract_core::internal::*;
use tract_onnx::tract_core::plan::eval;

use crate::npz::Named;
use crate::report::NodeTime;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    /// tract with millstone.
    Millstone,
    /// Plain tract.
    Tract,
}

pub fn timed<T>(work: impl FnOnce() -> TractResult<T>) -> TractResult<(T, Duration)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed()))
}

fn median(times: &mut [Duration]) -> Duration {
    *times.select_nth_unstable(times.len() / 2).1
}

impl Backend {
    pub fn parse(self, path: &Path) -> TractResult<InferenceModel> {
        let onnx = if self == Self::Millstone { millstone_tract::onnx() } else { tract_onnx::onnx() };
        // Exporters name the outputs' dimensions freely, and tract refuses names that it cannot prove.
        let onnx = onnx.with_ignore_output_shapes(true).with_ignore_value_info(true);
        onnx.model_for_path(path).with_context(|| format!("cannot load {}", path.display()))
    }
}

pub struct Session {
    state: TypedSimpleState,
    names: Vec<String>,
}

impl Session {
    pub fn new(backend: Backend, mut model: TypedModel, threads: usize) -> TractResult<Self> {
        let name = |&outlet: &OutletId| model.outlet_label(outlet).unwrap_or(&model.node(outlet.node).name).to_owned();
        let names = model.outputs.iter().map(name).collect();
        let mut options = RunOptions::default();
        match backend {
            Backend::Millstone => model.transform(&Millstone::new().threads(threads))?,
            Backend::Tract => options.executor = (threads > 1).then(|| Executor::multithread(threads)),
        }
        Ok(Self { state: model.into_optimized()?.into_runnable_with_options(&options)?.spawn()?, names })
    }

    /// The outputs, and the median time of the runs after the first.
    pub fn time(&mut self, inputs: &TVec<TValue>, budget: Duration) -> TractResult<(Named, Duration)> {
        let (outputs, first) = timed(|| self.state.run(inputs.clone())).context("cannot run the model")?;
        let (start, mut times) = (Instant::now(), Vec::new());
        while start.elapsed() < budget {
            times.push(timed(|| self.state.run(inputs.clone()))?.1);
        }
        let time = if times.is_empty() { first } else { median(&mut times) };
        Ok((self.names.iter().cloned().zip(outputs).collect(), time))
    }

    /// Each node's median time, in the order in which they run.
    pub fn profile(&mut self, inputs: &TVec<TValue>, budget: Duration) -> TractResult<Vec<NodeTime>> {
        let mut nodes = Vec::new();
        self.state.run_plan_with_eval(inputs.clone(), |context, state, node, inputs| {
            let kernels = millstone_tract::kernels(node, &inputs)?.unwrap_or_default();
            let outputs = eval(context, state, node, inputs)?;
            let (name, operator) = (node.name.clone(), node.op.name().into_owned());
            let shape = outputs.first().map_or(Vec::new(), |output| output.shape().to_vec());
            nodes.push((NodeTime { name, operator, shape, kernels, microseconds: 0.0 }, Vec::new()));
            TractResult::Ok(outputs)
        })?;
        let start = Instant::now();
        loop {
            let mut times = nodes.iter_mut().map(|(_, times)| times);
            self.state.run_plan_with_eval(inputs.clone(), |context, state, node, inputs| {
                let (outputs, time) = timed(|| eval(context, state, node, inputs))?;
                times.next().context("a run has more nodes than the first")?.push(time);
                TractResult::Ok(outputs)
            })?;
            if start.elapsed() >= budget {
                break;
            }
        }
        let finish = |(node, mut times): (NodeTime, Vec<_>)| NodeTime {
            microseconds: median(&mut times).as_secs_f64() * 1e6,
            ..node
        };
        Ok(nodes.into_iter().map(finish).collect())
    }
}
