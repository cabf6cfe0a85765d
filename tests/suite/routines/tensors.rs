//! Routines on tensors of any strides give the bits that they give on a dense matrix of the same rows.

use millstone::{
    Element, Executor, InOut, MatRef, Norm, Operand, Pairing, Quantization, Result, Rotary, Routines, Step, TensorMut,
    TensorRef, f16,
};
use proptest::prelude::*;
use proptest::sample::select;

use super::{coarse, fine};
use crate::support::cases;

type Dims = [usize; 4];

/// Runs its workers one after another, and so has work cut for threads on any target.
struct InTurn;

impl Executor for InTurn {
    fn threads(&self) -> usize {
        3
    }

    fn run(&self, threads: usize, work: &(dyn Fn(usize) + Sync)) {
        (0..threads).rev().for_each(work);
    }
}

fn shared() -> Routines<'static> {
    Routines::new().executor(&InTurn)
}

/// The order of the dimensions in memory, and for each whether a gap follows it and whether it runs backwards.
#[derive(Clone, Debug)]
struct Lay(Vec<usize>, [(bool, bool); 4]);

fn lay() -> impl Strategy<Value = Lay> {
    let order = prop_oneof![Just(vec![0, 1, 2, 3]), Just(vec![0, 1, 2, 3]).prop_shuffle()];
    let seldom = || prop::bool::weighted(0.15);
    (order, prop::array::uniform4((seldom(), seldom()))).prop_map(|(order, oddities)| Lay(order, oddities))
}

fn dims() -> impl Strategy<Value = Dims> {
    (1..4usize, 1..4usize, select(&[1, 2, 5, 33][..]), select(&[1, 6, 40, 300][..])).prop_map(Dims::from)
}

struct Strided<T> {
    memory: Vec<T>,
    dims: Dims,
    strides: [isize; 4],
}

impl<T: Element> Strided<T> {
    fn new(dims: Dims, Lay(order, oddities): &Lay, values: impl IntoIterator<Item = T>) -> Self {
        let (mut strides, mut span) = ([0; 4], 1);
        for &axis in order.iter().rev() {
            let (has_gap, is_backward) = oddities[axis];
            strides[axis] = if is_backward { -(span as isize) } else { span as isize };
            span = span * dims[axis] + usize::from(has_gap);
        }
        let mut this = Self { memory: vec![T::default(); span], dims, strides };
        this.places().into_iter().zip(values).for_each(|(place, value)| this.memory[place] = value);
        this
    }

    /// In row-major order.
    fn places(&self) -> Vec<usize> {
        self.dims.into_iter().zip(self.strides).fold(vec![0], |places, (len, stride)| {
            let step = move |at| if stride < 0 { len - 1 - at } else { at } * stride.unsigned_abs();
            places.into_iter().flat_map(|place| (0..len).map(move |at| place + step(at))).collect()
        })
    }

    fn view(&self) -> TensorRef<'_, T> {
        TensorRef::strided(&self.memory, &self.dims, &self.strides).unwrap()
    }

    fn view_mut(&mut self) -> TensorMut<'_, T> {
        TensorMut::strided(&mut self.memory, &self.dims, &self.strides).unwrap()
    }

    /// Its values, once the gaps are found untouched.
    fn values(mut self) -> Vec<T> {
        let values = self.places().into_iter().map(|place| std::mem::take(&mut self.memory[place])).collect();
        assert!(self.memory.iter().all(|&gap| gap == T::default()));
        values
    }
}

