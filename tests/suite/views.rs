//! Parts of views, and conversions between their kinds.

use std::ops::Bound;

use millstone::{Error, MatMut, MatRef, Result, Shape, TensorMut, TensorRef};

/// Each element is its own index.
const DATA: [i32; 24] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23];

fn rows_of<'a>(view: impl TryInto<MatRef<'a, i32>, Error: std::fmt::Debug>) -> Vec<Vec<i32>> {
    let matrix = view.try_into().unwrap();
    let Shape { rows, cols, .. } = matrix.shape();
    (0..rows).map(|row| (0..cols).map(|col| matrix[(row, col)]).collect()).collect()
}

#[test]
fn ranges_of_a_matrix() -> Result<()> {
    let matrix = MatRef::row_major(&DATA, 4, 6)?;
    assert_eq!(rows_of(matrix.slice_rows(1..3)?.slice_cols(4..)?), [[10, 11], [16, 17]]);
    assert_eq!(rows_of(matrix.slice_rows((Bound::Excluded(2), Bound::Unbounded))?.slice_cols(..=1)?), [[18, 19]]);
    assert_eq!(matrix.slice_rows(4..)?.shape().rows, 0);
    let reversed = MatRef::new(&DATA, Shape::strided(4, 6, -6, -1))?;
    assert_eq!(rows_of(reversed.slice_rows(1..3)?.slice_cols(4..)?), [[13, 12], [7, 6]]);

    assert_eq!(matrix.slice_rows(2..5).unwrap_err(), Error::RangeOutOfBounds { start: 2, end: 5, len: 4 });
    assert_eq!(matrix.slice_cols(7..).unwrap_err().to_string(), "the range 7..6 is not within 0..6");
    assert_eq!(matrix.slice_cols(..=usize::MAX).unwrap_err(), Error::SizeOverflow);
    assert!(matrix.split_rows(5).is_err());
    Ok(())
}

#[test]
fn the_parts_of_a_split_are_written_apart() -> Result<()> {
    let mut data = [0; 6];
    let mut whole = MatMut::row_major(&mut data, 2, 3)?;
    let (mut left, right) = whole.reborrow().split_cols(1)?;
    let (mut top, mut bottom) = right.split_rows(1)?;
    (left[(1, 0)], top[(0, 1)], bottom[(0, 0)]) = (1, 2, 3);
    assert_eq!(rows_of(whole.as_ref()), [[0, 0, 2], [1, 3, 0]]);

    let mut tensor = TensorMut::from(whole);
    let (first, rest) = tensor.reborrow().split(1, 2)?;
    (MatMut::try_from(first)?[(0, 1)], MatMut::try_from(rest)?[(1, 0)]) = (4, 5);
    assert_eq!(rows_of(tensor.as_ref()), [[0, 4, 2], [1, 3, 5]]);
    Ok(())
}

#[test]
fn parts_of_a_tensor() -> Result<()> {
    let tensor = TensorRef::from(MatRef::row_major(&DATA, 2, 12)?).unflatten(1, &[3, 4])?;
    assert!(tensor.dims().eq([2, 3, 4]) && tensor.strides().eq([12, 4, 1]));
    assert_eq!(rows_of(tensor.select(1, 2)?), [[8, 9, 10, 11], [20, 21, 22, 23]]);
    assert_eq!(rows_of(tensor.select(2, 1)?), [[1, 5, 9], [13, 17, 21]]);
    assert_eq!(rows_of(tensor.slice(2, 3..)?), [[3], [7], [11], [15], [19], [23]]);
    assert_eq!(rows_of(tensor.slice(1, 1..2)?.slice(2, ..2)?), [[4, 5], [16, 17]]);
    assert_eq!(MatRef::try_from(tensor.slice(0, ..0)?.slice(1, 1..)?)?.shape().rows, 0);

    for (refused, cause) in [
        (MatRef::try_from(tensor.slice(1, 1..)?).map(drop), "not evenly spaced"),
        (tensor.slice(3, ..).map(drop), "no dimension of that number"),
        (tensor.select(1, 3).map(drop), "3..4 is not within 0..3"),
        (tensor.select(0, 0)?.select(0, 0).map(drop), "from 2 to 8 dimensions"),
        (tensor.unflatten(0, &[2, 1, 1, 1, 1, 1, 1]).map(drop), "from 2 to 8 dimensions"),
        (tensor.unflatten(2, &[2, usize::MAX / 2 + 3]).map(drop), "expected 4"),
    ] {
        assert!(refused.clone().unwrap_err().to_string().contains(cause), "{refused:?}");
    }
    Ok(())
}

#[cfg(feature = "ndarray")]
#[test]
fn views_of_ndarray() -> Result<()> {
    use ndarray::{Array, Array2, s};

    let all = Array::from_shape_fn((2, 5, 6), |(item, row, col)| (item * 31 + row * 7 + col) as f32);
    let (a, b) = (all.slice(s![0, ..;-2, 1..]), all.slice(s![1, .., ..;-1]));
    let mut c = Array2::zeros((6, 6));
    millstone::matmul(a.into(), b.into(), c.slice_mut(s![..;-2, ..]).try_into()?)?;
    assert_eq!(c.slice(s![..;-2, ..]), a.dot(&b));
    assert_eq!(c.slice(s![..;2, ..]).sum(), 0.0);

    let reversed = all.slice(s![..;-1, .., ..;-1]).into_dyn();
    assert_eq!(MatRef::try_from(TensorRef::try_from(reversed.view())?.select(0, 1)?)?[(2, 1)], reversed[[1, 2, 1]]);
    assert!(TensorRef::try_from(all.slice(s![0, 0, ..])).is_err());
    assert!(TensorMut::try_from(Array::<f32, _>::zeros([1; 9].as_slice()).view_mut()).is_err());
    Ok(())
}
