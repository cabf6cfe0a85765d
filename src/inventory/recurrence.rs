//! The contracts of the routines that take a recurrent state through some tokens.

/// One call of [`Operation::DeltaRule`](super::Operation::DeltaRule) or
/// [`Operation::SelectiveScan`](super::Operation::SelectiveScan), for some columns of one head. Its pointers are the
/// values, nothing, and the output. The rules of a [`Job`](super::Job) hold too.
///
/// The state `S` has a row for each element of a key, and a column for each of a value. Each token does this:
///
/// | | Delta rule | Selective scan |
/// | --- | --- | --- |
/// | `decay` | `exp(rate * gate)` | the same |
/// | `delta` | `strength * (value - decay * keyᵀ S)` | `strength * value` |
/// | the new `S` | `key deltaᵀ + decay * S` | the same |
/// | the output, from that | `factor * queryᵀ S` | `factor * value + queryᵀ S` |
///
/// A product with `S` is one chain of multiply-adds down each column, from zero. The new `S` and the scan's output are
/// one multiply-add each, of their first term. All else rounds at each step. So no bit depends on where calls cut the
/// tokens or the columns.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Recur {
    /// At least 1.
    pub tokens: usize,
    /// The rows of the state.
    pub key_size: usize,
    /// Its columns.
    pub value_size: usize,
    /// Its rows are contiguous, and nothing else overlaps them.
    pub state: *mut f32,
    /// The bytes from one of those to the next.
    pub state_stride: isize,
    /// The bytes from this state to that of the next call, whose stride is the same. It is only a hint for prefetching.
    pub next_state: isize,
    pub queries: PerToken,
    pub keys: PerToken,
    pub gates: PerToken,
    pub strengths: PerToken,
    /// The bytes from one token's contiguous values to the next's.
    pub value_stride: isize,
    /// The same for the output.
    pub output_stride: isize,
    pub rate: f32,
    pub factor: f32,
}

/// A number, or a contiguous row of them, for each token.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct PerToken {
    pub first: *const f32,
    /// In bytes.
    pub stride: isize,
}

impl PerToken {
    #[inline(always)]
    pub fn at(self, token: usize) -> *const f32 {
        self.first.wrapping_byte_offset(self.stride.wrapping_mul(token as isize))
    }
}

/// One call of [`Operation::ShortConvolution`](super::Operation::ShortConvolution), whose pointers are the input, the
/// weights and the output. The rules of a [`Job`](super::Job) hold too.
///
/// The *history* is the state's rows and then the input's. Output `t` is a chain of multiply-adds from zero: each tap
/// `j` in order, by row `t + j` of the history. The history's last rows then become the state.
///
/// All rows are contiguous, and strides are the bytes from one to the next.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Taps {
    /// The rows of the input and of the output, at least 1.
    pub tokens: usize,
    /// The columns of all four.
    pub channels: usize,
    /// The rows of the weights, at least 1. The state has one fewer.
    pub taps: usize,
    /// Nothing else overlaps its rows.
    pub state: *mut f32,
    pub state_stride: isize,
    pub input_stride: isize,
    pub weight_stride: isize,
    pub output_stride: isize,
    /// Whether as many rows again of the input will be read next. It is only a hint for prefetching.
    pub is_followed: bool,
}
