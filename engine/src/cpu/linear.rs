//! Cuts a product of activations and weights into tasks for the thread pool.

use rayon::prelude::*;

use super::Kernel;
use crate::Matrix;
use crate::checkpoint::WeightRows;

/// A task's weights: enough to be worth a task, and few enough to stay in the L2 cache.
const PANEL_BYTES: usize = 128 * 1024;
/// Panels hold whole kernel tiles and fill whole cache lines of the output.
const PANEL_MULTIPLE: usize = 16;
/// A task's inputs. A multiple of every kernel's tile.
pub(super) const BLOCK_ROWS: usize = 192;

/// `inputs * weights^T`.
pub(super) fn multiply(kernel: Kernel, inputs: &[&[f32]], weights: WeightRows) -> Matrix {
    let outputs = weights.count();
    let panel = (PANEL_BYTES / weights.row_bytes()).max(1).next_multiple_of(PANEL_MULTIPLE);
    let mut product = Matrix::zeros(inputs.len(), outputs);
    let blocks = product.values_mut().par_chunks_mut(BLOCK_ROWS * outputs).zip(inputs.par_chunks(BLOCK_ROWS));
    blocks.with_max_len(1).for_each(|(block, inputs)| {
        // Panel after panel, each input's part of the output.
        let mut rows: Vec<_> = block.chunks_exact_mut(outputs).map(|row| row.chunks_mut(panel)).collect();
        let mut parts = Vec::with_capacity(outputs.div_ceil(panel) * inputs.len());
        for _ in 0..outputs.div_ceil(panel) {
            parts.extend(rows.iter_mut().filter_map(Iterator::next));
        }
        parts.par_chunks_exact_mut(inputs.len()).with_max_len(1).enumerate().for_each(|(index, parts)| {
            let first = index * panel;
            kernel.matmul(weights.slice(first..outputs.min(first + panel)), inputs, parts);
        });
    });
    product
}
