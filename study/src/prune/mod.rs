//! `kengine prune`: a smaller checkpoint, and the measured cost of all that it lacks.

mod choice;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kengine_engine::{Checkpoint, Pruned};
use kengine_host::{Discard, Limits, Probe, ProbeSet, Runtime};
use serde::Serialize;
use serde_json::{Value as Json, json};

pub use choice::{Choice, Ranking};

use crate::ablation::spell;
use crate::folder::RunFolder;
use crate::measure::{Scored, Untouched, Walker};
use crate::score::{Figures, Tally};
use crate::subject::Subject;
use crate::sweep::Stored;
use crate::{Cell, Destination, Format, Mode, ModelSettings, Reporter, Unit, probes};
use choice::Evidence;

pub(crate) const PRUNING_FILE: &str = "pruning.json";
const FORMAT_VERSION: u32 = 1;
/// A warning names this many cells.
const NAMED: usize = 20;
/// Room for another version's rounding.
const NLL_TOLERANCE: f64 = 1e-5;

#[derive(Clone, Debug)]
pub struct Plan {
    /// As it was typed, for the record.
    pub command: Vec<String>,
    pub sweep: PathBuf,
    pub model: ModelSettings,
    /// Otherwise the sweep's record says where the model is.
    pub names_model: bool,
    pub choice: Choice,
    pub seed: u64,
    pub out: PathBuf,
    pub force: bool,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    /// `None` for the user's own list.
    pub by: Option<Ranking>,
    /// In each layer.
    pub experts_before: usize,
    pub experts: usize,
    pub weights_bytes_before: usize,
    pub weights_bytes: usize,
    /// Layer and expert, by their old ids.
    pub removed: Vec<[usize; 2]>,
    /// Those removed that the sweep's corpus says nothing about.
    pub unobserved: Vec<[usize; 2]>,
    /// With all of them masked at once, on the sweep's corpus.
    #[serde(flatten)]
    pub joint: Figures,
}

pub fn prune(plan: &Plan, reporter: &dyn Reporter) -> Result<Summary> {
    let sweep = Stored::open(&plan.sweep)?;
    let mut subject = open_model(plan, &sweep, reporter)?;
    let info = subject.info().clone();
    let fed = sweep.check_corpus(&info)?;
    let evidence = choice::evidence(&sweep.cells);
    let removed = plan.choice.removed(&evidence, &info, plan.seed)?;
    let is_kept = |layer, expert| removed.binary_search(&Cell { layer, expert, replacement: None }).is_err();
    let kept_in = |&layer: &usize| (layer, (0..info.experts).filter(|&expert| is_kept(layer, expert)).collect());
    let kept: BTreeMap<usize, Vec<usize>> = info.expert_layers.iter().map(kept_in).collect();
    let checkpoint = Checkpoint::open(&subject.path)?;
    let pruned = Pruned::new(&checkpoint, &kept)?;

    for (role, folder) in [("model", &subject.path), ("sweep", &plan.sweep)] {
        let is_same = plan.out.canonicalize().is_ok_and(|out| folder.canonicalize().is_ok_and(|folder| folder == out));
        ensure!(!is_same, "--out {} is the folder of the {role}: choose another", plan.out.display());
    }
    let mut mask = probes::load_built_in(&Runtime::new(Limits::LIFTED)?, "ablate")?;
    mask.set("mode", &Mode::Mask.to_string())?;
    mask.set("cells", &spell(&removed, usize::MAX))?;
    let mask = [mask];
    let destination =
        Destination { out: Some(plan.out.clone()), force: plan.force, format: Format::Parquet, inputs: Vec::new() };
    let entries = [pruned.file_names(), vec![PRUNING_FILE.into()]].concat();
    let facts = [json!({"command": plan.command}), subject.record(), json!({"probes": probes::record(&mask)?})];

    RunFolder::create(&destination, "prune", &entries, &facts)?.conclude(|folder| {
        let unobserved = warn(&plan.choice, &removed, &evidence, reporter);
        reporter.task_begins("Measuring the removed experts together", Unit::Work, 0, fed);
        let joint = Figures::of(&measure(&mut subject, &mask, &sweep, folder, reporter)?, plan.seed);
        reporter.task_ends();
        check_same_model(&sweep.record, &facts[1], &joint)?;

        let pairs = |cells: &[Cell]| cells.iter().map(|cell| [cell.layer, cell.expert]).collect();
        let summary = Summary {
            out: folder.path().display().to_string(),
            by: if let Choice::Keep { by, .. } = plan.choice { Some(by) } else { None },
            experts_before: info.experts,
            experts: kept.values().next().map_or(0, Vec::len),
            weights_bytes_before: subject.identity.weights_bytes,
            weights_bytes: pruned.write(folder.path())?,
            removed: pairs(&removed),
            unobserved: pairs(&unobserved),
            joint,
        };
        let pruning = json!({
            "format_version": FORMAT_VERSION,
            "model": facts[1]["model"],
            "by": summary.by,
            "seed": plan.seed,
            "sweep": sweep.record["sweep"],
            "removed": summary.removed,
            "kept": kept,
            "unobserved": summary.unobserved,
            "corpus_sha256": sweep.corpus_sha256,
            "joint": summary.joint,
        });
        folder.write_json(PRUNING_FILE, &pruning).map(|()| summary)
    })
}

