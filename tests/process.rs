//! Tests of the whole process: its environment, its limits and its allocator. They run in turn on the main thread.

#[path = "process/convolution.rs"]
mod convolution;
#[cfg(target_os = "linux")]
#[path = "process/forks.rs"]
mod forks;
#[path = "process/transformer.rs"]
mod transformer;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use millstone::isa::{Host, OVERRIDE_VARIABLE, UNPROVEN_VARIABLE};
use millstone::selftest::Sample;
use millstone::{
    Element, Engine, Error, Executor, Format, MatMut, MatRef, Operand, PackedWeights, Plan, Pool, Precision, Product,
    Quantization, Scratch, Shape, Step, f16,
};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes every call to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        LIVE_BYTES.fetch_add(layout.size(), SeqCst);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), SeqCst);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(SeqCst);
    work();
    ALLOCATIONS.load(SeqCst) - before
}

fn main() {
    macro_rules! run {
        ($($(#[$attribute:meta])* $test:path),*) => {$($(#[$attribute])* {
            $test();
            println!("test {} ... ok", stringify!($test));
        })*};
    }
    // The first ones need a process that has never had another thread.
    run!(
        only_its_own_variable_admits_unproven_rows,
        the_variable_narrows_the_host_and_its_errors_reach_the_first_call,
        #[cfg(target_os = "linux")]
        limits::a_pool_copes_with_threads_that_cannot_start,
        #[cfg(target_os = "linux")]
        limits::a_pool_keeps_to_an_affinity_of_one_cpu,
        warmed_up_calls_do_not_allocate,
        preallocated_scratch_never_allocates,
        live_memory_stays_within_the_bound,
        warmed_up_narrow_calls_do_not_allocate,
        transformer::a_warmed_up_layer_does_not_allocate,
        transformer::warmed_up_recurrences_do_not_allocate,
        warmed_up_routines_do_not_allocate,
        convolution::warmed_up_layers_do_not_allocate,
        narrow_scratch_stays_within_the_bound
    );
    // qemu can deadlock when a program with threads forks, so CI passes `--skip forks::` there.
    #[cfg(target_os = "linux")]
    if Vec::from_iter(std::env::args()).windows(2).any(|pair| pair == ["--skip", "forks::"]) {
        println!("SKIPPED pools in the child of a fork: left out by --skip");
    } else {
        run!(
            forks::a_child_and_a_grandchild_use_drop_and_replace_a_pool,
            forks::a_child_uses_a_pool_that_was_in_the_middle_of_a_call,
            forks::a_child_uses_a_pool_that_has_only_just_started,
            forks::a_child_pins_its_workers_if_its_parent_did
        );
    }
}

/// Never the native one, which the first test leaves in error.
fn engine() -> Engine {
    Engine::new(Host::detect()).unwrap()
}

/// A pool whose workers have all started, which allocates.
fn started_pool() -> Pool {
    let pool = Pool::with_threads(4);
    meet_on(&pool, &|| ());
    pool
}

/// Calls `work` on each of a pool's threads, once all of them have arrived.
fn meet_on(pool: &Pool, work: &(dyn Fn() + Sync)) {
    let arrived = AtomicUsize::new(0);
    pool.run(pool.threads(), &|_| {
        arrived.fetch_add(1, SeqCst);
        while arrived.load(SeqCst) < pool.threads() {
            std::thread::yield_now();
        }
        work();
    });
}

/// Products of ones by every algorithm, with all their memory allocated beforehand.
struct Layer {
    engine: Engine,
    sizes: (usize, usize, usize),
    ones: Vec<f32>,
    output: Vec<f32>,
    packed: PackedWeights,
    plan: Plan<f32>,
}

