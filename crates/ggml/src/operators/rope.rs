//! Rotary position embedding (RoPE), with YaRN's scaling and the several positions of multimodal models.

use std::f64::consts::TAU;

use millstone::{MatRef, Pairing, Result, Rotary};

use super::copies::copy;
use super::elementwise::transform;
use crate::context::Context;
use crate::graph::Later;
use crate::host::{Tensor, Type};
use crate::view::filled;

/// How a head's values pair up, and which of a token's positions each pair turns by.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Adjacent,
    Halves,
    /// Halves, in a section for each of four positions.
    Sections,
    /// The same with the frequencies starting anew in each section, and twice as many pairs.
    Vision,
    /// Halves, whose pairs take the first three positions in turn.
    Interleaved,
}

/// All that the angles depend on, besides the positions and the factors of the frequencies.
#[derive(Clone, Copy, PartialEq)]
struct Rope {
    mode: Mode,
    rotated: usize,
    sections: [usize; 4],
    base: f64,
    /// What stretches the context, by slowing the rotations.
    frequency_scale: f64,
    magnitude: f64,
    yarn: Option<Yarn>,
}

/// YaRN leaves the fastest pairs unscaled, and fades the scaling in between two pairs.
#[derive(Clone, Copy, PartialEq)]
struct Yarn {
    strength: f64,
    fade: [f64; 2],
}

impl Rope {
    fn of(node: Tensor<'_>) -> Option<Self> {
        let mode = match node.int(2) {
            0 => Mode::Adjacent,
            2 => Mode::Halves,
            8 => Mode::Sections,
            24 => Mode::Vision,
            40 => Mode::Interleaved,
            _ => return None,
        };
        let (rotated, float) = (usize::try_from(node.int(1)).ok()?, |param| f64::from(node.float(param)));
        let [base, frequency_scale, strength, mut magnitude] = [5, 6, 7, 8].map(float);
        let yarn = (strength != 0.0).then(|| {
            magnitude *= 1.0 - 0.1 * libm::log(frequency_scale);
            let pair_turning = |turns: f64| {
                rotated as f64 * libm::log(f64::from(node.int(4)) / (turns * TAU)) / (2.0 * libm::log(base))
            };
            let [start, end] = [9, 10].map(|param| pair_turning(float(param)));
            let [start, end] = if node.int(3) == 0 { [start.floor(), end.ceil()] } else { [start, end] };
            Yarn { strength, fade: [start.max(0.0), end.min(rotated as f64 - 1.0)] }
        });
        let sections = [11, 12, 13, 14].map(|param| node.int(param).max(0) as usize);
        let has_positions = matches!(mode, Mode::Adjacent | Mode::Halves) || sections != [0; 4];
        has_positions.then_some(Self { mode, rotated, sections, base, frequency_scale, magnitude, yarn })
    }

    fn pairs(&self) -> usize {
        if self.mode == Mode::Vision { self.rotated } else { self.rotated / 2 }
    }

    /// Which of a token's positions a pair turns by, and the rank of its frequency.
    fn position_and_rank(&self, pair: usize) -> (usize, usize) {
        if matches!(self.mode, Mode::Adjacent | Mode::Halves) {
            return (0, pair);
        }
        let mut place = pair % self.sections.iter().sum::<usize>();
        if self.mode == Mode::Interleaved {
            return (if place / 3 < self.sections[place % 3] { place % 3 } else { 3 }, pair);
        }
        let mut section = 0;
        while place >= self.sections[section] {
            (place, section) = (place - self.sections[section], section + 1);
        }
        (section, if self.mode == Mode::Vision { place } else { pair })
    }

    /// Radians for each step of position.
    fn frequency(&self, pair: usize, rank: usize) -> f64 {
        let unscaled = self.yarn.map_or(0.0, |Yarn { strength, fade: [start, end] }| {
            strength * (1.0 - ((pair as f64 - start) / (end - start).max(0.001)).clamp(0.0, 1.0))
        });
        libm::pow(self.base, -2.0 * rank as f64 / self.rotated as f64)
            * (self.frequency_scale * (1.0 - unscaled) + unscaled)
    }
}

struct AngleTable {
    rope: Rope,
    factors: Vec<f32>,
    /// For each pair: which position it turns by, and how fast.
    frequencies: Vec<(usize, f64)>,
    positions: Vec<i32>,
    tokens: usize,
    /// The cosines and the sines, with a row for each token.
    values: [Vec<f32>; 2],
}

