//! What the benchmark prints.

use itertools::Itertools;
use millstone::isa::Cpu;
use serde::Serialize;

use super::ceiling::Ceiling;
use super::check::Verdict;
use super::matrix::Matrix;
use super::measure::Run;
use super::model::{self, Skipped};
use crate::isa;
use crate::output::Column::{Number, Prose, Word};
use crate::output::{self, NONE, Report, count, feature_names, printable};

/// Longer names lose their start, since a tensor's name ends with what tells it apart.
const NAME_WIDTH: usize = 48;

#[derive(Serialize)]
pub struct Benchmark {
    cpu: &'static str,
    features: Vec<&'static str>,
    threads: usize,
    ceilings: Vec<Ceiling>,
    matrices: usize,
    skipped: usize,
    skipped_by_reason: Skipped,
    correct: bool,
    results: Vec<Row>,
    totals: Vec<Total>,
}

/// The matrices of one format and shape, at one number of tokens.
#[derive(Serialize)]
pub struct Row {
    names: Vec<String>,
    weights: &'static str,
    m: usize,
    k: usize,
    n: usize,
    kernel: &'static str,
    extractor: Option<&'static str>,
    /// The type that the kernel multiplies, whose ceiling it is held to.
    multiplies: &'static str,
    #[serde(flatten)]
    speed: Speed,
    /// The names of those whose outputs were wrong.
    wrong: Vec<String>,
    unchecked_features: usize,
}

/// Every matrix once, at one number of tokens.
#[derive(Serialize)]
struct Total {
    n: usize,
    matrices: usize,
    #[serde(flatten)]
    speed: Speed,
    seconds_per_token: f64,
}

#[derive(Serialize)]
struct Speed {
    seconds: f64,
    gops: f64,
    share_of_ceiling: Option<f64>,
}

impl Speed {
    fn cells(&self) -> [String; 3] {
        let share = self.share_of_ceiling.map_or(NONE.into(), |share| format!("{:.0}%", 100.0 * share));
        [output::time(self.seconds), format!("{:.1}", self.gops), share]
    }
}

impl Row {
    /// A row with no matrices yet.
    pub fn new(&Matrix { format, m, k, .. }: &Matrix, run: &Run) -> Self {
        let gops = 2.0 * m as f64 * k as f64 * run.tokens as f64 / run.seconds / 1e9;
        Self {
            names: Vec::new(),
            weights: format.name(),
            m,
            k,
            n: run.tokens,
            kernel: run.choice.kernel.name,
            extractor: run.choice.extractor.map(|extractor| extractor.name),
            multiplies: run.choice.kernel.activations.name(),
            speed: Speed { seconds: run.seconds, gops, share_of_ceiling: None },
            wrong: Vec::new(),
            unchecked_features: 0,
        }
    }

    pub fn add(&mut self, matrix: &Matrix, verdict: Verdict) {
        self.names.push(matrix.name.clone());
        self.wrong.extend((verdict.wrong_features > 0).then(|| matrix.name.clone()));
        self.unchecked_features += verdict.unchecked_features;
    }

    fn total_seconds(&self) -> f64 {
        self.speed.seconds * self.names.len() as f64
    }

    fn title(&self) -> String {
        let name = printable(&self.names[0]);
        let name = match name.char_indices().rev().nth(NAME_WIDTH) {
            Some((cut, _)) => format!("...{}", &name[cut..]),
            None => name,
        };
        let others = if self.names.len() > 1 { format!(" and {} more", self.names.len() - 1) } else { String::new() };
        format!("{name}{others}")
    }
}

impl Total {
    fn new(n: usize, rows: &[&Row]) -> Self {
        let seconds: f64 = rows.iter().map(|row| row.total_seconds()).sum();
        let weight = |row: &Row| row.total_seconds() / seconds;
        let gops = rows.iter().map(|row| weight(row) * row.speed.gops).sum();
        let share_of_ceiling = rows.iter().map(|row| Some(weight(row) * row.speed.share_of_ceiling?)).sum();
        let matrices = rows.iter().map(|row| row.names.len()).sum();
        Self { n, matrices, speed: Speed { seconds, gops, share_of_ceiling }, seconds_per_token: seconds / n as f64 }
    }
}

