//! Causal attention over KV caches that stay on the device. The scores and their softmax are f32.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{D, Tensor};

use super::link::Link;
use super::{rounded, wide};
use crate::Precision;
use crate::architecture::{Heads, Indexer};
use crate::backend::{AttentionParams, CacheSlot};
use crate::batch::Selection;

/// A tile has at most this many rows, and about this many scores for each head.
const TILE_ROWS: usize = 256;
const TILE_SCORES: usize = 1 << 20;

/// One layer's keys and values, each `[head, position, element]`. They are never written in place, so clones and forks
/// may share them.
#[derive(Clone, Default)]
pub(crate) struct LayerCache(Option<[Tensor; 2]>);

impl LayerCache {
    pub(super) fn part(&self, positions: Range<usize>) -> Result<Self> {
        let Some([keys, values]) = self.0.as_ref().filter(|_| !positions.is_empty()) else { return Ok(Self(None)) };
        let (start, count) = (positions.start, positions.len());
        Ok(Self(Some([keys.narrow(1, start, count)?, values.narrow(1, start, count)?])))
    }

    fn followed_by(&self, [keys, values]: [Tensor; 2]) -> Result<Self> {
        Ok(Self(Some(match &self.0 {
            Some([old_keys, old_values]) => {
                [Tensor::cat(&[old_keys, &keys], 1)?, Tensor::cat(&[old_values, &values], 1)?]
            }
            None => [keys, values],
        })))
    }
}

/// Neighbouring rows of a batch that use the same KV cache, and either all extend it or all branch from it.
struct Tile {
    cache: usize,
    stored: bool,
    first_row: usize,
    /// Each row's position in its sequence.
    positions: Vec<usize>,
    /// The cached positions that the rows read. The keys of branch rows come after these.
    cached: Range<usize>,
    /// The causal mask `[row, key]`, which is added to the scores. A tile of one row sees every key and needs none.
    mask: Option<Tensor>,
}

impl Tile {
    fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.positions.len()
    }

    /// The column of the scores in which `row` finds the key of `position`, which is at most the row's own.
    fn column(&self, row: usize, position: usize) -> usize {
        if !self.stored && position == self.positions[row] {
            self.cached.len() + row
        } else {
            position - self.cached.start
        }
    }

    /// Returns the query-key products `[query head, row, key]`, and the values that go with the keys.
    fn products(&self, [queries, keys, values]: [&Tensor; 3], heads: Heads, cache: &LayerCache) -> Result<[Tensor; 2]> {
        let mut seen = cache.part(self.cached.clone())?;
        if !self.stored {
            seen = seen.followed_by(own([keys, values], heads, self.rows())?)?;
        }
        let [keys, values] = seen.0.context("a row has nothing to attend to")?;
        let queries =
            wide(&by_head(queries, heads.queries, self.rows())?)?.reshape((heads.key_values, (), heads.size))?;
        // cuBLAS takes only dense matrices.
        let products = queries.matmul(&wide(&keys)?.contiguous()?.t()?)?;
        Ok([products.reshape((heads.queries, self.positions.len(), ()))?, values])
    }

    /// Builds the mask for the indexer's picks. Returns `None` if no row of the tile is restricted.
    fn mask_of(&self, picks: &[Selection], keys: usize, link: &Link) -> Result<Option<Tensor>> {
        let picks = &picks[self.rows()];
        if picks.iter().all(Option::is_none) {
            return Ok(None);
        }
        let mut mask = vec![0.0f32; picks.len() * keys];
        for (row, (picks, mask)) in picks.iter().zip(mask.chunks_exact_mut(keys)).enumerate() {
            let Some(picks) = picks else { continue };
            mask.fill(f32::NEG_INFINITY);
            picks.iter().for_each(|&position| mask[self.column(row, position as usize)] = 0.0);
        }
        link.upload(&mask, (picks.len(), keys)).map(Some)
    }
}

/// Rearranges some rows from `[row, head * element]` to `[head, row, element]`.
fn by_head(tensor: &Tensor, heads: usize, rows: Range<usize>) -> Result<Tensor> {
    Ok(tensor.narrow(0, rows.start, rows.len())?.reshape((rows.len(), heads, ()))?.transpose(0, 1)?.contiguous()?)
}

fn own([keys, values]: [&Tensor; 2], heads: Heads, rows: Range<usize>) -> Result<[Tensor; 2]> {
    Ok([by_head(keys, heads.key_values, rows.clone())?, by_head(values, heads.key_values, rows)?])
}

/// The tiles and masks of a batch. Layers with the same window share a plan, so its masks are uploaded only once.
pub(crate) struct AttentionPlan(Vec<Tile>);

