//! Attention.

use millstone::{Attention, Mask};

use crate::context::{Place, millstone_context};
use crate::pointers::{self, optional, reserves_room};
use crate::status::{Result, guard, millstone_status};
use crate::tensor::millstone_tensor;
use crate::types::MILLSTONE_U8;
use crate::view::Span;

/// The options of `millstone_attention`.
#[repr(C)]
pub struct millstone_attention_options {
    /// Multiplies the scores; 0 for `1 / sqrt(head size)`.
    scale: f32,
    /// Unless 0, turns each scaled score `s` into `soft_cap * tanh(s / soft_cap)`.
    soft_cap: f32,
    /// Unless 0, hides the keys after each query's position.
    causal: u32,
    /// Unless 0, hides the keys that are this far or further from each query's position.
    window: usize,
    /// The first query's position among the keys. If null, the last query is at the last key.
    offset: *const isize,
    /// Floats that are added to the scores, or U8 in which 0 hides a key. It broadcasts to batch x query heads x
    /// queries x keys, and may be absent.
    mask: millstone_tensor,
    /// Zeros.
    reserved: [usize; 8],
}
reserves_room!(millstone_attention_options);

impl millstone_attention_options {
    fn attention<'a>(&'a self, place: Place<'a>, outputs: &[Span]) -> Result<Attention<'a>> {
        let mut attention = placed!(Attention::new(), place);
        if self.scale != 0.0 {
            attention = attention.scale(self.scale);
        }
        if self.soft_cap != 0.0 {
            attention = attention.soft_cap(self.soft_cap);
        }
        if self.causal != 0 {
            attention = attention.causal();
        }
        if self.window != 0 {
            attention = attention.window(self.window);
        }
        // SAFETY: the header's contract.
        if let Some(&offset) = unsafe { optional(self.offset, "offset") }? {
            attention = attention.offset(offset);
        }
        Ok(match self.mask.optional("mask", outputs)? {
            None => attention,
            Some(mask) if mask.tag() == MILLSTONE_U8 => attention.mask(Mask::nonzero(mask.tensor()?)?),
            Some(mask) => attention.mask(with_type!(T: floats = mask => Mask::additive(mask.tensor::<T>()?))?),
        })
    }
}

/// `output = softmax(scale * queries * transpose(keys) + mask) * values`.
///
/// Tensors are batch x heads x length x head size, and leading dimensions of 1 may be left out. Each is F32, F16 or
/// BF16, and the keys have the values' type. Several query heads may share one head of the KV cache (GQA).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn millstone_attention(
    context: *const millstone_context,
    queries: millstone_tensor,
    keys: millstone_tensor,
    values: millstone_tensor,
    output: millstone_tensor,
    options: *const millstone_attention_options,
) -> millstone_status {
    guard(|| {
        // SAFETY: the header's contract.
        let (place, options) = unsafe { (Place::of(context)?, pointers::options(options, "options")?) };
        let output = output.output("output", &[])?;
        let spans = [output.span()];
        let (queries, attention) = (queries.input("queries", &spans)?, options.attention(place, &spans)?);
        let (keys, values) = (keys.input("keys", &spans)?, values.input("values", &spans)?);
        with_type!(C: floats = keys => {
            let (keys, values) = (keys.tensor::<C>()?, values.tensor()?);
            with_type!(Q: floats = queries => {
                let queries = queries.tensor::<Q>()?;
                with_type!(O: floats = output => attention.run(queries, keys, values, output.tensor::<O>()?))
            })
        })
    })
}
