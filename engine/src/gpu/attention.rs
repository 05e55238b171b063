//! Attention on paged caches. Forks share their pages, and copy one only to write to it.

use std::sync::Arc;

use anyhow::Result;

use super::Gpu;
use super::queue::{Queue, Tensor, Uses, address_of};
use super::records::{self, Kernel, Operation, PAGE, Slot, THREADS, View};
use super::recurrence::RecurrenceCache;
use super::steps::{Step, rounds};
use crate::Precision;
use crate::adjoints::AttentionTrace;
use crate::architecture::{Heads, Indexer};
use crate::backend::{AttentionParams, CacheSlot};
use crate::batch::Selection;

/// The most query heads that one block of `attend` takes.
const HEADS_IN_BLOCK: usize = 8;

/// One layer's cache of one sequence.
#[derive(Clone, Default)]
pub(crate) struct LayerCache {
    pages: Vec<Tensor>,
    /// A recurrent layer has this in place of pages.
    pub(super) recurrence: RecurrenceCache,
}

impl LayerCache {
    pub(super) fn fork(&self, positions: usize) -> Result<Self> {
        let pages = self.pages.iter().take(positions.div_ceil(PAGE)).cloned().collect();
        Ok(Self { pages, recurrence: self.recurrence.fork(positions)? })
    }
}

/// The number of values in a page.
pub(super) fn page_size(heads: Heads) -> usize {
    PAGE * heads.key_values * (heads.size + heads.value_size)
}

/// The rows of a batch, and their [`Slot`]s on the device.
#[derive(Clone)]
pub(crate) struct AttentionPlan {
    rows: Arc<[CacheSlot]>,
    pub(super) slots: Tensor,
}

impl AttentionPlan {
    pub(super) fn new(queue: &Queue, rows: &[CacheSlot], window: Option<usize>) -> Result<Self> {
        let of_item = |item: &[CacheSlot]| {
            let item_length = item.len() as u32;
            let slot = |row: &CacheSlot| Slot {
                cache: row.cache as u32,
                position: row.position as u32,
                first_seen: row.first_seen(window) as u32,
                item_length,
            };
            Vec::from_iter(item.iter().map(slot))
        };
        let slots: Vec<Slot> = rows.chunk_by(|a, b| a.cache == b.cache).flat_map(of_item).collect();
        Ok(Self { rows: rows.into(), slots: queue.upload_rows(rows.len(), &slots)? })
    }

    fn longest(&self) -> usize {
        self.rows.iter().map(|row| row.position + 1).max().unwrap_or(0)
    }

    /// Stores the keys and values of the rows that extend their caches, and returns the table of all pages.
    fn store(
        &self,
        queue: &Queue,
        keys: &Tensor,
        values: Option<&Tensor>,
        heads: Heads,
        caches: &mut [&mut LayerCache],
    ) -> Result<Tensor> {
        let stored = || self.rows.iter().filter(|row| row.stored);
        let mut touched: Vec<[usize; 2]> = stored().map(|row| [row.cache, row.position / PAGE]).collect();
        touched.sort_unstable();
        touched.dedup();
        let (mut copies, mut sources) = (Vec::new(), Vec::new());
        for &[cache, index] in &touched {
            let pages = &mut caches[cache].pages;
            if pages.get(index).is_none_or(Tensor::is_shared) {
                let page = queue.allocate(1, page_size(heads))?;
                copies.push([page.address(), address_of(pages.get(index))]);
                sources.extend(pages.splice(index.., [page]));
            }
        }
        let written = || touched.iter().map(|&[cache, index]| &caches[cache].pages[index]).collect();
        if !copies.is_empty() {
            queue.copy_rows(&copies, page_size(heads), sources.iter().collect(), written())?;
        }
        if !touched.is_empty() {
            let page =
                |row: &CacheSlot| if row.stored { caches[row.cache].pages[row.position / PAGE].address() } else { 0 };
            let places =
                queue.upload(&Vec::from_iter(self.rows.iter().map(|row| [page(row), (row.position % PAGE) as u64])))?;
            let step = Step::new(Operation::Store, [Some(keys), values]).sizes([heads.value_size]).table(&places);
            queue.run_into(View { values: 0, ..keys.view() }, written(), [step]);
        }

        let starts = caches
            .iter()
            .scan(caches.len(), |end, cache| Some(std::mem::replace(end, *end + cache.pages.len()) as u64));
        queue.upload(&Vec::from_iter(starts.chain(caches.iter().flat_map(|cache| &cache.pages).map(Tensor::address))))
    }

    /// Uploads a bit for each position that each row may see, unless all rows see all.
    fn picks(&self, queue: &Queue, picks: Option<&[Selection]>) -> Result<Option<Tensor>> {
        let Some(picks) = picks.filter(|picks| picks.iter().any(Option::is_some)) else { return Ok(None) };
        let words = self.longest().div_ceil(32);
        let mut bits = vec![0u32; picks.len() * words];
        for (bits, picks) in bits.chunks_mut(words).zip(picks) {
            match picks {
                Some(picks) => picks.iter().for_each(|&position| bits[position as usize / 32] |= 1 << (position % 32)),
                None => bits.fill(u32::MAX),
            }
        }
        queue.upload_rows(picks.len(), &bits).map(Some)
    }

