//! Inputs on which other libraries' routines have gone wrong.

use itertools::iproduct;
use millstone::{Engine, InOut, MatMut, MatRef, Norm, Operand, Quantization, Routines, Step, bf16, f16};

use super::{ACTIVATIONS, on, same};
use crate::support::{engines, sample};

/// What a step makes of a value, which must be the same in the unrolled loop, in a whole vector and in the tail.
fn applied(engine: &Engine, step: Step<'_>, x: f32) -> f32 {
    let mut values = [x; 64 + 16 + 3];
    on(engine).map(&[step], &mut values).unwrap();
    assert!(same(&values[1..], &values[..values.len() - 1]), "{step:?} of {x}: {values:?}");
    values[0]
}

/// What an operator makes of a row, which must be the same alone and among others.
fn of_row(row: &[f32], operator: impl Fn(MatMut<'_, f32>) -> millstone::Result<()>) -> Vec<f32> {
    let (mut alone, mut many) = (row.to_vec(), row.repeat(19));
    operator(MatMut::row_major(&mut alone, 1, row.len()).unwrap()).unwrap();
    operator(MatMut::row_major(&mut many, 19, row.len()).unwrap()).unwrap();
    assert!(same(&many, &alone.repeat(19)));
    alone
}

#[track_caller]
fn assert_near(found: f32, expected: f32) {
    assert!((found - expected).abs() <= 1e-4 * expected.abs(), "{found} is not {expected}");
}

#[test]
fn layer_norm_survives_a_large_mean() {
    for engine in engines() {
        let norm = |row: &[f32]| of_row(row, |x| on(engine).layer_norm(Norm::new(1e-5), x));
        // The second mean lies between two floats.
        for first in [40000.0, 16_000_000.0] {
            let found = norm(&[0.0, 1.0, 2.0, 3.0].map(|step| first + step));
            found.into_iter().zip([-1.3416, -0.4472, 0.4472, 1.3416]).for_each(|(found, y)| assert_near(found, y));
        }
        for (value, len) in [(1234.567, 256), (0.1, 77), (-3e30, 5000)] {
            assert_eq!(norm(&vec![value; len]), vec![0.0; len]);
        }
    }
}

/// A norm by its definition, in `f64`.
fn normalized(row: &[f32], is_centred: bool, epsilon: f32) -> Vec<f64> {
    let mean_of = |term: &dyn Fn(f64) -> f64| row.iter().map(|&x| term(x.into())).sum::<f64>() / row.len() as f64;
    let mean = if is_centred { mean_of(&|x| x) } else { 0.0 };
    let deviation = (mean_of(&|x| (x - mean).powi(2)) + f64::from(epsilon)).sqrt();
    row.iter().map(|&x| (f64::from(x) - mean) / deviation).collect()
}

fn normalize(engine: &Engine, is_centred: bool, norm: Norm<'_>, io: impl InOut) -> millstone::Result<()> {
    if is_centred { on(engine).layer_norm(norm, io) } else { on(engine).rms_norm(norm, io) }
}

#[test]
fn norms_are_right_at_every_magnitude() {
    let magnitudes = [f32::MAX, 1e30, 1e20, 2e19, 1e18, 1e-15, 1e-20, 1e-23, 1e-30, 1e-38, 1e-43];
    let sizes = [(3, 0.0), (83, 1e-5), (300, 1e-44)];
    for (magnitude, (len, epsilon), is_centred) in sample(iproduct!(magnitudes, sizes, [true, false])) {
        let shapes: [&dyn Fn(usize) -> f32; 3] =
            [&|col| [1.0, -1.0, -0.5][col % 3], &|col| 1.0 - (col % 7) as f32 / 16.0, &|col| f32::from(col == 1)];
        for (shape, engine) in iproduct!(shapes, engines()) {
            let (row, scale, bias): (Vec<_>, _, _) =
                ((0..len).map(|col| magnitude * shape(col)).collect(), vec![2.0; len], vec![0.5; len]);
            let found =
                of_row(&row, |x| normalize(engine, is_centred, Norm::new(epsilon).scale(&scale).bias(&bias), x));
            for (found, y) in found.into_iter().zip(normalized(&row, is_centred, epsilon)) {
                let error = ((f64::from(found) - 0.5) / 2.0 - y).abs();
                assert!(
                    error <= 1e-6 * (1.0 + y.abs()),
                    "{found} for {y}, of {len} x {magnitude:e}, centred: {is_centred}"
                );
            }
        }
    }
}

#[test]
fn norms_of_huge_values_spare_other_rows_and_keep_nan() {
    let (inf, nan, ordinary) = (f32::INFINITY, f32::NAN, [0.1, 0.2, 0.4, 0.3]);
    for (engine, is_centred) in iproduct!(engines(), [true, false]) {
        let norm = |x: MatMut<'_, f32>| normalize(engine, is_centred, Norm::new(1e-5), x);
        let mut rows = [[3e38, -3e38, 3e38, -3e38], ordinary, [1e30, nan, 1.0, 1.0], [1e30, inf, 1.0, 1.0]];
        norm(MatMut::row_major(rows.as_flattened_mut(), 4, 4).unwrap()).unwrap();
        let of_infinity = if is_centred { [nan; 4] } else { [0.0, nan, 0.0, 0.0] };
        let expected = [&[1.0, -1.0, 1.0, -1.0][..], &of_row(&ordinary, norm), &[nan; 4], &of_infinity].concat();
        assert!(same(rows.as_flattened(), &expected), "{rows:?}");

        let mut row = [bf16::MAX, bf16::MIN].repeat(40);
        normalize(engine, is_centred, Norm::new(1e-5), &mut row).unwrap();
        assert_eq!(row, [bf16::ONE, -bf16::ONE].repeat(40));
    }
}

#[test]
fn a_sum_that_fits_does_not_overflow_on_the_way() {
    let (most, inf) = (f32::MAX, f32::INFINITY);
    for engine in engines() {
        let sum = |row: &[f32]| {
            let mut sum = [0.0];
            on(engine).sum(row, &mut sum).unwrap();
            sum[0]
        };
        assert_eq!(sum(&[most, -most, most, -most, most]), most);
        assert_eq!(sum(&[vec![3e38; 5000], vec![-3e38; 4999]].concat()), 3e38);
        assert_eq!([sum(&[most, most]), sum(&[most, -inf, most])], [inf, -inf]);
        assert!(sum(&[inf, 1.0, -inf]).is_nan());
    }
}

#[test]
fn rms_norm_does_not_square_in_f16() {
    for engine in engines() {
        let mut row = [f16::from_f32(300.0); 83];
        on(engine).rms_norm(Norm::new(1e-6), &mut row).unwrap();
        assert_eq!(row, [f16::ONE; 83]);
    }
}

#[test]
fn activations_are_right_far_from_zero() {
    for engine in engines() {
        let at = |step, x| applied(engine, step, x);
        assert_near(at(Step::Sigmoid, -18.0), 1.523e-8);
        assert_near(at(Step::Softplus, -30.0), 9.3576e-14);
        assert_near(at(Step::Log, 1e-40), -92.1034);
        assert_eq!([at(Step::Log, 0.0), at(Step::Log, 1.0)], [f32::NEG_INFINITY, 0.0]);
        assert!(at(Step::Log, -1e-40).is_nan() && at(Step::Sqrt, -1.0).is_nan());
        assert_near(at(Step::Exp, 88.0), 1.6516e38);
        assert_near(at(Step::Exp, -90.0), 8.194e-40);
        assert_eq!([at(Step::Exp, 89.0), at(Step::Exp, 0.0)], [f32::INFINITY, 1.0]);
        assert_eq!([at(Step::Sigmoid, -111.0), at(Step::Sigmoid, 0.0), at(Step::Silu, -1e30)], [0.0, 0.5, 0.0]);
        for far in [20.0, 1e30, f32::MAX, f32::INFINITY] {
            for step in [Step::Gelu, Step::GeluTanh, Step::HardSwish] {
                assert_eq!([at(step, -far), at(step, far)], [0.0, far], "{step:?}");
            }
            for step in [Step::Tanh, Step::Erf] {
                assert_eq!([at(step, -far), at(step, far)], [-1.0, 1.0], "{step:?}");
            }
            assert_eq!([at(Step::Sigmoid, far), at(Step::Silu, far), at(Step::Softplus, far)], [1.0, far, far]);
        }
    }
}

#[test]
fn the_tail_of_gelu_is_right_in_f16() {
    for engine in engines() {
        assert_eq!(f16::from_f32(applied(engine, Step::Gelu, -4.0)), f16::from_f32(-1.26685e-4));
    }
}

#[test]
fn a_near_certainty_keeps_its_log_probability() {
    for engine in engines() {
        for (len, place, lead) in [(3, 0, 18.0f32), (83, 82, 40.0), (300, 70, 12.0), (5000, 4500, 60.0)] {
            let mut row = vec![5.0; len];
            row[place] += lead;
            let found = of_row(&row, |x| on(engine).log_softmax(x))[place];
            assert_near(found, -((len - 1) as f32 * (-lead).exp()).ln_1p());
        }
    }
}

#[test]
fn nan_into_anything_gives_nan() {
    let binary = [Step::Add, Step::Sub, Step::Mul, Step::Div, Step::Min, Step::Max];
    let plain = [Step::Relu, Step::LeakyRelu(0.0), Step::HardSwish, Step::HardSigmoid { alpha: 0.2, beta: 0.5 }];
    for engine in engines() {
        let steps = ACTIVATIONS.map(|(step, _)| step).into_iter().chain(plain);
        for step in steps.chain(binary.map(|step| step(Operand::Scalar(1.0)))) {
            assert!(applied(engine, step, f32::NAN).is_nan(), "{step:?}");
        }
        assert!(binary.iter().all(|step| applied(engine, step(Operand::Scalar(f32::NAN)), 1.0).is_nan()));

        for place in [0, 40, 70, 82] {
            let (mut row, mut result, mut column) = ([1.0; 83], [0.0], [0]);
            row[place] = f32::NAN;
            for reduce in [Routines::sum, Routines::min, Routines::max] {
                reduce(on(engine), &row, &mut result).unwrap();
                assert!(result[0].is_nan());
            }
            on(engine).argmax(&row, &mut column).unwrap();
            assert_eq!(column, [place]);
            assert!(same(&of_row(&row, |x| on(engine).layer_norm(Norm::new(1.0), x)), &[f32::NAN; 83]));
            assert!(same(&of_row(&row, |x| on(engine).rms_norm(Norm::new(1.0), x)), &[f32::NAN; 83]));
            assert!(same(&of_row(&row, |x| on(engine).log_softmax(x)), &[f32::NAN; 83]));
        }
    }
}

#[test]
fn softmax_takes_masks_and_large_values() {
    for engine in engines() {
        let softmax = |row: &[f32]| of_row(row, |x| on(engine).softmax(x));
        assert_eq!(softmax(&[0.0, f32::NEG_INFINITY, 0.0]), [0.5, 0.0, 0.5]);
        assert_eq!(softmax(&[1000.0, 1000.0]), [0.5, 0.5]);
        assert_eq!(softmax(&[-1000.0; 512]), [1.0 / 512.0; 512]);
        assert_eq!(softmax(&[f32::MAX, f32::MIN]), [1.0, 0.0]);
        assert!(same(&softmax(&[1.0, f32::NAN]), &[f32::NAN; 2]));
        assert_eq!(of_row(&[1e9, 1e9 - 1024.0], |x| on(engine).log_softmax(x)), [0.0, -1024.0]);
    }
}

#[test]
fn long_sums_do_not_drift() {
    let row = vec![0.1f32; 1 << 20];
    for engine in engines() {
        let mut sum = [0.0];
        on(engine).sum(&row, &mut sum).unwrap();
        assert!((sum[0] / 104_857.6 - 1.0).abs() < 2e-6, "{sum:?}");
    }
}

#[test]
fn conversions_round_to_even() {
    for (engine, copies) in engines().iter().flat_map(|engine| [(engine, 1), (engine, 23)]) {
        let (x, mut halves) =
            ([0x3f80_8000, 0x3f81_8000, 0x7f80_0001].map(f32::from_bits), vec![bf16::ZERO; 3 * copies]);
        on(engine).map(&[], (&x.repeat(copies), &mut halves)).unwrap();
        assert!(same(&halves, &[0x3f80, 0x3f82, 0x7fc0].map(bf16::from_bits).repeat(copies)));

        let (x, mut bytes) = ([127.0f32, 0.5, 1.5, 2.5, -0.5].repeat(copies), vec![0i8; 5 * copies]);
        on(engine).quantize(Quantization::NONE, (MatRef::row_major(&x, copies, 5).unwrap(), &mut bytes)).unwrap();
        assert_eq!(bytes, [127, 0, 2, 2, 0].repeat(copies));
    }
}
