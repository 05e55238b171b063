//! Writes a sweep's files and its summary from its full ledgers. This step needs no model.

use anyhow::Result;
use kengine_corpus::{Corpus, Group};
use kengine_store::RunFolder;
use kengine_store::plan::Design;

use super::round::{Round, Size};
use super::sums::Ledgers;
use super::tables::Results;
use super::targets::Work;
use super::{CellFigures, Summary, Together, agreement, figures, stored, summary};

/// The summary lists this many cells.
const STRONGEST: usize = 10;

pub(super) struct Conclusion<'a> {
    pub design: &'a Design,
    pub work: &'a Work,
    /// The confirmed targets' indices in `work`, in the order of their ledger.
    pub confirmed: &'a [usize],
    pub ledgers: &'a Ledgers,
    pub sizes: &'a [Size],
    pub groups: &'a [Group],
}

impl Conclusion<'_> {
    pub fn write(self, folder: &RunFolder, corpus: &mut Corpus) -> Result<Summary> {
        let Self { design, work, confirmed, ledgers, sizes, groups } = self;
        let (main, cells, strongest) =
            (Round::main(&work.targets, design, ledgers), work.cells(design), work.select(confirmed));
        let results = Results { folder, design, ledgers, sizes, groups };
        let (mut map, together) = match design {
            Design { together: Some(_), .. } => (Vec::new(), Together::of(&results.write_sets(&main, &work.numbers)?)),
            Design { proxies_only: true, .. } => (results.write_cells(&cells, &[])?, None),
            _ => (results.write_cells(&cells, &[&main, &Round::confirming(&strongest.targets, ledgers)])?, None),
        };
        stored::write(folder, corpus, &map)?;
        let (confirmed, tokens) = (map.split_off(cells.len()), Size::total(sizes).scored);
        let has_effects = design.together.is_none() && !design.proxies_only;
        Ok(Summary {
            out: folder.path().display().to_string(),
            mode: (!design.proxies_only).then_some(design.mode),
            scope: (!design.proxies_only).then_some(design.scope),
            items: sizes.len(),
            tokens,
            untouched_nll: ledgers.nll.row(0)?.as_flattened().iter().sum::<f64>() / tokens as f64,
            resumed: folder.is_resumed(),
            cells: map.len(),
            unobserved: map.iter().filter(|row| row.unobserved).count(),
            strongest: summary::largest(map.iter().map(CellFigures::strength), STRONGEST)
                .into_iter()
                .map(|at| map[at])
                .collect(),
            confirmed,
            agreement: if has_effects { agreement::write_agreement(folder, &map)? } else { Vec::new() },
            together,
            map,
        })
    }
}

/// Returns the indices of the `count` targets with the largest KL, strongest first.
pub(super) fn strongest(round: &Round, count: usize) -> Result<Vec<usize>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let total_kl = |target: usize| {
        let effects = round.effects.row(target)?;
        let total =
            effects.iter().map(|effect| effect.kl).sum::<f64>() * figures::sampling_weight(&effects, round.scope);
        Ok(effects.iter().any(|effect| effect.rerun > 0.0).then_some(total))
    };
    let totals: Vec<_> = (0..round.targets.len()).map(total_kl).collect::<Result<_>>()?;
    Ok(summary::largest(totals.into_iter(), count))
}