impl AttentionPlan {
    pub(super) fn new(rows: &[CacheSlot], window: Option<usize>, link: &Link) -> Result<Self> {
        let furthest = |rows: &[CacheSlot]| rows.iter().map(|row| row.position).max().unwrap_or(0);
        let (mut tiles, mut first_row) = (Vec::new(), 0);
        for run in rows.chunk_by(|a, b| (a.cache, a.stored) == (b.cache, b.stored)) {
            for rows in run.chunks((TILE_SCORES / (furthest(run) + 1)).clamp(1, TILE_ROWS)) {
                let CacheSlot { cache, stored, .. } = rows[0];
                let start = rows.iter().map(|row| row.first_seen(window)).min().unwrap_or(0);
                let cached = start..furthest(rows) + usize::from(stored);
                let keys = cached.len() + if stored { 0 } else { rows.len() };
                let mut mask = vec![f32::NEG_INFINITY; rows.len() * keys];
                for (index, (row, mask)) in rows.iter().zip(mask.chunks_exact_mut(keys)).enumerate() {
                    mask[row.first_seen(window) - start..row.position - start].fill(0.0);
                    mask[if stored { row.position - start } else { cached.len() + index }] = 0.0;
                }
                let mask = (rows.len() > 1).then(|| link.upload(&mask, (rows.len(), keys))).transpose()?;
                tiles.push(Tile {
                    cache,
                    stored,
                    first_row,
                    positions: rows.iter().map(|row| row.position).collect(),
                    cached,
                    mask,
                });
                first_row += rows.len();
            }
        }
        Ok(Self(tiles))
    }

    fn store(&self, keys_values: [&Tensor; 2], heads: Heads, caches: &mut [&mut LayerCache]) -> Result<()> {
        for run in self.0.chunk_by(|a, b| (a.cache, a.stored) == (b.cache, b.stored)).filter(|run| run[0].stored) {
            let cache = &mut *caches[run[0].cache];
            *cache = cache.followed_by(own(keys_values, heads, run[0].first_row..run[run.len() - 1].rows().end)?)?;
        }
        Ok(())
    }

    pub(super) fn attend(
        &self,
        tensors @ [_, keys, values]: [&Tensor; 3],
        AttentionParams { heads, picks, .. }: AttentionParams,
        sinks: Option<Tensor>,
        caches: &mut [&mut LayerCache],
        precision: Precision,
        link: &Link,
    ) -> Result<Tensor> {
        self.store([keys, values], heads, caches)?;
        let sinks = sinks.map(|sinks| sinks.reshape((heads.queries, 1, 1))).transpose()?;
        let attend = |tile: &Tile| {
            let [products, values] = tile.products(tensors, heads, caches[tile.cache])?;
            let (_, rows, keys) = products.dims3()?;
            let picked = picks.map_or(Ok(None), |picks| tile.mask_of(picks, keys, link))?;
            let scores = (products * f64::from(heads.scale))?;
            let scores = tile.mask.iter().chain(&picked).try_fold(scores, |scores, mask| scores.broadcast_add(mask))?;
            let largest = sinks
                .iter()
                .try_fold(scores.max_keepdim(D::Minus1)?, |largest, sinks| largest.broadcast_maximum(sinks))?;
            let shares = scores.broadcast_sub(&largest)?.exp()?;
            let total = sinks.iter().try_fold(shares.sum_keepdim(D::Minus1)?, |total, sinks| {
                total + sinks.broadcast_sub(&largest)?.exp()?
            })?;
            let mixed = shares.reshape((heads.key_values, (), keys))?.matmul(&wide(&values)?.contiguous()?)?;
            let mixed = rounded(&mixed.reshape((heads.queries, rows, ()))?.broadcast_div(&total)?, precision)?;
            Ok(mixed.transpose(0, 1)?.reshape((rows, ()))?)
        };
        Ok(Tensor::cat(&self.0.iter().map(attend).collect::<Result<Vec<_>>>()?, 0)?)
    }

    pub(super) fn index(
        &self,
        [queries, keys, weights]: [&Tensor; 3],
        &Indexer { heads, top_k, .. }: &Indexer,
        caches: &mut [&mut LayerCache],
        link: &Link,
    ) -> Result<Vec<Option<Vec<f32>>>> {
        self.store([keys, keys], heads, caches)?;
        let mut all = Vec::new();
        for tile in &self.0 {
            if tile.positions.iter().all(|&position| position < top_k) {
                all.resize(tile.rows().end, None);
                continue;
            }
            let [products, _] = tile.products([queries, keys, keys], heads, caches[tile.cache])?;
            let scores = link
                .download(&products.relu()?.broadcast_mul(&by_head(weights, heads.queries, tile.rows())?)?.sum(0)?)?;
            for (row, (scores, &own)) in scores.rows().zip(&tile.positions).enumerate() {
                all.push(Some((0..=own).map(|position| scores[tile.column(row, position)]).collect()));
            }
        }
        Ok(all)
    }
}
