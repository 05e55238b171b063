//! A checkpoint on a backend, with its caches. Batches are checked here before they run.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::{Context as _, Result, ensure};
use rayon::ThreadPool;

use crate::architecture::Architecture;
use crate::backend::{Attendance, Backend, LayerCaches};
use crate::forward::Step;
use crate::vigil::Vigil;
use crate::{Batch, CacheId, Context, Hooks, Matrix, ModelInfo, Precisions, Row, SavedState};

/// With more, the time to wake a thread is nothing beside its work.
const FEW_ROWS: usize = 32;

/// Receives logits a few rows at a time, with those rows' indices in the batch.
pub type LogitsSink<'a> = dyn FnMut(&[usize], &Matrix) -> Result<()> + Send + 'a;

/// The tensors that have crossed between the host and a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transfers {
    pub to_device: usize,
    pub to_host: usize,
}

pub trait Model: Send {
    fn info(&self) -> &ModelInfo;

    /// The memory that one sequence's cache takes at this length.
    fn cache_bytes(&self, positions: usize) -> usize;

    /// The weights that a token is multiplied by, from the start of `first_layer` to its logits.
    fn weights_per_token(&self, first_layer: usize) -> usize;

    /// Since it was loaded, the weights included.
    fn transfers(&self) -> Transfers;

    fn open_cache(&mut self) -> CacheId;

    /// A new cache that shares the first `positions` of `cache`, without copying them.
    fn fork_cache(&mut self, cache: CacheId, positions: usize) -> Result<CacheId>;

    fn close_cache(&mut self, cache: CacheId);

    /// Runs a batch, and returns its state if it pauses. After an error in a hook or in `sink`,
    /// the batch's caches are closed, since they may be half written.
    fn forward(&mut self, batch: Batch, hooks: &mut dyn Hooks, sink: &mut LogitsSink) -> Result<Option<SavedState>>;
}

struct Sequence<Cache> {
    layers: Vec<LayerCaches<Cache>>,
    /// The positions stored in each layer. They differ while a pass is paused.
    lengths: Vec<usize>,
}

pub(crate) struct Loaded<B: Backend> {
    backend: B,
    architecture: Architecture,
    precisions: Precisions,
    pool: ThreadPool,
    caches: BTreeMap<CacheId, Sequence<B::Cache>>,
    caches_opened: u64,
}

impl<B: Backend> Loaded<B> {
    pub fn new(backend: B, architecture: Architecture, precisions: Precisions, pool: ThreadPool) -> Self {
        Self { backend, architecture, precisions, pool, caches: BTreeMap::new(), caches_opened: 0 }
    }

    /// The layers that `batch` runs.
    fn check(&self, batch: &Batch) -> Result<Range<usize>> {
        let info = self.info();
        ensure!(!batch.seats.is_empty(), "the batch is empty");
        let first = batch.resume.as_ref().map_or(0, |state| state.next_layer);
        let end = batch.pause_before.unwrap_or(info.layers);
        ensure!(first <= end && end <= info.layers, "cannot run layers {first}..{end} of {}", info.layers);
        if let Some(SavedState { hidden, .. }) = &batch.resume {
            let fits = (hidden.row_count(), hidden.width()) == (batch.seats.len(), info.hidden_size);
            ensure!(fits, "the saved state does not have the batch's shape");
        }

        // The shortest and longest layer of each cache, as the batch's rows extend it.
        let mut lengths = BTreeMap::<CacheId, (usize, usize)>::new();
        for seat in &batch.seats {
            let (row, position) = (seat.row, seat.row.position as usize);
            ensure!((row.token as usize) < info.vocab_size, "token {} at {row} is outside the vocabulary", row.token);
            ensure!(position < info.context_length, "{row} is past the model's {} positions", info.context_length);
            let sequence =
                self.caches.get(&seat.context.cache()).with_context(|| format!("the cache of {row} is closed"))?;
            let stored = &sequence.lengths[first..end];
            let (Some(&shortest), Some(&longest)) = (stored.iter().min(), stored.iter().max()) else { continue };
            let (shortest, longest) = lengths.entry(seat.context.cache()).or_insert((shortest, longest));
            ensure!(position <= *shortest, "{row} needs positions that are not cached");
            if let Context::Extend(_) = seat.context {
                ensure!(position == *longest, "{row} is already cached");
                (*shortest, *longest) = (position + 1, position + 1);
            }
        }
        Ok(first..end)
    }
}

