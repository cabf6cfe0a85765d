//! One query's attention in scalars, in the order that the manual gives.

use std::f32::consts::{LN_2, LOG2_E};

use millstone::{Routines, Step};

const BLOCK: usize = 64;
const SEGMENT: usize = 512;

/// A key that the query sees.
pub struct Key<'a> {
    pub position: usize,
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub distance: usize,
    pub bias: f32,
}

#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub query: &'a [f32],
    pub value_size: usize,
    pub cap: Option<f32>,
    pub slope: Option<f32>,
    pub sink: Option<f32>,
}

fn exp2(x: f32) -> f32 {
    #[allow(clippy::approx_constant)]
    const POLYNOMIAL: [f32; 6] = [1.0, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269405];
    let whole = x.round_ties_even();
    let fraction = POLYNOMIAL.into_iter().rev().reduce(|later, term| later.mul_add(x - whole, term)).unwrap();
    if x < -125.0 { 0.0 } else { fraction * 2f32.powi(whole as i32) }
}

/// The routines have their own tests.
fn step(step: Step<'_>, x: f32) -> f32 {
    let mut x = [x];
    Routines::new().map(&[step], &mut x).unwrap();
    x[0]
}

fn add_chains([a, b, c, d]: [f32; 4]) -> f32 {
    (a + c) + (b + d)
}

impl Query<'_> {
    /// In powers of two.
    fn score(&self, key: &Key<'_>) -> f32 {
        let (scale, mut chains) = ((self.query.len() as f64).sqrt().recip() as f32 * LOG2_E, [0.0f32; 4]);
        for (depth, (query, key)) in self.query.iter().zip(key.key).enumerate() {
            chains[depth % 4] = (query * scale).mul_add(*key, chains[depth % 4]);
        }
        let score = add_chains(chains);
        let score = self.cap.map(|cap| cap * LOG2_E).map_or(score, |cap| step(Step::Tanh, score * (1.0 / cap)) * cap);
        let score = self.slope.map_or(score, |slope| (key.distance as f32).mul_add(slope * -LOG2_E, score));
        key.bias.mul_add(LOG2_E, score)
    }

    /// The greatest score, and the total of the weights followed by the weighted sums.
    fn segment(&self, keys: &[Key<'_>]) -> (f32, Vec<f32>) {
        let (mut greatest, mut sums) = (f32::MIN, vec![0.0f32; 1 + self.value_size]);
        for block in keys.chunk_by(|a, b| a.position / BLOCK == b.position / BLOCK) {
            let (scores, before) = (Vec::from_iter(block.iter().map(|key| self.score(key))), greatest);
            greatest = scores.iter().copied().fold(greatest, f32::max);
            let (mut chains, mut own) = ([0.0; 4], vec![0.0f32; sums.len()]);
            for (key, score) in block.iter().zip(scores) {
                let weight = exp2(score - greatest);
                chains[key.position % 4] += weight;
                own[1..].iter_mut().zip(key.value).for_each(|(sum, value)| *sum = weight.mul_add(*value, *sum));
            }
            own[0] = add_chains(chains);
            sums.iter_mut().zip(own).for_each(|(sum, own)| *sum = sum.mul_add(exp2(before - greatest), own));
        }
        (greatest, sums)
    }

    /// Its results, and then its log-sum-exp.
    pub fn attend(&self, keys: &[Key<'_>]) -> Vec<f32> {
        let (mut reference, mut totals) = (f32::MIN, vec![0.0f64; 1 + self.value_size]);
        for segment in keys.chunk_by(|a, b| a.position / SEGMENT == b.position / SEGMENT) {
            let ((greatest, sums), before) = (self.segment(segment), reference);
            reference = if greatest - before > 1.0 { greatest } else { before };
            let [old, new] = [before, greatest].map(|score| f64::from(exp2(score - reference)));
            totals.iter_mut().zip(sums).for_each(|(total, sum)| *total = *total * old + f64::from(sum) * new);
        }
        let sink = self.sink.map_or(f32::NEG_INFINITY, |sink| sink * LOG2_E);
        let (greatest, decay) = (reference.max(sink), exp2(reference - reference.max(sink)));
        let total = (totals[0] as f32).mul_add(decay, exp2(sink - greatest));
        let results = totals[1..].iter().map(|&sum| (sum as f32).mul_add(decay / total.max(1.0), 0.0));
        results.chain([greatest.mul_add(LN_2, step(Step::Log, total))]).collect()
    }

    /// The same by the definition, in `f64`.
    pub fn attend_exactly(&self, keys: &[Key<'_>]) -> Vec<f64> {
        let (mut total, mut sums) = (self.sink.map_or(0.0, |sink| f64::from(sink).exp()), vec![0.0; self.value_size]);
        for key in keys {
            let product: f64 = self.query.iter().zip(key.key).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum();
            let score = product / (self.query.len() as f64).sqrt();
            let score = self.cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            let weight =
                (score - f64::from(self.slope.unwrap_or(0.0)) * key.distance as f64 + f64::from(key.bias)).exp();
            sums.iter_mut().zip(key.value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
            total += weight;
        }
        sums.iter().map(|sum| sum / total.max(f64::MIN_POSITIVE)).chain([total.ln()]).collect()
    }
}
