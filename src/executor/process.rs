//! Tells a forked child from its parent.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

/// The id of this process, or 0 if it must be asked for. That takes a system call, which a short product would notice.
static CACHED: AtomicU32 = AtomicU32::new(0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ProcessId(u32);

impl ProcessId {
    pub fn current() -> Self {
        // Only Unix forks, and WebAssembly has no id to ask for.
        let id = if cfg!(unix) { std::process::id() } else { 0 };
        if fork_clears_cache() {
            CACHED.store(id, Relaxed);
        }
        Self(id)
    }

    /// Whether it is this process's. It can wrongly say yes in a child whose `fork` handlers have not all run.
    #[inline]
    pub fn seems_current(self) -> bool {
        self.0 == CACHED.load(Relaxed) || self == Self::current()
    }
}

#[cfg(target_os = "linux")]
fn fork_clears_cache() -> bool {
    extern "C" fn clear() {
        CACHED.store(0, Relaxed);
    }
    static REGISTERED: once_cell::race::OnceBool = once_cell::race::OnceBool::new();
    // SAFETY: the handler only stores to an atomic, so it does no harm if racing threads each register it.
    REGISTERED.get_or_init(|| unsafe { libc::pthread_atfork(None, None, Some(clear)) } == 0)
}

#[cfg(not(target_os = "linux"))]
fn fork_clears_cache() -> bool {
    false
}
