//! What saved weights cost to open and to decode from, and what two processes share of them:
//! `cargo bench --bench mapped [-- FOLDER]`. It writes a file of 1 GiB there, or in the temporary folder.

use std::error::Error;
use std::fs::{self, File};
use std::hint::black_box;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use memmap2::Mmap;
use millstone::{Format, MatMut, MatRef, PackedWeights, Pool, Precision, Product, f16};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SIDE: usize = 4096;
/// Far more than any cache holds, so each GEMV finds its weights in memory.
const FILE_BYTES: usize = 1 << 30;
const ROUNDS: usize = 9;

/// One record of a file.
struct Part(Arc<Mmap>, Range<usize>);

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

fn parts(path: &Path, record_len: usize) -> Result<Vec<Part>> {
    // SAFETY: the file is ours, and is not written while it is mapped.
    let map = Arc::new(unsafe { Mmap::map(&File::open(path)?) }?);
    Ok((0..map.len()).step_by(record_len).map(|start| Part(map.clone(), start..start + record_len)).collect())
}

fn open(path: &Path, record_len: usize) -> Result<Vec<PackedWeights>> {
    parts(path, record_len)?.into_iter().map(|part| Ok(PackedWeights::from_saved(part)?)).collect()
}

/// One token through every matrix.
fn decode(matrices: &[PackedWeights], pool: &Pool) -> Result<()> {
    let (x, mut y) = ([0.5f32; SIDE], [0.0f32; SIDE]);
    for weights in matrices {
        let product = Product::new().precision(Precision::Fast).executor(pool);
        product.linear(MatRef::row_major(&x, 1, SIDE)?, weights, MatMut::row_major(black_box(&mut y), 1, SIDE)?)?;
    }
    Ok(())
}

/// What `work` makes, and its milliseconds.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64() * 1e3))
}

/// Prints this process's memory, where Linux tells it.
fn print_memory() {
    let counts = fs::read_to_string("/proc/self/smaps_rollup").unwrap_or_default();
    let is_wanted =
        |line: &&str| ["Rss:", "Pss:", "Anonymous:", "FilePmdMapped:"].iter().any(|key| line.starts_with(key));
    let words = Vec::from_iter(counts.lines().filter(is_wanted).flat_map(str::split_whitespace));
    println!("  a second process: {}", words.join(" "));
}

fn report(path: &Path, packed: &PackedWeights) -> Result<()> {
    let (len, mut file) = (packed.saved_len(), File::create(path)?);
    (0..FILE_BYTES / len).try_for_each(|_| packed.save(|piece| file.write_all(piece)))?;
    file.sync_all()?;

    let (mapped, opening) = timed(|| open(path, len))?;
    let first = timed(|| decode(&mapped, &Pool::with_threads(1)))?.1;
    let verify = |part: &Part| Ok(PackedWeights::verify_saved(part.as_ref())?);
    let verifying = timed(|| parts(path, len)?.iter().try_for_each(verify))?.1;
    let (copies, copying) = timed(|| mapped.iter().map(|all| Ok(all.to_huge_pages()?)).collect::<Result<Vec<_>>>())?;
    println!("{}, {} matrices", packed.layout().format, mapped.len());
    println!("  ms to open {opening:.2}, for a first token {first:.0}, to verify {verifying:.0}, to copy {copying:.0}");

    for pool in [Pool::with_threads(1), Pool::new()] {
        let mut best = [f64::MAX; 2];
        for (_, (side, matrices)) in itertools::iproduct!(0..ROUNDS, [&mapped, &copies].into_iter().enumerate()) {
            best[side] = best[side].min(timed(|| decode(matrices, &pool))?.1);
        }
        let [on_map, on_copy] = best.map(|milliseconds| (len * mapped.len()) as f64 / milliseconds / 1e6);
        let threads = millstone::Executor::threads(&pool);
        println!("  threads {threads}: {on_map:.1} GB/s on the map, {on_copy:.1} in huge pages");
    }
    Command::new(std::env::current_exe()?).arg("--second").arg(path).arg(len.to_string()).status()?;
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let folder = match &arguments[..] {
        [flag, path, len] if flag == "--second" => {
            let mapped = open(path.as_ref(), len.parse()?)?;
            return decode(&mapped, &Pool::with_threads(1)).map(|()| print_memory());
        }
        [folder] => folder.into(),
        _ => std::env::temp_dir(),
    };
    let path = folder.join(format!("millstone-mapped-{}", std::process::id()));
    let floats = Vec::from_iter((0..SIDE * SIDE).map(|index| (index % 251) as f32 / 251.0 - 0.5));
    let (halves, floats) =
        (Vec::from_iter(floats.iter().copied().map(f16::from_f32)), MatRef::row_major(&floats, SIDE, SIDE)?);
    let all = [
        PackedWeights::quantize(Format::Q4_0, floats)?,
        PackedWeights::quantize(Format::Q8_0, floats)?,
        PackedWeights::new(MatRef::row_major(&halves, SIDE, SIDE)?)?,
    ];
    let outcome = all.iter().try_for_each(|packed| report(&path, packed));
    outcome.and(fs::remove_file(path).map_err(Into::into))
}
