//! What the command prints, as tables or as JSON.

use std::time::Duration;
use std::{fmt, fs};

use comfy_table::{Table, presets};
use millstone_models::printable;
use serde::Serialize;
use tract_onnx::tract_core::internal::*;

use crate::measure::Backend;
use crate::npz::Named;

#[derive(Serialize)]
pub struct Report {
    threads: usize,
    /// Whether the model was built for only one length of some dimensions, or one value of some inputs.
    fixed: bool,
    /// Their names, on millstone.
    fixed_names: Vec<String>,
    /// Why plain tract gave nothing to compare with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tract_error: Option<String>,
    /// The CPU features that tract is using.
    tract_features: String,
    inputs: Vec<Described>,
    pub outputs: Vec<Output>,
    pub times: Vec<Timing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Memory>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profile: Vec<NodeTime>,
}

#[derive(Serialize)]
struct Described {
    name: String,
    r#type: String,
    shape: Vec<usize>,
}

#[derive(Serialize)]
pub struct Output {
    #[serde(flatten)]
    tensor: Described,
    /// The greatest distance from tract's output, over its largest value. Infinity becomes `null` in JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    difference: Option<f64>,
}

#[derive(Serialize)]
pub struct Timing {
    backend: Backend,
    load_ms: f64,
    run_ms: f64,
}

#[derive(Serialize)]
pub struct Memory {
    resident_mib: f64,
    peak_mib: f64,
}

#[derive(Serialize)]
pub struct NodeTime {
    pub name: String,
    pub operator: String,
    pub shape: Vec<usize>,
    /// None if the node is tract's.
    pub kernels: Vec<&'static str>,
    pub microseconds: f64,
}

impl Report {
    pub fn new(threads: usize, is_fixed: bool, fixed_names: Vec<String>, inputs: &Named) -> Self {
        let tract_features = format!("{:?}", tract_linalg::isa::native());
        Self {
            threads,
            fixed: is_fixed || !fixed_names.is_empty(),
            fixed_names,
            tract_error: None,
            tract_features,
            inputs: inputs.iter().map(|(name, tensor)| Described::new(name, tensor)).collect(),
            outputs: vec![],
            times: vec![],
            memory: None,
            profile: vec![],
        }
    }

    pub fn is_within(&self, tolerance: f64) -> bool {
        self.outputs.iter().filter_map(|output| output.difference).all(|difference| difference <= tolerance)
    }
}

impl Described {
    fn new(name: &str, tensor: &Tensor) -> Self {
        Self {
            name: name.into(),
            r#type: format!("{:?}", tensor.datum_type()).to_lowercase(),
            shape: tensor.shape().to_vec(),
        }
    }

    fn row(&self, role: &str, difference: Option<f64>) -> [String; 5] {
        let difference = difference.map_or(String::new(), |difference| format!("{difference:.1e}"));
        [role.into(), self.name.clone(), self.r#type.clone(), format!("{:?}", self.shape), difference]
    }
}

impl Output {
    pub fn new(name: &str, tensor: &Tensor, plain: Option<&Tensor>) -> Self {
        let difference = |plain| if tensor == plain { 0.0 } else { difference(tensor, plain).unwrap_or(f64::INFINITY) };
        Self { tensor: Described::new(name, tensor), difference: plain.map(difference) }
    }
}

/// Values that are not finite must match.
fn difference(ours: &Tensor, theirs: &Tensor) -> TractResult<f64> {
    ensure!(ours.shape() == theirs.shape());
    let (ours, theirs) = (ours.cast_to::<f64>()?, theirs.cast_to::<f64>()?);
    let (mut distance, mut largest) = (0f64, f64::MIN_POSITIVE);
    for (&ours, &theirs) in ours.to_plain_array_view::<f64>()?.iter().zip(theirs.to_plain_array_view::<f64>()?) {
        if ours.is_finite() && theirs.is_finite() {
            (distance, largest) = (distance.max((ours - theirs).abs()), largest.max(theirs.abs()));
        } else {
            ensure!(ours == theirs || ours.is_nan() && theirs.is_nan());
        }
    }
    Ok(distance / largest)
}

impl Timing {
    pub fn new(backend: Backend, load: Duration, run: Duration) -> Self {
        Self { backend, load_ms: load.as_secs_f64() * 1e3, run_ms: run.as_secs_f64() * 1e3 }
    }
}

impl Memory {
    /// Only Linux says.
    pub fn of_process() -> Option<Self> {
        let status = fs::read_to_string("/proc/self/status").ok()?;
        let mib = |field| {
            let kib = status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?;
            Some(kib.parse::<f64>().ok()? / 1024.0)
        };
        Some(Self { resident_mib: mib("VmRSS:")?, peak_mib: mib("VmHWM:")? })
    }
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows = rows.map(|cells| cells.map(|cell| printable(&cell)));
    Table::new().load_preset(presets::NOTHING).set_header(header).add_rows(rows).trim_fmt()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.profile.is_empty() {
            let rows = self.profile.iter().map(|node| {
                let (time, shape) = (format!("{:9.1}", node.microseconds), format!("{:?}", node.shape));
                [time, node.operator.clone(), shape, node.name.clone(), node.kernels.join(" ")]
            });
            writeln!(f, "{}\n", table(["       µs", "operator", "output", "node", "kernels"], rows))?;
        }
        let inputs = self.inputs.iter().map(|input| input.row("input", None));
        let outputs = self.outputs.iter().map(|output| output.tensor.row("output", output.difference));
        writeln!(f, "{}\n", table(["", "name", "type", "shape", "off tract's by"], inputs.chain(outputs)))?;
        let rows = self.times.iter().map(|Timing { backend, load_ms, run_ms }| {
            [format!("{backend:?}").to_lowercase(), format!("{load_ms:.0} ms"), format!("{run_ms:.3} ms")]
        });
        write!(f, "{}", table([&format!("threads: {}", self.threads), "load", "run"], rows))?;
        if !self.fixed_names.is_empty() {
            write!(f, "\n\n fixed: {}", printable(&self.fixed_names.join(", ")))?;
        }
        if let Some(error) = &self.tract_error {
            write!(f, "\n\n plain tract failed: {}", printable(error))?;
        }
        if let [ours, plain] = &self.times[..] {
            write!(f, "\n\n millstone runs at {:.2} times tract's speed", plain.run_ms / ours.run_ms)?;
        }
        if let Some(Memory { resident_mib, peak_mib }) = self.memory {
            write!(f, "\n\n memory: {resident_mib:.0} MiB now, {peak_mib:.0} MiB at its peak")?;
        }
        Ok(())
    }
}
