//! The epilogue, or post-ops: what happens to sums on their way to the output. It is written once, as passes of the
//! inventory's routines, and serves every product and convolution.

mod integer;

use core::ops::Range;
use core::slice;

use self::integer::Target;
pub(crate) use self::integer::{Integers, TokenSums, byte_sum};
use crate::engine::Engine;
use crate::inventory::{Bias, Operation, PostOps};
use crate::step::{Operand, Step};
use crate::types::{DataType, Error, Float, Quantization, Result};
use crate::view::{BatchDims, NO_BATCH, RawMatrix, require};

/// A block of finished sums, with a contiguous row for each token, and where they belong.
#[derive(Clone, Copy)]
pub(crate) struct Sums<'a> {
    pub item: usize,
    /// Its first token and its first feature.
    pub corner: [usize; 2],
    /// Whether tokens are the columns of the output, as the epilogue's operands see it.
    pub is_transposed: bool,
    pub sums: RawMatrix<'a>,
    /// The same elements as `sums`, unless those are staged in scratch.
    pub output: RawMatrix<'a>,
}

impl Sums<'_> {
    pub fn tokens(&self) -> Range<usize> {
        self.corner[0]..self.corner[0] + self.sums.rows()
    }

    pub fn features(&self) -> Range<usize> {
        self.corner[1]..self.corner[1] + self.sums.cols()
    }

    fn is_in_place(&self) -> bool {
        self.sums.origin() == self.output.origin()
    }
}

/// `output = steps(alpha * sums + beta * output)`, in the output's type.
#[derive(Clone, Copy)]
pub(crate) struct Epilogue<'a, T = f32> {
    pub alpha: T,
    pub beta: T,
    pub steps: &'a [Step<'a, T>],
    /// The scale and the zero point of an 8-bit output.
    pub output: Option<(f32, i32)>,
    /// The output's batch, to which operands broadcast.
    pub batch: &'a BatchDims,
}

/// A bias and a clamp at the start of an epilogue, which an operator can apply while its sums are in registers. A ReLU
/// counts as a clamp.
#[derive(Clone, Copy, Default)]
pub(crate) struct BiasClamp<'a> {
    pub bias: Option<&'a [f32]>,
    pub bounds: Option<[f32; 2]>,
}

impl BiasClamp<'_> {
    /// That of just these features.
    #[inline]
    pub fn of(self, features: Range<usize>) -> Self {
        let Some(bias) = self.bias else { return self };
        require(features.start <= features.end && features.end <= bias.len());
        Self { bias: Some(&bias[features]), ..self }
    }

    /// As routines take it.
    pub fn post_ops(&self) -> PostOps {
        let bias = self.bias.map_or(core::ptr::null(), <[f32]>::as_ptr);
        PostOps { bias, bounds: self.bounds.unwrap_or(PostOps::NONE.bounds), ..PostOps::NONE }
    }

    /// As kernels take it. Without a bias, it is nothing to them.
    #[inline]
    pub fn for_kernels(&self) -> Bias {
        let bounds = self.bounds.unwrap_or(PostOps::NONE.bounds);
        Bias { values: self.bias.map_or(core::ptr::null(), <[f32]>::as_ptr), bounds }
    }
}

impl<'a, T: Float> Epilogue<'a, T> {
    #[inline]
    pub fn plain() -> Self {
        Self { alpha: T::one(), beta: T::zero(), steps: &[], output: None, batch: &NO_BATCH }
    }

    /// Whether alpha and beta take a pass.
    #[inline]
    pub fn blends(&self) -> bool {
        !self.alpha.is_one() || !self.beta.is_zero()
    }

    #[inline]
    pub fn passes(&self) -> usize {
        usize::from(self.blends()) + self.steps.len()
    }

    /// Whether it needs the output's old values.
    #[inline]
    pub fn reads_output(&self) -> bool {
        !self.beta.is_zero()
    }

    /// Whether an operand changes from one row of the output to the next; or else, from one column to the next.
    pub fn varies_along(&self, rows: bool) -> bool {
        self.steps.iter().filter_map(Step::operand).any(|operand| match operand {
            Operand::Scalar(_) => false,
            Operand::PerRow(_) => rows,
            Operand::PerColumn(_) => !rows,
            _ => true,
        })
    }

