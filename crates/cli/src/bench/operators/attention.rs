//! Attention, for a prompt and for one token, on an f16 KV cache.

use std::rc::Rc;

use fastrand::Rng;
use millstone::{Attention, TensorMut, TensorRef, f16};

use super::{Case, random};

#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    key_heads: usize,
    queries: usize,
    keys: usize,
    width: usize,
    causal: bool,
}

const CASES: &[Sizes] = &[
    Sizes { heads: 12, key_heads: 12, queries: 128, keys: 128, width: 64, causal: false },
    Sizes { heads: 9, key_heads: 3, queries: 512, keys: 512, width: 64, causal: true },
    Sizes { heads: 32, key_heads: 8, queries: 1, keys: 1024, width: 128, causal: true },
];

pub fn cases(rng: &mut Rng) -> Vec<Case> {
    CASES.iter().map(|&sizes| case(sizes, rng)).collect()
}

fn case(sizes @ Sizes { heads, key_heads, queries, keys, width, causal }: Sizes, rng: &mut Rng) -> Case {
    let (dims, key_dims) = ([heads, queries, width], [key_heads, keys, width]);
    let q = random(dims.iter().product(), 4.0, rng);
    let cache: [Rc<[f16]>; 2] =
        [(); 2].map(|()| random(key_dims.iter().product(), 1.0, rng).iter().copied().map(f16::from_f32).collect());
    let scores: usize = (0..queries).map(|query| sizes.seen_by(query)).sum();
    let (own_q, own_cache) = (q.clone(), cache.clone());
    Case {
        operator: if causal { "attention, causal" } else { "attention" }.into(),
        shape: format!("{heads}x{queries}x{width} on {key_heads}x{keys}x{width}"),
        operations: Some(4 * heads * scores * width),
        outputs: q.len(),
        reference: Box::new(move |place| sizes.output(&own_q, &own_cache, place)),
        run: Box::new(move |bench, y| {
            let call = Attention::new().engine(bench.engine).executor(bench.pool);
            let [k, v] = cache.each_ref().map(|held| TensorRef::new(held, &key_dims));
            if causal { call.causal() } else { call }.run(TensorRef::new(&q, &dims)?, k?, v?, TensorMut::new(y, &dims)?)
        }),
    }
}

impl Sizes {
    fn seen_by(self, query: usize) -> usize {
        if self.causal { self.keys - self.queries + query + 1 } else { self.keys }
    }

    fn output(self, q: &[f32], [k, v]: &[Rc<[f16]>; 2], place: usize) -> f64 {
        let (row, width) = (place / self.width, self.width);
        let first_key = row / self.queries / (self.heads / self.key_heads) * self.keys;
        let (mut weighted, mut total) = (0.0, 0.0);
        for key in first_key..first_key + self.seen_by(row % self.queries) {
            let terms =
                q[row * width..][..width].iter().zip(&k[key * width..]).map(|(&q, k)| f64::from(q) * k.to_f64());
            let weight = (terms.sum::<f64>() / (width as f64).sqrt()).exp();
            (weighted, total) = (weighted + weight * v[key * width + place % width].to_f64(), total + weight);
        }
        weighted / total
    }
}