impl<B: Backend> Model for Loaded<B> {
    fn info(&self) -> &ModelInfo {
        &self.architecture.info
    }

    fn cache_bytes(&self, positions: usize) -> usize {
        self.architecture.cached_heads().map(|heads| self.backend.cache_bytes(heads, positions)).sum()
    }

    fn weights_per_token(&self, first_layer: usize) -> usize {
        self.architecture.weights_per_token(first_layer)
    }

    fn transfers(&self) -> Transfers {
        self.backend.transfers()
    }

    fn open_cache(&mut self) -> CacheId {
        let (id, layers) = (CacheId(self.caches_opened), self.info().layers);
        self.caches_opened += 1;
        self.caches.insert(id, Sequence { layers: vec![LayerCaches::default(); layers], lengths: vec![0; layers] });
        id
    }

    fn fork_cache(&mut self, cache: CacheId, positions: usize) -> Result<CacheId> {
        let source = self.caches.get(&cache).context("the cache to fork is closed")?;
        ensure!(source.lengths.iter().all(|&length| length >= positions), "the cache to fork is too short");
        let fork = |LayerCaches { attention, indexer }: &LayerCaches<B::Cache>| {
            Ok(LayerCaches {
                attention: self.backend.fork(attention, positions)?,
                indexer: self.backend.fork(indexer, positions)?,
            })
        };
        let layers: Vec<_> = source.layers.iter().map(fork).collect::<Result<_>>()?;
        let id = self.open_cache();
        self.caches.insert(id, Sequence { lengths: vec![positions; layers.len()], layers });
        Ok(id)
    }

    fn close_cache(&mut self, cache: CacheId) {
        self.caches.remove(&cache);
    }

    fn forward(&mut self, batch: Batch, hooks: &mut dyn Hooks, sink: &mut LogitsSink) -> Result<Option<SavedState>> {
        let layers = self.check(&batch)?;
        let ids: Vec<CacheId> =
            batch.seats.iter().map(|seat| seat.context.cache()).collect::<BTreeSet<_>>().into_iter().collect();
        let mut sequences: Vec<_> = ids.iter().filter_map(|id| self.caches.remove(id)).collect();
        let rows: Vec<Row> = batch.seats.iter().map(|seat| seat.row).collect();
        let attendance: Vec<Attendance> = (batch.seats.iter())
            .map(|seat| Attendance {
                cache: ids.partition_point(|&id| id < seat.context.cache()),
                position: seat.row.position as usize,
                stored: matches!(seat.context, Context::Extend(_)),
            })
            .collect();
        let closing: Vec<usize> = batch.close.iter().filter_map(|id| ids.binary_search(id).ok()).collect();

        let step = Step {
            backend: &self.backend,
            architecture: &self.architecture,
            precisions: self.precisions,
            hooks,
            rows: &rows,
            attendance: &attendance,
            caches: sequences.iter_mut().map(|sequence| sequence.layers.as_mut_slice()).collect(),
            closing: &closing,
        };
        let state = self.pool.install(|| {
            let (backend, _vigil) = (step.backend, (rows.len() <= FEW_ROWS).then(Vigil::begin));
            let outcome = step.run(batch, layers.clone(), sink);
            let finished = backend.finish();
            outcome.and_then(|state| finished.map(|()| state)).map_err(advise_on_memory)
        })?;

        for row in attendance.iter().filter(|row| row.stored) {
            sequences[row.cache].lengths[layers.clone()].fill(row.position + 1);
        }
        self.caches.extend(ids.iter().copied().zip(sequences));
        closing.into_iter().for_each(|cache| self.close_cache(ids[cache]));
        Ok(state)
    }
}

fn advise_on_memory(error: anyhow::Error) -> anyhow::Error {
    let is_full = format!("{error:#}").contains("CUDA_ERROR_OUT_OF_MEMORY");
    if is_full { error.context("the GPU ran out of memory: lower --batch-tokens, or shorten the items") } else { error }
}
