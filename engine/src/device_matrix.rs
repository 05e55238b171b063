//! A matrix that stays where a backend computed it.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::{Matrix, Prediction};

/// Saved states and logits are of this type, so that on a GPU they cross to the host only if someone asks for them.
#[derive(Clone)]
pub struct DeviceMatrix(pub(crate) Place);

#[derive(Clone)]
pub(crate) enum Place {
    Host(Matrix),
    Gpu(Arc<dyn GpuMatrix>),
}

/// The part of a [`DeviceMatrix`] that the GPU backend implements.
pub(crate) trait GpuMatrix: Any + Send + Sync {
    /// The number of rows, and their width.
    fn shape(&self) -> [usize; 2];

    fn download(&self) -> Result<Matrix>;

    /// Whether two matrices are in the memory of one loaded model.
    fn is_beside(&self, other: &dyn GpuMatrix) -> bool;

    /// Copies single rows of matrices that are beside this one.
    fn gather(&self, rows: &[(&dyn GpuMatrix, usize)]) -> Result<Arc<dyn GpuMatrix>>;

    fn predictions(&self, golds: &[u32]) -> Result<Vec<Prediction>>;

    /// For each row, the mean of this matrix minus `others` under the softmax of this one.
    fn leads(&self, log_totals: &[f64], others: &dyn GpuMatrix) -> Result<Vec<f64>>;
}

impl From<Matrix> for DeviceMatrix {
    fn from(matrix: Matrix) -> Self {
        Self(Place::Host(matrix))
    }
}

impl fmt::Debug for DeviceMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rows of {}", self.row_count(), self.width())
    }
}

impl DeviceMatrix {
    fn shape(&self) -> [usize; 2] {
        match &self.0 {
            Place::Host(matrix) => [matrix.row_count(), matrix.width()],
            Place::Gpu(matrix) => matrix.shape(),
        }
    }

    pub(crate) fn on_gpu(&self) -> Option<&dyn GpuMatrix> {
        if let Place::Gpu(matrix) = &self.0 { Some(&**matrix) } else { None }
    }

    pub fn row_count(&self) -> usize {
        self.shape()[0]
    }

    pub fn width(&self) -> usize {
        self.shape()[1]
    }

    pub fn is_on_gpu(&self) -> bool {
        self.on_gpu().is_some()
    }

    /// Whether both matrices are on a GPU, and belong to one loaded model.
    pub fn is_beside(&self, other: &Self) -> bool {
        self.on_gpu().zip(other.on_gpu()).is_some_and(|(one, other)| one.is_beside(other))
    }

    pub fn to_host(&self) -> Result<Cow<'_, Matrix>> {
        match &self.0 {
            Place::Host(matrix) => Ok(Cow::Borrowed(matrix)),
            Place::Gpu(matrix) => matrix.download().map(Cow::Owned),
        }
    }

    /// Builds a matrix from single rows of others, which must all come from one loaded model.
    pub fn gather(rows: &[(&Self, usize)]) -> Result<Self> {
        const APART: &str = "the rows to gather are on different devices";
        let (first, _) = rows.first().context("there are no rows to gather")?;
        let Some(gpu) = first.on_gpu() else {
            let rows = rows
                .iter()
                .map(|&(matrix, row)| if let Place::Host(matrix) = &matrix.0 { Some(matrix.row(row)) } else { None });
            return Ok(
                Matrix::from_rows(first.width(), rows.collect::<Option<Vec<_>>>().context(APART)?.into_iter()).into()
            );
        };
        let rows: Option<Vec<_>> =
            rows.iter().map(|&(matrix, row)| Some((matrix.on_gpu().filter(|own| gpu.is_beside(*own))?, row))).collect();
        Ok(Self(Place::Gpu(gpu.gather(&rows.context(APART)?)?)))
    }
}
