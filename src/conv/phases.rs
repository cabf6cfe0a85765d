//! Transposed convolution as plain ones, one for each phase of the stride.
//!
//! Input `i` adds to output `i * stride + tap * dilation - before`. So outputs that are a stride apart get the same
//! taps, from inputs that are next to one another: a convolution of stride 1, which writes each output once.

use super::slide::Slide;

/// Some of the filters' taps along one axis, in the order in which they are packed.
#[derive(Clone, Copy)]
pub(super) struct Taps {
    pub first: usize,
    pub step: isize,
    pub len: usize,
}

impl Taps {
    pub fn all(len: usize) -> Self {
        Self { first: 0, step: 1, len }
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..self.len as isize).map(move |index| self.first.wrapping_add_signed(index * self.step))
    }
}

/// The phases along one axis. Each that has any taps is named by its first.
#[derive(Clone, Copy)]
pub(super) struct Phases {
    taps: usize,
    /// The step from one of a phase's taps to the next.
    period: usize,
    /// The inputs between those taps.
    dilation: usize,
}

/// The outputs from `first` on that are a stride apart.
#[derive(Clone, Copy)]
pub(super) struct Phase {
    pub first: usize,
    /// Its name, if it has any taps.
    pub name: Option<usize>,
    pub slide: Slide,
}

impl Phases {
    pub fn new(taps: usize, (stride, dilation): (usize, usize)) -> Self {
        let (mut divisor, mut rest) = (stride, dilation);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        Self { taps, period: stride / divisor, dilation: dilation / divisor }
    }

    /// How many have any taps.
    pub fn named(&self) -> usize {
        self.taps.min(self.period)
    }

    /// The taps of each of those, in the order of the inputs that they read.
    pub fn taps(self) -> impl Iterator<Item = Taps> {
        (0..self.named()).map(move |name| self.taps_of(name))
    }

    fn taps_of(&self, name: usize) -> Taps {
        let len = (self.taps - name).div_ceil(self.period);
        Taps { first: name + (len - 1) * self.period, step: -(self.period as isize), len }
    }

    /// All phases of an output. `forward` leads from that output to the input.
    pub fn of(self, forward: Slide) -> impl Iterator<Item = Phase> {
        let stride = forward.stride as isize;
        (0..forward.input.min(forward.stride)).map(move |first| {
            let output = (forward.input - first).div_ceil(forward.stride);
            // A stride times the input that a tap brings to the first output, if it brings any.
            let source = |tap: usize| first as isize + forward.before - (tap * forward.dilation) as isize;
            let name = (0..self.named()).find(|&tap| source(tap) % stride == 0);
            let slide = name.map_or(Slide::without_taps(output), |name| {
                let Taps { first: tap, len: taps, .. } = self.taps_of(name);
                let before = -source(tap) / stride;
                Slide { input: forward.output, output, taps, stride: 1, dilation: self.dilation, before }
            });
            Phase { first, name, slide }
        })
    }
}
