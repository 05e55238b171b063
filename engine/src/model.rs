//! A checkpoint on a backend, with its KV caches. Batches are checked here before they run.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context as _, Result, ensure};
use kengine_base::CancelToken;
use rayon::ThreadPool;

use crate::adjoints::Adjoints;
use crate::architecture::Architecture;
use crate::backend::{Backend, CacheSlot, LayerCaches, Retention, Traffic};
use crate::backward::Backward;
use crate::batch::CacheOwner;
use crate::cpu;
use crate::forward::Step;
use crate::spin_wait::SpinWait;
use crate::{
    Batch, Cache, CacheId, Context, GoalSource, Hooks, Kernel, LogitsSink, Loss, ModelInfo, Precision, Precisions, Row,
    SavedState, WeightFiles,
};

/// Batches of up to this many rows keep the pool's threads spinning. With more rows, the time to wake a thread is
/// negligible beside its work.
const FEW_ROWS: usize = 32;

pub trait Model: Send + Sync {
    fn info(&self) -> &ModelInfo;

    /// The memory that one sequence's cache takes at this length.
    fn cache_bytes(&self, positions: usize) -> usize;

    /// The memory that a cache's history takes besides, at this length.
    fn history_bytes(&self, positions: usize) -> usize;

    /// The memory that is free for KV caches on the model's device, if the system says.
    fn spare_bytes(&self) -> Option<usize>;

    /// The launches and transfers since the model was loaded, including the upload of its weights.
    fn traffic(&self) -> Traffic;

    /// The number of open KV caches.
    fn cache_count(&self) -> usize;

    /// Opens a cache whose recurrent layers keep only their latest state.
    fn open_cache(&self) -> Cache;

    /// Opens a cache that can be forked or branched from at any of its positions, even if the model has recurrent
    /// layers.
    fn open_cache_with_history(&self) -> Cache;

    /// Opens a new cache that shares the first `positions` of `cache`, without copying them. It keeps no history.
    fn fork_cache(&self, cache: CacheId, positions: usize) -> Result<Cache>;

    /// Runs a batch, and returns its state if it pauses. After an error in a hook or in `sink`,
    /// the batch's caches are closed, since they may be half written.
    fn forward(&self, batch: Batch, hooks: &mut dyn Hooks, sink: &mut LogitsSink) -> Result<Option<SavedState>>;

    /// Runs a batch of whole items in f32, and then the backward pass of `losses`, whose gradients go to `hooks`. The
    /// hooks may change which experts run, but no value. The batch's caches stay empty.
    fn differentiate(&self, batch: Batch, losses: &[Loss], hooks: &mut dyn Hooks, goals: &mut GoalSource)
    -> Result<()>;
}

struct Sequence<C> {
    layers: Vec<LayerCaches<C>>,
    /// The number of positions stored in each layer. The numbers differ while a pass is paused.
    lengths: Vec<usize>,
    keeps_history: bool,
}

struct CacheTable<C> {
    sequences: BTreeMap<CacheId, Sequence<C>>,
    next_id: u64,
}

impl<C: Send> CacheOwner for Mutex<CacheTable<C>> {
    fn free(&self, id: CacheId) {
        self.lock().unwrap_or_else(PoisonError::into_inner).sequences.remove(&id);
    }
}

pub(crate) struct OnBackend<B: Backend> {
    backend: B,
    kernel: Kernel,
    architecture: Architecture,
    weight_files: WeightFiles,
    pool: ThreadPool,
    cancel: CancelToken,
    caches: Arc<Mutex<CacheTable<B::Cache>>>,
}

