//! A linear layer: weights packed once, a fused bias and ReLU, and a pool of threads.

use millstone::{DataType, Engine, MatMut, MatRef, Operand, PackedWeights, Pool, Precision, Product, Step};

const INPUTS: usize = 384;
const OUTPUTS: usize = 1536;

fn main() -> millstone::Result<()> {
    // A row for each output feature, as PyTorch and safetensors store them.
    let weights: Vec<f32> = (0..OUTPUTS * INPUTS).map(|index| (index as f32).sin()).collect();
    let weights = PackedWeights::new(MatRef::row_major(&weights, OUTPUTS, INPUTS)?)?;
    let bias = vec![0.25f32; OUTPUTS];
    let pool = Pool::new();

    let forward = |x: &[f32]| -> millstone::Result<Vec<f32>> {
        let tokens = x.len() / INPUTS;
        let mut y = vec![0.0; tokens * OUTPUTS];
        Product::new().epilogue(&[Step::Add(Operand::PerColumn(&bias)), Step::Relu]).executor(&pool).linear(
            MatRef::row_major(x, tokens, INPUTS)?,
            &weights,
            MatMut::row_major(&mut y, tokens, OUTPUTS)?,
        )?;
        let kernel =
            Engine::native()?.dispatcher().choose(&weights.query(tokens, DataType::F32, Precision::Exact))?.kernel;
        println!("n = {tokens:2} on {}: {:?}", kernel.name, &y[..4]);
        Ok(y)
    };

    // The same packed weights serve a prompt and a single token, which gets the same bits either way.
    let prompt: Vec<f32> = (0..64 * INPUTS).map(|index| (index as f32).cos()).collect();
    let (together, alone) = (forward(&prompt)?, forward(&prompt[..INPUTS])?);
    assert_eq!(together[..OUTPUTS], alone);
    Ok(())
}
