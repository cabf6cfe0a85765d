//! The calls of the routines that slide a window, and of Winograd's transforms. Each points its job at the bias.

use core::mem::MaybeUninit;
use core::ptr;

use super::memory::{WORD, grid, optional};
use super::{Input, Output, RunnableRoutine, require};
use crate::buffer::Buffer;
use crate::inventory::{Operation, Planes, Slide, Sweep, Winograd};
use crate::types::Result;

/// Far more than any case needs, and little enough that no arithmetic on a window overflows.
const MAX_SIDE: usize = 1 << 12;

/// Whether every window lies within the input, as those of a wide average must.
pub(in crate::selftest) fn is_unpadded(slides: [Slide; 2]) -> bool {
    slides
        .iter()
        .all(|slide| slide.before == 0 && slide.start(slide.output - 1) as usize + slide.extent() <= slide.input)
}

/// Checks what sweeps and planes both ask of their slides.
fn require_slides(slides: [Slide; 2], counted: [Slide; 2], is_wide: bool) -> Result<()> {
    for Slide { input, output, taps, stride, dilation, before } in slides.into_iter().chain(counted) {
        require([output, stride, dilation].iter().all(|side| (1..=MAX_SIDE).contains(side)))?;
        require([input, taps, before.unsigned_abs()].iter().all(|&side| side <= MAX_SIDE))?;
    }
    require(!is_wide || is_unpadded(slides))
}

impl RunnableRoutine<Sweep> {
    pub fn call(
        &self,
        mut job: Sweep,
        bias: Option<&[f32]>,
        [x, weights]: [Input<'_>; 2],
        y: Output<'_>,
    ) -> Result<()> {
        let Sweep { slides, channels, .. } = job;
        require_slides(slides, job.counted, job.is_wide)?;
        require(channels >= if self.data.is_byte() { 16 } else { 1 })?;
        require(x.holds(&grid(slides.map(|slide| slide.input), job.input), channels, self.data.size()))?;
        require(weights.holds(&grid(slides.map(|slide| slide.taps), job.weights), channels, WORD))?;
        require(y.holds(&grid(slides.map(|slide| slide.output), job.output), channels, WORD))?;
        job.post_ops.bias = optional(bias, channels)?;
        // SAFETY: this CPU may run the code, and the matrices have the job's pixels, taps and channels.
        unsafe { (self.entry)(&job, x.as_ptr(), weights.as_ptr(), y.as_mut_ptr()) };
        Ok(())
    }
}

impl RunnableRoutine<Planes> {
    /// It also gives the job its scratch, full of NaNs that spoil any result that uses what was not written there.
    pub fn call(
        &self,
        mut job: Planes,
        bias: Option<&[f32]>,
        [x, weights]: [Input<'_>; 2],
        y: Output<'_>,
    ) -> Result<()> {
        let Planes { slides: [down, across], channels, .. } = job;
        require_slides(job.slides, job.counted, job.is_wide)?;
        require(![channels, down.input, down.taps, across.input, across.taps].contains(&0) && across.before >= 0)?;
        require(x.holds(&grid([channels, down.input], job.input), across.input, self.data.size()))?;
        require(weights.holds(&[(down.taps * across.taps, job.weight_stride)], channels, WORD))?;
        require(y.holds(&grid([channels, down.output], job.output), across.output, WORD))?;
        let mut scratch = Buffer::new(job.scratch_bytes())?;
        scratch.as_uninit().fill(MaybeUninit::new(0xff));
        (job.scratch, job.post_ops.bias) = (scratch.as_mut_ptr(), optional(bias, channels)?);
        // SAFETY: this CPU may run the code, the matrices have the job's planes and taps, and the scratch is its own.
        unsafe { (self.entry)(&job, x.as_ptr(), weights.as_ptr(), y.as_mut_ptr()) };
        Ok(())
    }
}

impl RunnableRoutine<Winograd> {
    pub fn call(&self, mut job: Winograd, bias: Option<&[f32]>, x: Input<'_>, y: Output<'_>) -> Result<()> {
        let Winograd { tiles, channels, .. } = job;
        require(channels > 0 && tiles.iter().chain(&job.size).all(|side| (1..=MAX_SIDE).contains(side)))?;
        require(job.corner.iter().all(|corner| corner.unsigned_abs() <= MAX_SIDE))?;
        let (image, matrices) = (grid(job.size, job.image), grid([16, tiles[0] * tiles[1]], job.matrices));
        let (read, written) =
            if self.operation == Operation::WinogradInput { (image, matrices) } else { (matrices, image) };
        require(x.holds(&read, channels, self.data.size()) && y.holds(&written, channels, WORD))?;
        job.post_ops.bias = optional(bias, channels)?;
        // SAFETY: this CPU may run the code, the image has the job's size, and the matrices its tiles.
        unsafe { (self.entry)(&job, x.as_ptr(), ptr::null(), y.as_mut_ptr()) };
        Ok(())
    }
}
