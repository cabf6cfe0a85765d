//! A call of any operator, and the property that holds it to its plan.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::{self, Debug};
use std::rc::Rc;

use millstone::dispatch::{ExplainedPlan, Loss, PlanSummary};
use millstone::{Engine, Scratch};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::spies;
use super::trace::{Trace, Watcher};
use crate::support::{cases, effort, report_skipped};

/// Where a call runs.
pub struct Site<'a> {
    pub engine: &'a Engine,
    pub executor: Option<&'a Watcher>,
    pub scratch: Option<&'a mut Scratch>,
}

/// An operator's options, set to run at a site. What came before, such as packing, leaves the trace.
macro_rules! at {
    ($site:expr, $options:expr) => {{
        drop($crate::plans::trace::Trace::take());
        let mut options = $options.engine($site.engine);
        if let Some(executor) = $site.executor {
            options = options.executor(executor);
        }
        match $site.scratch.as_deref_mut() {
            Some(scratch) => options.scratch(scratch),
            None => options,
        }
    }};
}
pub(super) use at;

pub struct Outcome {
    /// What the dispatcher said beforehand, if it can be asked about the operator.
    pub named: Option<Vec<ExplainedPlan>>,
    pub output: Vec<f64>,
}

impl Outcome {
    pub fn has_bits_of(&self, other: &Self) -> bool {
        let same = |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        self.output.len() == other.output.len() && self.output.iter().zip(&other.output).all(same)
    }
}

/// An operator with its inputs, which are inexact so that any change of order shows.
#[derive(Clone)]
pub struct Call {
    description: String,
    run: Rc<dyn Fn(Site<'_>) -> Outcome>,
}

impl Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

/// All that is known of a call once it has run.
pub struct Record {
    pub outcome: Outcome,
    pub plans: Vec<PlanSummary>,
    pub trace: Trace,
}

impl Call {
    pub fn new(description: impl Debug, run: impl Fn(Site<'_>) -> Outcome + 'static) -> Self {
        Self { description: format!("{description:?}"), run: Rc::new(run) }
    }

    /// Runs it in a new scratch, which must record the named plans and stay within its bound.
    pub fn record(&self, engine: &Engine, executor: Option<&Watcher>, context: &str) -> Record {
        let mut scratch = Scratch::new();
        scratch.record_plans(true);
        let outcome = (self.run)(Site { engine, executor, scratch: Some(&mut scratch) });
        let (plans, trace) = (scratch.take_plans(), Trace::take());
        if let Some(named) = &outcome.named {
            assert_eq!(plans, Vec::from_iter(named.iter().map(|named| named.plan.clone())), "{context}");
        }
        let last_kernel = plans.iter().rev().find_map(|plan| plan.choice).map(|choice| choice.kernel);
        assert_eq!(scratch.last_kernel(), last_kernel, "{context}");
        let threads = trace.regions().iter().map(|region| region.threads).max().unwrap_or(1);
        assert!(scratch.bytes() <= threads * Scratch::MAX_BYTES_PER_THREAD, "{scratch:?}: {context}");
        Record { outcome, plans, trace }
    }

    /// Holds it to its plans on an engine of spies. It runs again in the thread's own scratch, which takes shortcuts.
    pub fn check(&self, engine: &Engine, executor: Option<&Watcher>, context: &str) -> Record {
        let context = &format!("{self:?} on {executor:?} and {:?} {context}", engine.host().cpu().isa);
        let record = self.record(engine, executor, context);
        let again = (self.run)(Site { engine, executor, scratch: None });
        for trace in [&record.trace, &Trace::take()] {
            trace.check(&record.plans, context);
            if let [plan] = &record.plans[..]
                && super::products::ALGORITHMS.contains(&plan.algorithm)
            {
                trace.check_product(plan, context);
            }
        }
        assert!(again.has_bits_of(&record.outcome), "{context}");
        record
    }
}

/// The algorithms that a property has met.
#[derive(Default)]
pub struct Coverage {
    listed: BTreeSet<&'static str>,
    /// By cost, or for being forced.
    pub ran: BTreeSet<&'static str>,
    /// By cost.
    pub chosen: BTreeSet<&'static str>,
}

impl Coverage {
    /// Asserts that all of the operator's algorithms ran. Those that need more of a CPU than this one has are reported,
    /// as are those that a low effort misses.
    pub fn assert_complete(&self, operator: &str, cpu_has_all: bool) {
        let missing = Vec::from_iter(self.listed.difference(&self.ran));
        if !missing.is_empty() {
            assert!(!cpu_has_all || effort() < 100, "no {operator} ran by {missing:?}");
            report_skipped(&format!("the plans of {operator} by {missing:?}: no case here has them"));
        }
    }
}

/// Holds seeded calls to their plans, on any ISA level and threads. Each runs again by every other algorithm that
/// applies, which must give the same bits.
pub fn hold_to_plans(count: usize, calls: impl Strategy<Value = Call>) -> Coverage {
    let (coverage, engines) = (RefCell::new(Coverage::default()), spies::engines());
    let level = prop_oneof![Just(0), 0..engines.len()];
    let executor = prop::option::weighted(0.75, (1..8usize, 1..3usize));
    let result = TestRunner::new(cases(count)).run(&(calls, level, executor), |(call, level, executor)| {
        let (engine, executor) = (&engines[level], executor.map(|(threads, per_core)| Watcher { threads, per_core }));
        let (usual, coverage) = (call.check(engine, executor.as_ref(), ""), &mut *coverage.borrow_mut());
        coverage.chosen.extend(usual.plans.iter().map(|plan| plan.algorithm));
        coverage.ran.extend(&coverage.chosen);
        for (phase, named) in usual.outcome.named.iter().flatten().enumerate() {
            coverage.listed.extend(named.algorithms.iter().map(|&(name, _)| name));
            for &(rival, loss) in &named.algorithms {
                let Loss::Costlier(cycles) = loss else { continue };
                assert!(named.cycles.is_some_and(|least| least <= cycles), "{rival} is cheaper for {call:?}");
                let forced = call.check(&engine.forcing_algorithm(rival).unwrap(), executor.as_ref(), rival);
                assert_eq!(forced.plans[phase].algorithm, rival, "{call:?}");
                assert!(forced.outcome.has_bits_of(&usual.outcome), "{rival} changes the bits of {call:?}");
                coverage.ran.insert(rival);
            }
        }
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("{failure}"));
    coverage.into_inner()
}
