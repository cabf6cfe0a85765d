//! Epilogues, and the other options of a product.

use millstone::{Float, Operand, Precision, Product, Result, Step, TensorRef, f16};

use super::Dice;
use super::array::{Array, Terms, Value};

/// What steps borrow.
pub struct Operands<T> {
    per_row: Box<[T]>,
    per_column: Box<[T]>,
    matrix: Option<Array<T>>,
    halves: Option<Array<f16>>,
    batch: Option<Array<T>>,
}

impl<T: Float + Value> Operands<T> {
    /// For an output whose last two dimensions are its rows and columns.
    pub fn new(dice: &mut Dice, dims: &[usize]) -> Self {
        let matrix = &dims[dims.len() - 2..];
        Self {
            per_row: dice.values(matrix[0]).unwrap_or_default(),
            per_column: dice.values(matrix[1]).unwrap_or_default(),
            matrix: dice.input(matrix).ok(),
            halves: dice.input(matrix).ok(),
            batch: dice.input(dims).ok(),
        }
    }

    pub fn batch(&self) -> Option<TensorRef<'_, T>> {
        self.batch.as_ref()?.tensor().ok()
    }

    pub fn steps<'a>(&'a self, dice: &mut Dice, batch: &'a Option<TensorRef<'a, T>>) -> Vec<Step<'a, T>> {
        let count = dice.pick(&[0, 0, 1, 2, 3]);
        let step = |_| {
            let (a, b) = (T::nearest(dice.float()), T::nearest(dice.float()));
            let operand = match dice.below(8) {
                ..3 => Some(Operand::PerColumn(&self.per_column[..])),
                3 => Some(Operand::PerRow(&self.per_row[..])),
                4 => self.matrix.as_ref().and_then(|array| array.matrix().ok()).map(Operand::Matrix),
                5 => self.halves.as_ref().and_then(|array| array.matrix().ok()).map(Operand::F16),
                6 => batch.as_ref().map(Operand::Batch),
                _ => None,
            };
            let (y, clamp) = (operand.unwrap_or(Operand::Scalar(a)), Step::Clamp { min: -a, max: b });
            let swiglu = Step::ClampedSwiglu { up: y, alpha: a, limit: b };
            dice.pick(&[Step::Add(y), Step::Add(y), Step::Mul(y), clamp, Step::Relu, Step::Div(y), Step::Gelu, swiglu])
        };
        (0..count).map(step).collect()
    }
}

impl Dice<'_> {
    pub fn precision(&mut self) -> Precision {
        self.pick(Precision::ALL)
    }

    /// The terms of an input of these rows: mostly there if it has bytes, and seldom otherwise.
    pub fn input_terms<X: Value>(&mut self, rows: usize) -> Result<Option<Terms>> {
        (X::TYPE.is_byte() != self.one_in(32)).then(|| self.terms(rows)).transpose()
    }

    /// Options that mostly suit an output of type `Y`.
    pub fn product<'a, Y: Value>(
        &mut self,
        steps: &'a [Step<'a, Y::Epilogue>],
        input: &'a Option<Terms>,
    ) -> Product<'a, Y::Epilogue> {
        let mut product = Product::new().epilogue(steps).precision(self.precision()).allow_f16_sums(self.one_in(2));
        let mut factor = |usual: f32| Float::from_f64(self.maybe(6, Self::float).unwrap_or(usual).into());
        product = product.alpha(factor(1.0)).beta(factor(0.0));
        if Y::TYPE.is_byte() != self.one_in(32) {
            product = product.output_quantization(self.float(), self.zero_point());
        }
        match input {
            Some(terms) => product.input_quantization(terms.get()),
            None => product,
        }
    }
}
