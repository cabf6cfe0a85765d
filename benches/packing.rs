//! How fast each format packs, and how much memory it then takes: `cargo bench --bench packing`.

use std::hint::black_box;
use std::time::Instant;

use millstone::{Error, Format, Fp8, MatRef, NBits, PackedWeights, Packer, Pool, Result, Scales, ZeroPoints, f16};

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

/// `scale_bytes` counts what the source holds beside `source`. Formats that are not in the build are left out.
fn report<T: Clone>(
    pool: &Pool,
    source: &[T],
    scale_bytes: usize,
    pack: impl Fn(Packer<'_>) -> Result<PackedWeights>,
) -> Result<()> {
    let packed = match pack(Packer::new()) {
        Err(Error::NotInBuild { .. }) => return Ok(()),
        packed => packed?,
    };
    let bytes = size_of_val(source) + scale_bytes;
    let [alone, pooled] = [Packer::new(), Packer::new().executor(pool)].map(|packer| rate(bytes, || pack(packer)));
    let (copying, size) = (rate(size_of_val(source), || source.to_vec()), packed.bytes() as f64 / bytes as f64);
    println!("{:12}{alone:10.2}{pooled:10.2}{copying:10.2}{size:14.3}", packed.layout().format);
    Ok(())
}

fn main() -> Result<()> {
    let noise = |index: usize| ((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    let noise: Vec<u8> = (0..BYTES).map(noise).collect();
    let scales = vec![0.01f32; BYTES / 4];
    let pool = &Pool::new();
    println!("{:12}{:>10}{:>10}{:>10}{:>14}", "format", "pack GB/s", "on a pool", "copy GB/s", "packed/source");

    for &format in Format::ALL {
        let Ok(row_bytes) = format.row_bytes(DEPTH) else { continue };
        let features = BYTES / row_bytes / 16 * 16;
        let source = &noise[..features * row_bytes];
        report(pool, source, 0, |packer| packer.from_bytes(format, source, features, DEPTH))?;
    }

    let (codes, tiles) = (&noise, &scales[..BYTES / (128 * 128)]);
    let view = MatRef::row_major(codes, BYTES / DEPTH, DEPTH)?;
    let fp8 = Fp8 { codes: view, scales: Scales::F32(tiles), tile_features: 128, tile_depth: 128 };
    report(pool, codes, size_of_val(tiles), |packer| packer.from_fp8(fp8))?;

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
        report(pool, quants, size_of_val(floats) + zeros.len(), |packer| packer.from_nbits(node))?;
    }

    println!("from a view:");
    let halves: Vec<_> = noise.as_chunks().0.iter().map(|&pair| f16::from_le_bytes(pair)).collect();
    let view = MatRef::row_major(&halves, halves.len() / DEPTH, DEPTH)?;
    report(pool, &halves, 0, |packer| packer.pack(view))?;

    println!("quantised from f32:");
    let floats: Vec<_> = noise[..BYTES / 4].iter().map(|&byte| f32::from(byte as i8)).collect();
    let view = MatRef::row_major(&floats, floats.len() / DEPTH, DEPTH)?;
    for format in [Format::Q4_0, Format::Q8_0, Format::I8] {
        report(pool, &floats, 0, |packer| packer.quantize(format, view))?;
    }
    Ok(())
}
