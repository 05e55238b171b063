//! `kengine sweep`: measures the effect of ablating each expert, over a corpus.

mod agreement;
mod baseline;
mod cell_filter;
mod conclusion;
mod figures;
mod ledger;
mod progress;
mod recompute;
mod round;
mod runner;
mod sampler;
mod shards;
mod stored;
mod summary;
mod sums;
mod tables;
mod targets;

use anyhow::Result;
use kengine_base::{Reporter, counted, sha256};
use kengine_corpus::{Corpus, Group, OpenInput, Purpose};
use kengine_engine::Precisions;
use kengine_store::names::{self, CORPUS_FILE, INPUTS_FOLDER, PROGRESS_FOLDER, SHARD_FOLDER, SWEEP_FILE, WORDS_FILE};
use kengine_store::plan::{Design, Plan, Shard, SweepPlan};
use kengine_store::{Destination, Guard, ProbeRecord, RunFolder, RunRecord, Words};
use serde_json::json;

pub use agreement::Agreement;
pub use figures::{CellFigures, Impact, Proxies};
pub(crate) use shards::merge;
pub(crate) use stored::StoredSweep;
pub use summary::{Summary, Together};
pub use tables::SetFigures;

use crate::job::{in_folder, record_with_items};
use crate::measure::Untouched;
use crate::passes::write_items;
use crate::probes::OwnProbe;
use crate::{Cell, LoadedModel, Session, ablation, kept, shard};
use conclusion::Conclusion;
use round::{Round, Size};
use runner::{Runner, SweepProbes};
use sums::Ledgers;
use targets::Work;

const FEW_SAMPLES: usize = 30;

/// Costs are dealt to shards as whole numbers, and one plain run over the corpus costs this much.
const COST_STEPS: f64 = 1e9;

struct Sweep<'a> {
    plan: &'a SweepPlan,
    model: &'a LoadedModel,
    corpus: Corpus,
    sizes: Vec<Size>,
    groups: Vec<Group>,
    probes: SweepProbes,
    work: Work,
    reporter: &'a dyn Reporter,
}

pub fn sweep(session: &Session, plan: &SweepPlan, destination: &Destination) -> Result<Summary> {
    let (design, reporter) = (&plan.design, session.reporter());
    design.check()?;
    plan.shard.map_or(Ok(()), Shard::check)?;
    let (guard, entries) = (Guard::default(), entries(plan));
    let input = OpenInput::open(&plan.input, &guard)?;
    destination.check_resumable(&guard, &entries)?;
    let (model, (mut work, mut corpus)) = session.load_after(&plan.model, |encoder| {
        Ok((targets::targets(design, encoder.info)?, input.read(encoder, Purpose::Score, &mut [])?))
    })?;
    let model = &model;
    model.protect(&guard)?;
    let (groups, sizes) = (corpus.groups_by(&plan.by)?, Size::of_each(&mut corpus)?);

    let probes = load_probes(session, design, &work.cells(design))?;
    let mut record = RunRecord {
        probes: vec![ProbeRecord::new(&probes.ablate)?, ProbeRecord::new(&probes.expert_stats)?],
        corpus_sha256: Some(stored::write_corpus(&mut corpus, &mut std::io::sink())?),
        ..record_with_items(Plan::Sweep(plan.clone()), model, &corpus, &[])?
    };
    if let Some(shard) = plan.shard {
        let costs = round::costs(&work.targets, design.scope, design.samples, Size::total(&sizes), model);
        let costs: Vec<u64> = costs.iter().map(|cost| (cost * COST_STEPS) as u64).collect();
        work = work.select(&shard::dealt(shard, &costs));
        record.shard = Some(shard::record(shard, &mut corpus, &plan.by)?);
    }
    let fingerprint = fingerprint(plan, &record, model);
    record.fingerprint = Some(fingerprint.clone());
    corpus.report_notes(reporter);
    let sweep = Sweep { plan, model, corpus, sizes, groups, probes, work, reporter };
    in_folder(session, &guard, destination, &entries, record, |folder| sweep.run(folder, &fingerprint))
}

fn entries(SweepPlan { design, format, by, shard, .. }: &SweepPlan) -> Vec<String> {
    let (is_map, has_effects, has_labels) = (design.together.is_none(), !design.proxies_only, !by.is_empty());
    let tables = [
        (names::ITEMS, true),
        (names::CELLS, is_map),
        (names::CELLS_BY_LABEL, is_map && has_labels),
        (names::CELL_ITEMS, is_map && has_effects),
        (names::AGREEMENT, is_map && has_effects),
        (names::SETS, !is_map),
        (names::SETS_BY_LABEL, !is_map && has_labels),
    ];
    let tables = tables.into_iter().filter(|&(_, is_written)| is_written).map(|(name, _)| format.file_name(name));
    let files = [SWEEP_FILE, CORPUS_FILE, WORDS_FILE, PROGRESS_FOLDER, INPUTS_FOLDER]
        .into_iter()
        .chain(shard.map(|_| SHARD_FOLDER));
    tables.chain(files.map(str::to_owned)).collect()
}

