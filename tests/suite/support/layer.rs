//! A product on narrow weights described as data, and the result that it must have.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use millstone::dispatch::{Choice, Query};
use millstone::inventory::{Kernel, Summation};
use millstone::selftest::Sample;
use millstone::{
    DataType, Element, Engine, Executor, Format, PackedWeights, Precision, Product, Quantization, bf16, f16,
};

use super::case::{Case, Values};
use super::matrix::{Matrix, Number, places};
use super::{engine, sample};

/// Evaluates an expression with a type named for a [`DataType`].
macro_rules! with_type {
    ($data:expr, $name:ident => $body:expr) => {
        with_type!(@ $data, $name, $body, F32 f32, F16 f16, Bf16 bf16, I8 i8, U8 u8, I32 i32)
    };
    (@ $data:expr, $name:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $data {
            $(DataType::$variant => {
                type $name = $type;
                $body
            })*
            other => panic!("{other} is not among the types"),
        }
    };
}
#[cfg(feature = "attention")]
pub(crate) use with_type;

/// Every format in the build but `f32` and `f64`.
pub fn narrow_formats() -> impl Iterator<Item = Format> + Clone {
    let is_built = |format| cfg!(feature = "full") || engine().dispatcher().choose(&Query::new(format)).is_ok();
    Format::ALL.iter().copied().filter(move |&format| ![Format::F32, Format::F64].contains(&format) && is_built(format))
}

/// Each narrow format in each precision.
pub fn modes() -> impl Iterator<Item = (Format, Precision)> + Clone {
    narrow_formats().flat_map(|format| Precision::ALL.iter().map(move |&precision| (format, precision)))
}

/// Seeded weights at least this deep, packed too.
pub fn weights(format: Format, m: usize, k: usize, seed: usize) -> (Sample, PackedWeights) {
    let sample = Sample::new(format, m, k.next_multiple_of(Sample::depth_step(format)), seed).unwrap();
    let packed = sample.packed(m).unwrap();
    (sample, packed)
}

/// The value of this type that is nearest.
pub fn nearest(data: DataType, value: f64) -> f64 {
    with_type!(data, T => T::nearest(value).value())
}

/// The host's engine with this kernel forced. Each is built once.
pub fn forcing(kernel: &'static Kernel) -> Engine {
    static ENGINES: LazyLock<Mutex<HashMap<&str, Engine>>> = LazyLock::new(Mutex::default);
    ENGINES.lock().unwrap().entry(kernel.name).or_insert_with(|| engine().forcing(kernel.name).unwrap()).clone()
}

/// A call of `linear`. Its case gives the strides, the epilogue and n.
#[derive(Clone, Debug)]
pub struct Layer {
    pub case: Case,
    pub precision: Precision,
    pub f16_sums: bool,
    pub x: DataType,
    pub y: DataType,
    /// Of 8-bit activations: one of each, or one for each token.
    pub scales: Vec<f32>,
    pub zero_points: Vec<i32>,
    /// The scale and the zero point of an 8-bit output.
    pub output: (f32, i32),
}

impl Layer {
    /// A plain product from `f32` to `f32`.
    pub fn new(weights: &PackedWeights, n: usize, precision: Precision) -> Self {
        let (case, [x, y]) = (Case::new(weights.features(), weights.depth(), n), [DataType::F32; 2]);
        Self { case, precision, f16_sums: false, x, y, scales: vec![1.0], zero_points: vec![0], output: (1.0, 0) }
    }

    pub fn types(self, x: DataType, y: DataType) -> Self {
        Self { x, y, ..self }
    }

    pub fn tokens(&self, n: usize) -> Self {
        Self { case: Case { n, ..self.case.clone() }, ..self.clone() }
    }

    pub fn query(&self, weights: &PackedWeights) -> Query {
        weights.query(self.case.n, self.x, self.precision).types(self.x, self.y).allow_f16_sums(self.f16_sums)
    }

    pub fn choice(&self, engine: &Engine, weights: &PackedWeights) -> Choice {
        engine.dispatcher().choose(&self.query(weights)).unwrap()
    }

    /// An engine for each kernel that can serve it here, directly or through an extractor. Low effort takes a share.
    pub fn on_every_kernel(&self, weights: &PackedWeights) -> Vec<(&'static Kernel, Engine)> {
        let ways: Vec<_> = engine().dispatcher().suitable(&self.query(weights)).collect();
        let forced: Vec<_> = sample(ways).map(|way| (way.kernel, forcing(way.kernel))).collect();
        assert!(
            !forced.is_empty() && forced.iter().all(|(kernel, engine)| self.choice(engine, weights).kernel == *kernel)
        );
        forced
    }

    /// The library's result, token by token. Panics if the output's gaps were written.
    pub fn run(&self, engine: &Engine, weights: &PackedWeights, values: Values) -> Vec<f64> {
        self.run_on(engine, None, weights, values)
    }

