//! `millstone explain attention`

use anyhow::{Result, ensure};
use millstone::dispatch::Dispatcher;
use millstone::{Attention, DataType, Format, TensorSpec};

use super::target::Threads;
use super::{Planned, dims};

const EXAMPLES: &str = "\
Examples:
  millstone explain attention --heads 12 --queries 128 --head-size 64
  millstone explain attention --heads 32 --kv-heads 8 --keys 4096 --head-size 128 --cache f16 --threads 16
  millstone explain attention --heads 32 --kv-heads 8 --queries 512 --head-size 128 --causal --cpu apple-m4";

const MOST_PAGES: usize = 1 << 24;

/// Show the plan of scaled dot-product attention
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct AttentionArgs {
    /// Query heads
    #[arg(long, value_name = "N", default_value = "1", value_parser = dims::size)]
    heads: usize,
    /// Heads of the KV cache, which are fewer in grouped-query attention (GQA) [default: as many as --heads]
    #[arg(long, value_name = "N", value_parser = dims::size)]
    kv_heads: Option<usize>,
    /// The queries of each head: 1 in decoding
    #[arg(long, value_name = "N", default_value = "1", value_parser = dims::size)]
    queries: usize,
    /// The length of the KV cache [default: as many as --queries]
    #[arg(long, value_name = "N", value_parser = dims::size)]
    keys: Option<usize>,
    /// The length of a query and of a key
    #[arg(long, alias = "head-dim", value_name = "N", default_value = "64", value_parser = dims::size)]
    head_size: usize,
    /// The length of a value [default: the head size]
    #[arg(long, value_name = "N", value_parser = dims::size)]
    value_size: Option<usize>,
    /// Sequences
    #[arg(long, value_name = "N", default_value = "1", value_parser = dims::size)]
    batch: usize,
    /// The format of the KV cache: f32, f16, bf16, q8_0 or q4_0 [default: that of the queries]
    #[arg(long, alias = "cache-type", value_name = "FORMAT")]
    cache: Option<Format>,
    /// Keep the KV cache in pages of this many keys
    #[arg(long, alias = "block-size", value_name = "KEYS", value_parser = dims::size)]
    page_size: Option<usize>,
    /// The type of the queries and of the output
    #[arg(long = "type", value_name = "TYPE", default_value = "f32")]
    data: DataType,
    /// Hide the keys after each query's position
    #[arg(long)]
    causal: bool,
    /// Hide the keys that are this far or further from each query's position
    #[arg(long, value_name = "KEYS", value_parser = dims::size)]
    window: Option<usize>,
}

impl AttentionArgs {
    pub fn plan(&self, dispatcher: &Dispatcher, threads: &Threads) -> Result<Planned> {
        let Self { batch, heads, queries, head_size, data, .. } = *self;
        let (kv_heads, keys) = (self.kv_heads.unwrap_or(heads), self.keys.unwrap_or(queries));
        let value_size = self.value_size.unwrap_or(head_size);
        let cache = self.cache.map_or_else(|| data.name().parse(), Ok)?;
        ensure!(heads.is_multiple_of(kv_heads), "--heads {heads} is no multiple of --kv-heads {kv_heads}");
        let (q, y) = ([batch, heads, queries, head_size], [batch, heads, queries, value_size]);
        let (k, v) = ([batch, kv_heads, keys, head_size], [batch, kv_heads, keys, value_size]);
        let spec = |data, dims: [usize; 4]| TensorSpec::new(data, &dims);
        let (pages, page) = self.page_size.map_or((1, keys), |size| (keys.div_ceil(size), size));
        ensure!(
            self.page_size.is_none() || batch * pages <= MOST_PAGES,
            "the block table is past the limit of {MOST_PAGES} pages"
        );
        let stored = |size| spec(DataType::U8, [batch * pages, kv_heads, page, cache.row_bytes(size)?]);
        let tensors = [spec(data, q)?, stored(head_size)?, stored(value_size)?, spec(data, y)?];
        let paging = self.page_size.map(|_| (vec![0; batch * pages], vec![keys as u32; batch]));

        let mut options = Attention::new().executor(threads).cache_formats(cache, cache);
        let mut query = format!("{data} queries {} on {cache} keys {}", dims::text(&q), dims::text(&k));
        if value_size != head_size {
            query += &format!(" and values {}", dims::text(&v));
        }
        if let Some((table, lengths)) = &paging {
            options = options.block_table(table).key_lengths(lengths);
            query += &format!(", pages of {page}");
        }
        if self.causal {
            options = options.causal();
            query += ", causal";
        }
        if let Some(keys) = self.window {
            options = options.window(keys);
            query += &format!(", window {keys}");
        }
        Ok(Planned {
            operator: "attention",
            query,
            plans: dispatcher.plan_attention(&options, tensors)?,
            output: y.into(),
        })
    }
}
