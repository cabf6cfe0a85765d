//! The tuning of x86-64 cores. Zen 5's was measured, as were Zen 3's cache budgets. The others keep those proportions
//! at their own vector width and number of pipes.

use crate::isa::{Cpu, Feature};
use crate::tuning::{Budgets, Tuning};

const ZEN5: Tuning = Tuning::two_pipes("zen5", 64);
/// It runs a 512-bit instruction as two halves.
const ZEN4: Tuning = Tuning::two_pipes("zen4", 64).with_pipes(1.0);
const AVX512: Tuning = Tuning::two_pipes("avx512", 64);
const AVX2: Tuning = Tuning::two_pipes("avx2", 32);
const ZEN3: Tuning = Tuning { shares: Budgets::SMALL_CACHES, ..Tuning::two_pipes("zen3", 32) };
/// Without FMA, a multiply-add takes two instructions.
const AVX: Tuning = Tuning::two_pipes("avx", 32).with_pipes(1.0);
const SSE2: Tuning = Tuning::two_pipes("sse2", 16).with_pipes(1.0);

pub(super) fn of(cpu: &Cpu) -> Tuning {
    let has = |feature| cpu.isa.contains(feature);
    *match cpu.core {
        "zen5" if has(Feature::Avx512f) => &ZEN5,
        "zen4" if has(Feature::Avx512f) => &ZEN4,
        _ if has(Feature::Avx512f) => &AVX512,
        _ if has(Feature::Fma) && cpu.caches.l2 <= 512 << 10 => &ZEN3,
        _ if has(Feature::Fma) => &AVX2,
        _ if has(Feature::Avx) => &AVX,
        _ => &SSE2,
    }
}
