//! The cases of kernels and extractors that read narrow weights, which are checked against a [`Sample`].

use alloc::vec::Vec;

use super::call::{Runnable, RunnableExtractor, Stored};
use super::kernel::require_chosen;
use super::matrix::{Matrix, Number, Random, padded};
use super::{Cause, Sample};
use crate::engine::Engine;
use crate::inventory::{Block, ExtractorSpec, Kernel, Layout, Order, Tile};
use crate::numerics::PACKED_SEGMENT;
use crate::product::Product;
use crate::types::{DataType, Element, Format, Precision, Quantization};
use crate::view::{MatMut, MatRef, Shape};

/// A depth for each of a sample's variants, which ends within a later block than the first, or within a later segment.
const VARIANT_DEPTHS: [usize; Sample::VARIANTS] = [67, 131, 300, 521, 1100, 2100, 1061];

/// Seeds, each with a depth: every variant, and every remainder of the loops that end within a block.
fn variants(format: Format) -> impl Iterator<Item = (usize, usize)> {
    let step = Sample::depth_step(format);
    let shallow = if step == 1 { &[1, 2, 3, 4, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48][..] } else { &[1] };
    // GGUF's blocks leave nothing open, so the three segments are enough.
    let deep = VARIANT_DEPTHS.into_iter().enumerate().filter(move |&(_, k)| step == 1 || k > 2 * PACKED_SEGMENT);
    shallow.iter().copied().enumerate().chain(deep).map(move |(seed, k)| (seed, k.next_multiple_of(step)))
}

/// Seeded activations, but for a run of the largest and one of the least, which fill any narrow partial sums.
fn activations<X: Number>(tokens: usize, depth: usize) -> crate::types::Result<Matrix<X>> {
    let mut random = Random::new(!(depth as u64));
    let (middle, reach) = match X::TYPE {
        DataType::U8 => (128.0, 128.0),
        DataType::I8 => (0.0, 128.0),
        _ => (0.0, 1.0),
    };
    Matrix::input(padded(tokens, depth), |_, at| {
        let fraction = match at {
            256..512 => 1.0,
            512..768 => -1.0,
            _ => random.fraction(),
        };
        X::nearest(middle + reach * fraction)
    })
}

pub(super) fn check_kernel(engine: &Engine, kernel: &'static Kernel) -> Result<usize, Cause> {
    let (engine, format) = (&engine.forcing(kernel.name)?, kernel.packing.format);
    let run = |seed: usize, k: usize, sizes: &[(usize, usize)]| {
        let k = k.next_multiple_of(Sample::depth_step(format));
        match (kernel.accumulator, seed / 2 % 2) {
            (DataType::I32, 0) => run::<u8, i32>(engine, kernel, seed, k, sizes),
            (DataType::I32, _) => run::<i8, i32>(engine, kernel, seed, k, sizes),
            _ => run::<f32, f32>(engine, kernel, seed, k, sizes),
        }
    };

    let (Tile { features: wide, tokens: tall }, lanes) = (kernel.tile, kernel.lanes);
    let widths = (lanes..=wide).step_by(lanes).map(|m| m - 3.min(lanes / 2));
    let every_tile: Vec<_> = widths.flat_map(|m| (1..=tall).map(move |n| (m, n))).chain([(wide, tall)]).collect();
    // Each length of a partial vector, and both sides of the end of each later one. Heights take turns.
    let edges = (1..wide).filter(|m| *m < Block::PANEL || m % 8 < 2).map(|m| (m, 1 + m % tall));
    let every_edge: Vec<_> = edges.chain([(2 * wide + 1, 2 * tall + 1)]).collect();

    let mut cases = run(1, 51, &every_edge)? + run(2, PACKED_SEGMENT + 35, &every_tile)?;
    for (seed, k) in variants(format) {
        cases += run(seed, k, &[(7, tall.min(2))])?;
    }
    Ok(cases)
}

