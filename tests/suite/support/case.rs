//! A product described as data, and the result that it must have.

use millstone::dispatch::Choice;
use millstone::inventory::Kernel;
use millstone::{DataType, Engine, Executor, Float, Operand, PackedWeights, Plan, Product, Step};
use proptest::prelude::*;
use proptest::sample::select;

use super::matrix::{Lay, Matrix, Number, Place, Value, places};
use super::{FLOATS, hash};

/// Calls a generic method of a case with the case's type.
macro_rules! typed {
    ($case:ident.$method:ident $arguments:tt) => {
        match $case.data {
            DataType::F32 => $case.$method::<f32> $arguments,
            DataType::F64 => $case.$method::<f64> $arguments,
            other => panic!("cases are not computed in {other}"),
        }
    };
}

/// The call that computes a case.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Matmul,
    Planned,
    Packed,
}

/// The kind of a step's operand.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Scalar,
    PerColumn,
    PerRow,
    Matrix(Lay),
}

impl Kind {
    /// The strides of a matrix with the same slice and the same values.
    fn lay(self) -> Lay {
        match self {
            Self::Scalar => Lay { step: 0, direction: 0, ..Lay::ROWS },
            Self::PerColumn => Lay { direction: 0, ..Lay::ROWS },
            Self::PerRow => Lay { direction: 0, ..Lay::COLUMNS },
            Self::Matrix(lay) => lay,
        }
    }
}

/// An epilogue step without its data.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Add(Kind),
    Mul(Kind),
    Clamp(f64, f64),
    Relu,
}

impl Op {
    fn any() -> impl Strategy<Value = Self> {
        let kind = || {
            prop_oneof![select(&[Kind::Scalar, Kind::PerColumn, Kind::PerRow]), Lay::any_input().prop_map(Kind::Matrix)]
        };
        let bounds = select(&[Self::Relu, Self::Clamp(-9.5, 20.0), Self::Clamp(f64::NEG_INFINITY, 6.0)]);
        prop_oneof![kind().prop_map(Self::Add), kind().prop_map(Self::Mul), bounds]
    }
}

/// The data of a case.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    /// By feature and depth.
    pub weights: Value<'a>,
    /// By token and depth.
    pub activations: Value<'a>,
    /// By token and feature, before the call.
    pub output: Value<'a>,
    /// By token and feature, shifted by the step's position.
    pub operands: Value<'a>,
}

/// An integer from -4 to 4.
pub fn small(seed: usize, row: usize, col: usize) -> f64 {
    (hash(seed, row, col) % 9) as f64 - 4.0
}

/// A value between -1 and 1 that uses every bit.
pub fn fraction(seed: usize, row: usize, col: usize) -> f64 {
    hash(seed, row, col) as i64 as f64 / i64::MAX as f64
}

impl Values<'_> {
    /// Sums of these are exact in any order, so one oracle serves all kernels and block sizes. Epilogues do round.
    pub const EXACT: Self = Self {
        weights: &|row, col| small(1, row, col),
        activations: &|row, col| small(2, row, col),
        output: &|row, col| fraction(3, row, col),
        operands: &|row, col| 3.0 * fraction(4, row, col),
    };

    /// Sums of these show their order in their last bits.
    pub const INEXACT: Self = Self {
        weights: &|row, col| fraction(1, row, col),
        activations: &|row, col| fraction(2, row, col),
        ..Self::EXACT
    };

    pub const ONES: Self =
        Self { weights: &|_, _| 1.0, activations: &|_, _| 1.0, output: &|_, _| 1.0, operands: &|_, _| 1.0 };
}

/// `output = steps(alpha * activations * weightsᵀ + beta * output)`, with m x k weights and n x k activations.
#[derive(Clone, Debug)]
pub struct Case {
    pub data: DataType,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub api: Api,
    pub weights: Lay,
    pub activations: Lay,
    pub output: Lay,
    pub place: Place,
    pub alpha: f64,
    pub beta: f64,
    pub steps: Vec<Op>,
}

impl Case {
    /// A plain f32 product on packed weights.
    pub fn new(m: usize, k: usize, n: usize) -> Self {
        let (data, api, place) = (DataType::F32, Api::Packed, Place::Offset);
        let [weights, activations, output] = [Lay::ROWS; 3];
        Self { data, m, k, n, api, weights, activations, output, place, alpha: 1.0, beta: 0.0, steps: vec![] }
    }

