//! millstone's products behind the BLAS and CBLAS interfaces, with 32-bit integers. `docs/blas.md` says how to use them.
//!
//! Each function is unsafe as its C original is: its pointers must be valid for its sizes, and its output may share no
//! element with an input.

#![allow(clippy::missing_safety_doc, clippy::too_many_arguments, reason = "BLAS defines the arguments and their rules")]

mod arguments;
mod compute;
mod exceptions;
mod fenv;
mod thread_limit;
mod threads;
mod xerbla;

use std::ffi::{c_char, c_int};

use millstone::bf16;

use self::arguments::{Batch, Gemm, Gemv, Order, Transpose};
use self::xerbla::Routine;

/// Sets the most threads that a product may use. Under 1 restores the default.
#[unsafe(no_mangle)]
pub extern "C" fn millstone_blas_set_num_threads(threads: c_int) {
    thread_limit::set(usize::try_from(threads).unwrap_or(0));
}

macro_rules! cblas_gemm {
    ($name:ident, $batched:ident, $fortran:literal: $input:ty => $output:ty) => {
        /// `C = alpha op(A) op(B) + beta C`.
        #[unsafe(no_mangle)]
        #[rustfmt::skip]
        pub unsafe extern "C" fn $name(
            order: c_int, trans_a: c_int, trans_b: c_int, m: c_int, n: c_int, k: c_int,
            alpha: $output, a: *const $input, lda: c_int, b: *const $input, ldb: c_int,
            beta: $output, c: *mut $output, ldc: c_int,
        ) {
            match Gemm::new(Order::of(order), [Transpose::of(trans_a), Transpose::of(trans_b)], [m, n, k], [lda, ldb, ldc]) {
                // SAFETY: the caller keeps the BLAS contract.
                Ok(gemm) => unsafe { compute::Input::gemm(gemm, [a, b], c, [alpha, beta]) },
                Err(position) => Routine::new(stringify!($name), $fortran).refuse_c(position),
            }
        }

        /// The same for `items` products, each of whose matrices lies a stride after the one before.
        #[unsafe(no_mangle)]
        #[rustfmt::skip]
        pub unsafe extern "C" fn $batched(
            order: c_int, trans_a: c_int, trans_b: c_int, m: c_int, n: c_int, k: c_int,
            alpha: $output, a: *const $input, lda: c_int, stride_a: c_int, b: *const $input, ldb: c_int, stride_b: c_int,
            beta: $output, c: *mut $output, ldc: c_int, stride_c: c_int, items: c_int,
        ) {
            let gemm = Gemm::new(Order::of(order), [Transpose::of(trans_a), Transpose::of(trans_b)], [m, n, k], [lda, ldb, ldc]);
            match Batch::new(gemm, [stride_a, stride_b, stride_c], items) {
                // SAFETY: the caller keeps the BLAS contract.
                Ok(batch) => unsafe { compute::Input::batch(batch, [a, b], c, [alpha, beta]) },
                Err(position) => Routine::new(stringify!($batched), $fortran).refuse_c(position),
            }
        }
    };
}
cblas_gemm!(cblas_sgemm, cblas_sgemm_batch_strided, "SGEMM ": f32 => f32);
cblas_gemm!(cblas_dgemm, cblas_dgemm_batch_strided, "DGEMM ": f64 => f64);
cblas_gemm!(cblas_sbgemm, cblas_sbgemm_batch_strided, "SBGEMM": bf16 => f32);

macro_rules! real_routines {
    ($cblas_gemv:ident, $gemv:ident $gemv_name:literal, $gemm:ident $gemm_name:literal: $real:ty) => {
        /// `y = alpha op(A) x + beta y`.
        #[unsafe(no_mangle)]
        #[rustfmt::skip]
        pub unsafe extern "C" fn $cblas_gemv(
            order: c_int, trans: c_int, m: c_int, n: c_int,
            alpha: $real, a: *const $real, lda: c_int, x: *const $real, inc_x: c_int,
            beta: $real, y: *mut $real, inc_y: c_int,
        ) {
            match Gemv::new(Order::of(order), Transpose::of(trans), [m, n], lda, [inc_x, inc_y]) {
                // SAFETY: the caller keeps the BLAS contract.
                Ok(gemv) => unsafe { compute::gemv(gemv, [a, x], y, [alpha, beta]) },
                Err(position) => Routine::new(stringify!($cblas_gemv), $gemv_name).refuse_c(position),
            }
        }

        /// Fortran's `y = alpha op(A) x + beta y`.
        #[unsafe(no_mangle)]
        #[rustfmt::skip]
        pub unsafe extern "C" fn $gemv(
            trans: &c_char, m: &c_int, n: &c_int,
            alpha: &$real, a: *const $real, lda: &c_int, x: *const $real, inc_x: &c_int,
            beta: &$real, y: *mut $real, inc_y: &c_int,
        ) {
            match Gemv::new(Some(Order::ColumnMajor), Transpose::of_letter(*trans), [*m, *n], *lda, [*inc_x, *inc_y]) {
                // SAFETY: the caller keeps the BLAS contract.
                Ok(gemv) => unsafe { compute::gemv(gemv, [a, x], y, [*alpha, *beta]) },
                Err(position) => xerbla::refuse_fortran($gemv_name, position),
            }
        }

        /// Fortran's `C = alpha op(A) op(B) + beta C`.
        #[unsafe(no_mangle)]
        #[rustfmt::skip]
        pub unsafe extern "C" fn $gemm(
            trans_a: &c_char, trans_b: &c_char, m: &c_int, n: &c_int, k: &c_int,
            alpha: &$real, a: *const $real, lda: &c_int, b: *const $real, ldb: &c_int,
            beta: &$real, c: *mut $real, ldc: &c_int,
        ) {
            let transposes = [Transpose::of_letter(*trans_a), Transpose::of_letter(*trans_b)];
            match Gemm::new(Some(Order::ColumnMajor), transposes, [*m, *n, *k], [*lda, *ldb, *ldc]) {
                // SAFETY: the caller keeps the BLAS contract.
                Ok(gemm) => unsafe { compute::Input::gemm(gemm, [a, b], c, [*alpha, *beta]) },
                Err(position) => xerbla::refuse_fortran($gemm_name, position),
            }
        }
    };
}
real_routines!(cblas_sgemv, sgemv_ "SGEMV ", sgemm_ "SGEMM ": f32);
real_routines!(cblas_dgemv, dgemv_ "DGEMV ", dgemm_ "DGEMM ": f64);
