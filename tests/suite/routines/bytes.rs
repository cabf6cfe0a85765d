//! Quantisation, lookup and transposition.

use millstone::{Engine, Quantization, Routines, f16};
use proptest::prelude::*;

use super::maps::{guards, sizes};
use super::{coarse, on, same};
use crate::support::matrix::{Lay, Matrix, Number, Place, Value, places};
use crate::support::{Spawner, cases, engines, hash};

struct Case<'a> {
    rows: usize,
    cols: usize,
    lays: (Lay, Lay),
    place: Place,
    engine: &'a Engine,
    pool: Spawner,
}

impl Case<'_> {
    fn routines(&self) -> Routines<'_> {
        on(self.engine).executor(&self.pool)
    }

    fn matrices<X: Number, Y: Number>(&self, value: Value) -> (Matrix<X>, Matrix<Y>) {
        let Self { rows, cols, lays, place, .. } = *self;
        (Matrix::new(rows, cols, lays.0, place, value), Matrix::new(rows, cols, lays.1, place, &|_, _| 1.0))
    }

    /// Checks each output against its row and its input.
    #[track_caller]
    fn verify<Y: Number>(&self, output: Matrix<Y>, value: Value, expected: impl Fn(usize, f32) -> f32) {
        let at = |(row, col)| Y::nearest(expected(row, self.lays.0.read(value, row, col) as f32).into()).value();
        assert!(same(&output.into_elements().unwrap(), &places(self.rows, self.cols).map(at).collect::<Vec<_>>()));
    }

    fn quantize<F: Number, Q: Number>(&self, [scales, zero_points]: [bool; 2]) {
        let count = |varies| if varies { self.rows } else { 1 };
        let scales: Vec<_> = (0..count(scales)).map(|row| [0.125, 0.03, 0.7][row % 3]).collect();
        let zero_points: Vec<_> = (0..count(zero_points)).map(|row| (row as i32 * 37 + 5) % 128).collect();
        let quantization = Quantization { scales: &scales, zero_points: &zero_points };
        let of = |row: usize| (scales[row % scales.len()], zero_points[row % zero_points.len()] as f32);

        let value = &|row, col| coarse(1, row, col);
        let (x, mut y) = self.matrices::<F, Q>(value);
        self.routines().quantize(quantization, (x.view(), y.view_mut())).unwrap();
        self.verify(y, value, |row, x| (x / of(row).0).round_ties_even() + of(row).1);

        let value = &|row, col| Q::nearest(32.0 * coarse(2, row, col)).value();
        let (x, mut y) = self.matrices::<Q, F>(value);
        self.routines().dequantize(quantization, (x.view(), y.view_mut())).unwrap();
        self.verify(y, value, |row, x| (x - of(row).1) * of(row).0);
    }

    fn quantize_dynamic<F: Number>(&self) {
        let value = &|row, col| coarse(1, row, col) + [0.0, 9.0, -9.0][self.cols % 3];
        let all = || places(self.rows, self.cols).map(|(row, col)| self.lays.0.read(value, row, col) as f32);
        let (least, most) = (all().fold(0.0, f32::min), all().fold(0.0, f32::max));
        let scale = if least == most { 1.0 } else { (most - least) / 255.0 };
        let zero = (-least / scale).round_ties_even();
        let (x, mut y) = self.matrices::<F, u8>(value);
        assert_eq!(self.routines().quantize_dynamic((x.view(), y.view_mut())), Ok((scale, zero as i32)));
        self.verify(y, value, |_, x| (x / scale).round_ties_even() + zero);

        let (x, mut y) = self.matrices::<F, u8>(value);
        assert_eq!(self.routines().range(x.view()), Ok([least, most]));
        assert_eq!(self.routines().quantize_to_range([-10.0, 53.75], (x.view(), y.view_mut())), Ok((0.25, 40)));
        self.verify(y, value, |_, x| (4.0 * x).round_ties_even() + 40.0);
    }

    fn add_quantized<X: Number, Y: Number>(&self) {
        let (scales, zero_points) = ([0.25, 0.375, 0.5], [3, 100, 20]);
        let quantizations =
            [0, 1, 2].map(|side| Quantization { scales: &scales[side..=side], zero_points: &zero_points[side..=side] });
        let (value, other) =
            (
                &|row, col| X::nearest(32.0 * coarse(1, row, col)).value(),
                &|row, col| f64::from(hash(2, row, col) as u8),
            );
        let ((x, mut y), (addend, _)) = (self.matrices::<X, Y>(value), self.matrices::<u8, u8>(other));
        self.routines().add_quantized(quantizations, addend.view(), (x.view(), y.view_mut())).unwrap();
        let sum = |(row, col)| {
            let [x, addend] = [value as Value, other].map(|side| self.lays.0.read(side, row, col));
            Y::nearest((((x - 3.0) * 0.25 + (addend - 100.0) * 0.375) / 0.5).round_ties_even() + 20.0).value()
        };
        assert!(same(&y.into_elements().unwrap(), &places(self.rows, self.cols).map(sum).collect::<Vec<_>>()));
    }

    fn lookup(&self) {
        let table: [i8; 256] = std::array::from_fn(|byte| hash(1, byte, 0) as i8);
        let value = &|row, col| 16.0 * coarse(1, row, col);
        let (x, mut y) = self.matrices::<i8, i8>(value);
        self.routines().lookup(&table, (x.view(), y.view_mut())).unwrap();
        self.routines().lookup(&table, y.view_mut()).unwrap();
        let entry = |x: i8| table[usize::from(x as u8)];
        self.verify(y, value, |_, x| entry(entry(x as i8)).into());
    }

    fn transpose<T: Number>(&self) {
        let value = &|row, col| 16.0 * coarse(1, row, col);
        let (x, mut y) = self.matrices::<T, T>(value);
        self.routines().transpose(x.view(), y.view_mut().t()).unwrap();
        self.verify(y, value, |_, x| x);
    }
}

proptest! {
    #![proptest_config(cases(400))]

    #[test]
    #[cfg_attr(not(feature = "full"), ignore = "needs every format")]
    fn any_views(
        which in 0..12,
        (rows, cols) in sizes(),
        lays in (Lay::any_input(), Lay::any_output()),
        place in guards(),
        engine in 0..engines().len(),
        varies: [bool; 2],
    ) {
        let case = Case { rows, cols, lays, place, engine: &engines()[engine], pool: Spawner::new(3) };
        match which {
            0 | 1 => case.quantize::<f32, i8>(varies),
            2 => case.quantize::<f16, u8>(varies),
            3 => case.quantize_dynamic::<f32>(),
            4 => case.quantize_dynamic::<f16>(),
            5 => case.lookup(),
            6 => case.transpose::<i8>(),
            7 => case.transpose::<f16>(),
            8 => case.transpose::<i32>(),
            9 => case.add_quantized::<i8, u8>(),
            10 => case.add_quantized::<u8, i8>(),
            _ => case.transpose::<f64>(),
        }
    }
}
