//! A convolution or a pooling as the planner sees it: types, sizes and strides, with no addresses.

use super::image::{COL, IMAGE, LINE, ROW};
use super::packing::{Groups, Packing};
use super::slide::Slide;
use crate::numerics::windows::sums_rows_of_taps;
use crate::types::DataType;
use crate::view::RawShape;

/// What is made of each window.
#[derive(Clone, Copy)]
pub(super) enum Fold {
    /// Its products with one of the filters' banks.
    Filters {
        bank: usize,
        packing: Packing,
    },
    /// Nothing is read.
    Zeros,
    Maximum,
    /// The divisor counts the taps that lie within the input of these slides.
    Average {
        counted: [Slide; 2],
        is_wide: bool,
        /// The window as the caller gave it. The slides may have laid its rows end to end.
        taps: [usize; 2],
    },
}

/// Windows over an input, and the output that they make, which is not empty.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub x: RawShape<4>,
    pub y: RawShape<4>,
    pub slides: [Slide; 2],
    pub fold: Fold,
    /// What the padding holds.
    pub zero_point: i32,
    /// Whether the epilogue needs the output's old values.
    pub reads_output: bool,
    /// Where the pixels of `x` and `y` lie among those of the call.
    pub input_steps: [usize; 2],
    pub first_output: [usize; 2],
    pub output_steps: [usize; 2],
}

impl Layer {
    /// On all pixels of both sides.
    #[inline(always)]
    pub fn new(&x: &RawShape<4>, &y: &RawShape<4>, slides: [Slide; 2], fold: Fold) -> Self {
        let (input_steps, first_output, output_steps) = ([1; 2], [0; 2], [1; 2]);
        Self { x, y, slides, fold, zero_point: 0, reads_output: false, input_steps, first_output, output_steps }
    }

    /// Leaves out the pixels that strides skip, which would else be copied for nothing.
    pub fn skip_unread_pixels(&mut self) {
        // A transposition to NHWC is fast only on contiguous pixels, and on short rows only if they join into one run.
        // So only NHWC images skip columns, and others skip rows only if those are long.
        let may_skip = [self.x.is_nhwc() || self.slides[COL].input >= 2 * LINE, self.x.is_nhwc()];
        for (axis, slide) in self.slides.iter_mut().enumerate() {
            if may_skip[axis] && slide.taps == 1 && slide.stride > 1 && slide.has_whole_windows() {
                (self.input_steps[axis], slide.input, slide.stride) = (slide.stride, slide.output, 1);
            }
        }
        if self.input_steps != [1; 2] {
            self.x = self.x.every(self.input_steps, self.slides.map(|slide| slide.input));
        }
    }

    pub fn images(&self) -> usize {
        self.y.dims[IMAGE]
    }

    pub fn taps(&self) -> [usize; 2] {
        [self.slides[ROW].taps, self.slides[COL].taps]
    }

    /// Whether its outputs are all of the call's, and not one phase of them.
    pub fn is_whole(&self) -> bool {
        self.output_steps == [1; 2]
    }

    /// Whether sums can be kept where their outputs will be.
    pub fn holds_sums(&self) -> bool {
        self.y.data.size() == size_of::<f32>() && self.y.is_nhwc() && !self.reads_output
    }

    /// Whether each output pixel reads just the input pixel in its own place.
    pub fn is_pointwise(&self) -> bool {
        self.slides.iter().all(Slide::is_identity)
    }

    /// Whether its input is its own im2col matrix of `f32`s: a row of contiguous channels for each output pixel.
    pub fn is_matrix(&self) -> bool {
        self.is_pointwise() && self.x.data == DataType::F32 && self.x.is_nhwc() && self.x.has_even_pixels()
    }

    /// How its filters are packed.
    #[inline]
    pub fn packing(&self) -> Result<&Packing, &'static str> {
        if let Fold::Filters { packing, .. } = &self.fold { Ok(packing) } else { Err("no tap is read") }
    }

    /// Its filters, if they are dense and not transformed.
    #[inline]
    pub fn dense(&self) -> Result<&Groups, &'static str> {
        match self.packing()? {
            Packing { is_winograd: true, .. } => Err("the filters are Winograd's"),
            Packing { groups, .. } => groups.as_ref().ok_or("the filters are depthwise"),
        }
    }

    /// Whether the rules have these filters summed one row of taps at a time.
    #[inline]
    pub fn sums_rows_of_taps(&self, groups: &Groups) -> bool {
        let is_dilated = self.slides.iter().any(|slide| slide.dilation > 1);
        self.x.data == DataType::F32
            && sums_rows_of_taps(self.taps(), is_dilated, groups.spacing.channels, groups.filters())
    }

    /// Its filters, if they are dense and summed as a product's weights are.
    #[inline]
    pub fn product(&self) -> Result<&Groups, &'static str> {
        let groups = self.dense()?;
        if self.sums_rows_of_taps(groups) { Err("filters of this size are summed by rows of taps") } else { Ok(groups) }
    }

    /// Its dense or transformed filters, for an algorithm that applies.
    #[inline]
    pub fn groups(&self) -> &Groups {
        self.packing().ok().and_then(|packing| packing.groups.as_ref()).expect("the algorithm applies")
    }

    /// The same with each run of taps starting a word.
    #[inline]
    pub fn word_groups(&self) -> &Groups {
        self.packing().ok().and_then(|packing| packing.in_words.as_ref()).unwrap_or_else(|| self.groups())
    }
}
