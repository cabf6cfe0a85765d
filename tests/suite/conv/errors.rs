//! Shapes and types that do not fit get a typed error, and nothing is written.

use millstone::{
    Channels, Element, Error, Filters, Operand, Pooling, Product, Quantization, Step, TensorMut, TensorRef, Window,
};

const WINDOW: Window = Window::new(Channels::First);

/// The same element everywhere.
fn filled<'a, T: Element>(value: &'a T, dims: &[usize]) -> TensorRef<'a, T> {
    TensorRef::strided(std::slice::from_ref(value), dims, &vec![0; dims.len()]).unwrap()
}

fn filters(window: Window) -> Result<Filters, Error> {
    Filters::new(filled(&1.0, &[6, 2, 3, 3]), 2, window)
}

fn bytes(dims: &[usize]) -> Filters {
    Filters::from_integers(filled(&-128i8, dims), Quantization::NONE, 1, WINDOW).unwrap()
}

fn refused<X: Element, Y: Element<Epilogue = f32>>(
    product: Product<'_>,
    x: &[usize],
    filters: &Filters,
    y: &[usize],
) -> Error {
    let mut output = vec![Y::default(); y.iter().product()];
    let error =
        product.convolve(filled(&X::default(), x), filters, TensorMut::new(&mut output, y).unwrap()).unwrap_err();
    assert!(output.iter().all(|value| *value == Y::default()));
    error
}

#[track_caller]
fn assert_mentions(error: Error, words: &str) {
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn filters_that_make_no_sense_are_refused() {
    for groups in [0, 4] {
        let error = Filters::new(filled(&1.0, &[6, 2, 3, 3]), groups, WINDOW).unwrap_err();
        assert_eq!(error, Error::UnevenGroups { channels: 6, groups });
    }
    assert_mentions(Filters::new(filled(&1.0, &[6, 2]), 1, WINDOW).unwrap_err(), "3 or 4 dimensions");
    assert_mentions(Filters::new(filled(&1.0, &[6, 2, 0]), 1, WINDOW).unwrap_err(), "at least one");
    assert_mentions(filters(WINDOW.strides(&[1, 0])).unwrap_err(), "at least 1");
    assert_mentions(filters(WINDOW.dilations(&[0, 1])).unwrap_err(), "at least 1");
    for list in [&[][..], &[2], &[2, 2, 2]] {
        assert_mentions(filters(WINDOW.strides(list)).unwrap_err(), "one entry for each dimension");
    }
    let huge = [usize::MAX, 1];
    for window in [WINDOW.strides(&huge), WINDOW.dilations(&huge), WINDOW.padding(&[0, 0], &huge)] {
        assert_eq!(filters(window).unwrap_err(), Error::SizeOverflow);
    }
    assert_mentions(
        Filters::from_integers(filled(&1.0f32, &[1, 1, 1]), Quantization::NONE, 1, WINDOW).unwrap_err(),
        "i8 or u8",
    );
    assert_mentions(filters(WINDOW).unwrap().with_integer_bias(&[0; 6]).unwrap_err(), "8-bit filters");
    assert_mentions(bytes(&[6, 2, 1]).with_integer_bias(&[0; 5]).unwrap_err(), "expected 6, found 5");
}

#[test]
fn filters_too_large_for_memory_are_refused() {
    // Nearly all of a 32-bit address space can be had, so there the filters must be larger than it.
    let huge = isize::MAX as usize / if usize::BITS > 32 { 16 } else { 4 };
    for dims in [[huge, 2, 1], [2, 1, huge], [2, 2, huge]] {
        let error = Filters::new(filled(&1.0, &dims), 1, WINDOW).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory { .. } | Error::SizeOverflow), "{error}");
    }
}

