//! Attention, grouped products and recurrences, under the counting allocator.

use millstone::selftest::Sample;
use millstone::{
    Attention, DeltaRule, Format, Grouped, Mask, MatMut, MatRef, Precision, Projection, Recurrence, Routes, Scratch,
    TensorMut, TensorRef, f16,
};

use crate::{allocations_in, engine, started_pool};

const WIDTH: usize = 256;
const LENGTH: usize = 1500;

pub fn a_warmed_up_layer_does_not_allocate() {
    let (engine, pool) = (engine(), started_pool());
    let experts = [0, 1].map(|seed| Sample::new(Format::Q4_0, WIDTH, WIDTH, seed).unwrap().packed(WIDTH).unwrap());
    let (cache, seen) = (vec![f16::ONE; LENGTH * WIDTH], vec![true; LENGTH]);
    for tokens in [1, 50] {
        let [x, mut y, mut z] = [(); 3].map(|()| vec![1.0f32; tokens * WIDTH]);
        let ids = [0, 1].repeat(tokens);
        let mut layer = |scratch: &mut Scratch| {
            let rows = MatRef::row_major(&x, tokens, WIDTH).unwrap();
            let [mut first, second] = [&mut y, &mut z].map(|y| MatMut::row_major(y, tokens, WIDTH).unwrap());
            let grouped = || Grouped::new().engine(&engine).executor(&pool).precision(Precision::Fast);
            let projections = [Projection::new(&experts[0], first.reborrow()), Projection::new(&experts[1], second)];
            grouped().scratch(scratch).linear(rows, projections).unwrap();
            grouped()
                .scratch(scratch)
                .routed(rows, Routes::new(&ids, 2), [Projection::experts(&experts, first)])
                .unwrap();

            let (cache, dims) = (TensorRef::new(&cache, &[LENGTH, WIDTH]).unwrap(), [tokens, WIDTH]);
            let attention = Attention::new().causal().mask(Mask::boolean(&seen, &[1, LENGTH]).unwrap());
            let (queries, output) = (TensorRef::new(&x, &dims).unwrap(), TensorMut::new(&mut y, &dims).unwrap());
            attention.engine(&engine).executor(&pool).scratch(scratch).run(queries, cache, cache, output).unwrap();
        };
        let (mut warmed, mut preallocated) = (Scratch::new(), Scratch::preallocated(4).unwrap());
        layer(&mut warmed);
        assert_eq!(allocations_in(|| [&mut warmed, &mut preallocated].into_iter().for_each(&mut layer)), 0);
    }
}

pub fn warmed_up_recurrences_do_not_allocate() {
    let (engine, pool, dims) = (engine(), started_pool(), [50, 2, WIDTH]);
    let (x, gates) = (vec![f16::ZERO; 100 * WIDTH], [0.0; 100]);
    let (mut state, mut y) = (vec![0.0; 2 * WIDTH * WIDTH], vec![f16::ZERO; x.len()]);
    let (rows, gates) = (TensorRef::new(&x, &dims).unwrap(), TensorRef::new(&gates, &dims[..2]).unwrap());
    let mut layer = |scratch: &mut Scratch| {
        let recurrence = || Recurrence::new().engine(&engine).executor(&pool);
        let (weights, past) =
            (MatRef::row_major(&x, 4, WIDTH).unwrap(), TensorMut::new(&mut state, &[50, 3, WIDTH]).unwrap());
        recurrence()
            .scratch(scratch)
            .short_convolution(rows, weights, &[], past, TensorMut::new(&mut y, &dims).unwrap())
            .unwrap();
        let inputs = DeltaRule { queries: rows, keys: rows, values: rows, log_decays: gates, betas: gates };
        let state = TensorMut::new(&mut state, &[2, WIDTH, WIDTH]).unwrap();
        recurrence().scratch(scratch).gated_delta_rule(inputs, state, TensorMut::new(&mut y, &dims).unwrap()).unwrap();
    };
    let (mut warmed, mut preallocated) = (Scratch::new(), Scratch::preallocated(4).unwrap());
    layer(&mut warmed);
    assert_eq!(allocations_in(|| [&mut warmed, &mut preallocated].into_iter().for_each(&mut layer)), 0);
}
