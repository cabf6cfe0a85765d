//! Races the chosen kernel against the others that suit its query.

use std::time::Duration;

use millstone::Result;
use millstone::dispatch::Query;
use millstone::inventory::Kernel;
use serde::Serialize;

use super::measure::Bench;

/// Kernels take turns, since the clock drifts.
const ROUNDS: u32 = 4;
/// A kernel that is this much slower than the fastest gets no more turns.
const OUT_OF_THE_RACE: f64 = 1.5;
/// A choice this near the fastest counts as right.
pub const NEAR: f64 = 1.05;

#[derive(Clone, Copy, Serialize)]
pub struct Fastest {
    pub kernel: &'static str,
    /// The chosen kernel's time over this one's.
    pub chosen_over_it: f64,
}

/// Each kernel gets up to half of `budget`. Portable ones are left out unless one of them is chosen.
pub fn fastest(
    bench: &Bench,
    chosen: &'static Kernel,
    query: &Query,
    budget: Duration,
    mut time: impl FnMut(&Bench, Duration) -> Result<f64>,
) -> Result<Fastest> {
    let rivals = bench.engine.dispatcher().suitable(query).map(|way| way.kernel).filter(|&kernel| kernel != chosen);
    let rivals = rivals.filter(|kernel| chosen.needs.is_empty() || !kernel.needs.is_empty());
    let mut field: Vec<_> =
        rivals.map(|kernel| Ok((kernel, bench.engine.forcing(kernel.name)?, f64::INFINITY))).collect::<Result<_>>()?;
    // Forcing a kernel can change the algorithm, so the chosen one runs in its own plan.
    field.insert(0, (chosen, bench.engine.clone(), f64::INFINITY));
    let (mut best, mut own) = ((chosen, f64::INFINITY), f64::INFINITY);
    for _ in 0..ROUNDS {
        for (kernel, engine, seconds) in &mut field {
            *seconds = seconds.min(time(&Bench { engine, ..*bench }, budget / (2 * ROUNDS))?);
            best = if *seconds < best.1 { (kernel, *seconds) } else { best };
            own = if *kernel == chosen { *seconds } else { own };
        }
        field.retain(|&(kernel, _, seconds)| kernel == chosen || seconds < OUT_OF_THE_RACE * best.1);
    }
    Ok(Fastest { kernel: best.0.name, chosen_over_it: own / best.1 })
}
