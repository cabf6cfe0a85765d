//! millstone behind the yardstick's `contender.h` and the operator benchmark's `operator.h`, on the public API alone.

mod case;
mod operators;

use std::sync::OnceLock;

use millstone::{Element, Float, Format, MatMut, MatRef, PackedWeights, Plan, Pool, Precision, Product, Result, Shape};

use self::case::Case;

/// What is made before the timing starts.
enum Weights {
    /// Nothing is packed: the weights are `[k][m]`, and may change between calls.
    Sgemm(Plan<f32>),
    Dgemm(Plan<f64>),
    Packed(PackedWeights),
}

struct Prepared {
    case: Case,
    weights: Weights,
    precision: Precision,
    pool: Option<&'static Pool>,
}

impl Prepared {
    fn new(case: Case) -> Option<Self> {
        let Case { m, k, n, .. } = case;
        let (x, w, y) = (Shape::row_major(n, k), Shape::row_major(k, m), Shape::row_major(n, m));
        let weights = match case.kind()? {
            "sgemm" => Plan::new(x, w, y).map(Weights::Sgemm),
            "dgemm" => Plan::new(x, w, y).map(Weights::Dgemm),
            kind => PackedWeights::from_bytes(kind.parse().ok()?, case.w(), m, k).map(Weights::Packed),
        };
        let precision = if case.is_exact() { Precision::Exact } else { Precision::Fast };
        Some(Self { pool: pool(case.threads), precision, weights: weights.ok()?, case })
    }

    #[inline]
    fn run(&mut self) {
        match (&self.weights, self.pool) {
            (Weights::Sgemm(plan), None) => run_plan(plan, &mut self.case),
            (Weights::Dgemm(plan), None) => run_plan(plan, &mut self.case),
            _ => self.run_product(),
        }
    }

    #[inline(never)]
    fn run_product(&mut self) {
        let (case, pool) = (&mut self.case, self.pool);
        let done = match &self.weights {
            Weights::Sgemm(plan) => planned(product(pool), plan, case),
            Weights::Dgemm(plan) => planned(product(pool), plan, case),
            Weights::Packed(weights) if weights.layout().format == Format::I8 => {
                linear::<u8, i32>(product(pool), weights, case)
            }
            // The yardstick lets `bf16` and the block formats round activations, and the rest never do.
            Weights::Packed(weights) => linear::<f32, f32>(product(pool).precision(self.precision), weights, case),
        };
        done.expect("the yardstick's cases are valid");
    }
}

#[inline]
fn run_plan<T: Float>(plan: &Plan<T>, case: &mut Case) {
    let (w, x, y) = case.buffers();
    plan.run(x, w, y).expect("the yardstick's cases are valid");
}

/// One pool for all the copies of a cold case.
fn pool(threads: usize) -> Option<&'static Pool> {
    static POOL: OnceLock<Pool> = OnceLock::new();
    (threads > 1).then(|| POOL.get_or_init(|| Pool::with_threads(threads)))
}

fn product<T: Float>(pool: Option<&Pool>) -> Product<'_, T> {
    pool.map_or_else(Product::new, |pool| Product::new().executor(pool))
}

fn planned<T: Float>(product: Product<'_, T>, plan: &Plan<T>, case: &mut Case) -> Result<()> {
    let (w, x, y) = case.buffers();
    product.planned(plan, x, w, y)
}

fn linear<X: Element, Y: Element<Epilogue = f32>>(
    product: Product<'_>,
    weights: &PackedWeights,
    case: &mut Case,
) -> Result<()> {
    let Case { m, k, n, .. } = *case;
    let (_, x, y) = case.buffers::<u8, X, Y>();
    product.linear(MatRef::row_major(x, n, k)?, weights, MatMut::row_major(y, n, m)?)
}

#[unsafe(no_mangle)]
extern "C" fn yard_prepare(case: &Case) -> Option<Box<Prepared>> {
    Prepared::new(*case).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn yard_run(prepared: &mut Prepared) {
    prepared.run();
}
