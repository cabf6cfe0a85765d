//! Back ends: other code that computes whole products, such as a system BLAS or a GPU.
//!
//! An [engine](crate::Engine::with_backend) offers its back ends each [`matmul`](crate::Product::matmul), batch,
//! [`Plan`](crate::Plan) and [`linear`](crate::Product::linear) whose activations and output are floats. Grouped products
//! and convolutions are not offered. A back end brings its own threads and its own order of summation, so the promise
//! of the same bits does not reach it.
//!
//! ```
//! use std::sync::Arc;
//!
//! use millstone::backend::{Backend, ProductSpec, WholeProduct};
//! use millstone::inventory::Kernel;
//! use millstone::{DataType, Engine, Format, MatMut, MatRef, Product, Result};
//!
//! /// Takes plain products of unpacked `f32`s.
//! #[derive(Debug)]
//! struct Naive;
//!
//! static NAIVE: Kernel = Kernel::stand_in("naive_sgemm", Format::F32);
//!
//! impl Backend for Naive {
//!     fn name(&self) -> &'static str {
//!         "naive"
//!     }
//!
//!     fn applies(&self, product: &ProductSpec) -> std::result::Result<&'static Kernel, &'static str> {
//!         let is_plain = product.steps == 0 && product.query.store == DataType::F32;
//!         if is_plain && product.weights.is_some() { Ok(&NAIVE) } else { Err("takes plain unpacked f32") }
//!     }
//!
//!     fn run(&self, product: &mut WholeProduct<'_>) -> Result<()> {
//!         let (alpha, beta) = (product.alpha() as f32, product.beta() as f32);
//!         for item in 0..product.spec().items {
//!             let (x, w) = (product.activations::<f32>(item)?, product.weights::<f32>(item)?);
//!             let mut y = product.output::<f32>(item)?;
//!             for token in 0..x.shape().rows {
//!                 for feature in 0..w.shape().rows {
//!                     let sum: f32 = (0..x.shape().cols).map(|p| x[(token, p)] * w[(feature, p)]).sum();
//!                     let old = if beta == 0.0 { 0.0 } else { beta * y[(token, feature)] };
//!                     y[(token, feature)] = alpha * sum + old;
//!                 }
//!             }
//!         }
//!         Ok(())
//!     }
//! }
//!
//! let engine = Engine::native()?.with_backend(Arc::new(Naive))?;
//! let (a, mut c) = (MatRef::row_major(&[1.0f32, 2.0, 3.0, 4.0], 2, 2)?, [0.0; 4]);
//! Product::new().engine(&engine).matmul(a, a, MatMut::row_major(&mut c, 2, 2)?)?;
//! assert_eq!(c, [7.0, 10.0, 15.0, 22.0]);
//! # Ok::<(), millstone::Error>(())
//! ```

mod product;
mod system_blas;

use core::fmt::Debug;
use core::panic::RefUnwindSafe;

pub use self::product::{PackedBytes, ProductSpec, WholeProduct};
pub(crate) use self::product::{Parts, Steps};
pub use self::system_blas::SystemBlas;
use crate::inventory::Kernel;
use crate::types::Result;

/// Code that computes whole products, with their weights and epilogues. It sits above all tiers and algorithms.
pub trait Backend: Debug + Send + Sync + RefUnwindSafe {
    /// What plans call it, as their algorithm and as their [tier](crate::dispatch::Choice::tier). An engine has one back
    /// end of each name.
    fn name(&self) -> &'static str;

    /// The multiply-adds under which it takes no product. It is not asked about those, which spares the smallest a call.
    fn least_size(&self) -> usize {
        0
    }

    /// A [stand-in](Kernel::stand_in) for the code that it would run, or why it declines.
    ///
    /// It is asked at each call, so a back end that has lost its device can start to decline. It is never asked about a
    /// product that is empty, or whose alpha is 0.
    fn applies(&self, product: &ProductSpec) -> core::result::Result<&'static Kernel, &'static str>;

    /// Computes a product that it has just accepted. An error, such as [`Error::Backend`](crate::Error::Backend), goes
    /// to the caller.
    fn run(&self, product: &mut WholeProduct<'_>) -> Result<()>;
}
