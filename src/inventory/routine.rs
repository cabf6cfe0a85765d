//! Vector routines, and their contract.

use super::row::impl_spec;
use super::{Attend, Convolve, Entry, Planes, Proof, Recur, Rescale, Row, Strides, Sweep, Taps, Winograd};
use crate::isa::IsaSet;
use crate::numerics::ROW_SEGMENT;
use crate::types::{DataType, Error, Result, named_enum};

/// A pass over a block of elements. Epilogues are made of these.
pub type Routine = Row<RoutineSpec>;

named_enum! {
    /// What a routine computes from an input `x`, an operand `y` and two scalars `a` and `b`. Each step rounds.
    Operation as "operation" {
        /// — `x`, with any strides on both sides.
        Copy = "copy",
        /// — `x + y`.
        Add = "add",
        /// — `x * y`.
        Mul = "mul",
        /// — `a * x + b * y`.
        Blend = "blend",
        /// — `x` held between `a` and `b`. NaN stays NaN.
        Clamp = "clamp",
        /// — `x - y`.
        Sub = "sub",
        /// — `x / y`.
        Div = "div",
        /// — the lesser of `x` and `y`, or NaN if either is.
        Min = "min",
        /// — the greater of `x` and `y`, or NaN if either is.
        Max = "max",
        /// — [`Step::Exp`](crate::Step::Exp).
        Exp = "exp",
        /// — [`Step::Tanh`](crate::Step::Tanh).
        Tanh = "tanh",
        /// — [`Step::Sigmoid`](crate::Step::Sigmoid).
        Sigmoid = "sigmoid",
        /// — [`Step::Erf`](crate::Step::Erf).
        Erf = "erf",
        /// — [`Step::Gelu`](crate::Step::Gelu).
        Gelu = "gelu",
        /// — [`Step::GeluTanh`](crate::Step::GeluTanh).
        GeluTanh = "gelu-tanh",
        /// — [`Step::Silu`](crate::Step::Silu).
        Silu = "silu",
        /// — `x`, or `a * x` if it is negative.
        LeakyRelu = "leaky-relu",
        /// — `a * x + b`, held between 0 and 1.
        HardSigmoid = "hard-sigmoid",
        /// — [`Step::HardSwish`](crate::Step::HardSwish).
        HardSwish = "hard-swish",
        /// — one output for each row: its sum.
        RowSum = "row-sum",
        /// — one output for each row: its least value, or NaN if it has one.
        RowMin = "row-min",
        /// — one output for each row: its greatest value, or NaN if it has one.
        RowMax = "row-max",
        /// — a `usize` for each row: the column of its first NaN, or else of its first greatest value.
        ArgMax = "argmax",
        /// — the softmax of each row.
        Softmax = "softmax",
        /// — the logarithm of each row's softmax.
        LogSoftmax = "log-softmax",
        /// — each row less its mean, over its standard deviation.
        LayerNorm = "layer-norm",
        /// — each row over its root mean square.
        RmsNorm = "rms-norm",
        /// — a rotary embedding whose pairs have an element in each half.
        RotaryHalves = "rotary-halves",
        /// — a rotary embedding whose pairs are neighbours.
        RotaryAdjacent = "rotary-adjacent",
        /// — entry `x` of the operand, which is a table of 256 bytes, with any strides on both sides.
        Lookup = "lookup",
        /// — as [`Operation::Narrow`] to 8 bits, where each `y` is two `f32`s that stand for `a` and `b`.
        Quantize = "quantize",
        /// — `x` as `f32`, with any strides on both sides.
        Widen = "widen",
        /// — the `f32` `x` in the routine's type, with any strides on both sides. For `i8` and `u8` it is
        /// `round(x / a) + b`, saturated, with ties to even and NaN as `b`.
        Narrow = "narrow",
        /// — integer sums less their zero points, times their scales, and perhaps rounded to 8 bits.
        Rescale = "rescale",
        /// — the inverse of [`Operation::Quantize`].
        Dequantize = "dequantize",
        /// — a step of attention for many queries.
        Prefill = "attention-prefill",
        /// — a step of attention for a few queries.
        Decode = "attention-decode",
        /// — on contiguous channels, each window's chain of multiply-adds by the weights, from zero.
        Depthwise = "depthwise",
        /// — on contiguous channels, the greatest of each window, from minus infinity. NaN wins, and a zero is plus zero.
        MaxPool = "max-pool",
        /// — on contiguous channels, each window's sum, from zero, over the number of its taps.
        AveragePool = "average-pool",
        /// — the same chains on contiguous planes.
        DepthwisePlanes = "depthwise-planes",
        /// — the same maxima on contiguous planes.
        MaxPoolPlanes = "max-pool-planes",
        /// — the same averages on contiguous planes.
        AveragePoolPlanes = "average-pool-planes",
        /// — for dense filters, the sums of whole windows. It has no portable row, since products can do its work.
        Convolve = "convolve",
        /// — Winograd's transform from 4 x 4 pixels: `a - c`, `b + c`, `c - b` and `b - d` of each column, then of each row.
        WinogradInput = "winograd-input",
        /// — Winograd's transform to 2 x 2 pixels: `a + b + c` and `b - c - d` of each column, then of each row.
        WinogradOutput = "winograd-output",
        /// — `x + y` held between `a` and `b`, where `y` is the same for a whole row, or else one contiguous row for all.
        AddClamp = "add-clamp",
        /// — each row as [`Form::Bf16Pairs`](super::Form::Bf16Pairs).
        ToBf16Pairs = "to-bf16-pairs",
        /// — each row, with any strides, as [`Form::U8Quads`](super::Form::U8Quads).
        ToU8Quads = "to-u8-quads",
        /// — each row, with any strides, as [`Form::I8Quads`](super::Form::I8Quads).
        ToI8Quads = "to-i8-quads",
        /// — each row, with any strides, as [`Form::U16Quads`](super::Form::U16Quads).
        ToU16Quads = "to-u16-quads",
        /// — each row as [`Form::Groups32`](super::Form::Groups32).
        ToGroups32 = "to-groups32",
        /// — each row as [`Form::Groups256`](super::Form::Groups256).
        ToGroups256 = "to-groups256",
        /// — as [`Operation::Decode`], on a KV cache of Q8_0 blocks.
        DecodeQ8_0 = "attention-decode-q8_0",
        /// — the same of Q4_0 blocks.
        DecodeQ4_0 = "attention-decode-q4_0",
        /// — [`Step::Softplus`](crate::Step::Softplus).
        Softplus = "softplus",
        /// — the natural logarithm of `x`.
        Log = "log",
        /// — the square root of `x`.
        Sqrt = "sqrt",
        /// — [`Step::ClampedSwiglu`](crate::Step::ClampedSwiglu), where `a` is alpha and `b` is the limit.
        ClampedSwiglu = "clamped-swiglu",
        /// — some tokens of the gated delta rule, on one head's state.
        DeltaRule = "delta-rule",
        /// — the same of Mamba-2's selective scan.
        SelectiveScan = "selective-scan",
        /// — some tokens of a causal convolution of each channel, whose state is the tokens before them.
        ShortConvolution = "short-convolution",
        /// — the sum of two quantised bytes as a third, each of which may be signed, with any strides on all sides.
        AddQuantized = "add-quantized",
        /// — two outputs for each row: the least of its values and 0, and the greatest. Both are NaN unless all its values
        /// are finite.
        RowRange = "row-range",
        /// — [`Step::Sin`](crate::Step::Sin).
        Sin = "sin",
        /// — [`Step::Cos`](crate::Step::Cos).
        Cos = "cos",
    }
}

