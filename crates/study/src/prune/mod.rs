//! `kengine prune`: writes a checkpoint with fewer experts, and measures the joint cost of removing the others.

mod choice;
mod rounds;
mod warnings;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::{BY, HELD_OUT, KEEP, MODEL, OUT, ROUNDS};
use kengine_base::{Unit, counted};
use kengine_corpus::{Item, OpenInput, Purpose};
use kengine_engine::files::gguf_part_names;
use kengine_engine::{ModelInfo, Pruned};
use kengine_host::{Discard, Pass, ProbeSet};
use kengine_store::names::{PROGRESS_FOLDER, PRUNING_FILE};
use kengine_store::plan::{Choice, Design, ModelPlan, Plan, PrunePlan, Ranking};
use kengine_store::{Destination, Guard, ModelRecord, OutputFile, RunFolder, RunRecord};
use serde::Serialize;
use serde_json::json;

use crate::ablation::masking_probe;
use crate::job::{fingerprint, in_folder};
use crate::locate::fetch_companions;
use crate::measure::{Scored, Untouched, Walker};
use crate::score::{Figures, Tally};
use crate::sweep::StoredSweep;
use crate::{Cell, LoadedModel, Session, gradients, probes};
use rounds::Rounds;
use warnings::Warnings;

/// The version of `pruning.json`.
const FORMAT_VERSION: u32 = 1;

/// The run folder of a pruned GGUF file lies beside it, with this added to the name.
const RUN_EXTENSION: &str = "run";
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
    /// Whether `joint` is of held-out text, and not of the sweep's corpus.
    held_out: bool,
    rounds: usize,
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
    pub rounds: usize,
    /// Whether the checkpoint's multi-token prediction layers were `kept` or `dropped`, if it has any.
    pub prediction_layers: Option<&'static str>,
    /// Whether the figures are of held-out text, and not of the sweep's corpus.
    pub held_out: bool,
    /// The gaps in the evidence that the choice of experts rests on.
    pub warnings: Vec<String>,
    /// The figures with all removed experts masked at once.
    #[serde(flatten)]
    pub joint: Figures,
}

