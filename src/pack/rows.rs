//! Rows back out of packed weights.

use core::ptr;

use super::PackedWeights;
use crate::inventory::{Extraction, Layout, Operation, PACKED_SEGMENT, Pass, Strides};
use crate::{Engine, Error, Float, MatMut, Result, Scratch};

impl PackedWeights {
    /// Writes the dequantised weights of these features, one to each row of `rows`. With it, a model whose embedding
    /// table is also its output layer keeps just the packed copy.
    pub fn read_rows<T: Float>(&self, features: &[usize], mut rows: MatMut<'_, T>) -> Result<()> {
        Error::check_size("rows of the output, one for each feature asked for", features.len(), rows.shape().rows)?;
        Error::check_size("columns of the output, the weights' depth", self.depth, rows.shape().cols)?;
        if self.layout.format.decoded() != T::TYPE {
            return Err(Error::InvalidArgument("f64 weights are read as f64, and all others as f32"));
        }
        if let Some(&index) = features.iter().find(|&&feature| feature >= self.features) {
            return Err(Error::IndexOutOfRange { index, len: self.features });
        }

        let engine = Engine::native()?;
        let (width, strides, size) = (self.layout.panel_width(), self.strides(), size_of::<T>());
        let decoder = || {
            let extractor = engine.dispatcher().extractor(self.layout, Layout::panels(T::FORMAT));
            extractor.and_then(|row| row.entry()).ok_or(Error::NotInBuild { feature: self.layout.format.name() })
        };
        let extract = (self.layout.format != T::FORMAT).then(decoder).transpose()?;
        let (output, output_strides) = (rows.origin(), rows.shape().byte_strides(size));
        Scratch::with(None, |scratch| {
            let decoded = scratch.seats().own(if extract.is_some() { width * PACKED_SEGMENT * size } else { 0 })?;
            for (row, &feature) in features.iter().enumerate() {
                for start in (0..self.depth).step_by(PACKED_SEGMENT) {
                    let (depth, lane) = (PACKED_SEGMENT.min(self.depth - start), feature % width);
                    let input = Strides { row: 0, col: (width * size) as isize };
                    let copy = Pass { rows: 1, cols: depth, input, output: output_strides, ..Pass::default() };
                    // SAFETY: the feature and the segment lie within the weights, and the row within the output.
                    // Weights that need no extractor are of the output's type.
                    unsafe {
                        let mut panel =
                            self.origin().offset(strides.offset(feature - lane, start / usize::from(self.block.depth)));
                        if let Some(extract) = extract {
                            let job =
                                Extraction { features: width, depth, strides, panel_width: width, block: self.block };
                            extract(&job, panel, ptr::null(), decoded);
                            panel = decoded;
                        }
                        let target = output.offset(output_strides.offset(row, start));
                        engine.routine(Operation::Copy, T::TYPE)(&copy, panel.add(lane * size), ptr::null(), target);
                    }
                }
            }
            Ok(())
        })
    }
}
