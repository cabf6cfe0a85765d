//! One call on packed weights.

use anyhow::Result;
use millstone::{Element, MatMut, MatRef, PackedWeights, Product};
use serde::Deserialize;

use crate::answer::Answer;
use crate::tensors::{Output, Stored, Tensors, with_type};
use crate::weights::Affine;

#[derive(Deserialize)]
pub struct Check {
    pub name: String,
    call: Call,
    #[serde(flatten)]
    answer: Answer,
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

impl Check {
    pub fn run(&self, tensors: &Tensors<'_>, weights: &PackedWeights) -> Result<()> {
        let (m, k) = (weights.features(), weights.depth());
        match &self.call {
            Call::Rows => {
                let mut rows = vec![0.0f32; m * k];
                weights.read_rows(&Vec::from_iter(0..m), MatMut::row_major(&mut rows, m, k)?)?;
                self.answer.compare(tensors, &rows, m)
            }
            Call::Quantize { values } => {
                let bytes = weights.layout().format.quantize(MatRef::row_major(&tensors.get(values)?, m, k)?)?;
                self.answer.compare(tensors, &bytes, m)
            }
            Call::Linear(call) => with_type!(tensors.dtype(&call.x)?, X => {
                with_type!(tensors.dtype(&self.answer.expected)?, Y => self.linear::<Y, X>(call, tensors, weights))
            }),
        }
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
            self.answer.compare(tensors, &y, n)
        })
    }
}
