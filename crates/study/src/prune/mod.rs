//! `kengine prune`: writes a checkpoint with fewer experts, and measures the joint cost of removing the others.

mod choice;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kengine_base::setting::{MODE, MODEL};
use kengine_base::{Reporter, Unit};
use kengine_engine::Pruned;
use kengine_host::{Discard, Probe, ProbeSet};
use kengine_store::names::PRUNING_FILE;
use kengine_store::plan::{Choice, Design, Mode, ModelPlan, Plan, PrunePlan, Ranking};
use kengine_store::{Destination, Guard, ModelRecord, RunFolder, RunRecord};
use serde::Serialize;

use crate::ablation::spell;
use crate::job::in_folder;
use crate::locate::fetch_companions;
use crate::measure::{Scored, Untouched, Walker};
use crate::probes::{self, OwnProbe};
use crate::score::{Figures, Tally};
use crate::sweep::StoredSweep;
use crate::{Cell, LoadedModel, Session};
use choice::Evidence;

/// The version of `pruning.json`.
const FORMAT_VERSION: u32 = 1;

/// A warning names this many cells.
const NAMED: usize = 20;

/// Two NLLs of one model may differ by this much, which leaves room for another version's rounding.
const NLL_TOLERANCE: f64 = 1e-5;

/// The contents of `pruning.json`.
#[derive(Serialize)]
struct Pruning<'a> {
    format_version: u32,
    model: ModelRecord,
    by: Option<Ranking>,
    seed: u64,
    sweep: &'a Option<Design>,
    removed: &'a [[usize; 2]],
    /// The old ids of each layer's experts, in their new order.
    kept: &'a BTreeMap<usize, Vec<usize>>,
    unobserved: &'a [[usize; 2]],
    corpus_sha256: &'a str,
    joint: &'a Figures,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    /// The ranking that chose the experts, or `None` if the user listed them.
    pub by: Option<Ranking>,
    /// The number of experts in each layer before pruning.
    pub experts_before: usize,
    pub experts: usize,
    pub weights_bytes_before: usize,
    pub weights_bytes: usize,
    /// The layer and the old id of each removed expert.
    pub removed: Vec<[usize; 2]>,
    /// The removed experts that the sweep's corpus says nothing about.
    pub unobserved: Vec<[usize; 2]>,
    /// The figures with all removed experts masked at once, on the sweep's corpus.
    #[serde(flatten)]
    pub joint: Figures,
}

pub fn prune(session: &Session, plan: &PrunePlan, destination: &Destination) -> Result<Summary> {
    let (guard, reporter) = (Guard::default(), session.reporter());
    let sweep = StoredSweep::open(&plan.sweep)?;
    guard.reads_run("sweep", &plan.sweep)?;
    let model = load_model(session, &guard, plan, &sweep)?;
    let info = model.info().clone();
    let fed = sweep.check_corpus(&info)?;
    let evidence = choice::evidence(&sweep.cells);
    let removed = choice::removed(&plan.choice, &guard, &evidence, &info, plan.seed)?;
    let is_kept = |layer, expert| removed.binary_search(&Cell { layer, expert, replacement: None }).is_err();
    let kept_in = |&layer: &usize| (layer, (0..info.experts).filter(|&expert| is_kept(layer, expert)).collect());
    let kept: BTreeMap<usize, Vec<usize>> = info.expert_layers.iter().map(kept_in).collect();
    let pruned = Pruned::new(model.checkpoint(), &kept)?;
    fetch_companions(&model.plan.name, reporter)?;
    model.protect(&guard)?;

    let options = vec![("mode", Mode::Mask.to_string()), ("cells", spell(&removed, usize::MAX))];
    let mask = [OwnProbe { name: "ablate", options }.load(session)?];
    let entries = [pruned.file_names(), vec![PRUNING_FILE.into()]].concat();
    let record = RunRecord { probes: probes::record(&mask)?, ..model.run_record(Plan::Prune(plan.clone())) };
    let is_exact = record.is_exact() && sweep.record.is_exact();

    in_folder(session, &guard, destination, &entries, record, |folder| {
        let unobserved = warn(&plan.choice, &removed, &evidence, reporter);
        reporter.task_begins("Measuring the removed experts together", Unit::Tokens, 0, fed);
        let joint = Figures::of(&measure(&model, &mask, &sweep, folder, reporter)?, plan.seed);
        reporter.task_ends();
        if is_exact {
            check_same_model(&sweep.record, &joint)?;
        }

        let pairs = |cells: &[Cell]| cells.iter().map(|cell| [cell.layer, cell.expert]).collect();
        let summary = Summary {
            out: folder.path().display().to_string(),
            by: if let Choice::Keep { by, .. } = plan.choice { Some(by) } else { None },
            experts_before: info.experts,
            experts: kept.values().next().map_or(0, Vec::len),
            weights_bytes_before: model.checkpoint().identity().weights_bytes,
            weights_bytes: pruned.write(folder.path(), session.cancel_token())?,
            removed: pairs(&removed),
            unobserved: pairs(&unobserved),
            joint,
        };
        let pruning = Pruning {
            format_version: FORMAT_VERSION,
            model: model.record(),
            by: summary.by,
            seed: plan.seed,
            sweep: &sweep.record.sweep,
            removed: &summary.removed,
            kept: &kept,
            unobserved: &summary.unobserved,
            corpus_sha256: &sweep.corpus_sha256,
            joint: &summary.joint,
        };
        folder.write_json(PRUNING_FILE, &pruning)?;
        Ok(summary)
    })
}

