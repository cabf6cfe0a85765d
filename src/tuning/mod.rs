//! Tuning: what a core's instructions cost, and how much of its caches each kind of block may fill.
//!
//! The values are data in each architecture's folder. They choose among algorithms, kernels, blocks and threads that
//! give the same result, so no value here can change a bit of it.

mod budgets;
mod cost;

pub use self::budgets::Budgets;
pub(crate) use self::cost::{CostModel, Cycles, count};

/// All that the planner knows of a core besides its [`Cpu`](crate::isa::Cpu). Any values are safe.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tuning {
    /// The cores that it is for.
    pub name: &'static str,
    /// The width of the vectors that routines work in.
    pub vector_bytes: usize,
    /// What operations on one such vector cost.
    pub rates: Rates,
    /// The share of its cache that each kind of block may fill.
    pub shares: Budgets<f32>,
}

/// Costs in cycles, at full throughput. Those of operations are for one vector.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rates {
    /// A multiply-add.
    pub multiply_add: f64,
    /// The cycles until its result can be used. A tile with too few sums to fill them leaves the pipes idle.
    pub multiply_add_latency: f64,
    /// What a kernel's load of weights adds. Loads run beside the arithmetic, so these two only settle near-ties.
    pub weight_load: f64,
    /// What its broadcast of an activation adds.
    pub activation_load: f64,
    /// Storing sums.
    pub store: f64,
    /// Adding up the lanes of a sum.
    pub reduce: f64,
    /// Picking lanes out of two vectors.
    pub shuffle: f64,
    /// Moving it in a pass of its own.
    pub copy: f64,
    /// Moving it through a transposition.
    pub transpose: f64,
    /// Converting or rounding activations for a kernel.
    pub convert: f64,
    /// Starting a pass or a kernel call.
    pub call: f64,
    /// The work that repays one more thread, and a wait for it.
    pub thread: f64,
}

impl Tuning {
    /// The values that were measured on Zen 5, which has two multiply-add pipes. Other cores' start from them.
    pub(crate) const fn two_pipes(name: &'static str, vector_bytes: usize) -> Self {
        let rates = Rates {
            multiply_add: 0.5,
            multiply_add_latency: 4.0,
            weight_load: 7.0 / 64.0,
            activation_load: 4.0 / 64.0,
            store: 1.0,
            reduce: 1.0,
            shuffle: 1.6,
            copy: 2.0,
            transpose: 3.5,
            convert: 8.0,
            call: 32.0,
            thread: 8192.0,
        };
        Self { name, vector_bytes, rates, shares: Budgets::USUAL }
    }

    /// The same proportions on a core that starts this many multiply-adds in a cycle.
    pub(crate) const fn with_pipes(mut self, pipes: f64) -> Self {
        let (rates, factor) = (&mut self.rates, 2.0 / pipes);
        rates.multiply_add *= factor;
        rates.multiply_add_latency *= factor;
        rates.weight_load *= factor;
        rates.activation_load *= factor;
        rates.store *= factor;
        rates.reduce *= factor;
        rates.shuffle *= factor;
        rates.copy *= factor;
        rates.transpose *= factor;
        rates.convert *= factor;
        self
    }

    /// For an architecture that has no folder, and so only the portable rows.
    pub(crate) const PORTABLE: Self = Self::two_pipes("portable", 16);
}
