//! What operators run with: threads, scratch, and what they keep from node to node.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use millstone::{Attention, Executor, Grouped, Product, Result, Routines, Scratch};

use crate::operators::AngleTables;
use crate::view::Temporary;

pub struct Context {
    pub executor: Box<dyn Executor>,
    pub scratch: Scratch,
    pub temporaries: [Temporary; 3],
    pub angles: AngleTables,
    pub experts: Vec<u32>,
}

impl Context {
    pub fn new(executor: Box<dyn Executor>) -> Self {
        Self {
            executor,
            scratch: Scratch::new(),
            temporaries: Default::default(),
            angles: AngleTables::default(),
            experts: Vec::new(),
        }
    }

    pub fn split(&mut self) -> (Calls<'_>, &mut [Temporary; 3]) {
        (Calls::new(&*self.executor, &mut self.scratch), &mut self.temporaries)
    }

    pub fn calls(&mut self) -> Calls<'_> {
        self.split().0
    }
}

/// Starts millstone's calls on a back end's threads and scratch. By default, it keeps them to the calling thread's own.
#[derive(Default)]
pub struct Calls<'a> {
    shared: Option<(&'a dyn Executor, &'a mut Scratch)>,
}

macro_rules! starters {
    ($($name:ident: $call:ident,)*) => {$(
        #[inline]
        pub fn $name(&mut self) -> $call<'_> {
            match &mut self.shared {
                Some((executor, scratch)) => $call::new().executor(*executor).scratch(scratch),
                None => $call::new(),
            }
        }
    )*};
}

impl<'a> Calls<'a> {
    pub fn new(executor: &'a dyn Executor, scratch: &'a mut Scratch) -> Self {
        Self { shared: Some((executor, scratch)) }
    }

    starters! {
        attention: Attention,
        grouped: Grouped,
        product: Product,
        routines: Routines,
    }

    pub fn executor(&self) -> Option<&'a dyn Executor> {
        self.shared.as_ref().map(|(executor, _)| *executor)
    }

    /// Shares out items that each touch about so many elements, in ranges that are long enough to repay a thread.
    pub fn share(&self, items: usize, elements: usize, work: impl Fn(Range<usize>) -> Result<()> + Sync) -> Result<()> {
        const ELEMENTS_PER_TASK: usize = 1 << 14;
        let step = ELEMENTS_PER_TASK.div_ceil(elements.max(1));
        let Some(executor) = self.executor().filter(|executor| items >= 2 * step && executor.threads() > 1) else {
            return work(0..items);
        };
        let (next, outcome) = (AtomicUsize::new(0), Mutex::new(Ok(())));
        executor.run(executor.threads().min(items / step), &|_| {
            let mut starts =
                std::iter::repeat_with(|| next.fetch_add(step, Ordering::Relaxed)).take_while(|&start| start < items);
            if let Err(error) = starts.try_for_each(|start| work(start..items.min(start + step))) {
                *outcome.lock().expect("nothing panics under it") = Err(error);
            }
        });
        outcome.into_inner().expect("nothing panics under it")
    }
}
