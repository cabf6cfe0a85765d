//! The cases of Winograd's transforms.

use super::Cause;
use super::call::RunnableRoutine;
use super::matrix::{Matrix, padded};
use super::routine::MAX_COLS;
use super::window::{Bias, grid, input};
use crate::inventory::{Operation, Winograd};

const TILES: [usize; 2] = [3, 4];
const COUNT: usize = TILES[0] * TILES[1];
/// The last tiles overhang it.
const SIZE: [usize; 2] = [5, 7];

fn spread(index: usize, value: impl Fn(usize) -> f32) -> f32 {
    let [a, b, c, d] = [0, 1, 2, 3].map(value);
    [a - c, b + c, c - b, b - d][index]
}

fn collect(index: usize, value: impl Fn(usize) -> f32) -> f32 {
    let [a, b, c, d] = [0, 1, 2, 3].map(value);
    [a + b + c, b - c - d][index]
}

pub(super) fn check(routine: &RunnableRoutine<Winograd>) -> Result<usize, Cause> {
    let is_input = routine.operation == Operation::WinogradInput;
    let (pixels, rows) = (SIZE[0] * SIZE[1], 16 * COUNT);
    for channels in 1..=MAX_COLS {
        let x = input(if is_input { pixels } else { rows }, channels)?;
        let (mut y, bias) =
            (Matrix::output(padded(if is_input { rows } else { pixels }, channels))?, Bias::new(channels));
        let (image, matrices, before) = if is_input { (&x, &y, channels % 3) } else { (&y, &x, 0) };
        let (image, matrices, corner) = (grid(image, SIZE[1], 1), grid(matrices, COUNT, 1), [-(before as isize); 2]);
        let job = Winograd { tiles: TILES, corner, size: SIZE, channels, image, matrices, post_ops: Bias::CLAMP };
        routine.call(job, bias.values(), x.as_input(), y.as_output())?;

        y.verify(format_args!("{channels} channels"), |index, channel| {
            if is_input {
                let (matrix, top, left) = (index / COUNT, index % COUNT / TILES[1] * 2, index % TILES[1] * 2);
                let pixel = |row: usize, col: usize| {
                    let (row, col) = ((top + row).wrapping_sub(before), (left + col).wrapping_sub(before));
                    if row < SIZE[0] && col < SIZE[1] { x.at(row * SIZE[1] + col, channel) } else { 0.0 }
                };
                return spread(matrix % 4, |col| spread(matrix / 4, |row| pixel(row, col)));
            }
            let (down, across) = (index / SIZE[1], index % SIZE[1]);
            let sum =
                |row: usize, col: usize| x.at((4 * row + col) * COUNT + down / 2 * TILES[1] + across / 2, channel);
            bias.end(collect(across % 2, |col| collect(down % 2, |row| sum(row, col))), channel)
        })?;
    }
    Ok(MAX_COLS)
}
