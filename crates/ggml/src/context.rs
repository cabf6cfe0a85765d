//! What operators run with: threads, scratch, and what they keep from node to node.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use millstone::{Attention, Executor, Grouped, Product, Result, Routines, Scratch};

use crate::operators::{AngleTables, KnownMasks};
use crate::view::Temporary;

/// What a back end keeps from one graph to the next, so that it need not allocate again.
#[derive(Default)]
pub struct Workspace {
    scratch: Scratch,
    temporaries: [Temporary; 3],
    angles: AngleTables,
    indices: Vec<u32>,
}

/// That of one graph.
pub struct Context<'a> {
    pub calls: Calls<'a>,
    pub temporaries: &'a mut [Temporary; 3],
    pub angles: &'a mut AngleTables,
    /// The experts of a product, or the rows of a KV cache.
    pub indices: &'a mut Vec<u32>,
    pub masks: KnownMasks,
}

impl Workspace {
    pub fn context<'a>(&'a mut self, executor: &'a dyn Executor) -> Context<'a> {
        let Self { scratch, temporaries, angles, indices } = self;
        let calls = Calls { shared: Some((executor, scratch)) };
        Context { calls, temporaries, angles, indices, masks: KnownMasks::default() }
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
    starters! {
        attention: Attention,
        grouped: Grouped,
        product: Product,
        routines: Routines,
    }

    pub fn scratch(&mut self) -> Option<&mut Scratch> {
        self.shared.as_mut().map(|(_, scratch)| &mut **scratch)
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
