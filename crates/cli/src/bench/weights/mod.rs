//! A matrix's values: read from a file or drawn at random, packed for the library, and decoded without it.

mod blocks;
mod scaled;

use anyhow::Result;
use fastrand::Rng;
use millstone::{Format, PackedWeights, Packer};

use self::blocks::Blocks;
use self::scaled::{Bytes, NBits};
use super::matrix::Matrix;

/// A matrix's values, in one family of formats.
pub trait Weights {
    fn pack(&self, packer: Packer<'_>) -> millstone::Result<PackedWeights>;

    /// Decodes one feature's weights, without the help of the library.
    fn decode(&self, feature: usize, row: &mut [f64]);

    /// The most that a zero point takes from a weight. Kernels may sum that apart, and its rounding then remains even
    /// where all weights are 0.
    fn largest_offset(&self) -> f64 {
        0.0
    }
}

pub fn load<'a>(matrix: &Matrix<'a>, rng: &mut Rng) -> Result<Box<dyn Weights + 'a>> {
    Ok(match (matrix.format, matrix.bytes, scaled::nbits_of(matrix.format)) {
        (Format::I8 | Format::Fp8, None, _) => Box::new(Bytes::random(matrix, rng)?),
        (_, _, Some(kind)) => Box::new(NBits::random(matrix, kind, rng)?),
        _ => Box::new(Blocks::load(matrix, rng)?),
    })
}

/// Refuses a depth that the format's blocks do not divide.
pub fn check_depth(format: Format, k: usize) -> millstone::Result<()> {
    if scaled::nbits_of(format).is_some() { Ok(()) } else { format.row_bytes(k).map(drop) }
}

fn random_bytes(rows: usize, cols: usize, rng: &mut Rng) -> Result<Vec<u8>> {
    let mut bytes = super::matrix::collect(rows, cols, std::iter::repeat(0))?;
    rng.fill(&mut bytes);
    Ok(bytes)
}

/// Field `index` of `bits` bits, where each run of bytes gives its lowest fields first and then the next.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, run: usize, index: usize) -> u8 {
    let in_run = run * 8 / bits;
    bytes[index / in_run * run + index % run] >> (index % in_run / run * bits) & u8::MAX >> (8 - bits)
}