    /// Any product of these sizes, which are m, k and n.
    pub fn any(sizes: impl Strategy<Value = (usize, usize, usize)>) -> impl Strategy<Value = Self> {
        let call = (select(&FLOATS), select(&[Api::Matmul, Api::Planned, Api::Packed]));
        let memory = (
            Lay::any_input(),
            Lay::any_input(),
            Lay::any_output(),
            select(&[Place::Offset, Place::AfterGuard, Place::BeforeGuard]),
        );
        let epilogue = prop_oneof![
            1 => Just((1.0, 0.0, vec![])),
            2 => (select(&[1.0, 1.0, 1.0, -0.3, 2.0, 0.0]), select(&[0.0, 0.0, 1.0, -0.7]), prop::collection::vec(Op::any(), 0..4)),
        ];
        (sizes, call, memory, epilogue).prop_map(
            |((m, k, n), (data, api), (weights, activations, output, place), (alpha, beta, steps))| Self {
                data,
                m,
                k,
                n,
                api,
                weights,
                activations,
                output,
                place,
                alpha,
                beta,
                steps,
            },
        )
    }

    /// The kernel that an engine runs it on.
    pub fn kernel(&self, engine: &Engine) -> &'static Kernel {
        self.choice(engine).kernel
    }

    pub fn choice(&self, engine: &Engine) -> Choice {
        typed!(self.choice_as(engine)).unwrap()
    }

    fn choice_as<T: Float + Number>(&self, engine: &Engine) -> millstone::Result<Choice> {
        let w = Matrix::<T>::new(self.m, self.k, self.weights, self.place, Values::ONES.weights);
        if self.api == Api::Packed {
            return engine.dispatcher().choose(&PackedWeights::for_engine(engine, w.view())?.query(
                self.n,
                T::TYPE,
                millstone::Precision::Exact,
            ));
        }
        let (x, y) = (self.activations.shape(self.n, self.k), self.output.shape(self.n, self.m));
        Ok(Plan::<T>::for_engine(engine, x, w.shape.transposed(), y)?.choice())
    }

    /// Asserts the right result on [`Values::EXACT`].
    #[track_caller]
    pub fn check(&self, engine: &Engine, executor: Option<&dyn Executor>) {
        self.assert_same(&self.run(engine, executor, Values::EXACT), &self.expected(Values::EXACT), "");
    }

    /// Asserts that two results are equal, counting all NaNs as one.
    #[track_caller]
    pub fn assert_same(&self, found: &[f64], expected: &[f64], context: &str) {
        assert_eq!(found.len(), expected.len());
        for ((token, feature), (found, expected)) in places(self.n, self.m).zip(found.iter().zip(expected)) {
            let same = found == expected || found.is_nan() && expected.is_nan();
            assert!(same, "token {token}, feature {feature} is {found}, not {expected}: {context} {self:?}");
        }
    }

    /// The library's result, token by token. Panics if the output's gaps were written.
    pub fn run(&self, engine: &Engine, executor: Option<&dyn Executor>, values: Values) -> Vec<f64> {
        let result = typed!(self.run_as(engine, executor, values));
        result.unwrap_or_else(|| panic!("a gap in the output was written: {self:?}"))
    }

    fn run_as<T: Float + Number>(
        &self,
        engine: &Engine,
        executor: Option<&dyn Executor>,
        values: Values,
    ) -> Option<Vec<f64>> {
        let &Self { m, k, n, place, .. } = self;
        let w = Matrix::<T>::new(m, k, self.weights, place, values.weights);
        let x = Matrix::<T>::new(n, k, self.activations, place, values.activations);
        let mut y = Matrix::<T>::new(n, m, self.output, place, values.output);

        let operands = self.operands(values);
        let steps = self.epilogue_steps(&operands);

        let mut product =
            Product::<T>::new().alpha(T::from_f64(self.alpha)).beta(T::from_f64(self.beta)).epilogue(&steps);
        if let Some(executor) = executor {
            product = product.executor(executor);
        }
        let outcome =
            match self.api {
                Api::Matmul => product.engine(engine).matmul(x.view(), w.view().t(), y.view_mut()),
                Api::Packed => PackedWeights::for_engine(engine, w.view())
                    .and_then(|packed| product.engine(engine).linear(x.view(), &packed, y.view_mut())),
                Api::Planned => Plan::for_engine(engine, x.shape, w.shape.transposed(), y.shape).and_then(|plan| {
                    match self.alpha == 1.0 && self.beta == 0.0 && steps.is_empty() && executor.is_none() {
                        true => plan.run(x.slice(), w.slice(), y.slice_mut()),
                        false => product.planned(&plan, x.slice(), w.slice(), y.slice_mut()),
                    }
                }),
            };
        outcome.unwrap_or_else(|error| panic!("{error}: {self:?}"));
        y.into_elements()
    }

    /// The data of each step that has any.
    pub fn operands<T: Number>(&self, values: Values) -> Vec<Option<Matrix<T>>> {
        let &Self { m, n, place, .. } = self;
        // A per-column operand keeps its length when there are no rows, and the other way round.
        let operand = |(index, op): (usize, &Op)| {
            let (Op::Add(kind) | Op::Mul(kind)) = op else { return None };
            let (rows, cols) = if let Kind::Matrix(_) = kind { (n, m) } else { (n.max(1), m.max(1)) };
            Some(Matrix::<T>::new(rows, cols, kind.lay(), place, &|row, col| (values.operands)(row + index, col)))
        };
        self.steps.iter().enumerate().map(operand).collect()
    }

    pub fn epilogue_steps<'a, T: Float + Number>(&self, operands: &'a [Option<Matrix<T>>]) -> Vec<Step<'a, T>> {
        self.steps.iter().zip(operands).map(|(&op, data)| self.step(op, data.as_ref())).collect()
    }

    fn step<'a, T: Float + Number>(&self, op: Op, data: Option<&'a Matrix<T>>) -> Step<'a, T> {
        let operand = |kind| match (kind, data.unwrap()) {
            (Kind::Scalar, data) => Operand::Scalar(data.slice()[0]),
            (Kind::PerColumn, data) => Operand::PerColumn(&data.slice()[..self.m]),
            (Kind::PerRow, data) => Operand::PerRow(&data.slice()[..self.n]),
            (Kind::Matrix(_), data) => Operand::Matrix(data.view()),
        };
        match op {
            Op::Add(kind) => Step::Add(operand(kind)),
            Op::Mul(kind) => Step::Mul(operand(kind)),
            Op::Clamp(min, max) => Step::Clamp { min: T::from_f64(min), max: T::from_f64(max) },
            Op::Relu => Step::Relu,
        }
    }

    /// The right result on integer weights and activations. It sums integers, which emulators do much faster.
    pub fn expected(&self, values: Values) -> Vec<f64> {
        let &Self { m, k, n, .. } = self;
        let integers = |rows, lay: Lay, value| -> Vec<i16> {
            places(rows, k).map(|(row, col)| lay.read(value, row, col) as i16).collect()
        };
        let (w, x) = (integers(m, self.weights, values.weights), integers(n, self.activations, values.activations));
        let output = |(token, feature): (usize, usize)| {
            let pairs = w[feature * k..][..k].iter().zip(&x[token * k..][..k]);
            let sum = pairs.fold(0i32, |sum, (&w, &x)| sum.wrapping_add(i32::from(w) * i32::from(x)));
            self.epilogue(sum.into(), values, token, feature)
        };
        places(n, m).map(output).collect()
    }

    /// The output that a sum leads to.
    pub fn epilogue(&self, sum: f64, values: Values, token: usize, feature: usize) -> f64 {
        // A sum or product of two f32s, rounded to f64 and then to f32, is the f32 result.
        let round = |value: f64| if self.data == DataType::F32 { value as f32 as f64 } else { value };
        let old = round((values.output)(token, feature));
        let blended = round(round(round(self.alpha) * sum) + round(round(self.beta) * old));
        self.steps.iter().enumerate().fold(blended, |value, (index, op)| {
            let operand =
                |kind: Kind| round(kind.lay().read(&|row, col| (values.operands)(row + index, col), token, feature));
            match *op {
                Op::Add(kind) => round(value + operand(kind)),
                Op::Mul(kind) => round(value * operand(kind)),
                Op::Clamp(min, max) => value.clamp(min, max),
                Op::Relu => value.max(0.0),
            }
        })
    }
}
