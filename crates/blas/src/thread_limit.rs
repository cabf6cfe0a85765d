//! The most threads that the program, or its environment, lets a product use.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The limit when nothing sets one.
pub const NONE: usize = usize::MAX;

/// 0 until it is known.
static LIMIT: AtomicUsize = AtomicUsize::new(0);

/// 0 restores the default.
pub fn set(threads: usize) {
    LIMIT.store(threads, Relaxed);
}

/// The environment is read at the first need, since programs often set these variables as they start.
pub fn get() -> usize {
    if LIMIT.load(Relaxed) == 0 {
        let _ = LIMIT.compare_exchange(0, from_environment(), Relaxed, Relaxed);
    }
    LIMIT.load(Relaxed).max(1)
}

/// Which BLAS the program was written for is not known, so the limits of all of them are kept.
fn from_environment() -> usize {
    let count = |name| leading_count(&std::env::var(name).ok()?);
    let openmp = count("OMP_NUM_THREADS");
    let limits = [
        count("OPENBLAS_NUM_THREADS")
            .or(count("GOTO_NUM_THREADS"))
            .or(openmp)
            .or(count("OPENBLAS_DEFAULT_NUM_THREADS")),
        mkl_domain("BLAS").or(mkl_domain("ALL")).or(count("MKL_NUM_THREADS")),
        count("BLIS_NUM_THREADS").or(count("BLIS_NT")),
        count("VECLIB_MAXIMUM_THREADS"),
        count("OMP_THREAD_LIMIT"),
        openmp,
    ];
    count("MILLSTONE_NUM_THREADS").or(limits.into_iter().flatten().min()).unwrap_or(NONE)
}

/// A domain's count in a list such as `MKL_DOMAIN_ALL=4, MKL_DOMAIN_BLAS=1`.
fn mkl_domain(domain: &str) -> Option<usize> {
    let list = std::env::var("MKL_DOMAIN_NUM_THREADS").ok()?;
    let (_, rest) = list.split_once(&format!("_{domain}"))?;
    leading_count(rest.trim_start_matches([' ', '=', ',', ';', ':']))
}

/// The number that the text starts with, unless that is 0. OpenMP's lists, such as `4,2`, start with the outer level.
fn leading_count(text: &str) -> Option<usize> {
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || "\"'+".contains(c));
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok().filter(|&count| count > 0)
}
