//! Where a call runs: the options that every operator shares.

mod scratch;

pub(crate) use self::scratch::Resources;
pub use self::scratch::Scratch;
use crate::dispatch::Planner;
use crate::engine::Engine;
use crate::executor::Executor;
use crate::types::Result;

#[derive(Default)]
pub(crate) struct Context<'a> {
    pub engine: Option<&'a Engine>,
    pub executor: Option<&'a dyn Executor>,
    pub scratch: Option<&'a mut Scratch>,
}

impl<'a> Context<'a> {
    /// The caller's engine, or else the native one.
    #[inline]
    pub fn engine(&self) -> Result<&'a Engine> {
        if let Some(engine) = self.engine { Ok(engine) } else { Engine::native() }
    }

    /// Calls `work` with all that it takes to plan a call and to run it.
    #[inline]
    pub fn open<R>(self, work: impl Fn(&'a Engine, &Planner<'a>, Resources<'_>) -> Result<R>) -> Result<R> {
        let (engine, executor) = (self.engine()?, self.executor);
        let planner = engine.dispatcher().planner(executor);
        Scratch::with(self.scratch, |scratch| work(engine, &planner, scratch.resources(executor)))
    }
}

/// The builder methods of a type whose field `context` is a [`Context`] of this lifetime.
macro_rules! context_methods {
    ($lifetime:lifetime) => {
        /// Uses these threads if the work is large enough to gain. The result is the same, bit for bit.
        #[inline]
        pub fn executor(mut self, executor: &$lifetime dyn $crate::executor::Executor) -> Self {
            self.context.executor = Some(executor);
            self
        }

        /// Dispatches with this engine instead of [`Engine::native`](crate::Engine::native).
        #[inline]
        pub fn engine(mut self, engine: &$lifetime $crate::engine::Engine) -> Self {
            self.context.engine = Some(engine);
            self
        }

        /// Works in this memory instead of the calling thread's own.
        #[inline]
        pub fn scratch(mut self, scratch: &$lifetime mut $crate::context::Scratch) -> Self {
            self.context.scratch = Some(scratch);
            self
        }
    };
}
pub(crate) use context_methods;
