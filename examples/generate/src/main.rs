//! Answers a prompt with SmolLM2, always taking the likeliest token.
//!
//! ```text
//! cargo run --release -p generate -- "$(benches/generation/make-models)" "How does a watermill work?"
//! cargo run --release -p generate -- model.gguf "How does a watermill work?" --cache q8_0
//! ```

mod config;
mod model;
mod session;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use millstone::{Format, Packer, Pool, Precision};
use millstone_models::{ModelFile, printable};
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

use self::config::{Config, tokenizer_from_gguf, tokenizer_from_json};
use self::model::Model;
use self::session::{Options, Session};

/// Answers a prompt with SmolLM2, always taking the likeliest token
#[derive(Parser)]
struct Args {
    /// A GGUF file, a file from `millstone pack`, or a folder with config.json, tokenizer.json and the weights
    model: PathBuf,
    prompt: String,
    /// Take the weights from this file instead, or from the shards that it is one of
    #[arg(long, visible_alias = "gguf", value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Copy a packed file's matrices into huge pages, instead of reading them where they are mapped
    #[arg(long)]
    huge_pages: bool,
    /// The format of the KV cache
    #[arg(long, default_value = "f16")]
    #[arg(value_parser = PossibleValuesParser::new(["f16", "q8_0", "q4_0"]).try_map(|name| name.parse::<Format>()))]
    cache: Format,
    /// The most tokens of the prompt that are read at once
    #[arg(long, value_name = "TOKENS", default_value = "256")]
    chunk: NonZeroUsize,
    /// Let products round their activations, as llama.cpp does
    #[arg(long)]
    fast: bool,
    /// The most tokens to generate
    #[arg(long, default_value_t = 256)]
    tokens: u32,
    /// At most one for each CPU
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// Continue with these tokens, whatever the model chooses
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    follow: Vec<usize>,
    /// Read the prompt once before timing it
    #[arg(long)]
    rehearse: bool,
    /// Print tokens and speeds as JSON, instead of the text
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    // Errors quote the model's files.
    run(Args::parse()).map_err(|error| anyhow!(printable(&format!("{error:#}"))))
}

fn load(args: &Args, pool: &Pool) -> Result<(Model, Tokenizer)> {
    let is_folder = args.model.is_dir();
    // The folder may hold GGUF files of the same model too.
    let usual = ["model.safetensors", "model.safetensors.index.json"].map(|name| args.model.join(name));
    let weights = args.weights.as_ref().or(usual.iter().find(|path| path.exists())).unwrap_or(&args.model);
    let file = ModelFile::open(weights).with_context(|| weights.display().to_string())?;
    let contents = file.contents().with_context(|| weights.display().to_string())?;

    // GGUF metadata stands in for any JSON file that the user's folder lacks. Safetensors files have none such.
    let json = |name| {
        let path = if is_folder { args.model.join(name) } else { args.model.with_file_name(name) };
        (!contents.metadata.is_gguf() || is_folder && path.exists()).then_some(path)
    };
    let config = match json("config.json") {
        Some(path) => Config::from_json(&path)?,
        None => Config::from_gguf(&contents.metadata)?,
    };
    let tokenizer = match json("tokenizer.json") {
        Some(path) => tokenizer_from_json(&path)?,
        None => tokenizer_from_gguf(&contents.metadata)?,
    };
    Ok((Model::load(config, &contents, Packer::new().executor(pool), args.huge_pages)?, tokenizer))
}

fn run(args: Args) -> Result<()> {
    let pool = Pool::with_threads(args.threads);
    let (model, tokenizer) = load(&args, &pool)?;

    let chat = format!("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", args.prompt);
    let encoded = tokenizer.encode(chat.as_str(), &EncodeOptions::default()).wait().map_err(|error| anyhow!(error))?;
    let prompt: Vec<usize> = encoded[0].ids().iter().map(|&token| token as usize).collect();
    let count = if args.follow.is_empty() { args.tokens as usize } else { args.follow.len() };
    let (capacity, limit) = (prompt.len() + count, model.config.max_position_embeddings);
    ensure!(capacity <= limit, "the prompt and the answer take {capacity} tokens, and the model has room for {limit}");

    let precision = if args.fast { Precision::Fast } else { Precision::Exact };
    ensure!(!prompt.is_empty(), "the tokenizer makes no token of the prompt");
    let options = Options { precision, cache: args.cache, capacity, chunk: args.chunk.get().min(prompt.len()) };
    let mut session = Session::new(&model, &pool, options)?;
    let (mut choice, mut prefill) = (0, Duration::ZERO);
    for _ in 0..=usize::from(args.rehearse) {
        session.forget();
        let start = Instant::now();
        choice = session.read(&prompt)?;
        prefill = start.elapsed();
    }

    let (mut choices, mut decoding, mut stdout) = (Vec::new(), Duration::ZERO, io::stdout());
    let mut text = tokenizer.decode_stream(Vec::new(), DecodeOptions::default());
    while choices.len() < count && (choice != model.config.eos_token_id || !args.follow.is_empty()) {
        let token = args.follow.get(choices.len()).copied().unwrap_or(choice);
        choices.push(choice);
        let start = Instant::now();
        choice = session.read(&[token])?;
        decoding += start.elapsed();
        if !args.json {
            let piece = text.step(&[token as u32]).map_err(|error| anyhow!(error))?.unwrap_or_default();
            // A vocabulary has a token for every byte, and those that a terminal obeys are not for it.
            write!(stdout, "{}", piece.replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}"))?;
            stdout.flush()?;
        }
    }

    let rate = |tokens: &[usize], time: Duration| tokens.len() as f64 / time.as_secs_f64().max(1e-9);
    let (prefill, decoding) = (rate(&prompt, prefill), rate(&choices, decoding));
    if args.json {
        let report =
            serde_json::json!({"prompt": prompt, "choices": choices, "prefill": prefill, "decoding": decoding});
        writeln!(stdout, "{report}")?;
    } else {
        eprintln!("\n\nTokens a second: {prefill:.0} for the prompt, {decoding:.0} for the answer.");
    }
    Ok(())
}
