//! Packs, runs, times and checks one matrix.

use std::iter;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use millstone::dispatch::Choice;
use millstone::{DataType, Engine, Float, MatMut, MatRef, PackedWeights, Pool, Product};

use super::check::{self, Digest, Verdict};
use super::matrix::{self, Matrix};
use super::timing::best_seconds;

const SEED: u64 = 1;

pub struct Bench<'a> {
    pub engine: &'a Engine,
    pub pool: &'a Pool,
}

/// One matrix at one number of tokens.
pub struct Run {
    pub tokens: usize,
    pub choice: Choice,
    pub seconds: f64,
    pub verdict: Verdict,
}

impl Bench<'_> {
    /// Runs the matrix with each number of tokens, repeating the product for as long as `budget` allows that number.
    pub fn run(
        &self,
        matrix: &Matrix,
        tokens: &[usize],
        mut budget: impl FnMut(usize) -> Duration,
    ) -> Result<Vec<Run>> {
        let rng = &mut Rng::with_seed(SEED);
        let weights = matrix.load(rng)?;
        let packed = weights.pack(self.engine)?;
        let time = if matrix.format.decoded() == DataType::F64 { Self::time::<f64> } else { Self::time::<f32> };
        let timed = tokens.iter().map(|&n| time(self, &packed, n, budget(n), rng));
        let (times, digests): (Vec<_>, Vec<_>) = timed.collect::<Result<_>>()?;
        let verdicts = check::verify(&*weights, matrix.m, matrix.k, &digests);
        let runs = itertools::izip!(tokens, times, verdicts).map(|(&tokens, seconds, verdict)| {
            Ok(Run { tokens, choice: self.engine.dispatcher().choose(&packed.query(tokens))?, seconds, verdict })
        });
        runs.collect()
    }

    fn time<T: Float>(
        &self,
        weights: &PackedWeights,
        n: usize,
        budget: Duration,
        rng: &mut Rng,
    ) -> Result<(f64, Digest)> {
        let (m, k) = (weights.features(), weights.depth());
        let activations = matrix::random::<T>(n, k, rng)?;
        // An output that is never written fails the check.
        let mut outputs = matrix::collect(n, m, iter::repeat(T::nan()))?;
        let (x, mut y) = (MatRef::row_major(&activations, n, k)?, MatMut::row_major(&mut outputs, n, m)?);
        let mut outcome = Ok(());
        let seconds = best_seconds(budget, || {
            outcome = Product::<T>::new().engine(self.engine).executor(self.pool).linear(x, weights, y.reborrow());
        });
        outcome?;
        Ok((seconds, Digest::new(&activations, &outputs, n, rng)))
    }
}
