//! The weights of a packed file, which has no rows to decode without the library.

use std::cell::RefCell;

use millstone::{DataType, Float, MatMut, PackedWeights, Packer};

use super::weights::Weights;

/// The library decodes a whole panel to give one row of it.
const ROWS_AT_ONCE: usize = 16;

pub struct Mapped<'a> {
    weights: &'a PackedWeights,
    /// The first of the features that were last decoded, and their rows.
    decoded: RefCell<(Option<usize>, Vec<f64>)>,
}

impl<'a> Mapped<'a> {
    pub fn new(weights: &'a PackedWeights) -> Self {
        Self { weights, decoded: RefCell::default() }
    }

    fn rows<T: Float>(&self, first: usize) -> millstone::Result<Vec<f64>> {
        let features = Vec::from_iter(first..self.weights.features().min(first + ROWS_AT_ONCE));
        let mut rows = vec![T::zero(); features.len() * self.weights.depth()];
        self.weights.read_rows(&features, MatMut::row_major(&mut rows, features.len(), self.weights.depth())?)?;
        Ok(rows.into_iter().map(T::as_).collect())
    }
}

impl Weights for Mapped<'_> {
    /// A copy, in the memory that packing would have given them.
    fn pack(&self, _: Packer<'_>) -> millstone::Result<PackedWeights> {
        self.weights.to_huge_pages()
    }

    fn decode(&self, feature: usize, row: &mut [f64]) {
        let (first, (held, rows)) = (feature - feature % ROWS_AT_ONCE, &mut *self.decoded.borrow_mut());
        if held.replace(first) != Some(first) {
            let is_f64 = self.weights.layout().format.decoded() == DataType::F64;
            let decoded = if is_f64 { self.rows::<f64>(first) } else { self.rows::<f32>(first) };
            *rows = decoded.expect("the features exist, and their product has run");
        }
        row.copy_from_slice(&rows[(feature - first) * row.len()..][..row.len()]);
    }
}