impl<B: Adjoints + 'static> OnBackend<B> {
    pub fn new(
        backend: B,
        kernel: Kernel,
        architecture: Architecture,
        weight_files: WeightFiles,
        pool: ThreadPool,
        cancel: CancelToken,
    ) -> Self {
        let caches = Arc::new(Mutex::new(CacheTable { sequences: BTreeMap::new(), next_id: 0 }));
        Self { backend, kernel, architecture, weight_files, pool, cancel, caches }
    }

    fn caches(&self) -> MutexGuard<'_, CacheTable<B::Cache>> {
        self.caches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add_empty_cache(&self, keeps_history: bool) -> Cache {
        let layers = self.info().layers;
        self.add_cache(Sequence {
            layers: vec![LayerCaches::default(); layers],
            lengths: vec![0; layers],
            keeps_history,
        })
    }

    fn add_cache(&self, sequence: Sequence<B::Cache>) -> Cache {
        let mut caches = self.caches();
        let id = CacheId(caches.next_id);
        caches.next_id += 1;
        caches.sequences.insert(id, sequence);
        Cache { id, owner: Arc::<Mutex<CacheTable<B::Cache>>>::downgrade(&self.caches) }
    }

    /// Fails unless `batch` can run, and returns the layers that it runs.
    fn check(&self, batch: &Batch) -> Result<Range<usize>> {
        let (info, caches) = (self.info(), self.caches());
        ensure!(!batch.rows.is_empty(), "the batch is empty");
        ensure!(B::HAS_INT8 || !batch.precisions.uses(Precision::Int8), "int8 runs only on the CPU");
        let first = batch.resume.as_ref().map_or(0, |state| state.next_layer);
        let end = batch.pause_before.unwrap_or(info.layers);
        ensure!(first <= end && end <= info.layers, "cannot run layers {first}..{end} of {}", info.layers);
        if let Some(SavedState { hidden, .. }) = &batch.resume {
            let fits = (hidden.row_count(), hidden.width()) == (batch.rows.len(), info.hidden_size);
            ensure!(fits, "the saved state does not have the batch's shape");
        }

        // For each cache, the lengths of its shortest and longest layer, as the batch's rows extend it.
        let mut lengths = BTreeMap::<CacheId, (usize, usize)>::new();
        for entry in &batch.rows {
            let (row, position) = (entry.row, entry.row.position as usize);
            ensure!((row.token as usize) < info.vocab_size, "token {} at {row} is outside the vocabulary", row.token);
            ensure!(position < info.context_length, "{row} is past the model's {} positions", info.context_length);
            let sequence = caches
                .sequences
                .get(&entry.context.cache())
                .with_context(|| format!("the cache of {row} is closed"))?;
            let stored = &sequence.lengths[first..end];
            let (Some(&shortest), Some(&longest)) = (stored.iter().min(), stored.iter().max()) else { continue };
            let (shortest, longest) = lengths.entry(entry.context.cache()).or_insert((shortest, longest));
            ensure!(position <= *shortest, "{row} needs positions that are not cached");
            if let Context::Extend(_) = entry.context {
                ensure!(position == *longest, "{row} is already cached");
                (*shortest, *longest) = (position + 1, position + 1);
            }
        }
        Ok(first..end)
    }
}