impl Layer {
    fn new(engine: &Engine, m: usize, k: usize, n: usize) -> Self {
        let ones = vec![1.0; (2 * m * k).max(n * k).max(m)];
        let packed = PackedWeights::for_engine(engine, MatRef::row_major(&ones, m, k).unwrap()).unwrap();
        let plan = Plan::for_engine(engine, Shape::row_major(n, k), Shape::row_major(k, m), Shape::row_major(n, m));
        Self { engine: engine.clone(), sizes: (m, k, n), ones, output: vec![0.0; m * n], packed, plan: plan.unwrap() }
    }

    fn run(&mut self, pool: Option<&Pool>, mut scratch: Option<&mut Scratch>) {
        let Self { engine, sizes, ones, output, packed, plan } = self;
        let (m, k, n) = *sizes;
        let steps = [Step::Add(Operand::PerColumn(&ones[..m])), Step::Relu];
        macro_rules! product {
            () => {{
                let product = Product::new().engine(engine);
                let product = if let Some(pool) = pool { product.executor(pool) } else { product };
                if let Some(scratch) = scratch.as_deref_mut() { product.scratch(scratch) } else { product }
            }};
        }
        product!().planned(plan, ones, ones, output).unwrap();
        let (x, mut y) = (MatRef::row_major(ones, n, k).unwrap(), MatMut::row_major(output, n, m).unwrap());
        product!().beta(1.0).epilogue(&steps).linear(x, packed, y.reborrow()).unwrap();
        // Extracts the weights, and stages both the activations and the sums.
        let (x, w) = (MatRef::col_major(ones, n, k), MatRef::new(ones, Shape::strided(k, m, 2, 2 * k as isize)));
        product!().beta(1.0).matmul(x.unwrap(), w.unwrap(), y).unwrap();
        assert!(output.iter().all(|&value| value == (3 * k + 1) as f32));
    }
}

fn layers() -> [Layer; 5] {
    let engine = engine();
    [(10, 10, 10), (600, 1100, 1), (3, 70, 9), (130, 1100, 14), (20, 0, 5)]
        .map(|(m, k, n)| Layer::new(&engine, m, k, n))
}

fn warmed_up_routines_do_not_allocate() {
    let (engine, pool) = (engine(), started_pool());
    let (mut halves, mut bytes) = (vec![f16::ONE; 300 * 400], vec![0u8; 300 * 400]);
    let mut run = || {
        let routines = || millstone::Routines::new().engine(&engine).executor(&pool);
        routines().map(&[Step::Gelu, Step::Exp], &mut halves).unwrap();
        routines().softmax(MatMut::col_major(&mut halves, 300, 400).unwrap()).unwrap();
        routines().quantize_dynamic((&halves, &mut bytes)).unwrap();
    };
    run();
    assert_eq!(allocations_in(run), 0);
}

fn only_its_own_variable_admits_unproven_rows() {
    let admits = |value: &str, features: &str| {
        // SAFETY: the process has no other thread.
        unsafe {
            std::env::set_var(UNPROVEN_VARIABLE, value);
            std::env::set_var(OVERRIDE_VARIABLE, features);
        }
        Host::from_env().and_then(Engine::new).map(|engine| engine.dispatcher().admits_unproven())
    };
    assert_eq!([admits("1", ""), admits(" 'True' ", "=generic")], [Ok(true), Ok(true)]);
    assert!(admits("amx", "").unwrap_err().to_string().contains(UNPROVEN_VARIABLE));
    assert_eq!([admits("0", ""), admits("", &Host::detect().cpu().isa.to_string())], [Ok(false), Ok(false)]);
}

