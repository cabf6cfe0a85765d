//! Convolution and pooling: which windows are summed otherwise than as one chain through their taps and channels.

use core::ops::Range;

use super::{PACKED_SEGMENT, WIDE_CHAINS};

/// The channels of a group, in and out, for which Winograd's algorithm is used if it is asked for.
pub(crate) const WINOGRAD_CHANNELS: Range<usize> = 16..4096;

/// Whether filters with these channels in a group are depthwise. From eight outputs on, their product fills its vectors.
pub(crate) fn is_depthwise(inputs: usize, outputs: usize) -> bool {
    inputs == 1 && outputs < 8
}

/// Whether this many products of two bytes, each less its zero point, add up exactly in `f32`.
pub(crate) fn is_exact_in_f32(taps: usize) -> bool {
    taps <= (1 << f32::MANTISSA_DIGITS) / (255 * 255)
}

/// Whether float filters with these channels in a group are summed as a product of few features is.
pub(crate) fn has_few_filters(inputs: usize, outputs: usize) -> bool {
    outputs <= 4 && inputs > 16
}

/// Whether float filters are summed one row of taps at a time, rather than in segments of 1,024 depths.
pub(crate) fn sums_rows_of_taps([rows, cols]: [usize; 2], is_dilated: bool, inputs: usize, outputs: usize) -> bool {
    /// The depths of a row that repay a visit to the sums, and whose weights stay in cache.
    const ROW: Range<usize> = 48..2049;
    const DEPTH: Range<usize> = PACKED_SEGMENT + 1..(1 << 17) + 1;
    /// Fewer need taller tiles than the edges of an image give.
    const LEAST_FILTERS: usize = 32;
    let is_window = rows * cols > 1 && !is_dilated;
    is_window && outputs >= LEAST_FILTERS && ROW.contains(&(cols * inputs)) && DEPTH.contains(&(rows * cols * inputs))
}

/// Whether a transposed convolution sums each tap through its input channels, and then adds up the taps. Otherwise each
/// output is one chain. `steps` are the stride and the dilation of each axis.
pub(crate) fn adds_columns(taps: [usize; 2], steps: [(usize, usize); 2], inputs: usize, outputs: usize) -> bool {
    /// These keep the products of a few pixels within scratch.
    const MOST_OVERLAPS: usize = 8;
    const MOST_CHANNELS: usize = 4096;
    let is_compact = |axis: usize| steps[axis].1 == 1 && taps[axis].div_ceil(steps[axis].0) <= MOST_OVERLAPS;
    // Phases of more filters fill their vectors, so adding columns pays only where it is little beside the GEMM.
    let gains = outputs < 16 || outputs <= 32 && inputs >= 128;
    let has_channels = (2..=MOST_CHANNELS).contains(&inputs) && taps[0] * taps[1] * outputs <= MOST_CHANNELS;
    steps.iter().any(|&(stride, _)| stride > 1) && is_compact(0) && is_compact(1) && has_channels && gains
}

/// Whether an average is summed in [`WIDE_CHAINS`]. A large window with no padding often covers a whole plane, which is
/// summed far faster so.
pub(crate) fn is_wide_average([rows, cols]: [usize; 2], has_whole_windows: bool) -> bool {
    has_whole_windows && rows.saturating_mul(cols) > 32
}

/// Whether averages that overflow are taken again in `f64`. Looking through those of small windows would add much to
/// their time.
pub(crate) fn redoes_overflowed_averages([rows, cols]: [usize; 2], is_global: bool) -> bool {
    is_global || rows.saturating_mul(cols) > 1024
}

/// The most taps of a depthwise filter or an average that are summed in `f32`. Larger windows are cut into pieces.
pub(crate) fn most_taps_in_a_piece(is_wide: bool) -> usize {
    PACKED_SEGMENT * if is_wide { WIDE_CHAINS } else { 1 }
}
