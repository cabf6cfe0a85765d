//! millstone behind the yardstick's `contender.h`, on the public API alone.

use std::ffi::{CStr, c_char, c_void};
use std::slice;
use std::sync::OnceLock;

use millstone::{Element, Float, MatMut, MatRef, PackedWeights, Plan, Pool, Product, Shape};

/// One product to time: `y[n][m] = x[n][k] * w[m][k]ᵀ`.
#[repr(C)]
struct Case {
    contender: *const c_char,
    kind: *const c_char,
    m: usize,
    k: usize,
    n: usize,
    threads: usize,
    w: *const c_void,
    w_bytes: usize,
    x: *const c_void,
    y: *mut c_void,
}

impl Case {
    fn kind(&self) -> Option<&str> {
        // SAFETY: the driver passes a C string that outlives the case.
        unsafe { CStr::from_ptr(self.kind) }.to_str().ok()
    }

    /// The buffers, as raw slices: the driver rewrites them between calls, so no borrow may outlive one.
    fn buffers<W, X, Y>(&self) -> (*const [W], *const [X], *mut [Y]) {
        (
            std::ptr::slice_from_raw_parts(self.w.cast(), self.w_bytes / size_of::<W>()),
            std::ptr::slice_from_raw_parts(self.x.cast(), self.n * self.k),
            std::ptr::slice_from_raw_parts_mut(self.y.cast(), self.n * self.m),
        )
    }

    fn weights<W>(&self) -> &[W] {
        // SAFETY: the driver has `w_bytes` of the kind's type there, and leaves them alone while a case is prepared.
        unsafe { slice::from_raw_parts(self.w.cast(), self.w_bytes / size_of::<W>()) }
    }

    fn pool(&self) -> Option<&'static Pool> {
        static POOL: OnceLock<Pool> = OnceLock::new();
        (self.threads > 1).then(|| POOL.get_or_init(|| Pool::with_threads(self.threads)))
    }
}

type Job = Box<dyn FnMut()>;

/// Nothing is packed: the weights are `[k][m]`, and may change between calls.
fn unpacked<T: Float>(case: &Case) -> Option<Job> {
    let &Case { m, k, n, .. } = case;
    let plan = Plan::<T>::new(Shape::row_major(n, k), Shape::row_major(k, m), Shape::row_major(n, m)).ok()?;
    let (w, x, y) = case.buffers::<T, T, T>();
    // SAFETY: the driver keeps the buffers alive and apart, and does not touch them during a call.
    let borrow = move || unsafe { (&*w, &*x, &mut *y) };
    Some(match case.pool() {
        None => Box::new(move || {
            let (w, x, y) = borrow();
            plan.run(x, w, y).unwrap();
        }),
        Some(pool) => Box::new(move || {
            let (w, x, y) = borrow();
            Product::new().executor(pool).planned(&plan, x, w, y).unwrap();
        }),
    })
}

fn packed<X: Element, Y: Element>(case: &Case, weights: PackedWeights) -> Job {
    let (&Case { m, k, n, .. }, pool) = (case, case.pool());
    let (_, x, y) = case.buffers::<u8, X, Y>();
    Box::new(move || {
        // SAFETY: the driver keeps the buffers alive and apart, and does not touch them during a call.
        let (x, y) = unsafe { (&*x, &mut *y) };
        let product = Product::<f32>::new();
        let product = if let Some(pool) = pool { product.executor(pool) } else { product };
        product.linear(MatRef::row_major(x, n, k).unwrap(), &weights, MatMut::row_major(y, n, m).unwrap()).unwrap();
    })
}

fn prepare(case: &Case) -> Option<Job> {
    match case.kind()? {
        "sgemm" => unpacked::<f32>(case),
        "dgemm" => unpacked::<f64>(case),
        "f32" => {
            let weights = MatRef::<f32>::row_major(case.weights(), case.m, case.k).ok()?;
            Some(packed::<f32, f32>(case, PackedWeights::new(weights).ok()?))
        }
        _ => None,
    }
}

#[unsafe(no_mangle)]
extern "C" fn yard_prepare(case: &Case) -> Option<Box<Job>> {
    prepare(case).map(Box::new)
}

#[unsafe(no_mangle)]
extern "C" fn yard_run(job: &mut Job) {
    job();
}
