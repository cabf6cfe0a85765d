//! ONNX's node cases, as `node_cases.py` turns them into calls. Strings name tensors.

mod attention;
mod images;
mod routed;
mod routines;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde::Deserialize;

use crate::answer::Answer;
use crate::tensors::{Output, Tensors, with_type};

#[derive(Deserialize)]
pub struct Operator {
    name: String,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    /// Whether it has further outputs, which millstone does not make.
    partial: bool,
    /// Or else why it is unsupported.
    checks: Result<Vec<Check>, String>,
}

#[derive(Deserialize)]
struct Check {
    call: Call,
    dims: Vec<usize>,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Deserialize)]
#[serde(tag = "kind")]
enum Call {
    Attention(attention::Call),
    Convolution(images::Convolution),
    Pooling(images::Pool),
    Routed(routed::Call),
    #[serde(untagged)]
    Routine(routines::Call),
}

impl Check {
    fn run<Y: Output>(&self, tensors: &Tensors<'_>) -> Result<()> {
        // An element that is never written shows, unless all its bits ought to be set.
        let mut y = Y::read(&vec![0xff; self.dims.iter().product::<usize>() * size_of::<Y>()]);
        let [rows, cols] = tensors.sizes(&self.answer.expected)?;
        match &self.call {
            Call::Attention(call) => call.run(tensors, &mut y, &self.dims),
            Call::Convolution(call) => call.run(tensors, &mut y, &self.dims),
            Call::Pooling(call) => call.run(tensors, &mut y, &self.dims),
            Call::Routed(call) => call.run(tensors, millstone::MatMut::row_major(&mut y, rows, cols)?),
            Call::Routine(call) => call.run(tensors, &mut y),
        }?;
        self.answer.compare(tensors, &y, rows)
    }
}

/// Runs every case. With `by_operator` it prints a line for each operator, and else only their sum.
pub fn check_all(operators: &[Operator], tensors: &Tensors<'_>, by_operator: bool) -> Result<()> {
    let run = |check: &Check| with_type!(tensors.dtype(&check.answer.expected)?, Y => check.run::<Y>(tensors));
    let mut sums = [0; 3];
    if by_operator {
        println!("{:22}passed  failed  unsupported", "ONNX's node cases");
    }
    for Operator { name, cases } in operators {
        let (mut counts, mut notes) = ([0; 3], Vec::new());
        let [passed, failed, unsupported] = &mut counts;
        for case in cases {
            match case.checks.as_ref().map(|checks| checks.iter().try_for_each(run)) {
                Ok(Ok(())) => {
                    *passed += 1;
                    notes.extend(case.partial.then_some("passed on the first output alone"));
                }
                Ok(Err(error)) => {
                    *failed += 1;
                    eprintln!("{}: {error:#}", case.name);
                }
                Err(reason) => {
                    *unsupported += 1;
                    notes.push(reason);
                }
            }
        }
        ensure!(*passed + *failed > 0, "no case of {name} ran");
        if by_operator {
            let notes =
                notes.iter().sorted().dedup_with_count().map(|(count, note)| format!("{count} {note}")).join(", ");
            println!("{}", format!("{name:22}{passed:6}{failed:8}{unsupported:13}  {notes}").trim_end());
        }
        sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
    }
    let [passed, failed, unsupported] = sums;
    println!("{passed} of ONNX's node cases passed, {failed} failed and {unsupported} are unsupported");
    ensure!(failed == 0, "{failed} of ONNX's node cases failed");
    Ok(())
}