fn the_variable_narrows_the_host_and_its_errors_reach_the_first_call() {
    // SAFETY: the process has no other thread.
    let set = |list| unsafe { std::env::set_var(OVERRIDE_VARIABLE, list) };
    set("");
    assert_eq!(Host::from_env(), Ok(Host::detect()));
    set("=generic");
    let engine = Engine::new(Host::from_env().unwrap()).unwrap();
    assert!(engine.dispatcher().runnable().all(|kernel| kernel.needs.is_empty()));

    set("-avx521f");
    let (one, mut c) = (MatRef::row_major(&[1.0f32], 1, 1).unwrap(), [7.0]);
    let error = millstone::matmul(one, one, MatMut::row_major(&mut c, 1, 1).unwrap()).unwrap_err();
    assert!(matches!(error, Error::UnknownName { nearest: Some("avx512f"), .. }), "{error}");
    assert_eq!((Engine::native().unwrap_err(), c), (error, [7.0]));
}

fn warmed_up_calls_do_not_allocate() {
    let (pool, mut layers) = (started_pool(), layers());
    for pool in [None, Some(&pool)] {
        let mut run_all = || layers.iter_mut().for_each(|layer| layer.run(pool, None));
        run_all();
        assert_eq!(allocations_in(run_all), 0);
    }
    let Layer { plan, ones, output, .. } = &mut layers[0];
    assert_eq!(allocations_in(|| plan.run(ones, ones, output).unwrap()), 0);
    assert_eq!(output[..], [10.0; 100]);
}

fn preallocated_scratch_never_allocates() {
    let pool = started_pool();
    let mut scratch = Scratch::preallocated(pool.threads()).unwrap();
    for mut layer in layers() {
        assert_eq!(allocations_in(|| layer.run(Some(&pool), Some(&mut scratch))), 0);
        assert!(allocations_in(|| layer.run(None, Some(&mut Scratch::new()))) > 0, "the counter is blind");
    }
}

fn live_memory_stays_within_the_bound() {
    /// For remembered schedules.
    const BOOKKEEPING: usize = 64 << 10;
    let (engine, mut scratch, before) = (engine(), Scratch::new(), LIVE_BYTES.load(SeqCst));
    // The weights, then the activations, are larger than the bound, and both pass through scratch.
    let long = Scratch::MAX_BYTES_PER_THREAD / size_of::<f32>() / 1100 + 1;
    let large = [(long, 1100, 2), (5, 1100, long)];
    for (m, k, n) in large.into_iter().chain((0..1000).map(|index| (1 + index % 41, 1 + index % 23, 1 + index % 17))) {
        Layer::new(&engine, m, k, n).run(None, Some(&mut scratch));
        assert!((1..=Scratch::MAX_BYTES_PER_THREAD).contains(&scratch.bytes()), "{scratch:?}");
        assert!(LIVE_BYTES.load(SeqCst) <= before + scratch.bytes() + BOOKKEEPING);
    }
    drop(scratch);
    assert!(LIVE_BYTES.load(SeqCst) <= before);
}

/// A product whose tokens all repeat one row.
fn linear<X: Element, Y: Element<Epilogue = f32>>(product: Product, row: &[X], weights: &PackedWeights, y: &mut [Y]) {
    let (m, k) = (weights.features(), weights.depth());
    let (n, x) = (y.len() / m, MatRef::new(row, Shape::strided(y.len() / m, k, 0, 1)).unwrap());
    product.linear(x, weights, MatMut::row_major(y, n, m).unwrap()).unwrap();
}

