//! The vectors that the host holds for a probe, and their arithmetic with lent rows.

use anyhow::{Context, Result, ensure};
use wasmtime::component::Resource;

use super::MAX_VALUES;
use crate::bindings::host::{HostVector, Vector};
use crate::state::{State, check_finite};

/// What a vector costs of the memory quota beyond its values. This also bounds their number.
const VECTOR_BYTES: usize = 64;
const DROPPED: &str = "it used a vector that it has dropped";

fn bytes(width: usize) -> usize {
    VECTOR_BYTES + width * size_of::<f64>()
}

fn add_row(total: &mut [f64], row: &[f32]) {
    total.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
}

impl State {
    fn hold(&mut self, values: Vec<f64>) -> Result<Resource<Vector>> {
        self.memory.spend(bytes(values.len()))?;
        self.vectors_made = self.vectors_made.checked_add(1).context("it has made too many vectors")?;
        self.vectors.insert(self.vectors_made, values);
        Ok(Resource::new_own(self.vectors_made))
    }

    /// Returns the indices of the listed rows, or of all. It also checks that `vector` is as wide as they are.
    fn operands(&self, rows: Option<Vec<u32>>, vector: Option<&Resource<Vector>>) -> Result<Vec<usize>> {
        if let Some(vector) = vector {
            let (own, width) = (self.vectors.get(&vector.rep()).context(DROPPED)?.len(), self.lent.matrix()?.width());
            ensure!(own == width, "it used a vector of {own} values with rows of {width}");
        }
        let Some(rows) = rows else { return Ok((0..self.rows.len()).collect()) };
        let mut is_listed = vec![false; self.rows.len()];
        let index = |row: u32| {
            let index = self.row_index(row)?;
            ensure!(!std::mem::replace(&mut is_listed[index], true), "it listed row {row} twice");
            Ok(index)
        };
        rows.into_iter().map(index).collect()
    }

    /// Returns the sum of the rows, and their number.
    pub(super) fn sum_rows(&self, rows: Option<Vec<u32>>) -> Result<(Vec<f64>, usize)> {
        let (rows, matrix) = (self.operands(rows, None)?, self.lent.matrix()?);
        let mut total = vec![0.0; matrix.width()];
        rows.iter().for_each(|&row| add_row(&mut total, matrix.row(row)));
        Ok((total, rows.len()))
    }

    pub(super) fn sum_rows_into(&mut self, rows: Option<Vec<u32>>, total: &Resource<Vector>) -> Result<()> {
        let (rows, matrix) = (self.operands(rows, Some(total))?, self.lent.matrix()?);
        let total = self.vectors.get_mut(&total.rep()).context(DROPPED)?;
        rows.into_iter().for_each(|row| add_row(total, matrix.row(row)));
        Ok(())
    }

    pub(super) fn dot_rows(&self, rows: Option<Vec<u32>>, other: &Resource<Vector>) -> Result<Vec<f64>> {
        let (rows, matrix) = (self.operands(rows, Some(other))?, self.lent.matrix()?);
        let other = &self.vectors[&other.rep()];
        let dot = |row| matrix.row(row).iter().zip(other).map(|(&own, other)| f64::from(own) * other).sum();
        Ok(rows.into_iter().map(dot).collect())
    }

    pub(super) fn add_to_rows(
        &mut self,
        rows: Option<Vec<u32>>,
        other: &Resource<Vector>,
        factors: &[f64],
    ) -> Result<()> {
        self.check_writable()?;
        let rows = self.operands(rows, Some(other))?;
        ensure!([1, rows.len()].contains(&factors.len()), "it gave {} factors for {} rows", factors.len(), rows.len());
        let (matrix, other) = (self.lent.matrix_mut()?, &self.vectors[&other.rep()]);
        for (row, factor) in rows.into_iter().zip(factors.iter().cycle()) {
            let values = matrix.row_mut(row);
            values.iter_mut().zip(other).for_each(|(own, other)| *own = (f64::from(*own) + factor * other) as f32);
            check_finite(values, self.rows[row])?;
        }
        Ok(())
    }
}

impl HostVector for State {
    fn new(&mut self, values: Vec<f64>) -> Result<Resource<Vector>> {
        ensure!(values.iter().all(|value| value.is_finite()), "it made a vector with NaN or infinity");
        self.hold(values)
    }

    fn zeros(&mut self, width: u32) -> Result<Resource<Vector>> {
        ensure!(width as usize <= MAX_VALUES / 2, "a vector has at most {} values, not {width}", MAX_VALUES / 2);
        self.hold(vec![0.0; width as usize])
    }

    fn read(&mut self, vector: Resource<Vector>) -> Result<Vec<f64>> {
        self.vectors.get(&vector.rep()).cloned().context(DROPPED)
    }

    fn drop(&mut self, vector: Resource<Vector>) -> Result<()> {
        self.memory.refund(bytes(self.vectors.remove(&vector.rep()).context(DROPPED)?.len()));
        Ok(())
    }
}
