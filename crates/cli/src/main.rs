//! The `millstone` command.

mod audit;
mod bench;
mod explain;
mod filter;
mod input;
mod isa;
mod kernels;
mod output;
mod selftest;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

const AFTER_HELP: &str = "\
Examples:
  millstone bench                      time common layers on this CPU
  millstone bench model.gguf           time and check a model's weights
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
    Explain(explain::Args),
    Audit(audit::Args),
    Selftest(selftest::Args),
    Bench(bench::Args),
}

fn run(Cli { command, json }: Cli) -> Result<ExitCode> {
    match command {
        Command::Isa(_) => output::print(&isa::run()?, json),
        Command::Kernels(args) => output::print(&kernels::run(&args)?, json),
        Command::Explain(args) => output::print(&explain::run(&args)?, json),
        Command::Audit(audit::Args { check: None, unproven }) => output::print(&audit::run(unproven), json),
        Command::Audit(audit::Args { check: Some(saved), unproven }) => {
            output::print(&audit::check(&saved, unproven)?, json)
        }
        Command::Selftest(args) => output::print(&selftest::run(&args)?, json),
        Command::Bench(args) => output::print(&bench::run(&args)?, json),
    }
}

fn main() -> ExitCode {
    run(Cli::parse()).unwrap_or_else(|error| {
        // If stderr is closed too, the status is all that is left to say.
        let _ = writeln!(io::stderr(), "error: {}", output::printable(&format!("{error:#}")));
        ExitCode::from(2)
    })
}
