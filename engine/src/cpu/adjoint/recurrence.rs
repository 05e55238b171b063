//! The adjoint of a recurrent mixer's scan over whole items.
//!
//! The gradient runs from an item's last token to its first, and needs the state before each. A task therefore runs
//! its heads forwards and keeps a snapshot for each interval, and then makes one interval's states at a time again.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;

use crate::Matrix;
use crate::Precision::F32;
use crate::architecture::{Columns, Scan, ScanShape};
use crate::backend::CacheSlot;
use crate::cpu::kernels::{HeadGradient, TILE, Tile};
use crate::cpu::recurrence::{Scanner, Window, gather_inputs};
use crate::cpu::{Cpu, add, each_row};
use crate::recurrence_cache::INTERVAL;

/// The most heads in a task. All heads may share one key, which would otherwise be a single task.
const HEADS_IN_TASK: usize = 4;

/// What the adjoint of a scan needs of its forward run.
pub(crate) struct ScanTrace {
    scan: Scan,
    inputs: Vec<Arc<[f32]>>,
    projection_widths: Vec<usize>,
    /// Each item's rows are consecutive, and begin at position 0.
    rows: Vec<CacheSlot>,
}

impl ScanTrace {
    pub fn new(scan: &Scan, projected: &[&Matrix], rows: &[CacheSlot]) -> Self {
        let projection_widths = projected.iter().map(|matrix| matrix.width()).collect();
        Self { scan: scan.clone(), inputs: gather_inputs(scan, projected), projection_widths, rows: rows.to_vec() }
    }

    fn window(&self, row: usize) -> Window<'_> {
        let earlier = self.rows[row].position.min(self.scan.shape.taps - 1);
        Window { earlier: &self.inputs[row - earlier..row], own: &self.inputs[row] }
    }
}

/// Some heads that share a key, over one item.
struct Task {
    item: Range<usize>,
    heads: Vec<usize>,
}

impl Cpu {
    /// Returns the gradient of each input projection's output.
    pub(super) fn through_scan(&self, gradient: &Matrix, trace: &ScanTrace) -> Vec<Matrix> {
        let (scanner, count, shape) = (Scanner::new(self, &trace.scan), trace.rows.len(), trace.scan.shape);
        let mut features = Matrix::unfilled(count, scanner.feature_width());
        each_row(&mut features, F32, |row, features| scanner.features(trace.window(row), features));
        let mut by_convolved = by_features(&scanner, &features, gradient, &trace.rows);
        each_row(&mut by_convolved, F32, |index, row| {
            scanner.features_back(trace.window(index % count), features.row(index % count), row);
        });

        let mut by_inputs = Matrix::unfilled(gradient.row_count(), trace.scan.input_width());
        each_row(&mut by_inputs, F32, |index, row| {
            let (channels, others) = row.split_at_mut(shape.channels());
            others.copy_from_slice(&by_convolved.row(index)[shape.channels()..][..others.len()]);
            channels.fill(0.0);
            let slots = &trace.rows[index % count..];
            let readers = slots.iter().take_while(|slot| slot.cache == slots[0].cache);
            for (ahead, (tap, _)) in scanner.taps.rows().rev().zip(readers).enumerate() {
                self.kernel.add_tap(channels, tap, by_convolved.row(index + ahead));
            }
        });
        drop(by_convolved);
        scatter(&by_inputs, trace)
    }
}

/// The adjoint of [`gather_inputs`].
fn scatter(by_inputs: &Matrix, ScanTrace { scan, projection_widths: widths, .. }: &ScanTrace) -> Vec<Matrix> {
    let mut gradients: Vec<Matrix> = widths.iter().map(|&width| Matrix::zeros(by_inputs.row_count(), width)).collect();
    let mut start = 0;
    for Columns { projection, period, range } in &scan.inputs {
        each_row(&mut gradients[*projection], F32, |index, row| {
            for (part, by_part) in row.chunks_mut(*period).zip(by_inputs.row(index)[start..].chunks(range.len())) {
                part[range.clone()].copy_from_slice(by_part);
            }
        });
        start += widths[*projection] / period * range.len();
    }
    gradients
}

