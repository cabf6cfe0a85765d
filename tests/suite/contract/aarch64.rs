//! What AAPCS64 has a callee keep, with the additions of Apple's systems and Windows.

use std::arch::asm;

use millstone::inventory::{Entry, Job};
use millstone::isa::Feature;

use crate::support::engine;

/// Runs a job as a caller with much to lose would.
pub unsafe fn call(entry: Entry<Job>, job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8) {
    let cpu = engine().dispatcher().cpu();
    // SAFETY: the caller vouches for the job.
    let run = || unsafe { with_marked_registers(entry, job, weights, activations, sums) };
    // SAFETY: the CPU has SME, with vectors of this length.
    if cpu.isa.contains(Feature::Sme) { unsafe { with_dormant_za(cpu.streaming_bits / 8, run) } } else { run() }
}

unsafe fn with_marked_registers(entry: Entry<Job>, job: &Job, weights: *const u8, rows: *const u8, sums: *mut u8) {
    /// A flag of FPSR that must stay set: input denormal.
    const RAISED: u64 = 1 << 7;
    /// Flags that no product raises, and a change of streaming mode does: saturation, and division by zero.
    const CLEAR: u64 = 1 << 27 | 1 << 1;
    /// A mode of FPCR that changes no number: default NaN.
    const MODE: u64 = 1 << 25;

    let (changed, status, control): (u64, u64, u64);
    // SAFETY: the caller vouches for the job. Registers are either saved here or declared lost.
    unsafe {
        asm!(
            "mrs x5, fpcr", "stp x19, x29, [sp, -32]!", "str x5, [sp, 16]",
            "mov x5, {raised}", "msr fpsr, x5", "mov x5, {mode}", "msr fpcr, x5",
            ".irp n, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29", "add x\\n, sp, \\n", ".endr",
            ".irp n, 8, 9, 10, 11, 12, 13, 14, 15", "add x5, sp, \\n", "fmov d\\n, x5", ".endr",
            "blr x4",
            "mov x0, 0", "mrs x1, fpsr", "mrs x2, fpcr",
            ".irp n, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29",
            "add x5, sp, \\n", "cmp x5, x\\n", "cinc x0, x0, ne",
            ".endr",
            ".irp n, 8, 9, 10, 11, 12, 13, 14, 15",
            "add x5, sp, \\n", "fmov x6, d\\n", "cmp x5, x6", "cinc x0, x0, ne",
            ".endr",
            "ldr x5, [sp, 16]", "msr fpcr, x5", "ldp x19, x29, [sp], 32",
            raised = const RAISED, mode = const MODE,
            inlateout("x0") job => changed, inlateout("x1") weights => status, inlateout("x2") rows => control,
            in("x3") sums, in("x4") entry,
            out("x20") _, out("x21") _, out("x22") _, out("x23") _, out("x24") _, out("x25") _, out("x26") _,
            out("x27") _, out("x28") _, clobber_abi("C"),
        );
    }
    assert_eq!(changed, 0, "callee-saved registers changed");
    assert_eq!((status & (RAISED | CLEAR), control), (RAISED, MODE), "the floating-point state changed");
}

/// What TPIDR2 points to while a caller's ZA is dormant.
#[repr(C, align(16))]
struct LazySave {
    buffer: *mut u8,
    /// In the low 16 bits. The others are reserved, and zero.
    slices: u64,
}

/// Leaves data in ZA during a call. The callee must leave it there, or save it to the buffer and clear TPIDR2.
unsafe fn with_dormant_za(vector_bytes: usize, call: impl FnOnce()) {
    /// Bits of SVCR.
    const STREAMING: u64 = 1;
    const ZA_ON: u64 = 2;

    let marks: Vec<u8> = (0..=250).cycle().take(vector_bytes * vector_bytes).collect();
    let mut kept = vec![0; marks.len()];
    let save = LazySave { buffer: kept.as_mut_ptr(), slices: vector_bytes as u64 };
    let (modes, pending): (u64, usize);
    // SAFETY: both buffers are as large as ZA, which compiled code does not use.
    unsafe {
        asm!(
            ".arch_extension sme", "smstart za",
            "2:", "ldr za[w12, 0], [{from}]", "add {from}, {from}, {bytes}",
            "add x12, x12, 1", "cmp x12, {bytes}", "b.lo 2b",
            "msr tpidr2_el0, {save}",
            from = inout(reg) marks.as_ptr() => _, bytes = in(reg) vector_bytes, save = in(reg) &raw const save,
            inout("x12") 0u64 => _,
        );
        call();
        asm!(
            ".arch_extension sme", "mrs {modes}, svcr", "mrs {pending}, tpidr2_el0",
            "cbz {pending}, 3f", "tbz {modes}, 1, 3f",
            "2:", "str za[w12, 0], [{to}]", "add {to}, {to}, {bytes}", "add x12, x12, 1", "cmp x12, {bytes}", "b.lo 2b",
            "3:", "msr tpidr2_el0, xzr", "smstop za",
            modes = out(reg) modes, pending = out(reg) pending, to = inout(reg) save.buffer => _,
            bytes = in(reg) vector_bytes, inout("x12") 0u64 => _,
        );
    }
    assert_eq!(modes & STREAMING, 0, "streaming mode is still on");
    assert_eq!(pending, if modes & ZA_ON == 0 { 0 } else { (&raw const save).addr() }, "ZA is neither off nor dormant");
    assert!(kept == marks, "the caller's ZA is lost");
}

/// Compiled kernels may use it on Linux, so a mark in it would say nothing there.
#[test]
fn assembly_never_names_the_platform_register() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/arm64/assembly"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let sources: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|kind| kind == "S" || kind == "h")).collect();
    assert!(!sources.is_empty());
    for path in sources {
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text.lines().filter_map(|line| line.split("//").next());
        let mut words = code.flat_map(|line| line.split(|letter: char| !letter.is_ascii_alphanumeric()));
        assert!(!words.any(|word| word == "x18" || word == "w18"), "{}", path.display());
    }
}
