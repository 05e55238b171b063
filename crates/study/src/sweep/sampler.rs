//! A simple random sample of each target's changed tokens, which are numbered through the whole corpus.

use std::ops::Range;

use anyhow::Result;

use super::sums::Numbers;
use super::targets::Target;
use crate::statistics::{Draws, Use};

pub(super) struct Sampler {
    seed: u64,
    most: usize,
    /// The number of tokens that each target changes. `passed` counts those in the items that have been passed over.
    totals: Vec<usize>,
    passed: Vec<usize>,
}

fn total(counts: Vec<[f64; 1]>) -> usize {
    counts.into_iter().map(|[count]| count as usize).sum()
}

impl Sampler {
    pub fn new(survey: &Numbers, targets: usize, most: usize, seed: u64) -> Result<Self> {
        let totals = (0..targets).map(|target| survey.row(target).map(total)).collect::<Result<_>>()?;
        Ok(Self { seed, most, totals, passed: vec![0; targets] })
    }

    /// Returns a function that says, for each of the target's next changed tokens in turn, whether it is in the sample.
    pub fn includes(&self, index: usize, target: &Target) -> impl FnMut() -> bool + use<> {
        // The draws are keyed by cell, so that a cell's sample does not depend on which other cells are swept.
        let key = [target.0[0].layer, target.0[0].expert];
        let is_whole = self.most >= self.totals[index];
        let sample = (!is_whole).then(|| Draws::new(self.seed, Use::Tokens, key).subset(self.most, self.totals[index]));
        let mut numbers = self.passed[index]..;
        move || sample.as_ref().zip(numbers.next()).is_none_or(|(sample, number)| sample.contains(&number))
    }

    pub fn pass_over(&mut self, survey: &Numbers, items: &Range<usize>) -> Result<()> {
        for (target, passed) in self.passed.iter_mut().enumerate() {
            *passed += total(survey.take(target, items.clone())?);
        }
        Ok(())
    }
}
