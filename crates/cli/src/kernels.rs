//! `millstone kernels`

use anyhow::Result;
use millstone::dispatch::Dispatcher;
use millstone::inventory::{Inventory, Role, Row, Spec};
use millstone::isa::Arch;
use millstone::{Error, Format};
use serde::Serialize;

use crate::input;
use crate::output::Column::{Prose, Word};
use crate::output::{self, Report, count, feature_names};

const EXAMPLES: &str = "\
Examples:
  millstone kernels --runnable
  millstone kernels --arch aarch64 --weights f32 --role gemv
  millstone kernels avx512 --kind extractor --json";

/// List the kernels, extractors and routines, marking those that are built and runnable here
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Only rows whose name contains this
    name: Option<String>,
    /// Only rows of this kind
    #[arg(long, ignore_case = true)]
    kind: Option<Kind>,
    /// Only this architecture's own rows
    #[arg(long, value_name = "NAME")]
    arch: Option<Arch>,
    /// Only kernels and extractors that read this weight format
    #[arg(long, value_name = "FORMAT")]
    weights: Option<Format>,
    /// Only kernels of this role: gemv, few-token or gemm
    #[arg(long)]
    role: Option<Role>,
    /// Only rows whose code is in this build
    #[arg(long)]
    built: bool,
    /// Only rows that this CPU can run
    #[arg(long)]
    runnable: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    #[value(alias = "kernels")]
    Kernel,
    #[value(alias = "extractors")]
    Extractor,
    #[value(alias = "routines")]
    Routine,
}

/// Keeps the rows whose name contains a text, however that is typed.
pub struct NameFilter(String);

impl NameFilter {
    /// A text that no row's name contains is taken for a misspelling.
    pub fn new(text: Option<&str>, inventory: &Inventory) -> Result<Self> {
        let text = text.unwrap_or_default();
        let filter = Self(text.trim().to_lowercase().replace('-', "_"));
        let names = (inventory.kernels().map(|row| row.name))
            .chain(inventory.extractors().map(|row| row.name))
            .chain(inventory.routines().map(|row| row.name));
        if names.clone().any(|name| filter.keeps(name)) {
            return Ok(filter);
        }
        Err(Error::unknown_name("row", text, names.clone().chain(names.flat_map(|name| name.split('_')))).into())
    }

    pub fn keeps(&self, name: &str) -> bool {
        name.contains(&self.0)
    }
}

#[derive(Serialize)]
pub struct Listing {
    kernels: Vec<Listed<Kernel>>,
    extractors: Vec<Listed<Extractor>>,
    routines: Vec<Listed<Routine>>,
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
    names: NameFilter,
    dispatcher: &'a Dispatcher,
}

impl Lister<'_> {
    fn list<S: Spec + 'static, D>(
        &self,
        kind: Kind,
        rows: impl Iterator<Item = &'static Row<S>>,
        traits: fn(&S) -> (Option<Format>, Option<Role>),
        details: fn(&S) -> D,
    ) -> Vec<Listed<D>> {
        let args = self.args;
        let wanted = rows.filter(|row| {
            let (format, role) = traits(row);
            self.names.keeps(row.name())
                && args.kind.is_none_or(|wanted| wanted == kind)
                && (args.arch.is_none() || args.arch == row.needs().arch())
                && (args.weights.is_none() || args.weights == format)
                && (args.role.is_none() || args.role == role)
        });
        let listed = wanted.map(|row| {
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
    let lister = Lister { args, names: NameFilter::new(args.name.as_deref(), inventory)?, dispatcher };
    Ok(Listing {
        kernels: lister.list(
            Kind::Kernel,
            inventory.kernels(),
            |row| (Some(row.packing.format), Some(row.role())),
            |row| Kernel {
                packing: row.packing.to_string(),
                activations: row.activations.name(),
                accumulator: row.accumulator.name(),
                tile: row.tile.to_string(),
                role: row.role().name(),
                summation: row.summation.name(),
                fused: row.fused,
                boost: row.boost,
            },
        ),
        extractors: lister.list(
            Kind::Extractor,
            inventory.extractors(),
            |row| (Some(row.from.format), None),
            |row| Extractor { from: row.from.to_string(), to: row.to.to_string(), break_even: row.break_even },
        ),
        routines: lister.list(
            Kind::Routine,
            inventory.routines(),
            |_| (None, None),
            |row| Routine { operation: row.operation.name(), r#type: row.data.name() },
        ),
    })
}

fn table<D>(headings: [&'static str; 3], rows: &[Listed<D>], details: fn(&D) -> [&str; 2]) -> String {
    let mark = |yes| if yes { "yes" } else { "no" };
    let [kind, first, second] = headings.map(Word);
    let cells = rows.iter().map(|row| {
        let [first, second] = details(&row.details);
        // The baseline goes without saying beside any other feature.
        let needs = match &row.needs[..] {
            [] => output::NONE.into(),
            [baseline] => baseline.to_string(),
            [_, features @ ..] => features.join(" "),
        };
        [row.name, first, second, &needs, mark(row.built), mark(row.runnable)].map(String::from)
    });
    output::table([kind, first, second, Prose("needs"), Word("built"), Word("runnable")], cells)
}

impl Report for Listing {
    fn paragraphs(&self) -> Vec<String> {
        vec![
            table(["kernel", "packing", "role"], &self.kernels, |row| [&row.packing, row.role]),
            table(["extractor", "from", "to"], &self.extractors, |row| [&row.from, &row.to]),
            table(["routine", "operation", "type"], &self.routines, |row| [row.operation, row.r#type]),
            format!(
                "{}, {} and {}.",
                count(self.kernels.len(), "kernel", "kernels"),
                count(self.extractors.len(), "extractor", "extractors"),
                count(self.routines.len(), "routine", "routines"),
            ),
        ]
    }
}