#[test]
fn images_that_do_not_fit_are_refused() {
    let filters = filters(WINDOW.dilations(&[1, 2]).padding(&[0, 1], &[0, 0])).unwrap();
    let refused = |x: &[usize], y: &[usize]| refused::<f32, f32>(Product::new().beta(1.0), x, &filters, y);
    assert_eq!(refused(&[1, 4, 3, 3], &[1, 6, 1, 1]), Error::WindowTooLarge { window: 5, padded: 4 });
    assert_mentions(refused(&[1, 5, 3, 4], &[1, 6, 1, 1]), "channels of x: expected 4, found 5");
    assert_mentions(refused(&[1, 4, 4], &[1, 6, 1]), "dimensions of x");
    let outputs = [
        (&[1, 6, 1][..], "dimensions"),
        (&[2, 6, 1, 1], "images"),
        (&[1, 3, 1, 1], "channels"),
        (&[1, 6, 2, 1], "height"),
        (&[1, 6, 1, 0], "width"),
    ];
    for (y, what) in outputs {
        assert_mentions(refused(&[1, 4, 3, 4], y), &format!("{what} of y"));
    }
    assert_eq!(filters.output_dims(&[1, 4, usize::MAX, 4]), Err(Error::SizeOverflow));

    let cropped = Filters::transposed(filled(&1.0, &[1, 1, 2]), 1, WINDOW.padding(&[2], &[1]), &[0]).unwrap();
    assert_mentions(cropped.output_dims(&[1, 1, 2]).unwrap_err(), "leaves nothing");
}

#[test]
#[cfg_attr(not(feature = "full"), ignore = "needs every format")]
fn types_and_epilogues_that_do_not_fit_are_refused() {
    let (x, y, floats, integers) = (&[1, 4, 3, 4], &[1, 6, 1, 2], &filters(WINDOW).unwrap(), &bytes(&[6, 4, 3, 3]));
    assert_mentions(refused::<u8, f32>(Product::new(), x, floats, y), "take f32 images");
    assert_mentions(refused::<f32, i32>(Product::new(), x, floats, y), "i32 output");
    assert_mentions(refused::<f32, f32>(Product::new(), x, integers, y), "i8 or u8 images");
    assert_mentions(refused::<u8, u8>(Product::new(), x, integers, y), "output_quantization");
    let by_pixel = Quantization { scales: &[1.0; 2], zero_points: &[0] };
    assert_mentions(
        refused::<u8, i32>(Product::new().input_quantization(by_pixel), x, integers, y),
        "expected 1, found 2",
    );
    let wrong_side = [Step::Add(Operand::PerColumn(&[1.0; 6]))];
    assert_mentions(refused::<f32, f32>(Product::new().epilogue(&wrong_side), x, floats, y), "expected 2, found 6");

    let deep = refused::<u8, i32>(Product::new(), &[1, 7400, 3, 3], &bytes(&[1, 7400, 3, 3]), &[1, 1, 1, 1]);
    assert!(matches!(deep, Error::DepthOverflow { depth: 66_600, .. }), "{deep}");
    let cropped = TensorRef::strided(&[0.0f32; 5], &[1, 1, 2, 2], &[0, 0, 3, 1]).unwrap();
    assert_mentions(Channels::First.matrices(cropped).unwrap_err(), "no gaps");
}

#[test]
fn poolings_that_do_not_fit_are_refused() {
    let dims = |pooling: Pooling<'_>, x: &[usize]| pooling.output_dims(x).unwrap_err();
    assert_eq!(dims(Pooling::max(&[4], WINDOW), &[1, 1, 3]), Error::WindowTooLarge { window: 4, padded: 3 });
    assert_eq!(dims(Pooling::global_max(Channels::Last), &[1, 0, 3]), Error::WindowTooLarge { window: 1, padded: 0 });
    assert_mentions(dims(Pooling::max(&[0], WINDOW), &[1, 1, 3]), "at least 1");
    assert_mentions(dims(Pooling::max(&[2], WINDOW), &[1, 1, 3, 3]), "one entry for each dimension");

    let run = |pooling: Pooling<'_>, x: &[usize], y: &[usize]| {
        pooling.run(filled(&1u8, x), TensorMut::new(&mut [0; 4], y).unwrap()).unwrap_err()
    };
    assert_mentions(run(Pooling::average(&[2], WINDOW), &[1, 1, 3], &[1, 1, 2]), "takes f32");
    assert_mentions(run(Pooling::max(&[2], WINDOW), &[1, 1, 3], &[1, 1, 3]), "width of y");
    assert_mentions(run(Pooling::global_max(Channels::First), &[1, 1, 1 << 21], &[1, 1, 1]), "2^20 pixels");
}
