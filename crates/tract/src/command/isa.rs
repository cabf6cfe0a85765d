//! One `TRACT_CPU_ISA` for both libraries.

use std::env;

use millstone::Engine;
use millstone::isa::{Host, OVERRIDE_VARIABLE};
use tract_linalg::isa::Isa;
use tract_onnx::tract_core::internal::*;

/// Lets millstone read the variable, then rewrites it as the list of features that it removed, which tract can read.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn respell_for_tract() -> TractResult<()> {
    let host = Engine::native().context(OVERRIDE_VARIABLE)?.host();
    if env::var_os(OVERRIDE_VARIABLE).is_some() {
        // SAFETY: the caller's promise is the same.
        unsafe { env::set_var(OVERRIDE_VARIABLE, removals(host)) };
    }
    Ok(())
}

/// tract knows fewer features, by the same names. Its architectures themselves cannot be removed.
fn removals(host: &Host) -> String {
    let removed = host.removed();
    let is_removed = |isa: &Isa| !isa.is_arch() && removed.iter().any(|feature| feature.name() == isa.name());
    Isa::ALL.into_iter().filter(is_removed).map(|isa| format!("-{}", isa.name())).collect::<Vec<_>>().join(",")
}
