//! The forward pass, and what it remembers of a text.

use std::ops::Range;

use millstone::{
    Attention, Format, Grouped, MatMut, MatRef, Norm, Operand, Pool, Precision, Product, Projection, Result, Rotary,
    Routines, Step, TensorMut, TensorRef,
};

use crate::model::Model;

/// A row for each token.
struct Rows {
    values: Vec<f32>,
    width: usize,
}

impl Rows {
    fn new(tokens: usize, width: usize) -> Self {
        Self { values: vec![0.0; tokens * width], width }
    }

    fn get(&self, tokens: Range<usize>) -> Result<MatRef<'_, f32>> {
        MatRef::row_major(&self.values, tokens.end, self.width)?.slice_rows(tokens)
    }

    fn first_mut(&mut self, tokens: usize) -> Result<MatMut<'_, f32>> {
        MatMut::row_major(&mut self.values, tokens, self.width)
    }

    /// The first rows as attention takes them, `[heads, tokens, head size]`, which is only a matter of strides.
    fn heads(&self, tokens: usize, heads: usize) -> Result<TensorRef<'_, f32>> {
        TensorRef::new(&self.values, &[tokens, heads, self.width / heads])?.permuted(&[1, 0, 2])
    }

    fn heads_mut(&mut self, tokens: usize, heads: usize) -> Result<TensorMut<'_, f32>> {
        TensorMut::new(&mut self.values, &[tokens, heads, self.width / heads])?.permuted(&[1, 0, 2])
    }
}

/// Keys or values as `[heads, capacity, bytes of a row]`, so that attention reads each head as one stream.
struct Cache {
    bytes: Vec<u8>,
    dims: [usize; 3],
}

impl Cache {
    fn first_mut(&mut self, tokens: usize) -> Result<TensorMut<'_, u8>> {
        TensorMut::new(&mut self.bytes, &self.dims)?.slice(1, ..tokens)
    }
}

#[derive(Clone, Copy)]
pub struct Options {
    pub precision: Precision,
    /// The format of the KV cache.
    pub cache: Format,
    /// The most tokens of a text.
    pub capacity: usize,
    /// The most tokens that go through the layers together. No result depends on it.
    pub chunk: usize,
}

pub struct Session<'a> {
    model: &'a Model,
    pool: &'a Pool,
    options: Options,
    /// The tokens that have been read.
    length: usize,
    /// Each layer's keys and values.
    caches: Vec<[Cache; 2]>,
    /// The cosines and sines of each position.
    angles: [Rows; 2],
    state: Rows,
    normed: Rows,
    queries: Rows,
    keys: Rows,
    values: Rows,
    attended: Rows,
    gate: Rows,
    up: Rows,
    logits: Rows,
}

impl<'a> Session<'a> {
    pub fn new(model: &'a Model, pool: &'a Pool, options: Options) -> Result<Self> {
        let (layer, Options { capacity, chunk, .. }) = (&model.layers[0], options);
        let pairs = layer.query.features() / model.config.num_attention_heads / 2;
        let angle = |index: usize| {
            (index / pairs) as f64 * model.config.rope_theta.powf(-((index % pairs) as f64) / pairs as f64)
        };
        let table = |wave: fn(f64) -> f64| (0..capacity * pairs).map(|index| wave(angle(index)) as f32).collect();
        let dims = [model.config.num_key_value_heads, capacity, options.cache.row_bytes(2 * pairs)?];
        let cache = || Cache { bytes: vec![0; dims.iter().product()], dims };
        Ok(Self {
            model,
            pool,
            options,
            length: 0,
            caches: model.layers.iter().map(|_| [cache(), cache()]).collect(),
            angles: [f64::cos, f64::sin].map(|wave| Rows { values: table(wave), width: pairs }),
            state: Rows::new(chunk, model.embeddings.depth()),
            normed: Rows::new(chunk, model.embeddings.depth()),
            queries: Rows::new(chunk, layer.query.features()),
            keys: Rows::new(chunk, layer.key.features()),
            values: Rows::new(chunk, layer.value.features()),
            attended: Rows::new(chunk, layer.query.features()),
            gate: Rows::new(chunk, layer.gate.features()),
            up: Rows::new(chunk, layer.up.features()),
            logits: Rows::new(1, model.embeddings.features()),
        })
    }

