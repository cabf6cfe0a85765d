//! The one stopwatch, for products and ceilings alike.

use std::time::{Duration, Instant};

/// Long enough that reading the clock costs nothing.
const SHORTEST_SAMPLE: Duration = Duration::from_micros(500);

/// The seconds that one call takes in the best sample. It calls `work` at least once, and until the budget is spent.
pub fn best_seconds(budget: Duration, mut work: impl FnMut()) -> f64 {
    let (start, mut calls, mut best) = (Instant::now(), 1u32, f64::INFINITY);
    loop {
        let sample = Instant::now();
        (0..calls).for_each(|_| work());
        let elapsed = sample.elapsed().max(Duration::from_nanos(1));
        let seconds = elapsed.as_secs_f64() / f64::from(calls);
        if elapsed < SHORTEST_SAMPLE {
            // Too short to trust, so it stands only until there is a longer one.
            (best, calls) = (seconds, calls.saturating_mul(2));
        } else {
            best = best.min(seconds);
        }
        if start.elapsed() >= budget {
            return best;
        }
    }
}
