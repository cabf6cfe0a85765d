//! Decoding on each kind of KV cache, beside the lower of memory's limit and the `f32` ceiling: `cargo bench -p millstone
//! --bench kv_cache [-- WORD]`. A word keeps the cases whose names have it.

use std::hint::black_box;
use std::time::Instant;

use millstone::{Attention, Format, MatMut, MatRef, PackedWeights, Pool, Product, Result, TensorMut, TensorRef};

/// Each pass goes through this much KV cache, as the layers of a model do, so that it comes from memory.
const COLD_BYTES: usize = 384 << 20;
const KEYS: usize = 4096;
const PAGES: [usize; 2] = [16, 256];
const ROUNDS: usize = 5;

#[derive(Clone, Copy)]
struct Heads {
    name: &'static str,
    kv_heads: usize,
    group: usize,
    sizes: [usize; 2],
}

const HEADS: [Heads; 5] = [
    Heads { name: "MHA 128", kv_heads: 8, group: 1, sizes: [128; 2] },
    Heads { name: "MHA 64", kv_heads: 12, group: 1, sizes: [64; 2] },
    Heads { name: "GQA-4 128", kv_heads: 8, group: 4, sizes: [128; 2] },
    Heads { name: "GQA-8 128", kv_heads: 4, group: 8, sizes: [128; 2] },
    Heads { name: "MLA-16", kv_heads: 1, group: 16, sizes: [576, 512] },
];

/// The least seconds of each way, which take turns.
fn least_seconds<const N: usize>(ways: [&mut dyn FnMut() -> Result<()>; N]) -> Result<[f64; N]> {
    let (mut ways, mut least) = (ways, [f64::INFINITY; N]);
    for _ in 0..ROUNDS {
        for (way, least) in ways.iter_mut().zip(&mut least) {
            let start = Instant::now();
            way()?;
            *least = least.min(start.elapsed().as_secs_f64());
        }
    }
    Ok(least)
}

/// Bytes a second from memory, and operations a second: those of the library's own GEMV and GEMM in `f32`.
fn ceilings() -> Result<[f64; 2]> {
    let rate = |m: usize, k: usize, n: usize, calls: usize| -> Result<f64> {
        let weights = PackedWeights::new(MatRef::new(&[1.0f32], millstone::Shape::strided(m, k, 0, 0))?)?;
        let (x, mut y) = (vec![1.0f32; n * k], vec![0.0f32; n * m]);
        let mut product =
            || Product::new().linear(MatRef::row_major(&x, n, k)?, &weights, MatMut::row_major(&mut y, n, m)?);
        Ok((m * k * n * calls) as f64 / least_seconds([&mut || (0..calls).try_for_each(|_| product())])?[0])
    };
    Ok([4.0 * rate(COLD_BYTES / 4 / 1024, 1024, 1, 1)?, 2.0 * rate(128, 512, 96, 100)?])
}

/// Memory for a KV cache, on huge pages where Linux gives them, as the weights of the ceiling are.
fn memory() -> Vec<u8> {
    let memory = vec![0u8; COLD_BYTES + (4 << 20)];
    #[cfg(target_os = "linux")]
    // SAFETY: the range is within the vector, and the advice changes no contents.
    unsafe {
        libc::madvise(
            memory.as_ptr().add(memory.as_ptr().align_offset(2 << 20)).cast_mut().cast(),
            COLD_BYTES,
            libc::MADV_HUGEPAGE,
        );
    }
    memory
}

