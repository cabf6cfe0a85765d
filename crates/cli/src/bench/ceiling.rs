//! One core's peak rate: independent multiply-adds on registers, with no loads or stores.

use std::time::Duration;

use millstone::DataType;
use millstone::inventory::{Form, Kernel};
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

/// The type that a kernel multiplies, whose ceiling it is held to.
pub fn multiplied_by(kernel: &Kernel) -> DataType {
    match kernel.activations {
        Form::F32 => DataType::F32,
        Form::F64 => DataType::F64,
        Form::Bf16Pairs => DataType::Bf16,
        _ => DataType::I8,
    }
}

/// The ceilings of the types in use.
#[derive(Default, Serialize)]
pub struct Ceilings(pub Vec<Ceiling>);

impl Ceilings {
    /// Measures the widest probe that the features in force allow. An architecture without probes has no ceiling.
    pub fn sample(&mut self, host: &Host, data: DataType) {
        if self.gops(data).is_none() {
            let probe = PROBES.iter().find(|probe| probe.data == data && host.cpu().isa.includes(probe.needs));
            self.0.extend(probe.map(|probe| Ceiling {
                r#type: data.name(),
                instructions: probe.instructions,
                gops: 0.0,
                probe,
            }));
        }
        self.0.iter_mut().filter(|ceiling| ceiling.probe.data == data).for_each(Ceiling::measure);
    }

    pub fn gops(&self, data: DataType) -> Option<f64> {
        self.0.iter().find(|ceiling| ceiling.probe.data == data).map(|ceiling| ceiling.gops)
    }
}

impl Ceiling {
    /// Keeps the best rate. Clock speeds drift, so one measurement at the start would let later products pass it.
    fn measure(&mut self) {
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
        I8 "512-bit vpdpbusd", enable "avx512f,avx512vnni" needs [Avx512Vnni],
            24 x 64 of _mm512_set1_epi8(3), |sum, x, y| _mm512_dpbusd_epi32(sum, x, y);
        I8 "512-bit vpmaddubsw alone (no VNNI)", enable "avx512f,avx512bw" needs [Avx512f],
            24 x 64 of _mm512_set1_epi8(3), |sum, x, _y| _mm512_maddubs_epi16(sum, x);
        I8 "256-bit vpdpbusd", enable "avx2,avxvnni" needs [AvxVnni],
            12 x 32 of _mm256_set1_epi8(3), |sum, x, y| _mm256_dpbusd_avx_epi32(sum, x, y);
        I8 "256-bit vpmaddubsw alone (no VNNI)", enable "avx2" needs [Avx2],
            12 x 32 of _mm256_set1_epi8(3), |sum, x, _y| _mm256_maddubs_epi16(sum, x);
        I8 "128-bit pmaddwd alone", enable "sse2" needs [],
            12 x 8 of _mm_set1_epi8(3), |sum, x, _y| _mm_madd_epi16(sum, x);
        Bf16 "512-bit vdpbf16ps", enable "avx512f,avx512bf16" needs [Avx512Bf16],
            24 x 32 of _mm512_set1_ps(0.5),
            |sum, x, y| _mm512_dpbf16_ps(sum, _mm512_cvtne2ps_pbh(x, x), _mm512_cvtne2ps_pbh(y, y));
    }
};

#[cfg(target_arch = "aarch64")]
const PROBES: &[Probe] = {
    use std::arch::aarch64::*;
    // Stable Rust has no intrinsics for most of these, and the compiler would hoist the product out of the others.
    macro_rules! accumulate {
        ($instruction:literal, $sum:ident, $x:ident, $y:ident) => {{
            let mut sum = $sum;
            // SAFETY: it touches only these registers, and the probe enables its feature.
            unsafe {
                std::arch::asm!($instruction, inout(vreg) sum, in(vreg) $x, in(vreg) $y, options(pure, nomem, nostack))
            };
            sum
        }};
    }
    probes! {
        F32 "128-bit FMA", enable "neon" needs [], 24 x 4 of vdupq_n_f32(0.5), |sum, x, y| vfmaq_f32(sum, x, y);
        F64 "128-bit FMA", enable "neon" needs [], 24 x 2 of vdupq_n_f64(0.5), |sum, x, y| vfmaq_f64(sum, x, y);
        I8 "smmla", enable "neon,i8mm" needs [I8mm],
            24 x 32 of vdupq_n_s32(3), |sum, x, y| accumulate!("smmla {:v}.4s, {:v}.16b, {:v}.16b", sum, x, y);
        I8 "sdot", enable "neon,dotprod" needs [Dotprod],
            24 x 16 of vdupq_n_s32(3), |sum, x, y| accumulate!("sdot {:v}.4s, {:v}.16b, {:v}.16b", sum, x, y);
        I8 "smlal alone (no dot product)", enable "neon" needs [],
            24 x 8 of vdupq_n_s32(3), |sum, x, y| accumulate!("smlal {:v}.8h, {:v}.8b, {:v}.8b", sum, x, y);
        Bf16 "bfdot", enable "neon,bf16" needs [Bf16],
            24 x 8 of vdupq_n_f32(0.5), |sum, x, y| accumulate!("bfdot {:v}.4s, {:v}.8h, {:v}.8h", sum, x, y);
    }
};

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
const PROBES: &[Probe] = &[];