impl Operation {
    /// The number of [slots](Operation::slot).
    pub(crate) const SLOTS: usize = Self::ALL.len() * DataType::ALL.len();

    /// Its place, with a type, in a table of routines.
    #[inline(always)]
    pub(crate) fn slot(self, data: DataType) -> usize {
        self as usize * DataType::ALL.len() + data as usize
    }

    /// If it maps each element of contiguous rows of floats: whether it takes an operand.
    #[inline(always)]
    pub(crate) fn elementwise_operand(self) -> Option<bool> {
        use Operation::*;
        match self {
            Add | Mul | Blend | Sub | Div | Min | Max | ClampedSwiglu => Some(true),
            Clamp | Exp | Tanh | Sigmoid | Erf | Gelu | GeluTanh | Silu | LeakyRelu | HardSigmoid | HardSwish
            | Softplus | Log | Sqrt | Sin | Cos => Some(false),
            _ => None,
        }
    }

    /// Whether this is code for the job that it takes.
    fn takes(self, code: Code) -> bool {
        use Operation::*;
        match self {
            LayerNorm | RmsNorm => matches!(code, Code::Normalize(_)),
            RotaryHalves | RotaryAdjacent => matches!(code, Code::Rotate(_)),
            AddQuantized => matches!(code, Code::AddBytes(_)),
            Rescale => matches!(code, Code::Rescale(_)),
            Prefill | Decode | DecodeQ8_0 | DecodeQ4_0 => matches!(code, Code::Attend(_)),
            Depthwise | MaxPool | AveragePool => matches!(code, Code::Sweep(_)),
            DepthwisePlanes | MaxPoolPlanes | AveragePoolPlanes => matches!(code, Code::Planes(_)),
            DeltaRule | SelectiveScan => matches!(code, Code::Recur(_)),
            ShortConvolution => matches!(code, Code::Taps(_)),
            Convolve => matches!(code, Code::Convolve(_)),
            WinogradInput | WinogradOutput => matches!(code, Code::Winograd(_)),
            _ => matches!(code, Code::Pass(_)),
        }
    }
}