pub fn prune(session: &Session, plan: &PrunePlan, destination: &Destination) -> Result<Summary> {
    let (guard, reporter, rounds) = (Guard::default(), session.reporter(), plan.rounds.unwrap_or(1));
    ensure!(rounds > 0, "{ROUNDS} must be 1 or more");
    if rounds > 1 {
        ensure!(matches!(plan.choice, Choice::Keep { by: Ranking::Kl, .. }), "{ROUNDS} needs {KEEP} and {BY} kl");
        gradients::check(&plan.model).context(ROUNDS)?;
    }
    let sweep = StoredSweep::open(&plan.sweep)?;
    guard.reads_run("sweep", &plan.sweep)?;
    let held_out = plan.held_out.as_ref().map(|input| OpenInput::open(input, &guard)).transpose().context(HELD_OUT)?;
    let model = load_model(session, &guard, plan, &sweep)?;
    let (info, evidence) = (model.info(), choice::evidence(&sweep.cells));
    let fed = sweep.check_corpus(info)?;
    let read = |input: OpenInput| input.read(&model.encoder(), Purpose::Score, &mut []);
    let mut held_out = held_out.map(read).transpose().context(HELD_OUT)?;

    // Later rounds may choose other experts, which changes neither what can be refused nor the files' names.
    let at_once = choice::removed(&plan.choice, &guard, &evidence, info, plan.seed)?;
    let (kept, keep) = (kept_without(&at_once, info), info.experts - at_once.len() / info.expert_layers.len().max(1));
    fetch_companions(&model.plan.name, reporter)?;
    model.protect(&guard)?;
    let (mut entries, mut file, mut destination) = (vec![PRUNING_FILE.to_owned()], None, destination.clone());
    let named_file =
        destination.out.clone().filter(|out| out.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf")));
    match (Pruned::new(model.checkpoint(), &kept)?, &named_file) {
        (Pruned::Folder(pruned), None) => entries.splice(..0, pruned.file_names()).for_each(drop),
        (Pruned::Gguf(_), Some(path)) => {
            let is_part = gguf_part_names(&path.to_string_lossy()).len() > 1;
            ensure!(!is_part, "prune writes one file, but {} is named as a part of several", path.display());
            file = Some(OutputFile::claim_new(&guard, "pruned model", path, destination.force)?);
            destination.out = Some(path.with_added_extension(RUN_EXTENSION));
        }
        (Pruned::Folder(_), Some(_)) => bail!("prune does not convert: give {OUT} a folder, or sweep the GGUF file"),
        (Pruned::Gguf(_), None) => bail!("the model is GGUF, so give {OUT} a file whose name ends in .gguf"),
    }

    let schedule = &rounds::schedule(info, keep, rounds);
    let mut record = RunRecord {
        corpus_sha256: Some(sweep.corpus_sha256.clone()),
        input_warnings: held_out.iter().flat_map(|corpus| corpus.warnings()).collect(),
        ..model.run_record(Plan::Prune(plan.clone()))
    };
    let is_exact = record.is_exact() && sweep.record.is_exact();
    let (first, probe) = if schedule.len() > 1 {
        let first = Choice::Keep { count: schedule[0], by: Ranking::Kl };
        (choice::removed(&first, &guard, &evidence, info, plan.seed)?, rounds::probe(session, &sweep)?)
    } else {
        (at_once.clone(), masking_probe(session, &at_once)?)
    };
    record.probes = probes::record(std::slice::from_ref(&probe))?;
    let fingerprint = (schedule.len() > 1).then(|| fingerprint(&record, &model, json!([first, schedule, plan.seed])));
    record.fingerprint.clone_from(&fingerprint);
    entries.extend(fingerprint.iter().map(|_| PROGRESS_FOLDER.to_owned()));

    in_folder(session, &guard, &destination, &entries, record, |folder| {
        let mut warnings = Warnings::new(reporter);
        if let Some(corpus) = &mut held_out {
            corpus.report_notes(reporter);
            warnings.of_overlap(corpus, &sweep)?;
        }
        warnings.of_sweep(&plan.choice, &evidence);
        if schedule.len() < rounds {
            reporter.note(&format!("So few experts go that there can be only {}.", counted(schedule.len(), "round")));
        }
        let spared = &choice::super_experts(&evidence);
        let removed = match &fingerprint {
            Some(fingerprint) => {
                let (model, sweep, seed) = (&model, &sweep, plan.seed);
                Rounds { session, model, sweep, schedule, spared, seed, folder, fingerprint }.run(first)?
            }
            None => first,
        };
        warnings.of_super_experts(spared, &removed);
        let unobserved = warnings.of_unobserved(&plan.choice, &removed, &evidence);
        let tallies = match &mut held_out {
            Some(corpus) => {
                let fed =
                    corpus.items()?.map(|item| Ok(item?.true_sequence().tokens.len() as u64 - 1)).sum::<Result<_>>()?;
                let passes = corpus.items()?.map(|item| item.map(Item::into_true_pass));
                measure(session, &model, &removed, fed, passes, folder)?
            }
            None => measure(session, &model, &removed, fed, sweep.passes()?, folder)?,
        };
        let joint = Figures::of(&tallies, plan.seed);
        if is_exact && held_out.is_none() {
            check_same_model(&sweep.record, &joint)?;
        }

        let kept = kept_without(&removed, info);
        let pruned = Pruned::new(model.checkpoint(), &kept)?;
        if pruned.keeps_prediction_layers() == Some(false) {
            reporter.note(
                "The multi-token prediction layers are dropped, since the config has one number of experts for all \
                 layers. The pruned model cannot draft tokens for speculative decoding.",
            );
        }
        let pairs = |cells: &[Cell]| cells.iter().map(|cell| [cell.layer, cell.expert]).collect();
        let weights_bytes = match &pruned {
            Pruned::Folder(pruned) => pruned.write(folder.path(), session.cancel_token())?,
            Pruned::Gguf(pruned) => {
                let mut file = file.context("no file was named")?;
                let bytes = pruned.write(session.cancel_token(), |piece| file.write(|to| to.write_all(piece)))?;
                file.publish().map(|()| bytes)?
            }
        };
        let summary = Summary {
            out: named_file.as_deref().unwrap_or(folder.path()).display().to_string(),
            by: if let Choice::Keep { by, .. } = plan.choice { Some(by) } else { None },
            experts_before: info.experts,
            experts: keep,
            weights_bytes_before: model.checkpoint().identity().weights_bytes,
            weights_bytes,
            removed: pairs(&removed),
            unobserved: pairs(&unobserved),
            rounds: schedule.len(),
            prediction_layers: pruned.keeps_prediction_layers().map(|keeps| if keeps { "kept" } else { "dropped" }),
            held_out: held_out.is_some(),
            warnings: warnings.given,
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
            held_out: summary.held_out,
            rounds: summary.rounds,
        };
        folder.write_json(PRUNING_FILE, &pruning)?;
        Ok(summary)
    })
}

fn load_model(session: &Session, guard: &Guard, plan: &PrunePlan, sweep: &StoredSweep) -> Result<LoadedModel> {
    let swept = sweep.record.model.clone().unwrap_or_default();
    let swept_epsilon = sweep.record.plan.as_ref().and_then(|plan| plan.model()?.latent_norm_eps);
    let settings = ModelPlan { latent_norm_eps: plan.model.latent_norm_eps.or(swept_epsilon), ..plan.model.clone() };
    let model = if plan.names_model {
        session.load_guarded(&settings, guard)?
    } else {
        let name = swept.locator().with_context(|| format!("the record of {} is damaged", plan.sweep.display()))?;
        let model = session.load_guarded(&ModelPlan { name, ..settings }, guard);
        model.with_context(|| format!("cannot open the sweep's model ({MODEL} says where it is now)"))?
    };
    let name = &model.plan.name;
    ensure!(
        swept.is_same_model(&model.record()),
        "{name} is not the model that was swept: its config or its weights differ"
    );
    Ok(model)
}

/// Returns the experts that each layer keeps. `removed` must be in ascending order.
fn kept_without(removed: &[Cell], info: &ModelInfo) -> BTreeMap<usize, Vec<usize>> {
    let is_kept = |layer, expert| removed.binary_search(&Cell { layer, expert, replacement: None }).is_err();
    let kept_in = |&layer: &usize| (layer, (0..info.experts).filter(|&expert| is_kept(layer, expert)).collect());
    info.expert_layers.iter().map(kept_in).collect()
}

/// Scores `passes`, which feed `fed` tokens in all, with the removed experts masked and with the untouched model.
fn measure(
    session: &Session,
    model: &LoadedModel,
    removed: &[Cell],
    fed: u64,
    passes: impl Iterator<Item = Result<Pass>>,
    folder: &RunFolder,
) -> Result<Vec<Tally>> {
    let mut hooks = ProbeSet::start(&[masking_probe(session, removed)?], &model.view, |_| Box::new(Discard))?;
    let (passes, reporter) = (passes.map(|pass| Ok((pass?, ()))), session.reporter());
    reporter.task_begins("Measuring the removed experts together", Unit::Tokens, 0, fed);
    let (untouched, mut tallies) = (Some(Untouched::new(folder.path(), model)?), Vec::new());
    let on_end = |_, (), tokens: Vec<Scored>| {
        tallies.push(Tally::of(&tokens));
        Ok(())
    };
    Walker { untouched, ..Walker::new(model, &mut hooks, reporter) }.run(passes, |scored| scored, on_end)?;
    reporter.task_ends();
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
