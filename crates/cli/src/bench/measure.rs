//! Packs, runs, times and checks one matrix.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use millstone::dispatch::{Choice, PlanSummary, Query};
use millstone::{
    DataType, Engine, Error, Float, Format, MatMut, MatRef, PackedWeights, Packer, Pool, Precision, Product, TensorSpec,
};

use super::check::{self, Digest, Verdict};
use super::mapped::Mapped;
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
    /// Whether to copy weights that are mapped.
    pub huge_pages: bool,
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

    /// The kernel in the plan of [`Bench::multiply`], whose algorithm may depend on the threads.
    pub fn choice(&self, weights: &PackedWeights, n: usize) -> millstone::Result<Choice> {
        let is_f64 = weights.layout().format.decoded() == DataType::F64;
        let plan = if is_f64 { self.plan::<f64>(weights, n) } else { self.plan::<f32>(weights, n) }?;
        plan.choice.ok_or(Error::NoKernel(self.query(weights, n)))
    }

    fn plan<T: Float>(&self, weights: &PackedWeights, n: usize) -> millstone::Result<PlanSummary> {
        let [x, y] = [weights.depth(), weights.features()].map(|cols| TensorSpec::new(T::TYPE, &[n, cols]));
        Ok(self.engine.dispatcher().plan_linear(&self.options::<T>(weights), x?, weights, y?)?.plan)
    }

    fn options<T: Float>(&self, weights: &PackedWeights) -> Product<'_, T> {
        Product::<T>::new()
            .engine(self.engine)
            .executor(self.pool)
            .precision(self.precision_for(weights.layout().format))
    }

    pub fn multiply<T: Float>(&self, x: MatRef<T>, weights: &PackedWeights, y: MatMut<T>) -> millstone::Result<()> {
        self.options::<T>(weights).linear(x, weights, y)
    }

    /// Runs the matrix with each number of tokens, repeating the product for as long as `budget` allows.
    pub fn run(
        &self,
        matrix: &Matrix,
        tokens: &[usize],
        mut budget: impl FnMut(usize, Choice) -> Duration,
    ) -> Result<(Arc<PackedWeights>, Vec<Run>)> {
        let rng = &mut Rng::with_seed(SEED);
        let weights = match &matrix.mapped {
            Some(mapped) => Box::new(Mapped::new(mapped)),
            None => weights::load(matrix, rng)?,
        };
        let packed = match &matrix.mapped {
            Some(mapped) if !self.huge_pages => mapped.clone(),
            _ => Arc::new(weights.pack(Packer::new().executor(self.pool))?),
        };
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
        let kernel = self.choice(weights, n)?.kernel;
        let fastest = self
            .rivals
            .then(|| rivals::fastest(self, kernel, &self.query(weights, n), budget, &mut time))
            .transpose()?;
        // The check is of the chosen kernel's outputs.
        if fastest.is_some() {
            time(self, Duration::ZERO)?;
        }
        Ok((seconds, fastest, Digest::new(&activations, &outputs, n, kernel.activations, rng)))
    }
}
