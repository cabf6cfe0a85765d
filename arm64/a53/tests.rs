use super::*;
use crate::dispatch::Dispatcher;
use crate::inventory::{Inventory, Order, Role};

fn is_chosen(core: &str, query: Query) -> bool {
    let dispatcher = Dispatcher::new(Inventory::builtin(), Cpu::named(core).unwrap());
    let choice = dispatcher.choose(&query).unwrap();
    assert!(query.n != Some(1) || choice.kernel.role() == Role::Gemv);
    *choice.kernel == KERNEL
}

#[test]
fn only_its_own_core_gets_it() {
    for Cpu { core, .. } in Cpu::described() {
        assert_eq!(is_chosen(core, Query::new(Format::F32)), core == "cortex-a53", "{core}");
    }
}

#[test]
fn it_takes_only_shapes_that_fill_its_tiles() {
    let packed = Query::stored(SPEC.packing).m(256).k(256);
    assert!((1..=16).filter(|&n| is_chosen("cortex-a53", packed.n(n))).eq([5, 6, 9, 10, 11, 12, 14, 15, 16]));
    assert!(!is_chosen("cortex-a53", packed.m(17)));
    assert!(!is_chosen("cortex-a53", packed.k(3)));
    assert!(!is_chosen("cortex-a53", Query::new(Format::F64)));
}

#[test]
fn unpacked_weights_reach_it_only_where_n_repays_the_extractor() {
    for order in [Order::Rows, Order::Columns] {
        let unpacked = Query::stored(Layout { order, ..SPEC.packing }).m(256).k(256);
        assert_eq!([1, 6, 64].map(|n| is_chosen("cortex-a53", unpacked.n(n))), [false, false, true]);
    }
}

/// Calls the assembly directly, with jobs that the driver never makes. Sanitizers do not see inside it.
#[cfg(all(assembled = "a53_f32", target_os = "linux"))]
mod contract {
    use core::arch::asm;
    use core::ptr::null_mut;

    use itertools::iproduct;

    use super::*;
    use crate::inventory::Job;

    /// A multiple of every page size.
    const SPAN: usize = 64 << 10;

    /// Floats between two guard pages.
    fn guarded() -> &'static mut [f32] {
        // SAFETY: the mapping is new, never unmapped, and its middle is made accessible.
        unsafe {
            let all = libc::mmap(null_mut(), 3 * SPAN, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
            assert_ne!(all, libc::MAP_FAILED);
            assert_eq!(libc::mprotect(all.add(SPAN), SPAN, libc::PROT_READ | libc::PROT_WRITE), 0);
            let floats = core::slice::from_raw_parts_mut(all.add(SPAN).cast(), SPAN / size_of::<f32>());
            floats.iter_mut().zip(1u16..).for_each(|(float, index)| *float = f32::from(index).sin());
            floats
        }
    }

    /// Runs a job with a mark in each register that any platform has the callee keep, and checks the marks.
    unsafe fn call(job: &Job, weights: *const f32, activations: *const f32, sums: *mut f32) {
        let changed: u64;
        // SAFETY: the caller vouches for the job. Registers are either saved here or declared lost.
        unsafe {
            asm!(
                "stp x19, x29, [sp, -16]!",
                ".irp n, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29", "add x\\n, sp, \\n", ".endr",
                ".irp n, 8, 9, 10, 11, 12, 13, 14, 15", "add x5, sp, \\n", "fmov d\\n, x5", ".endr",
                "blr x4",
                "mov x0, 0",
                ".irp n, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29",
                "add x5, sp, \\n", "cmp x5, x\\n", "cinc x0, x0, ne",
                ".endr",
                ".irp n, 8, 9, 10, 11, 12, 13, 14, 15",
                "add x5, sp, \\n", "fmov x6, d\\n", "cmp x5, x6", "cinc x0, x0, ne",
                ".endr",
                "ldp x19, x29, [sp], 16",
                inlateout("x0") job => changed, in("x1") weights, in("x2") activations, in("x3") sums,
                in("x4") assembly::any_tile(SPEC.tile),
                out("x18") _, out("x20") _, out("x21") _, out("x22") _, out("x23") _, out("x24") _, out("x25") _,
                out("x26") _, out("x27") _, out("x28") _, clobber_abi("C"),
            );
        }
        assert_eq!(changed, 0, "callee-saved registers changed");
    }

    #[test]
    fn any_job_keeps_its_bits_bounds_and_registers() {
        let (weights, activations, sums) = (&*guarded(), &*guarded(), guarded());
        let sizes = iproduct!([1, 3, 15, 16, 17, 32, 47], 1..=13, 1..=11);
        for ((features, tokens, depth), accumulate, at_end, backwards) in
            iproduct!(sizes, [false, true], [false, true], [false, true])
        {
            // Where a matrix lies against a guard page: its range, the start of each row, and its stride in bytes.
            let place = |rows: usize, len: usize, gap: usize| {
                let (step, extent) = (len + gap, rows * (len + gap) - gap);
                let low = if at_end { SPAN / size_of::<f32>() - extent } else { 0 };
                let start = move |row: usize| low + step * if backwards { rows - 1 - row } else { row };
                (low..low + extent, start, (step * size_of::<f32>()) as isize * if backwards { -1 } else { 1 })
            };
            let (_, panel, weight_stride) = place(usize::div_ceil(features, 16), 16 * depth, 16);
            let (_, row, activation_stride) = place(tokens, depth, 1);
            let (outputs, sum_row, sum_stride) = place(tokens, features, 3);

            let mut expected = sums[outputs.clone()].to_vec();
            for (token, feature) in iproduct!(0..tokens, 0..features) {
                let weight = |p: usize| weights[panel(feature / 16) + 16 * p + feature % 16];
                let chain = (0..depth).fold(0.0, |sum, p| weight(p).mul_add(activations[row(token) + p], sum));
                let sum = &mut expected[sum_row(token) + feature - outputs.start];
                *sum = if accumulate { *sum + chain } else { chain };
            }

            let job = Job {
                depth,
                features,
                tokens,
                weight_stride,
                activation_stride,
                sum_stride,
                accumulate,
                ..Job::default()
            };
            // SAFETY: `place` has laid out each operand for this job.
            unsafe {
                let sums = sums.as_mut_ptr().add(sum_row(0));
                call(&job, weights.as_ptr().add(panel(0)), activations.as_ptr().add(row(0)), sums);
            }
            assert_eq!(sums[outputs], expected, "{job:?}");
        }
    }
}