    /// The record of an attention over these tensors. Its optional parts are left null.
    fn record(&self, [queries, keys, values, output]: [&Tensor; 4], heads: Heads) -> records::Attention {
        records::Attention {
            queries: queries.view(),
            keys: keys.view(),
            values: values.view(),
            output: output.view(),
            slots: self.slots.address(),
            query_heads: heads.queries as u32,
            key_heads: heads.key_values as u32,
            size: heads.size as u32,
            value_size: heads.value_size as u32,
            scale: heads.scale,
            ..Default::default()
        }
    }
}

impl records::Attention {
    fn limited(self, sinks: Option<&Tensor>, picks: Option<&Tensor>) -> Self {
        Self {
            sinks: address_of(sinks),
            picks: address_of(picks),
            pick_words: picks.map_or(0, |picks| picks.width as u32),
            ..self
        }
    }
}

impl Gpu {
    pub(super) fn attention(
        &self,
        [queries, keys, values]: [&Tensor; 3],
        AttentionParams { heads, sinks, picks }: AttentionParams,
        plan: &AttentionPlan,
        caches: &mut [&mut LayerCache],
        precision: Precision,
    ) -> Result<Tensor> {
        let queue = &self.queue;
        let (pages, output) = (
            plan.store(queue, keys, Some(values), heads, caches)?,
            queue.allocate(queries.rows, heads.queries * heads.value_size)?,
        );
        let (sinks, picks) = (self.weights.optional_floats(queue, sinks)?, plan.picks(queue, picks)?);
        let record = records::Attention {
            pages: pages.address(),
            rounds: rounds(precision),
            ..plan.record([queries, keys, values, &output], heads).limited(sinks.as_ref(), picks.as_ref())
        };
        let reads = [queries, keys, values, &pages, &plan.slots].into_iter().chain(&picks).collect();
        let blocks = queries.rows * heads.key_values * (heads.queries / heads.key_values).div_ceil(HEADS_IN_BLOCK);
        queue.enqueue_alone(Kernel::Attend, Uses { reads, writes: vec![&output], ..Uses::default() }, blocks, record);
        // The pages are not among the launch's tensors, so it must start before a cache can be closed.
        queue.flush().map(|()| output)
    }

    pub(super) fn index_positions(
        &self,
        [queries, keys, weights]: [&Tensor; 3],
        indexer: &Indexer,
        plan: &AttentionPlan,
        caches: &mut [&mut LayerCache],
    ) -> Result<Vec<Option<Vec<f32>>>> {
        let (queue, heads, longest) = (&self.queue, Heads { value_size: 0, ..indexer.heads }, plan.longest());
        let pages = plan.store(queue, keys, None, heads, caches)?;
        if longest <= indexer.top_k {
            return Ok(vec![None; queries.rows]);
        }
        let (output, mut scores) = (queue.allocate(queries.rows, longest)?, vec![0.0f32; queries.rows * longest]);
        let record = records::Attention {
            pages: pages.address(),
            head_weights: weights.address(),
            ..plan.record([queries, keys, keys, &output], heads)
        };
        let uses =
            Uses { reads: vec![queries, keys, weights, &pages, &plan.slots], writes: vec![&output], ..Uses::default() };
        queue.enqueue_alone(Kernel::IndexPositions, uses, queries.rows * longest.div_ceil(THREADS), record);
        queue.download(&output, &mut scores)?;
        Ok(scores
            .chunks(longest)
            .zip(&*plan.rows)
            .map(|(scores, row)| Some(scores[..=row.position].to_vec()))
            .collect())
    }

    pub(super) fn attention_backwards(&self, gradient: &Tensor, trace: &AttentionTrace<Tensor>) -> Result<[Tensor; 3]> {
        let (queue, heads, rows) = (&self.queue, trace.heads, gradient.rows);
        let (plan, [queries, keys, values]) =
            (AttentionPlan::new(queue, &trace.rows, trace.window)?, &trace.queries_keys_values);
        let (sinks, picks) =
            (self.weights.optional_floats(queue, trace.sinks.as_ref())?, plan.picks(queue, trace.picks.as_deref())?);
        let [by_queries, by_keys, by_values] = [queries, keys, values].map(|input| queue.allocate(rows, input.width));
        let (by_queries, by_keys, by_values) = (by_queries?, by_keys?, by_values?);
        let (statistics, parts) = (
            queue.allocate(rows, 3 * heads.queries)?,
            queue.allocate(rows * heads.key_values, heads.size + heads.value_size)?,
        );
        let record = records::AttentionAdjoint {
            forward: plan.record([queries, keys, values, &trace.output], heads).limited(sinks.as_ref(), picks.as_ref()),
            gradient: gradient.view(),
            by_queries: by_queries.view(),
            by_keys: by_keys.view(),
            by_values: by_values.view(),
            statistics: statistics.view(),
            parts: parts.view(),
        };
        let reads: Vec<&Tensor> =
            [gradient, queries, keys, values, &trace.output, &plan.slots].into_iter().chain(&picks).collect();
        let uses = Uses { reads: reads.clone(), writes: vec![&by_queries, &statistics], ..Uses::default() };
        queue.enqueue_alone(Kernel::AttentionByQueries, uses, rows * heads.queries, record);
        let uses = Uses { reads, writes: vec![&by_keys, &by_values, &statistics, &parts], ..Uses::default() };
        queue.enqueue_alone(Kernel::AttentionByKeys, uses, rows * heads.key_values, record);
        queue.flush().map(|()| [by_queries, by_keys, by_values])
    }
}
