//! `millstone bench`

mod builtin;
mod ceiling;
mod check;
mod matrix;
mod measure;
mod model;
mod report;
mod shapes;
mod timing;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use millstone::dispatch::Query;
use millstone::{Engine, Executor, Format, Pool};

use self::ceiling::Ceiling;
use self::matrix::Matrix;
use self::measure::Bench;
use self::model::{Model, Skipped};
use self::report::{Benchmark, Row};
use crate::{input, output};

const EXAMPLES: &str = "\
Examples:
  millstone bench
  millstone bench model.safetensors --tokens 1,128 --threads 4
  millstone bench --shapes layers.csv --weights f64 --json
  millstone bench --kernel avx2_f32_32x3 --tokens 3";

const DEFAULT_TOKENS: &[usize] = &[1, 16, 128];
/// Timing one product for longer than this gains nothing.
const LONGEST_TIMING: Duration = Duration::from_millis(300);

/// Pack, run, check and time weight matrices: a model's, a list's, or a set of common layers
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Args {
    /// A .safetensors file
    #[arg(conflicts_with_all = ["shapes", "weights"])]
    model: Option<PathBuf>,
    /// A list of shapes, with columns m and k, and optionally name and n
    #[arg(long, value_name = "CSV")]
    shapes: Option<PathBuf>,
    /// Numbers of tokens to run each matrix with [default: the list's n, or 1,16,128]
    #[arg(long, value_name = "LIST", value_parser = token_list)]
    tokens: Option<TokenList>,
    /// Threads to use, at most one for each CPU
    #[arg(long, value_name = "N", default_value = "1", value_parser = input::size)]
    threads: usize,
    /// The weight format of the built-in or listed shapes
    #[arg(long, value_name = "FORMAT", default_value = "f32")]
    weights: Format,
    /// Force this kernel wherever it suits
    #[arg(long, value_name = "NAME")]
    kernel: Option<String>,
    /// The most time to spend on repeating products, in all
    #[arg(long, default_value = "8", value_parser = seconds)]
    seconds: Duration,
}

#[derive(Clone)]
struct TokenList(Vec<usize>);

fn token_list(text: &str) -> Result<TokenList> {
    let items = text.split([',', ';', ' ']).filter(|item| !item.is_empty());
    let tokens: Vec<_> = items.map(input::size).try_collect()?;
    ensure!(!tokens.is_empty(), "the list is empty; write it like 1,16,128");
    Ok(TokenList(tokens.into_iter().unique().collect()))
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl Args {
    fn tokens_for<'a>(&'a self, matrix: &'a Matrix) -> &'a [usize] {
        match (&self.tokens, &matrix.tokens) {
            (Some(TokenList(tokens)), _) => tokens,
            (None, Some(tokens)) => std::slice::from_ref(tokens),
            (None, None) => DEFAULT_TOKENS,
        }
    }
}

pub fn run(args: &Args) -> Result<Benchmark> {
    let native = input::native_engine()?;
    let engine = args.kernel.as_ref().map_or(Ok(native.clone()), |kernel| native.forcing(kernel))?;
    let model;
    let (matrices, skipped) = if let Some(path) = &args.model {
        let blame = || format!("cannot use the model {}", path.display());
        model = Model::open(path).with_context(blame)?;
        model.matrices().with_context(blame)?
    } else if let Some(path) = &args.shapes {
        let shapes = input::read_text(path).and_then(|text| shapes::parse(&text, args.weights));
        (shapes.with_context(|| format!("cannot use the shapes in {}", path.display()))?, Skipped::new())
    } else {
        (builtin::layers(args.weights), Skipped::new())
    };

    let products = || matrices.iter().flat_map(|matrix| args.tokens_for(matrix).iter().map(move |&n| (matrix, n)));
    products().try_for_each(|(matrix, n)| matrix.check_limits(n))?;
    if let Some(kernel) = &args.kernel {
        check_forced(&engine, kernel, products())?;
    }
    let shapes = products().map(|(matrix, n)| (matrix.format, matrix.m, matrix.k, n)).unique().count();
    let budget = args.seconds.div_f64(shapes as f64).min(LONGEST_TIMING);

    let progress = output::progress(matrices.len());
    progress.set_message("measuring the ceiling");
    let types = matrices.iter().map(|matrix| matrix.format.decoded()).unique();
    let mut ceilings: Vec<_> = types.filter_map(|data| Ceiling::measure(engine.host(), data)).collect();

    let pool = Pool::with_threads(args.threads);
    let bench = Bench { engine: &engine, pool: &pool };
    let mut rows = Vec::<Row>::new();
    let mut row_of_shape = HashMap::new();
    for matrix in progress.wrap_iter(matrices.iter()) {
        progress.set_message(output::printable(&matrix.name));
        let shape = |n| (matrix.format, matrix.m, matrix.k, n);
        // Only the first matrix of a shape is timed at length, and the ceiling beside it.
        let budget_for = |n| if row_of_shape.contains_key(&shape(n)) { Duration::ZERO } else { budget };
        let runs = bench.run(matrix, args.tokens_for(matrix), |n| {
            let budget = budget_for(n);
            if !budget.is_zero() {
                ceilings.iter_mut().for_each(Ceiling::measure_again);
            }
            budget
        });
        for run in runs.with_context(|| format!("cannot run {}", matrix.name))? {
            let index = *row_of_shape.entry(shape(run.tokens)).or_insert(rows.len());
            if index == rows.len() {
                rows.push(Row::new(matrix, &run));
            }
            rows[index].add(matrix, run.verdict);
        }
    }
    Ok(Benchmark::new(engine.host().cpu(), pool.threads(), ceilings, matrices.len(), skipped, rows))
}

/// A forced kernel defers where it does not suit, so one that suits nothing would be ignored without a word.
fn check_forced<'a>(
    engine: &Engine,
    name: &str,
    products: impl Iterator<Item = (&'a Matrix<'a>, usize)>,
) -> Result<()> {
    let dispatcher = engine.dispatcher();
    let forced = dispatcher.inventory().kernel(name)?;
    let mut refusal = None;
    for (matrix, n) in products {
        let losers = dispatcher.explain(&Query::new(matrix.format).m(matrix.m).k(matrix.k).n(n)).losers;
        let Some(&(_, reason)) = losers.iter().find(|&&(kernel, _)| kernel == forced) else { return Ok(()) };
        refusal.get_or_insert(reason);
    }
    refusal.map_or(Ok(()), |reason| bail!("the kernel {} can run none of these products: it {reason}", forced.name))
}
