//! The `millstone` command.

mod audit;
mod bench;
mod explain;
mod filter;
mod input;
mod isa;
mod kernels;
mod output;
mod pack;
mod proofs;
mod selftest;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::{Parser, Subcommand};

const AFTER_HELP: &str = "\
Examples:
  millstone bench                      time common layers on this CPU
  millstone bench model.gguf           time and check a model's weights
  millstone pack model.gguf -o model.packed.safetensors
  millstone explain -m 4096 -k 4096 -n 1
  TRACT_CPU_ISA=-avx512f millstone isa

Exit status: 0 on success, 1 when a check fails, 2 on bad input.";

/// Inspect, audit, test and benchmark millstone's CPU kernels.
///
/// Throughout, m counts output features (weight rows), k is the depth and n counts tokens.
#[derive(Parser)]
#[command(name = "millstone", version, after_help = AFTER_HELP, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON instead of tables
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Isa(isa::Args),
    Kernels(kernels::Args),
    Proofs(proofs::Args),
    Explain(Box<explain::Args>),
    Audit(audit::Args),
    Selftest(selftest::Args),
    Bench(bench::Args),
    Pack(pack::Args),
}

fn run(Cli { command, json }: Cli) -> Result<ExitCode> {
    match command {
        Command::Isa(_) => output::print(&isa::run()?, json),
        Command::Kernels(args) => output::print(&kernels::run(&args)?, json),
        Command::Proofs(_) => output::print(&proofs::run(), json),
        Command::Explain(args) => output::print(&explain::run(&args)?, json),
        Command::Audit(audit::Args { check: None, unproven }) => output::print(&audit::run(unproven), json),
        Command::Audit(audit::Args { check: Some(saved), unproven }) => {
            output::print(&audit::check(&saved, unproven)?, json)
        }
        Command::Selftest(args) => output::print(&selftest::run(&args)?, json),
        Command::Bench(args) => output::print(&bench::run(&args)?, json),
        Command::Pack(args) => output::print(&pack::run(&args)?, json),
    }
}

/// The arguments, unless clap's complaint about them would quote control codes, as a file's name may hold.
fn arguments() -> Result<Cli> {
    Cli::try_parse().map_err(|complaint| {
        let mut arguments = std::env::args_os().map(|argument| argument.to_string_lossy().into_owned());
        match arguments.find(|argument| argument.contains(char::is_control)) {
            Some(argument) if complaint.use_stderr() => anyhow!("bad arguments, among them `{argument}`"),
            _ => complaint.exit(),
        }
    })
}

fn main() -> ExitCode {
    /// A message may quote from a file, at any length.
    const LONGEST_MESSAGE: usize = 2000;
    arguments().and_then(run).unwrap_or_else(|error| {
        let message = format!("{error:#}");
        let (shown, rest) = message.split_at(message.floor_char_boundary(LONGEST_MESSAGE));
        let ellipsis = if rest.is_empty() { "" } else { "..." };
        // If stderr is closed too, the status is all that is left to say.
        let _ = writeln!(io::stderr(), "error: {}{ellipsis}", output::printable(shown));
        ExitCode::from(2)
    })
}
