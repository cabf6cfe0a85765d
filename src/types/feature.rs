//! The names of architectures and features, and how features depend on each other.

use super::IsaSet;
use crate::types::named_enum;

named_enum! {
    /// An instruction set architecture.
    Arch as "architecture" {
        X86_64 = "x86_64" | "amd64" | "x64",
        Aarch64 = "aarch64" | "arm64",
        Arm = "arm" | "armv7" | "arm32",
        Riscv64 = "riscv64",
        Wasm32 = "wasm32" | "wasm",
        /// stands for every other one; only portable kernels run there.
        Other = "other",
    }
}

named_enum! {
    /// An instruction set extension. An architecture's baseline is a feature too, which all its others need.
    Feature as "CPU feature" {
        X86_64 = "x86_64" | "sse2",
        Avx = "avx",
        Avx2 = "avx2",
        Fma = "fma" | "fma3",
        F16c = "f16c",
        AvxVnni = "avxvnni",
        /// stands for F, BW, DQ and VL together.
        Avx512f = "avx512f" | "avx512" | "avx512bw" | "avx512dq" | "avx512vl",
        Avx512Vnni = "avx512vnni",
        Avx512Bf16 = "avx512bf16",
        Avx512Fp16 = "avx512fp16",
        AmxInt8 = "amx-int8",
        AmxBf16 = "amx-bf16",
        Aarch64 = "aarch64" | "arm64",
        Arm = "arm",
        Neon = "neon" | "asimd",
        Fp16 = "fp16",
        Dotprod = "dotprod" | "asimddp",
        I8mm = "i8mm",
        Bf16 = "bf16",
        Sve = "sve",
        Sve2 = "sve2",
        Sme = "sme",
        Sme2 = "sme2",
        AppleAmx = "apple-amx",
        Riscv64 = "riscv64",
        Rvv = "rvv",
        Vlen256 = "vlen256",
        Zvfh = "zvfh",
        Wasm32 = "wasm32",
        Simd128 = "simd128",
        RelaxedSimd = "relaxed-simd",
    }
}

impl Arch {
    /// The architecture that this build is for.
    pub const NATIVE: Self = match () {
        () if cfg!(target_arch = "x86_64") => Self::X86_64,
        () if cfg!(target_arch = "aarch64") => Self::Aarch64,
        () if cfg!(target_arch = "arm") => Self::Arm,
        () if cfg!(target_arch = "riscv64") => Self::Riscv64,
        () if cfg!(target_arch = "wasm32") => Self::Wasm32,
        () => Self::Other,
    };

    /// The set that holds just the architecture itself.
    pub const fn baseline(self) -> IsaSet {
        match self.feature_list() {
            [baseline, ..] => IsaSet::of(&[*baseline]),
            [] => IsaSet::EMPTY,
        }
    }

    /// Every feature that a CPU of this architecture might have.
    pub const fn features(self) -> IsaSet {
        IsaSet::of(self.feature_list())
    }

    const fn feature_list(self) -> &'static [Feature] {
        use Feature::*;
        match self {
            Self::X86_64 => {
                &[X86_64, Avx, Avx2, Fma, F16c, AvxVnni, Avx512f, Avx512Vnni, Avx512Bf16, Avx512Fp16, AmxInt8, AmxBf16]
            }
            Self::Aarch64 => &[Aarch64, Neon, Fp16, Dotprod, I8mm, Bf16, Sve, Sve2, Sme, Sme2, AppleAmx],
            Self::Arm => &[Arm, Neon],
            Self::Riscv64 => &[Riscv64, Rvv, Vlen256, Zvfh],
            Self::Wasm32 => &[Wasm32, Simd128, RelaxedSimd],
            Self::Other => &[],
        }
    }
}

/// How a feature stands to the others of its architecture.
pub(super) struct Relations {
    /// Preference: kernels that need a higher level win over those that do not.
    pub level: u8,
    /// What it cannot work without, beyond the baseline.
    pub needs: &'static [Feature],
    /// What a cap at this feature keeps besides: the rest of its generation.
    pub keeps: &'static [Feature],
}

impl Feature {
    pub(super) const fn relations(self) -> Relations {
        use Feature::*;
        let (level, needs, keeps): (_, &[_], &[_]) = match self {
            X86_64 | Arm | Riscv64 | Wasm32 => (0, &[], &[]),
            Avx => (1, &[], &[]),
            Avx2 => (2, &[Avx], &[Fma, F16c]),
            Fma | F16c => (2, &[Avx], &[Avx2]),
            AvxVnni => (3, &[Avx2], &[]),
            Avx512f => (4, &[Avx2, Fma, F16c], &[]),
            Avx512Vnni => (5, &[Avx512f], &[AvxVnni]),
            Avx512Bf16 => (6, &[Avx512f], &[Avx512Vnni]),
            Avx512Fp16 => (7, &[Avx512f], &[Avx512Bf16]),
            AmxInt8 => (8, &[Avx512f], &[Avx512Fp16, AmxBf16]),
            AmxBf16 => (8, &[Avx512f], &[AmxInt8]),
            Aarch64 => (0, &[], &[Neon]),
            Neon | Rvv | Simd128 => (1, &[], &[]),
            Fp16 => (2, &[Neon], &[]),
            Dotprod => (3, &[Neon], &[Fp16]),
            I8mm => (4, &[Neon], &[Dotprod, Bf16]),
            Bf16 => (4, &[Neon], &[I8mm]),
            Sve => (5, &[Neon, Fp16], &[I8mm]),
            Sve2 => (6, &[Sve], &[]),
            AppleAmx => (7, &[Neon], &[I8mm]),
            Sme => (8, &[Neon], &[Sve2]),
            Sme2 => (9, &[Sme], &[]),
            Vlen256 | Zvfh => (2, &[Rvv], &[]),
            RelaxedSimd => (2, &[Simd128], &[]),
        };
        Relations { level, needs, keeps }
    }
}
