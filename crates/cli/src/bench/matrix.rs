//! A matrix of weights, and its part in a model.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use millstone::{Float, Format, PackedWeights};

// The largest real matrices are vocabularies: about 2^18 rows, and under 2^33 weights.
const MAX_SIDE: usize = 1 << 24;
pub const MAX_WEIGHTS: u64 = 1 << 33;
const MAX_ACTIVATIONS: u64 = 1 << 32;

/// m rows of k weights, from a model or a list of shapes.
pub struct Matrix<'a> {
    pub name: String,
    pub format: Format,
    pub m: usize,
    pub k: usize,
    /// Row after row. Without them, the weights are mapped or random.
    pub bytes: Option<&'a [u8]>,
    /// Present if they lie in a packed file.
    pub mapped: Option<Arc<PackedWeights>>,
    /// The n that a list of shapes gives it.
    pub tokens: Option<usize>,
    pub usage: Usage,
}

/// Which of a pass's tokens a model multiplies by a matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Usage {
    /// All.
    Layer,
    /// None: its rows are only looked up.
    Lookup,
    /// The last, whose logits are the only ones needed.
    Output,
    /// The same, and it is the embedding table too.
    TiedOutput,
    /// Its even share, when each token goes to `used` of `count` experts.
    Expert { index: usize, count: usize, used: usize },
}

impl Usage {
    pub fn most_tokens(self, n: usize) -> usize {
        match self {
            Self::Layer => n,
            Self::Lookup => 0,
            Self::Output | Self::TiedOutput => 1,
            Self::Expert { count, used, .. } => (n as u64 * used as u64).div_ceil(count as u64) as usize,
        }
    }

    /// Experts take turns from one round to the next, so that none stays in cache.
    pub fn tokens(self, n: usize, round: usize) -> usize {
        let Self::Expert { index, count, used } = self else { return self.most_tokens(n) };
        let [n, round, index, count, used] = [n, round, index, count, used].map(|number| number as u64);
        ((n * used + (index + round * used) % count) / count) as usize
    }
}

impl Matrix<'_> {
    /// A layer of random weights.
    pub fn new(name: String, format: Format, m: usize, k: usize) -> Self {
        Self { name, format, m, k, bytes: None, mapped: None, tokens: None, usage: Usage::Layer }
    }

    pub fn operations(&self, n: usize) -> f64 {
        2.0 * self.m as f64 * self.k as f64 * n as f64
    }

    pub fn check_limits(&self, n: usize) -> Result<()> {
        let Self { name, m, k, .. } = self;
        let refusal = |what, limit| format!("{name} (m = {m}, k = {k}, n = {n}) is past the limit of {limit} {what}");
        ensure!(n.max(*m).max(*k) <= MAX_SIDE, refusal("for m, k or n", MAX_SIDE as u64));
        ensure!(*m as u64 * *k as u64 <= MAX_WEIGHTS, refusal("weights", MAX_WEIGHTS));
        ensure!(n as u64 * *m.max(k) as u64 <= MAX_ACTIVATIONS, refusal("inputs or outputs", MAX_ACTIVATIONS));
        super::weights::check_depth(self.format, *k).with_context(|| format!("cannot run {name}"))
    }
}

/// A matrix of values spread evenly from -1 to 1.
pub fn random<T: Float>(rows: usize, cols: usize, rng: &mut Rng) -> Result<Vec<T>> {
    collect(rows, cols, std::iter::repeat_with(|| T::from_f64(2.0 * rng.f64() - 1.0)))
}

/// A matrix of the first values, or an error if memory is short.
pub fn collect<T>(rows: usize, cols: usize, values: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut matrix = Vec::new();
    let len = rows.saturating_mul(cols);
    matrix.try_reserve_exact(len).with_context(|| format!("no memory for {rows} x {cols} values"))?;
    matrix.extend(values.take(len));
    Ok(matrix)
}

#[cfg(test)]
mod tests {
    use super::Usage;

    #[test]
    fn experts_share_every_token_and_take_turns() {
        let shares =
            |n, round| [0, 1, 2, 3, 4].map(|index| Usage::Expert { index, count: 5, used: 2 }.tokens(n, round));
        assert_eq!([shares(1, 0), shares(1, 1), shares(9, 0)], [[0, 0, 0, 1, 1], [0, 1, 1, 0, 0], [3, 3, 4, 4, 4]]);
    }
}
