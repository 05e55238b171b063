//! The untouched model's logits, which an exact KL needs whole. They are large, so they wait in a file, or on
//! the GPU that computed them while it has room.

use std::path::Path;

use anyhow::{Context, Result};
use kengine_engine::{DeviceMatrix, Distribution, Kernel, Prediction};
use positioned_io::{RandomAccessFile, ReadAt, WriteAt};
use rayon::prelude::*;

use super::Change;
use crate::LoadedModel;

const FAILED: &str = "cannot keep the untouched model's logits in the output folder";

/// The untouched model's logits and predictions. Rows are numbered in the order in which they were pushed.
pub(crate) struct Untouched {
    file: RandomAccessFile,
    /// The first rows, each as a matrix on the GPU and a row of it. The file has the others.
    on_gpu: Vec<(DeviceMatrix, usize)>,
    /// The most bytes that stay on the GPU.
    gpu_budget: usize,
    predictions: Vec<Prediction>,
    kernel: Kernel,
}

impl Untouched {
    /// Keeps the logits in a temporary file in `folder`, because the system's temporary folder may be in memory.
    pub fn new(folder: &Path, model: &LoadedModel) -> Result<Self> {
        Ok(Self {
            file: tempfile::tempfile_in(folder).and_then(RandomAccessFile::try_new).context(FAILED)?,
            on_gpu: Vec::new(),
            gpu_budget: model.engine().spare_bytes().unwrap_or(0) / 4,
            predictions: Vec::new(),
            kernel: model.kernel(),
        })
    }

    /// Keeps no logits on the GPU, as is right when another model computes them, which could not compare them there.
    pub fn off_gpu(self) -> Self {
        Self { gpu_budget: 0, ..self }
    }

    pub fn clear(&mut self) {
        self.on_gpu.clear();
        self.predictions.clear();
    }

    pub fn predictions(&self) -> &[Prediction] {
        &self.predictions
    }

    pub fn push(&mut self, logits: &DeviceMatrix, golds: &[u32]) -> Result<()> {
        let (first, count, width) = (self.predictions.len(), logits.row_count(), logits.width());
        if logits.is_on_gpu() && (first + count) * width * size_of::<f32>() <= self.gpu_budget {
            self.on_gpu.extend((0..count).map(|row| (logits.clone(), row)));
        } else {
            logits.to_host()?.values().par_chunks(width).enumerate().try_for_each(|(index, logits)| {
                let bytes: Vec<_> = logits.iter().map(|logit| logit.to_le_bytes()).collect();
                (&self.file).write_all_at(offset(first + index, width), bytes.as_flattened()).context(FAILED)
            })?;
        }
        self.predictions.extend(logits.predictions(self.kernel, golds)?);
        Ok(())
    }

    pub fn logits(&self, row: usize, width: usize) -> Result<Vec<f32>> {
        if let Some((matrix, row)) = self.on_gpu.get(row) {
            return Ok(DeviceMatrix::gather(&[(matrix, *row)])?.to_host()?.values().to_vec());
        }
        let mut bytes = vec![[0; 4]; width];
        self.file.read_exact_at(offset(row, width), bytes.as_flattened_mut()).context(FAILED)?;
        Ok(bytes.into_iter().map(f32::from_le_bytes).collect())
    }

    /// Compares an altered model's `logits` with the untouched logits of the same tokens, which are in `rows`.
    pub fn compare(&self, rows: &[usize], logits: &DeviceMatrix) -> Result<Vec<(Prediction, Change)>> {
        let before: Vec<Prediction> = rows.iter().map(|&row| self.predictions[row]).collect();
        let after = logits.predictions(self.kernel, &Vec::from_iter(before.iter().map(|before| before.gold)))?;
        let beside = |&row: &usize| self.on_gpu.get(row).filter(|(kept, _)| kept.is_beside(logits));
        let kls = match rows.iter().map(|row| beside(row).map(|(kept, row)| (kept, *row))).collect::<Option<Vec<_>>>() {
            Some(kept) => DeviceMatrix::gather(&kept)?.divergences(&before, logits, &after)?,
            None => {
                let (kernel, logits) = (self.kernel, logits.to_host()?);
                let divergence = |(index, &row): (usize, &usize)| {
                    let kept = self.logits(row, logits.width())?;
                    let altered = Distribution { kernel, logits: logits.row(index), log_total: after[index].log_total };
                    Ok(Distribution { kernel, logits: &kept, log_total: before[index].log_total }.divergence(&altered))
                };
                rows.par_iter().enumerate().map(divergence).collect::<Result<_>>()?
            }
        };
        let change = |((before, after), kl): ((Prediction, Prediction), f64)| {
            (after, Change { delta_nll: after.nll - before.nll, kl, flips: (after.argmax != before.argmax).into() })
        };
        Ok(before.into_iter().zip(after).zip(kls).map(change).collect())
    }
}

fn offset(row: usize, width: usize) -> u64 {
    row as u64 * (width * size_of::<f32>()) as u64
}