    pub fn forget(&mut self) {
        self.length = 0;
    }

    /// Reads one or more tokens, and gives the likeliest next one.
    pub fn read(&mut self, tokens: &[usize]) -> Result<usize> {
        let (model, mut n) = (self.model, 0);
        for chunk in tokens.chunks(self.options.chunk) {
            n = chunk.len();
            model.embeddings.read_rows(chunk, self.state.first_mut(n)?)?;
            for index in 0..model.layers.len() {
                self.attend(index, n)?;
                self.feed_forward(index, n)?;
            }
            self.length += n;
        }

        self.normalize(&model.final_norm, n)?;
        self.product().linear(self.normed.get(n - 1..n)?, &model.embeddings, self.logits.first_mut(1)?)?;
        let mut choice = [0];
        Routines::new().argmax(self.logits(), &mut choice)?;
        Ok(choice[0])
    }

    /// Those of the last token that was read.
    pub fn logits(&self) -> &[f32] {
        &self.logits.values
    }

    fn attend(&mut self, index: usize, n: usize) -> Result<()> {
        let Model { config, layers, pairing, .. } = self.model;
        let (layer, tokens) = (&layers[index], self.length..self.length + n);
        self.normalize(&layer.attention_norm, n)?;
        self.grouped().linear(
            self.normed.get(0..n)?,
            [
                Projection::new(&layer.query, self.queries.first_mut(n)?),
                Projection::new(&layer.key, self.keys.first_mut(n)?),
                Projection::new(&layer.value, self.values.first_mut(n)?),
            ],
        )?;

        let [cos, sin] = self.angles.each_ref().map(|table| table.get(tokens.clone()));
        let (rotary, heads, kv_heads) =
            (Rotary::new(*pairing, cos?, sin?), config.num_attention_heads, config.num_key_value_heads);
        self.routines().rotary(rotary.heads(heads), self.queries.first_mut(n)?)?;
        self.routines().rotary(rotary.heads(kv_heads), self.keys.first_mut(n)?)?;

        let (pool, format) = (self.pool, self.options.cache);
        let attention = || Attention::new().causal().cache_formats(format, format).executor(pool);
        let [keys, values] = self.caches[index].each_mut().map(|cache| cache.first_mut(tokens.end));
        let (mut keys, mut values) = (keys?, values?);
        attention().append_keys(self.keys.heads(n, kv_heads)?, keys.reborrow())?;
        attention().append_values(self.values.heads(n, kv_heads)?, values.reborrow())?;
        attention().run(
            self.queries.heads(n, heads)?,
            keys.as_ref(),
            values.as_ref(),
            self.attended.heads_mut(n, heads)?,
        )?;
        self.product().beta(1.0).linear(self.attended.get(0..n)?, &layer.output, self.state.first_mut(n)?)
    }

    fn feed_forward(&mut self, index: usize, n: usize) -> Result<()> {
        let layer = &self.model.layers[index];
        self.normalize(&layer.mlp_norm, n)?;
        self.grouped().linear(
            self.normed.get(0..n)?,
            [
                Projection::new(&layer.gate, self.gate.first_mut(n)?).epilogue(&[Step::Silu]),
                Projection::new(&layer.up, self.up.first_mut(n)?),
            ],
        )?;
        let gating = [Step::Mul(Operand::Matrix(self.gate.get(0..n)?))];
        self.routines().map(&gating, self.up.first_mut(n)?)?;
        self.product().beta(1.0).linear(self.up.get(0..n)?, &layer.down, self.state.first_mut(n)?)
    }

    fn normalize(&mut self, scale: &[f32], n: usize) -> Result<()> {
        let norm = Norm::new(self.model.config.rms_norm_eps).scale(scale);
        self.routines().rms_norm(norm, (self.state.get(0..n)?, self.normed.first_mut(n)?))
    }

    fn routines(&self) -> Routines<'a> {
        Routines::new().executor(self.pool)
    }

    fn product(&self) -> Product<'a> {
        Product::new().precision(self.options.precision).executor(self.pool)
    }

    fn grouped(&self) -> Grouped<'a> {
        Grouped::new().precision(self.options.precision).executor(self.pool)
    }
}
