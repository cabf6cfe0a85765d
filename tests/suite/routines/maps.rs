//! Lists of steps, over any types and strides, and in a product's epilogue.

use millstone::{MatMut, MatRef, Operand, Product, Routines, Step, bf16, f16};
use proptest::prelude::*;

use super::{ACTIVATIONS, coarse, fine, on, same};
use crate::support::matrix::{Lay, Matrix, Number, Place, places};
use crate::support::{Spawner, cases, engines};

/// Sizes of one block and of many, in either direction.
pub fn sizes() -> impl Strategy<Value = (usize, usize)> {
    prop_oneof![6 => (0..20usize, 0..90usize), 1 => (1..4usize, 2000..18000usize), 1 => (150..600usize, 1..140usize)]
}

pub fn guards() -> impl Strategy<Value = Place> {
    prop::sample::select(&[Place::Offset, Place::AfterGuard, Place::BeforeGuard][..])
}

/// What a step makes of a value in a row and a column.
type Reference<'a> = &'a dyn Fn(f32, usize, usize) -> f32;

#[derive(Debug)]
struct Case {
    size: (usize, usize),
    lays: (Lay, Lay, Lay),
    place: Place,
    steps: Vec<usize>,
    threads: usize,
}

impl Case {
    fn check<X: Number, Y: Number>(&self, engine: &millstone::Engine) {
        let (Self { size: (rows, cols), lays: (x_lay, y_lay, out_lay), place, .. }, pool) =
            (self, Spawner::new(self.threads));
        let (rows, cols, place) = (*rows, *cols, *place);
        let (x_value, y_value) = (|row, col| coarse(1, row, col), |row, col| coarse(2, row, col));
        let (y, halves) = (
            Matrix::<f32>::new(rows, cols, *y_lay, place, &y_value),
            Matrix::<f16>::new(rows, cols, *y_lay, place, &y_value),
        );
        let (per_row, per_column) = (fine(3, rows), fine(4, cols));
        let y_at = |row, col| y_lay.read(&y_value, row, col) as f32;
        let choices: [(Step<'_>, Reference<'_>); 7] = [
            (Step::Add(Operand::Matrix(y.view())), &|x, row, col| x + y_at(row, col)),
            (Step::Mul(Operand::F16(halves.view())), &|x, row, col| x * y_at(row, col)),
            (Step::Sub(Operand::PerRow(&per_row)), &|x, row, _| x - per_row[row]),
            (Step::Max(Operand::PerColumn(&per_column)), &|x, _, col| x.max(per_column[col])),
            (Step::Min(Operand::Scalar(3.0)), &|x, _, _| x.min(3.0)),
            (Step::Div(Operand::Scalar(0.7)), &|x, _, _| x / 0.7),
            (Step::LeakyRelu(0.3), &|x, _, _| if x < 0.0 { 0.3 * x } else { x }),
        ];
        let steps: Vec<_> = self.steps.iter().map(|&choice| choices[choice].0).collect();
        let expected = |lay: Lay| -> Vec<f64> {
            let result = |(row, col)| {
                let x = lay.read(&x_value, row, col) as f32;
                Y::nearest(self.steps.iter().fold(x, |x, &choice| choices[choice].1(x, row, col)).into()).value()
            };
            places(rows, cols).map(result).collect()
        };

        let x = Matrix::<X>::new(rows, cols, *x_lay, place, &x_value);
        let mut output = Matrix::<Y>::new(rows, cols, *out_lay, place, &|_, _| f64::NAN);
        on(engine).executor(&pool).map(&steps, (x.view(), output.view_mut())).unwrap();
        assert!(same(&output.into_elements().unwrap(), &expected(*x_lay)));

        let mut both = Matrix::<Y>::new(rows, cols, *out_lay, place, &x_value);
        on(engine).executor(&pool).map(&steps, both.view_mut()).unwrap();
        assert!(same(&both.into_elements().unwrap(), &expected(*out_lay)));
    }
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn any_steps_on_any_views(
        size in sizes(),
        lays in (Lay::any_input(), Lay::any_input(), Lay::any_output()),
        place in guards(),
        steps in prop::collection::vec(0..7usize, 0..4),
        threads in 1..4usize,
        types in 0..6,
        engine in 0..engines().len(),
    ) {
        let (case, engine) = (Case { size, lays, place, steps, threads }, &engines()[engine]);
        match types {
            0 => case.check::<f16, f32>(engine),
            1 => case.check::<f32, bf16>(engine),
            2 => case.check::<bf16, f16>(engine),
            _ => case.check::<f32, f32>(engine),
        }
    }
}

