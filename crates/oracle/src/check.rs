//! One call on packed weights, and the comparison of its answer with the oracle's.

use anyhow::{Result, bail};
use millstone::{Element, MatMut, MatRef, PackedWeights, Product, bf16, f16};
use safetensors::Dtype;
use serde::Deserialize;

use crate::tensors::{Output, Stored, Tensors};
use crate::weights::Affine;

#[derive(Deserialize)]
pub struct Check {
    pub name: String,
    call: Call,
    expected: String,
    /// How far each value may be off. Without it the bits must be equal, or both be NaN.
    bound: Option<String>,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Call {
    Rows,
    Quantize { values: String },
    Linear(Linear),
}

#[derive(Deserialize)]
struct Linear {
    x: String,
    precision: String,
    input: Option<Affine>,
    output: Option<(f32, i32)>,
    /// Each count runs that many of the first tokens, since dispatch goes by it.
    tokens: Vec<usize>,
}

/// Calls a generic method with the Rust type of a tensor as its first type argument.
macro_rules! typed {
    ($dtype:expr, $this:ident.$method:ident::<_ $(, $known:ty)?> $arguments:tt) => {
        match $dtype {
            Dtype::F16 => $this.$method::<f16 $(, $known)?> $arguments,
            Dtype::BF16 => $this.$method::<bf16 $(, $known)?> $arguments,
            Dtype::I8 => $this.$method::<i8 $(, $known)?> $arguments,
            Dtype::U8 => $this.$method::<u8 $(, $known)?> $arguments,
            Dtype::I32 => $this.$method::<i32 $(, $known)?> $arguments,
            _ => $this.$method::<f32 $(, $known)?> $arguments,
        }
    };
}

impl Check {
    pub fn run(&self, tensors: &Tensors<'_>, weights: &PackedWeights) -> Result<()> {
        let (m, k) = (weights.features(), weights.depth());
        match &self.call {
            Call::Rows => {
                let mut rows = vec![0.0f32; m * k];
                weights.read_rows(&Vec::from_iter(0..m), MatMut::row_major(&mut rows, m, k)?)?;
                self.compare(tensors, &rows, m)
            }
            Call::Quantize { values } => {
                let bytes = weights.layout().format.quantize(MatRef::row_major(&tensors.get(values)?, m, k)?)?;
                self.compare(tensors, &bytes, m)
            }
            Call::Linear(call) => typed!(tensors.dtype(&call.x)?, self.linear_from::<_>(call, tensors, weights)),
        }
    }

    fn linear_from<X: Stored + Element>(&self, call: &Linear, tensors: &Tensors<'_>, w: &PackedWeights) -> Result<()> {
        typed!(tensors.dtype(&self.expected)?, self.linear::<_, X>(call, tensors, w))
    }

    fn linear<Y: Output, X: Stored + Element>(
        &self,
        call: &Linear,
        tensors: &Tensors<'_>,
        weights: &PackedWeights,
    ) -> Result<()> {
        let (x, m, k) = (tensors.get::<X>(&call.x)?, weights.features(), weights.depth());
        call.tokens.iter().try_for_each(|&n| {
            let mut product = Product::new().precision(call.precision.parse()?);
            if let Some(input) = &call.input {
                product = product.input_quantization(input.view());
            }
            if let Some((scale, zero_point)) = call.output {
                product = product.output_quantization(scale, zero_point);
            }
            let mut y = vec![Y::default(); n * m];
            product.linear(MatRef::row_major(&x[..n * k], n, k)?, weights, MatMut::row_major(&mut y, n, m)?)?;
            self.compare(tensors, &y, n)
        })
    }

    /// Compares with the first `rows` rows of the oracle's answer.
    fn compare<T: Stored>(&self, tensors: &Tensors<'_>, found: &[T], rows: usize) -> Result<()> {
        let (expected, [_, cols]) = (tensors.get::<T>(&self.expected)?, tensors.sizes(&self.expected)?);
        let bounds = self.bound.as_ref().map(|name| tensors.get::<f32>(name)).transpose()?;
        if found.len() != rows * cols {
            bail!("{} values, not {rows} x {cols}", found.len());
        }
        let pair = |index: usize| -> (f64, f64) { (found[index].into(), expected[index].into()) };
        let mut wrong = (0..found.len()).filter(|&index| {
            let (found, expected) = pair(index);
            let close = bounds.as_ref().is_some_and(|bounds| (found - expected).abs() <= bounds[index].into());
            !(close || found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan())
        });
        let Some(first) = wrong.next() else { return Ok(()) };
        let ((found, expected), more) = (pair(first), wrong.count());
        bail!(
            "[{}, {}] of {rows} x {cols} is {found:e}, not {expected:e}; {more} more differ",
            first / cols,
            first % cols
        )
    }
}
