//! Makes the whole sweep of its shards.

use anyhow::Result;
use kengine_corpus::Corpus;
use kengine_store::plan::SweepPlan;
use kengine_store::{RunFolder, StoredRun};

use super::cost::Costs;
use super::ledger::Items;
use super::probes::SweepProbes;
use super::round::{Round, Size};
use super::runner::Runner;
use super::sums::Ledgers;
use super::tables::Results;
use super::{Summary, shards};
use crate::{LoadedModel, Session};

/// Whether the merge itself must run the model.
pub(crate) fn needs_model(SweepPlan { design, .. }: &SweepPlan) -> bool {
    design.is_estimate() && design.confirm > 0
}

/// `model` must be there if [`needs_model`] says so.
pub(crate) fn merge(
    session: &Session,
    parts: &[StoredRun],
    plan: &SweepPlan,
    model: Option<&LoadedModel>,
    corpus: &mut Corpus,
    folder: &RunFolder,
) -> Result<Summary> {
    let design = &plan.design;
    design.check()?;
    let (sizes, groups) = (&Size::of_each(corpus)?, &corpus.groups_by(&plan.by)?);
    let ledgers = &Ledgers::temporary(folder.path(), Items::all(sizes.len()))?;
    let (work, checks) = shards::gather(parts, design, sizes, ledgers)?;
    if let Some(model) = model {
        work.targets.iter().try_for_each(|target| target.check(model.info()))?;
        let (probes, cells) = (&SweepProbes::load(session, design, &work.targets)?, &work.cells(design));
        let (scratch, reporter) = (folder.path(), session.reporter());
        let costs = &Costs::new(&model.checkpoint().description(), Size::total(sizes))?;
        let runner = Runner { model, sizes, design, costs, cells, probes, ledgers, scratch, reporter };
        runner.run(&Round::confirming(&work.select(&checks.rows()).targets, ledgers), 0.0, corpus)?;
    }
    Results { folder, design, ledgers, sizes, groups }.conclude(&work, &checks, corpus)
}
