//! The scan of a recurrent mixer and its adjoint. The host plans the turns as the CPU backend does.

use std::sync::PoisonError;

use anyhow::Result;

use super::Gpu;
use super::attention::AttentionPlan;
use super::queue::{Queue, Tensor, Uses, address_of};
use super::records::{self, Address, Kernel, Operation, Run, THREADS, Turn};
use super::steps::{Step, rounds};
use crate::Precision;
use crate::architecture::{Columns, Scan, ScanShape, Update};
use crate::backend::{CacheSlot, Retention};
use crate::cpu::Scanner;
use crate::recurrence_cache::{self, INTERVAL, State};

/// A state is one row, and a position's inputs are one row of their batch's tensor.
pub(super) type RecurrenceCache = recurrence_cache::RecurrenceCache<Tensor, Tensor>;

/// The adjoint's kernel takes this many columns of a state at a time, and a block takes this many heads.
const TILE: usize = 64;
const HEADS_IN_TASK: usize = 4;

/// A scan's record on the device, and the small weights that it names.
#[derive(Clone)]
pub(super) struct DeviceScan {
    record: Tensor,
    _weights: Vec<Tensor>,
}

/// The turns of one launch.
#[derive(Default)]
struct Turns {
    runs: Vec<Run>,
    turns: Vec<Turn>,
    /// For each turn and tap, the address of the inputs that the tap reads.
    windows: Vec<Address>,
    reads: Vec<Tensor>,
    states: Vec<Tensor>,
}

impl Turns {
    fn begin_run(&mut self, state: &State<Tensor>) {
        self.runs.push(Run { state: address_of(state.values.as_ref()), first_turn: self.turns.len() as u32, turns: 0 });
        self.reads.extend(state.values.clone());
    }

    fn push(&mut self, taps: usize, earlier: &[Tensor], own: &Tensor, turn: Turn) {
        self.windows.extend(std::iter::repeat_n(0, taps - 1 - earlier.len()));
        self.windows.extend(earlier.iter().chain([own]).map(Tensor::address));
        self.reads.extend(earlier.iter().chain([own]).cloned());
        self.turns.push(turn);
        self.runs.last_mut().into_iter().for_each(|run| run.turns += 1);
    }

    fn new_state(&mut self, queue: &Queue, shape: ScanShape) -> Result<Tensor> {
        let state = queue.allocate(1, shape.key_size * shape.value_width())?;
        self.states.push(state.clone());
        Ok(state)
    }

    /// Returns each turn's window, and its features.
    fn features(&self, queue: &Queue, scan: &DeviceScan, shape: ScanShape) -> Result<[Tensor; 2]> {
        let windows = queue.upload_rows(self.turns.len(), &self.windows)?;
        let step = Step::new(Operation::Features, [&windows]).table(&scan.record).reading(&self.reads);
        let features = queue.run(windows.rows, shape.channels() + 2 * shape.heads, [step])?;
        Ok([windows, features])
    }

    fn launch(
        self,
        queue: &Queue,
        scan: &DeviceScan,
        shape: ScanShape,
        output: &Tensor,
        precision: Precision,
    ) -> Result<()> {
        if self.turns.is_empty() {
            return Ok(());
        }
        let ([_, features], turns, runs) =
            (self.features(queue, scan, shape)?, queue.upload(&self.turns)?, queue.upload(&self.runs)?);
        let record = records::ScanRuns {
            scan: scan.record.address(),
            features: features.view(),
            turns: turns.address(),
            runs: runs.address(),
            rounds: rounds(precision),
            unused: 0,
        };
        let reads = self.reads.iter().chain([&features, &turns, &runs]).collect();
        let uses = Uses { reads, writes: self.states.iter().chain([output]).collect(), ..Uses::default() };
        queue.enqueue_alone(Kernel::ScanRuns, uses, self.runs.len() * shape.value_width().div_ceil(THREADS), record);
        Ok(())
    }
}

/// Returns, for each part of a token's inputs, its columns, its start among the inputs and its number of periods.
fn input_parts<'a>(scan: &'a Scan, projected: &'a [&Tensor]) -> impl Iterator<Item = (&'a Columns, usize, usize)> {
    scan.inputs.iter().scan(0, |end, columns| {
        let periods = projected[columns.projection].width / columns.period;
        Some((columns, std::mem::replace(end, *end + periods * columns.range.len()), periods))
    })
}

fn gather_inputs(queue: &Queue, scan: &Scan, projected: &[&Tensor]) -> Result<Tensor> {
    let steps = input_parts(scan, projected).map(|(Columns { projection, period, range }, start, periods)| {
        Step::copy_columns(projected[*projection], [*period, range.start], [range.len(), start], range.len(), periods)
    });
    queue.run(projected[0].rows, scan.input_width(), steps)
}

