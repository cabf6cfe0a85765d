//! A user's crate: millstone must build and be right without optimisation, target flags or a C toolchain.

use millstone::{MatMut, MatRef};

/// Small integers, whose sums are exact in any order.
fn values(len: usize, period: usize) -> Vec<f32> {
    (0..len).map(|i| (i % period) as f32 - 5.0).collect()
}

fn main() -> millstone::Result<()> {
    let (m, k) = (83, 45);
    for n in [1, 3, 67] {
        let (x, w, mut y) = (values(n * k, 11), values(k * m, 13), vec![f32::NAN; n * m]);
        let (a, b) = (MatRef::row_major(&x, n, k)?, MatRef::row_major(&w, k, m)?);
        millstone::matmul(a, b, MatMut::row_major(&mut y, n, m)?)?;
        let want: Vec<f32> = (0..n * m).map(|i| (0..k).map(|p| x[i / m * k + p] * w[p * m + i % m]).sum()).collect();
        assert_eq!(y, want, "{n} tokens");
    }
    println!("downstream is right on {}", std::env::consts::ARCH);
    Ok(())
}
