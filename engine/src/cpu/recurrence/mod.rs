//! The scan of a recurrent mixer.
//!
//! The scan goes token by token, in prefill too, because the chunked form gives other bits. A branch makes the same
//! step as a stored row but leaves the state as it was, so all branches within one interval share one replay.

mod features;

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

pub(crate) use features::Scanner;
pub(super) use features::Window;

use super::each_row;
use super::kernels::TILE;
use crate::Matrix;
use crate::Precision::F32;
use crate::architecture::{Columns, Scan, ScanShape};
use crate::backend::{CacheSlot, Retention};
use crate::recurrence_cache::{self, INTERVAL};

/// A state has a row for each tile of each head.
type State = recurrence_cache::State<Arc<Matrix>>;
pub(super) type RecurrenceCache = recurrence_cache::RecurrenceCache<Arc<Matrix>, Arc<[f32]>>;

/// The memory that a sequence needs for one recurrent layer, whatever its length.
pub(crate) fn state_bytes(scan: &Scan) -> usize {
    let ScanShape { heads, key_size, value_size, taps, .. } = scan.shape;
    let state = (heads * key_size).saturating_mul(value_size.next_multiple_of(TILE));
    state.saturating_add((taps - 1) * scan.input_width()).saturating_mul(size_of::<f32>())
}

/// The memory that one recurrent layer's history takes for each position.
pub(crate) fn history_bytes_per_token(scan: &Scan) -> usize {
    scan.input_width() * size_of::<f32>() + state_bytes(scan) / INTERVAL
}

/// Collects each row's inputs from the outputs of the mixer's projections.
pub(super) fn gather_inputs(scan: &Scan, projected: &[&Matrix]) -> Vec<Arc<[f32]>> {
    let of_row = |row: usize| {
        let mut input = Vec::with_capacity(scan.input_width());
        for Columns { projection, period, range } in &scan.inputs {
            projected[*projection].row(row).chunks(*period).for_each(|part| input.extend(&part[range.clone()]));
        }
        input.into()
    };
    (0..projected[0].row_count()).into_par_iter().map(of_row).collect()
}

/// A row of the batch.
struct Token<'a> {
    position: usize,
    input: Arc<[f32]>,
    output: &'a mut [f32],
}

/// One token's step in a scan. It has no output if it is only replayed, and does not advance if it is a branch.
struct Step<'a> {
    window: Window<'a>,
    output: Option<&'a mut [f32]>,
    advances: bool,
}

