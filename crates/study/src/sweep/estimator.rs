//! The gradient method's walk over the corpus, which estimates every cell at once.

use std::ops::Range;

use anyhow::Result;
use kengine_base::Silent;
use kengine_corpus::Corpus;
use kengine_host::{Discard, Pass, ProbeSet};

use super::progress::Progress;
use super::round::{Size, take_passes};
use super::runner::Runner;
use super::sums::{Effect, Usage};
use crate::gradients::{self, Terms};
use crate::measure::Walker;

impl Effect {
    /// The estimate for an item in which the ablation changes no token.
    fn unchanged() -> Self {
        Self { flips: f64::NAN, noise_kl: f64::NAN, ..Self::default() }
    }

    /// Half the square of `g · d` estimates the KL, both for drawn tokens and for the text's own, so all are averaged.
    /// The KL is also the expected second-order change in NLL.
    fn estimated(terms: &Terms, draws: usize) -> Self {
        let (drawn, losses) = (if draws > 0 { terms.draw_squares * draws as f64 } else { 0.0 }, (1 + draws) as f64);
        let kl = (terms.nll_squares + drawn) / (2.0 * losses);
        Self {
            changed: terms.changed,
            delta_nll: terms.nll + kl,
            kl,
            peak_position: terms.peak_position,
            peak_kl: terms.peak_squares / (2.0 * losses),
            ..Self::unchanged()
        }
    }
}

impl Runner<'_> {
    /// Fills in the estimates and the statistics that the ledgers lack. `cost` is that of all of them, and `later` that
    /// of the rounds after this one, in plain runs.
    pub fn estimate(&self, cost: f64, later: f64, corpus: &mut Corpus) -> Result<()> {
        let own = &self.ledgers.items.own;
        let fed = |items: &Range<usize>| Size::total(&self.sizes[items.clone()]).fed as f64;
        let groups = gradients::groups(own.clone(), |item| self.sizes[item].fed, &self.model.plan);
        let are_due: Vec<bool> = groups.iter().map(|group| self.lacks_estimates(group)).collect::<Result<_>>()?;
        let mut progress = Progress::new(self.reporter, later * fed(own));
        for (group, _) in groups.iter().zip(&are_due).filter(|(_, is_due)| **is_due) {
            progress.expect(cost * fed(group), 0.0);
        }
        progress.begin("Estimating", cost * fed(own));
        let mut items = corpus.items()?.skip(own.start);
        for (group, is_due) in groups.iter().zip(are_due) {
            let passes = take_passes(&mut items, group)?;
            if is_due {
                self.estimate_group(group, passes)?;
                progress.ran_baseline(cost * fed(group));
                progress.end_group();
            }
        }
        self.reporter.task_ends();
        Ok(())
    }

    fn lacks_estimates(&self, group: &Range<usize>) -> Result<bool> {
        let lacks_statistics = !self.ledgers.has_statistics(self.cells.len(), group)?;
        (0..self.cells.len())
            .try_fold(lacks_statistics, |lacks, row| Ok(lacks || !self.ledgers.effects.has(row, group)?))
    }

    fn estimate_group(&self, group: &Range<usize>, passes: Vec<Pass>) -> Result<()> {
        let (probes, usage, terms) = (&self.probes.readers, Usage::tap(), gradients::tap());
        let mut hooks = ProbeSet::start(probes, &self.model.view, |_| usage.around(terms.around(Box::new(Discard))))?;
        let mut nlls = Vec::new();
        let on_end = |_, (), own: Vec<f64>| {
            nlls.push([own.into_iter().sum()]);
            Ok(())
        };
        let walker = Walker { seed: self.design.seed, ..Walker::new(self.model, &mut hooks, &Silent) };
        walker.run(passes.into_iter().map(|pass| Ok((pass, ()))), |scored| scored.prediction.nll, on_end)?;
        hooks.finish()?;

        let terms = terms.state();
        for (row, cell) in self.cells.iter().enumerate() {
            let of_item = |item| match terms.get(&[item, cell.layer, cell.expert]) {
                Some(terms) => Effect::estimated(terms, self.design.draws),
                None => Effect::unchanged(),
            };
            self.ledgers.effects.write(row, group.start, &group.clone().map(of_item).collect::<Vec<_>>())?;
        }
        self.ledgers.write_statistics(self.cells, &usage.state(), group.start, &nlls)
    }
}
