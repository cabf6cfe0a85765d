//! `millstone-onnx`: runs an ONNX model on tract with millstone, beside plain tract.

mod inputs;
mod isa;
mod measure;
mod npz;
mod report;
mod shapes;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::panic;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use millstone_models::{printable, printable_json};
use tract_onnx::prelude::InferenceModelExt;
use tract_onnx::tract_core::internal::*;

use self::measure::{Backend, Session, timed};
use self::npz::Named;
use self::report::{Memory, Output, Report, Timing};

/// Runs an ONNX model on tract with millstone, compares its outputs with plain tract's, and prints both times.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// The .onnx file.
    model: PathBuf,
    /// The length of a symbolic dimension. By default the first axis of an input is 1, and any other is 128.
    #[arg(long = "dim", value_name = "NAME=LENGTH", value_parser = parse_dim)]
    dims: Vec<(String, usize)>,
    /// Build the model for these inputs' shapes alone, as happens anyway if tract cannot keep them symbolic.
    #[arg(long)]
    fixed: bool,
    /// Threads, counting the caller's.
    #[arg(long, default_value = "1")]
    threads: NonZeroUsize,
    /// Read inputs by name from this file. Those that it lacks are made up.
    #[arg(long, value_name = "FILE.npz")]
    inputs: Option<PathBuf>,
    /// Write the inputs to this file.
    #[arg(long, value_name = "FILE.npz")]
    save_inputs: Option<PathBuf>,
    /// Write the outputs to this file: millstone's, unless only tract runs.
    #[arg(long, value_name = "FILE.npz")]
    outputs: Option<PathBuf>,
    /// Run just one of the two, and report the process's memory.
    #[arg(long)]
    only: Option<Backend>,
    /// Time each for about this long. At 0, the first run is the only one.
    #[arg(long, default_value = "1", value_parser = parse_seconds)]
    seconds: Duration,
    /// Exit with 1 if an output differs from tract's by more than this share of its largest value.
    #[arg(long, conflicts_with = "only")]
    tolerance: Option<f64>,
    /// Time each node, and name the kernels that served it.
    #[arg(long)]
    profile: bool,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

fn parse_dim(text: &str) -> TractResult<(String, usize)> {
    let (name, len) = text.rsplit_once('=').context("it has no `=`")?;
    Ok((name.into(), len.parse()?))
}

fn parse_seconds(text: &str) -> TractResult<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// The model with its types inferred, and the shapes of its inputs. Sets `fixed` if it has to fix them.
fn load(
    options: &Options,
    backend: Backend,
    given: &Named,
    fixed: &mut bool,
) -> TractResult<(TypedModel, Vec<TVec<usize>>)> {
    let mut model = backend.parse(&options.model)?;
    let shapes = shapes::settle(&model, &options.dims, given)?;
    if !*fixed && let Ok(model) = model.clone().into_typed() {
        return Ok((model, shapes));
    }
    *fixed = true;
    shapes::fix(&mut model, &shapes)?;
    let context = || format!("cannot load {} for inputs of shapes {shapes:?}", options.model.display());
    Ok((model.into_typed().with_context(context)?, shapes))
}

fn run(options: &Options) -> TractResult<Report> {
    let backends = options.only.map_or(vec![Backend::Millstone, Backend::Tract], |only| vec![only]);
    let mut tensors = options.inputs.as_deref().map(npz::read).transpose()?.unwrap_or_default();
    let (mut report, mut results) = (Report::new(options.threads.get(), options.fixed), Vec::new());
    for backend in backends {
        let ((model, shapes), loading) = timed(|| load(options, backend, &tensors, &mut report.fixed))?;
        if results.is_empty() {
            tensors = inputs::complete(&model, &shapes, &tensors)?;
        }
        let inputs: TVec<TValue> = tensors.iter().map(|(_, tensor)| tensor.clone()).collect();
        let (mut session, preparing) = timed(|| Session::new(backend, model, options.threads.get()))?;
        let (outputs, run) = session.time(&inputs, options.seconds)?;
        report.times.push(Timing::new(backend, loading + preparing, run));
        if results.is_empty() {
            report.describe_inputs(&tensors);
            report.memory = options.only.and_then(|_| Memory::of_process());
            if options.profile {
                report.profile = session.profile(&inputs, options.seconds)?;
            }
            for (path, tensors) in [(&options.save_inputs, &tensors), (&options.outputs, &outputs)] {
                path.as_deref().map_or(Ok(()), |path| npz::write(path, tensors))?;
            }
        }
        results.push(outputs);
    }
    for (index, (name, tensor)) in results[0].iter().enumerate() {
        report.outputs.push(Output::new(name, tensor, results.get(1).map(|plain| &*plain[index].1)));
    }
    Ok(report)
}

fn main() -> ExitCode {
    let options = Options::parse();
    // Panics and errors quote the model's names.
    panic::set_hook(Box::new(|panic| eprintln!("millstone-onnx: {}", printable(&panic.to_string()))));
    // SAFETY: no other thread has started.
    let outcome = unsafe { isa::respell_for_tract() }.and_then(|()| {
        // tract panics on some broken models, and the hook has printed why.
        let report = panic::catch_unwind(|| run(&options)).unwrap_or_else(|_| bail!("the model could not be run"))?;
        let text =
            if options.json { printable_json(&serde_json::to_string_pretty(&report)?) } else { report.to_string() };
        match writeln!(io::stdout(), "{text}") {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(report),
        }
    });
    match outcome {
        Ok(report) if options.tolerance.is_none_or(|tolerance| report.is_within(tolerance)) => ExitCode::SUCCESS,
        Ok(_) => {
            eprintln!("millstone-onnx: the outputs differ from tract's by more than the tolerance");
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("millstone-onnx: {}", printable(&format!("{error:#}")));
            ExitCode::from(2)
        }
    }
}
