//! Seeded weights of narrow formats, and the sums that they must give.

mod gguf;
mod source;

use alloc::vec::Vec;

use half::bf16;

use self::source::Source;
use super::f16_sums;
use super::reference::{self, Rounded};
use crate::inventory::{Form, KernelSpec, Summation};
use crate::numerics::PACKED_SEGMENT;
use crate::pack::PackedWeights;
use crate::types::{Error, Format, Result};

/// One weight: its value, and the parts that fast precision takes it in, `scale * sub_scale * quant + min * sub_min`.
#[derive(Clone, Copy)]
struct Term {
    value: f32,
    /// Less its format's zero.
    quant: i32,
    sub_scale: i32,
    sub_min: i32,
    scale: f32,
    min: f32,
}

impl Term {
    fn float(value: f32) -> Self {
        Self { value, quant: 0, sub_scale: 0, sub_min: 0, scale: 0.0, min: 0.0 }
    }

    /// `(quant - zero_point) * scale`. Integer sums are taken about `zero`, and the min makes up the difference.
    fn affine(quant: i32, zero: i32, zero_point: f32, scale: f32) -> Self {
        let (value, min) = ((quant as f32 - zero_point) * scale, (zero as f32 - zero_point) * scale);
        Self { value, quant: quant - zero, sub_scale: 1, sub_min: 1, scale, min }
    }
}

/// A sum, and how far a kernel may be from it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expected {
    /// The sum.
    pub value: f64,
    /// For a sum it is 0, but for [`Summation::Pairs`]: there it is `k + 4` times 2⁻²⁴ of the sum of the products' magnitudes.
    pub tolerance: f64,
}

impl Expected {
    /// Just this value.
    pub fn exactly(value: f64) -> Self {
        Self { value, tolerance: 0.0 }
    }

    /// Whether a result is right. All NaNs count as equal, as do both zeros.
    pub fn admits(self, found: f64) -> bool {
        found == self.value || (found - self.value).abs() <= self.tolerance || found.is_nan() && self.value.is_nan()
    }
}

/// Seeded weights of any format but `f32` and `f64`, with a scalar reference for their products.
///
/// They start as the random bytes of a model's file, which the reference decodes by the format's definition, so it
/// shares nothing with packing or with kernels. Features 1 to 5 hold the largest and the least quants.
pub struct Sample {
    source: Source,
    features: usize,
    terms: Vec<Term>,
    values: Vec<f32>,
}

impl Sample {
    /// Seeds below this make each choice that a format leaves open, at least once: the length of blocks, the type of
    /// scales, the kind of zero points, and whether integers are signed.
    pub const VARIANTS: usize = 7;
    /// The most features, depths or weights in one, since each weight takes some thirty bytes.
    pub const MAX_WEIGHTS: usize = 1 << 24;

    /// `features` rows of `depth` weights. The depth must be a multiple of [`Sample::depth_step`].
    pub fn new(format: Format, features: usize, depth: usize, seed: usize) -> Result<Self> {
        if features.max(1).saturating_mul(depth.max(1)) > Self::MAX_WEIGHTS {
            return Err(Error::InvalidArgument("a sample has at most 2^24 weights"));
        }
        let source = Source::new(format, features, depth, seed)?;
        let mut terms = Vec::with_capacity(features * depth);
        (0..features).for_each(|feature| source.decode(feature, &mut terms));
        Ok(Self { source, features, values: terms.iter().map(|term| term.value).collect(), terms })
    }

    /// What the depth of this format's weights is a multiple of.
    pub fn depth_step(format: Format) -> usize {
        gguf::Definition::of(format).map_or(1, |definition| definition.depth)
    }

    /// The first `features` features, packed by the library.
    pub fn packed(&self, features: usize) -> Result<PackedWeights> {
        if features > self.features {
            return Err(Error::IndexOutOfRange { index: features - 1, len: self.features });
        }
        self.source.pack(features)
    }

    /// The size of the weights in their file, with any scales and zero points.
    pub fn source_bytes(&self) -> usize {
        self.source.bytes()
    }

    /// The dequantised weights, feature after feature.
    pub fn dequantized(&self) -> &[f32] {
        &self.values
    }

    /// Each feature's scale, if the weights are 8-bit integers.
    pub fn integer_scales(&self) -> Option<Vec<f32>> {
        (0..self.features).map(|feature| Some(self.source.integer_terms(feature)?.0)).collect()
    }

