//! What spies and an executor saw of a call, held against its plans.

use std::cell::RefCell;
use std::collections::BTreeSet;

use millstone::Executor;
use millstone::dispatch::PlanSummary;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Kernel {
        name: &'static str,
        features: usize,
        depths: usize,
        tokens: usize,
    },
    Extractor {
        name: &'static str,
        features: usize,
        depths: usize,
    },
    /// The executor was asked for this many threads.
    Fork(usize),
    Task,
    Join,
}

thread_local!(static EVENTS: RefCell<Vec<Event>> = RefCell::default());

pub fn note(event: Event) {
    EVENTS.with_borrow_mut(|events| events.push(event));
}

/// Plays all its threads on the calling one, so that the events of a call come in order, and apart from other tests'.
#[derive(Clone, Copy, Debug)]
pub struct Watcher {
    pub threads: usize,
    pub per_core: usize,
}

impl Executor for Watcher {
    fn threads(&self) -> usize {
        self.threads
    }

    fn threads_per_core(&self) -> usize {
        self.per_core
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        assert!(threads <= self.threads, "asked for {threads} threads of {}", self.threads);
        note(Event::Fork(threads));
        (0..threads).rev().for_each(work);
        note(Event::Join);
    }

    fn around_task(&self, task: &mut dyn FnMut()) {
        note(Event::Task);
        task();
    }
}

/// One parallel region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Region {
    pub threads: usize,
    pub tasks: usize,
    multiplies: bool,
}

pub struct Trace(Vec<Event>);

/// The whole length of a plan's side, and that of a block.
fn side(plan: &PlanSummary, name: &str) -> Option<[usize; 2]> {
    plan.blocking.side(name).map(|side| [side.total, side.block])
}

impl Trace {
    /// This thread's events since they were last taken.
    pub fn take() -> Self {
        Self(EVENTS.take())
    }

    pub fn regions(&self) -> Vec<Region> {
        let region = |events: &[Event]| {
            let start = events.iter().position(|event| matches!(event, Event::Fork(_)))?;
            let (Event::Fork(threads), events) = (events[start], &events[start..]) else { return None };
            let tasks = events.iter().filter(|&&event| event == Event::Task).count();
            let multiplies = events.iter().any(|event| matches!(event, Event::Kernel { .. }));
            Some(Region { threads, tasks, multiplies })
        };
        self.0.split(|&event| event == Event::Join).filter_map(region).collect()
    }

    /// Those of all kernel jobs.
    pub fn multiply_adds(&self) -> usize {
        multiply_adds(&self.0)
    }

    /// Asserts that these plans ran, one after another or in one parallel region.
    pub fn check(&self, plans: &[PlanSummary], context: &str) {
        let context = format!("{context}\n{plans:#?}");
        self.check_rows(plans, &context);
        self.check_regions(plans, &context);
    }

    /// Each job is for a named row, and within its plan's blocks. If a kernel ran, so did its extractor.
    fn check_rows(&self, plans: &[PlanSummary], context: &str) {
        let (mut kernels, mut extractors) = (BTreeSet::new(), BTreeSet::new());
        for &event in &self.0 {
            let (name, sizes) = match event {
                Event::Kernel { name, features, depths, tokens } => {
                    kernels.insert(name);
                    (name, [features, depths, tokens])
                }
                Event::Extractor { name, features, depths } => {
                    extractors.insert(name);
                    (name, [features, depths, 0])
                }
                _ => continue,
            };
            let allows = |plan: &PlanSummary| {
                let names = plan.choice.map(|choice| [Some(choice.kernel.name), choice.extractor.map(|row| row.name)]);
                let fits = |(name, size)| side(plan, name).is_none_or(|[_, block]| size <= block);
                names.is_some_and(|names| names.contains(&Some(name)))
                    && ["features", "depths", "tokens"].into_iter().zip(sizes).all(fits)
            };
            assert!(plans.iter().any(allows), "no plan has {event:?}: {context}");
        }
        if let [PlanSummary { choice: Some(choice), .. }] = plans {
            let named = choice.extractor.filter(|_| !kernels.is_empty()).map(|row| row.name);
            assert_eq!(extractors, BTreeSet::from_iter(named), "{context}");
        }
        let has_work = |plan: &&PlanSummary| plan.blocking.sides.iter().all(|side| side.total > 0);
        let named = plans.iter().filter(has_work).filter_map(|plan| plan.choice.map(|choice| choice.kernel));
        let named: BTreeSet<_> = named.filter(|kernel| kernel.is_built()).map(|kernel| kernel.name).collect();
        assert_eq!(kernels, named, "{context}");
    }

    fn check_regions(&self, plans: &[PlanSummary], context: &str) {
        let counts = |plan: &PlanSummary| (plan.blocking.threads, plan.blocking.tasks);
        let mut regions = self.regions();
        // Staging activations together is a step of its own, before the tasks that plans count.
        if plans.iter().any(|plan| side(plan, "staged tokens").or(side(plan, "experts")).is_some()) {
            regions.retain(|region| region.multiplies);
        }
        let ran: BTreeSet<_> = regions.iter().map(|region| (region.threads, region.tasks)).collect();
        if plans.len() > 1 && plans[0].algorithm == "grouped" {
            let (threads, tasks): (Vec<_>, Vec<_>) = plans.iter().map(counts).unzip();
            let (most, all) = (*threads.iter().max().unwrap(), threads.iter().sum());
            let agrees =
                |&(threads, count): &_| (most..=all).contains(&threads) && tasks.iter().sum::<usize>() == count;
            assert!(ran.iter().all(agrees) && (most == 1 || !ran.is_empty()), "{regions:?}: {context}");
        } else {
            assert_eq!(ran, plans.iter().map(counts).filter(|&(threads, _)| threads > 1).collect(), "{context}");
        }
    }

    /// Asserts that a product's kernels did all its multiply-adds, in the named segments, and no task more than a block's.
    pub fn check_product(&self, plan: &PlanSummary, context: &str) {
        let sides = ["features", "tokens", "items", "depths"].map(|name| side(plan, name).unwrap());
        assert_eq!(self.multiply_adds(), sides.iter().map(|[total, _]| total).product(), "{context}\n{plan:#?}");
        let depth = |event: &Event| if let Event::Kernel { depths, .. } = *event { Some(depths) } else { None };
        let [[_, features], [_, tokens], [_, items], [depths, segment]] = sides;
        assert!(self.0.iter().filter_map(depth).max().is_none_or(|most| most == segment), "{context}\n{plan:#?}");
        let is_within = |task: &[Event]| multiply_adds(task) <= features * tokens * items * depths;
        assert!(self.0.split(|&event| event == Event::Task).skip(1).all(is_within), "{context}\n{plan:#?}");
    }
}

fn multiply_adds(events: &[Event]) -> usize {
    let count = |event: &Event| match *event {
        Event::Kernel { features, depths, tokens, .. } => features * depths * tokens,
        _ => 0,
    };
    events.iter().map(count).sum()
}