fn measure(heads: Heads, format: Format, memory: &mut [u8], pool: &Pool, [bandwidth, peak]: [f64; 2]) -> Result<()> {
    let Heads { name, kv_heads, group, sizes } = heads;
    let (rows, sides) =
        ([format.row_bytes(sizes[0])?, format.row_bytes(sizes[1])?], if sizes[0] == sizes[1] { 2 } else { 1 });
    let side_bytes = kv_heads * KEYS * rows[0];
    let options = || Attention::new().cache_formats(format, format);
    let random = |index: usize| ((index.wrapping_mul(2_654_435_761) >> 8) % 2001) as f32 / 1000.0 - 1.0;
    let values = Vec::from_iter((0..kv_heads * KEYS * sizes[0]).map(random));
    options().append_keys(
        TensorRef::new(&values, &[kv_heads * KEYS, sizes[0]])?,
        TensorMut::new(memory, &[kv_heads * KEYS, rows[0]])?,
    )?;
    let layers = COLD_BYTES / (sides * side_bytes);
    (1..layers * sides).for_each(|copy| memory.copy_within(..side_bytes, copy * side_bytes));

    let pass = |page: usize, is_interleaved: bool, pool: Option<&Pool>| {
        // An odd factor permutes the pages.
        let table = Vec::from_iter((0..KEYS / page).map(|index| (index * 101 % (KEYS / page)) as u32));
        let mut output = vec![0.0f32; kv_heads * group * sizes[1]];
        for layer in memory.chunks(sides * side_bytes).take(layers) {
            let [head, key] = if is_interleaved { [1, kv_heads] } else { [page, 1] };
            let strides = [kv_heads * page * rows[0], head * rows[0], key * rows[0], 1].map(|stride| stride as isize);
            let view = |side: usize| {
                TensorRef::strided(
                    &layer[side % sides * side_bytes..],
                    &[KEYS / page, kv_heads, page, rows[side]],
                    &strides,
                )
            };
            let attention =
                if page < KEYS { options().block_table(&table).key_lengths(&[KEYS as u32]) } else { options() };
            let attention = if let Some(pool) = pool { attention.executor(pool) } else { attention };
            let queries = TensorRef::new(&values, &[kv_heads * group, 1, sizes[0]])?;
            attention.run(
                queries,
                view(0)?,
                view(1)?,
                TensorMut::new(black_box(&mut output), &[kv_heads * group, 1, sizes[1]])?,
            )?;
        }
        Ok(())
    };
    let [whole, small, large, interleaved, interleaved_small, threaded] = least_seconds([
        &mut || pass(KEYS, false, None),
        &mut || pass(PAGES[0], false, None),
        &mut || pass(PAGES[1], false, None),
        &mut || pass(KEYS, true, None),
        &mut || pass(PAGES[0], true, None),
        &mut || pass(KEYS, false, Some(pool)),
    ])?;
    let keys = (layers * kv_heads * KEYS) as f64;
    let (bytes, operations) = (keys * (sides * rows[0]) as f64, keys * (2 * group * (sizes[0] + sizes[1])) as f64);
    println!(
        "{name:10} {format:5} {:7.1} {:6.1} {:6.0} {:5.0}% {:+5.0}% {:+5.0}% {:+8.0}% {:+8.0}% {:8.2}x",
        whole / keys * 1e9,
        bytes / whole / 1e9,
        operations / whole / 1e9,
        100.0 * (bytes / bandwidth).max(operations / peak) / whole,
        100.0 * (small / whole - 1.0),
        100.0 * (large / whole - 1.0),
        100.0 * (interleaved / whole - 1.0),
        100.0 * (interleaved_small / whole - 1.0),
        whole / threaded,
    );
    Ok(())
}

fn main() -> Result<()> {
    let word = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let (ceilings, pool, mut memory) = (ceilings()?, Pool::with_threads(2), memory());
    let start = memory.as_ptr().align_offset(2 << 20);
    println!(
        "Ceilings: {:.1} GB/s, {:.0} Gop/s. {KEYS} keys; pages of {PAGES:?}.",
        ceilings[0] / 1e9,
        ceilings[1] / 1e9
    );
    println!("heads      cache  ns/key   GB/s  Gop/s  limit   paging costs  interleaved, paged  2 threads");
    for (heads, format) in
        itertools::iproduct!(HEADS, [Format::F32, Format::F16, Format::Bf16, Format::Q8_0, Format::Q4_0])
    {
        if format!("{} {format}", heads.name).contains(&word) {
            measure(heads, format, &mut memory[start..], &pool, ceilings)?;
        }
    }
    Ok(())
}
