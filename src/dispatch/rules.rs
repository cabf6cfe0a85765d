//! Preference and the shape rules, which decide when no tier does.

use super::{Choice, Dispatcher, Query, Rates, Reason};
use crate::inventory::{Cover, Form, Kernel, Order, Role, Summation};
use crate::numerics::unpacked;
use crate::tuning::{Cycles, count};

/// Stands for an unknown size, and caps known ones: large, and a multiple of every usual tile side.
const LARGE: usize = 128 * 3 * 5 * 7;

/// A candidate's standing under each rule, in the order in which they apply. The least wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Standing {
    not_gemv: bool,
    /// It has an extractor that the product does not repay, or lacks one that it does.
    wrong_algorithm: bool,
    rank: core::cmp::Reverse<super::Rank>,
    repeated_gemv: bool,
    too_many_streams: bool,
    /// In 64ths of a cycle, which makes it an integer to compare.
    work: u64,
}

impl Dispatcher {
    pub(super) fn apply_rules(&self, query: &Query) -> Option<Choice> {
        // Candidates come in order of rank and name, and the first of equals is taken.
        let mut best: Option<(Standing, Choice)> = None;
        for candidate in self.preferred_candidates(query) {
            if best.is_none_or(|(standing, _)| candidate.0 < standing) {
                best = Some(candidate);
            }
        }
        best.map(|(_, choice)| choice)
    }

    /// The rule by which a suitable kernel lost.
    pub(super) fn rule_against(&self, loser: &Choice, query: &Query) -> Reason {
        let best = self.preferred_candidates(query).map(|(standing, _)| standing).min();
        let own = self.preferred_candidates(query).find(|(_, choice)| choice == loser).map(|(standing, _)| standing);
        let (Some(best), Some(own)) = (best, own) else { return Reason::Outranked };
        if own.not_gemv != best.not_gemv {
            Reason::NotGemv
        } else if own.wrong_algorithm != best.wrong_algorithm {
            if extracts(loser) { Reason::ExtractorNotRepaid } else { Reason::ExtractorRepaid }
        } else if own.rank != best.rank {
            Reason::Outranked
        } else if own.repeated_gemv != best.repeated_gemv {
            Reason::RepeatedGemv
        } else if own.too_many_streams != best.too_many_streams {
            Reason::TooManyStreams
        } else {
            Reason::MoreWork(((own.work - best.work).saturating_mul(1000) / best.work.max(1)) as u32)
        }
    }

    /// The candidates of the best rank, and those of lower ranks that read their packings where they have none to: a
    /// better GEMM must displace neither a GEMV nor the only way round its extractor.
    fn preferred_candidates(&self, query: &Query) -> impl Iterator<Item = (Standing, Choice)> {
        let best = self.candidates(query).next().map(|(rank, _)| rank);
        let leaders = move || self.candidates(query).take_while(move |&(rank, _)| Some(rank) == best);
        let direct_tiles = || leaders().filter(|(_, way)| !extracts(way) && way.kernel.role() != Role::Gemv);
        let least_direct = direct_tiles().map(|(_, way)| lanes(way.kernel, query)).min();
        let extract = leaders().any(|(_, way)| repays_extraction(way, query, least_direct));
        let gemv = query.n == Some(1);
        let lacks_direct_way = !extract && leaders().all(|(_, leader)| leader.extractor.is_some());
        // With packed weights, a kernel that rounds otherwise than the leaders would make a token's bits depend on n.
        let rounds_otherwise = move |Choice { kernel, packing, .. }: Choice| {
            let could_serve = |leader: &Kernel| leader.role() == Role::Gemv || kernel.role() != Role::Gemv;
            matches!(packing.order, Order::Panels(_))
                && leaders().any(|(_, leader)| could_serve(leader.kernel) && leader.kernel.fused != kernel.fused)
        };
        let is_kept = move |choice: Choice| {
            (gemv && choice.kernel.role() == Role::Gemv || lacks_direct_way && choice.extractor.is_none())
                && leaders().any(|(_, leader)| leader.packing == choice.packing)
                && !rounds_otherwise(choice)
        };
        let reached =
            self.candidates(query).take_while(move |&(rank, _)| Some(rank) == best || gemv || lacks_direct_way);
        reached.filter(move |&(rank, choice)| Some(rank) == best || is_kept(choice)).map(move |(rank, choice)| {
            let standing = Standing {
                not_gemv: gemv && choice.kernel.role() != Role::Gemv,
                wrong_algorithm: extracts(&choice) != extract,
                rank: core::cmp::Reverse(rank),
                repeated_gemv: !gemv && choice.kernel.role() == Role::Gemv,
                too_many_streams: !self.streams_from_memory(choice, query),
                work: (padded_work(&self.tuning.rates, choice.kernel, query) * 64.0) as u64,
            };
            (standing, choice)
        })
    }

