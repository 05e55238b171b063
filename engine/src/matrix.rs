//! A row-major f32 matrix in host memory.

use rayon::prelude::*;

use crate::recycling;

/// The number of f32 values in one cache line.
const LINE: usize = 16;

/// Element-wise work on fewer values than this is not worth handing to another thread.
pub(crate) const VALUES_PER_TASK: usize = 16 * 1024;

/// A row-major matrix whose data starts on a cache line, so that aligned rows need no vector load that straddles two.
#[derive(Debug, Default)]
pub struct Matrix {
    storage: Vec<f32>,
    start: usize,
    rows: usize,
    width: usize,
}

impl Matrix {
    pub fn zeros(rows: usize, width: usize) -> Self {
        let count = rows * width + LINE - 1;
        let cleared = recycling::take(count).map(|mut storage| {
            match rows_per_task(1) {
                Some(size) => storage[..count].par_chunks_mut(size).for_each(|part| part.fill(0.0)),
                None => storage[..count].fill(0.0),
            }
            storage
        });
        Self::within(cleared.unwrap_or_else(|| vec![0.0; count]), rows, width)
    }

    /// Returns a matrix with arbitrary contents, for a caller that writes each value before reading it. Unit tests fill
    /// it with NaN, to expose a caller that does not.
    pub(crate) fn unfilled(rows: usize, width: usize) -> Self {
        let count = rows * width + LINE - 1;
        let mut matrix = Self::within(recycling::take(count).unwrap_or_else(|| vec![0.0; count]), rows, width);
        if cfg!(test) {
            matrix.values_mut().fill(f32::NAN);
        }
        matrix
    }

    fn within(storage: Vec<f32>, rows: usize, width: usize) -> Self {
        let start = storage.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE;
        Self { storage, start, rows, width }
    }

    /// Copies `rows` into a new matrix. Each row must hold `width` values.
    pub fn from_rows<'a>(width: usize, rows: impl ExactSizeIterator<Item = &'a [f32]>) -> Self {
        let mut matrix = Self::unfilled(rows.len(), width);
        for (to, from) in matrix.rows_mut().zip(rows) {
            to.copy_from_slice(from);
        }
        matrix
    }

    pub fn row_count(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn values(&self) -> &[f32] {
        &self.storage[self.start..][..self.rows * self.width]
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..][..self.rows * self.width]
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values()[index * self.width..][..self.width]
    }

    pub fn row_mut(&mut self, index: usize) -> &mut [f32] {
        let width = self.width;
        &mut self.values_mut()[index * width..][..width]
    }

    pub fn rows(&self) -> std::slice::ChunksExact<'_, f32> {
        self.values().chunks_exact(self.width.max(1))
    }

    pub fn rows_mut(&mut self) -> std::slice::ChunksExactMut<'_, f32> {
        let width = self.width.max(1);
        self.values_mut().chunks_exact_mut(width)
    }

    pub fn select_rows(&self, indices: &[usize]) -> Self {
        Self::from_rows(self.width, indices.iter().map(|&index| self.row(index)))
    }

    /// Returns what `summarise` makes of each row.
    pub fn map_rows<T: Send>(&self, summarise: impl Fn(&[f32]) -> T + Sync + Send) -> Vec<T> {
        match rows_per_task(self.width) {
            Some(rows) => self.values().par_chunks_exact(self.width).with_min_len(rows).map(summarise).collect(),
            None => self.rows().map(summarise).collect(),
        }
    }

    /// The first row that holds a NaN or an infinity.
    pub fn first_non_finite_row(&self) -> Option<usize> {
        let width = self.width().max(1);
        self.values()
            .par_chunks(width)
            .with_min_len(VALUES_PER_TASK.div_ceil(width))
            .position_first(|row| !is_finite(row))
    }
}

/// The rows of this width that are worth a task. There are no tasks outside the model's thread pool, where they would
/// start threads beyond the number that the user has set.
fn rows_per_task(width: usize) -> Option<usize> {
    (width > 0 && rayon::current_thread_index().is_some()).then(|| VALUES_PER_TASK.div_ceil(width))
}

pub(crate) fn is_finite(values: &[f32]) -> bool {
    // There is no early exit, so that the loop vectorises.
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

impl Drop for Matrix {
    fn drop(&mut self) {
        recycling::give(std::mem::take(&mut self.storage));
    }
}

impl Clone for Matrix {
    fn clone(&self) -> Self {
        let mut copy = Self::unfilled(self.rows, self.width);
        match rows_per_task(1) {
            Some(size) => copy
                .values_mut()
                .par_chunks_mut(size)
                .zip(self.values().par_chunks(size))
                .for_each(|(to, from)| to.copy_from_slice(from)),
            None => copy.values_mut().copy_from_slice(self.values()),
        }
        copy
    }
}
