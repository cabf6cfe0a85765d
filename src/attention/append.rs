//! Writes new tokens' keys and values into a KV cache.

use core::mem::MaybeUninit;

use super::Attention;
use super::batch::{Batch, Sequence};
use super::kv_cache::KvCache;
use super::problem::check_rank;
use crate::context::Resources;
use crate::engine::Engine;
use crate::executor::pieces;
use crate::pack::{BLOCK, Quantizer, quantizer};
use crate::tuning::{CostModel, count};
use crate::types::{DataType, Element, Error, Result};
use crate::view::{Raw, RawMatrix, Room, TensorMut, TensorRef};

impl Attention<'_> {
    /// Writes the keys of the queries' own tokens, for all heads and sequences, converted or quantised to the cache's
    /// format. `new` is laid out as the queries are, but with the KV heads.
    ///
    /// It takes the options and the view of the cache that [`run`](Self::run) will, so the rows land at the queries'
    /// [positions](Self::offset): by default, the last of each sequence. Blocks are those that GGUF's own tools write. One
    /// that holds a NaN or an infinity, or a value too large for its `f16` scale, gets a scale that is not finite.
    ///
    /// ```
    /// use millstone::{Attention, Format, TensorMut, TensorRef};
    ///
    /// // Four pages of 16 keys, for 2 heads of size 32. A token joins a sequence of 17, in the second of its pages.
    /// let row = Format::Q8_0.row_bytes(32)?;
    /// let (dims, mut cache) = ([4, 2, 16, row], vec![0u8; 4 * 2 * 16 * row]);
    /// let paged = Attention::new().cache_formats(Format::Q8_0, Format::Q8_0).block_table(&[3, 0]).key_lengths(&[18]);
    /// paged.append_keys(TensorRef::new(&[1.0f32; 2 * 32], &[2, 1, 32])?, TensorMut::new(&mut cache, &dims)?)?;
    /// assert_eq!(cache[row + 2..2 * row], [127; 32]);
    /// # Ok::<(), millstone::Error>(())
    /// ```
    pub fn append_keys<T: Element, C: Element>(self, new: TensorRef<'_, T>, cache: TensorMut<'_, C>) -> Result<()> {
        check_rank(&[&new.axes, &cache.axes])?;
        self.append(0, &new.raw(), &cache.raw())
    }

    /// The same for values.
    pub fn append_values<T: Element, C: Element>(self, new: TensorRef<'_, T>, cache: TensorMut<'_, C>) -> Result<()> {
        check_rank(&[&new.axes, &cache.axes])?;
        self.append(1, &new.raw(), &cache.raw())
    }

    fn append(self, side: usize, new: &Raw<'_, 4>, cache: &Raw<'_, 4>) -> Result<()> {
        /// Quantising takes about this many times as long as converting.
        const QUANTIZING: f64 = 16.0;
        let cache = KvCache::new(cache, self.options.formats[side])?;
        let batch = Batch::new(&self.options.sequences, new, &cache.raw)?;
        let [items, heads, tokens, size] = new.dims;
        Error::check_size("the heads of the new rows, as the KV cache's", cache.raw.dims[1], heads)?;
        Error::check_size("the head size of the new rows, as the KV cache's", cache.size, size)?;
        if !new.data.widens_to_f32() || size > Self::MAX_HEAD_SIZE {
            return Err(Error::InvalidArgument(
                "new keys and values are f32, f16 or bf16, with a head size of at most 1024",
            ));
        }
        if new.is_empty() {
            return Ok(());
        }
        let sequences = || (0..batch.count).map(|index| batch.sequence(index)).filter(|own| !own.tokens.is_empty());
        let keys_of = |own: &Sequence<'_>| own.position as usize..own.position as usize + own.tokens.len();
        for own in sequences() {
            if own.position < 0 || own.position + own.tokens.len() as i128 > own.length as i128 {
                return Err(Error::InvalidArgument(
                    "a sequence's length counts its new rows, which must lie within it",
                ));
            }
            batch.check_pages(&own, keys_of(&own), cache.raw.dims[0])?;
        }

        let quantize = quantizer(cache.format);
        self.context.open(|engine, planner, Resources { mut scheduler, .. }| {
            let lines = count(items * heads * tokens) * CostModel::lines(size, size_of::<f32>());
            let threads = planner.threads_for(lines * planner.model.convert * quantize.map_or(1.0, |_| QUANTIZING));
            // A task is a head, since a block table may give two sequences the same page.
            scheduler.run_numbered(threads, heads, 0, &|_, claims| {
                claims.for_each(&mut |head| {
                    for own in sequences() {
                        let rows = new
                            .slice(0, own.item..own.item + 1)
                            .slice(1, head..head + 1)
                            .slice(2, own.tokens.clone())
                            .axes([2, 3]);
                        cache.head(own.index, own.pages, head).for_each_page(&keys_of(&own), |first, page| {
                            store(engine, rows.slice(0, first..first + page.rows()), page, quantize);
                        });
                    }
                });
            })
        })
    }
}

fn store(engine: &Engine, from: RawMatrix<'_>, to: RawMatrix<'_>, quantize: Option<Quantizer>) {
    if quantize.is_none() && (from.data == to.data || from.data == DataType::F32 || to.data == DataType::F32) {
        return engine.copy(from, to);
    }
    let mut memory = [MaybeUninit::<f32>::uninit(); Attention::MAX_HEAD_SIZE];
    let room = Room::of(&mut memory);
    for rows in pieces(0..from.rows(), Attention::MAX_HEAD_SIZE / from.cols()) {
        let (floats, to) = (room.matrix(DataType::F32, [rows.len(), from.cols()]), to.slice(0, rows.clone()));
        engine.copy(from.slice(0, rows), floats);
        let Some(quantize) = quantize else {
            engine.copy(floats, to);
            continue;
        };
        let (mut block, bytes) = ([0; 2 + BLOCK], to.cols() / (from.cols() / BLOCK));
        for row in 0..to.rows() {
            floats.with_row(row, |values: &[f32]| {
                for (values, cells) in values.as_chunks().0.iter().zip(to.cells::<u8>(row).chunks_exact(bytes)) {
                    quantize(values, &mut block[..bytes]);
                    cells.iter().zip(block).for_each(|(cell, byte)| cell.set(byte));
                }
            });
        }
    }
}