fn open_model(plan: &Plan, sweep: &Stored, reporter: &dyn Reporter) -> Result<Subject> {
    let subject = if plan.names_model {
        Subject::open(&plan.model, reporter)?
    } else {
        let settings = ModelSettings { name: sweep.model.locator(), ..plan.model.clone() };
        Subject::open(&settings, reporter).context("cannot open the sweep's model (--model says where it is now)")?
    };
    ensure!(
        sweep.model.is_of(&subject),
        "{} is not the model that was swept: its config or its weights differ",
        subject.settings.name
    );
    Ok(subject)
}

fn measure(
    subject: &mut Subject,
    mask: &[Probe],
    sweep: &Stored,
    folder: &RunFolder,
    reporter: &dyn Reporter,
) -> Result<Vec<Tally>> {
    let mut hooks = ProbeSet::start(mask, &subject.view, |_| Box::new(Discard))?;
    let passes =
        (0..).zip(sweep.sequences()?).map(|(index, sequence)| Ok((sequence?.into_pass(index, Vec::new()), ())));
    let (untouched, mut tallies) = (Some(Untouched::new(folder.path())?), Vec::new());
    let on_end = |_, (), tokens: Vec<Scored>| {
        tallies.push(Tally::of(&tokens));
        Ok(())
    };
    Walker { subject, hooks: &mut hooks, untouched, feeds_last: false, reporter }.run(
        passes,
        |_, scored, _| Ok(scored),
        on_end,
    )?;
    hooks.finish().map(|()| tallies)
}

/// The fingerprint only samples the weights, but the untouched NLL depends on all that the corpus uses.
fn check_same_model(sweep: &Json, ours: &Json, joint: &Figures) -> Result<()> {
    let is_exact = [sweep, ours].iter().all(|record| record["device"] == "cpu" && record["precision"] == "f32");
    if let Some((then, now)) = sweep["summary"]["untouched_nll"].as_f64().zip(joint.untouched_nll).filter(|_| is_exact)
    {
        ensure!(
            (then - now).abs() <= NLL_TOLERANCE,
            "this is not the model that was swept: its NLL on the corpus is {now}, and was {then}"
        );
    }
    Ok(())
}

/// Returns the removed cells that no token chose, or whose effect a causal ranking lacked.
fn warn(choice: &Choice, removed: &[Cell], evidence: &Evidence, reporter: &dyn Reporter) -> Vec<Cell> {
    let is_causal = matches!(choice, Choice::Keep { by, .. } if by.is_causal());
    if let Some(mode) = evidence.values().find_map(|row| row.mode).filter(|&mode| is_causal && mode != Mode::Mask) {
        reporter.note(&format!("warning: the sweep's mode is {mode}, but pruning acts as --mode mask does"));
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
