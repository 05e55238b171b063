//! Causal attention over caches that stay on the device. Scores and their softmax are f32.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{D, Tensor};

use super::link::Link;
use super::{rounded, wide};
use crate::Precision;
use crate::architecture::Heads;
use crate::backend::Attendance;

/// A tile has at most this many rows, and about this many scores for each head.
const TILE_ROWS: usize = 256;
const TILE_SCORES: usize = 1 << 20;

/// Keys and values, each `[head, position, element]`. They are never written in place, so clones and
/// forks may share them.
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

/// Neighbouring rows of a batch that use one cache in one way.
struct Tile {
    cache: usize,
    stored: bool,
    first_row: usize,
    rows: usize,
    /// The cached positions that they read. The keys of branches come after these.
    cached: Range<usize>,
    /// To be added to the scores, `[row, key]`. A single row sees every key.
    mask: Option<Tensor>,
}

/// What all layers of a batch share, so that it is uploaded once.
pub(crate) struct Seating(Vec<Tile>);

impl Seating {
    pub(super) fn new(rows: &[Attendance], window: Option<usize>, link: &Link) -> Result<Self> {
        let furthest = |rows: &[Attendance]| rows.iter().map(|row| row.position).max().unwrap_or(0);
        let (mut tiles, mut first_row) = (Vec::new(), 0);
        for run in rows.chunk_by(|a, b| (a.cache, a.stored) == (b.cache, b.stored)) {
            for rows in run.chunks((TILE_SCORES / (furthest(run) + 1)).clamp(1, TILE_ROWS)) {
                let Attendance { cache, stored, .. } = rows[0];
                let start = rows.iter().map(|row| row.first_seen(window)).min().unwrap_or(0);
                let cached = start..furthest(rows) + usize::from(stored);
                let keys = cached.len() + if stored { 0 } else { rows.len() };
                let mut mask = vec![f32::NEG_INFINITY; rows.len() * keys];
                for (index, (row, mask)) in rows.iter().zip(mask.chunks_exact_mut(keys)).enumerate() {
                    mask[row.first_seen(window) - start..row.position - start].fill(0.0);
                    mask[if stored { row.position - start } else { cached.len() + index }] = 0.0;
                }
                let mask = (rows.len() > 1).then(|| link.upload(&mask, (rows.len(), keys))).transpose()?;
                tiles.push(Tile { cache, stored, first_row, rows: rows.len(), cached, mask });
                first_row += rows.len();
            }
        }
        Ok(Self(tiles))
    }

    pub(super) fn attend(
        &self,
        [queries, keys, values]: [&Tensor; 3],
        heads: Heads,
        caches: &mut [&mut LayerCache],
        precision: Precision,
    ) -> Result<Tensor> {
        // From `[row, head * element]` to `[head, row, element]`.
        let by_head = |tensor: &Tensor, first_row: usize, rows: usize| {
            anyhow::Ok(
                tensor.narrow(0, first_row, rows)?.reshape((rows, (), heads.size))?.transpose(0, 1)?.contiguous()?,
            )
        };
        let own = |first_row, rows| anyhow::Ok([by_head(keys, first_row, rows)?, by_head(values, first_row, rows)?]);
        for run in self.0.chunk_by(|a, b| (a.cache, a.stored) == (b.cache, b.stored)).filter(|run| run[0].stored) {
            let cache = &mut *caches[run[0].cache];
            *cache = cache.followed_by(own(run[0].first_row, run.iter().map(|tile| tile.rows).sum())?)?;
        }

        let attend = |tile: &Tile| {
            let mut seen = caches[tile.cache].part(tile.cached.clone())?;
            if !tile.stored {
                seen = seen.followed_by(own(tile.first_row, tile.rows)?)?;
            }
            let [keys, values] = seen.0.context("a row has nothing to attend to")?;
            // cuBLAS takes only dense matrices.
            let (keys, values) = (wide(&keys)?.contiguous()?, wide(&values)?.contiguous()?);
            let queries =
                wide(&by_head(queries, tile.first_row, tile.rows)?)?.reshape((heads.key_values, (), heads.size))?;

            let mut scores =
                (queries.matmul(&keys.t()?)? * f64::from(heads.scale))?.reshape((heads.queries, tile.rows, ()))?;
            if let Some(mask) = &tile.mask {
                scores = scores.broadcast_add(mask)?;
            }
            let shares = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?)?.exp()?;
            let shares = shares.reshape((heads.key_values, queries.dim(1)?, ()))?;
            let mixed = shares.matmul(&values)?.broadcast_div(&shares.sum_keepdim(D::Minus1)?)?;
            let mixed = rounded(&mixed, precision)?.reshape((heads.queries, tile.rows, heads.size))?;
            Ok(mixed.transpose(0, 1)?.reshape((tile.rows, ()))?)
        };
        Ok(Tensor::cat(&self.0.iter().map(attend).collect::<Result<Vec<_>>>()?, 0)?)
    }
}