    /// Each feature's sum with one token, in a kernel's arithmetic. Integer activations come less their zero point.
    pub fn sums(&self, kernel: &KernelSpec, token: &[f32]) -> Result<Vec<Expected>> {
        let depth = self.source.depth;
        Error::check_size("activations of a token, the weights' depth", depth, token.len())?;
        let rows = (0..self.features).map(|feature| feature * depth..(feature + 1) * depth);
        Ok(match kernel.summation {
            Summation::Chain | Summation::Interleaved => rows
                .map(|row| Expected::exactly(reference::sum(kernel, &self.values[row], token, PACKED_SEGMENT).into()))
                .collect(),
            Summation::Groups => {
                let token = Rounded::new(token, if kernel.activations == Form::Groups256 { 256 } else { 32 });
                rows.map(|row| Expected::exactly(self.fast_sum(kernel, &self.terms[row], &token).into())).collect()
            }
            Summation::Integer => {
                let token: Vec<_> = token.iter().map(|&value| value as i64).collect();
                let sum = |(feature, row)| {
                    let zero_point = self.source.integer_terms(feature).map_or(0, |terms| terms.1);
                    let terms: &[Term] = &self.terms[row];
                    terms.iter().zip(&token).map(|(term, x)| i64::from(term.quant - zero_point) * x).sum::<i64>()
                };
                rows.enumerate().map(|row| Expected::exactly(sum(row) as f64)).collect()
            }
            Summation::F16Runs | Summation::F16PairRuns => {
                rows.map(|row| f16_sums::sum(kernel.summation, &self.values[row], token)).collect()
            }
            Summation::Pairs => {
                let token: Vec<_> = token.iter().map(|&value| bf16::from_f32(value).to_f64()).collect();
                rows.map(|row| bounded_sum(&self.values[row], &token)).collect()
            }
        })
    }

    fn fast_sum(&self, kernel: &KernelSpec, terms: &[Term], token: &Rounded) -> f32 {
        let fold = self.source.fold_depth();
        let mul_add = |a, b, sum| reference::mul_add(kernel, a, b, sum);
        let integers = |start: usize| {
            let pairs = terms[start..].iter().zip(&token.quants[start..]).take(fold);
            let (products, activations) = pairs.fold((0, 0), |(products, activations), (term, quant)| {
                (products + term.sub_scale * term.quant * quant, activations + term.sub_min * quant)
            });
            (products as f32, activations as f32, terms[start].scale, terms[start].min)
        };
        let add_group = |span: f32, start: usize| {
            let ((products, activations, scale, min), (_, unit)) = (integers(start), token.scale_at(start));
            mul_add(min, unit * activations, mul_add(unit * products, scale, span))
        };
        let add_span = |sum: f32, start: usize| {
            let (x, _) = token.scale_at(start);
            if fold < 256 {
                return mul_add((start..terms.len().min(start + 256)).step_by(fold).fold(0.0, add_group), x, sum);
            }
            let (products, activations, scale, min) = integers(start);
            mul_add(activations, min * x, mul_add(products, scale * x, sum))
        };
        let segment = |start: usize| (start..terms.len().min(start + PACKED_SEGMENT)).step_by(256).fold(0.0, add_span);
        reference::add_segments((0..terms.len()).step_by(PACKED_SEGMENT).map(segment), PACKED_SEGMENT)
    }
}

/// The values of whole blocks of one of GGUF's formats, by its definition.
pub fn dequantized_blocks(format: Format, bytes: &[u8]) -> Result<Vec<f32>> {
    let definition =
        gguf::Definition::of(format).ok_or(Error::InvalidArgument("this is not one of GGUF's block formats"))?;
    let blocks = bytes.chunks_exact(format.row_bytes(definition.depth)?);
    Ok(blocks.flat_map(|block| definition.terms(block)).map(|term| term.value).collect())
}

/// Hardware rounds to nearest after each product, or to odd twice for each pair.
fn bounded_sum(weights: &[f32], token: &[f64]) -> Expected {
    let products = weights.iter().zip(token).map(|(&weight, x)| f64::from(weight) * x);
    let (value, magnitude) =
        products.fold((0.0, 0.0), |(sum, size), product: f64| (sum + product, size + product.abs()));
    Expected { value, tolerance: magnitude * (weights.len() + 4) as f64 / f64::from(1 << 24) }
}
