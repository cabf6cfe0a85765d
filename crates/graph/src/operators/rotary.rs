//! Rotary embedding, on queries and keys in either of ONNX's forms.

use anyhow::{Context as _, Result, bail, ensure};
use millstone::{MatMut, Pairing, Rotary};

use super::context::{Call, Context, Stage};
use super::views::clamped;
use super::{Arithmetic, Op};
use crate::tensor::{Layout, Tensor, Type, fits};

/// `[batch, heads, tokens, head size]`, from that or from `[batch, tokens, heads * head size]`.
pub fn by_head(cx: &Context<'_>, x: &Tensor, heads: usize) -> Result<Tensor> {
    match *x.dims() {
        [_, _, _, _] => cx.strided(x),
        [batch, tokens, width] => {
            ensure!(heads > 0 && width % heads == 0, "{heads} heads do not divide {width}");
            cx.strided(&cx.permuted(&x.reshaped(&[batch, tokens, heads, width / heads]), &[0, 2, 1, 3])?)
        }
        _ => bail!("queries, keys and values have 3 or 4 axes, not {}", x.rank()),
    }
}

/// Undoes [`by_head`], for an input that had so many axes.
pub fn with_rank(cx: &Context<'_>, y: Tensor, rank: usize) -> Result<Tensor> {
    let [batch, heads, tokens, size] = four(&y)?;
    Ok(if rank == 3 { cx.permuted(&y, &[0, 2, 1, 3])?.reshaped(&[batch, tokens, heads * size]) } else { y })
}

pub fn four(x: &Tensor) -> Result<[usize; 4]> {
    x.dims().try_into().with_context(|| format!("{x:?} must have 4 axes"))
}

/// Rotates `x`, which is by head, with a row of the tables for each token of each sequence.
pub fn rotate(
    cx: &Context<'_>,
    x: &Tensor,
    pairing: Pairing,
    tables: [&Tensor; 2],
    positions: &[i64],
) -> Result<Tensor> {
    let dims @ [batch, heads, tokens, size] = four(x)?;
    let mut y = cx.allocate(Type::F32, Layout::ordered(&dims, &[0, 2, 1, 3]))?;
    if y.len() > 0 {
        let positions = positions.iter().map(|&position| position.try_into()).collect::<Result<Vec<usize>, _>>();
        let positions = positions.context("a position is negative")?;
        let [cos, sin] = tables.map(|table| {
            let pairs = *table.dims().last().filter(|&&pairs| pairs > 0).context("a table has no columns")?;
            cx.with_contiguous_rows(&table.reshaped(&[table.len() / pairs, pairs]))
        });
        let (cos, sin) = (cos?, sin?);
        let rotary = Rotary::new(pairing, cos.matrix()?, sin.matrix()?).heads(heads).positions(&positions);
        let rows = cx.strided(&cx.permuted(x, &[0, 2, 1, 3])?.reshaped(&[batch * tokens, heads * size]))?;
        let io = (rows.matrix::<f32>()?, MatMut::row_major(y.stored_mut::<f32>()?, batch * tokens, heads * size)?);
        cx.note("Rotary", None);
        cx.routines().rotary(rotary, io)?;
    }
    Ok(y)
}

/// The other inputs are the cosines, the sines, and the first position or each token's. With no positions, the tables
/// have a row for each token.
#[derive(Clone, Debug)]
pub struct Rotate {
    pub pairing: Pairing,
    /// At 0, each head is as wide as the tables say.
    pub heads: usize,
    /// How much of a head is rotated, if that is stated.
    pub rotated: usize,
}

impl Rotate {
    pub(crate) fn run(&self, call: Call<'_, '_>) -> Result<Tensor> {
        let (cx, input, tables) = (call.cx, call.input(0)?, [call.input(1)?, call.input(2)?]);
        let rotated = 2 * tables[0].dims().last().context("a table has no columns")?;
        ensure!([0, rotated].contains(&self.rotated), "its tables are not for {} values of a head", self.rotated);
        let heads = if self.heads > 0 { self.heads } else { input.dims().last().unwrap_or(&0) / rotated.max(1) };
        let x = by_head(cx, input, heads)?;
        let [batch, _, tokens, _] = four(&x)?;
        let positions = match call.optional(3) {
            None => Vec::from_iter(0..(batch * tokens) as i64),
            Some(first) if first.len() == 1 => Vec::from_iter((first.integers()?[0]..).take(tokens)).repeat(batch),
            Some(each) => cx.broadcast(each, &[batch, tokens])?.numbers()?,
        };
        with_rank(cx, rotate(cx, &x, self.pairing, tables, &positions)?, input.rank())
    }
}

/// The first half of each row of a table that broadcasts to these rows, if the second half repeats it.
fn first_halves(cx: &Context<'_>, table: &Tensor, dims @ [.., size]: [usize; 4]) -> Result<Option<Tensor>> {
    if !fits(table.dims(), &dims) || table.dims().last() != Some(&size) {
        return Ok(None);
    }
    let table = cx.broadcast(table, &dims)?;
    cx.memos.rotary_tables.get(&[&table], || {
        let rows = cx.dense(&table)?;
        let repeats = rows.stored::<i32>().chunks(size).all(|row| row[..size / 2] == row[size / 2..]);
        repeats.then(|| cx.sliced(&rows, 3, 0, size / 2)).transpose()
    })
}

/// `x * cos + concat(-x[middle:], x[:middle]) * sin`, along the last axis.
pub fn halves(call: Call<'_, '_>) -> Result<Tensor> {
    let (cx, x, [cos, sin]) = (call.cx, call.input(0)?, [call.input(1)?, call.input(2)?]);
    let (&size, last) = (x.dims().last().context("it takes no scalar")?, x.rank() - 1);
    let [middle] = call.input(3)?.integers()?[..] else { bail!("its slices have one bound each") };
    let middle = clamped(middle, size, [0, size as i64]) as usize;
    if let (&[batch, _, tokens, _], true) = (x.dims(), size == 2 * middle && x.len() > 0)
        && let Some(cos) = first_halves(cx, cos, [batch, 1, tokens, size])?
        && let Some(sin) = first_halves(cx, sin, [batch, 1, tokens, size])?
    {
        return rotate(cx, x, Pairing::Halves, [&cos, &sin], &Vec::from_iter(0..(batch * tokens) as i64));
    }
    let with = |arithmetic, x, y| cx.apply(x, &[Stage::with(&Op::Arithmetic(arithmetic), Some(&y))], None);
    let negated = with(Arithmetic::Mul, cx.sliced(x, last, middle, size - middle)?, Tensor::new(&[], &[-1f32])?)?;
    let swapped = cx.concat(&[&negated, &cx.sliced(x, last, 0, middle)?], -1, None)?;
    with(Arithmetic::Add, with(Arithmetic::Mul, x.clone(), cos.clone())?, with(Arithmetic::Mul, swapped, sin.clone())?)
}
