//! The plans of attention.

use millstone::{Attention, TensorMut, TensorRef, f16};
use proptest::prelude::*;

use super::call::{Call, Outcome, at, hold_to_plans};
use crate::support::case::fraction;
use crate::support::matrix::Number;

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub kv_heads: usize,
    /// The query heads that share each KV head.
    pub group: usize,
    pub tokens: usize,
    pub keys: usize,
    pub size: usize,
    pub is_causal: bool,
}

/// On a KV cache of this type.
pub fn attention<T: Number>(heads: Heads) -> Call {
    fn values<T: Number>(seed: usize, dims: [usize; 4]) -> Vec<T> {
        (0..dims.iter().product()).map(|index| T::nearest(fraction(seed, index, 0))).collect()
    }
    let Heads { kv_heads, group, tokens, keys, size, is_causal } = heads;
    let (queries, cache) = ([1, kv_heads * group, tokens, size], [1, kv_heads, keys, size]);
    let (q, k, v) = (values::<f32>(1, queries), values::<T>(2, cache), values::<T>(3, cache));
    Call::new((T::TYPE, heads), move |mut site| {
        let mut output = vec![0.0f32; q.len()];
        let (q, y) = (TensorRef::new(&q, &queries).unwrap(), TensorMut::new(&mut output, &queries).unwrap());
        let [k, v] = [&k, &v].map(|values| TensorRef::new(values, &cache).unwrap());
        let attention = at!(site, if is_causal { Attention::new().causal() } else { Attention::new() });
        let specs = [(&q).into(), (&k).into(), (&v).into(), (&y).into()];
        let named = site.engine.dispatcher().plan_attention(&attention, specs);
        attention.run(q, k, v, y).unwrap();
        Outcome { named: Some(named.unwrap()), output: output.into_iter().map(f64::from).collect() }
    })
}

#[test]
fn attention_runs_its_plan() {
    let lengths = prop_oneof![(1..4usize, 1..3000usize), (1..130usize, 1..200usize)];
    let calls = (1..4usize, 1..5usize, lengths, prop_oneof![1..40usize, Just(64)], any::<[bool; 2]>());
    let calls = calls.prop_map(|(kv_heads, group, (tokens, keys), size, [is_causal, is_narrow])| {
        let heads = Heads { kv_heads, group, tokens, keys, size, is_causal };
        if is_narrow { attention::<f16>(heads) } else { attention::<f32>(heads) }
    });
    hold_to_plans(100, calls).assert_complete("attention", true);
}
