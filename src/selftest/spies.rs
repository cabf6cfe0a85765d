//! Spies on the routines that plans name, for this crate's own tests, which cannot see those routines' jobs.

use alloc::vec::Vec;
use core::cell::RefCell;

use crate::engine::Engine;
use crate::inventory::{Code, Inventory, Routine, RoutineEntry, RoutineJob, Row, Rows};
use crate::isa::Host;

std::thread_local! {
    /// The routines that the spies stand for.
    static REAL: RefCell<Vec<&'static Routine>> = RefCell::default();
    static RAN: RefCell<Vec<&'static Routine>> = RefCell::default();
}

/// # Safety
/// As for the real routine of its index.
unsafe extern "C" fn spy<J: RoutineJob, const INDEX: usize>(job: &J, x: *const u8, w: *const u8, y: *mut u8) {
    let real = REAL.with_borrow(|real| real[INDEX]);
    RAN.with_borrow_mut(|ran| ran.push(real));
    // SAFETY: the caller's promises are the same.
    unsafe { J::entry(real.entry().unwrap().0).unwrap()(job, x, w, y) }
}

/// A spy for this code, if plans name its kind.
fn spied<const INDEX: usize>(code: Code) -> Option<Code> {
    match code {
        Code::Attend(_) => Some(Code::Attend(spy::<_, INDEX>)),
        Code::Convolve(_) => Some(Code::Convolve(spy::<_, INDEX>)),
        Code::Planes(_) => Some(Code::Planes(spy::<_, INDEX>)),
        Code::Sweep(_) => Some(Code::Sweep(spy::<_, INDEX>)),
        Code::Winograd(_) => Some(Code::Winograd(spy::<_, INDEX>)),
        _ => None,
    }
}

/// The host's engine with spies for its routines.
///
/// # Safety
/// It and its copies may run only on this thread, and only until the next is made there.
pub unsafe fn spying(host: Host) -> Engine {
    macro_rules! spies {
        ($($index:literal)*) => { [$(spied::<$index>),*] };
    }
    let spies = spies!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
    let (builtin, mut real) = (Inventory::builtin(), Vec::new());
    let routines = Vec::from_iter(Engine::new(host).unwrap().dispatcher().routines().flatten().map(|routine| {
        let Some(code) = spies[real.len()](routine.entry().unwrap().0) else { return *routine };
        real.push(routine);
        // SAFETY: the spy hands its job on to the real routine.
        unsafe { Row::new(**routine, Some(RoutineEntry(code))) }
    }));
    REAL.set(real);
    let rows = Rows {
        kernels: Vec::from_iter(builtin.kernels().copied()).leak(),
        extractors: Vec::from_iter(builtin.extractors().copied()).leak(),
        routines: routines.leak(),
        tiers: Vec::from_iter(builtin.tiers().copied()).leak(),
    };
    Engine::with_inventory(Inventory::default().with(rows).unwrap(), host).unwrap()
}

/// The routines that this thread's spies have seen run since it last asked.
pub fn take_ran() -> Vec<&'static Routine> {
    RAN.take()
}
