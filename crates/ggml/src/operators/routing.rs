//! What a mixture of experts has around its products: the ranking of experts, and their biases.

use millstone::{Operand, Result, Routines, Step};

use super::copies::copy_row;
use crate::context::Context;
use crate::graph::Later;
use crate::host::{Tensor, Type};
use crate::view::filled;

pub fn accepts_ranking(node: Tensor<'_>) -> bool {
    let x = node.source(0).view();
    x.kind() == Type::F32 && x.has_contiguous_rows() && node.kind() == Type::I32 && node.view().has_contiguous_rows()
}

pub fn argsort<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    rank(node, node.int(0) != 0, context)
}

pub fn top_k<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    rank(node, true, context)
}

/// Writes the columns of as many of each row's values as the output has room for, in order. Of equal ones, the first wins.
fn rank(node: Tensor<'_>, descends: bool, context: &mut Context<'_>) -> Result<()> {
    /// Sorting a value takes about as long as touching so many.
    const SORTING: usize = 64;
    let (x, y) = (node.source(0).view(), node.view());
    let [len, kept] = [x, y].map(|view| view.dims()[0]);
    context.calls.share(x.rows(), len * SORTING, |rows| {
        let mut keys = filled(0i64, len)?;
        for indices in rows.map(|row| x.row_indices(row)) {
            for (column, (key, value)) in keys.iter_mut().zip(x.row(indices).values::<i32>()?).enumerate() {
                // Floats are in the order of these integers, which carry their column below them.
                let order = value ^ (value >> 31 & i32::MAX);
                *key = i64::from(if descends { !order } else { order }) << 32 | column as i64;
            }
            if kept < len {
                keys.select_nth_unstable(kept);
            }
            keys[..kept].sort_unstable();
            y.row(indices).values_mut::<i32>()?.iter_mut().zip(&keys).for_each(|(column, &key)| *column = key as i32);
        }
        Ok(())
    })
}

pub fn accepts_expert_biases(node: Tensor<'_>) -> bool {
    [node.source(0), node.source(1), node].iter().all(|own| own.kind() == Type::F32 && own.view().has_contiguous_rows())
}

pub fn add_expert_biases<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let ([x, biases, experts], y) = ([0, 1, 2].map(|index| node.source(index).view()), node.view());
    context.calls.share(y.rows(), y.dims()[0], |mut rows| {
        rows.try_for_each(|row| {
            let indices @ [slot, token, _] = y.row_indices(row);
            copy_row(x.row(indices), y.row(indices))?;
            if experts.integer([slot, token, 0, 0]) == super::products::NO_EXPERT {
                return Ok(());
            }
            let biases = biases.at(1, experts.index([slot, token, 0, 0], biases.dims()[1])?).values()?;
            Routines::new().map(&[Step::Add(Operand::PerColumn(biases))], y.row(indices).values_mut::<f32>()?)
        })
    })
}
