//! Batches, with broadcasting as in NumPy.

use millstone::{Operand, Product, Step, TensorMut, TensorRef};
use proptest::prelude::*;

use crate::support::case::small;
use crate::support::matrix::places;
use crate::support::{Spawner, cases, engines};

/// How one operand's batch is stored.
#[derive(Clone, Debug)]
struct Storage {
    /// For each batch dimension, whether it has length 1 and so broadcasts.
    broadcast: [bool; 3],
    /// Whether broadcast dimensions in front are left out.
    trimmed: bool,
    transposed: bool,
    reversed: bool,
}

fn any_storage() -> impl Strategy<Value = Storage> {
    any::<([bool; 3], [bool; 3])>().prop_map(|(broadcast, [trimmed, transposed, reversed])| Storage {
        broadcast,
        trimmed,
        transposed,
        reversed,
    })
}

struct Tensor {
    data: Vec<f32>,
    dims: Vec<usize>,
    strides: Vec<isize>,
}

impl Tensor {
    fn new(seed: usize, batch: &[usize], rows: usize, cols: usize, storage: &Storage) -> Self {
        let lengths = batch.iter().zip(storage.broadcast).map(|(&len, broadcast)| if broadcast { 1 } else { len });
        let mut dims: Vec<_> = lengths.skip_while(|&len| storage.trimmed && len == 1).collect();
        let mut strides = if storage.transposed { vec![1, rows as isize] } else { vec![cols as isize, 1] };
        let mut len = rows * cols;
        for dim in dims.iter().rev() {
            strides.insert(0, if storage.reversed { -(len as isize) } else { len as isize });
            len *= dim;
        }
        dims.extend([rows, cols]);
        Self { data: (0..len).map(|index| small(seed, index, 0) as f32).collect(), dims, strides }
    }

    fn view(&self) -> TensorRef<'_, f32> {
        TensorRef::strided(&self.data, &self.dims, &self.strides).unwrap()
    }

    /// The matrix at these batch coordinates, which line up from the right.
    fn item(&self, coordinates: &[usize]) -> impl Fn(usize, usize) -> f32 + use<'_> {
        let rank = self.dims.len() - 2;
        let axes = self.dims.iter().zip(&self.strides).zip(&coordinates[coordinates.len() - rank..]);
        let along =
            |at: usize, len: usize, stride: isize| if stride < 0 { len - 1 - at } else { at } * stride.unsigned_abs();
        let start: usize = axes.map(|((&len, &stride), &at)| along(at % len, len, stride)).sum();
        move |row, col| self.data[start + row * self.strides[rank] as usize + col * self.strides[rank + 1] as usize]
    }
}

/// Checks `c = a * b`, or with an epilogue `c = 2 * a * b - c + residual`.
fn check(batch: &[usize], (m, k, n): (usize, usize, usize), storage: &[Storage; 4], epilogue: bool, spawner: &Spawner) {
    let whole = Storage { broadcast: [false; 3], trimmed: false, ..storage[3].clone() };
    let (a, b) = (Tensor::new(1, batch, n, k, &storage[0]), Tensor::new(2, batch, k, m, &storage[1]));
    let (residual, old) = (Tensor::new(3, batch, n, m, &storage[2]), Tensor::new(4, batch, n, m, &whole));
    let residual_view = residual.view();
    let steps = [Step::Add(Operand::Batch(&residual_view))];
    for engine in engines() {
        let mut c = Tensor::new(4, batch, n, m, &whole);
        let product = if epilogue { Product::new().alpha(2.0).beta(-1.0).epilogue(&steps) } else { Product::new() };
        let output = TensorMut::strided(&mut c.data, &c.dims, &c.strides).unwrap();
        product.engine(engine).executor(spawner).matmul_batch(a.view(), b.view(), output).unwrap();

        for item in 0..batch.iter().product() {
            let at: Vec<_> =
                (0..batch.len()).map(|axis| item / batch[axis + 1..].iter().product::<usize>() % batch[axis]).collect();
            let [a, b, residual, old, c] = [&a, &b, &residual, &old, &c].map(|tensor| tensor.item(&at));
            for (row, col) in places(n, m) {
                let sum: f32 = (0..k).map(|depth| a(row, depth) * b(depth, col)).sum();
                let expected = if epilogue { 2.0 * sum - old(row, col) + residual(row, col) } else { sum };
                assert_eq!(c(row, col), expected, "item {at:?}, row {row}, column {col}");
            }
        }
    }
}

proptest! {
    #![proptest_config(cases(500))]

    #[test]
    fn batches_broadcast(
        batch in prop::collection::vec(prop_oneof![1 => Just(0), 12 => 1..4usize], 0..=3),
        sizes in (0..36usize, 0..12usize, 0..16usize),
        storage in prop::array::uniform4(any_storage()),
        epilogue: bool,
    ) {
        check(&batch, sizes, &storage, epilogue, &Spawner::new(1));
    }
}

proptest! {
    #![proptest_config(cases(6))]

    #[test]
    fn threads_share_a_batch(storage in prop::array::uniform4(any_storage()), epilogue: bool, threads in 2..5usize) {
        let spawner = Spawner::new(threads);
        check(&[3, 4], (70, 90, 30), &storage, epilogue, &spawner);
        assert!(spawner.most_used() > 1);
    }
}

#[test]
fn contiguous_batches_transpose_without_a_copy() {
    let (a, b, mut c) = ([1.0f32, 2.0, 3.0, 4.0], [1.0, 0.0, 1.0, 1.0, 0.0, 2.0], [0.0; 6]);
    let (a, b) = (TensorRef::new(&a, &[2, 1, 2]).unwrap(), TensorRef::new(&b, &[3, 2]).unwrap());
    Product::new().matmul_batch(a, b.t(), TensorMut::new(&mut c, &[2, 1, 3]).unwrap()).unwrap();
    assert_eq!(c, [1.0, 3.0, 4.0, 3.0, 7.0, 8.0]);
}
