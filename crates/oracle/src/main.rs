//! Checks the cases that `check.py` writes, on the features that `TRACT_CPU_ISA` leaves.

mod answer;
mod check;
mod nodes;
mod tensors;
mod weights;

use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use millstone::Engine;
use millstone::isa::Arch;
use safetensors::SafeTensors;
use serde::Deserialize;

use self::check::Check;
use self::tensors::Tensors;
use self::weights::Weights;

#[derive(Deserialize)]
struct Suite {
    matrices: Vec<Case>,
    operators: Vec<nodes::Operator>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    weights: Weights,
    checks: Vec<Check>,
}

fn main() -> Result<()> {
    match env::args().skip(1).collect_vec().iter().map(String::as_str).collect_vec()[..] {
        ["--levels"] => print_levels(),
        [path] => check_file(path, false),
        [path, "--by-operator"] => check_file(path, true),
        _ => bail!("usage: millstone-oracle CASES.safetensors [--by-operator] | --levels"),
    }
}

/// Prints one value of `TRACT_CPU_ISA` for each distinct level of this CPU.
fn print_levels() -> Result<()> {
    let all = Engine::native()?.host().cpu().isa;
    let capped = |name: &str| all.edited(&format!("={name}"), Arch::NATIVE, all).ok();
    let names = ["generic"].into_iter().chain(all.iter().map(|feature| feature.name()));
    names.unique_by(|name| capped(name)).for_each(|name| println!("={name}"));
    Ok(())
}

fn check_file(path: &str, by_operator: bool) -> Result<()> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {path}"))?;
    let tensors = Tensors(SafeTensors::deserialize(&bytes)?);
    let Suite { matrices, operators } = serde_json::from_slice(&tensors.get::<u8>("cases")?)?;
    check_matrices(&matrices, &tensors).and(nodes::check_all(&operators, &tensors, by_operator))
}

fn check_matrices(cases: &[Case], tensors: &Tensors<'_>) -> Result<()> {
    let (mut checks, mut failures) = (0, 0);
    for Case { name, weights, checks: list } in cases {
        let packed = weights.pack(tensors).with_context(|| format!("cannot pack {name}"))?;
        for check in list {
            checks += 1;
            if let Err(error) = check.run(tensors, &packed) {
                eprintln!("{name}, {}: {error:#}", check.name);
                failures += 1;
            }
        }
    }
    ensure!(checks > 0 && failures == 0, "{failures} of {checks} checks failed");
    println!("{checks} checks of {} matrices passed", cases.len());
    Ok(())
}
