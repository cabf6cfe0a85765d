//! Every kernel, called directly: its bounds, its strides and its calling convention.
//!
//! The API cannot put packed weights or staged activations against a guard page, and sanitizers do not see into
//! assembly.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "arm")]
mod arm;
#[cfg(target_arch = "riscv64")]
mod riscv64;

use std::mem::offset_of;
use std::ops::Range;

use itertools::iproduct;
use millstone::inventory::{Bias, Block, Form, Group32, Job, Kernel, Order, Tile};
use millstone::selftest::Sample;
use millstone::{DataType, Format};

#[cfg(target_arch = "aarch64")]
use self::aarch64::call;
#[cfg(target_arch = "arm")]
use self::arm::call;
#[cfg(target_arch = "riscv64")]
use self::riscv64::call;
use crate::support::matrix::{Memory, Place};
use crate::support::{engine, hash, is_selected, sample_at_least};

const JOBS_PER_KERNEL: usize = 100;
/// A multiple of every page size, so that both ends of an operand's memory touch a guard.
const SPAN: usize = 2 << 20;
/// The depth of a block of packed integers. A job lies within one.
const INTEGER_BLOCK: u16 = 1024;

/// Runs a job. An architecture that has assembly checks its calling convention here.
#[cfg(not(any(target_arch = "aarch64", target_arch = "arm", target_arch = "riscv64")))]
unsafe fn call(entry: millstone::inventory::Entry<Job>, job: &Job, weights: *const u8, rows: *const u8, sums: *mut u8) {
    // SAFETY: the caller vouches for the job.
    unsafe { entry(job, weights, rows, sums) }
}

#[test]
fn any_job_keeps_its_bits_bounds_and_registers() {
    let mut memory = [(); 5].map(|()| Memory::new(SPAN, Place::AfterGuard));
    let kernels = engine().dispatcher().runnable().filter(|kernel| is_selected(kernel.name));
    let mut checked = 0;
    for kernel in kernels {
        // Whoever names rows wants them tried well.
        let percent = if is_selected("") { 0 } else { 50 };
        for seed in sample_at_least(percent, 0..JOBS_PER_KERNEL) {
            Case::new(kernel, hash(seed, checked, 0) as usize).check(&mut memory);
        }
        checked += 1;
    }
    assert!(checked > 0, "no runnable kernel is selected");
}

/// Rows of bytes, the lowest or the highest of which touches a guard page.
#[derive(Clone, Copy, Debug)]
struct Operand {
    rows: usize,
    row_bytes: usize,
    gap: usize,
    at_end: bool,
    backwards: bool,
}

impl Operand {
    fn stride(self) -> isize {
        (self.row_bytes + self.gap) as isize * if self.backwards { -1 } else { 1 }
    }

    fn extent(self) -> Range<usize> {
        let bytes = self.rows * (self.row_bytes + self.gap) - self.gap;
        if self.at_end { SPAN - bytes..SPAN } else { 0..bytes }
    }

    fn start(self, row: usize) -> usize {
        self.extent().start + (self.row_bytes + self.gap) * if self.backwards { self.rows - 1 - row } else { row }
    }

    /// Fills it and its gaps with bytes that are floats of a modest size, at any width.
    fn fill(self, memory: &mut Memory<u8>, seed: usize) -> &mut [u8] {
        for (index, bytes) in memory.slice_mut()[self.extent()].chunks_mut(8).enumerate() {
            let bits = hash(seed, self.row_bytes, index) & 0x83ff_83ff_83ff_83ff | 0x3c00_3c00_3c00_3c00;
            bytes.copy_from_slice(&bits.to_le_bytes()[..bytes.len()]);
        }
        memory.slice_mut()
    }
}

#[derive(Debug)]
struct Case {
    kernel: &'static Kernel,
    seed: usize,
    tile: Tile,
    job: Job,
    /// The weights, the activations, the sums and the bias.
    operands: [Operand; 4],
    panel_width: usize,
    has_bias: bool,
}