fn load_model(session: &Session, guard: &Guard, plan: &PrunePlan, sweep: &StoredSweep) -> Result<LoadedModel> {
    let swept = sweep.record.model.clone().unwrap_or_default();
    let model = if plan.names_model {
        session.load_guarded(&plan.model, guard)?
    } else {
        let name = swept.locator().with_context(|| format!("the record of {} is damaged", plan.sweep.display()))?;
        let model = session.load_guarded(&ModelPlan { name, ..plan.model.clone() }, guard);
        model.with_context(|| format!("cannot open the sweep's model ({MODEL} says where it is now)"))?
    };
    let name = &model.plan.name;
    ensure!(
        swept.is_same_model(&model.record()),
        "{name} is not the model that was swept: its config or its weights differ"
    );
    Ok(model)
}

fn measure(
    model: &LoadedModel,
    mask: &[Probe],
    sweep: &StoredSweep,
    folder: &RunFolder,
    reporter: &dyn Reporter,
) -> Result<Vec<Tally>> {
    let mut hooks = ProbeSet::start(mask, &model.view, |_| Box::new(Discard))?;
    let passes =
        (0..).zip(sweep.sequences()?).map(|(index, sequence)| Ok((sequence?.into_pass(index, Vec::new()), ())));
    let (untouched, mut tallies) = (Some(Untouched::new(folder.path(), model.kernel())?), Vec::new());
    let on_end = |_, (), tokens: Vec<Scored>| {
        tallies.push(Tally::of(&tokens));
        Ok(())
    };
    Walker { untouched, ..Walker::new(model, &mut hooks, reporter) }.run(passes, |_, scored, _| Ok(scored), on_end)?;
    hooks.finish().map(|()| tallies)
}

/// Fails if the untouched NLL differs from the sweep's. The fingerprint only samples the weights, but the NLL depends
/// on every weight that the corpus uses.
fn check_same_model(sweep: &RunRecord, joint: &Figures) -> Result<()> {
    if let Some((then, now)) = sweep.findings()["untouched_nll"].as_f64().zip(joint.untouched_nll) {
        ensure!(
            (then - now).abs() <= NLL_TOLERANCE,
            "this is not the model that was swept: its NLL on the corpus is {now}, and was {then}"
        );
    }
    Ok(())
}

/// Warns of gaps in the evidence. Returns the removed cells that no token chose, or whose effect a causal ranking
/// lacked.
fn warn(choice: &Choice, removed: &[Cell], evidence: &Evidence, reporter: &dyn Reporter) -> Vec<Cell> {
    let is_causal = matches!(choice, Choice::Keep { by, .. } if by.is_causal());
    if let Some(mode) = evidence.values().find_map(|row| row.mode).filter(|&mode| is_causal && mode != Mode::Mask) {
        reporter.note(&format!("warning: the sweep's mode is {mode}, but pruning acts as {MODE} mask does"));
    }
    let unobserved = evidence.values().filter(|row| row.proxies.routed == 0 || (is_causal && row.unobserved));
    let unobserved = unobserved.map(|row| (Cell { replacement: None, ..row.cell }, row.proxies.routed > 0));
    let (gone, kept): (Vec<_>, Vec<_>) = unobserved.partition(|(cell, _)| removed.binary_search(cell).is_ok());
    for (fate, cells) in [("removed", &gone), ("kept", &kept)] {
        for (is_used, reason) in
            [(false, "no token chose them"), (true, "only prompts chose them, which token scope cannot measure")]
        {
            let cells: Vec<Cell> = cells.iter().filter(|cell| cell.1 == is_used).map(|cell| cell.0).collect();
            if !cells.is_empty() {
                let (count, named) = (cells.len(), spell(&cells, NAMED));
                reporter.note(&format!("warning: {count} of the {fate} experts are unobserved, so their effect is unknown: {reason} ({named})"));
            }
        }
    }
    gone.into_iter().map(|(cell, _)| cell).collect()
}
