//! A thread's floating-point environment: its exception flags, traps and rounding mode.

use std::hint::black_box;

pub use self::registers::{DIVIDE, INVALID, OVERFLOW};

/// The bits of the status and control registers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FloatEnvironment(u64);

impl FloatEnvironment {
    pub fn get() -> Self {
        Self(registers::read())
    }

    /// Makes `new` the calling thread's environment in place of this one. A flag that is set this way does not trap.
    pub fn replace_with(self, new: Self) {
        // Writing costs several times what reading does.
        if new != self {
            registers::write(new.0);
        }
    }

    pub fn flags(self) -> u64 {
        self.0 & registers::ALL_FLAGS
    }

    pub fn with_flags(self, flags: u64) -> Self {
        Self(self.0 | flags)
    }

    /// With these flags clear, and their traps off.
    pub fn holding(self, flags: u64) -> Self {
        Self(registers::without_traps(self.0, flags) & !flags)
    }
}

// Both raise their exception by arithmetic, so that it traps if the program asked for that.

pub fn raise_invalid() {
    black_box(black_box(0.0f32) * black_box(f32::INFINITY));
}

pub fn raise_overflow() {
    black_box(black_box(f32::MAX) * black_box(f32::MAX));
}

/// MXCSR.
#[cfg(all(any(target_arch = "x86_64", target_arch = "x86"), target_feature = "sse2"))]
mod registers {
    pub const INVALID: u64 = 1;
    pub const DIVIDE: u64 = 1 << 2;
    pub const OVERFLOW: u64 = 1 << 3;
    pub const ALL_FLAGS: u64 = 0x3f;

    pub fn without_traps(bits: u64, flags: u64) -> u64 {
        bits | flags << 7
    }

    pub fn read() -> u64 {
        let mut bits = 0u32;
        // SAFETY: it writes only those four bytes.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack)) };
        bits.into()
    }

    pub fn write(bits: u64) {
        // SAFETY: the bits are ones that the program had set, but for flags and traps.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &(bits as u32), options(nostack)) };
    }
}

/// FPSR, and above it FPCR.
#[cfg(target_arch = "aarch64")]
mod registers {
    pub const INVALID: u64 = 1;
    pub const DIVIDE: u64 = 1 << 1;
    pub const OVERFLOW: u64 = 1 << 2;
    pub const ALL_FLAGS: u64 = 0x9f;

    pub fn without_traps(bits: u64, flags: u64) -> u64 {
        bits & !(flags << (32 + 8))
    }

    pub fn read() -> u64 {
        let (status, control): (u64, u64);
        // SAFETY: it only reads registers.
        unsafe { std::arch::asm!("mrs {}, fpsr", "mrs {}, fpcr", out(reg) status, out(reg) control, options(nostack)) };
        control << 32 | status
    }

    pub fn write(bits: u64) {
        let (status, control) = (bits & u64::from(u32::MAX), bits >> 32);
        // SAFETY: the bits are ones that the program had set, but for flags and traps.
        unsafe { std::arch::asm!("msr fpsr, {}", "msr fpcr, {}", in(reg) status, in(reg) control, options(nostack)) };
    }
}

/// FPSCR.
#[cfg(all(target_arch = "arm", target_abi = "eabihf"))]
mod registers {
    pub const INVALID: u64 = 1;
    pub const DIVIDE: u64 = 1 << 1;
    pub const OVERFLOW: u64 = 1 << 2;
    pub const ALL_FLAGS: u64 = 0x9f;

    pub fn without_traps(bits: u64, flags: u64) -> u64 {
        bits & !(flags << 8)
    }

    pub fn read() -> u64 {
        let bits: u32;
        // SAFETY: it only reads a register.
        unsafe { std::arch::asm!("vmrs {}, fpscr", out(reg) bits, options(nostack)) };
        // The top four hold the result of the latest comparison.
        (bits << 4 >> 4).into()
    }

    pub fn write(bits: u64) {
        // SAFETY: the bits are ones that the program had set, but for flags and traps.
        unsafe { std::arch::asm!("vmsr fpscr, {}", in(reg) bits as u32, options(nostack)) };
    }
}

/// FCSR. RISC-V has no traps.
#[cfg(target_arch = "riscv64")]
mod registers {
    pub const INVALID: u64 = 1 << 4;
    pub const DIVIDE: u64 = 1 << 3;
    pub const OVERFLOW: u64 = 1 << 2;
    pub const ALL_FLAGS: u64 = 0x1f;

    pub fn without_traps(bits: u64, _flags: u64) -> u64 {
        bits
    }

    pub fn read() -> u64 {
        let bits;
        // SAFETY: it only reads a register.
        unsafe { std::arch::asm!("csrr {}, fcsr", out(reg) bits, options(nostack)) };
        bits
    }

    pub fn write(bits: u64) {
        // SAFETY: the bits are ones that the program had set, but for flags.
        unsafe { std::arch::asm!("csrw fcsr, {}", in(reg) bits, options(nostack)) };
    }
}

/// Elsewhere no flag is seen, so all are left as the kernels raise them.
#[cfg(not(any(
    all(any(target_arch = "x86_64", target_arch = "x86"), target_feature = "sse2"),
    target_arch = "aarch64",
    all(target_arch = "arm", target_abi = "eabihf"),
    target_arch = "riscv64",
)))]
mod registers {
    pub const INVALID: u64 = 1;
    pub const DIVIDE: u64 = 1 << 1;
    pub const OVERFLOW: u64 = 1 << 2;
    pub const ALL_FLAGS: u64 = INVALID | DIVIDE | OVERFLOW;

    pub fn without_traps(bits: u64, _flags: u64) -> u64 {
        bits
    }

    pub fn read() -> u64 {
        0
    }

    pub fn write(_bits: u64) {}
}
