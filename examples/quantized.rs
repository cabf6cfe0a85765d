//! Q4_0 weights in both precisions, and activations that are rounded once for three products.

use millstone::{Format, MatMut, MatRef, PackedWeights, Precision, Product, RoundedActivations};

const WIDTH: usize = 512;
const TOKENS: usize = 8;

fn waves(rows: usize, frequency: f32) -> Vec<f32> {
    (0..rows * WIDTH).map(|index| (index as f32 * frequency).sin()).collect()
}

fn main() -> millstone::Result<()> {
    // A GGUF file's tensors are quantised already, and go to `PackedWeights::from_bytes`.
    let quantize =
        |weights: Vec<f32>| PackedWeights::quantize(Format::Q4_0, MatRef::row_major(&weights, WIDTH, WIDTH)?);
    let [query, key, value] =
        [quantize(waves(WIDTH, 0.7))?, quantize(waves(WIDTH, 1.1))?, quantize(waves(WIDTH, 1.9))?];
    println!("{:.1} bits a weight", 8.0 * query.bytes() as f32 / (WIDTH * WIDTH) as f32);

    let x = waves(TOKENS, 0.7);
    let x = MatRef::row_major(&x, TOKENS, WIDTH)?;
    let linear = |weights, precision| -> millstone::Result<Vec<f32>> {
        let mut y = vec![0.0; TOKENS * WIDTH];
        Product::new().precision(precision).linear(x, weights, MatMut::row_major(&mut y, TOKENS, WIDTH)?)?;
        Ok(y)
    };

    // Exact is the f32 product on the dequantised weights. Fast rounds the activations to 8 bits.
    println!("exact: {:?}", &linear(&query, Precision::Exact)?[..4]);
    println!("fast:  {:?}", &linear(&query, Precision::Fast)?[..4]);

    // Weights that share an input can share its rounding, and get the same bits.
    let (mut rounded, mut y) = (RoundedActivations::new(), vec![0.0f32; TOKENS * WIDTH]);
    rounded.round(x, &[&query, &key, &value])?;
    for weights in [&query, &key, &value] {
        Product::new().linear_rounded(&rounded, weights, MatMut::row_major(&mut y, TOKENS, WIDTH)?)?;
        assert_eq!(y, linear(weights, Precision::Fast)?);
    }
    Ok(())
}