/// Checks products of one depth and each m and n. All are corners of one product, so the slow reference runs once.
fn run<X: Number, Y: Number + Element<Epilogue = f32>>(
    engine: &Engine,
    kernel: &'static Kernel,
    seed: usize,
    k: usize,
    sizes: &[(usize, usize)],
) -> Result<usize, Cause> {
    let (features, tokens) = sizes.iter().fold((0, 0), |(most_m, most_n), &(m, n)| (m.max(most_m), n.max(most_n)));
    let (sample, x) = (Sample::new(kernel.packing.format, features, k, seed)?, activations::<X>(tokens, k)?);
    let precision = if kernel.activations.rounds() { Precision::Fast } else { Precision::Exact };
    let f16_sums = kernel.narrowest_sums() == DataType::F16;
    let zero_point = if X::TYPE.is_byte() { [0, 77, 127][seed % 3] } else { 0 };
    let sums = (0..tokens).map(|token| {
        let token: Vec<_> = x.row(token).iter().map(|x| x.value() as f32 - zero_point as f32).collect();
        sample.sums(kernel, &token)
    });
    let sums = sums.collect::<crate::types::Result<Vec<_>>>()?;

    for same_width in sizes.chunk_by(|a, b| a.0 == b.0) {
        let packed = sample.packed(same_width[0].0)?.in_panels_only();
        for &(m, n) in same_width {
            let query = packed.query(n, X::TYPE, precision).types(X::TYPE, Y::TYPE);
            require_chosen(engine, kernel, &query.allow_f16_sums(f16_sums))?;
            let mut product = Product::new().engine(engine).precision(precision).allow_f16_sums(f16_sums);
            if X::TYPE.is_byte() {
                let zero_points = core::slice::from_ref(&zero_point);
                product = product.input_quantization(Quantization { zero_points, ..Quantization::NONE });
            }
            let ((x, x_shape), mut y) = (x.first_rows(n), Matrix::<Y>::output(padded(n, m))?);
            product.linear(MatRef::new(x, x_shape)?, &packed, MatMut::new(y.slice_mut(), padded(n, m))?)?;
            let case = format_args!("m = {m}, k = {k}, n = {n}, sample {seed}");
            y.verify_within(case, |token, feature| sums[token][feature])?;
        }
    }
    Ok(sizes.len())
}

pub(super) fn check_extractor(engine: &Engine, extractor: &RunnableExtractor) -> Result<usize, Cause> {
    let ExtractorSpec { from, to, .. } = **extractor;
    let to_bytes = to.format == from.format && matches!(to.order, Order::BytePanels | Order::SignedPanels(_));
    if from != Layout::panels(from.format) || !(to_bytes || to == Layout::panels(Format::F32)) {
        return Err(super::extractor::NO_REFERENCE.into());
    }
    let mut cases = 0;
    for (seed, depth) in variants(from.format) {
        // The driver extracts one segment at a time.
        let (features, depth) = (if depth > 256 { 7 } else { [35, 16, 1][seed % 3] }, depth.min(PACKED_SEGMENT));
        let sample = Sample::new(from.format, features, depth, seed)?;
        let (packed, panel_width) = (sample.packed(features)?, to.panel_width());
        let words = features.next_multiple_of(panel_width) * to.block().row_bytes(depth) / size_of::<f32>();
        let mut panels = Matrix::<f32>::output(Shape::row_major(1, words))?;
        extractor.call(Stored::Packed(&packed), panels.as_output())?;

        let case = format_args!("m = {features}, k = {depth}, sample {seed}");
        if to_bytes {
            // Byte panels mean only what a kernel makes of them, so they are checked through one.
            let kernel = Runnable::reader_of(engine, to)?;
            let (x, mut y) = (activations::<f32>(1, depth)?, Matrix::<f32>::output(padded(1, features))?);
            kernel.call(engine, panels.as_input(), x.row(0), y.slice_mut())?;
            let sums = sample.sums(&kernel, x.row(0))?;
            y.verify_within(case, |_, feature| sums[feature])?;
            panels.verify_surroundings(case)?;
        } else {
            panels.verify(case, |_, index| {
                let (line, lane) = (index / panel_width, index % panel_width);
                let feature = line / depth * panel_width + lane;
                if feature < features { sample.dequantized()[feature * depth + line % depth] } else { 0.0 }
            })?;
        }
        cases += 1;
    }
    Ok(cases)
}
