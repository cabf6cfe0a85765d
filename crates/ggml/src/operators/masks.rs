//! Finds the causality that an attention mask spells out.
//!
//! ggml gives every query a row of biases, over a KV cache that it pads and that sequences may share. Told each
//! sequence's keys instead, attention skips the others, and a sequence's bits no longer depend on where they lie.

use std::ops::Range;

use millstone::f16;

use crate::host::Tensor;
use crate::view::View;

pub enum Pattern {
    /// Each item of the batch is one sequence, whose keys start at the mask's first column.
    Causal {
        key_lengths: Vec<u32>,
        window: usize,
    },
    /// Each of these is causal on its own keys.
    Sequences(Vec<Sequence>),
    Other,
}

pub struct Sequence {
    pub item: usize,
    pub queries: Range<usize>,
    /// The columns that its last query sees.
    pub keys: Vec<u32>,
}

/// A mask's memory and dimensions, and the queries and items that it served.
type Identity = (Range<usize>, [usize; 4], [usize; 2]);

/// What was found for the running graph, whose layers share one mask or two.
#[derive(Default)]
pub struct KnownMasks(Vec<(Identity, Pattern)>);

impl KnownMasks {
    pub fn pattern(&mut self, mask: Tensor<'_>, queries: usize, items: usize) -> &Pattern {
        // A mask that is computed differs between layers, unless it is only cast, as in older releases.
        let origin = if mask.op_name() == b"CPY" { mask.source(0) } else { mask };
        if !origin.is_leaf() || mask.dims()[2] > 1 || u32::try_from(mask.dims()[0]).is_err() {
            return &Pattern::Other;
        }
        let (view, identity) = (mask.view(), (origin.view().span(), mask.dims(), [queries, items]));
        let index = self.0.iter().position(|known| known.0 == identity).unwrap_or_else(|| {
            let mask = Rows { view, queries, items };
            self.0.push((identity, mask.causal().or_else(|| mask.sequences()).unwrap_or(Pattern::Other)));
            self.0.len() - 1
        });
        &self.0[index].1
    }
}

const SEEN: u16 = f16::ZERO.to_bits();
const HIDDEN: u16 = f16::NEG_INFINITY.to_bits();

/// With no early exit, the comparisons run in vectors.
fn count(row: &[u16], value: u16) -> usize {
    row.iter().map(|&bits| u32::from(bits == value)).sum::<u32>() as usize
}

struct Rows<'a> {
    view: View<'a>,
    queries: usize,
    items: usize,
}

impl Rows<'_> {
    /// A query's row and how many keys it sees, unless it has a bias.
    fn get(&self, item: usize, query: usize) -> Option<(&[u16], usize)> {
        let row = self.view.row([query, 0, item % self.view.dims()[3]]).values().ok()?;
        let seen = count(row, SEEN);
        (seen > 0 && seen + count(row, HIDDEN) == row.len()).then_some((row, seen))
    }

    /// The keys that a query sees, if they follow one another.
    fn run(&self, item: usize, query: usize) -> Option<Range<usize>> {
        let (row, seen) = self.get(item, query)?;
        let start = row.iter().position(|&bits| bits == SEEN)?;
        (count(&row[start..start + seen], SEEN) == seen).then_some(start..start + seen)
    }

    fn causal(&self) -> Option<Pattern> {
        let lasts: Vec<_> = (0..self.items).map(|item| self.run(item, self.queries - 1)).collect::<Option<_>>()?;
        let window = lasts.iter().map(Range::len).max()?;
        for (item, last) in lasts.iter().enumerate() {
            for query in 0..self.queries {
                let end = last.end.checked_sub(self.queries - 1 - query)?;
                (self.run(item, query)? == (end.saturating_sub(window)..end)).then_some(())?;
            }
        }
        Some(Pattern::Causal { key_lengths: lasts.iter().map(|last| last.end as u32).collect(), window })
    }

    /// Goes from the last query to the first, each of which sees one key fewer than the next of its sequence.
    fn sequences(&self) -> Option<Pattern> {
        let mut found = Vec::<Sequence>::new();
        for (item, query) in (0..self.items).flat_map(|item| (0..self.queries).rev().map(move |query| (item, query))) {
            let (row, seen) = self.get(item, query)?;
            let sees = |key: &u32| row[*key as usize] == SEEN;
            if let Some(later) = found.last_mut().filter(|later| later.item == item) {
                let earlier = later.keys.len() - later.queries.len();
                if seen == earlier && later.keys[..earlier].iter().all(sees) {
                    later.queries.start = query;
                    continue;
                }
                // It is of that sequence but is not causal, so each query would become a sequence of its own.
                if later.keys[earlier.saturating_sub(1)..].iter().any(sees) {
                    return None;
                }
            }
            found.push(Sequence {
                item,
                queries: query..query + 1,
                keys: (0..row.len() as u32).filter(sees).collect(),
            });
        }
        Some(Pattern::Sequences(found))
    }
}
