//! millstone behind the yardstick's `contender.h` and the operator benchmark's `operator.h`, on the public API alone.

mod case;
mod operators;

use std::sync::OnceLock;

use millstone::{Element, Float, Format, MatMut, MatRef, PackedWeights, Plan, Pool, Precision, Product, Result, Shape};

use self::case::Case;

/// What is made before the timing starts.
enum Weights {
    /// Nothing is packed: the weights may change between calls.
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
        let (x, y) = (shape(n, k, case.x_strides), shape(n, m, case.y_strides));
        let w = shape(m, k, case.w_strides).transposed();
        let weights = match case.kind() {
            "sgemm" => Plan::new(x, w, y).map(Weights::Sgemm),
            "dgemm" => Plan::new(x, w, y).map(Weights::Dgemm),
            kind => PackedWeights::from_bytes(kind.parse().ok()?, case.w(), m, k).map(Weights::Packed),
        };
        let precision = if case.contender() == "exact" { Precision::Exact } else { Precision::Fast };
        Some(Self { pool: pool(case.threads), precision, weights: weights.ok()?, case })
    }

    #[inline]
    fn run(&self) {
        match (&self.weights, self.pool) {
            (Weights::Sgemm(plan), None) => run_plan(plan, &self.case),
            (Weights::Dgemm(plan), None) => run_plan(plan, &self.case),
            _ => self.run_product(),
        }
    }

    #[inline(never)]
    fn run_product(&self) {
        let (case, pool) = (&self.case, self.pool);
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
fn run_plan<T: Float>(plan: &Plan<T>, case: &Case) {
    plan.run(case.x(), case.w(), case.y()).expect("the yardstick's cases are valid");
}

#[inline]
fn shape(rows: usize, cols: usize, [row, col]: [usize; 2]) -> Shape {
    Shape { rows, cols, row_stride: row.cast_signed(), col_stride: col.cast_signed() }
}

/// One pool for all the copies of a cold case.
fn pool(threads: usize) -> Option<&'static Pool> {
    static POOL: OnceLock<Pool> = OnceLock::new();
    (threads > 1).then(|| POOL.get_or_init(|| Pool::with_threads(threads)))
}

fn product<T: Float>(pool: Option<&Pool>) -> Product<'_, T> {
    pool.map_or_else(Product::new, |pool| Product::new().executor(pool))
}

fn planned<T: Float>(product: Product<'_, T>, plan: &Plan<T>, case: &Case) -> Result<()> {
    product.planned(plan, case.x(), case.w(), case.y())
}

fn linear<X: Element, Y: Element<Epilogue = f32>>(
    product: Product<'_>,
    weights: &PackedWeights,
    case: &Case,
) -> Result<()> {
    let Case { m, k, n, .. } = *case;
    let x = MatRef::new(case.x::<X>(), shape(n, k, case.x_strides))?;
    product.linear(x, weights, MatMut::row_major(case.y::<Y>(), n, m)?)
}

#[unsafe(no_mangle)]
extern "C" fn yard_prepare(case: &Case) -> Option<Box<Prepared>> {
    Prepared::new(*case).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn yard_run(prepared: &Prepared) {
    prepared.run();
}
