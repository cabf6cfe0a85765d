//! Checks the cases that `check.py` writes, on the features that `TRACT_CPU_ISA` leaves.

mod check;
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
struct Case {
    name: String,
    weights: Weights,
    checks: Vec<Check>,
}

fn main() -> Result<()> {
    match env::args().skip(1).exactly_one().as_deref() {
        Ok("--levels") => print_levels(),
        Ok(path) => check_file(path),
        Err(_) => bail!("usage: millstone-oracle CASES.safetensors | --levels"),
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

fn check_file(path: &str) -> Result<()> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {path}"))?;
    let tensors = Tensors(SafeTensors::deserialize(&bytes)?);
    let cases: Vec<Case> = serde_json::from_slice(&tensors.get::<u8>("cases")?)?;
    let (mut checks, mut failures) = (0, 0);
    for Case { name, weights, checks: list } in &cases {
        let packed = weights.pack(&tensors).with_context(|| format!("cannot pack {name}"))?;
        for check in list {
            checks += 1;
            if let Err(error) = check.run(&tensors, &packed) {
                eprintln!("{name}, {}: {error:#}", check.name);
                failures += 1;
            }
        }
    }
    ensure!(checks > 0 && failures == 0, "{failures} of {checks} checks failed");
    println!("{checks} checks of {} matrices passed", cases.len());
    Ok(())
}
