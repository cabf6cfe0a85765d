//! `millstone pack`

use std::fs;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use millstone::{Packer, Pool};
use millstone_models::{Contents, Entry, ModelFile, Packing};
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::input;
use crate::output::{self, Column, Report, printable};

const EXAMPLES: &str = "\
Examples:
  millstone pack model.gguf -o model.packed.safetensors
  millstone pack models/gpt2 -o gpt2.packed.safetensors --transpose c_attn,c_proj,c_fc
  millstone pack --verify model.packed.safetensors";

/// Pack a model's matrices into a file that every CPU can map and run, or verify such a file
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A GGUF or safetensors model: its file, any of its shards, their index, or its folder
    model: PathBuf,
    /// The file to write. It appears whole or not at all
    #[arg(short, long, value_name = "FILE", required_unless_present = "verify")]
    output: Option<PathBuf>,
    /// Check every checksum of the file that is written, or without -o of MODEL
    #[arg(long)]
    verify: bool,
    /// Transpose the matrices whose names hold one of these, as GPT-2's Conv1D layers need
    #[arg(long, value_name = "LIST", value_delimiter = ',', requires = "output")]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    transpose: Vec<String>,
    /// Threads to use, at most one for each CPU [default: one for each core]
    #[arg(long, value_name = "N", value_parser = input::size)]
    threads: Option<usize>,
}

#[derive(Serialize)]
pub struct Packed {
    file: String,
    bytes: u64,
    matrices: usize,
    other_tensors: usize,
    /// Absent unless it was verified.
    damaged: Option<Vec<Damage>>,
}

#[derive(Serialize)]
struct Damage {
    tensor: String,
    why: String,
}

pub fn run(args: &Args) -> Result<Packed> {
    if let Some(output) = &args.output {
        let blame = || format!("cannot use the model {}", args.model.display());
        let model = ModelFile::open(&args.model).with_context(blame)?;
        let contents = model.contents().with_context(blame)?;
        check_output(&model, output)
            .and_then(|()| write(args, &contents, output))
            .with_context(|| format!("cannot pack {} into {}", args.model.display(), output.display()))?;
    }
    let path = args.output.as_ref().unwrap_or(&args.model);
    describe(path, args.verify).with_context(|| format!("cannot use the packed file {}", path.display()))
}

/// Renaming would replace whatever is there.
fn check_output(model: &ModelFile, output: &Path) -> Result<()> {
    let Ok(existing) = output.canonicalize() else { return Ok(()) };
    ensure!(existing.is_file(), "the output exists, and is not a file");
    let is_source = model.paths().any(|path| path.canonicalize().is_ok_and(|path| path == existing));
    ensure!(!is_source, "the output is the model's own file");
    Ok(())
}

fn write(args: &Args, contents: &Contents<'_>, output: &Path) -> Result<()> {
    let pool = args.threads.map_or_else(Pool::new, Pool::with_threads);
    let packer = Packer::new().engine(input::native_engine()?).executor(&pool);
    let (file, progress) = (temporary_beside(output)?, output::progress(contents.entries.len()));
    Packing { packer, transposed: &args.transpose }.write(contents, BufWriter::new(file.as_file()), |entry| {
        progress.set_message(printable(&entry.tensor.name));
        progress.inc(1);
    })?;
    // Otherwise a crash could leave the new name on a part of the data.
    file.as_file().sync_all()?;
    Ok(file.persist(output).map(drop)?)
}

/// A hidden file on the same file system, with the permissions of any new file.
fn temporary_beside(path: &Path) -> Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    Ok(builder.prefix(".millstone-").tempfile_in(path.parent().unwrap_or(path))?)
}

fn describe(path: &Path, verify: bool) -> Result<Packed> {
    let file = ModelFile::open(path)?;
    let contents = file.contents()?;
    ensure!(contents.is_packed(), "it is not packed, and so has no checksums; write it with -o FILE");
    let (matrices, others): (Vec<_>, Vec<_>) =
        contents.entries.iter().partition(|entry| entry.packed_format().is_some());
    let damage = |entry: &Entry<'_>| {
        entry.verify().err().map(|why| Damage { tensor: entry.tensor.name.clone(), why: format!("{why:#}") })
    };
    let all_damage = || output::progress(contents.entries.len()).wrap_iter(contents.entries.iter()).filter_map(damage);
    Ok(Packed {
        file: path.display().to_string(),
        bytes: file.paths().map(|path| Ok(fs::metadata(path)?.len())).sum::<Result<_>>()?,
        matrices: matrices.into_iter().filter_map(Entry::matrices).map(|[count, ..]| count).sum(),
        other_tensors: others.len(),
        damaged: verify.then(|| all_damage().collect()),
    })
}

impl Report for Packed {
    fn paragraphs(&self) -> Vec<String> {
        let summary = format!(
            "{} has {} and {}, in {:.1} MB.",
            printable(&self.file),
            output::count(self.matrices, "packed matrix", "packed matrices"),
            output::count(self.other_tensors, "other tensor", "other tensors"),
            self.bytes as f64 / 1e6,
        );
        let verdict = match self.damaged.as_deref() {
            None => String::new(),
            Some([]) => "All checksums are right.".into(),
            Some(damaged) => output::table(
                [Column::Word("damaged tensor"), Column::Prose("why")],
                damaged.iter().map(|damage| [printable(&damage.tensor), printable(&damage.why)]),
            ),
        };
        vec![summary, verdict]
    }

    fn passed(&self) -> bool {
        self.damaged.as_ref().is_none_or(Vec::is_empty)
    }
}