/// One call of a routine, whose pointers are the input, the operand and the output.
///
/// The rows of the input and output are contiguous unless the operation says otherwise; the operand has any strides.
/// The output may be the same block as the input or the operand. The rules of a [`Job`](super::Job) hold too.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Pass {
    /// The rows of the block.
    pub rows: usize,
    /// The elements of each.
    pub cols: usize,
    /// Of `x`.
    pub input: Strides,
    /// Of `y`.
    pub operand: Strides,
    /// Of the result.
    pub output: Strides,
    /// `a` and `b`.
    pub scalars: [f64; 2],
}

impl Pass {
    /// Sums along a row are cut into segments of this length, which add in `f64`.
    pub const SEGMENT: usize = ROW_SEGMENT;

    /// Its rows and columns, as one long row if each follows the last in all three matrices. Their elements lie these
    /// many bytes apart.
    #[inline(always)]
    pub(crate) fn flattened(&self, [input, operand, output]: [isize; 3]) -> (usize, usize) {
        let follows = |strides: Strides, step: isize| strides.row == step.wrapping_mul(self.cols as isize);
        let is_flat = self.rows > 1 && follows(self.input, input) && follows(self.output, output);
        if is_flat && follows(self.operand, operand) { (1, self.rows * self.cols) } else { (self.rows, self.cols) }
    }
}

/// One call of a norm: a pass with no operand.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Normalize {
    /// The rows.
    pub pass: Pass,
    /// A factor for each column, unless it is null.
    pub scale: *const f32,
    /// What is then added to each column, unless it is null.
    pub bias: *const f32,
    /// What is added under the square root.
    pub epsilon: f32,
}

/// One call of a rotary embedding: a pass with no operand, in which each row is several heads.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Rotate {
    /// The rows. Its columns are those of one head.
    pub pass: Pass,
    /// The heads of a row, which follow one another.
    pub heads: usize,
    /// The pairs that rotate, at the start of each head. The rest is copied.
    pub pairs: usize,
    /// The cosines and the sines: for each row, one for each pair.
    pub angles: [*const f32; 2],
    /// The bytes from one row of each to the next.
    pub angle_strides: [isize; 2],
}

/// One call of [`Operation::AddQuantized`]. Each input less its zero point is multiplied by its factor, the second in a
/// multiply-add. The sum is rounded to nearest even, given the output's zero point, and saturated.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct AddBytes {
    /// The block.
    pub pass: Pass,
    /// The scales of the input and the operand, over that of the output. No product with them overflows.
    pub factors: [f32; 2],
    /// Those of the input, the operand and the output, each with whether its bytes are signed.
    pub zero_points: [(i32, bool); 3],
}

/// All that dispatch, tests and audits know of a routine.
#[derive(Clone, Copy, Debug)]
pub struct RoutineSpec {
    /// Its name, unique in the inventory.
    pub name: &'static str,
    /// The features that it needs; none if it is portable.
    pub needs: IsaSet,
    /// How it has been shown to work.
    pub proof: Proof,
    /// What it computes.
    pub operation: Operation,
    /// The type of its input; for [`Operation::Narrow`] and [`Operation::Quantize`], of its output.
    pub data: DataType,
}
impl_spec!(RoutineSpec, RoutineEntry);

/// A routine's code. Other crates can give it for the operations that take a [`Pass`]: all but norms, rotary embedding,
/// quantised sums, rescaling, attention, recurrences and windows, whose jobs are the library's own.
#[derive(Clone, Copy, Debug)]
pub struct RoutineEntry(pub(crate) Code);

impl RoutineEntry {
    /// Code that takes a [`Pass`].
    pub const fn pass(entry: Entry<Pass>) -> Self {
        Self(Code::Pass(entry))
    }
}

impl Routine {
    pub(crate) fn validate(&self) -> Result<()> {
        match self.entry() {
            Some(RoutineEntry(code)) if !self.operation.takes(code) => {
                Err(Error::InvalidRow { name: self.name, why: "has code for another job than its operation takes" })
            }
            _ => Ok(()),
        }
    }
}

/// The job of some routines.
pub(crate) trait RoutineJob: Sized {
    /// The code, if it takes this job.
    fn entry(code: Code) -> Option<Entry<Self>>;
}

macro_rules! routine_jobs {
    ($($job:ident),*) => {
        /// A routine's code, by the job that its operation takes.
        #[derive(Clone, Copy, Debug)]
        #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "not every architecture convolves by a routine"))]
        pub(crate) enum Code {
            $($job(Entry<$job>),)*
        }

        $(impl RoutineJob for $job {
            #[inline]
            fn entry(code: Code) -> Option<Entry<Self>> {
                if let Code::$job(entry) = code { Some(entry) } else { None }
            }
        })*
    };
}
routine_jobs!(AddBytes, Attend, Convolve, Normalize, Pass, Recur, Rescale, Rotate, Planes, Sweep, Taps, Winograd);
