//! Records of version 1, which every later release must open to the same results.
//!
//! `version-1.bin` has the records end to end. `version-1.txt` has a line for each: its name, its length, and the
//! checksum of its results. Both only ever grow. After adding a format or a kind of filters, run
//!
//!     cargo test --test suite add_missing_samples -- --ignored

use std::fs::OpenOptions;
use std::io::Write;

use millstone::selftest::Sample;
use millstone::{Filters, Float, Format, MatMut, MatRef, PackedWeights, Product, Quantization};

use super::filters::examples;
use super::{aligned, canonical};
use crate::support::layer::weights;
use crate::support::{engine, hash};

struct Fixture {
    name: &'static str,
    record: &'static [u8],
    checksum: u32,
}

fn fixtures() -> Vec<Fixture> {
    let mut rest: &[u8] = include_bytes!("version-1.bin");
    let fixture = |line: &'static str| {
        let [name, len, checksum] = Vec::from_iter(line.split(' ')).try_into().unwrap();
        let record = rest.split_off(..len.parse().unwrap()).unwrap();
        Fixture { name, record, checksum: u32::from_str_radix(checksum, 16).unwrap() }
    };
    include_str!("version-1.txt").lines().map(fixture).collect()
}

fn checksum(results: &[u64]) -> u32 {
    crc32fast::hash(&Vec::from_iter(results.iter().flat_map(|bits| bits.to_le_bytes())))
}

/// The weights as kernels see them, feature after feature: their product with the identity, which is exact.
fn decoded<T: Float>(weights: &PackedWeights) -> Vec<u64> {
    let (m, k) = (weights.features(), weights.depth());
    let x = Vec::from_iter((0..k * k).map(|index| T::from_f64((index % (k + 1) == 0).into())));
    let mut y = vec![T::default(); m * k];
    let (x, output) = (MatRef::row_major(&x, k, k).unwrap(), MatMut::col_major(&mut y, k, m).unwrap());
    Product::new().engine(engine()).linear(x, weights, output).unwrap();
    canonical(y.into_iter().map(|value| value.as_()))
}

/// A product of bytes, which reads the terms of 8-bit weights.
fn integer_product(weights: &PackedWeights) -> Vec<u64> {
    let (m, k) = (weights.features(), weights.depth());
    let (x, mut y) = (Vec::from_iter((0..k).map(|depth| hash(1, depth, 0) as u8)), vec![0.0f32; m]);
    let product =
        Product::new().engine(engine()).input_quantization(Quantization { scales: &[1.0], zero_points: &[7] });
    product.linear(MatRef::row_major(&x, 1, k).unwrap(), weights, MatMut::row_major(&mut y, 1, m).unwrap()).unwrap();
    canonical(y.into_iter().map(f64::from))
}

fn results(weights: &PackedWeights) -> Vec<u64> {
    match weights.layout().format {
        Format::F64 => decoded::<f64>(weights),
        Format::I8 => [decoded::<f32>(weights), integer_product(weights)].concat(),
        _ => decoded::<f32>(weights),
    }
}

/// Two panels and two blocks of every format; then the copy in rows, a repeated header, and each size of field.
fn wanted_weights() -> impl Iterator<Item = (String, (Format, usize, usize, usize))> {
    let depth = |format| if Sample::depth_step(format) > 64 { 2 * Sample::depth_step(format) } else { 75 };
    let others = [
        (Format::F32, 2, 75, 0),
        (Format::F64, 2, 75, 0),
        (Format::Q4_0, 2, 64, 0),
        (Format::I8, 2, 75, 0),
        (Format::I8, 16, 1040, 2),
        (Format::Fp8, 16, 75, 0),
        (Format::NBits4, 16, 75, 0),
        (Format::NBits2Z, 16, 75, 0),
        (Format::NBits4Z, 16, 75, 0),
        (Format::NBits4Z, 16, 75, 3),
    ];
    let all = Format::ALL.iter().map(move |&format| (format, 17, depth(format), 1)).chain(others);
    all.map(|case @ (format, m, _, seed)| (format!("weights/{format}-{m}-{seed}"), case))
}

/// New weights, which kernels see as the reference has them.
fn packed((format, m, k, seed): (Format, usize, usize, usize)) -> PackedWeights {
    fn plain<T: Float>(m: usize, k: usize) -> PackedWeights {
        let values = Vec::from_iter((0..m * k).map(|index| T::from_f64(f64::from(hash(1, index, 0) as i32) / 7.0)));
        let packed = PackedWeights::new(MatRef::row_major(&values, m, k).unwrap()).unwrap();
        assert!(decoded::<T>(&packed) == canonical(values.into_iter().map(|value| value.as_())));
        packed
    }
    match format {
        Format::F32 => plain::<f32>(m, k),
        Format::F64 => plain::<f64>(m, k),
        _ => {
            let (sample, packed) = weights(format, m, k, seed);
            assert!(decoded::<f32>(&packed) == canonical(sample.dequantized().iter().map(|&x| x.into())), "{format}");
            packed
        }
    }
}

#[test]
fn every_sample_opens_to_its_results() {
    let examples = examples();
    for Fixture { name, record, checksum: expected } in fixtures() {
        let (results, saved) = if let Some(kind) = name.strip_prefix("filters/") {
            Filters::verify_saved(record).unwrap();
            let filters = Filters::from_saved(aligned(record)).unwrap_or_else(|error| panic!("{name}: {error}"));
            let example = examples.iter().find(|example| example.name == kind).unwrap();
            (example.results(engine(), &filters), filters.to_saved())
        } else {
            PackedWeights::verify_saved(record).unwrap();
            let weights = PackedWeights::from_saved(aligned(record)).unwrap_or_else(|error| panic!("{name}: {error}"));
            assert!(name.starts_with(&format!("weights/{}-", weights.layout().format)), "{name} is {weights:?}");
            (results(&weights), weights.to_saved())
        };
        assert_eq!(checksum(&results), expected, "{name}");
        assert!(saved.unwrap() == record, "{name} is saved otherwise");
    }
}

/// The name, the record and the results of each sample that the files lack.
fn missing() -> Vec<(String, Vec<u8>, Vec<u64>)> {
    let fixtures = fixtures();
    let is_missing = |name: &str| fixtures.iter().all(|fixture| fixture.name != name);
    let weights = wanted_weights().filter(|(name, _)| is_missing(name)).map(|(name, case)| (name, packed(case)));
    let weights = weights.map(|(name, weights)| (name, weights.to_saved().unwrap(), results(&weights)));
    let filters = examples().into_iter().map(|example| (format!("filters/{}", example.name), example));
    let filters = (filters.filter(|(name, _)| is_missing(name))).map(|(name, example)| {
        (name, example.filters.to_saved().unwrap(), example.results(engine(), &example.filters))
    });
    weights.chain(filters).collect()
}

#[test]
fn every_format_and_kind_of_filters_has_a_sample() {
    let names = Vec::from_iter(missing().into_iter().map(|(name, ..)| name));
    assert!(names.is_empty(), "{names:?} have no sample: cargo test --test suite add_missing_samples -- --ignored");
}

#[test]
#[ignore = "it appends to the files of samples"]
fn add_missing_samples() {
    let path = |extension| format!("{}/tests/suite/saved/version-1.{extension}", env!("CARGO_MANIFEST_DIR"));
    let [mut records, mut lines] = ["bin", "txt"].map(|end| OpenOptions::new().append(true).open(path(end)).unwrap());
    for (name, record, results) in missing() {
        records.write_all(&record).unwrap();
        writeln!(lines, "{name} {} {:08x}", record.len(), checksum(&results)).unwrap();
    }
}
