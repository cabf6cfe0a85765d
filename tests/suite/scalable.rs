//! Whole products that the tiers of SVE and SME take, where this CPU has either.

use itertools::iproduct;
use millstone::inventory::Kernel;
use millstone::isa::Feature;
use millstone::{DataType, Format, Precision};

use crate::support::case::{Api, Case, Kind, Op, Values};
use crate::support::layer::{Layer, weights};
use crate::support::matrix::{Lay, Place};
use crate::support::{Spawner, engine, report_skipped};

/// Several tiles at any vector length, and a ragged one that is still full enough for every tier.
const M: usize = 157;
/// Two segments, and several of SME's chunks.
const K: usize = 1100;
/// From 256 bits on, SVE takes all three and SME the last.
const TOKENS: [usize; 3] = [1, 3, 37];

fn has_long_sve() -> bool {
    let cpu = engine().dispatcher().cpu();
    cpu.isa.contains(Feature::Sve) && cpu.scalable_bits >= 256
}

fn has_long_sme() -> bool {
    let cpu = engine().dispatcher().cpu();
    cpu.isa.contains(Feature::Sme) && cpu.streaming_bits >= 256
}

fn is_scalable(kernel: &Kernel) -> bool {
    kernel.needs.contains(Feature::Sve) || kernel.needs.contains(Feature::Sme)
}

#[test]
fn float_products_are_right_with_a_bias_any_strides_and_threads() {
    if !has_long_sve() && !has_long_sme() {
        return report_skipped("f32 products by SVE or SME: this CPU has no long vectors");
    }
    let steps = vec![Op::Add(Kind::PerColumn), Op::Clamp(-9.5, 20.0)];
    let backwards = Lay { direction: -1, ..Lay::ROWS.gapped(1) };
    let shallow = Case { steps, place: Place::BeforeGuard, ..Case::new(M, 70, 37) };
    let deep = Case { beta: 1.0, activations: backwards, output: backwards, ..Case::new(M, K, 37) };
    let unpacked = Case { api: Api::Matmul, ..shallow.clone() };
    assert!(is_scalable(shallow.kernel(engine())) && is_scalable(deep.kernel(engine())));
    for case in [shallow, deep, unpacked] {
        case.check(engine(), Some(&Spawner::new(2)));
    }
}

#[test]
fn narrow_products_have_the_bits_of_the_reference() {
    let (sve, sme) = (has_long_sve(), has_long_sme());
    if !sve && !sme {
        return report_skipped("narrow products by SVE or SME: this CPU has no long vectors");
    }
    // Each product, with whether it is taken at few tokens and at many.
    let products = [
        (Format::I8, Precision::Exact, DataType::U8, [sve, sve || sme]),
        (Format::Q4_0, Precision::Fast, DataType::F32, [sve, sve]),
        (Format::Q8_0, Precision::Fast, DataType::F32, [sve, sve]),
        (Format::Q4_0, Precision::Exact, DataType::F32, [false, sve || sme]),
        (Format::Bf16, Precision::Fast, DataType::F32, [false, sme]),
    ];
    for ((format, precision, x, taken), n) in iproduct!(products, TOKENS) {
        if taken[usize::from(n > 3)] {
            let weights = weights(format, M, K, 1);
            let layer = Layer::new(&weights.1, n, precision).types(x, DataType::F32);
            assert!(is_scalable(layer.choice(engine(), &weights.1).kernel), "{format} {layer:?}");
            let values = if x.is_byte() { Values::EXACT } else { Values::INEXACT };
            layer.check(engine(), Some(&Spawner::new(2)), &weights, values);
        }
    }
}
