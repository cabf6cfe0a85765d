//! Elementwise and row operators, on a block that stays in the L2 cache.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};
use std::iter;

use fastrand::Rng;
use millstone::{MatRef, Norm, Routines, Step};

use super::{Case, random};

const ROWS: usize = 32;
const COLS: usize = 768;
const EPSILON: f32 = 1e-5;

type Call = fn(Routines<'_>, (MatRef<'_, f32>, &mut [f32])) -> millstone::Result<()>;
/// An output from its input, and that input's row.
type Definition = fn(f64, &[f64]) -> f64;

const ROUTINES: &[(&str, Call, Definition)] = &[
    ("exp", |call, io| call.map(&[Step::Exp], io), |x, _| x.exp()),
    ("tanh", |call, io| call.map(&[Step::Tanh], io), |x, _| x.tanh()),
    ("sigmoid", |call, io| call.map(&[Step::Sigmoid], io), |x, _| 1.0 / (1.0 + (-x).exp())),
    ("erf", |call, io| call.map(&[Step::Erf], io), |x, _| libm::erf(x)),
    ("gelu", |call, io| call.map(&[Step::Gelu], io), |x, _| x / 2.0 * libm::erfc(-x * FRAC_1_SQRT_2)),
    ("gelu-tanh", |call, io| call.map(&[Step::GeluTanh], io), gelu_tanh),
    ("silu", |call, io| call.map(&[Step::Silu], io), |x, _| x / (1.0 + (-x).exp())),
    ("hard-swish", |call, io| call.map(&[Step::HardSwish], io), |x, _| x * (x / 6.0 + 0.5).clamp(0.0, 1.0)),
    ("relu", |call, io| call.map(&[Step::Relu], io), |x, _| x.max(0.0)),
    ("softmax", |call, io| call.softmax(io), |x, row| x.exp() / sum(row, f64::exp)),
    ("log-softmax", |call, io| call.log_softmax(io), |x, row| x - sum(row, f64::exp).ln()),
    (
        "layer-norm",
        |call, io| call.layer_norm(Norm::new(EPSILON), io),
        |x, row| norm(x, row, sum(row, |x| x) / COLS as f64),
    ),
    ("rms-norm", |call, io| call.rms_norm(Norm::new(EPSILON), io), |x, row| norm(x, row, 0.0)),
];

fn gelu_tanh(x: f64, _: &[f64]) -> f64 {
    x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

fn sum(row: &[f64], term: impl Fn(f64) -> f64) -> f64 {
    row.iter().copied().map(term).sum()
}

fn norm(x: f64, row: &[f64], centre: f64) -> f64 {
    (x - centre) / (sum(row, |x| (x - centre).powi(2)) / COLS as f64 + f64::from(EPSILON)).sqrt()
}

pub fn cases(rng: &mut Rng) -> Vec<Case> {
    let inputs = iter::repeat(random(ROWS * COLS, 6.0, rng));
    let cases = ROUTINES.iter().zip(inputs).map(|(&(name, call, definition), x)| {
        let wide: Vec<_> = x.iter().copied().map(f64::from).collect();
        Case {
            operator: name.into(),
            shape: format!("{ROWS}x{COLS}"),
            operations: None,
            outputs: ROWS * COLS,
            run: Box::new(move |bench, y| {
                call(Routines::new().engine(bench.engine).executor(bench.pool), (MatRef::row_major(&x, ROWS, COLS)?, y))
            }),
            reference: Box::new(move |place| definition(wide[place], &wide[place / COLS * COLS..][..COLS])),
        }
    });
    cases.collect()
}
