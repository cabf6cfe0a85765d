//! Panel extractors, and their contract.

use super::row::impl_spec;
use super::{Block, Entry, Layout, Order, Proof, Row, Strides};
use crate::isa::IsaSet;
use crate::types::{Error, Result};

/// Turns a block of weights into a kernel's panels, just before the kernel needs them.
pub type Extractor = Row<ExtractorSpec>;

/// One call of an extractor, whose pointers are the source weights, null, and the panels to fill.
///
/// It writes every byte of the panels that hold `features`, padding included, and they follow one another with no
/// gaps. The rules of a [`Job`](super::Job) hold too.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Extraction {
    /// At least 1.
    pub features: usize,
    /// At least 1.
    pub depth: usize,
    /// Of the source, whose rows are features and whose columns are blocks.
    pub strides: Strides,
    /// The features in one panel of the output.
    pub panel_width: usize,
    /// The source's block.
    pub block: Block,
}

/// All that dispatch, tests and audits know of an extractor.
#[derive(Clone, Copy, Debug)]
pub struct ExtractorSpec {
    /// Its name, unique in the inventory.
    pub name: &'static str,
    /// The features that it needs; none if it is portable.
    pub needs: IsaSet,
    /// How it has been shown to work.
    pub proof: Proof,
    /// The weights that it reads.
    pub from: Layout,
    /// The panels that it writes.
    pub to: Layout,
    /// The number of tokens from which it beats a kernel that reads the source directly.
    pub break_even: usize,
}
impl_spec!(ExtractorSpec, Entry<Extraction>);

impl ExtractorSpec {
    pub(crate) fn validate(&self) -> Result<()> {
        let why = match (self.from.order, self.to.order) {
            (Order::Panels(from), _) if usize::from(from) != self.to.panel_width() => "changes the width of panels",
            _ if self.to.encoding().is_some_and(|encoding| encoding.has_own_block()) => {
                "writes blocks of no fixed size"
            }
            _ if self.to.format.decoded() != self.from.format.decoded() => "mixes f64 with another type",
            // Their kernels count on whole blocks, which the depth of other weights need not make.
            _ if self.to.encoding().is_some() && self.to.format != self.from.format => {
                "writes the blocks of another format"
            }
            (_, Order::Panels(1..) | Order::BytePanels | Order::SignedPanels(_)) => return Ok(()),
            _ => "does not write panels",
        };
        Err(Error::InvalidRow { name: self.name, why })
    }
}