fn load_probes(session: &Session, design: &Design, cells: &[Cell]) -> Result<SweepProbes> {
    let layers: Vec<String> =
        cells.chunk_by(|a, b| a.layer == b.layer).map(|cells| cells[0].layer.to_string()).collect();
    Ok(SweepProbes {
        ablate: ablation::load_probe(session, Some(design.mode))?,
        expert_stats: OwnProbe { name: "expert-stats", options: vec![("layers", layers.join(","))] }.load(session)?,
    })
}

/// Returns a digest of all that the ledgers' sums depend on. Settings that change no bit of the sums are left out, so
/// they may differ when a sweep is resumed.
fn fingerprint(plan: &SweepPlan, record: &RunRecord, model: &LoadedModel) -> String {
    let (checkpoint, is_rounded) = (model.checkpoint(), plan.model.precision != Precisions::F32);
    let decisive = json!({
        "build": [env!("CARGO_PKG_VERSION"), env!("SWEEP_SOURCE_DIGEST")],
        "model": [checkpoint.identity().config_sha256, checkpoint.identity().weights_fingerprint],
        // The weights' fingerprint covers only a sample, so the modification times catch an edit that it misses.
        "modified": checkpoint.weight_files().modified().iter().map(|time| format!("{time:?}")).collect::<Vec<_>>(),
        "precision": plan.model.precision,
        "device": plan.model.device,
        "kernel": is_rounded.then_some(&record.kernel),
        "batches": model.is_noisy().then_some((record.threads, plan.model.batch_tokens)),
        "design": plan.design,
        "shard": record.shard,
        "probes": record.probes,
        "corpus": record.corpus_sha256,
    });
    sha256(decisive.to_string().as_bytes())[..32].to_owned()
}

impl Sweep<'_> {
    fn run(self, folder: &RunFolder, fingerprint: &str) -> Result<Summary> {
        let Self { plan, model, mut corpus, sizes, groups, probes, work, reporter } = self;
        let (design, sizes, size, cells) = (&plan.design, &sizes[..], Size::total(&sizes), work.cells(&plan.design));
        if folder.is_resumed() {
            reporter.note(&format!("Resuming the unfinished sweep in {}", folder.path().display()));
        }
        kept::keep(folder, &corpus, &[])?;
        write_items(folder, &mut corpus)?;
        Words::of(model.tokenizer(), corpus.tokens()?).write(folder)?;
        let ledgers = &Ledgers::open(&folder.path().join(PROGRESS_FOLDER), fingerprint, sizes.len())?;
        let main = Round::main(&work.targets, design, ledgers);
        let share = design.confirm.min(main.targets.len()) as f64 / main.targets.len().max(1) as f64;
        // The strongest cells are not known yet, so confirming them is estimated from the cost of confirming all.
        let all_confirmed: f64 = Round::confirming(main.targets, ledgers).costs(size, model).iter().sum();
        let later = if share > 0.0 { 1.0 + share * all_confirmed } else { 0.0 };
        let runs = 1.0 + f64::from(design.samples.is_some()) + main.costs(size, model).iter().sum::<f64>() + later;
        announce(design, work.targets.len(), sizes, runs, reporter);
        if !main.targets.is_empty() {
            model.warn_of_rounding(reporter);
        }
        let untouched = Untouched::new(folder.path(), model.kernel())?;
        let control = model.is_noisy().then(|| Untouched::new(folder.path(), model.kernel())).transpose()?;
        let mut runner =
            Runner { model, sizes, design, cells: &cells, probes: &probes, ledgers, untouched, control, reporter };
        runner.run(&main, later, &mut corpus)?;

        let confirmed = &conclusion::strongest(&main, design.confirm)?;
        if !confirmed.is_empty() {
            runner.run(&Round::confirming(&work.select(confirmed).targets, ledgers), 0.0, &mut corpus)?;
        }
        let mut summary = Conclusion { design, work: &work, confirmed, ledgers, sizes, groups: &groups }
            .write(folder, &mut corpus)?;
        if plan.shard.is_some() {
            shards::keep(folder, design, &work, confirmed, ledgers, &mut corpus)?;
            // A shard has only some of the random sets, so a rank among them would mislead.
            summary.together = None;
        }
        Ok(summary)
    }
}

fn announce(design: &Design, targets: usize, sizes: &[Size], runs: f64, reporter: &dyn Reporter) {
    let what = match design {
        Design { proxies_only: true, .. } => format!("The proxies of {}", counted(targets, "cell")),
        Design { together: Some(_), scope, .. } => format!("{} at {scope} scope", counted(targets, "set")),
        Design { scope, .. } => format!("{} at {scope} scope", counted(targets, "cell")),
    };
    let corpus = format!("{} in {}", counted(Size::total(sizes).fed, "token"), counted(sizes.len(), "item"));
    reporter.note(&format!("{what}, on {corpus}: an estimated cost of {runs:.1} plain runs over the corpus."));
    if design.samples.is_some_and(|samples| samples < FEW_SAMPLES) {
        reporter.note(&format!("warning: under {FEW_SAMPLES} samples, the intervals are too narrow"));
    }
}