/// The latest tables. All of a model's layers share one or two.
#[derive(Default)]
pub struct AngleTables(Vec<AngleTable>);

impl AngleTables {
    const KEPT: usize = 4;

    fn get(&mut self, rope: Rope, factors: &[f32], positions: &[i32], tokens: usize) -> Result<&[Vec<f32>; 2]> {
        let index =
            self.0.iter().position(|table| table.rope == rope && table.factors == factors).unwrap_or_else(|| {
                let frequency = |pair| {
                    let (position, rank) = rope.position_and_rank(pair);
                    (position, rope.frequency(pair, rank) / factors.get(pair).map_or(1.0, |&factor| f64::from(factor)))
                };
                let frequencies = (0..rope.pairs()).map(frequency).collect();
                let table = AngleTable {
                    rope,
                    factors: factors.into(),
                    frequencies,
                    positions: Vec::new(),
                    tokens: 0,
                    values: Default::default(),
                };
                self.0.truncate(Self::KEPT - 1);
                self.0.insert(0, table);
                0
            });
        let table = &mut self.0[index];
        if (table.tokens, &table.positions[..]) != (tokens, positions) {
            table.fill(positions, tokens)?;
        }
        Ok(&table.values)
    }
}

impl AngleTable {
    fn fill(&mut self, positions: &[i32], tokens: usize) -> Result<()> {
        let (pairs, [cosines, sines]) = (self.frequencies.len(), &mut self.values);
        if cosines.len() < tokens * pairs {
            (*cosines, *sines) = (filled(0.0, tokens * pairs)?, filled(0.0, tokens * pairs)?);
        }
        for token in 0..tokens {
            for (pair, &(position, frequency)) in self.frequencies.iter().enumerate() {
                let (sine, cosine) = libm::sincos(f64::from(positions[position * tokens + token]) * frequency);
                cosines[token * pairs + pair] = (cosine * self.rope.magnitude) as f32;
                sines[token * pairs + pair] = (sine * self.rope.magnitude) as f32;
            }
        }
        positions.clone_into(&mut self.positions);
        self.tokens = tokens;
        Ok(())
    }
}

/// The first value of a head that rotates.
fn offset(node: Tensor<'_>) -> usize {
    node.int(15) as usize
}

pub fn accepts(node: Tensor<'_>) -> bool {
    let is_list = |source: Tensor<'_>, kind| source.kind() == kind && source.view().is_contiguous();
    node.kind().is_float()
        && node.source(0).kind() == node.kind()
        && is_list(node.source(1), Type::I32)
        && node.optional_source(2).is_none_or(|factors| is_list(factors, Type::F32))
        && Rope::of(node).is_some_and(|rope| offset(node).saturating_add(2 * rope.pairs()) <= node.dims()[0])
}

pub fn run<'g>(node: Tensor<'g>, _: &mut Later<'g>, context: &mut Context<'_>) -> Result<()> {
    let (rope, [size, heads, tokens, _]) = (Rope::of(node).expect("it was accepted"), node.dims());
    let calls = &mut context.calls;
    let factors = node.optional_source(2).map_or(Ok(&[][..]), |factors| factors.view().values())?;
    let tables = context.angles.get(rope, factors, node.source(1).view().values()?, tokens)?;
    let [cosines, sines] = tables.each_ref().map(|table| MatRef::row_major(table, tokens, rope.pairs()));
    let rotary =
        Rotary::new(if rope.mode == Mode::Adjacent { Pairing::Adjacent } else { Pairing::Halves }, cosines?, sines?);

    let (mut x, mut y) = (node.source(0).view(), node.view());
    if offset(node) > 0 {
        copy(x, y, calls)?;
        y = y.slice(0, offset(node)..size);
        x = y;
    }
    // A token's heads go as one row if they can. Otherwise the tokens repeat for each head.
    let (x, y, rotary) = match x.with_joined_rows().zip(y.with_joined_rows()) {
        Some((x, y)) => (x, y, rotary.heads(heads)),
        None => (x.with_middle_swapped(), y.with_middle_swapped(), rotary),
    };
    transform!(x, y, io => calls.routines().rotary(rotary, io))
}