fn on_rows(operator: usize, routines: Routines, [.., tokens, cols]: Dims, io: impl InOut) -> Result<()> {
    let (factors, angles) = (fine(2, cols), fine(3, tokens * cols));
    let table = MatRef::row_major(&angles, tokens, cols / 2)?;
    match operator {
        0 => routines.map(&[], io),
        1 => routines.map(&[Step::Mul(Operand::PerColumn(&factors)), Step::Silu], io),
        2 => routines.softmax(io),
        3 => routines.rms_norm(Norm::new(1e-5).scale(&factors), io),
        _ => routines.rotary(Rotary::new(Pairing::Halves, table, table), io),
    }
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn floats(dims in dims(), from in lay(), to in lay(), operator in 0..5usize) {
        let (cols, len) = (dims[3], dims.iter().product());
        let x: Vec<_> = (0..len).map(|index| coarse(1, index, 0) as f32).collect();
        let (dense, mut expected) = (MatRef::row_major(&x, len / cols, cols)?, vec![0.0f32; len]);
        on_rows(operator, Routines::new(), dims, (dense, &mut expected))?;

        let halves = Strided::new(dims, &from, x.iter().copied().map(f16::from_f32));
        let [mut apart, mut from_matrix, mut in_place] = [(); 3].map(|()| Strided::new(dims, &to, x.clone()));
        let mut to_slice = vec![0.0f32; len];
        on_rows(operator, shared(), dims, (halves.view(), apart.view_mut()))?;
        on_rows(operator, shared(), dims, (dense, from_matrix.view_mut()))?;
        on_rows(operator, Routines::new(), dims, in_place.view_mut())?;
        on_rows(operator, Routines::new(), dims, (halves.view(), &mut to_slice))?;
        for found in [apart.values(), from_matrix.values(), in_place.values(), to_slice] {
            prop_assert!(found == expected);
        }
    }

    #[test]
    fn operands_broadcast_as_in_an_epilogue(dims in dims(), to in lay(), beside in lay()) {
        let [outer, inner, rows, cols] = dims;
        let (x, per_row, matrix) = (fine(1, dims.iter().product()), fine(2, rows), fine(3, rows * cols));
        let gates = fine(4, outer * rows * cols);
        let (mut y, batch) = (Strided::new(dims, &to, x.clone()), Strided::new([outer, 1, rows, cols], &beside, gates.clone()));
        let (all, same) = (batch.view(), MatRef::row_major(&matrix, rows, cols)?);
        let steps = [Step::Add(Operand::PerRow(&per_row)), Step::Sub(Operand::Matrix(same)), Step::Mul(Operand::Batch(&all))];
        shared().map(&steps, y.view_mut())?;
        for (index, found) in y.values().into_iter().enumerate() {
            let (item, place) = (index / (rows * cols), index % (rows * cols));
            let gate = gates[item / inner * rows * cols + place];
            prop_assert_eq!(found, (x[index] + per_row[place / cols] - matrix[place]) * gate);
        }
    }

    #[test]
    fn rows_are_counted_in_row_major_order(dims in dims(), from in lay(), to in lay()) {
        let (cols, len) = (dims[3], dims.iter().product::<usize>());
        let (rows, x) = (len / cols, fine(1, len));
        let (dense, strided) = (MatRef::row_major(&x, rows, cols)?, Strided::new(dims, &from, x.clone()));
        let [mut sums, mut expected] = [(); 2].map(|()| vec![0.0; rows]);
        shared().sum(strided.view(), &mut sums)?;
        Routines::new().sum(dense, &mut expected)?;
        prop_assert_eq!(sums, expected);

        let scales: Vec<_> = (0..rows).map(|row| 0.05 + row as f32 / 256.0).collect();
        let terms = Quantization { scales: &scales, zero_points: &[128] };
        let ([mut fixed, mut dynamic], mut expected) = ([(); 2].map(|()| Strided::<u8>::new(dims, &to, [])), vec![0u8; len]);
        shared().quantize(terms, (strided.view(), fixed.view_mut()))?;
        Routines::new().quantize(terms, (dense, &mut expected))?;
        prop_assert!(fixed.values() == expected);
        let found = shared().quantize_dynamic((strided.view(), dynamic.view_mut()))?;
        prop_assert_eq!(found, Routines::new().quantize_dynamic((dense, &mut expected))?);
        prop_assert!(dynamic.values() == expected);

        let mut copy = Strided::<f32>::new(dims, &to, []);
        shared().transpose_batch(strided.view().t(), copy.view_mut())?;
        prop_assert!(copy.values() == x);
    }
}
