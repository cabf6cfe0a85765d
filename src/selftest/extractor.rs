//! The cases of an extractor.

use super::Cause;
use super::call::{RunnableExtractor, Stored};
use super::matrix::Matrix;
use super::reference::Real;
use super::weights::Weights;
use crate::inventory::{ExtractorSpec, Layout, Order};
use crate::types::Error;

pub(super) const NO_REFERENCE: Error = Error::InvalidArgument("there is no reference for this change of layout");

/// Around the sides of the blocks that get transposed.
const DEPTHS: [usize; 8] = [1, 2, 3, 4, 7, 16, 17, 35];

pub(super) fn check<T: Real>(extractor: &RunnableExtractor) -> Result<usize, Cause> {
    let ExtractorSpec { from, to, .. } = **extractor;
    let is_plain = |layout: Layout| !matches!(layout.order, Order::BytePanels | Order::SignedPanels(_));
    if from.format != to.format || !is_plain(from) || !is_plain(to) {
        return Err(NO_REFERENCE.into());
    }
    let panel_width = to.panel_width();
    let mut cases = 0;
    for features in (1..=panel_width + 1).chain([2 * panel_width, 3 * panel_width - 1]) {
        for depth in DEPTHS {
            let weights = Weights::<T>::new(features, depth)?;
            let ((source, strides), (expected, _)) = (weights.stored(from)?, weights.stored(to)?);
            let mut panels = Matrix::output(expected.shape())?;
            extractor
                .call(Stored::Floats { memory: source.as_input(), features, depth, strides }, panels.as_output())?;
            panels.verify(format_args!("m = {features}, k = {depth}"), |row, lane| expected.at(row, lane))?;
            cases += 1;
        }
    }
    Ok(cases)
}
