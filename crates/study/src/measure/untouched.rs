//! The untouched model's logits, which an exact KL needs whole. They are large, so they wait in a file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use kengine_engine::{Distribution, Kernel, Matrix};
use rayon::prelude::*;

use super::{Change, Prediction};

const FAILED: &str = "cannot keep the untouched model's logits in the output folder";

/// The untouched model's logits and predictions. Rows are numbered in the order in which they were pushed.
pub(crate) struct Untouched {
    file: Mutex<File>,
    predictions: Vec<Prediction>,
    kernel: Kernel,
}

impl Untouched {
    /// Keeps the logits in a temporary file in `folder`, because the system's temporary folder may be in memory.
    pub fn new(folder: &Path, kernel: Kernel) -> Result<Self> {
        Ok(Self { file: Mutex::new(tempfile::tempfile_in(folder).context(FAILED)?), predictions: Vec::new(), kernel })
    }

    pub fn clear(&mut self) {
        self.predictions.clear();
    }

    pub fn predictions(&self) -> &[Prediction] {
        &self.predictions
    }

    pub fn push(&mut self, logits: &Matrix, gold: impl Fn(usize) -> u32 + Sync) -> Result<()> {
        let keep = |index: usize| {
            let logits = logits.row(index);
            let bytes: Vec<_> = logits.iter().map(|logit| logit.to_le_bytes()).collect();
            self.at(self.predictions.len() + index, logits.len(), |file| file.write_all(bytes.as_flattened()))?;
            Ok(Prediction::new(self.kernel, logits, gold(index)))
        };
        let added: Vec<_> = (0..logits.row_count()).into_par_iter().map(keep).collect::<Result<_>>()?;
        self.predictions.extend(added);
        Ok(())
    }

    pub fn logits(&self, row: usize, width: usize) -> Result<Vec<f32>> {
        let mut bytes = vec![[0; 4]; width];
        self.at(row, width, |file| file.read_exact(bytes.as_flattened_mut()))?;
        Ok(bytes.into_iter().map(f32::from_le_bytes).collect())
    }

    /// Compares an altered model's `logits` with the untouched logits of the same token, which are in `row`.
    pub fn compare(&self, row: usize, logits: &[f32]) -> Result<(Prediction, Change)> {
        let kept = self.logits(row, logits.len())?;
        let before = &self.predictions[row];
        let after = Prediction::new(self.kernel, logits, before.gold);
        let kl = Distribution { kernel: self.kernel, logits: &kept, log_total: before.log_total }
            .divergence(&Distribution { kernel: self.kernel, logits, log_total: after.log_total });
        Ok((after, Change { delta_nll: after.nll - before.nll, kl, flips: (after.argmax != before.argmax).into() }))
    }

    fn at(&self, row: usize, width: usize, work: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let offset = row as u64 * (width * size_of::<f32>()) as u64;
        file.seek(SeekFrom::Start(offset)).and_then(|_| work(&mut file)).context(FAILED)
    }
}
