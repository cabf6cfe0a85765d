//! Another crate adds a kernel and a tier, sees them in `explain`, and has `selftest` check the kernel.

use millstone::dispatch::Query;
use millstone::inventory::{
    Form, Inventory, Job, Kernel, KernelSpec, Layout, Proof, Rows, Summation, Tier, Tile, TileEntry,
};
use millstone::isa::{Host, IsaSet};
use millstone::{DataType, Engine, Format, MatMut, MatRef, PackedWeights, Product, selftest};

/// The features in one of the library's f32 panels.
const PANEL: usize = 16;

/// Sums one panel for one token at a time, so it copes with any job.
unsafe extern "C" fn shallow(job: &Job, weights: *const u8, activations: *const u8, sums: *mut u8) {
    for token in 0..job.tokens as isize {
        for first in (0..job.features).step_by(PANEL) {
            // SAFETY: panels are padded to their full width, and only the job's own sums are touched.
            unsafe {
                let panel = weights.offset((first / PANEL) as isize * job.weight_stride).cast::<[f32; PANEL]>();
                let x = activations.offset(token * job.activation_stride).cast::<f32>();
                let y = sums.offset(token * job.sum_stride).cast::<f32>().add(first);

                let mut tile = [0.0; PANEL];
                for depth in 0..job.depth {
                    for (sum, weight) in tile.iter_mut().zip(*panel.add(depth)) {
                        *sum += weight * *x.add(depth);
                    }
                }
                for (lane, sum) in tile.into_iter().take(job.features - first).enumerate() {
                    y.add(lane).write(if job.accumulate { *y.add(lane) + sum } else { sum });
                }
            }
        }
    }
}

const SPEC: KernelSpec = KernelSpec {
    name: "shallow_f32_16x1",
    needs: IsaSet::EMPTY,
    proof: Proof::Hardware,
    packing: Layout::panels(Format::F32),
    activations: Form::F32,
    accumulator: DataType::F32,
    tile: Tile { features: PANEL, tokens: 1 },
    lanes: PANEL,
    // Only the tier is to choose it.
    boost: -1,
    summation: Summation::Chain,
    takes_bias: false,
    fused: false,
};
const ENTRY: TileEntry = |_| shallow;

const ROWS: Rows = Rows {
    // SAFETY: `shallow` keeps the contract of `Job` for this description, on any CPU.
    kernels: &[unsafe { Kernel::new(SPEC, Some(ENTRY)) }],
    tiers: &[Tier { name: "shallow", precedence: 1, choose: |_cpu, query| (query.k? <= 4).then_some(SPEC.name) }],
    ..Rows::NONE
};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let engine = Engine::with_inventory(Inventory::builtin().with(ROWS)?, Host::from_env()?)?;
    println!("selftest: {} cases pass", selftest::check_kernel(&engine, &ROWS.kernels[0])?);

    for k in [3, 4096] {
        let query = Query::new(Format::F32).m(20).k(k).n(1);
        let explanation = engine.dispatcher().explain(&query);
        let choice = explanation.choice.ok_or("no kernel suits the query")?;
        println!("\n{query}\n  {} wins, by {}", choice.kernel.name, choice.tier.unwrap_or("the general rules"));
        for (kernel, reason) in explanation.losers.iter().filter(|(_, reason)| reason.was_suitable()) {
            println!("  {}: {reason}", kernel.name);
        }
        assert_eq!(choice.kernel.name == SPEC.name, k == 3);
    }

    let weights = PackedWeights::for_engine(&engine, MatRef::row_major(&[2.0f32; 60], 20, 3)?)?;
    let (x, mut y) = (MatRef::row_major(&[1.0f32, 2.0, 3.0], 1, 3)?, [0.0f32; 20]);
    Product::<f32>::new().engine(&engine).linear(x, &weights, MatMut::row_major(&mut y, 1, 20)?)?;
    assert_eq!(y, [12.0; 20]);
    Ok(())
}