impl Gpu {
    fn device_scan(&self, scan: &Scan) -> Result<DeviceScan> {
        let mut scans = self.scans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = scans.get(&scan.a_log.tensor) {
            return Ok(known.clone());
        }
        let (Scanner { taps, bias, rates, dt_bias, skip, .. }, shape) = (Scanner::new(&self.host, scan), scan.shape);
        let vectors = [taps.values(), &bias, &rates, &dt_bias, &skip].into_iter().filter(|vector| !vector.is_empty());
        let weights: Vec<Tensor> = vectors.map(|vector| self.queue.upload(vector)).collect::<Result<_>>()?;
        let [taps, bias, rates, dt_bias, skip] = std::array::from_fn(|index| address_of(weights.get(index)));
        let record = records::Scan {
            taps,
            bias,
            rates,
            dt_bias,
            skip,
            heads: shape.heads as u32,
            groups: shape.groups as u32,
            head_strides: scan.head_strides().map(|stride| stride as u32),
            key_size: shape.key_size as u32,
            value_size: shape.value_size as u32,
            tap_count: shape.taps as u32,
            channels: shape.channels() as u32,
            starts: scan.starts().map(|start| start as u32),
            corrects: matches!(scan.update, Update::Delta).into(),
            step_limits: if let Update::Mamba { step_limits, .. } = scan.update { step_limits } else { [0.0; 2] },
        };
        let uploaded = DeviceScan { record: self.queue.upload(&[record])?, _weights: weights };
        Ok(scans.entry(scan.a_log.tensor).or_insert(uploaded).clone())
    }

    pub(super) fn run_scan(
        &self,
        projected: &[&Tensor],
        scan: &Scan,
        rows: &[CacheSlot],
        caches: Vec<(&mut RecurrenceCache, Retention)>,
        precision: Precision,
    ) -> Result<Tensor> {
        let (queue, shape, device_scan) = (&*self.queue, scan.shape, self.device_scan(scan)?);
        let (inputs, output) =
            (gather_inputs(queue, scan, projected)?, queue.allocate(rows.len(), shape.value_width())?);
        let taps = shape.taps;
        let mut by_cache = vec![(Vec::new(), Vec::new()); caches.len()];
        for (row, slot) in rows.iter().enumerate() {
            let (stored, branches) = &mut by_cache[slot.cache];
            if slot.stored { stored } else { branches }.push((slot.position, row));
        }

        // A cache without history keeps only its last inputs. They are copied, or they would keep the whole batch's
        // alive.
        let without_history =
            caches.iter().zip(&by_cache).filter(|((_, retention), _)| !retention.keeps_history && !retention.closes);
        let last_rows =
            without_history.flat_map(|(_, (stored, _))| stored.iter().rev().take(taps - 1).map(|&(_, row)| row));
        let (kept, mut input) =
            (Vec::from_iter(last_rows), Vec::from_iter((0..rows.len()).map(|row| inputs.slice(row..row + 1))));
        if (1..rows.len()).contains(&kept.len()) {
            let copies = queue.gather(&Vec::from_iter(kept.iter().map(|&row| (&inputs, row))), inputs.width)?;
            kept.into_iter().enumerate().for_each(|(index, row)| input[row] = copies.slice(index..index + 1));
        }

        // Branches get a launch of their own, since they may start from a state that the stored rows leave.
        let (mut extending, mut branching) = (Turns::default(), Turns::default());
        for ((cache, retention), (stored, mut branches)) in caches.into_iter().zip(by_cache) {
            if let Some(&(first, _)) = stored.first() {
                cache.append(stored.iter().map(|&(_, row)| input[row].clone()));
                extending.begin_run(&cache.latest);
                let working = extending.new_state(queue, shape)?;
                for position in cache.latest.positions..first + stored.len() {
                    let is_snapshot = retention.keeps_history && (position + 1).is_multiple_of(INTERVAL);
                    let state = if is_snapshot { extending.new_state(queue, shape)? } else { working.clone() };
                    let output = position.checked_sub(first).map_or(0, |index| output.at(stored[index].1, 0));
                    let turn = Turn { output, state: state.address() };
                    extending.push(taps, cache.inputs_before(position, taps - 1), cache.input(position), turn);
                    cache.latest = State { positions: position + 1, values: Some(state) };
                    cache.snapshots.extend(is_snapshot.then(|| cache.latest.clone()));
                }
                if !retention.keeps_history {
                    cache.keep_last_inputs(taps - 1);
                }
            }
            branches.sort_unstable();
            for branches in branches.chunk_by(|a, b| a.0 / INTERVAL == b.0 / INTERVAL) {
                let start = cache.state_within(branches[0].0)?;
                branching.begin_run(&start);
                let (mut replayed, state) = (start.positions, branching.new_state(queue, shape)?.address());
                for &(position, row) in branches {
                    for earlier in std::mem::replace(&mut replayed, position)..position {
                        branching.push(
                            taps,
                            cache.inputs_before(earlier, taps - 1),
                            cache.input(earlier),
                            Turn { output: 0, state },
                        );
                    }
                    branching.push(
                        taps,
                        cache.inputs_before(position, taps - 1),
                        &input[row],
                        Turn { output: output.at(row, 0), state: 0 },
                    );
                }
            }
            if retention.closes {
                *cache = RecurrenceCache::default();
            }
        }
        [extending, branching]
            .into_iter()
            .try_for_each(|turns| turns.launch(queue, &device_scan, shape, &output, precision))?;
        queue.flush().map(|()| output)
    }

