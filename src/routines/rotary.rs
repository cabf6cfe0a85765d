//! Rotary position embedding (RoPE).

use core::ptr;

use super::io::Io;
use super::rows::pass_over;
use super::{InOut, Routines};
use crate::inventory::{Operation, Pass, Rotate};
use crate::types::{DataType, Error, Result};
use crate::view::MatRef;

/// Which elements of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Each of the first half with the same of the second, as in GPT-NeoX and most safetensors files.
    Halves,
    /// Each with its neighbour, as in GPT-J, Llama's GGUF files and ONNX's `interleaved`.
    Adjacent,
}

/// The parameters of a rotary embedding, whose rows are tokens.
#[derive(Clone, Copy, Debug)]
pub struct Rotary<'a> {
    pairing: Pairing,
    angles: [MatRef<'a, f32>; 2],
    heads: usize,
    positions: Option<&'a [usize]>,
}

impl<'a> Rotary<'a> {
    /// Tables with a contiguous row for each token and a column for each pair, for rows of one head.
    ///
    /// The pairs lie at the start of a head, and the rest of it keeps its values. If there are several times as many
    /// rows as tokens, as when heads lie one after another, the tokens repeat.
    #[inline]
    pub fn new(pairing: Pairing, cos: MatRef<'a, f32>, sin: MatRef<'a, f32>) -> Self {
        Self { pairing, angles: [cos, sin], heads: 1, positions: None }
    }

    /// Cuts each row into this many heads, which all rotate by the same angles.
    #[inline]
    pub fn heads(self, heads: usize) -> Self {
        Self { heads, ..self }
    }

    /// Says which row of the tables each token takes, so that one pair of tables serves all calls.
    #[inline]
    pub fn positions(self, positions: &'a [usize]) -> Self {
        Self { positions: Some(positions), ..self }
    }

    fn tokens(&self) -> usize {
        self.positions.map_or(self.angles[0].shape().rows, <[usize]>::len)
    }

    fn check(&self, rows: usize, cols: usize) -> Result<()> {
        let [cos, sin] = self.angles.map(|table| table.shape());
        Error::check_size("rows of sines, one for each of cosines", cos.rows, sin.rows)?;
        Error::check_size("columns of sines, one for each of cosines", cos.cols, sin.cols)?;
        if let Some(&index) = self.positions.unwrap_or_default().iter().find(|&&position| position >= cos.rows) {
            return Err(Error::IndexOutOfRange { index, len: cos.rows });
        }
        Err(Error::InvalidArgument(if !cos.has_contiguous_rows() || !sin.has_contiguous_rows() {
            "the rows of cosines and sines are contiguous"
        } else if self.heads == 0 || !cols.is_multiple_of(self.heads) {
            "the heads do not divide a row"
        } else if cos.cols > cols / self.heads / 2 {
            "there are more angles than a head has pairs"
        } else if !rows.is_multiple_of(self.tokens()) {
            "the rows are no multiple of the tokens that have angles"
        } else {
            return Ok(());
        }))
    }

    /// The row of the tables that a row takes, and how many of the next `limit` take the ones after it.
    fn run_from(&self, row: usize, limit: usize) -> (usize, usize) {
        let token = row % self.tokens();
        let limit = limit.min(self.tokens() - token);
        let Some(positions) = self.positions else { return (token, limit) };
        let following = positions[token..][..limit].windows(2).take_while(|pair| pair[1] == pair[0] + 1);
        (positions[token], 1 + following.count())
    }
}

impl Routines<'_> {
    /// Rotates each pair `(a, b)` to `(a cos - b sin, b cos + a sin)`.
    #[inline]
    pub fn rotary(self, rotary: Rotary<'_>, io: impl InOut) -> Result<()> {
        self.rotate(&rotary, &mut Io::of_floats(io)?)
    }

    fn rotate(self, rotary: &Rotary<'_>, io: &mut Io<'_>) -> Result<()> {
        rotary.check(io.all_rows(), io.input.cols())?;
        let operation = match rotary.pairing {
            Pairing::Halves => Operation::RotaryHalves,
            Pairing::Adjacent => Operation::RotaryAdjacent,
        };
        let (heads, tables) = (rotary.heads, rotary.angles.map(MatRef::raw));
        self.transform_rows(io, |engine, first, x, results| {
            let (entry, mut done) = (engine.routine(operation, DataType::F32), 0);
            while done < x.rows() {
                let (position, rows) = rotary.run_from(first + done, x.rows() - done);
                let (x, results) = (x.slice(0, done..done + rows), results.slice(0, done..done + rows));
                let angles = |table: usize| tables[table].slice(0, position..position + rows).origin().cast();
                let job = Rotate {
                    pass: Pass { cols: x.cols() / heads, ..pass_over(&x, &results) },
                    heads,
                    pairs: tables[0].cols(),
                    angles: [angles(0), angles(1)],
                    angle_strides: [tables[0].strides[0], tables[1].strides[0]],
                };
                // SAFETY: both views are workable, and the tables were checked against their heads.
                unsafe { entry(&job, x.origin(), ptr::null(), results.origin_mut()) };
                done += rows;
            }
        })
    }
}