impl Scanner<'_> {
    pub(super) fn run(
        &self,
        projected: &[&Matrix],
        rows: &[CacheSlot],
        caches: Vec<(&mut RecurrenceCache, Retention)>,
    ) -> Result<Matrix> {
        let mut output = Matrix::unfilled(rows.len(), self.scan.shape.value_width());
        let mut tokens: Vec<(Vec<Token>, Vec<Token>)> = caches.iter().map(|_| Default::default()).collect();
        for ((slot, input), output) in rows.iter().zip(gather_inputs(self.scan, projected)).zip(output.rows_mut()) {
            let (stored, branches) = &mut tokens[slot.cache];
            if slot.stored { stored } else { branches }.push(Token { position: slot.position, input, output });
        }
        caches.into_par_iter().zip(tokens).try_for_each(|((cache, retention), (mut stored, mut branches))| {
            self.extend(cache, &mut stored, retention.keeps_history);
            branches.sort_by_key(|token| token.position);
            let intervals = branches.par_chunk_by_mut(|a, b| a.position / INTERVAL == b.position / INTERVAL);
            intervals.try_for_each(|branches| self.branch(cache, branches))?;
            // A state is freed at once, since a batch may hold hundreds of forks.
            if retention.closes {
                *cache = RecurrenceCache::default();
            }
            anyhow::Ok(())
        })?;
        Ok(output)
    }

    fn window<'c>(&self, cache: &'c RecurrenceCache, position: usize, own: &'c [f32]) -> Window<'c> {
        Window { earlier: cache.inputs_before(position, self.scan.shape.taps - 1), own }
    }

    fn cached_step<'c>(&self, cache: &'c RecurrenceCache, position: usize) -> Step<'c> {
        Step { window: self.window(cache, position, cache.input(position)), output: None, advances: true }
    }

    /// Takes a state's values to write to, and copies them if another cache shares them.
    fn unshared(&self, state: State) -> Matrix {
        let ScanShape { heads, key_size, value_size, .. } = self.scan.shape;
        let zeros = || Matrix::zeros(heads * value_size.div_ceil(TILE), key_size * TILE);
        state.values.map_or_else(zeros, Arc::unwrap_or_clone)
    }

    /// Appends `tokens`, whose positions are consecutive and follow the cache's.
    fn extend(&self, cache: &mut RecurrenceCache, tokens: &mut [Token], keeps_history: bool) {
        let Some(first) = tokens.first().map(|token| token.position) else { return };
        cache.append(tokens.iter().map(|token| token.input.clone()));
        let (mut start, end) = (cache.latest.positions, first + tokens.len());
        let mut state = self.unshared(std::mem::take(&mut cache.latest));
        while start < end {
            let stop = end.min((start + 1).next_multiple_of(INTERVAL));
            let mut steps: Vec<Step> = (start..stop).map(|position| self.cached_step(cache, position)).collect();
            let own = &mut tokens[start.saturating_sub(first)..stop.saturating_sub(first)];
            steps.iter_mut().rev().zip(own.iter_mut().rev()).for_each(|(step, token)| step.output = Some(token.output));
            self.advance(&mut state, &mut steps);
            if keeps_history && stop.is_multiple_of(INTERVAL) {
                cache.snapshots.push(State { positions: stop, values: Some(Arc::new(state.clone())) });
            }
            start = stop;
        }
        cache.latest = State { positions: end, values: Some(Arc::new(state)) };
        if !keeps_history {
            cache.keep_last_inputs(self.scan.shape.taps - 1);
        }
    }

    /// Runs branches, which come in ascending position.
    fn branch(&self, cache: &RecurrenceCache, branches: &mut [Token]) -> Result<()> {
        let start = cache.state_within(branches[0].position)?;
        let (mut steps, mut replayed) = (Vec::new(), start.positions);
        for Token { position, input, output } in branches {
            steps.extend((replayed..*position).map(|position| self.cached_step(cache, position)));
            steps.push(Step { window: self.window(cache, *position, input), output: Some(output), advances: false });
            replayed = *position;
        }
        let mut state = self.unshared(start);
        steps.chunks_mut(INTERVAL).for_each(|steps| self.advance(&mut state, steps));
        Ok(())
    }

    /// Gives each tile of each head to a task, which keeps it in the L1 cache for all the steps.
    fn advance(&self, state: &mut Matrix, steps: &mut [Step]) {
        let mut features = Matrix::unfilled(steps.len(), self.feature_width());
        each_row(&mut features, F32, |index, row| self.features(steps[index].window, row));

        let (tiles, state_width) = (self.scan.shape.value_size.div_ceil(TILE), state.width());
        let mut outputs = Matrix::unfilled(state.row_count(), steps.len() * TILE);
        let tasks = state.values_mut().par_chunks_exact_mut(state_width);
        let tasks = tasks.zip(outputs.values_mut().par_chunks_exact_mut(steps.len() * TILE));
        tasks.enumerate().for_each(|(task, (state, outputs))| {
            for ((step, features), output) in steps.iter().zip(features.rows()).zip(outputs.as_chunks_mut().0) {
                let input = self.head_input(features, task / tiles, task % tiles);
                *output = self.kernel.recur(state.as_chunks_mut().0, &input, step.advances);
                if let Some(skip) = self.skip.get(task / tiles) {
                    output.iter_mut().zip(input.value).for_each(|(output, value)| *output += skip * value);
                }
            }
        });
        steps.par_iter_mut().enumerate().for_each(|(index, step)| {
            let heads = step.output.iter_mut().flat_map(|output| output.chunks_exact_mut(self.scan.shape.value_size));
            for (part, task) in heads.flat_map(|head| head.chunks_mut(TILE)).zip(outputs.rows()) {
                part.copy_from_slice(&task[index * TILE..][..part.len()]);
            }
        });
    }
}
