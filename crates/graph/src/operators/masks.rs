//! The masks of attention that a model spells out: how they are made, and what they turn out to hold.

use anyhow::{Context as _, Result};
use millstone::{Attention, Mask};

use super::context::Context;
use crate::tensor::{Dims, Layout, Tensor, Type};

/// Adding a value under this to any reasonable score gives that value again.
pub const ABSORBS_SCORES: f32 = -1e30;
/// A reasonable score, or mask, is smaller than this.
pub const MAX_SCORE: f32 = 1e20;

/// A mask in the form that is fastest to apply.
#[derive(Clone, Default)]
pub struct Survey {
    /// Whether some query sees no key.
    pub blinds: bool,
    /// Whether any of it is beyond [`MAX_SCORE`], as what hides a key is.
    pub hides: bool,
    /// The position of the first query, if none sees a key after its own.
    offset: Option<isize>,
    /// What is left to add to the scores. The fills of each row that has a key to see are minus infinity here, so that
    /// whole blocks are skipped.
    bias: Option<Tensor>,
}

impl Survey {
    pub fn apply<'a>(&'a self, attention: Attention<'a>) -> Result<Attention<'a>> {
        let attention = self.offset.into_iter().fold(attention, |attention, first| attention.causal().offset(first));
        let mask = self.bias.as_ref().map(|bias| anyhow::Ok(Mask::additive(bias.view::<f32>()?)?)).transpose()?;
        Ok(mask.into_iter().fold(attention, Attention::mask))
    }
}

impl Context<'_> {
    /// ONNX's `Where`, for a mask.
    pub fn select_mask(&self, inputs @ [condition, a, b]: [&Tensor; 3]) -> Result<Tensor> {
        self.memos.selections.get(&inputs, || self.select(condition, a, b))
    }

    pub fn add_masks(&self, masks: [&Tensor; 2]) -> Result<Tensor> {
        self.memos.sums.get(&masks, || self.zip(masks, |[a, b]: [f32; 2]| a + b))
    }

    /// Of a mask of `[sequences, heads, queries, keys]`, which is not empty.
    pub fn survey(&self, mask: &Tensor) -> Result<Survey> {
        self.memos.surveys.get(&[mask], || self.survey_anew(&self.strided(mask)?))
    }

    fn survey_anew(&self, mask: &Tensor) -> Result<Survey> {
        let (strides, dims) = (mask.layout.strides().context("it is strided")?, mask.dims());
        let distinct: Dims =
            dims.iter().zip(&strides).map(|(&len, &stride)| if stride == 0 { 1 } else { len }).collect();
        let own = mask.viewed(Layout::strided(&distinct, &strides, mask.layout.offset));
        let largest = self.largest(&own)?;
        if largest == 0.0 {
            return Ok(Survey::default());
        }
        self.note("Mask", None);
        let (mut bias, [queries, keys]) =
            (self.allocate(Type::F32, Layout::dense(&distinct))?, [distinct[2], distinct[3]]);
        self.copy(&own, &mut bias, &Layout::dense(&distinct))?;
        let mut greatest = vec![0.0; own.len() / keys];
        self.routines().max(bias.view::<f32>()?, &mut greatest)?;
        for (row, _) in
            bias.stored_mut::<f32>()?.chunks_mut(keys).zip(&greatest).filter(|(_, own)| own.abs() < MAX_SCORE)
        {
            row.iter_mut().for_each(|bias| *bias = if *bias <= ABSORBS_SCORES { f32::NEG_INFINITY } else { *bias });
        }
        let (values, blinds) = (bias.stored::<f32>(), greatest.contains(&f32::NEG_INFINITY));
        let (hides, rows) =
            (largest.is_nan() || largest >= MAX_SCORE.into(), || (0..queries).cycle().zip(values.chunks(keys)));

        // A mask of padding is often expanded to all queries, and one row for them all is applied faster.
        if bias.stored::<i32>().chunks(queries * keys).all(|rows| rows[keys..] == rows[..rows.len() - keys]) {
            let bias = self.broadcast(&self.sliced(&bias, 2, 0, 1)?, dims)?;
            return Ok(Survey { blinds, hides, offset: None, bias: Some(bias) });
        }
        let last_seen = |row: &[f32]| row.iter().rposition(|&bias| bias != f32::NEG_INFINITY);
        let lead = rows().filter_map(|(query, row)| Some(last_seen(row)? as isize - query as isize)).max();
        let offset = lead.filter(|&lead| keys == dims[3] && lead < keys as isize - 1);
        let is_only_causal = offset.is_some_and(|first| {
            let seen = |query: usize| (query + 1).saturating_add_signed(first).min(keys);
            rows().all(|(query, row)| row[..seen(query)].iter().all(|&bias| bias == 0.0))
        });
        Ok(Survey { blinds, hides, offset, bias: (!is_only_causal).then(|| self.broadcast(&bias, dims)).transpose()? })
    }
}
