//! The forward pass, and what it remembers of a text.

use std::ops::Range;

use millstone::{
    Attention, Grouped, MatMut, MatRef, Norm, Operand, Pool, Precision, Product, Projection, Result, Rotary, Routines,
    Shape, Step, TensorMut, TensorRef, f16,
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
        MatRef::row_major(&self.values[tokens.start * self.width..], tokens.len(), self.width)
    }

    fn first_mut(&mut self, tokens: usize) -> Result<MatMut<'_, f32>> {
        MatMut::row_major(&mut self.values, tokens, self.width)
    }
}

/// Keys or values as `[heads, capacity, head size]`, so that attention reads each head as one stream.
struct Cache {
    values: Vec<f16>,
    dims: [usize; 3],
}

impl Cache {
    /// Stores the first rows as these tokens.
    fn store(&mut self, rows: &Rows, tokens: Range<usize>) -> Result<()> {
        let [_, capacity, size] = self.dims;
        for (head, stored) in self.values.chunks_mut((capacity * size).max(1)).enumerate() {
            let shape = Shape::strided(tokens.len(), size, rows.width as isize, 1);
            let source = MatRef::new(&rows.values[head * size..], shape)?;
            Routines::new().map(&[], (source, &mut stored[tokens.start * size..tokens.end * size]))?;
        }
        Ok(())
    }

    fn first(&self, tokens: usize) -> Result<TensorRef<'_, f16>> {
        let [heads, capacity, size] = self.dims;
        TensorRef::strided(&self.values, &[heads, tokens, size], &[(capacity * size) as isize, size as isize, 1])
    }
}

pub struct Session<'a> {
    model: &'a Model,
    pool: &'a Pool,
    precision: Precision,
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
    /// With room for a text of `capacity` tokens, which are read up to `batch` at a time.
    pub fn new(model: &'a Model, pool: &'a Pool, precision: Precision, capacity: usize, batch: usize) -> Self {
        let layer = &model.layers[0];
        let pairs = layer.query.features() / model.config.num_attention_heads / 2;
        let angle = |index: usize| {
            (index / pairs) as f64 * model.config.rope_theta.powf(-((index % pairs) as f64) / pairs as f64)
        };
        let table = |wave: fn(f64) -> f64| (0..capacity * pairs).map(|index| wave(angle(index)) as f32).collect();
        let dims = [model.config.num_key_value_heads, capacity, 2 * pairs];
        let cache = || Cache { values: vec![f16::ZERO; dims.iter().product()], dims };
        Self {
            model,
            pool,
            precision,
            length: 0,
            caches: model.layers.iter().map(|_| [cache(), cache()]).collect(),
            angles: [f64::cos, f64::sin].map(|wave| Rows { values: table(wave), width: pairs }),
            state: Rows::new(batch, model.embeddings.depth()),
            normed: Rows::new(batch, model.embeddings.depth()),
            queries: Rows::new(batch, layer.query.features()),
            keys: Rows::new(batch, layer.key.features()),
            values: Rows::new(batch, layer.value.features()),
            attended: Rows::new(batch, layer.query.features()),
            gate: Rows::new(batch, layer.gate.features()),
            up: Rows::new(batch, layer.up.features()),
            logits: Rows::new(1, model.embeddings.features()),
        }
    }

    pub fn forget(&mut self) {
        self.length = 0;
    }

    /// Reads one or more tokens, and gives the likeliest next one.
    pub fn read(&mut self, tokens: &[usize]) -> Result<usize> {
        let (model, n) = (self.model, tokens.len());
        model.embeddings.read_rows(tokens, self.state.first_mut(n)?)?;
        for index in 0..model.layers.len() {
            self.attend(index, n)?;
            self.feed_forward(index, n)?;
        }
        self.length += n;

        self.normalize(&model.final_norm, n)?;
        self.product().linear(self.normed.get(n - 1..n)?, &model.embeddings, self.logits.first_mut(1)?)?;
        let mut choice = [0];
        Routines::new().argmax(&self.logits.values, &mut choice)?;
        Ok(choice[0])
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
        let (rotary, heads) = (Rotary::new(*pairing, cos?, sin?), config.num_attention_heads);
        self.routines().rotary(rotary.heads(heads), self.queries.first_mut(n)?)?;
        self.routines().rotary(rotary.heads(config.num_key_value_heads), self.keys.first_mut(n)?)?;
        let [keys, values] = &mut self.caches[index];
        keys.store(&self.keys, tokens.clone())?;
        values.store(&self.values, tokens.clone())?;

        // Attention takes heads before tokens, which is only a matter of strides.
        let (dims, order) = ([n, heads, self.queries.width / heads], [1, 0, 2]);
        Attention::new().causal().executor(self.pool).run(
            TensorRef::new(&self.queries.values, &dims)?.permuted(&order)?,
            keys.first(tokens.end)?,
            values.first(tokens.end)?,
            TensorMut::new(&mut self.attended.values, &dims)?.permuted(&order)?,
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
        Product::new().precision(self.precision).executor(self.pool)
    }

    fn grouped(&self) -> Grouped<'a> {
        Grouped::new().precision(self.precision).executor(self.pool)
    }
}