#[test]
fn an_epilogue_gives_the_bits_of_a_map() {
    let (rows, depth, cols) = (9, 5, 83);
    let (a, b) = (fine(1, rows * depth), fine(2, depth * cols));
    let (a, b) = (MatRef::row_major(&a, rows, depth).unwrap(), MatRef::row_major(&b, depth, cols).unwrap());
    let residual: Vec<_> = fine(3, rows * cols).into_iter().map(bf16::from_f32).collect();
    let residual = Operand::Bf16(MatRef::row_major(&residual, rows, cols).unwrap());
    let swiglu = Step::ClampedSwiglu { up: residual, alpha: 1.702, limit: 3.0 };
    let others = [swiglu, Step::Sqrt, Step::HardSwish, Step::LeakyRelu(0.1), Step::Min(residual), Step::Div(residual)];
    for (engine, lay) in engines().iter().flat_map(|engine| [(engine, Lay::ROWS), (engine, Lay::COLUMNS)]) {
        for step in ACTIVATIONS.map(|(step, _)| step).into_iter().chain(others) {
            let steps = [Step::Mul(Operand::Scalar(0.05)), step, Step::Sub(residual)];
            let [mut fused, mut apart] =
                [(); 2].map(|()| Matrix::<f32>::new(rows, cols, lay, Place::Offset, &|_, _| 0.0));
            Product::new().engine(engine).epilogue(&steps).matmul(a, b, fused.view_mut()).unwrap();
            Product::new().engine(engine).matmul(a, b, apart.view_mut()).unwrap();
            on(engine).map(&steps, apart.view_mut()).unwrap();
            assert!(same(fused.slice(), apart.slice()), "{step:?}");
        }
    }
}

#[test]
fn a_clamped_swiglu_keeps_its_scalars_with_any_operand() {
    let (gate, up) = (fine(1, 83), Vec::from_iter((0..83).map(|col| coarse(2, 0, col) as f32)));
    let halves = Vec::from_iter(up.iter().copied().map(f16::from_f32));
    for engine in engines() {
        for operand in [Operand::PerColumn(&up), Operand::F16(MatRef::row_major(&halves, 1, 83).unwrap())] {
            let (mut y, step) = ([0.0f32; 83], |alpha, limit| [Step::ClampedSwiglu { up: operand, alpha, limit }]);
            on(engine).map(&step(1.702, 7.0), (&gate, &mut y)).unwrap();
            for ((&gate, &up), found) in gate.iter().zip(&up).zip(y) {
                let (gate, up) = (f64::from(gate).min(7.0), f64::from(up).clamp(-7.0, 7.0));
                let expected = gate / (1.0 + (-1.702 * gate).exp()) * (up + 1.0);
                assert!((f64::from(found) - expected).abs() <= 2e-6 * expected.abs(), "{found} for {expected}");
            }
            for (alpha, limit) in [(f32::INFINITY, 7.0), (1.0, -1.0), (1.0, f32::NAN)] {
                assert!(on(engine).map(&step(alpha, limit), &mut y).unwrap_err().to_string().contains("SwiGLU"));
            }
        }
    }
}

#[test]
fn a_slice_takes_the_shape_of_its_matrix() {
    let (x, mut y) = ([1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], [0.0f32; 6]);
    Routines::new().map(&[], (&x, MatMut::col_major(&mut y, 2, 3).unwrap())).unwrap();
    assert_eq!(y, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    let steps = [Step::Add(Operand::PerRow(&[10.0, 20.0]))];
    Routines::new().map(&steps, (MatRef::row_major(&x, 2, 3).unwrap(), &mut y[..])).unwrap();
    assert_eq!(y, [11.0, 12.0, 13.0, 24.0, 25.0, 26.0]);
}

#[test]
fn only_large_work_asks_for_threads() {
    for (len, expected) in [(1000, 1), (1 << 17, 3)] {
        let pool = Spawner::new(3);
        Routines::new().executor(&pool).map(&[Step::Gelu], &mut fine(1, len)).unwrap();
        assert_eq!(pool.most_used(), expected);
    }
}
