//! `kengine prune`: a smaller checkpoint, and the measured cost of all that it lacks.

mod choice;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kengine_engine::{Checkpoint, Pruned};
use kengine_host::{Discard, Limits, Probe, ProbeSet, Runtime};
use serde::Serialize;
use serde_json::json;

pub use choice::{Choice, Ranking};

use crate::ablation::spell;
use crate::folder::RunFolder;
use crate::measure::{Scored, Untouched, Walker};
use crate::score::{Figures, Tally};
use crate::subject::Subject;
use crate::sweep::Stored;
use crate::{Cell, Destination, Format, Mode, ModelSettings, Reporter, Unit, probes};
use choice::Evidence;

const PRUNING_FILE: &str = "pruning.json";
const FORMAT_VERSION: u32 = 1;
/// A warning names this many cells.
const NAMED: usize = 20;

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
    let evidence: Evidence = sweep.cells.iter().map(|row| ((row.cell.layer, row.cell.expert), *row)).collect();
    let removed = plan.choice.removed(&evidence, &info, plan.seed)?;
    let is_kept = |layer, expert| removed.binary_search(&Cell { layer, expert, replacement: None }).is_err();
    let kept_in = |&layer: &usize| (layer, (0..info.experts).filter(|&expert| is_kept(layer, expert)).collect());
    let kept: BTreeMap<usize, Vec<usize>> = info.expert_layers.iter().map(kept_in).collect();
    let checkpoint = Checkpoint::open(&subject.folder)?;
    let pruned = Pruned::new(&checkpoint, &kept)?;

    for (role, folder) in [("model", &subject.folder), ("sweep", &plan.sweep)] {
        let is_same = plan.out.canonicalize().is_ok_and(|out| folder.canonicalize().is_ok_and(|folder| folder == out));
        ensure!(!is_same, "--out {} is the folder of the {role}: choose another", plan.out.display());
    }
    let mut mask = probes::load_built_in(&Runtime::new(Limits::LIFTED)?, "ablate")?;
    mask.set("mode", &Mode::Mask.to_string())?;
    mask.set("cells", &spell(&removed, usize::MAX))?;
    let mask = [mask];
    let destination = Destination { out: Some(plan.out.clone()), force: plan.force, format: Format::Parquet };
    let entries = [pruned.file_names(), vec![PRUNING_FILE.into()]].concat();
    let facts = [json!({"command": plan.command}), subject.record(), json!({"probes": probes::record(&mask)?})];

    RunFolder::create(&destination, "prune", &entries, &facts)?.conclude(|folder| {
        let is_unobserved = |cell: &Cell| evidence.get(&(cell.layer, cell.expert)).is_some_and(|row| row.unobserved);
        let unobserved: Vec<Cell> = removed.iter().copied().filter(is_unobserved).collect();
        warn(&unobserved, evidence.values().filter(|row| row.unobserved).count(), reporter);
        reporter.task_begins("Measuring the removed experts together", Unit::Work, 0, fed);
        let joint = Figures::of(&measure(&mut subject, &mask, &sweep, folder, reporter)?, plan.seed);
        reporter.task_ends();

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
            "removed": summary.removed,
            "kept": kept,
            "unobserved": summary.unobserved,
            "corpus_sha256": sweep.corpus_sha256,
            "joint": summary.joint,
        });
        let written = folder.file(PRUNING_FILE)?.write_all(format!("{pruning}\n").as_bytes());
        written.with_context(|| format!("cannot write {PRUNING_FILE}")).map(|()| summary)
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

fn warn(removed: &[Cell], in_all: usize, reporter: &dyn Reporter) {
    if !removed.is_empty() {
        reporter.note(&format!(
            "warning: {} of the removed experts are unobserved ({}). No token of the corpus reached them, \
             so what they do on other text is unknown",
            removed.len(),
            spell(removed, NAMED)
        ));
    }
    if in_all > removed.len() {
        reporter
            .note(&format!("warning: {} of the kept experts are unobserved, and so unranked", in_all - removed.len()));
    }
}
