//! The forward pass, and what it remembers of a text.

use millstone::{
    Attention, Grouped, MatMut, MatRef, Norm, Operand, Pool, Precision, Product, Projection, Result, Rotary, Routines,
    Step, TensorMut, TensorRef, f16,
};

use crate::model::Model;

/// A row for each token.
struct Rows<T> {
    values: Vec<T>,
    width: usize,
}

impl<T: millstone::Element> Rows<T> {
    fn new(tokens: usize, width: usize) -> Self {
        Self { values: vec![T::default(); tokens * width], width }
    }

    fn first(&self, tokens: usize) -> Result<MatRef<'_, T>> {
        MatRef::row_major(&self.values, tokens, self.width)
    }

    fn part(&mut self, first: usize, tokens: usize) -> Result<MatMut<'_, T>> {
        MatMut::row_major(&mut self.values[first * self.width..], tokens, self.width)
    }

    /// The first rows as `[heads, tokens, head size]`.
    fn by_head(&self, heads: usize, tokens: usize) -> Result<TensorRef<'_, T>> {
        TensorRef::new(&self.values, &[tokens, heads, self.width / heads.max(1)])?.permuted(&[1, 0, 2])
    }
}

pub struct Session<'a> {
    model: &'a Model,
    pool: &'a Pool,
    precision: Precision,
    /// The tokens that have been read.
    length: usize,
    /// Each layer's keys and values.
    caches: Vec<[Rows<f16>; 2]>,
    /// The cosines and sines of each position.
    angles: [Rows<f32>; 2],
    state: Rows<f32>,
    normed: Rows<f32>,
    queries: Rows<f32>,
    keys: Rows<f32>,
    attended: Rows<f32>,
    gate: Rows<f32>,
    up: Rows<f32>,
    logits: Rows<f32>,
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
        let cache = || Rows::new(capacity, layer.key.features());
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
        model.embeddings.read_rows(tokens, self.state.part(0, n)?)?;
        for index in 0..model.layers.len() {
            self.attend(index, n)?;
            self.feed_forward(index, n)?;
        }
        self.length += n;

        self.normalize(&model.final_norm, n)?;
        let (product, last) = (self.product(), &self.normed.values[(n - 1) * self.normed.width..]);
        product.linear(MatRef::row_major(last, 1, self.normed.width)?, &model.embeddings, self.logits.part(0, 1)?)?;
        let mut choice = [0];
        Routines::new().argmax(&self.logits.values, &mut choice)?;
        Ok(choice[0])
    }

    fn attend(&mut self, index: usize, n: usize) -> Result<()> {
        let (Model { config, layers, pairing, .. }, past) = (self.model, self.length);
        let (layer, heads, key_heads) = (&layers[index], config.num_attention_heads, config.num_key_value_heads);
        self.normalize(&layer.attention_norm, n)?;
        let (grouped, product) = (self.grouped(), self.product());
        let [keys, values] = &mut self.caches[index];
        // Values go straight into their cache, and keys once they are rotated.
        grouped.linear(
            self.normed.first(n)?,
            [
                Projection::new(&layer.query, self.queries.part(0, n)?),
                Projection::new(&layer.key, self.keys.part(0, n)?),
                Projection::new(&layer.value, values.part(past, n)?),
            ],
        )?;
        let [cos, sin] =
            self.angles.each_ref().map(|Rows { values, width }| MatRef::row_major(&values[past * width..], n, *width));
        let rotary = Rotary::new(*pairing, cos?, sin?);
        Routines::new().executor(self.pool).rotary(rotary.heads(heads), self.queries.part(0, n)?)?;
        Routines::new()
            .executor(self.pool)
            .rotary(rotary.heads(key_heads), (self.keys.first(n)?, keys.part(past, n)?))?;

        let attended = TensorMut::new(&mut self.attended.values, &[n, heads, self.attended.width / heads])?;
        Attention::new().causal().executor(self.pool).run(
            self.queries.by_head(heads, n)?,
            keys.by_head(key_heads, past + n)?,
            values.by_head(key_heads, past + n)?,
            attended.permuted(&[1, 0, 2])?,
        )?;
        product.beta(1.0).linear(self.attended.first(n)?, &layer.output, self.state.part(0, n)?)
    }

    fn feed_forward(&mut self, index: usize, n: usize) -> Result<()> {
        let layer = &self.model.layers[index];
        self.normalize(&layer.mlp_norm, n)?;
        self.grouped().linear(
            self.normed.first(n)?,
            [
                Projection::new(&layer.gate, self.gate.part(0, n)?).epilogue(&[Step::Silu]),
                Projection::new(&layer.up, self.up.part(0, n)?),
            ],
        )?;
        let gating = [Step::Mul(Operand::Matrix(self.gate.first(n)?))];
        Routines::new().executor(self.pool).map(&gating, self.up.part(0, n)?)?;
        self.product().beta(1.0).linear(self.up.first(n)?, &layer.down, self.state.part(0, n)?)
    }

    fn normalize(&mut self, scale: &[f32], n: usize) -> Result<()> {
        let norm = Norm::new(self.model.config.rms_norm_eps).scale(scale);
        Routines::new().executor(self.pool).rms_norm(norm, (self.state.first(n)?, self.normed.part(0, n)?))
    }

    fn product(&self) -> Product<'a> {
        Product::new().precision(self.precision).executor(self.pool)
    }

    fn grouped(&self) -> Grouped<'a> {
        Grouped::new().precision(self.precision).executor(self.pool)
    }
}
