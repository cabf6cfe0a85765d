//! Packs, runs, times and checks one matrix.

use std::iter;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use millstone::dispatch::{Choice, Query};
use millstone::{DataType, Engine, Float, Format, MatMut, MatRef, PackedWeights, Packer, Pool, Precision, Product};

use super::check::{self, Digest, Verdict};
use super::matrix::{self, Matrix};
use super::rivals::{self, Fastest};
use super::timing::best_seconds;
use super::weights;

const SEED: u64 = 1;

#[derive(Clone, Copy)]
pub struct Bench<'a> {
    pub engine: &'a Engine,
    pub pool: &'a Pool,
    /// The one that the user asked for.
    pub precision: Option<Precision>,
    /// Whether to time the kernels that dispatch passes over.
    pub rivals: bool,
}

/// One matrix at one number of tokens.
pub struct Run {
    pub tokens: usize,
    pub choice: Choice,
    pub seconds: f64,
    pub verdict: Verdict,
    pub fastest: Option<Fastest>,
}

impl Bench<'_> {
    /// Other engines round the activations of block formats unasked, so that is the figure that people compare.
    pub fn precision_for(&self, format: Format) -> Precision {
        self.precision.unwrap_or(if format.groups().is_some() { Precision::Fast } else { Precision::Exact })
    }

    pub fn query(&self, weights: &PackedWeights, n: usize) -> Query {
        let format = weights.layout().format;
        weights.query(n, format.decoded(), self.precision_for(format))
    }

    pub fn choice(&self, weights: &PackedWeights, n: usize) -> millstone::Result<Choice> {
        self.engine.dispatcher().choose(&self.query(weights, n))
    }

    pub fn multiply<T: Float>(&self, x: MatRef<T>, weights: &PackedWeights, y: MatMut<T>) -> millstone::Result<()> {
        let product = Product::<T>::new().engine(self.engine).executor(self.pool);
        product.precision(self.precision_for(weights.layout().format)).linear(x, weights, y)
    }

    /// Runs the matrix with each number of tokens, repeating the product for as long as `budget` allows.
    pub fn run(
        &self,
        matrix: &Matrix,
        tokens: &[usize],
        mut budget: impl FnMut(usize, Choice) -> Duration,
    ) -> Result<(PackedWeights, Vec<Run>)> {
        let rng = &mut Rng::with_seed(SEED);
        let weights = weights::load(matrix, rng)?;
        let packed = weights.pack(Packer::new().executor(self.pool))?;
        let time = if matrix.format.decoded() == DataType::F64 { Self::time::<f64> } else { Self::time::<f32> };
        let (mut timed, mut digests) = (Vec::new(), Vec::new());
        for &n in tokens {
            let choice = self.choice(&packed, n)?;
            let (seconds, fastest, digest) = time(self, &packed, n, budget(n, choice), rng)?;
            timed.push((n, choice, seconds, fastest));
            digests.push(digest);
        }
        let verdicts = check::verify(&*weights, matrix.m, matrix.k, &digests);
        let runs = iter::zip(timed, verdicts);
        Ok((
            packed,
            runs.map(|((tokens, choice, seconds, fastest), verdict)| Run { tokens, choice, seconds, verdict, fastest })
                .collect(),
        ))
    }

    fn time<T: Float>(
        &self,
        weights: &PackedWeights,
        n: usize,
        budget: Duration,
        rng: &mut Rng,
    ) -> Result<(f64, Option<Fastest>, Digest)> {
        let (m, k) = (weights.features(), weights.depth());
        let activations = matrix::random::<T>(n, k, rng)?;
        // An output that is never written fails the check.
        let mut outputs = matrix::collect(n, m, iter::repeat(T::nan()))?;
        let (x, mut y) = (MatRef::row_major(&activations, n, k)?, MatMut::row_major(&mut outputs, n, m)?);
        let mut time = |bench: &Bench, budget| {
            let mut outcome = Ok(());
            let seconds = best_seconds(budget, || outcome = bench.multiply(x, weights, y.reborrow()));
            outcome.map(|()| seconds)
        };
        let seconds = time(self, budget)?;
        let form = self.choice(weights, n)?.kernel.activations;
        let fastest =
            self.rivals.then(|| rivals::fastest(self, &self.query(weights, n), budget, &mut time)).transpose()?;
        // The check is of the chosen kernel's outputs.
        if fastest.is_some() {
            time(self, Duration::ZERO)?;
        }
        Ok((seconds, fastest, Digest::new(&activations, &outputs, n, form, rng)))
    }
}