    /// Whether weights that cannot stay in cache are read once, as few streams, which memory serves fastest.
    fn streams_from_memory(&self, Choice { kernel, extractor, .. }: Choice, query: &Query) -> bool {
        let streamed = self.budgets.streamed_weights;
        // Other sums need the chains of several panels to keep the pipes busy.
        let (panels, tokens, least_bytes) = match kernel.summation {
            Summation::Groups if kernel.activations == Form::Groups256 => (1, kernel.tile.tokens, streamed / 4),
            // A tile of one panel is slow with a float scale for each group. That shows from about a token for each bit
            // of a weight, where arithmetic takes as long as memory.
            Summation::Groups => {
                let bits = kernel.packing.block().row_bytes(256) / 32;
                (1, kernel.tile.tokens.min(bits.max(2) - 1), streamed / 4)
            }
            // Fewer streams also come faster from the L2 cache, which pays once a narrow last tile is a small part.
            _ if size(query.m) >= 512 => (4, 1, streamed / 4),
            _ => (4, 1, streamed),
        };
        extractor.is_none()
            && matches!(kernel.packing.order, Order::Panels(width) if kernel.tile.features <= panels * usize::from(width))
            && size(query.n) <= tokens
            && size(query.m) * kernel.packing.block().row_bytes(size(query.k)) > least_bytes
    }
}

/// Whether a way converts its weights in a step of its own: by an extractor, or within its kernel.
fn extracts(way: &Choice) -> bool {
    way.extractor.is_some() || way.kernel.unpacks_once()
}

/// Whether a way has such a step that the product repays. `direct` is the fewest [`lanes`] that a tile of the same rank
/// computes without one; if there is no such tile, the way round is a slower kernel.
fn repays_extraction(way: Choice, query: &Query, direct: Option<usize>) -> bool {
    /// The break-even of a kernel that unpacks once: past two of the tallest tiles that unpack for themselves.
    const UNPACKING_TOKENS: usize = 17;
    /// The same where unpacking is most of the work: past one tile.
    const DECODING_TOKENS: usize = 5;
    if !extracts(&way) {
        return false;
    }
    let (sizes @ [_, _, n], element) =
        ([query.m, query.k, query.n].map(size), way.kernel.packing.format.decoded().size());
    let break_even = match (way.extractor, way.packing.encoding()) {
        (Some(extractor), _) => extractor.break_even,
        (None, Some(encoding)) if encoding.quants.are_slow_to_decode() => DECODING_TOKENS,
        (None, _) => UNPACKING_TOKENS,
    };
    match (way.packing.order, direct) {
        (Order::Rows, _) => unpacked::transposes_rows(sizes, element, break_even),
        (Order::Columns, Some(_)) => unpacked::packs_columns(sizes, element, way.kernel.lanes, break_even),
        // A direct tile takes about a fifth longer for each lane.
        (Order::Panels(_), Some(direct)) => {
            6 * direct * n >= lanes(way.kernel, query) * (5 * n + break_even.min(LARGE + 1))
        }
        _ => n >= break_even,
    }
}

fn size(known: Option<usize>) -> usize {
    known.map_or(LARGE, |size| size.clamp(1, LARGE))
}

/// The features that a kernel computes, with those in its empty lanes.
fn lanes(kernel: &Kernel, query: &Query) -> usize {
    size(query.m).next_multiple_of(kernel.lanes)
}

/// The work of one depth step over the whole output, counting empty lanes and idle pipes.
fn padded_work(rates: &Rates, kernel: &Kernel, query: &Query) -> Cycles {
    let regions = Cover::new(kernel, size(query.m), size(query.n));
    let work = regions.map(|region| {
        let (vectors, tokens) = (region.tile.features.div_ceil(kernel.lanes), region.tile.tokens);
        // Each load takes a slot too, and a tile of few sums waits for the last step's results.
        let slots = count((vectors * tokens).max(vectors + tokens));
        let step = (slots * rates.multiply_add).max(rates.multiply_add_latency);
        let tiles = region.features.len() / region.tile.features * (region.tokens.len() / tokens);
        count(tiles) * (step + count(vectors) * rates.weight_load + count(tokens) * rates.activation_load)
    });
    work.sum()
}
