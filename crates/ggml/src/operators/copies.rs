//! Copies and conversions: of whole tensors, and of rows that are picked by their indices.

use millstone::{Error, Result, Routines};

use crate::buffer::weights_of;
use crate::context::{Calls, Context};
use crate::graph::Later;
use crate::host::{Tensor, Type};
use crate::view::{View, filled, with_float};

/// Whether [`copy_row`] takes rows of these views.
pub fn converts_rows(from: &View<'_>, to: &View<'_>) -> bool {
    let converts = match (from.kind(), to.kind()) {
        (from, to) if from == to || from.is_float() && to.is_float() => true,
        (blocks, Type::F32) => blocks.traits().dequantize.is_some(),
        (Type::F32, blocks) => blocks.traits().quantize.is_some(),
        _ => false,
    };
    converts && from.has_contiguous_rows() && to.has_contiguous_rows()
}

/// Copies one contiguous row. Blocks go through ggml's own conversions, so a KV cache holds what ggml would write.
#[inline]
pub fn copy_row(from: View<'_>, to: View<'_>) -> Result<()> {
    let len = from.dims()[0];
    assert!(to.dims() == [len, 1, 1, 1] && from.rows() == 1);
    let unsupported = Error::InvalidArgument("ggml has no conversion between these types");
    match (from.kind(), to.kind()) {
        _ if from.is(&to) => {}
        (source, target) if source == target => to.bytes_mut().copy_from_slice(from.bytes()),
        (source, target) if source.is_float() && target.is_float() => {
            with_float!(source, X => with_float!(target, Y => Routines::new().map(&[], (from.values::<X>()?, to.values_mut::<Y>()?))))?;
        }
        (blocks, Type::F32) => {
            let dequantize = blocks.traits().dequantize.ok_or(unsupported)?;
            // SAFETY: both rows have so many values.
            unsafe { dequantize(from.bytes().as_ptr(), to.values_mut()?.as_mut_ptr(), len as i64) };
        }
        (_, blocks) => {
            let quantize = blocks.traits().quantize.ok_or(unsupported)?;
            // SAFETY: as above.
            unsafe { quantize(from.values()?.as_ptr(), to.bytes_mut().as_mut_ptr(), len as i64) };
        }
    }
    Ok(())
}

/// Both as floats, if a routine can copy them at any strides.
fn as_floats<'a>(from: View<'a>, to: View<'a>) -> Option<[View<'a>; 2]> {
    match (from.kind(), to.kind()) {
        (Type::I32, Type::I32) => Some([from, to].map(|view| view.cast(Type::F32))),
        (source, target) => (source.is_float() && target.is_float()).then_some([from, to]),
    }
}

fn can_copy(from: View<'_>, to: View<'_>) -> bool {
    as_floats(from, to).is_some() || converts_rows(&from, &to)
}

/// Copies between views of the same dimensions.
pub fn copy<'a>(from: View<'a>, to: View<'a>, calls: &mut Calls<'_>) -> Result<()> {
    match as_floats(from, to) {
        _ if from.is(&to) => Ok(()),
        Some([from, to]) => {
            with_float!(from.kind(), X => with_float!(to.kind(), Y => calls.routines().map(&[], (from.tensor::<X>()?, to.tensor_mut::<Y>()?))))
        }
        None => calls.share(to.rows(), to.dims()[0], |rows| {
            rows.map(|row| to.row_indices(row)).try_for_each(|indices| copy_row(from.row(indices), to.row(indices)))
        }),
    }
}

/// A copy keeps the order of the elements, and may change the dimensions. This gives both sides the same.
fn sides(node: Tensor<'_>) -> Option<(View<'_>, View<'_>)> {
    let (from, to) = (node.source(0).view(), node.view());
    if from.dims() == to.dims() {
        return Some((from, to));
    }
    to.reshaped(from.dims()).map(|to| (from, to)).or_else(|| Some((from.reshaped(to.dims())?, to)))
}

pub fn accepts_copy(node: Tensor<'_>) -> bool {
    sides(node).is_some_and(|(from, to)| can_copy(from, to))
}

pub fn run_copy<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (from, to) = sides(node).expect("it was accepted");
    copy(from, to, &mut context.calls)
}

pub fn accepts_concat(node: Tensor<'_>) -> bool {
    node.sources().all(|part| can_copy(part.view(), node.view()))
}

pub fn concat<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (axis, mut start) = (node.int(0) as usize, 0);
    node.sources().try_for_each(|part| {
        let range = start..start + part.dims()[axis];
        start = range.end;
        copy(part.view(), node.view().slice(axis, range), &mut context.calls)
    })
}

pub fn accepts_repeat(node: Tensor<'_>) -> bool {
    node.source(0).view().broadcast(node.dims()).is_some_and(|from| can_copy(from, node.view()))
}

pub fn repeat<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    copy(node.source(0).view().broadcast(node.dims()).expect("it was accepted"), node.view(), &mut context.calls)
}

pub fn is_token_lookup(node: Tensor<'_>) -> bool {
    node.op_name() == b"GET_ROWS" && node.source(0).name() == c"token_embd.weight"
}

pub fn accepts_get_rows(node: Tensor<'_>) -> bool {
    converts_rows(&node.source(0).view(), &node.view()) && matches!(node.kind(), Type::F32 | Type::I32)
}

pub fn get_rows<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (table, picks, y) = (node.source(0).view(), node.source(1).view(), node.view());
    let ([len, table_rows, table_matrices, _], calls) = (table.dims(), &mut context.calls);
    let pick = |[index, second, third]: [usize; 3]| picks.index([index, second, third, 0], table_rows);
    let Some(packed) = weights_of(node.source(0)).map(|weights| weights.packed()).transpose()?.flatten() else {
        return calls.share(y.rows(), len, |rows| {
            rows.map(|row| y.row_indices(row)).try_for_each(|indices @ [_, second, third]| {
                copy_row(table.row([pick(indices)?, second, third]), y.row(indices))
            })
        });
    };
    /// A packed row is decoded with the others of its panel.
    const PANEL: usize = 16;
    for (second, third) in (0..y.dims()[2] * y.dims()[3]).map(|index| (index % y.dims()[2], index / y.dims()[2])) {
        let matrix = &packed[second + third * table_matrices];
        calls.share(y.dims()[1], len * PANEL, |rows| {
            let mut features = filled(0, rows.len())?;
            for (feature, row) in features.iter_mut().zip(rows.clone()) {
                *feature = pick([row, second, third])?;
            }
            matrix.read_rows(&features, y.slice(1, rows).at(2, second).at(3, third).matrix_mut::<f32>()?)
        })?;
    }
    Ok(())
}

pub fn accepts_set_rows(node: Tensor<'_>) -> bool {
    converts_rows(&node.source(0).view(), &node.view())
}

pub fn set_rows<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (x, places, table) = (node.source(0).view(), node.source(1).view(), node.view());
    /// Starting on a row takes about as long as copying so many values.
    const ROW_START: usize = 64;
    context.calls.share(x.rows(), x.dims()[0] + ROW_START, |rows| {
        rows.map(|row| x.row_indices(row)).try_for_each(|indices @ [index, second, third]| {
            let place =
                places.index([index, second % places.dims()[1], third % places.dims()[2], 0], table.dims()[1])?;
            copy_row(x.row(indices), table.row([place, second, third]))
        })
    })
}
