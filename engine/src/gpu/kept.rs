//! Saved states and logits that stay on the device after their batch.

use std::any::Any;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::queue::{Queue, Tensor};
use super::records::{Figures, Operation};
use super::steps::Step;
use crate::device_matrix::GpuMatrix;
use crate::{Matrix, Prediction};

pub(super) struct Kept {
    pub queue: Arc<Queue>,
    pub tensor: Tensor,
}

impl Queue {
    pub fn matrix(&self, tensor: &Tensor) -> Result<Matrix> {
        let mut matrix = Matrix::unfilled(tensor.rows, tensor.width);
        self.download(tensor, matrix.values_mut()).map(|()| matrix)
    }

    /// Returns a matrix's tensor, if it is in this queue's memory.
    pub fn tensor_of<'a>(self: &Arc<Self>, matrix: &'a dyn GpuMatrix) -> Result<&'a Tensor> {
        let kept = (matrix as &dyn Any).downcast_ref::<Kept>().filter(|kept| Arc::ptr_eq(self, &kept.queue));
        Ok(&kept.context("the values belong to another loaded model")?.tensor)
    }

    /// Runs a step that gives one record for each row of `like`, and downloads them.
    pub fn reduce<T: bytemuck::Pod>(&self, like: &Tensor, step: Step) -> Result<Vec<T>> {
        self.records(&self.run(like.rows, size_of::<T>() / size_of::<f32>(), [step])?)
    }
}

impl GpuMatrix for Kept {
    fn shape(&self) -> [usize; 2] {
        [self.tensor.rows, self.tensor.width]
    }

    fn download(&self) -> Result<Matrix> {
        self.queue.matrix(&self.tensor)
    }

    fn is_beside(&self, other: &dyn GpuMatrix) -> bool {
        self.queue.tensor_of(other).is_ok()
    }

    fn gather(&self, rows: &[(&dyn GpuMatrix, usize)]) -> Result<Arc<dyn GpuMatrix>> {
        let rows: Vec<_> =
            rows.iter().map(|&(matrix, row)| Ok((self.queue.tensor_of(matrix)?, row))).collect::<Result<_>>()?;
        Ok(Arc::new(Self { queue: self.queue.clone(), tensor: self.queue.gather(&rows, self.tensor.width)? }))
    }

    fn predictions(&self, golds: &[u32]) -> Result<Vec<Prediction>> {
        let table = self.queue.upload(golds)?;
        let figures = self.queue.reduce(&self.tensor, Step::new(Operation::Predict, [&self.tensor, &table]))?;
        let prediction = |(Figures { total, argmax, largest, gold: logit, rival }, &gold): (Figures, &u32)| {
            Prediction::from_figures(gold, [logit, rival], argmax, f64::from(largest) + libm::log(total))
        };
        Ok(figures.into_iter().zip(golds).map(prediction).collect())
    }

    fn leads(&self, log_totals: &[f64], others: &dyn GpuMatrix) -> Result<Vec<f64>> {
        let (others, table) = (self.queue.tensor_of(others)?, self.queue.upload(log_totals)?);
        self.queue.reduce(&self.tensor, Step::new(Operation::Lead, [&self.tensor, others, &table]))
    }
}
