//! Answers a prompt with SmolLM2, always taking the likeliest token.
//!
//! ```text
//! cargo run --release -p generate -- "$(benches/generation/make-models)" "How does a watermill work?"
//! ```

mod model;
mod session;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use millstone::{Packer, Pool, Precision};
use millstone_models::printable;
use tokenizers::{DecodeOptions, EncodeOptions};

use self::model::Model;
use self::session::Session;

/// The most tokens of a prompt that are read at once.
const BATCH: usize = 256;

/// Answers a prompt with SmolLM2, always taking the likeliest token
#[derive(Parser)]
struct Args {
    /// Holds the model's config.json, tokenizer.json and weights, in one file or in shards
    folder: PathBuf,
    prompt: String,
    /// Take the weights from this file instead, or from the shards that it is one of
    #[arg(long, value_name = "FILE")]
    gguf: Option<PathBuf>,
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

fn run(args: Args) -> Result<()> {
    // The folder may hold GGUF files of the same model too.
    let usual = ["model.safetensors", "model.safetensors.index.json"].map(|name| args.folder.join(name));
    let weights = args.gguf.or(usual.into_iter().find(|path| path.exists())).unwrap_or(args.folder.clone());
    let pool = Pool::with_threads(args.threads);
    let model = Model::load(&args.folder.join("config.json"), &weights, Packer::new().executor(&pool))?;
    let tokenizer = tokenizers::from_file(args.folder.join("tokenizer.json")).map_err(|error| anyhow!(error))?;

    let chat = format!("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", args.prompt);
    let encoded = tokenizer.encode(chat.as_str(), &EncodeOptions::default()).wait().map_err(|error| anyhow!(error))?;
    let prompt: Vec<usize> = encoded[0].ids().iter().map(|&token| token as usize).collect();
    let count = if args.follow.is_empty() { args.tokens as usize } else { args.follow.len() };
    let (capacity, limit) = (prompt.len() + count, model.config.max_position_embeddings);
    ensure!(capacity <= limit, "the prompt and the answer take {capacity} tokens, and the model has room for {limit}");

    let precision = if args.fast { Precision::Fast } else { Precision::Exact };
    let mut session = Session::new(&model, &pool, precision, capacity, BATCH.min(prompt.len()));
    let (mut choice, mut prefill) = (0, Duration::ZERO);
    for _ in 0..=usize::from(args.rehearse) {
        session.forget();
        let start = Instant::now();
        for batch in prompt.chunks(BATCH) {
            choice = session.read(batch)?;
        }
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
