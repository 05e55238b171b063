//! Rows through the final norm and the head.

use anyhow::{Result, ensure};
use kengine_engine::{Distribution, Matrix, argmax, top};

use super::MAX_VALUES;
use crate::bindings::types::Ranked;
use crate::state::State;

/// The logits of this many rows are held at once.
const ROWS_AT_ONCE: usize = 64;

impl State {
    fn each_logits(&self, rows: &[f32], returned: usize, mut take: impl FnMut(&[f32])) -> Result<()> {
        let model = self.model()?;
        let (count, width) = (rows.len(), model.info.hidden_size);
        ensure!(
            count.is_multiple_of(width),
            "it sent {count} values to the head, which is no whole number of rows of {width}"
        );
        ensure!(count / width * returned <= MAX_VALUES, "it asked the head for more than {MAX_VALUES} values at once");
        for part in rows.chunks(ROWS_AT_ONCE * width) {
            self.deadline.check()?;
            let logits = model.lens.logits(&Matrix::from_rows(width, part.chunks_exact(width)))?;
            ensure!(logits.first_non_finite_row().is_none(), "a row that it sent to the head gives NaN or infinity");
            logits.rows().for_each(&mut take);
        }
        Ok(())
    }

    pub(super) fn lens_logits(&self, rows: &[f32]) -> Result<Vec<f32>> {
        let mut all = Vec::new();
        self.each_logits(rows, self.model()?.info.vocab_size, |logits| all.extend_from_slice(logits)).map(|()| all)
    }

    pub(super) fn likeliest(&self, rows: &[f32], best: usize) -> Result<Vec<Vec<Ranked>>> {
        let (mut all, kernel) = (Vec::new(), self.model()?.lens.kernel());
        let rank = |logits: &[f32]| {
            let distribution = Distribution::new(kernel, logits, argmax(logits));
            let ranked = |(_, index)| Ranked { index, value: -distribution.nll(index) as f32 };
            all.push(top(logits, best).into_iter().map(ranked).collect());
        };
        self.each_logits(rows, 2 * best.min(self.model()?.info.vocab_size), rank).map(|()| all)
    }
}
