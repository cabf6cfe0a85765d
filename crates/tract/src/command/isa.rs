//! One `TRACT_CPU_ISA` for both libraries.

use std::env;

use millstone::Engine;
use millstone::isa::OVERRIDE_VARIABLE;
use tract_linalg::isa::{Arch, Isa};
use tract_onnx::tract_core::internal::*;

/// Lets millstone read the variable, then rewrites it as the list of features that it removed, which tract can read.
///
/// # Safety
/// No other thread may be running.
pub unsafe fn respell_for_tract() -> TractResult<()> {
    let host = Engine::native().context(OVERRIDE_VARIABLE)?.host();
    if env::var_os(OVERRIDE_VARIABLE).is_some() {
        let removed: Vec<_> = host.removed().iter().map(|feature| feature.name()).collect();
        let respelled = removals(&removed, |arch| arch.is_native());
        // SAFETY: the caller's promise is the same.
        unsafe { env::set_var(OVERRIDE_VARIABLE, respelled) };
    }
    Ok(())
}

/// tract knows fewer features, by the same names. It panics on those of another architecture, and `neon` is 32-bit
/// Arm's alone to it. Its architectures themselves cannot be removed.
fn removals(removed: &[&str], is_running: impl Fn(Arch) -> bool) -> String {
    let is_removed = |isa: &Isa| !isa.is_arch() && is_running(isa.arch()) && removed.contains(&isa.name());
    Isa::ALL.into_iter().filter(is_removed).map(|isa| format!("-{}", isa.name())).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tract_is_told_only_of_the_running_architectures_features() {
        let removed = ["neon", "dotprod", "i8mm", "sve2"];
        assert_eq!(removals(&removed, |arch| arch == Arch::Aarch64), "-dotprod,-sve2");
        assert_eq!(removals(&removed, |arch| arch == Arch::Arm), "-neon");
    }
}