    pub(super) fn scan_backwards(
        &self,
        gradient: &Tensor,
        projected: &[&Tensor],
        scan: &Scan,
        rows: &[CacheSlot],
    ) -> Result<Vec<Tensor>> {
        let (queue, shape, device_scan) = (&*self.queue, scan.shape, self.device_scan(scan)?);
        let inputs = gather_inputs(queue, scan, projected)?;
        let (inputs, mut turns) =
            (Vec::from_iter((0..rows.len()).map(|row| inputs.slice(row..row + 1))), Turns::default());
        for (row, slot) in rows.iter().enumerate() {
            turns.push(
                shape.taps,
                &inputs[row - slot.position.min(shape.taps - 1)..row],
                &inputs[row],
                Turn::default(),
            );
        }
        let [windows, features] = turns.features(queue, &device_scan, shape)?;

        let (tasks, losses) =
            (shape.groups * (shape.heads / shape.groups).div_ceil(HEADS_IN_TASK), gradient.rows / rows.len());
        let part_width = 2 * shape.key_size + HEADS_IN_TASK * (2 + shape.value_size);
        let parts = queue.run(gradient.rows, tasks * part_width, [Step::without_inputs(Operation::Fill)])?;
        let (mut items, mut scratch, mut first) = (Vec::new(), Vec::new(), 0);
        for length in rows.chunk_by(|a, b| a.cache == b.cache).map(<[_]>::len) {
            let own = queue
                .allocate(tasks * (losses + length.div_ceil(INTERVAL) + length.min(INTERVAL)), shape.key_size * TILE)?;
            items.push(Run { state: own.address(), first_turn: first as u32, turns: length as u32 });
            scratch.push(own);
            first += length;
        }
        let (blocks, items, table) = (items.len() * tasks, queue.upload(&items)?, &device_scan.record);
        let record = records::ScanAdjoint {
            scan: table.address(),
            features: features.view(),
            gradient: gradient.view(),
            parts: parts.view(),
            items: items.address(),
        };
        let uses = Uses {
            reads: vec![&features, gradient, &items],
            writes: scratch.iter().chain([&parts]).collect(),
            ..Uses::default()
        };
        queue.enqueue_alone(Kernel::ScanByFeatures, uses, blocks, record);

        let by_features =
            queue.run(gradient.rows, features.width, [Step::new(Operation::SumScanParts, [&parts]).table(table)])?;
        let step = Step::new(Operation::FeaturesAdjoint, [&by_features, &features, &windows])
            .table(table)
            .reading(&inputs[..1]);
        let (by_convolved, plan) = (queue.map(&by_features, step)?, AttentionPlan::new(queue, rows, None)?);
        let step = Step::new(Operation::ConvolutionAdjoint, [&by_convolved, &plan.slots])
            .table(table)
            .reading([&by_convolved]);
        let by_inputs = queue.run(gradient.rows, scan.input_width(), [step])?;
        let scatter = |(index, tensor): (usize, &&Tensor)| {
            let own = input_parts(scan, projected).filter(|(columns, ..)| columns.projection == index);
            let copies = own.map(|(Columns { period, range, .. }, start, periods)| {
                Step::copy_columns(&by_inputs, [range.len(), start], [*period, range.start], range.len(), periods)
            });
            queue.run(gradient.rows, tensor.width, [Step::without_inputs(Operation::Fill)].into_iter().chain(copies))
        };
        let gradients = projected.iter().enumerate().map(scatter).collect::<Result<_>>()?;
        queue.flush().map(|()| gradients)
    }
}