/// Turns the gradient of the scan's output into that of the tokens' features.
fn by_features(scanner: &Scanner, features: &Matrix, gradient: &Matrix, rows: &[CacheSlot]) -> Matrix {
    let (shape, count) = (scanner.scan.shape, rows.len());
    let (mut tasks, mut start) = (Vec::new(), 0);
    for item in rows.chunk_by(|a, b| a.cache == b.cache) {
        for group in 0..shape.groups {
            let members: Vec<usize> = (0..shape.heads).filter(|&head| scanner.scan.group_of(head) == group).collect();
            let heads = members.chunks(HEADS_IN_TASK).map(<[usize]>::to_vec);
            tasks.extend(heads.map(|heads| Task { item: start..start + item.len(), heads }));
        }
        start += item.len();
    }
    let parts: Vec<Matrix> =
        tasks.par_iter().with_max_len(1).map(|task| task.run(scanner, features, gradient)).collect();

    let mut total = Matrix::zeros(gradient.row_count(), features.width());
    each_row(&mut total, F32, |index, row| {
        let (loss, token) = (index / count, index % count);
        for (task, part) in tasks.iter().zip(&parts).filter(|(task, _)| task.item.contains(&token)) {
            let (shared, heads) =
                part.row(loss * task.item.len() + token - task.item.start).split_at(2 * shape.key_size);
            let [query, key, _] = scanner.places(task.heads[0], 0);
            add(&mut row[query], shared);
            add(&mut row[key], &shared[shape.key_size..]);
            for (&head, own) in task.heads.iter().zip(heads.chunks_exact(2 + shape.value_size)) {
                row[shape.channels() + head] = own[0];
                row[shape.channels() + shape.heads + head] = own[1];
                row[scanner.places(head, 0)[2].start..][..shape.value_size].copy_from_slice(&own[2..]);
            }
        }
    });
    total
}

impl Task {
    /// Returns a row for each loss and position. It holds the gradients of the query and the key, and then for each
    /// head those of its decay, its strength and its value.
    fn run(&self, scanner: &Scanner, features: &Matrix, gradient: &Matrix) -> Matrix {
        let ScanShape { key_size, value_size, .. } = scanner.scan.shape;
        let losses = gradient.row_count() / features.row_count();
        let mut part = Matrix::zeros(losses * self.item.len(), 2 * key_size + self.heads.len() * (2 + value_size));
        for place in 0..self.heads.len() {
            (0..value_size.div_ceil(TILE))
                .for_each(|tile| self.run_tile(scanner, features, gradient, [place, tile], &mut part));
        }
        part
    }

    fn run_tile(
        &self,
        scanner: &Scanner,
        features: &Matrix,
        gradient: &Matrix,
        [place, tile]: [usize; 2],
        part: &mut Matrix,
    ) {
        let (ScanShape { key_size, value_size, .. }, kernel) = (scanner.scan.shape, scanner.kernel);
        let head = self.heads[place];
        let input = |position: usize| scanner.head_input(features.row(self.item.start + position), head, tile);
        let (length, zeros) = (self.item.len(), vec![[0.0; TILE]; key_size]);
        let (mut state, mut snapshots): (Vec<Tile>, _) = (zeros.clone(), Vec::new());
        for position in 0..length {
            snapshots.extend(position.is_multiple_of(INTERVAL).then(|| state.clone()));
            kernel.recur(&mut state, &input(position), true);
        }

        let columns = tile * TILE..value_size.min((tile + 1) * TILE);
        let (mut by_states, mut states) = (vec![zeros; part.row_count() / length], Vec::new());
        for (interval, mut state) in snapshots.into_iter().enumerate().rev() {
            let positions = interval * INTERVAL..length.min((interval + 1) * INTERVAL);
            states.clear();
            for position in positions.clone() {
                states.extend_from_slice(&state);
                kernel.recur(&mut state, &input(position), true);
            }
            for (loss, by_state) in by_states.iter_mut().enumerate() {
                for (position, before) in positions.clone().zip(states.chunks_exact(key_size)).rev() {
                    let (row, mut by_output) = (loss * features.row_count() + self.item.start + position, [0.0; TILE]);
                    by_output[..columns.len()]
                        .copy_from_slice(&gradient.row(row)[head * value_size..][columns.clone()]);
                    let (query, rest) = part.row_mut(loss * length + position).split_at_mut(key_size);
                    let (key, heads) = rest.split_at_mut(key_size);
                    let (gates, value) = heads[place * (2 + value_size)..].split_at_mut(2);
                    let ((decay, strength), value) = (gates.split_at_mut(1), &mut value[columns.clone()]);
                    if let Some(skip) = scanner.skip.get(head) {
                        value.iter_mut().zip(by_output).for_each(|(by_value, by_output)| *by_value += skip * by_output);
                    }
                    let sums = HeadGradient { query, key, value, decay: &mut decay[0], strength: &mut strength[0] };
                    kernel.recur_back(before, by_state, &input(position), &by_output, sums);
                }
            }
        }
    }
}
