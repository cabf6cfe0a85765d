//! How `f32` and `f64` weights are made and stored.

use super::matrix::{Matrix, padded, scattered, seeded};
use super::reference::Real;
use crate::engine::Engine;
use crate::inventory::{Layout, Order, Strides};
use crate::pack::PackedWeights;
use crate::types::{Error, Result};
use crate::view::{MatRef, Shape};

/// Seeded m x k weights that decode to `T`.
pub(super) struct Weights<T> {
    decoded: Matrix<T>,
    features: usize,
    depth: usize,
}

impl<T: Real> Weights<T> {
    pub fn new(features: usize, depth: usize) -> Result<Self> {
        let mut values = seeded(depth as u64);
        let decoded = Matrix::input(padded(features, depth), |_, _| values.next().unwrap_or_default())?;
        Ok(Self { decoded, features, depth })
    }

    /// The values of one feature, as the reference multiplies them.
    pub fn decoded(&self, feature: usize) -> &[T] {
        self.decoded.row(feature)
    }

    /// The first `features` features, packed by the library.
    pub fn packed(&self, engine: &Engine, features: usize) -> Result<PackedWeights> {
        let (data, shape) = self.decoded.first_rows(features);
        PackedWeights::for_engine(engine, MatRef::new(data, shape)?)
    }

    /// The weights in a layout, by its definition, with the strides that an extractor is given for it.
    ///
    /// Panels come as a matrix with a row for each depth of each panel. The other orders come as m x k.
    pub fn stored(&self, layout: Layout) -> Result<(Matrix<T>, Strides)> {
        if layout.format != T::FORMAT {
            return Err(Error::InvalidArgument("there is no reference for this change of weight format"));
        }
        let (m, k) = (self.features, self.depth);
        let shape = match layout.order {
            Order::Rows => padded(m, k),
            Order::Columns => padded(k, m).transposed(),
            Order::Scattered => scattered(m, k),
            Order::Panels(_) => return Ok((self.panels(layout)?, layout.packed_strides(layout.block(), k))),
            Order::BytePanels | Order::SignedPanels(_) => {
                return Err(Error::InvalidArgument("only block formats have byte panels"));
            }
        };
        let matrix = Matrix::input(shape, |feature, depth| self.decoded.at(feature, depth))?;
        Ok((matrix, shape.byte_strides(size_of::<T>())))
    }

    fn panels(&self, layout: Layout) -> Result<Matrix<T>> {
        let width = layout.panel_width();
        Matrix::input(Shape::row_major(self.features.div_ceil(width) * self.depth, width), |row, lane| {
            let feature = row / self.depth * width + lane;
            if feature < self.features { self.decoded.at(feature, row % self.depth) } else { T::zero() }
        })
    }
}
