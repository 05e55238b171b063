//! Writes a sweep's files and its summary from its full ledgers. This step needs no model.

use anyhow::Result;
use kengine_corpus::Corpus;

use super::checks::Checks;
use super::round::{Round, Size};
use super::tables::Results;
use super::targets::Work;
use super::{Accuracy, CellFigures, Summary, Together, agreement, stored, summary, super_experts};

/// The summary lists this many cells.
const STRONGEST: usize = 10;

impl Results<'_> {
    pub fn conclude(self, work: &Work, checks: &Checks, corpus: &mut Corpus) -> Result<Summary> {
        let Self { folder, design, ledgers, sizes, groups } = self;
        let (main, cells, checked) = (Round::main(&work.targets, design, ledgers), work.cells(design), checks.rows());
        let checked_targets = work.select(&checked).targets;
        let confirming = Round::confirming(&checked_targets, ledgers);
        let (mut map, mut together) = (Vec::new(), None);
        if design.together.is_some() {
            together = Together::of(&self.write_sets(&main, &work.places)?, &work.places, groups);
        } else if design.proxies_only {
            map = self.write_cells(&cells, &[])?;
        } else {
            map = self.write_cells(&cells, &[&main, &confirming])?;
        }
        stored::write(folder, corpus, &map)?;

        let measured = map.split_off(cells.len());
        let [audited, confirmed]: [Vec<CellFigures>; 2] = [&checks.audited, &checks.confirmed].map(|targets| {
            targets
                .iter()
                .filter_map(|target| checked.iter().position(|own| own == target))
                .map(|row| measured[row])
                .collect()
        });
        let samples = [("audited", &audited), ("confirmed", &confirmed)].into_iter().filter(|_| design.is_estimate());
        let accuracy = samples.filter_map(|(sample, measured)| Accuracy::of(sample, measured, &map)).collect();
        let (has_effects, own) = (design.has_map_of_effects(), &sizes[ledgers.items.own.clone()]);
        let (tokens, strongest) =
            (Size::total(own).scored, summary::largest(map.iter().map(CellFigures::strength), STRONGEST));
        Ok(Summary {
            out: folder.path().display().to_string(),
            mode: (!design.proxies_only).then_some(design.mode),
            scope: (!design.proxies_only).then_some(design.scope),
            method: (!design.proxies_only).then_some(design.method),
            items: own.len(),
            tokens,
            untouched_nll: ledgers.nll.row(0)?.as_flattened().iter().sum::<f64>() / tokens as f64,
            resumed: folder.is_resumed(),
            cells: map.len(),
            unobserved: map.iter().filter(|row| row.unobserved).count(),
            strongest: strongest.into_iter().map(|at| map[at]).collect(),
            confirmed,
            audited,
            accuracy,
            unchecked_super_experts: super_experts::unchecked(&map, &measured),
            contrasts: if has_effects && !groups.is_empty() {
                self.write_contrasts(&main, &confirming)?
            } else {
                Vec::new()
            },
            agreement: if has_effects { agreement::write_agreement(folder, &map)? } else { Vec::new() },
            together,
            map,
        })
    }
}
