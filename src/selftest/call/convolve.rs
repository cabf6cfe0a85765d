//! The call of the routine that sums whole windows.

use super::memory::{WORD, grid, optional};
use super::{Input, Output, RunnableRoutine, require};
use crate::inventory::{Block, Convolve, Run};
use crate::types::{DataType, Result};

impl RunnableRoutine<Convolve> {
    /// It points the job at the runs and the bias.
    pub fn call(
        &self,
        mut job: Convolve,
        runs: &[Run],
        bias: Option<&[f32]>,
        [x, weights]: [Input<'_>; 2],
        sums: Output<'_>,
    ) -> Result<()> {
        let Convolve { pixels, width, filters, groups, .. } = job;
        require(![pixels, width, filters, groups].contains(&0))?;
        require(job.rescale.is_null())?;
        require(!(job.accumulate && bias.is_some()))?;
        require(self.data == DataType::F32 || !job.accumulate && bias.is_none())?;
        let (image, channels) = ([pixels.div_ceil(width), width], groups.saturating_mul(filters));
        require(sums.holds(&grid(image, job.output), channels, WORD))?;
        let ([down, across], panels) = (grid(image, job.input), groups * filters.div_ceil(Block::PANEL));
        for run in runs {
            let words = [down, across, (groups, job.group_stride), (run.words, job.step)];
            require(run.words > 0 && x.offset(run.input).holds(&words, 1, WORD))?;
            require(weights.offset(run.weights).holds(&grid([panels, run.words], job.panels), 1, Block::PANEL * WORD))?;
        }
        (job.runs, job.bias.values) = (runs, optional(bias, channels)?);
        // SAFETY: this CPU may run the code, and each run's words and lines exist, as do each pixel's sums.
        unsafe { (self.entry)(&job, x.as_ptr(), weights.as_ptr(), sums.as_mut_ptr()) };
        Ok(())
    }
}
