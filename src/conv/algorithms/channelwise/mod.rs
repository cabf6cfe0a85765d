//! Depthwise convolution and pooling: windows over each channel on its own.

pub(super) mod nchw;
pub(super) mod nhwc;
mod pieces;
mod sweeps;

use core::ptr;

use crate::conv::call::Call;
use crate::conv::image::{Block, CHANNEL, COL, Image, LINE, ROW};
use crate::conv::layer::{Fold, Layer};
use crate::conv::slide::Slide;
use crate::dispatch::{Applies, needs};
use crate::engine::Engine;
use crate::epilogue::BiasClamp;
use crate::inventory::{Operation, Planes, Sweep};
use crate::types::{DataType, Strides};
use crate::view::{RawWeights, Room, require};

fn is_channelwise(layer: &Layer) -> Applies {
    let is_pooling = matches!(layer.fold, Fold::Maximum | Fold::Average { .. });
    if is_pooling { Ok(()) } else { needs(layer.packing()?.is_depthwise, "the filters are not depthwise") }
}

impl Fold {
    /// The operation on NHWC images, and that on NCHW.
    fn operations(&self) -> [Operation; 2] {
        match self {
            Self::Maximum => [Operation::MaxPool, Operation::MaxPoolPlanes],
            Self::Average { .. } => [Operation::AveragePool, Operation::AveragePoolPlanes],
            _ => [Operation::Depthwise, Operation::DepthwisePlanes],
        }
    }
}

/// The job of a routine in either layout, on checked views.
#[derive(Clone, Copy)]
struct Windows<'a> {
    /// They lead from all pixels of `x` to all of `y`, which has `f32`s for the same channels.
    slides: [Slide; 2],
    x: Image<'a>,
    y: Image<'a>,
    /// An average is divided by the taps that lie within the inputs of these.
    counted: [Slide; 2],
    is_wide: bool,
    /// Those of filters: a feature for each tap and a depth for each channel, with the taps in a row of the filters.
    weights: Option<(RawWeights<'a>, usize)>,
    bias_clamp: BiasClamp<'a>,
}

impl<'a> Windows<'a> {
    /// Those of a block.
    #[inline(always)]
    fn new(
        call: &Call<'a>,
        Block { area: [rows, cols], channels, .. }: &Block,
        slides: [Slide; 2],
        [x, y]: [Image<'a>; 2],
    ) -> Self {
        let (counted, is_wide) = match &call.layer.fold {
            Fold::Average { counted: [down, across], is_wide, .. } => ([down.part(rows), across.part(cols)], *is_wide),
            _ => (slides, false),
        };
        let weights = call.bank.map(|bank| (bank.depthwise().of_depths(channels.clone()), slides[COL].taps));
        Self { slides, x, y, counted, is_wide, weights, bias_clamp: call.sink.bias_clamp(channels) }
    }

    /// Checks all that the contracts of both layouts share. Gives the first weight, and the strides between taps.
    #[inline(always)]
    fn check(&self, is_weighted: bool) -> (*const u8, Strides) {
        let (Self { slides: [down, across], x, y, .. }, channels) = (self, self.y.channels());
        require(x.dims == [down.input, across.input, channels] && y.pixels() == [down.output, across.output]);
        require(y.data == DataType::F32 && !y.is_empty() && self.weights.is_some() == is_weighted);
        require(self.bias_clamp.bias.is_none_or(|bias| bias.len() == channels));
        self.weights.as_ref().map_or((ptr::null(), Strides::default()), |(weights, row)| {
            require(weights.depth == channels && weights.features >= (down.taps - 1) * row + across.taps);
            (weights.origin(), Strides { row: weights.strides.offset(*row, 0), col: weights.strides.row })
        })
    }

    /// Runs a routine for NHWC images. One on bytes takes the zero point off them.
    #[inline]
    fn sweep(&self, engine: &Engine, operation: Operation, zero_point: i32) {
        let (Self { x, y, .. }, (weights, strides)) = (self, self.check(operation == Operation::Depthwise));
        require(
            x.is_nhwc() && y.is_nhwc() && (!x.data.is_byte() || x.channels() >= LINE)
                || x.data == y.data && x.channels() == 1,
        );
        let job = Sweep {
            slides: self.slides,
            counted: self.counted,
            is_wide: self.is_wide,
            channels: x.channels(),
            is_signed: x.data == DataType::I8,
            zero_point,
            input: x.strides_of(ROW, COL),
            output: y.strides_of(ROW, COL),
            weights: strides,
            post_ops: self.bias_clamp.post_ops(),
        };
        let routine = engine.routine(operation, if x.data.is_byte() { DataType::U8 } else { x.data });
        // SAFETY: the views keep the routine's contract, as was just checked.
        unsafe { routine(&job, x.origin(), weights, y.origin_mut()) }
    }

    /// Runs a routine for NCHW images.
    #[inline]
    fn planes(&self, engine: &Engine, operation: Operation, is_streamed: bool, scratch: Room<'_>) {
        let (Self { x, y, slides, .. }, (weights, strides)) =
            (self, self.check(operation == Operation::DepthwisePlanes));
        let has_rows = |image: &Image<'_>| image.is_contiguous(COL) || image.dims[COL] == 1;
        require(x.data == y.data && !x.is_empty() && has_rows(x) && has_rows(y) && slides[COL].before >= 0);
        require(self.weights.is_none_or(|(_, row)| row == slides[COL].taps || slides[ROW].taps == 1));
        let mut job = Planes {
            is_streamed,
            counted: self.counted,
            input: x.strides_of(CHANNEL, ROW),
            output: y.strides_of(CHANNEL, ROW),
            weight_stride: strides.col,
            post_ops: self.bias_clamp.post_ops(),
            ..nchw::bare_job(*slides, x.channels(), self.is_wide)
        };
        if !job.is_global(operation == Operation::MaxPoolPlanes) {
            job.scratch = scratch.origin_of(job.scratch_bytes());
        }
        // SAFETY: the views and the scratch keep the routine's contract, as was just checked.
        unsafe { engine.routine(operation, DataType::F32)(&job, x.origin(), weights, y.origin_mut()) }
    }
}
