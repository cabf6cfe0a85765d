//! `millstone kernels`

use anyhow::Result;
use itertools::Itertools;
use millstone::dispatch::Dispatcher;
use millstone::inventory::Row;
use millstone::isa::Arch;
use serde::Serialize;

use crate::filter::{Filter, Filtered};
use crate::input;
use crate::output::Column::{Number, Prose, Word};
use crate::output::{self, Report, count, feature_names};

const EXAMPLES: &str = "\
Examples:
  millstone kernels
  millstone kernels --weights q4_k --runnable
  millstone kernels --arch aarch64 --weights f32 --role gemv
  millstone kernels avx512 --kind extractor --json";

/// More rows than this are counted instead of listed.
const MOST_LISTED: usize = 80;

/// List the kernels, extractors and routines, marking those that are built and runnable here
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
    /// Only rows whose code is in this build
    #[arg(long)]
    built: bool,
    /// Only rows that this CPU can run
    #[arg(long)]
    runnable: bool,
    /// List each row, however many there are
    #[arg(long)]
    all: bool,
}

#[derive(Serialize)]
pub struct Listing {
    kernels: Vec<Listed<Kernel>>,
    extractors: Vec<Listed<Extractor>>,
    routines: Vec<Listed<Routine>>,
    #[serde(skip)]
    list_all: bool,
}

/// What all rows have, around the details of one kind.
#[derive(Serialize)]
struct Listed<D> {
    name: &'static str,
    arch: Option<&'static str>,
    needs: Vec<&'static str>,
    proof: &'static str,
    built: bool,
    runnable: bool,
    why_not: Option<String>,
    #[serde(flatten)]
    details: D,
}

#[derive(Serialize)]
struct Kernel {
    packing: String,
    activations: &'static str,
    accumulator: &'static str,
    tile: String,
    role: &'static str,
    summation: &'static str,
    fused: bool,
    boost: i8,
}

#[derive(Serialize)]
struct Extractor {
    from: String,
    to: String,
    break_even: usize,
}

#[derive(Serialize)]
struct Routine {
    operation: &'static str,
    r#type: &'static str,
}

struct Lister<'a> {
    args: &'a Args,
    dispatcher: &'a Dispatcher,
}

impl Lister<'_> {
    fn list<S: Filtered, D>(
        &self,
        rows: impl Iterator<Item = &'static Row<S>>,
        details: fn(&S) -> D,
    ) -> Vec<Listed<D>> {
        let args = self.args;
        let listed = rows.filter(|row| args.filter.keeps(row)).map(|row| {
            let why_not = self.dispatcher.check_runnable(row).err();
            Listed {
                name: row.name(),
                arch: row.needs().arch().map(Arch::name),
                needs: feature_names(row.needs()),
                proof: row.proof().name(),
                built: row.is_built(),
                runnable: why_not.is_none(),
                why_not: why_not.map(|reason| reason.to_string()),
                details: details(row),
            }
        });
        listed.filter(|row| (row.built || !args.built) && (row.runnable || !args.runnable)).collect()
    }
}

pub fn run(args: &Args) -> Result<Listing> {
    let dispatcher = input::native_engine()?.dispatcher();
    let inventory = dispatcher.inventory();
    let lister = Lister { args, dispatcher };
    Ok(Listing {
        list_all: args.all,
        kernels: lister.list(inventory.kernels(), |row| Kernel {
            packing: row.packing.to_string(),
            activations: row.activations.name(),
            accumulator: row.accumulator.name(),
            tile: row.tile.to_string(),
            role: row.role().name(),
            summation: row.summation.name(),
            fused: row.fused,
            boost: row.boost,
        }),
        extractors: lister.list(inventory.extractors(), |row| Extractor {
            from: row.from.to_string(),
            to: row.to.to_string(),
            break_even: row.break_even,
        }),
        routines: lister
            .list(inventory.routines(), |row| Routine { operation: row.operation.name(), r#type: row.data.name() }),
    })
}

impl<D> Listed<D> {
    /// The baseline goes without saying beside any other feature.
    fn brief_needs(&self) -> String {
        match &self.needs[..] {
            [] => output::NONE.into(),
            [baseline] => baseline.to_string(),
            [_, features @ ..] => features.join(" "),
        }
    }

    /// Its line in the summary, and what it adds to each count there.
    fn tally(&self, column: usize) -> ((Option<&'static str>, usize, String), [usize; 5]) {
        let counts = [column == 0, column == 1, column == 2, self.built, self.runnable];
        ((self.arch, self.needs.len(), self.brief_needs()), counts.map(usize::from))
    }
}

impl Listing {
    /// How many rows need each set of features.
    fn summary(&self) -> String {
        let tallies = (self.kernels.iter().map(|row| row.tally(0)))
            .chain(self.extractors.iter().map(|row| row.tally(1)))
            .chain(self.routines.iter().map(|row| row.tally(2)));
        let sums = tallies.into_grouping_map().reduce(|a, _, b| std::array::from_fn(|index| a[index] + b[index]));
        let lines = sums.into_iter().sorted().map(|((arch, _, needs), counts)| {
            let [kernels, extractors, routines, built, runnable] = counts.map(|count| count.to_string());
            [arch.unwrap_or("portable").into(), needs, kernels, extractors, routines, built, runnable]
        });
        let [kernels, extractors, routines, built, runnable] =
            ["kernels", "extractors", "routines", "built", "runnable"].map(Number);
        output::table([Word("architecture"), Prose("needs"), kernels, extractors, routines, built, runnable], lines)
    }
}

fn table<D>(headings: [&'static str; 3], rows: &[Listed<D>], details: fn(&D) -> [&str; 2]) -> String {
    let mark = |yes| if yes { "yes" } else { "no" };
    let [kind, first, second] = headings.map(Word);
    let cells = rows.iter().map(|row| {
        let [first, second] = details(&row.details);
        [row.name, first, second, &row.brief_needs(), mark(row.built), mark(row.runnable)].map(String::from)
    });
    output::table([kind, first, second, Prose("needs"), Word("built"), Word("runnable")], cells)
}

impl Report for Listing {
    fn paragraphs(&self) -> Vec<String> {
        let counts = format!(
            "{}, {} and {}.",
            count(self.kernels.len(), "kernel", "kernels"),
            count(self.extractors.len(), "extractor", "extractors"),
            count(self.routines.len(), "routine", "routines"),
        );
        if !self.list_all && self.kernels.len() + self.extractors.len() + self.routines.len() > MOST_LISTED {
            let hint = "To list them, add --all, or narrow them with a part of a name, --weights or --arch.";
            return vec![self.summary(), format!("{counts}\n{hint}")];
        }
        vec![
            table(["kernel", "packing", "role"], &self.kernels, |row| [&row.packing, row.role]),
            table(["extractor", "from", "to"], &self.extractors, |row| [&row.from, &row.to]),
            table(["routine", "operation", "type"], &self.routines, |row| [row.operation, row.r#type]),
            counts,
        ]
    }
}
