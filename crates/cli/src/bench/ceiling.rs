//! One core's peak rate: independent multiply-adds on registers, with no loads or stores.

use std::time::Duration;

use millstone::DataType;
use millstone::isa::{Host, IsaSet};
use serde::Serialize;

use super::timing::best_seconds;

const STEPS: usize = 100_000;
/// Gives a core time to wake its vector units.
const TIMING: Duration = Duration::from_millis(20);

#[derive(Serialize)]
pub struct Ceiling {
    pub r#type: &'static str,
    pub instructions: &'static str,
    pub gops: f64,
    #[serde(skip)]
    probe: &'static Probe,
}

impl Ceiling {
    /// The rate of the widest probe that the features in force allow. An architecture without probes has no ceiling.
    pub fn measure(host: &Host, data: DataType) -> Option<Self> {
        let probe = PROBES.iter().find(|probe| probe.data == data && host.cpu().isa.includes(probe.needs))?;
        let mut ceiling = Self { r#type: data.name(), instructions: probe.instructions, gops: 0.0, probe };
        ceiling.measure_again();
        Some(ceiling)
    }

    /// Keeps the best rate. Clock speeds drift, so one measurement at the start would let later products pass it.
    pub fn measure_again(&mut self) {
        // SAFETY: the probe was chosen by a host's features, which are those of the running CPU.
        let seconds = best_seconds(TIMING, || unsafe { (self.probe.run)() });
        self.gops = self.gops.max((2 * self.probe.multiply_adds * STEPS) as f64 / seconds / 1e9);
    }
}

struct Probe {
    /// The type that it multiplies.
    data: DataType,
    instructions: &'static str,
    needs: IsaSet,
    /// In one step.
    multiply_adds: usize,
    run: unsafe fn(),
}

/// One row for each type and instruction set, the widest first. Each runs chains x lanes multiply-adds a step, with
/// enough chains to hide the latency and few enough to stay in registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! probes {
    ($(
        $data:ident $name:literal, enable $enable:literal needs [$($need:ident),*],
        $chains:literal x $lanes:literal of $splat:expr, |$sum:ident, $x:ident, $y:ident| $step:expr;
    )*) => {&[$({
        #[target_feature(enable = $enable)]
        fn run() {
            // The compiler must not see that the chains are equal, or that their sums are unused.
            let mut sums = std::hint::black_box([$splat; $chains]);
            let [$x, $y] = std::hint::black_box([$splat; 2]);
            for _ in 0..STEPS {
                for chain in &mut sums {
                    let $sum = *chain;
                    *chain = $step;
                }
            }
            std::hint::black_box(sums);
        }
        Probe {
            data: DataType::$data,
            instructions: $name,
            needs: IsaSet::of(&[$(millstone::isa::Feature::$need),*]),
            multiply_adds: $chains * $lanes,
            run,
        }
    }),*]};
}

// Portable kernels compile to the baseline's vectors, so the last rows need no feature to be in force.
#[cfg(target_arch = "x86_64")]
const PROBES: &[Probe] = {
    use std::arch::x86_64::*;
    probes! {
        F32 "512-bit FMA", enable "avx512f" needs [Avx512f],
            24 x 16 of _mm512_set1_ps(0.5), |sum, x, y| _mm512_fmadd_ps(x, y, sum);
        F64 "512-bit FMA", enable "avx512f" needs [Avx512f],
            24 x 8 of _mm512_set1_pd(0.5), |sum, x, y| _mm512_fmadd_pd(x, y, sum);
        F32 "256-bit FMA", enable "avx,fma" needs [Avx, Fma],
            12 x 8 of _mm256_set1_ps(0.5), |sum, x, y| _mm256_fmadd_ps(x, y, sum);
        F64 "256-bit FMA", enable "avx,fma" needs [Avx, Fma],
            12 x 4 of _mm256_set1_pd(0.5), |sum, x, y| _mm256_fmadd_pd(x, y, sum);
        F32 "256-bit multiply and add", enable "avx" needs [Avx],
            14 x 8 of _mm256_set1_ps(0.5), |sum, x, y| _mm256_add_ps(_mm256_mul_ps(sum, x), y);
        F64 "256-bit multiply and add", enable "avx" needs [Avx],
            14 x 4 of _mm256_set1_pd(0.5), |sum, x, y| _mm256_add_pd(_mm256_mul_pd(sum, x), y);
        F32 "128-bit multiply and add", enable "sse2" needs [],
            14 x 4 of _mm_set1_ps(0.5), |sum, x, y| _mm_add_ps(_mm_mul_ps(sum, x), y);
        F64 "128-bit multiply and add", enable "sse2" needs [],
            14 x 2 of _mm_set1_pd(0.5), |sum, x, y| _mm_add_pd(_mm_mul_pd(sum, x), y);
    }
};

#[cfg(target_arch = "aarch64")]
const PROBES: &[Probe] = {
    use std::arch::aarch64::*;
    probes! {
        F32 "128-bit FMA", enable "neon" needs [], 24 x 4 of vdupq_n_f32(0.5), |sum, x, y| vfmaq_f32(sum, x, y);
        F64 "128-bit FMA", enable "neon" needs [], 24 x 2 of vdupq_n_f64(0.5), |sum, x, y| vfmaq_f64(sum, x, y);
    }
};

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const PROBES: &[Probe] = &[];
