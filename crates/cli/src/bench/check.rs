//! Checks every output of a product in f64, for the cost of one token.
//!
//! A product is linear, so a random mix of the tokens' outputs must equal the weights times the same mix of their
//! activations (Freivalds' method). Each feature is checked by itself.

use fastrand::Rng;
use millstone::Float;

use super::matrix::Weights;

/// Activations are random, so rounding errors add up like a random walk. This is over 20 of its standard deviations.
const MARGIN: f64 = 8.0;

/// A product's activations and outputs, each mixed down to one token.
pub struct Digest {
    activations: Vec<f64>,
    outputs: Vec<f64>,
    /// The rounding error allowed, for each unit of the Euclidean norm of a feature's weights.
    tolerance: f64,
    /// The error that underflow may add.
    floor: f64,
    /// Weights up to this size cannot overflow a sum.
    largest_weight: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Verdict {
    pub wrong_features: usize,
    /// Those with a weight that is NaN, infinite or so large that a sum may overflow.
    pub unchecked_features: usize,
}

impl Digest {
    /// Both matrices have a row for each of `n` tokens. The activations are random, from -1 to 1.
    pub fn new<T: Float>(activations: &[T], outputs: &[T], n: usize, rng: &mut Rng) -> Self {
        let shares: Vec<_> = (0..n).map(|_| (1.0 + rng.f64()) * if rng.bool() { 0.5 } else { -0.5 }).collect();
        let mix = |matrix: &[T]| {
            let mut mixed = vec![0.0; matrix.len() / n];
            for (row, share) in matrix.chunks_exact(mixed.len()).zip(&shares) {
                mixed.iter_mut().zip(row).for_each(|(sum, value)| *sum += share * value.as_());
            }
            mixed
        };
        let (k, terms) = ((activations.len() / n) as f64, activations.len() as f64);
        // Mixing rounds too, which matters when the product is itself in f64.
        let error = T::epsilon().as_() * k.sqrt() + f64::EPSILON * (n as f64).sqrt();
        Self {
            activations: mix(activations),
            outputs: mix(outputs),
            tolerance: MARGIN * error * (n as f64).sqrt(),
            floor: T::min_positive_value().as_() * terms,
            largest_weight: T::max_value().as_() / terms,
        }
    }
}

/// Checks products of the same m x k weights, which are decoded once.
pub fn verify(weights: &dyn Weights, m: usize, k: usize, digests: &[Digest]) -> Vec<Verdict> {
    let mut verdicts = vec![Verdict::default(); digests.len()];
    let (mut row, mut scaled) = (vec![0.0; k], vec![0.0; k]);
    for feature in 0..m {
        weights.decode(feature, &mut row);
        // Scaling keeps the squares in range. It turns an infinite weight to NaN, and so the norm.
        let largest = row.iter().fold(f64::MIN_POSITIVE, |largest, weight| largest.max(weight.abs()));
        scaled.iter_mut().zip(&row).for_each(|(scaled, weight)| *scaled = weight / largest);
        let norm = largest * dot(&scaled, &scaled).sqrt();
        for (digest, verdict) in digests.iter().zip(&mut verdicts) {
            let error = (dot(&row, &digest.activations) - digest.outputs[feature]).abs();
            if norm.is_nan() || largest > digest.largest_weight {
                verdict.unchecked_features += 1;
            } else if error.is_nan() || error > digest.tolerance * norm + digest.floor {
                verdict.wrong_features += 1;
            }
        }
    }
    verdicts
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use millstone::{Engine, Format, MatMut, MatRef, Product};

    use super::super::matrix::{Matrix, random};
    use super::*;

    const M: usize = 40;
    const K: usize = 4096;
    const N: usize = 128;

    fn wrong_features(spoil: fn(&mut [f32])) -> usize {
        let rng = &mut Rng::with_seed(1);
        let matrix = Matrix { name: String::new(), format: Format::F32, m: M, k: K, bytes: None, tokens: None };
        let weights = matrix.load(rng).unwrap();
        let packed = weights.pack(Engine::native().unwrap()).unwrap();
        let (x, mut y) = (random::<f32>(N, K, rng).unwrap(), vec![0.0; N * M]);
        let (input, output) = (MatRef::row_major(&x, N, K).unwrap(), MatMut::row_major(&mut y, N, M).unwrap());
        Product::<f32>::new().linear(input, &packed, output).unwrap();
        spoil(&mut y);
        verify(&*weights, M, K, &[Digest::new(&x, &y, N, rng)])[0].wrong_features
    }

    #[test]
    fn one_wrong_output_is_found() {
        assert_eq!(wrong_features(|_| {}), 0);
        // Outputs are about 20 in size, and one term of a sum about 0.25.
        assert_eq!(wrong_features(|y| y[N * M - 1] += 0.1), 1);
        assert_eq!(wrong_features(|y| y[77] = f32::NAN), 1);
        assert_eq!(wrong_features(|y| y.swap(0, M)), 1);
        assert_eq!(wrong_features(|y| y.fill(0.0)), M);
    }
}
