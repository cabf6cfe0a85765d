//! Arguments that do not fit get a typed error, and nothing is written.

use millstone::{
    Error, MatMut, MatRef, Norm, Operand, Pairing, Product, Quantization, Result, Rotary, Routines, Shape, Step,
    TensorMut, TensorRef, f16,
};

const X: [f32; 12] = [1.0; 12];

fn x() -> MatRef<'static, f32> {
    MatRef::row_major(&X, 2, 6).unwrap()
}

/// The error of a call that is given 12 outputs.
#[track_caller]
fn refusal<T: millstone::Element, R: std::fmt::Debug>(call: impl Fn(Routines<'_>, &mut [T]) -> Result<R>) -> Error {
    let mut y = [T::default(); 12];
    let error = call(Routines::new(), &mut y).unwrap_err();
    assert_eq!(y, [T::default(); 12]);
    error
}

#[test]
fn sizes_that_disagree() {
    let scales = Quantization { scales: &[1.0; 3], zero_points: &[0] };
    let (batch, repeated) =
        (TensorRef::new(&X, &[2, 2, 3]).unwrap(), TensorRef::strided(&X, &[2, 2, 6], &[0, 6, 1]).unwrap());
    let errors = [
        refusal::<f32, _>(|call, y| call.map(&[Step::Add(Operand::Batch(&repeated))], (x(), y))),
        refusal::<f32, _>(|call, y| call.map(&[Step::Add(Operand::PerRow(&X[..4]))], (batch, y))),
        refusal::<f32, _>(|call, y| call.softmax((batch, TensorMut::new(y, &[2, 1, 2, 3])?))),
        refusal::<f32, _>(|call, y| call.softmax((batch, MatMut::row_major(y, 2, 3)?))),
        refusal::<f32, _>(|call, y| call.sum(batch, &mut y[..2])),
        refusal::<f32, _>(|call, y| call.map(&[], (&X[1..], y))),
        refusal::<f32, _>(|call, y| call.softmax((x(), MatMut::row_major(y, 3, 4)?))),
        refusal::<f32, _>(|call, y| call.map(&[Step::Exp, Step::Min(Operand::PerColumn(&X))], (x(), y))),
        refusal::<f32, _>(|call, y| call.layer_norm(Norm::new(0.0).scale(&X), (x(), y))),
        refusal::<f32, _>(|call, y| call.rms_norm(Norm::new(0.0).bias(&[]), (x(), y))),
        refusal::<f32, _>(|call, y| call.sum(x(), y)),
        refusal::<f32, _>(|call, y| call.transpose(x(), MatMut::row_major(y, 2, 6)?)),
        refusal::<f32, _>(|call, y| call.rotary(Rotary::new(Pairing::Halves, x(), x().t()), (x(), y))),
        refusal::<i8, _>(|call, y| call.quantize(scales, (x(), y))),
    ];
    errors.iter().for_each(|error| assert!(matches!(error, Error::SizeMismatch { .. }), "{error}"));
}

#[test]
fn types_and_values_that_do_not_fit() {
    let table = |rows, cols| MatRef::row_major(&X, rows, cols).unwrap();
    let rotary = |table| Rotary::new(Pairing::Adjacent, table, table);
    let (byte, tiny) = (MatRef::row_major(&[1u8], 1, 1).unwrap(), Quantization { scales: &[0.0], zero_points: &[0] });
    let errors = [
        refusal::<f64, _>(|call, y| call.map(&[], (x(), y))),
        refusal::<f32, _>(|call, y| call.map(&[Step::Clamp { min: 2.0, max: 1.0 }], y)),
        refusal::<f32, _>(|call, y| call.max(&[1u8; 4], &mut y[..1])),
        refusal::<f32, _>(|call, _| call.argmax(&X[..0], &mut [0])),
        refusal::<f32, _>(|call, y| call.rms_norm(Norm::new(f32::NAN), (x(), y))),
        refusal::<f32, _>(|call, y| call.rotary(rotary(table(2, 4)), (x(), y))),
        refusal::<f32, _>(|call, y| call.rotary(rotary(table(3, 3)), (x(), y))),
        refusal::<f32, _>(|call, y| call.rotary(rotary(table(0, 3)), (x(), y))),
        refusal::<f32, _>(|call, y| call.rotary(rotary(table(3, 2).t()), (x(), y))),
        refusal::<f32, _>(|call, y| call.rotary(rotary(table(2, 1)).heads(0), (x(), y))),
        refusal::<f32, _>(|call, y| call.rotary(rotary(table(2, 1)).heads(4), (x(), y))),
        refusal::<f16, _>(|call, y| call.transpose(x(), y)),
        refusal::<f32, _>(|call, y| call.quantize(Quantization::NONE, (x(), y))),
        refusal::<u8, _>(|call, y| call.quantize(Quantization { scales: &[1.0], zero_points: &[-1] }, (x(), y))),
        refusal::<i8, _>(|call, y| call.quantize_dynamic((x(), y))),
        refusal::<u8, _>(|call, y| call.quantize_dynamic((&[1.0, f32::NAN], &mut y[..2]))),
        refusal::<u8, _>(|call, y| call.quantize_to_range([1.0, 2.0], (x(), y))),
        refusal::<u8, _>(|call, y| call.quantize_to_range([0.0, f32::NAN], (x(), y))),
        refusal::<u8, _>(|call, _| call.range(&[1u8; 4])),
        refusal::<u8, _>(|call, y| call.lookup(&[1u8; 256], (x(), y))),
        refusal::<u8, _>(|call, y| call.lookup(&[1i8; 256], y)),
        refusal::<u8, _>(|call, y| call.add_quantized([Quantization::NONE; 3], byte, (&[1f32], &mut y[..1]))),
        refusal::<u8, _>(|call, y| {
            call.add_quantized([Quantization::NONE, Quantization::NONE, tiny], byte, &mut y[..1])
        }),
    ];
    errors.iter().for_each(|error| assert!(matches!(error, Error::InvalidArgument(_)), "{error}"));

    let error = refusal::<f32, _>(|call, y| call.rotary(rotary(table(2, 3)).positions(&[0, 2]), (x(), y)));
    assert_eq!(error, Error::IndexOutOfRange { index: 2, len: 2 });
}

#[test]
fn a_row_that_scratch_cannot_hold() {
    let row = MatRef::new(&[f16::ONE], Shape::strided(1, 2 << 20, 0, 0)).unwrap();
    let error = refusal::<f32, _>(|call, y| call.sum(row, &mut y[..1]));
    assert_eq!(error, Error::RowTooLong { len: 2 << 20, limit: 3 << 19 });
}

#[test]
fn steps_that_f64_lacks() {
    let (one, half) = (MatRef::row_major(&[1.0f64], 1, 1).unwrap(), MatRef::row_major(&[f16::ONE], 1, 1).unwrap());
    for step in [Step::Gelu, Step::Max(Operand::Scalar(0.0)), Step::Add(Operand::F16(half))] {
        let error = refusal(|_, y| Product::new().epilogue(&[step]).matmul(one, one, MatMut::row_major(y, 1, 1)?));
        assert!(matches!(error, Error::InvalidArgument(_)), "{error}");
    }
}

#[test]
fn empty_shapes_succeed_however_long_their_other_sides() {
    for (rows, cols) in [(0, usize::MAX), (usize::MAX, 0)] {
        let io = || {
            (MatRef::<f16>::row_major(&[], rows, cols).unwrap(), MatMut::<f16>::col_major(&mut [], rows, cols).unwrap())
        };
        Routines::new().map(&[Step::Exp], io()).unwrap();
        Routines::new().softmax(io()).unwrap();
        Routines::new().layer_norm(Norm::new(0.0), io()).unwrap();
        Routines::new().transpose(io().0, io().1.t()).unwrap();
        assert_eq!(Routines::new().quantize_dynamic((io().0, &mut [0u8; 0])), Ok((1.0, 0)));
    }
}

#[test]
fn so_do_empty_tensors() {
    for dims in [[0, usize::MAX, usize::MAX], [usize::MAX, 0, usize::MAX], [usize::MAX, usize::MAX, 0]] {
        let x = TensorRef::<f16>::strided(&[], &dims, &[3, 5, 7]).unwrap();
        Routines::new().map(&[Step::Exp], (x, &mut [0.0f32; 0])).unwrap();
        Routines::new().softmax((x, TensorMut::<f32>::new(&mut [], &dims).unwrap())).unwrap();
        assert_eq!(Routines::new().quantize_dynamic((x, &mut [0u8; 0])), Ok((1.0, 0)));
    }
    let none = TensorMut::<f32>::new(&mut [], &[0, 2, 6]).unwrap();
    Routines::new().map(&[Step::Add(Operand::Matrix(x()))], none).unwrap();
}
