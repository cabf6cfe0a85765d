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