fn warmed_up_narrow_calls_do_not_allocate() {
    const M: usize = 40;
    const K: usize = 1280;
    const N: usize = 17;
    let (engine, pool) = (engine(), started_pool());
    let [integers, blocks @ ..] = [Format::I8, Format::Q4_0, Format::Q6_K, Format::NBits4Z, Format::Fp8]
        .map(|format| Sample::new(format, M, K, 1).unwrap().packed(M).unwrap());
    let halves = PackedWeights::for_engine(&engine, MatRef::row_major(&vec![f16::ONE; M * K], M, K).unwrap()).unwrap();
    let run_all = || {
        for (n, threads) in [(1, false), (N, false), (N, true)] {
            let product = || Product::new().engine(&engine).epilogue(&[Step::Relu]);
            let product = || if threads { product().executor(&pool) } else { product() };
            for (weights, &precision) in
                blocks.iter().chain([&halves]).flat_map(|w| Precision::ALL.iter().map(move |p| (w, p)))
            {
                linear(product().precision(precision), &[1.0f32; K], weights, &mut [0.0f32; N * M][..n * M]);
                linear(product().precision(precision), &[f16::ONE; K], weights, &mut [f16::ZERO; N * M][..n * M]);
            }
            let input = Quantization { scales: &[0.5; N][..n], zero_points: &[3; N][..n] };
            let requantizing = product().input_quantization(input).output_quantization(2.0, 1);
            linear(requantizing, &[9u8; K], &integers, &mut [0u8; N * M][..n * M]);
        }
    };
    run_all();
    assert_eq!(allocations_in(run_all), 0);
}

fn narrow_scratch_stays_within_the_bound() {
    let (engine, mut scratch) = (engine(), Scratch::new());
    // Whole, each would pass the bound: extracted weights, many rounded tokens, a few long ones, staged sums, and long
    // tokens on rows. Those rows are packed although the native engine is broken.
    let shapes = [(1600, 1024, 16), (16, 2048, 1700), (16, 1 << 17, 27), (1024, 32, 1600), (3, 1 << 17, 27)];
    for (index, (m, k, n)) in shapes.into_iter().enumerate() {
        let precision = if index == 0 { Precision::Exact } else { Precision::Fast };
        let weights = PackedWeights::quantize(Format::Q8_0, MatRef::new(&[127.0], Shape::strided(m, k, 0, 0)).unwrap());
        let (product, mut y) = (Product::new().engine(&engine).precision(precision), vec![0u8; n * m]);
        let product = product.scratch(&mut scratch).output_quantization(127.0 * k as f32, 0);
        linear(product, &vec![127.0f32; k], &weights.unwrap(), &mut y);
        assert!(y.iter().all(|&output| output == 127));
        assert!((1..=Scratch::MAX_BYTES_PER_THREAD).contains(&scratch.bytes()), "{scratch:?}");
    }
}

#[cfg(target_os = "linux")]
mod limits {
    use super::*;

    pub fn a_pool_copes_with_threads_that_cannot_start() {
        let mut layer = Layer::new(&engine(), 130, 1100, 14);
        let mut usual = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // Leaves the heap with room for the pool's own small allocations.
        drop(std::hint::black_box(vec![1u8; 64 << 10]));
        // SAFETY: each call is given a valid `rlimit`.
        let pool = unsafe {
            assert_eq!(libc::getrlimit(libc::RLIMIT_AS, &mut usual), 0);
            // With no address space to spare, a thread gets no stack.
            assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: 0, ..usual }), 0);
            let pool = Pool::new();
            assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &usual), 0);
            pool
        };
        if pool.threads() > 1 || Pool::new().threads() == 1 {
            println!("SKIPPED threads that cannot start: there is one CPU, or an emulator ignores the limit");
        }
        layer.run(Some(&pool), None);
    }

    pub fn a_pool_keeps_to_an_affinity_of_one_cpu() {
        // Affinity is a thread's own, so the main thread keeps all its CPUs.
        let pinned = std::thread::spawn(|| {
            // SAFETY: all zeros are an empty set, and the call is given the set's size.
            unsafe {
                let mut one_cpu: libc::cpu_set_t = std::mem::zeroed();
                libc::CPU_SET(libc::sched_getcpu().try_into().unwrap(), &mut one_cpu);
                assert_eq!(libc::sched_setaffinity(0, size_of_val(&one_cpu), &one_cpu), 0);
            }
            let pool = Pool::with_threads(8);
            Layer::new(&engine(), 130, 1100, 14).run(Some(&pool), None);
            pool.threads()
        });
        assert_eq!(pinned.join().unwrap(), 1);
    }
}
