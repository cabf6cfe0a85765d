//! What the RISC-V calling convention has a callee keep, and the rounding modes, which the contract adds.

use std::arch::asm;

use millstone::inventory::{Entry, Job};
use millstone::isa::Feature;

use crate::support::engine;

/// Runs a job with a mark in each callee-saved register, and checks the marks and the floating-point state.
pub unsafe fn call(entry: Entry<Job>, job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8) {
    /// Of fcsr: a mode that is not the default, ties away from zero, and a flag that must stay set, division by zero.
    const FLOAT_STATE: usize = 4 << 5 | 1 << 3;
    /// The flags that a product may raise.
    const RAISED: usize = 0b1_0111;
    /// Of vcsr: a vxrm that rounds to odd, and vxsat.
    const VECTOR_STATE: usize = 3 << 1 | 1;

    let has_vectors = engine().dispatcher().cpu().isa.contains(Feature::Rvv);
    let (changed, float_state, vector_state): (usize, usize, usize);
    // SAFETY: the caller vouches for the job. Registers are either saved here or declared lost, and vcsr is touched
    // only where it exists.
    unsafe {
        asm!(
            ".option push", ".option arch, +v",
            "addi sp, sp, -48", "sd s0, 0(sp)", "sd s1, 8(sp)", "sd a5, 16(sp)", "sd gp, 32(sp)", "sd tp, 40(sp)",
            "li t0, {float_state}", "fscsr t0, t0", "sd t0, 24(sp)",
            "beqz a5, 2f", "csrwi vcsr, {vector_state}", "2:",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11", "addi s\\n, sp, \\n", "fmv.d.x fs\\n, s\\n", ".endr",
            "jalr a4",
            "ld a0, 32(sp)", "xor a0, a0, gp", "ld t0, 40(sp)", "xor t0, t0, tp", "or a0, a0, t0",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11",
            "addi t0, sp, \\n", "fmv.x.d t1, fs\\n", "xor t1, t1, t0", "xor t0, t0, s\\n", "or a0, a0, t0", "or a0, a0, t1",
            ".endr",
            "ld t0, 24(sp)", "fscsr a1, t0",
            "ld a2, 16(sp)", "beqz a2, 3f", "csrrwi a2, vcsr, 0", "3:",
            "ld s0, 0(sp)", "ld s1, 8(sp)", "addi sp, sp, 48",
            ".option pop",
            float_state = const FLOAT_STATE, vector_state = const VECTOR_STATE,
            inlateout("a0") job => changed, inlateout("a1") weights => float_state,
            inlateout("a2") activations => vector_state, in("a3") sums, in("a4") entry, in("a5") usize::from(has_vectors),
            out("s2") _, out("s3") _, out("s4") _, out("s5") _, out("s6") _, out("s7") _, out("s8") _, out("s9") _,
            out("s10") _, out("s11") _, out("fs0") _, out("fs1") _, out("fs2") _, out("fs3") _, out("fs4") _,
            out("fs5") _, out("fs6") _, out("fs7") _, out("fs8") _, out("fs9") _, out("fs10") _, out("fs11") _,
            clobber_abi("C"),
        );
    }
    assert_eq!(changed, 0, "callee-saved registers changed");
    assert_eq!(float_state & !RAISED, FLOAT_STATE, "the floating-point state changed");
    assert!(!has_vectors || vector_state == VECTOR_STATE, "the fixed-point state changed");
}