    pub fn run_on(
        &self,
        engine: &Engine,
        executor: Option<&dyn Executor>,
        weights: &PackedWeights,
        values: Values,
    ) -> Vec<f64> {
        let operands = self.case.operands(values);
        let steps = self.case.epilogue_steps(&operands);
        let product =
            Product::new().engine(engine).precision(self.precision).allow_f16_sums(self.f16_sums).epilogue(&steps);
        let mut product = product.alpha(self.case.alpha as f32).beta(self.case.beta as f32);
        if let Some(executor) = executor {
            product = product.executor(executor);
        }
        if self.x.is_byte() {
            product = product.input_quantization(Quantization { scales: &self.scales, zero_points: &self.zero_points });
        }
        if self.y.is_byte() {
            product = product.output_quantization(self.output.0, self.output.1);
        }
        with_type!(self.x, X => with_type!(self.y, Y => self.call::<X, Y>(product, weights, values)))
    }

    fn call<X: Number, Y: Number + Element<Epilogue = f32>>(
        &self,
        product: Product,
        weights: &PackedWeights,
        values: Values,
    ) -> Vec<f64> {
        let Case { m, k, n, place, .. } = self.case;
        let x = Matrix::<X>::new(n, k, self.case.activations, place, values.activations);
        let mut y = Matrix::<Y>::new(n, m, self.case.output, place, values.output);
        product.linear(x.view(), weights, y.view_mut()).unwrap_or_else(|error| panic!("{error}: {self:?}"));
        y.into_elements().unwrap_or_else(|| panic!("a gap in the output was written: {self:?}"))
    }

    /// Asserts the right result, bit for bit.
    #[track_caller]
    pub fn check(
        &self,
        engine: &Engine,
        executor: Option<&dyn Executor>,
        weights: &(Sample, PackedWeights),
        values: Values,
    ) {
        let (found, (sample, packed)) = (self.run_on(engine, executor, &weights.1, values), weights);
        let (sums, scales) = (self.sums(engine, weights, values), sample.integer_scales());
        let output = |((token, feature), sum)| {
            self.finish(sum, scales.as_ref().map(|scales: &Vec<f32>| scales[feature]), values, token, feature)
        };
        let expected: Vec<_> = places(self.case.n, self.case.m).zip(sums).map(output).collect();
        self.case.assert_same(&found, &expected, &format!("{packed:?} {:?} {self:?}", self.choice(engine, packed)));
    }

    fn sums(&self, engine: &Engine, (sample, packed): &(Sample, PackedWeights), values: Values) -> Vec<f64> {
        let kernel = self.choice(engine, packed).kernel;
        let token_sums = |token: usize| {
            let zero_point = if self.x.is_byte() { self.zero_points[token % self.zero_points.len()] } else { 0 };
            let read = |depth| nearest(self.x, self.case.activations.read(values.activations, token, depth));
            let row: Vec<_> = (0..self.case.k).map(|depth| (read(depth) - f64::from(zero_point)) as f32).collect();
            sample.sums(kernel, &row).unwrap()
        };
        let expected: Vec<_> = (0..self.case.n).flat_map(token_sums).collect();
        if kernel.summation != Summation::Pairs {
            return expected.iter().map(|sum| sum.value).collect();
        }
        // The hardware's own sums are held to their bound, and the epilogue to them.
        let case = Case { alpha: 1.0, beta: 0.0, steps: vec![], ..self.case.clone() };
        let sums = Self { case, y: DataType::F32, ..self.clone() }.run(engine, packed, values);
        assert!(expected.iter().zip(&sums).all(|(expected, &sum)| expected.admits(sum)), "{kernel:?} {self:?}");
        sums
    }

    fn finish(&self, mut sum: f64, weight_scale: Option<f32>, values: Values, token: usize, feature: usize) -> f64 {
        let (mut scale, zero_point) = if self.y.is_byte() { self.output } else { (1.0, 0) };
        if self.y == DataType::I32 {
            return sum;
        }
        if let Some(weight_scale) = weight_scale.filter(|_| self.x.is_byte() && self.case.alpha != 0.0) {
            // With no epilogue between them, the three scales make one factor, as in ONNX.
            let is_plain = self.case.alpha == 1.0 && self.case.beta == 0.0 && self.case.steps.is_empty();
            let divisor = if is_plain { std::mem::replace(&mut scale, 1.0) } else { 1.0 };
            sum = (sum as f32 * (self.scales[token % self.scales.len()] * weight_scale / divisor)).into();
        }
        let value = self.case.epilogue(sum, values, token, feature);
        let quantized = f64::from((value as f32 / scale).round_ties_even()) + f64::from(zero_point);
        nearest(self.y, if self.y.is_byte() { quantized } else { value })
    }
}
