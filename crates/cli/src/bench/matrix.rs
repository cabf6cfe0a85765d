//! A matrix of weights, and all that the benchmark knows about each format's bytes.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use fastrand::Rng;
use millstone::{Engine, Float, Format, MatRef, PackedWeights, Weight};
use num_traits::AsPrimitive;

// The largest real matrices are vocabularies: about 2^18 rows, and under 2^33 weights.
const MAX_SIDE: usize = 1 << 24;
const MAX_WEIGHTS: u64 = 1 << 33;
const MAX_ACTIVATIONS: u64 = 1 << 32;

/// m rows of k weights, from a model or a list of shapes.
pub struct Matrix<'a> {
    pub name: String,
    pub format: Format,
    pub m: usize,
    pub k: usize,
    /// Row after row. Without them, the weights are random.
    pub bytes: Option<&'a [u8]>,
    /// The n that a list of shapes gives it.
    pub tokens: Option<usize>,
}

impl Matrix<'_> {
    pub fn check_limits(&self, n: usize) -> Result<()> {
        let Self { name, m, k, .. } = self;
        let refusal = |what, limit| format!("{name} (m = {m}, k = {k}, n = {n}) is past the limit of {limit} {what}");
        ensure!(n.max(*m).max(*k) <= MAX_SIDE, refusal("for m, k or n", MAX_SIDE as u64));
        ensure!(*m as u64 * *k as u64 <= MAX_WEIGHTS, refusal("weights", MAX_WEIGHTS));
        ensure!(n as u64 * *m.max(k) as u64 <= MAX_ACTIVATIONS, refusal("inputs or outputs", MAX_ACTIVATIONS));
        Ok(())
    }

    pub fn load(&self, rng: &mut Rng) -> Result<Box<dyn Weights + '_>> {
        Ok(match self.format {
            Format::F32 => Box::new(Floats::<f32>::load(self, rng)?),
            Format::F64 => Box::new(Floats::<f64>::load(self, rng)?),
            format => bail!("bench cannot read {format} weights"),
        })
    }
}

/// A matrix's values, in one family of formats.
pub trait Weights {
    fn pack(&self, engine: &Engine) -> millstone::Result<PackedWeights>;

    /// Decodes one feature's weights, without the help of any kernel.
    fn decode(&self, feature: usize, row: &mut [f64]);
}

struct Floats<'a, T: Clone> {
    values: Cow<'a, [T]>,
    m: usize,
    k: usize,
}

impl<'a, T: Float + Pod> Floats<'a, T> {
    fn load(&Matrix { m, k, bytes, .. }: &Matrix<'a>, rng: &mut Rng) -> Result<Self> {
        let values = match bytes.map(|bytes| (bytes, bytemuck::try_cast_slice(bytes))) {
            Some((_, Ok(aligned))) => Cow::Borrowed(aligned),
            Some((bytes, Err(_))) => {
                Cow::Owned(collect(m, k, bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned))?)
            }
            None => Cow::Owned(random(m, k, rng)?),
        };
        Ok(Self { values, m, k })
    }
}

impl<T: Weight + AsPrimitive<f64>> Weights for Floats<'_, T> {
    fn pack(&self, engine: &Engine) -> millstone::Result<PackedWeights> {
        PackedWeights::for_engine(engine, MatRef::row_major(&self.values, self.m, self.k)?)
    }

    fn decode(&self, feature: usize, row: &mut [f64]) {
        row.iter_mut().zip(&self.values[feature * self.k..]).for_each(|(wide, weight)| *wide = weight.as_());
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
