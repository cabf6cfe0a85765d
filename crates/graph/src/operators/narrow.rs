//! Constants in 16 bits, where that loses nothing.
//!
//! Most models are published in `bf16` or `f16`, and only widened as they are exported. Decoding waits on memory, so it
//! is twice as fast on the narrow weights, and gives the same bits.

use anyhow::Result;
use millstone::{Element, Routines, bf16, f16};

use super::context::Context;
use crate::tensor::{Number, Tensor, Type, with_type};

/// Whether each of these floats has a value of type `T`. Usually the first block shows that some do not.
fn fit<T: Number + Element>(floats: &[f32]) -> Result<bool> {
    const BLOCK: usize = 1 << 11;
    let (mut narrow, mut wide) = ([T::default(); BLOCK], [0f32; BLOCK]);
    for block in floats.chunks(BLOCK) {
        let (narrow, wide) = (&mut narrow[..block.len()], &mut wide[..block.len()]);
        Routines::new().map(&[], (block, &mut *narrow))?;
        Routines::new().map(&[], (&*narrow, &mut *wide))?;
        if block.iter().zip(&*wide).fold(0, |changed, (a, b)| changed | a.to_bits() ^ b.to_bits()) != 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

impl Context<'_> {
    /// `x` in the first of these 16-bit types that has all its values, or else as it is.
    pub fn narrowed(&self, x: &Tensor, kinds: &[Type]) -> Result<Tensor> {
        for &kind in kinds.iter().filter(|_| x.kind() == Type::F32 && x.layout.is_compact()) {
            if with_type!(kind, T in [f16, bf16], fit::<T>(x.stored())?) {
                return self.converted(x, kind);
            }
        }
        Ok(x.clone())
    }
}

#[cfg(test)]
mod tests {
    use millstone::MatRef;

    use super::*;
    use crate::{Graph, Op, Runtime};

    fn weights(count: usize, round: impl Fn(f32) -> f32) -> Vec<f32> {
        (0..count).map(|index| round((index as f32).sin())).collect()
    }

    #[test]
    fn one_value_that_does_not_fit_keeps_all_wide() -> Result<()> {
        let kind = |values: &[f32]| {
            let x = Tensor::new(&[values.len()], values)?;
            anyhow::Ok(Context::detached().narrowed(&x, &[Type::Bf16, Type::F16])?.kind())
        };
        let mut halves = weights(5000, |x| f16::from_f32(x).to_f32());
        assert_eq!([kind(&weights(5000, |x| bf16::from_f32(x).to_f32()))?, kind(&halves)?], [Type::Bf16, Type::F16]);
        for last in [1.0 + f32::EPSILON, 65536.0, 1e-10] {
            halves[4999] = last;
            assert_eq!(kind(&halves)?, Type::F32);
        }
        Ok(())
    }

    #[test]
    fn narrow_weights_give_the_bits_of_wide_ones() -> Result<()> {
        let sizes = [(1, 1100, 70), (9, 33, 3), (200, 96, 130)];
        let roundings = [|x| bf16::from_f32(x).to_f32(), |x| f16::from_f32(x).to_f32()];
        for ((tokens, depth, features), round) in sizes.into_iter().flat_map(|size| roundings.map(|own| (size, own))) {
            let (x, w) = (weights(tokens * depth, f32::exp), weights(depth * features, round));
            let mut graph = Graph::new();
            let inputs = [graph.input(Type::F32), graph.constant(Tensor::new(&[depth, features], &w)?)];
            let y = graph.add(Op::MatMul, &inputs)?;
            let y = graph.compile(&[y], &Runtime::default())?.evaluate(vec![Tensor::new(&[tokens, depth], &x)?])?;

            let wide = millstone::PackedWeights::new(MatRef::row_major(&w, depth, features)?.t())?;
            let mut expected = vec![0f32; tokens * features];
            let output = millstone::MatMut::row_major(&mut expected, tokens, features)?;
            millstone::Product::new().linear(MatRef::row_major(&x, tokens, depth)?, &wide, output)?;
            assert_eq!(y[0].numbers::<f32>()?, expected);
        }
        Ok(())
    }
}