impl Benchmark {
    pub fn new(
        cpu: &Cpu,
        threads: usize,
        ceilings: Vec<Ceiling>,
        matrices: usize,
        skipped: Skipped,
        mut results: Vec<Row>,
    ) -> Self {
        for Row { multiplies, speed, .. } in &mut results {
            let ceiling = ceilings.iter().find(|ceiling| ceiling.r#type == *multiplies);
            speed.share_of_ceiling = ceiling.map(|ceiling| speed.gops / (ceiling.gops * threads as f64));
        }
        let by_tokens = results.iter().into_group_map_by(|row| row.n);
        Self {
            cpu: cpu.core,
            features: feature_names(cpu.isa),
            threads,
            ceilings,
            matrices,
            skipped: skipped.values().sum(),
            skipped_by_reason: skipped,
            correct: results.iter().all(|row| row.wrong.is_empty()),
            totals: by_tokens.iter().map(|(&n, rows)| Total::new(n, rows)).sorted_by_key(|total| total.n).collect(),
            results,
        }
    }

    fn setting(&self) -> String {
        let cpu = format!("{} ({})", self.cpu, isa::listed(&self.features));
        let weights = self.results.iter().map(|row| row.weights).unique().join(" ");
        let ceilings = self.ceilings.iter().map(|Ceiling { r#type: data, instructions, gops, .. }| {
            ("ceiling", format!("{gops:.1} Gop/s a core in {data}, measured with {instructions}"))
        });
        output::fields(
            [("cpu", cpu), ("threads", self.threads.to_string()), ("weights", weights)].into_iter().chain(ceilings),
        )
    }

    fn result_table(&self) -> String {
        let shapes = self.results.chunk_by(|a, b| (&a.names, a.weights, a.m, a.k) == (&b.names, b.weights, b.m, b.k));
        let rows = shapes.flat_map(|rows| rows.iter().enumerate()).map(|(index, row)| {
            let [title, shape] =
                if index == 0 { [row.title(), format!("{}x{}", row.m, row.k)] } else { Default::default() };
            let [time, gops, share] = row.speed.cells();
            [title, shape, row.n.to_string(), row.kernel.into(), time, gops, share]
        });
        let [n, time, gops, share] = ["n", "time", "Gop/s", "ceiling"].map(Number);
        output::table([Prose("matrix"), Number("m x k"), n, Word("kernel"), time, gops, share], rows)
    }

    fn total_table(&self) -> String {
        let rows = self.totals.iter().map(|total| {
            let [time, gops, share] = total.speed.cells();
            let matrices = count(total.matrices, "matrix", "matrices");
            [matrices, total.n.to_string(), time, output::time(total.seconds_per_token), gops, share]
        });
        let [n, time, each, gops, share] = ["n", "time", "per token", "Gop/s", "ceiling"].map(Number);
        output::table([Word("sum of"), n, time, each, gops, share], rows)
    }

    fn verdict(&self) -> String {
        let wrong = self.results.iter().flat_map(|row| row.wrong.iter().map(move |name| (row, printable(name))));
        let mut lines: Vec<_> =
            wrong.map(|(row, name)| format!("WRONG: {name} at n = {} on {}", row.n, row.kernel)).collect();
        let outcome = if self.correct { "all correct" } else { "some are wrong" };
        lines.push(format!("Checked {} against f64: {outcome}.", count(self.matrices, "matrix", "matrices")));
        if self.results.iter().any(|row| row.unchecked_features > 0) {
            lines.push("Rows with NaN, infinite or overflowing weights were left out of the check.".into());
        }
        if self.skipped > 0 {
            lines.push(format!("Skipped {}.", model::describe(&self.skipped_by_reason)));
        }
        lines.join("\n")
    }
}

impl Report for Benchmark {
    fn paragraphs(&self) -> Vec<String> {
        vec![self.setting(), self.result_table(), self.total_table(), self.verdict()]
    }

    fn passed(&self) -> bool {
        self.correct
    }
}

#[cfg(test)]
mod tests {
    use millstone::dispatch::Query;
    use millstone::{Engine, Format};

    use super::*;

    #[test]
    fn a_wrong_matrix_is_named_and_fails_the_run() {
        let engine = Engine::native().unwrap();
        let matrix = Matrix { name: "up".into(), format: Format::F32, m: 8, k: 8, bytes: None, tokens: None };
        let choice = engine.dispatcher().choose(&Query::new(Format::F32)).unwrap();
        let run =
            Run { tokens: 2, choice, seconds: 1.0, verdict: Verdict { wrong_features: 1, unchecked_features: 0 } };
        let mut row = Row::new(&matrix, &run);
        row.add(&matrix, run.verdict);
        let benchmark = Benchmark::new(engine.host().cpu(), 1, Vec::new(), 1, Skipped::new(), vec![row]);
        assert!(!benchmark.passed());
        assert!(benchmark.text().contains("WRONG: up at n = 2"));
    }
}
