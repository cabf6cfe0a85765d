//! A product's epilogue, for operators that place their blocks of sums themselves.

use core::ptr;

use super::batch::Batch;
use super::epilogue::{BiasClamp, Epilogue};
use super::request::{Orientation, Request};
use super::{Integers, Product};
use crate::context::Context;
use crate::driver::{Call, Geometry, Sums};
use crate::inventory::{Layout, Strides};
use crate::{DataType, Engine, Format, Operand, Precision, Quantization, Result, Step};

/// An epilogue that has been checked against a batch of matrices.
pub(crate) struct Finisher<'a> {
    pub engine: &'a Engine,
    /// What 8-bit activations stand for, if the caller said.
    pub input: Option<Quantization<'a>>,
    /// Whether alpha is 0, so that the inputs are not to be read and the sums are to be float zeros.
    pub wants_zeros: bool,
    epilogue: Epilogue<'a, f32>,
    items: usize,
    store: DataType,
}

impl<'a> Product<'a, f32> {
    /// A plain product that runs where another call does.
    pub(crate) fn within(context: Context<'a>) -> Self {
        Self { context, ..Self::new() }
    }

    /// Takes the call apart, for an output of this type with these items, rows and columns.
    pub(crate) fn finisher(
        self,
        store: DataType,
        [items, rows, cols]: [usize; 3],
    ) -> Result<(Finisher<'a>, Context<'a>)> {
        let Self { mut epilogue, input, context, .. } = self;
        epilogue.check(store, (rows, cols), &Batch::of_items(items))?;
        let wants_zeros = epilogue.alpha == 0.0;
        if wants_zeros {
            epilogue.alpha = 1.0;
        }
        Ok((Finisher { engine: context.engine()?, input, wants_zeros, epilogue, items, store }, context))
    }
}

impl<'a> Finisher<'a> {
    /// Whether it needs the output's old values.
    pub fn reads_output(&self) -> bool {
        self.epilogue.beta != 0.0
    }

    /// Whether an operand changes from one row of the output to the next; or else, from one column to the next.
    pub fn varies_along(&self, rows: bool) -> bool {
        self.epilogue.steps.iter().filter_map(Step::operand).any(|operand| match operand {
            Operand::Scalar(_) => false,
            Operand::PerRow(_) => rows,
            Operand::PerColumn(_) => !rows,
            _ => true,
        })
    }

    /// Takes away a first step that adds a value to each column, or else to each row, and a clamp that comes next.
    /// The caller must apply them to its float sums.
    pub fn take_bias_clamp(&mut self, by_column: bool) -> BiasClamp<'a> {
        self.epilogue.take_bias_clamp(by_column)
    }

    /// Applies it to a block whose outputs have these strides, from token to token and from feature to feature.
    ///
    /// # Safety
    /// As for [`Call::finish`]. If the sums are `integers` whose weights have zero points, those must hold the
    /// tokens' sums.
    pub unsafe fn finish(&self, block: &Sums, output: Strides, rows_are_tokens: bool, integers: Option<Integers<'_>>) {
        if block.sums == block.output && integers.is_none() && self.epilogue.passes() == 0 {
            return;
        }
        let orientation = if rows_are_tokens { Orientation::RowsAreTokens } else { Orientation::RowsAreFeatures };
        let geometry = &Geometry { output_type: self.store, output, ..NO_INPUTS };
        let (engine, epilogue, batch) = (self.engine, self.epilogue, &Batch::of_items(self.items));
        let request = Request {
            engine,
            geometry,
            orientation,
            batch,
            origins: [ptr::null(); 3],
            epilogue,
            integers,
            accumulates: false,
            bias: Default::default(),
        };
        // SAFETY: the steps were checked against the output, and the caller vouches for the block.
        unsafe { request.finish(block) }
    }
}

/// What an epilogue does not look at.
const NO_INPUTS: Geometry = {
    let (layout, strides) = (Layout::panels(Format::F32), Strides { row: 0, col: 0 });
    Geometry {
        m: 0,
        k: 0,
        n: 0,
        layout,
        block: layout.block(),
        packed: true,
        precision: Precision::Exact,
        f16_sums: false,
        activation_type: DataType::F32,
        activation_form: None,
        output_type: DataType::F32,
        weights: strides,
        activations: strides,
        output: strides,
    }
};
