//! Filters that are borrowed from their records.

use itertools::iproduct;
use millstone::{Channels, Engine, Filters, Product, Quantization, Same, TensorMut, TensorRef, Window};

use super::{aligned, canonical, with_other_payloads};
use crate::support::matrix::Number;
use crate::support::{engine, engines, hash, sample};

/// Filters of small whole numbers, whose sums are exact in any order. Those named `i8` take bytes.
pub struct Example {
    pub name: String,
    pub filters: Filters,
    /// The dimensions of an input.
    pub input: Vec<usize>,
}

fn values<T: Number>(seed: usize, dims: &[usize]) -> Vec<T> {
    (0..dims.iter().product()).map(|index| T::nearest((hash(seed, index, 0) % 15) as f64 - 7.0)).collect()
}

/// Each constructor, and each form that its filters can be packed in.
pub fn examples() -> Vec<Example> {
    let all: [(&str, &[usize], usize); 17] = [
        ("f32", &[17, 3, 2, 3], 1),
        ("f32-groups", &[6, 2, 2, 2], 2),
        ("f32-rows", &[2, 17, 1, 2], 1),
        ("f32-depthwise", &[5, 1, 3, 3], 5),
        ("f32-depthwise-and-dense", &[6, 1, 2, 2], 3),
        ("f32-line", &[4, 3, 3], 1),
        ("winograd", &[16, 16, 3, 3], 1),
        ("transposed-phases", &[2, 17, 3, 4], 1),
        ("transposed-columns", &[4, 3, 3, 2], 2),
        ("transposed-depthwise", &[3, 1, 3], 3),
        ("i8", &[17, 4, 2, 2], 1),
        ("i8-in-words", &[5, 3, 3, 3], 1),
        ("i8-merged-groups", &[8, 2, 3], 4),
        ("i8-zero-points", &[5, 3, 2, 2], 1),
        ("i8-depthwise", &[19, 1, 3, 3], 19),
        ("i8-depthwise-zero-points", &[5, 1, 2, 3], 5),
        ("i8-depthwise-and-dense", &[6, 1, 2, 2], 3),
    ];
    let is_built = |&(name, ..): &(&str, _, _)| cfg!(feature = "i8") || !name.starts_with("i8");
    iproduct!(all.into_iter().filter(is_built), [Channels::First, Channels::Last]).map(example).collect()
}

fn example(((name, dims, groups), layout): ((&str, &[usize], usize), Channels)) -> Example {
    let (rank, is_transposed) = (dims.len() - 2, name.starts_with("transposed"));
    let window = match (Window::new(layout), layout) {
        (window, _) if name == "winograd" => window.same_padding(Same::Upper),
        (window, Channels::First) => window.strides(&[3, 2][..rank]).padding(&[1, 0][..rank], &[2, 1][..rank]),
        (window, _) if is_transposed => window.strides(&[2, 1][..rank]),
        (window, _) => window.dilations(&[1, 2][..rank]).same_padding(Same::Lower),
    };
    let (floats, bytes) = (values::<f32>(1, dims), values::<i8>(1, dims));
    let (floats, bytes) = (TensorRef::new(&floats, dims).unwrap(), TensorRef::new(&bytes, dims).unwrap());
    let filters = if name.starts_with("i8") {
        let (scales, terms) = (values::<f32>(2, &dims[..1]), values::<i32>(3, &dims[..1]));
        let zero_points = if name.ends_with("zero-points") { &terms[..] } else { &[0] };
        let filters = Filters::from_integers(bytes, Quantization { scales: &scales, zero_points }, groups, window);
        if layout == Channels::Last { filters.unwrap().with_integer_bias(&terms) } else { filters }
    } else if is_transposed {
        Filters::transposed(floats, groups, window, &[1, 0][..rank])
    } else if name == "winograd" {
        Filters::winograd(floats, groups, window)
    } else {
        Filters::new(floats, groups, window)
    };
    let mut input = [&[1], &[6, 7][..rank]].concat();
    let (place, suffix) = if layout == Channels::First { (1, "nchw") } else { (rank + 1, "nhwc") };
    input.insert(place, if is_transposed { dims[0] } else { dims[1] * groups });
    Example { name: format!("{name}-{suffix}"), filters: filters.unwrap(), input }
}

impl Example {
    /// What some filters like its own make of its input, in each type of output.
    pub fn results(&self, engine: &Engine, filters: &Filters) -> Vec<u64> {
        let product = || Product::new().engine(engine);
        if !self.name.starts_with("i8") {
            return self.convolve::<f32, f32>(product(), filters);
        }
        let product = || product().input_quantization(Quantization { scales: &[0.5], zero_points: &[-3] });
        let bytes = self.convolve::<i8, u8>(product().output_quantization(8.0, 128), filters);
        [self.convolve::<i8, i32>(product(), filters), self.convolve::<i8, f32>(product(), filters), bytes].concat()
    }

    fn convolve<X: Number, Y: Number<Epilogue = f32>>(&self, product: Product, filters: &Filters) -> Vec<u64> {
        let dims = filters.output_dims(&self.input).unwrap();
        let (x, mut y) = (values::<X>(4, &self.input), values::<Y>(5, &dims));
        let x = TensorRef::new(&x, &self.input).unwrap();
        product.convolve(x, filters, TensorMut::new(&mut y, &dims).unwrap()).unwrap();
        canonical(y.into_iter().map(Number::value))
    }
}

#[test]
fn borrowed_and_copied_filters_give_the_bits_and_the_record_of_packed_ones() {
    for example @ Example { name, filters, .. } in &examples() {
        let (record, expected) = (filters.to_saved().unwrap(), example.results(engine(), filters));
        assert!(record.len() == filters.saved_len() && record.len().is_multiple_of(64), "{name}");
        Filters::verify_saved(&record).unwrap();
        let borrowed = Filters::from_saved(aligned(&record)).unwrap_or_else(|error| panic!("{name}: {error}"));
        let copy = borrowed.to_huge_pages().unwrap();
        assert_eq!([filters, &borrowed, &copy].map(Filters::is_borrowed), [false, true, false]);
        for other in [borrowed, copy] {
            assert!(example.results(engine(), &other) == expected && other.to_saved().unwrap() == record, "{name}");
        }
    }
}

#[test]
fn no_payload_upsets_a_convolution() {
    for (example, engine) in sample(iproduct!(&examples(), engines())) {
        for payload in with_other_payloads(&example.filters.to_saved().unwrap()) {
            let borrowed = Filters::from_saved(payload).unwrap();
            let copy = borrowed.to_huge_pages().unwrap();
            assert!(example.results(engine, &borrowed) == example.results(engine, &copy), "{}", example.name);
        }
    }
}