impl<B: Adjoints + 'static> Model for OnBackend<B> {
    fn info(&self) -> &ModelInfo {
        &self.architecture.info
    }

    fn cache_bytes(&self, positions: usize) -> usize {
        let attention = self.architecture.cached_heads().map(|heads| self.backend.cache_bytes(heads, positions));
        attention.chain(self.architecture.scans().map(cpu::state_bytes)).sum()
    }

    fn history_bytes(&self, positions: usize) -> usize {
        positions * self.architecture.scans().map(cpu::history_bytes_per_token).sum::<usize>()
    }

    fn traffic(&self) -> Traffic {
        self.backend.traffic()
    }

    fn spare_bytes(&self) -> Option<usize> {
        self.backend.spare_bytes()
    }

    fn cache_count(&self) -> usize {
        self.caches().sequences.len()
    }

    fn open_cache(&self) -> Cache {
        self.add_empty_cache(false)
    }

    fn open_cache_with_history(&self) -> Cache {
        self.add_empty_cache(true)
    }

    fn fork_cache(&self, cache: CacheId, positions: usize) -> Result<Cache> {
        let caches = self.caches();
        let source = caches.sequences.get(&cache).context("the cache to fork is closed")?;
        ensure!(source.lengths.iter().all(|&length| length >= positions), "the cache to fork is too short");
        let fork = |LayerCaches { mixer, indexer }: &LayerCaches<B::Cache>| {
            Ok(LayerCaches {
                mixer: self.backend.fork(mixer, positions)?,
                indexer: self.backend.fork(indexer, positions)?,
            })
        };
        let layers: Vec<_> = source.layers.iter().map(fork).collect::<Result<_>>()?;
        drop(caches);
        Ok(self.add_cache(Sequence { lengths: vec![positions; layers.len()], layers, keeps_history: false }))
    }

    fn forward(&self, batch: Batch, hooks: &mut dyn Hooks, sink: &mut LogitsSink) -> Result<Option<SavedState>> {
        let layers = self.check(&batch)?;
        let ids: Vec<CacheId> =
            batch.rows.iter().map(|entry| entry.context.cache()).collect::<BTreeSet<_>>().into_iter().collect();
        let taken: Option<Vec<_>> = ids.iter().map(|id| self.caches().sequences.remove(id)).collect();
        let mut sequences = taken.context("another thread closed a cache of the batch")?;
        let rows: Vec<Row> = batch.rows.iter().map(|entry| entry.row).collect();
        let slots: Vec<CacheSlot> = (batch.rows.iter())
            .map(|entry| CacheSlot {
                cache: ids.partition_point(|&id| id < entry.context.cache()),
                position: entry.row.position as usize,
                stored: matches!(entry.context, Context::Extend(_)),
            })
            .collect();
        let retention = |(id, sequence): (&CacheId, &Sequence<B::Cache>)| Retention {
            keeps_history: sequence.keeps_history,
            closes: batch.close.contains(id),
        };
        let retentions: Vec<Retention> = ids.iter().zip(&sequences).map(retention).collect();

        let step = Step {
            backend: &self.backend,
            architecture: &self.architecture,
            precisions: batch.precisions,
            cancel: &self.cancel,
            hooks,
            rows: &rows,
            slots: &slots,
            caches: sequences.iter_mut().map(|sequence| sequence.layers.as_mut_slice()).collect(),
            retentions: &retentions,
        };
        let outcome = self.pool.install(|| {
            let (backend, _spin_wait) = (step.backend, (rows.len() <= FEW_ROWS).then(SpinWait::begin));
            let outcome = step.run(batch, layers.clone(), sink);
            let finished = backend.finish();
            outcome.and_then(|state| finished.map(|()| state))
        });
        // Changed weights can cause any other error, so they are named first.
        let state = self.weight_files.check().and(outcome)?;

        for row in slots.iter().filter(|row| row.stored) {
            sequences[row.cache].lengths[layers.clone()].fill(row.position + 1);
        }
        let kept = ids.into_iter().zip(sequences).zip(retentions).filter(|(_, retention)| !retention.closes);
        self.caches().sequences.extend(kept.map(|(cache, _)| cache));
        Ok(state)
    }

    fn differentiate(
        &self,
        batch: Batch,
        losses: &[Loss],
        hooks: &mut dyn Hooks,
        goals: &mut GoalSource,
    ) -> Result<()> {
        self.check(&batch)?;
        ensure!(batch.precisions == Precisions::F32, "gradients need f32");
        let backward = Backward::new(&self.backend, self.kernel, &self.architecture, &self.cancel, &batch.rows)?;
        let outcome = self.pool.install(|| backward.run(losses, hooks, goals).and(self.backend.finish()));
        self.weight_files.check().and(outcome)
    }
}
