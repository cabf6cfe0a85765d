//! Rows back out of packed weights.

use core::ptr;

use super::PackedWeights;
use crate::context::Scratch;
use crate::engine::Engine;
use crate::inventory::{Extraction, Extractor};
use crate::numerics::PACKED_SEGMENT;
use crate::types::{Error, Float, Layout, Result};
use crate::view::{MatMut, RawMatrix};

impl PackedWeights {
    /// Writes the dequantised weights of these features, one to each row of `rows`. With it, a model whose embedding
    /// table is also its output layer keeps just the packed copy.
    pub fn read_rows<T: Float>(&self, features: &[usize], rows: MatMut<'_, T>) -> Result<()> {
        Error::check_size("rows of the output, one for each feature asked for", features.len(), rows.shape().rows)?;
        Error::check_size("columns of the output, the weights' depth", self.depth, rows.shape().cols)?;
        if self.layout.format.decoded() != T::TYPE {
            return Err(Error::InvalidArgument("f64 weights are read as f64, and all others as f32"));
        }
        if let Some(&index) = features.iter().find(|&&feature| feature >= self.features) {
            return Err(Error::IndexOutOfRange { index, len: self.features });
        }
        let decoder = Engine::native()?.dispatcher().extractor(self.layout, Layout::panels(T::FORMAT));
        // SAFETY: all was checked just now, and an engine's rows are runnable.
        unsafe { self.decode_rows::<T>(decoder, features, rows.raw()) }
    }

    /// # Safety
    /// The arguments must pass the checks of [`Self::read_rows`]. A decoder must be runnable, and lead to panels of `T`.
    pub(super) unsafe fn decode_rows<T: Float>(
        &self,
        decoder: Option<&Extractor>,
        features: &[usize],
        rows: RawMatrix<'_>,
    ) -> Result<()> {
        let (width, strides, size) = (self.layout.panel_width(), self.strides(), size_of::<T>());
        let missing = Error::NotInBuild { feature: self.layout.format.name() };
        let decode = (self.layout.format != T::FORMAT).then(|| decoder.and_then(|row| row.entry()).ok_or(missing));
        let decode = decode.transpose()?;
        Scratch::with(None, |scratch| {
            let (mut scheduler, bytes) = (scratch.resources(None).scheduler, width * PACKED_SEGMENT * size);
            let decoded = if decode.is_some() { scheduler.own(bytes)?.origin_of(bytes) } else { ptr::null_mut() };
            for start in (0..self.depth).step_by(PACKED_SEGMENT).take_while(|_| !features.is_empty()) {
                let (depth, mut held) = (PACKED_SEGMENT.min(self.depth - start), ptr::null());
                for (row, &feature) in features.iter().enumerate() {
                    let (lane, block) = (feature % width, start / usize::from(self.block.depth));
                    // SAFETY: the feature and the segment lie within the weights, which are of the output's type if they
                    // need no decoder.
                    unsafe {
                        let mut panel = self.origin().offset(strides.offset(feature - lane, block));
                        if let Some(decode) = decode {
                            if core::mem::replace(&mut held, panel) != panel {
                                let job = Extraction {
                                    features: width,
                                    depth,
                                    strides,
                                    panel_width: width,
                                    block: self.block,
                                };
                                decode(&job, panel, ptr::null(), decoded);
                            }
                            panel = decoded;
                        }
                        for place in 0..depth {
                            let weight = panel.cast::<T>().add(place * width + lane).read();
                            rows.set([row, start + place], weight);
                        }
                    }
                }
            }
            Ok(())
        })
    }
}
