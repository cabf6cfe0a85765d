//! Checks the emulator itself: each instruction family that kernels rely on, against scalar code.
//!
//!     rustc --edition 2024 -O --test scripts/bochs/check.rs -o /tmp/check && scripts/bochs-run /tmp/check

use std::arch::x86_64::*;
use std::array::from_fn;
use std::ffi::{c_int, c_void};
use std::mem::transmute_copy;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

const PAGE: usize = 4096;
const ROUNDS: u32 = 2000;

/// Reinterprets lanes as a vector, or the reverse.
fn cast<A: Copy, B: Copy>(value: A) -> B {
    assert_eq!(size_of::<A>(), size_of::<B>());
    // SAFETY: the sizes match, and this file casts only between types for which any bits are valid.
    unsafe { transmute_copy(&value) }
}

fn noise<const N: usize>(seed: u32) -> [u32; N] {
    from_fn(|i| (seed * 64 + i as u32 + 1).wrapping_mul(0x9e37_79b9).rotate_left(13).wrapping_mul(0x85eb_ca6b))
}

fn floats<const N: usize>(seed: u32) -> [f32; N] {
    noise(seed).map(|bits| bits as i32 as f32 / 1e9)
}

fn dot_u8_i8(sum: u32, x: u32, w: u32) -> u32 {
    let products = (0..4).map(|i| i32::from(x.to_le_bytes()[i]) * i32::from(w.to_le_bytes()[i] as i8));
    sum.wrapping_add_signed(products.sum())
}

/// The end of a readable page that an inaccessible one follows.
fn guard() -> *const f32 {
    unsafe extern "C" {
        fn mmap(at: *mut c_void, len: usize, prot: c_int, flags: c_int, fd: c_int, offset: i64) -> *mut c_void;
        fn mprotect(at: *mut c_void, len: usize, prot: c_int) -> c_int;
    }
    const READ: c_int = 1;
    const PRIVATE_ANONYMOUS: c_int = 0x22;
    // SAFETY: a new mapping aliases nothing, and `mprotect` fails if it was not made.
    unsafe {
        let end = mmap(std::ptr::null_mut(), 2 * PAGE, READ, PRIVATE_ANONYMOUS, -1, 0).wrapping_byte_add(PAGE);
        assert_eq!(mprotect(end, PAGE, 0), 0);
        end.cast()
    }
}

macro_rules! require {
    ($($feature:tt),+) => { $(assert!(is_x86_feature_detected!($feature), "no {}", $feature);)+ };
}

#[test]
fn avx512_multiply_add_is_fused_on_every_thread() {
    require!("avx512f", "avx512bw", "avx512vl", "avx512dq");
    let check = || {
        for seed in 0..ROUNDS {
            let [a, b, c] = from_fn(|i| floats::<16>(3 * seed + i as u32));
            // SAFETY: the feature was detected.
            let got: [f32; 16] = cast(unsafe { _mm512_fmadd_ps(cast(a), cast(b), cast(c)) });
            assert_eq!(got, from_fn(|i| a[i].mul_add(b[i], c[i])));
            std::thread::yield_now();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(check);
        check();
    });
}

#[test]
fn vnni_sums_bytes_in_both_encodings() {
    require!("avx512vnni", "avxvnni");
    for seed in 0..ROUNDS {
        let [sum, x, w] = from_fn(|i| noise::<16>(3 * seed + i as u32));
        let want: [u32; 16] = from_fn(|i| dot_u8_i8(sum[i], x[i], w[i]));
        let low = |lanes| cast::<_, [__m256i; 2]>(lanes)[0];
        // SAFETY: the features were detected.
        let (wide, narrow): ([u32; 16], [u32; 8]) = unsafe {
            let wide = _mm512_dpbusd_epi32(cast(sum), cast(x), cast(w));
            (cast(wide), cast(_mm256_dpbusd_avx_epi32(low(sum), low(x), low(w))))
        };
        assert_eq!(wide, want);
        assert_eq!(narrow, want[..8]);
    }
}

#[test]
fn bf16_adds_the_odd_product_then_the_even() {
    require!("avx512bf16");
    let widen = |half: u16| f32::from_bits(u32::from(half) << 16);
    for seed in 0..ROUNDS {
        let sum = floats::<16>(3 * seed);
        let [a, b] = from_fn(|i| floats::<32>(3 * seed + 1 + i as u32).map(|value| (value.to_bits() >> 16) as u16));
        let step = |i: usize, sum: f32| widen(a[i]).mul_add(widen(b[i]), sum);
        // SAFETY: the feature was detected.
        let got: [f32; 16] = cast(unsafe { _mm512_dpbf16_ps(cast(sum), cast(a), cast(b)) });
        assert_eq!(got, from_fn(|i| step(2 * i, step(2 * i + 1, sum[i]))));
    }
}

/// Loads the lanes of `mask` from an address whose last 13 lanes lie in a guard page.
fn load_across_a_guard(mask: u16) -> [f32; 16] {
    require!("avx512f");
    // SAFETY: the feature was detected; a lane that is not readable ends the process.
    cast(unsafe { _mm512_mask_loadu_ps(cast([1f32; 16]), std::hint::black_box(mask), guard().wrapping_sub(3)) })
}

#[test]
fn masked_off_lanes_do_not_fault() {
    assert_eq!(load_across_a_guard(0b111), from_fn(|i| if i < 3 { 0.0 } else { 1.0 }));
}

#[test]
fn one_lane_too_many_faults() {
    const SIGSEGV: i32 = 11;
    if std::env::var_os("FAULT").is_some() {
        std::hint::black_box(load_across_a_guard(0b1111));
        return;
    }
    let child = Command::new(std::env::current_exe().unwrap()).arg("one_lane_too_many").env("FAULT", "1").output();
    assert_eq!(child.unwrap().status.signal(), Some(SIGSEGV));
}
