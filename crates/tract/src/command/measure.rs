//! Loading a model on either backend, and timing it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use millstone_tract::{Model, Profile, Trace};
use serde::Serialize;
use tract_linalg::multithread::Executor;
use tract_onnx::Onnx;
use tract_onnx::prelude::InferenceModelExt;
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

/// tract panics on some models, and that is an error like any other.
pub fn unwinding<T>(work: impl FnOnce() -> TractResult<T>) -> TractResult<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        bail!("the model could not be run: {}", message.unwrap_or("tract panicked"))
    })
}

pub struct Session {
    state: TypedSimpleState,
    names: Vec<String>,
    /// What it has only one length or value of.
    pub fixed: Vec<String>,
}

impl Session {
    pub fn on_millstone(model: &Model, inputs: &[TValue]) -> TractResult<Self> {
        let plan = model.plan(inputs)?;
        Ok(Self { state: plan.runnable().spawn()?, names: model.output_names().to_vec(), fixed: plan.fixed().to_vec() })
    }

    /// Plain tract, on symbolic shapes if it can and is let.
    pub fn on_tract(
        path: &Path,
        names: &[String],
        inputs: &[TValue],
        threads: usize,
        is_fixed: bool,
    ) -> TractResult<Self> {
        // Exporters name the outputs' dimensions freely, and tract refuses names that it cannot prove.
        let onnx = Onnx { provider: millstone_tract::onnx().provider, ..tract_onnx::onnx() };
        let mut model = onnx.with_ignore_output_shapes(true).with_ignore_value_info(true).model_for_path(path)?;
        let symbolic = (!is_fixed).then(|| model.clone().into_typed().ok()).flatten();
        let typed = symbolic.map(Ok).unwrap_or_else(|| {
            for (index, input) in inputs.iter().enumerate() {
                model.input_fact_mut(index)?.shape = input.shape().iter().map(TDim::from).collect();
            }
            std::mem::take(&mut model).into_typed()
        });
        drop(model);
        let options =
            RunOptions { executor: (threads > 1).then(|| Executor::multithread(threads)), ..RunOptions::default() };
        let state = typed?.into_optimized()?.into_runnable_with_options(&options)?.spawn()?;
        Ok(Self { state, names: names.to_vec(), fixed: Vec::new() })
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

    /// Each operator's median time, in the order in which they run.
    pub fn profile(&mut self, inputs: &TVec<TValue>, budget: Duration) -> TractResult<Vec<NodeTime>> {
        let (traced, start) = (self.profile_once(inputs, true)?, Instant::now());
        let mut runs = vec![self.profile_once(inputs, false)?];
        while start.elapsed() < budget {
            runs.push(self.profile_once(inputs, false)?);
        }
        let node = |(index, (operator, own)): (usize, (String, Profile))| {
            let time = median(&mut Vec::from_iter(runs.iter().map(|run| run[index].1.time)));
            NodeTime {
                name: own.name,
                operator,
                shape: own.dims,
                kernels: own.trace.kernels,
                microseconds: time.as_secs_f64() * 1e6,
            }
        };
        Ok(traced.into_iter().enumerate().map(node).collect())
    }

    /// Each of tract's nodes, and each operator within millstone's, with what it is called.
    fn profile_once(&mut self, inputs: &TVec<TValue>, traces: bool) -> TractResult<Vec<(String, Profile)>> {
        let mut all = Vec::new();
        self.state.run_plan_with_eval(inputs.clone(), |context, state, node, inputs| {
            let parts = millstone_tract::profile(node, &inputs, traces)?;
            let (outputs, time) = timed(|| eval(context, state, node, inputs))?;
            let called = |part: Profile| {
                (
                    format!(
                        "Millstone{}",
                        if part.trace.passes.is_empty() { "View".into() } else { part.trace.passes.join("+") }
                    ),
                    part,
                )
            };
            let dims = outputs.first().map_or(Vec::new(), |output| output.shape().to_vec());
            let whole =
                (node.op.name().into_owned(), Profile { name: node.name.clone(), dims, trace: Trace::default(), time });
            all.extend(parts.map_or(vec![whole], |parts| parts.into_iter().map(called).collect()));
            TractResult::Ok(outputs)
        })?;
        Ok(all)
    }
}
