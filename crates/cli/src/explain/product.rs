//! `millstone explain` for a product.

use clap::Parser;
use itertools::Itertools;
use millstone::dispatch::{Dispatcher, Query};
use millstone::inventory::{Layout, Order};
use millstone::{DataType, DataTypes, Format, Precision};

use super::plan::Plan;
use super::report::Answer;
use super::target::Threads;
use crate::input;

#[derive(Clone, Parser)]
pub struct ProductArgs {
    /// The format of the weights
    #[arg(long, value_name = "FORMAT", default_value = "f32")]
    weights: Format,
    /// Output features [default: unknown]
    #[arg(short, value_parser = input::size)]
    m: Option<usize>,
    /// Depth [default: unknown]
    #[arg(short, value_parser = input::size)]
    k: Option<usize>,
    /// Tokens [default: unknown]
    #[arg(short, value_parser = input::size)]
    n: Option<usize>,
    /// exact (or default), or fast to let activations be rounded
    #[arg(long, default_value = "exact")]
    precision: Precision,
    /// How the weights lie
    #[arg(long, default_value = "packed", ignore_case = true)]
    layout: Lie,
    /// The type of the activations [default: what the weights decode to; u8 for exact 8-bit weights]
    #[arg(long, value_name = "TYPE")]
    activations: Option<DataType>,
    /// The types that sums may be kept in [default: what the weights decode to, and i32]
    #[arg(long, alias = "accumulator", value_name = "TYPES", value_delimiter = ',')]
    accumulators: Vec<DataType>,
    /// Add f16 to those types
    #[arg(long)]
    f16_sums: bool,
    /// The type of the output [default: what the weights decode to; i32 for 8-bit activations]
    #[arg(long, value_name = "TYPE")]
    store: Option<DataType>,
    /// Forbid panel extractors
    #[arg(long)]
    no_extractor: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Lie {
    /// Packed, as dispatch sees fit
    Packed,
    /// Unpacked, with each feature's weights contiguous
    Rows,
    /// Unpacked, with each depth's weights contiguous
    Columns,
    /// Unpacked, with any strides
    Scattered,
}

impl Default for ProductArgs {
    fn default() -> Self {
        Self::parse_from(["explain"])
    }
}

impl ProductArgs {
    pub fn query(&self) -> Query {
        let stored = |order| Query::stored(Layout { format: self.weights, order });
        let mut query = match self.layout {
            Lie::Packed => Query::new(self.weights),
            Lie::Rows => stored(Order::Rows),
            Lie::Columns => stored(Order::Columns),
            Lie::Scattered => stored(Order::Scattered),
        };
        // Fast precision is for float activations, so asking for it rules out an integer product.
        let is_integer = self.weights == Format::I8 && self.precision == Precision::Exact;
        query.activations = self.activations.unwrap_or(if is_integer { DataType::U8 } else { query.activations });
        query.store = self.store.unwrap_or(if query.activations.is_byte() { DataType::I32 } else { query.store });
        query.allow_extractor = !self.no_extractor;
        if !self.accumulators.is_empty() {
            query.accumulators = DataTypes::of(&self.accumulators);
        }
        if self.f16_sums {
            query = query.allow_f16_sums(true);
        }
        query.precision(self.precision).m(self.m).k(self.k).n(self.n)
    }

    /// The whole plan if there is one, and otherwise the kernel alone.
    pub fn answer(&self, dispatcher: &Dispatcher, threads: &Threads, lists_all: bool) -> Answer {
        let (query, mut notes) = (self.query(), Vec::new());
        let whole = dispatcher.plan(&query, Some(threads)).ok();
        let (choice, losers) = match &whole {
            Some(whole) => (whole.plan.choice, whole.kernels.clone()),
            None => {
                let explanation = dispatcher.explain(&query);
                (explanation.choice, explanation.losers)
            }
        };
        let read = choice.map_or(self.weights, |choice| choice.packing.format);
        if read == Format::F32 && read != self.weights {
            notes
                .push(format!("These {} weights have few features, so kernels read a copy in f32 rows.", self.weights));
        }
        if whole.is_none() && choice.is_some() {
            notes.push(self.why_no_plan());
        }
        let plan = match &whole {
            Some(whole) => Plan::whole(whole, lists_all),
            None => Plan::of_kernel(choice, &losers, read, lists_all),
        };
        Answer::Product { operator: "product", query: query.to_string(), plan: Box::new(plan), notes }
    }

    fn why_no_plan(&self) -> String {
        let sizes = [("-m", self.m), ("-k", self.k), ("-n", self.n)];
        let unknown = sizes.iter().filter(|(_, size)| size.is_none()).map(|(flag, _)| flag).join(" and ");
        if unknown.is_empty() {
            return "No call has these options and sizes, so there is no whole plan.".into();
        }
        format!("A whole plan needs m, k and n: add {}.", unknown.replace("-m and -k and", "-m, -k and"))
    }
}
