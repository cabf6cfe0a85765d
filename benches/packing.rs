//! How fast each format packs, and how much memory it then takes: `cargo bench --bench packing`.

use std::hint::black_box;
use std::time::Instant;

use millstone::{Format, Fp8, MatRef, NBits, PackedWeights, Result, Scales, ZeroPoints};

const DEPTH: usize = 4096;
/// Too large for the allocator to hand back memory that it has used before.
const BYTES: usize = 48 << 20;
const ROUNDS: usize = 5;

/// The best rate in GB/s. Freeing is not timed.
fn rate<T>(bytes: usize, work: impl Fn() -> T) -> f64 {
    let timed = |_| {
        let start = Instant::now();
        (black_box(work()), start.elapsed().as_secs_f64())
    };
    (0..ROUNDS).map(timed).map(|(_, seconds)| bytes as f64 / seconds / 1e9).fold(0.0, f64::max)
}

/// `scale_bytes` counts what the source holds beside `source`.
fn report(source: &[u8], scale_bytes: usize, pack: impl Fn() -> Result<PackedWeights>) -> Result<()> {
    let (packed, bytes) = (pack()?, source.len() + scale_bytes);
    let (packing, copying) = (rate(bytes, pack), rate(source.len(), || source.to_vec()));
    let size = packed.bytes() as f64 / bytes as f64;
    println!("{:12}{packing:10.2}{copying:10.2}{size:14.3}", packed.layout().format);
    Ok(())
}

fn main() -> Result<()> {
    let noise = |index: usize| ((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    let noise: Vec<u8> = (0..BYTES).map(noise).collect();
    let scales = vec![0.01f32; BYTES / 4];
    println!("{:12}{:>10}{:>10}{:>14}", "format", "pack GB/s", "copy GB/s", "packed/source");

    for &format in Format::ALL {
        let Ok(row_bytes) = format.row_bytes(DEPTH) else { continue };
        let features = BYTES / row_bytes / 16 * 16;
        let source = &noise[..features * row_bytes];
        report(source, 0, || PackedWeights::from_bytes(format, source, features, DEPTH))?;
    }

    let (codes, tiles) = (&noise, &scales[..BYTES / (128 * 128)]);
    let view = MatRef::row_major(codes, BYTES / DEPTH, DEPTH)?;
    let fp8 = Fp8 { codes: view, scales: Scales::F32(tiles), tile_features: 128, tile_depth: 128 };
    report(codes, size_of_val(tiles), || PackedWeights::from_fp8(fp8))?;

    for (bits, block_size, centred) in itertools::iproduct!([2, 4, 8], [16, 32], [true, false]) {
        // These share a format with their neighbours that have zero points.
        if centred && (bits == 2 || block_size == 16) {
            continue;
        }
        let features = BYTES * 8 / bits / DEPTH;
        let (quants, floats) = (&noise, &scales[..features * DEPTH / block_size]);
        let zeros = &noise[..if centred { 0 } else { floats.len() * bits / 8 }];
        let zero_points = if centred { ZeroPoints::Absent } else { ZeroPoints::Packed(zeros) };
        let scales = Scales::F32(floats);
        let node = NBits { features, depth: DEPTH, bits, block_size, quants, scales, zero_points };
        report(quants, size_of_val(floats) + zeros.len(), || PackedWeights::from_nbits(node))?;
    }
    Ok(())
}
