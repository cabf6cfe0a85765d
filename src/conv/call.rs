//! A layer with its memory, as its plan runs it.

use core::ops::Range;

use super::bank::Bank;
use super::copies::copy;
use super::image::{COL, Image, Images, ROW};
use super::layer::Layer;
use super::sink::{PostOps, Sink};
use super::slide::Area;
use crate::engine::Engine;
use crate::epilogue::Integers;
use crate::types::{IntegerTerms, Quantization};
use crate::view::{RawShape, RawWeights, Room};

/// What turns the sums of 8-bit filters into the caller's.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a> {
    pub weights: &'a IntegerTerms,
    pub bias: &'a [i32],
    pub input: Quantization<'a>,
}

impl<'a> Terms<'a> {
    /// For sums of inputs that each had `shift` added.
    pub fn integers(&self, shift: i32) -> Integers<'a> {
        let mut integers = Integers::new(self.weights, self.input, shift);
        integers.bias = self.bias;
        integers
    }
}

pub(super) struct Call<'a> {
    pub engine: &'a Engine,
    pub layer: &'a Layer,
    pub x: Images<'a>,
    pub sink: Sink<'a>,
    /// Present if the layer has filters, and if those are integers.
    pub bank: Option<&'a Bank>,
    pub terms: Option<&'a Terms<'a>>,
}

impl<'a> Call<'a> {
    /// With no filters yet. The images are all of the call's.
    #[inline(always)]
    pub fn new(engine: &'a Engine, layer: &'a Layer, [x, y]: [&Images<'a>; 2], post_ops: &'a PostOps<'a>) -> Self {
        /// Every so many pixels from one on, which must have this shape.
        #[inline(never)]
        fn part<'a>(all: &Images<'a>, first: [usize; 2], steps: [usize; 2], shape: &RawShape<4>) -> Images<'a> {
            let rows = all.stepped(ROW, first[ROW], steps[ROW], shape.dims[ROW]);
            rows.stepped(COL, first[COL], steps[COL], shape.dims[COL]).restrided(*shape)
        }
        let width = y.dims[COL];
        let x = if layer.input_steps == [1; 2] { *x } else { part(x, [0; 2], layer.input_steps, &layer.x) };
        let y = if layer.is_whole() { *y } else { part(y, layer.first_output, layer.output_steps, &layer.y) };
        Self { engine, layer, x, sink: Sink { engine, layer, post_ops, y, width }, bank: None, terms: None }
    }

    #[inline]
    pub fn bank(&self) -> &'a Bank {
        self.bank.expect("the layer has filters")
    }

    /// Some filters of one product, which is a group or one of its Winograd matrices. They must start a panel.
    #[inline]
    pub fn weights(&self, product: usize, filters: Range<usize>) -> RawWeights<'a> {
        let first = product * self.layer.groups().pitch();
        self.bank().dense().of_features(first + filters.start..first + filters.end)
    }

    /// An area of some channels of the input: where it lies, or else in NHWC order in a band. That holds it already
    /// unless it `is_new`.
    #[inline(always)]
    pub fn input(
        &self,
        image: usize,
        channels: Range<usize>,
        area: &Area,
        band: Option<Room<'a>>,
        is_new: bool,
    ) -> Image<'a> {
        let x = self.x.image(image, channels).cropped(area);
        let Some(room) = band else { return x };
        let band = room.image(x.data, x.pixels(), x.channels());
        if is_new {
            copy(self.engine, &x, &band);
        }
        band
    }
}