    /// Takes away a first step that adds a value to each column, or else to each row, and a clamp that comes next.
    /// Only steps in `f32` are taken.
    pub fn take_bias_clamp(&mut self, by_column: bool) -> BiasClamp<'a> {
        if T::TYPE != DataType::F32 || self.blends() {
            return BiasClamp::default();
        }
        let (bias, bounds);
        (bias, self.steps) = match self.steps {
            [Step::Add(Operand::PerColumn(bias)), rest @ ..] if by_column => (Some(*bias), rest),
            [Step::Add(Operand::PerRow(bias)), rest @ ..] if !by_column => (Some(*bias), rest),
            all => (None, all),
        };
        (bounds, self.steps) = match self.steps {
            [Step::Clamp { min, max }, rest @ ..] => (Some([min.as_() as f32, max.as_() as f32]), rest),
            [Step::Relu, rest @ ..] => (Some([0.0, f32::INFINITY]), rest),
            all => (None, all),
        };
        // SAFETY: `T` is `f32`.
        BiasClamp { bias: bias.map(|bias| unsafe { slice::from_raw_parts(bias.as_ptr().cast(), bias.len()) }), bounds }
    }

    /// Checks it against an output of this type and size.
    #[inline]
    pub fn check(&self, store: DataType, [rows, cols]: [usize; 2]) -> Result<()> {
        for step in self.steps {
            if let Some(Operand::Batch(matrices)) = step.operand() {
                matrices.axes.check_broadcast(self.batch)?;
            }
            step.check(rows, cols)?;
        }
        if store == T::TYPE && self.output.is_none() { Ok(()) } else { self.check_conversion(store) }
    }

    fn check_conversion(&self, store: DataType) -> Result<()> {
        let why = match self.output {
            Some(_) if !store.is_byte() => "only an i8 or u8 output is quantised",
            Some((scale, _)) if !(scale > 0.0 && scale.is_finite()) => "an output's scale is positive and finite",
            None if store.is_byte() => "an 8-bit output needs `output_quantization`",
            _ if !self.beta.is_zero() => "beta needs an output of the product's own type; add a residual step instead",
            _ if store == DataType::I32 && self.passes() > 0 => "an i32 output takes no alpha and no epilogue",
            Some((scale, zero)) => {
                return Quantization { scales: &[scale], zero_points: &[zero] }.check(store, 1).map(drop);
            }
            None => return Ok(()),
        };
        Err(Error::InvalidArgument(why))
    }

    /// Applies it to a block, and stores the results. `integers` is present if the sums are.
    #[inline]
    pub fn apply(&self, engine: &Engine, block: &Sums<'_>, integers: Option<&Integers<'_>>) {
        if let Some(integers) = integers.filter(|_| cfg!(feature = "conversions")) {
            let mut rest = *self;
            if !rest.rescale(engine, block, integers) {
                rest.apply_to_floats(engine, block);
            }
        } else if self.passes() > 0 || !block.is_in_place() {
            self.apply_to_floats(engine, block);
        }
    }

    /// `target = alpha * sums + beta * old`. With a beta of 0, `old` is not read.
    #[inline(always)]
    pub fn blend(&self, engine: &Engine, [sums, old, target]: [RawMatrix<'_>; 3]) {
        let alpha = RawMatrix::of_slice(slice::from_ref(&self.alpha)).broadcast_block(0..sums.rows(), 0..sums.cols());
        let (operation, operand) = if self.reads_output() { (Operation::Blend, old) } else { (Operation::Mul, alpha) };
        engine.elementwise(operation, [sums, operand, target], [self.alpha, self.beta].map(T::as_));
    }

    fn apply_to_floats(&self, engine: &Engine, block: &Sums<'_>) {
        let (sums, output, passes) = (block.sums.cast(T::TYPE), block.output, self.passes());
        // Passes work in place, but the last one stores to the output if that has their type and contiguous rows.
        let last_pass_stores = passes > 0 && output.data == T::TYPE && output.has_contiguous_rows();
        let target = |pass: usize| if pass + 1 == passes && last_pass_stores { output } else { sums };
        if self.blends() {
            self.blend(engine, [sums, output, target(0)]);
        }
        for (pass, step) in (usize::from(self.blends())..).zip(self.steps) {
            let ((operation, operand, scalars), ranges) = (step.routine(), [block.tokens(), block.features()]);
            let locate = |all: &'a Operand<'a, T>| all.block((self.batch, block.item), block.is_transposed, ranges);
            let operand = operand.map_or(RawMatrix::EMPTY, locate);
            engine.elementwise(operation, [sums, operand, target(pass)], scalars.map(T::as_));
        }
        match self.output {
            _ if last_pass_stores || block.is_in_place() => {}
            Some((scale, zero_point)) if cfg!(feature = "conversions") => {
                engine.quantize(sums, output, scale, zero_point)
            }
            _ => engine.copy(if output.data == DataType::I32 { sums.cast(DataType::I32) } else { sums }, output),
        }
    }

    /// Rescales integer sums, with as much of the epilogue as that pass can fuse, which it takes away. Returns whether
    /// it wrote the output.
    fn rescale(&mut self, engine: &Engine, block: &Sums<'_>, integers: &Integers<'_>) -> bool {
        let (output, mut divisor, mut zero_point, is_bare) = (block.output, 1.0, 0, self.passes() == 0);
        if let Some((scale, zero)) = self.output.as_mut().filter(|_| is_bare) {
            // With nothing in between, all three scales make one factor, as ONNX has it.
            (divisor, zero_point) = (core::mem::replace(scale, 1.0), *zero);
        }
        let bias_clamp = self.take_bias_clamp(!block.is_transposed).of(block.features());
        let has_type =
            if output.data.size() == size_of::<f32>() { self.passes() == 0 } else { is_bare && output.data.is_byte() };
        let is_last = has_type && output.has_contiguous_rows();
        let data = if output.data == DataType::I32 { DataType::I32 } else { DataType::F32 };
        let matrix = if is_last { output } else { block.sums.cast(data) };
        integers.rescale(engine, block, Target { matrix, bias_clamp, divisor, zero_point });
        is_last
    }
}