impl Case {
    fn new(kernel: &'static Kernel, seed: usize) -> Self {
        let mut draws = 0..;
        let mut up_to = |most: usize| 1 + (hash(seed, draws.next().unwrap(), 0) % most as u64) as usize;

        let (format, Tile { features: wide, tokens: tall }) = (kernel.packing.format, kernel.tile);
        let tile = Tile { features: if up_to(3) == 1 { wide } else { up_to(wide) }, tokens: up_to(tall) };
        let features = tile.features * if tile.features == wide { up_to(3) } else { 1 };
        let tokens = tile.tokens * up_to(5);
        let deepest = [12, 12, 70, 70, 300, 1024][up_to(6) - 1];
        let depth = up_to(deepest).next_multiple_of(Sample::depth_step(format));

        // Unpacked weights have no panels, so a vector's features stand for one.
        let panel_width = match kernel.packing.order {
            Order::Panels(width) => width.into(),
            Order::Rows | Order::Columns => kernel.lanes,
            _ => Block::PANEL,
        };
        let (block, feature_bytes) = block_and_bytes(kernel, depth);
        let (sum_size, form) = (kernel.accumulator.size(), kernel.activations);
        let operands = [
            match kernel.packing.order {
                Order::Columns => (depth, features * sum_size, 64),
                _ => (features.div_ceil(panel_width), panel_width * feature_bytes, 64),
            },
            (tokens, form.bytes(depth), sum_size.max(4)),
            (tokens, features * sum_size, 3 * sum_size),
            (1, features * size_of::<f32>(), 0),
        ]
        .map(|(rows, row_bytes, gap)| Operand {
            rows,
            row_bytes,
            gap,
            at_end: up_to(3) > 1,
            backwards: up_to(3) == 1,
        });

        let [weight_stride, activation_stride, sum_stride, _] = operands.map(Operand::stride);
        let (accumulate, activation_step) = (up_to(2) == 1, sum_size as isize);
        let job = Job { depth, features, tokens, accumulate, block, activation_step, ..Job::default() };
        let job = Job { weight_stride, activation_stride, sum_stride, ..job };
        let has_bias = kernel.takes_bias && !accumulate && up_to(2) == 1;
        Self { kernel, seed, tile, job, operands, panel_width, has_bias }
    }

    /// The job must give what its panels and tokens give one at a time, which needs no strides but that of
    /// columns. `rows` checks those.
    fn check(&self, memory: &mut [Memory<u8>; 5]) {
        let [panels, rows, sums, bias] = self.operands;
        let [panel_memory, row_memory, bias_memory, found, expected] = memory;
        let (panel_memory, row_memory) = (panels.fill(panel_memory, self.seed), rows.fill(row_memory, self.seed ^ 1));
        let bias_memory = bias.fill(bias_memory, self.seed ^ 2);
        let [found, expected] = [found, expected].map(|memory| sums.fill(memory, self.seed ^ 3));
        if self.kernel.activations == Form::Groups32 {
            clear_offsets(rows, row_memory);
        }
        let (tiles, sum_size) = (self.kernel.entry().unwrap(), self.kernel.accumulator.size());
        let on_columns = self.kernel.packing.order == Order::Columns;
        let run = |tile: Tile, job: Job, feature: usize, token: usize, sum_memory: &mut [u8]| {
            let values = bias_memory[bias.start(0)..].as_ptr().cast::<f32>().wrapping_add(feature);
            let job = Job { bias: if self.has_bias { Bias { values, bounds: [-1.0, 1.5] } } else { job.bias }, ..job };
            let start = if on_columns {
                panels.start(0) + feature * sum_size
            } else {
                panels.start(feature / self.panel_width)
            };
            let weights = panel_memory.as_ptr().wrapping_add(start);
            let activations = row_memory.as_ptr().wrapping_add(rows.start(token));
            let sums = sum_memory.as_mut_ptr().wrapping_add(sums.start(token) + feature * sum_size);
            // SAFETY: the kernel is runnable, and the job lies within operands of its layouts.
            unsafe { call(tiles(tile), &job, weights, activations, sums) }
        };

        run(self.tile, self.job, 0, 0, found);
        for (token, feature) in iproduct!(0..self.job.tokens, (0..self.job.features).step_by(self.panel_width)) {
            let features = self.panel_width.min(self.job.features - feature);
            let weight_stride = if on_columns { self.job.weight_stride } else { 0 };
            let job = Job { features, tokens: 1, weight_stride, activation_stride: 0, sum_stride: 0, ..self.job };
            run(Tile { features, tokens: 1 }, job, feature, token, expected);
        }

        // A scale of random bytes can be infinite.
        let is_nan = |sum: &[u8]| {
            self.kernel.accumulator == DataType::F32 && f32::from_le_bytes(sum.try_into().unwrap()).is_nan()
        };
        let mut pairs = found[sums.extent()].chunks(sum_size).zip(expected[sums.extent()].chunks(sum_size));
        let wrong = pairs.position(|(found, wanted)| found != wanted && !(is_nan(found) && is_nan(wanted)));
        assert_eq!(wrong, None, "the first wrong sum of {self:#?}");
    }
}

/// The block of a kernel's weights, and the bytes that one feature's take.
fn block_and_bytes(kernel: &Kernel, depth: usize) -> (Block, usize) {
    let mut block = kernel.packing.block();
    if kernel.packing.format == Format::I8 && matches!(kernel.packing.order, Order::Panels(_)) {
        (block.depth, block.bytes) = (INTEGER_BLOCK, u16::from(block.header) + INTEGER_BLOCK);
        return (block, usize::from(block.header) + depth.next_multiple_of(32));
    }
    (block, depth.div_ceil(block.depth.into()) * usize::from(block.bytes))
}

/// Kernels add these to the bits of a float, which random ones would make infinite.
fn clear_offsets(rows: Operand, memory: &mut [u8]) {
    for row in 0..rows.rows {
        for group in memory[rows.start(row)..][..rows.row_bytes].chunks_mut(size_of::<Group32>()) {
            group[offset_of!(Group32, offsets)..offset_of!(Group32, scaled_sums)].fill(0);
        }
    }
}
