//! What every job does around its own work: check everything, make the folder, and record how the work ended.

use std::path::PathBuf;

use anyhow::Result;
use kengine_base::sha256;
use kengine_corpus::{Corpus, Encoder, OpenInput, Purpose};
use kengine_engine::{Loss, Precisions};
use kengine_host::{PassKind, Probe, ProbeSet};
use kengine_store::names::{INPUTS_FOLDER, ITEMS, LOG_FILE, PASSES, WORDS_FILE};
use kengine_store::plan::{Input, ModelPlan, Plan, ProbePlan};
use kengine_store::{Destination, Format, Guard, RunFolder, RunRecord, StoredRun};
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::probes::{self, OwnProbe};
use crate::{LoadedModel, Session, kept};

/// Creates a run folder, runs `work` in it, and records how that ended. `entries` are all that `work` writes at the
/// top level, and it must close them. `guard` must by now have seen all that the job reads.
pub(crate) fn in_folder<S: Serialize>(
    session: &Session,
    guard: &Guard,
    destination: &Destination,
    entries: &[String],
    record: RunRecord,
    work: impl FnOnce(&RunFolder) -> Result<S>,
) -> Result<S> {
    session.reporter.outputs_opened();
    let folder = RunFolder::create(guard, destination, entries, record)?;
    let outcome = work(&folder);
    session.reporter.task_ends();
    match outcome {
        Ok(summary) => folder.finish(&summary, |run| kengine_report::page(run, None)).map(|()| summary),
        Err(error) => Err(folder.fail(error)),
    }
}

/// Writes a finished run's report again, with the routes of up to `tokens`, and returns its path.
pub fn report(run: &StoredRun, tokens: Option<usize>) -> Result<PathBuf> {
    run.check_finished()?;
    RunFolder::rewrite_report(run, |run| kengine_report::page(run, tokens))
}

/// The inputs and outputs of a job that feeds items through the user's probes.
pub(crate) struct Outline<'a> {
    pub model: &'a ModelPlan,
    pub input: &'a Input,
    pub probes: &'a ProbePlan,
    pub own_probes: &'a [OwnProbe],
    pub purpose: Purpose,
    pub format: Format,
    /// The files that only this job writes. `Prepared::new` adds those that all such jobs have in common.
    pub files: Vec<String>,
}

/// A job that has passed all checks, with its model, its probes and its corpus loaded.
pub(crate) struct Prepared {
    pub model: LoadedModel,
    pub probes: Vec<Probe>,
    pub corpus: Corpus,
    /// The losses whose gradients the sandboxed probes subscribe to.
    pub losses: Vec<Loss>,
    entries: Vec<String>,
}

impl Prepared {
    /// Checks and loads all that the job needs, with the quick checks first. Earlier results are not touched.
    pub fn new(session: &Session, guard: &Guard, destination: &Destination, outline: Outline) -> Result<Self> {
        let mut probes = probes::load(session, guard, outline.probes, outline.own_probes)?;
        let mut entries = [outline.files, vec![INPUTS_FOLDER.into(), WORDS_FILE.into()]].concat();
        entries.extend([ITEMS, PASSES].map(|table| outline.format.file_name(table)));
        entries.extend(probes.first().map(|_| LOG_FILE.to_owned()));
        entries.extend(probes.iter().map(|probe| probe.name().to_owned()));
        let input = OpenInput::open(outline.input, guard)?;
        destination.check(guard, &entries)?;

        let read = |encoder: &Encoder| input.read(encoder, outline.purpose, &mut probes);
        let (model, corpus) = session.load_after(outline.model, read)?;
        model.protect(guard)?;
        let mut prepared = Self { model, probes, corpus, losses: Vec::new(), entries };
        prepared.rehearse(outline.purpose)?;
        Ok(prepared)
    }

    pub fn record(&self, plan: Plan) -> Result<RunRecord> {
        record_with_items(plan, &self.model, &self.corpus, &self.probes)
    }

    pub fn run<S: Serialize>(
        self,
        session: &Session,
        guard: &Guard,
        destination: &Destination,
        record: RunRecord,
        work: impl FnOnce(Self, &RunFolder) -> Result<S>,
    ) -> Result<S> {
        self.corpus.report_notes(session.reporter());
        let (model, entries) = (self.model.clone(), self.entries.clone());
        in_folder(session, guard, destination, &entries, record, |folder| {
            kept::keep(folder, &self.corpus, &self.probes)?;
            let outcome = work(self, folder);
            model.check_weights().and(outcome)
        })
    }

    /// Lets throwaway instances of the probes refuse the run's options, or those of an item.
    fn rehearse(&mut self, purpose: Purpose) -> Result<()> {
        let kind = match purpose {
            Purpose::Generate { .. } => PassKind::Free,
            Purpose::Score | Purpose::Patch => PassKind::Forced,
        };
        let mut rehearsal = ProbeSet::rehearse(&self.probes, &self.model.view)?;
        self.losses = rehearsal.losses();
        self.corpus.check_each(|item| {
            let pass = item.pass(item.index, 0, kind, &self.probes)?;
            self.probes.iter().try_for_each(|probe| probe.check_required(&pass))?;
            if item.options.is_empty() {
                return Ok(());
            }
            rehearsal.begin_pass(&pass)?;
            rehearsal.end_pass(&pass)
        })
    }
}

/// Returns the record of a job that has read `corpus`. The record's plan has the defaults that reading filled in.
pub(crate) fn record_with_items(
    mut plan: Plan,
    model: &LoadedModel,
    corpus: &Corpus,
    probes: &[Probe],
) -> Result<RunRecord> {
    if let Some((planned, read)) = plan.input_mut().zip(corpus.input.as_ref()) {
        planned.clone_from(read);
    }
    Ok(RunRecord {
        probes: probes::record(probes)?,
        corrections: corpus.corrections.clone(),
        input_warnings: corpus.warnings(),
        ..model.run_record(plan)
    })
}

/// Returns a digest of all that a job's saved progress depends on. Settings that change no bit of it are left out, so
/// they may differ when the job is resumed.
pub(crate) fn fingerprint(record: &RunRecord, model: &LoadedModel, design: Json) -> String {
    let (checkpoint, is_rounded) = (model.checkpoint(), model.plan.precision != Precisions::F32);
    let decisive = json!({
        "build": [env!("CARGO_PKG_VERSION"), env!("SWEEP_SOURCE_DIGEST")],
        "model": [checkpoint.identity().config_sha256, checkpoint.identity().weights_fingerprint],
        // The weights' fingerprint covers only a sample, so the modification times catch an edit that it misses.
        "modified": checkpoint.weight_files().modified().iter().map(|time| format!("{time:?}")).collect::<Vec<_>>(),
        "precision": model.plan.precision,
        "device": model.plan.device,
        "kernel": is_rounded.then_some(&record.kernel),
        "design": design,
        "shard": record.shard,
        "probes": record.probes,
        "corpus": record.corpus_sha256,
    });
    sha256(decisive.to_string().as_bytes())[..32].to_owned()
}
