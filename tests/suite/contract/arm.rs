//! What the 32-bit AAPCS has a callee keep.

use std::arch::asm;

use millstone::inventory::{Entry, Job};

/// Runs a job with a mark in each callee-saved register, and checks the marks and the floating-point state.
pub unsafe fn call(entry: Entry<Job>, job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8) {
    /// Of FPSCR: a mode that changes no number, default NaN, and a flag that must stay set, division by zero.
    const STATE: u32 = 1 << 25 | 1 << 1;
    /// All but the comparison's result, and the flags that a product may raise.
    const KEPT: u32 = !0xf000_009d;

    let (changed, state): (u32, u32);
    // SAFETY: the caller vouches for the job. Registers are either saved here or declared lost.
    unsafe {
        asm!(
            "push {{r4-r11}}", "vmrs r4, fpscr", "push {{r4, r5}}", "vpush {{d8-d15}}",
            "mov r4, #{state} & 0xff", "orr r4, r4, #{state} & ~0xff", "vmsr fpscr, r4",
            ".irp n, 8, 9, 10, 11, 12, 13, 14, 15", "add r4, sp, #4 * \\n", "vmov d\\n, r4, r4", ".endr",
            ".irp n, 4, 5, 6, 7, 8, 9, 10, 11", "add r\\n, sp, #4 * \\n", ".endr",
            "blx r12",
            "mov r0, #0",
            ".irp n, 4, 5, 6, 7, 8, 9, 10, 11", "add r1, sp, #4 * \\n", "eor r1, r1, r\\n", "orr r0, r0, r1", ".endr",
            ".irp n, 8, 9, 10, 11, 12, 13, 14, 15",
            "add r1, sp, #4 * \\n", "vmov r2, r3, d\\n", "eor r2, r2, r1", "eor r3, r3, r1", "orr r0, r0, r2", "orr r0, r0, r3",
            ".endr",
            "vmrs r1, fpscr",
            "vpop {{d8-d15}}", "pop {{r4, r5}}", "vmsr fpscr, r4", "pop {{r4-r11}}",
            state = const STATE,
            inlateout("r0") job => changed, inlateout("r1") weights => state, in("r2") activations, in("r3") sums,
            in("r12") entry, clobber_abi("C"),
        );
    }
    assert_eq!(changed, 0, "callee-saved registers changed");
    assert_eq!(state & KEPT, STATE, "the floating-point state changed");
}
