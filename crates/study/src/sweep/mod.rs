//! `kengine sweep`: measures or estimates the effect of ablating each expert, over a corpus.

mod ablations;
mod accuracy;
mod agreement;
mod changes;
mod checks;
mod conclusion;
mod contrasts;
mod cost;
mod dry_run;
mod estimator;
mod figures;
mod ledger;
mod matched;
mod merge;
mod probes;
mod progress;

mod round;
mod runner;
mod sampler;
mod schemas;
mod shards;
mod stored;
mod summary;
mod sums;
mod super_experts;
mod tables;
mod targets;
mod together;

use anyhow::Result;
use kengine_base::setting::METHOD;
use kengine_base::{Reporter, counted};
use kengine_corpus::{Corpus, Group, OpenInput, Purpose};
use kengine_store::names::{self, CORPUS_FILE, INPUTS_FOLDER, PROGRESS_FOLDER, SHARD_FOLDER, SWEEP_FILE, WORDS_FILE};
use kengine_store::plan::{Design, Method, Plan, Shard, SweepPlan};
use kengine_store::{Destination, Guard, RunFolder, RunRecord, Words, caveats};
use serde_json::json;

pub use accuracy::Accuracy;
pub use agreement::Agreement;
pub use contrasts::Contrast;
pub use dry_run::{Forecast, dry_run};
pub use figures::{CellFigures, Impact, Labelled, Proxies, SetFigures};
pub(crate) use merge::{merge, needs_model};
pub(crate) use stored::StoredSweep;
pub use summary::Summary;
pub(crate) use super_experts::super_experts;
pub use together::{Standing, Together};

use crate::job::{fingerprint, in_folder, record_with_items};
use crate::passes::write_items;
use crate::{LoadedModel, Session, gradients, kept, shard};
use checks::Checks;
use cost::Costs;
use probes::SweepProbes;
use round::{Round, Size};
use runner::Runner;
use sums::Ledgers;
use tables::Results;
use targets::{Target, Work};

struct Sweep<'a> {
    plan: &'a SweepPlan,
    model: &'a LoadedModel,
    corpus: Corpus,
    groups: Vec<Group>,
    probes: SweepProbes,
    work: Work,
    reporter: &'a dyn Reporter,
}

pub fn sweep(session: &Session, plan: &SweepPlan, destination: &Destination) -> Result<Summary> {
    let (design, reporter) = (&plan.design, session.reporter());
    design.check()?;
    plan.shard.map_or(Ok(()), Shard::check)?;
    if design.is_estimate() {
        gradients::check(&plan.model)?;
    }
    let (guard, entries) = (Guard::default(), entries(plan));
    let input = OpenInput::open(&plan.input, &guard)?;
    destination.check_resumable(&guard, &entries)?;
    let (model, (work, mut corpus)) = session.load_after(&plan.model, |encoder| {
        Ok((targets::targets(design, encoder.info)?, input.read(encoder, Purpose::Score, &mut [])?))
    })?;
    let model = &model;
    model.protect(&guard)?;
    let (groups, probes) = (corpus.groups_by(&plan.by)?, SweepProbes::load(session, design, &work.targets)?);

    let mut record = RunRecord {
        probes: probes.record()?,
        corpus_sha256: Some(stored::write_corpus(&mut corpus, &mut std::io::sink())?),
        shard: plan.shard.map(|shard| shard::record(shard, &mut corpus, &plan.by)).transpose()?,
        ..record_with_items(Plan::Sweep(plan.clone()), model, &corpus, &[])?
    };
    let fingerprint = fingerprint(&record, model, json!(design));
    record.fingerprint = Some(fingerprint.clone());
    corpus.report_notes(reporter);
    let sweep = Sweep { plan, model, corpus, groups, probes, work, reporter };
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
        (names::CONTRASTS, is_map && has_effects && has_labels),
        (names::SETS, !is_map),
        (names::MATCHED_SETS, !is_map && design.matched_sets > 0),
        (names::MATCHED_SETS_BY_LABEL, !is_map && design.matched_sets > 0 && has_labels),
        (names::SETS_BY_LABEL, !is_map && has_labels),
    ];
    let tables = tables.into_iter().filter(|&(_, is_written)| is_written).map(|(name, _)| format.file_name(name));
    let files = [SWEEP_FILE, CORPUS_FILE, WORDS_FILE, PROGRESS_FOLDER, INPUTS_FOLDER]
        .into_iter()
        .chain(shard.map(|_| SHARD_FOLDER));
    tables.chain(files.map(str::to_owned)).collect()
}

impl Sweep<'_> {
    fn run(self, folder: &RunFolder, fingerprint: &str) -> Result<Summary> {
        let Self { plan, model, mut corpus, mut groups, probes, mut work, reporter } = self;
        let (design, sizes, corpus) = (&plan.design, &Size::of_each(&mut corpus)?, &mut corpus);
        if folder.is_resumed() {
            reporter.note(&format!("Resuming the unfinished sweep in {}", folder.path().display()));
        }
        kept::keep(folder, corpus, &[])?;
        write_items(folder, corpus)?;
        Words::of(model.tokenizer(), corpus.tokens()?).write(folder)?;
        if design.together.is_some() && design.matched_sets > 0 {
            matched::add_sets(&mut work, design, model, probes.expert_stats(), corpus, reporter)?;
        }
        let costs = &Costs::new(&model.checkpoint().description(), Size::total(sizes))?;
        let (work, items) = (shards::own_work(work, plan.shard, design, costs), shards::own_items(plan, sizes));
        groups.iter_mut().for_each(|group| group.items.retain(|item| items.own.contains(item)));
        let ledgers = &Ledgers::open(&folder.path().join(PROGRESS_FOLDER), fingerprint, items)?;

        let confirms = plan.shard.is_none() || !needs_model(plan);
        let (main, cells) = (Round::main(&work.targets, design, ledgers), &work.cells(design));
        let cost = costs.of_main(design, main.targets);
        let later =
            costs.of_checks(main.targets, design.audit.saturating_add(if confirms { design.confirm } else { 0 }));
        announce(design, &work.targets, &sizes[ledgers.items.own.clone()], cost + later, costs, reporter);
        if !main.targets.is_empty() {
            model.warn_of_rounding(reporter);
        }
        let (probes, scratch) = (&probes, folder.path());
        let runner = Runner { model, sizes, design, costs, cells, probes, ledgers, scratch, reporter };
        match design.method {
            Method::Gradient => runner.estimate(cost, later, corpus)?,
            Method::Exact => runner.run(&main, later, corpus)?,
        }
        let checks = if confirms { Checks::after(&main, design)? } else { Checks::audit(design, main.targets.len()) };
        let checked = work.select(&checks.rows()).targets;
        if !checked.is_empty() {
            runner.run(&Round::confirming(&checked, ledgers), 0.0, corpus)?;
        }

        let mut summary =
            Results { folder, design, ledgers, sizes, groups: &groups }.conclude(&work, &checks, corpus)?;
        if plan.shard.is_some() {
            shards::keep(folder, design, &work, &checks, ledgers, corpus)?;
            // A shard has only some of the random sets, so a rank among them would mislead.
            summary.together = None;
        }
        Ok(summary)
    }
}

fn announce(design: &Design, targets: &[Target], sizes: &[Size], runs: f64, costs: &Costs, reporter: &dyn Reporter) {
    let (cells, scope) = (counted(targets.len(), "cell"), design.scope);
    let what = match design {
        Design { proxies_only: true, .. } => format!("The proxies of {cells}"),
        Design { together: Some(_), .. } => format!("{} at {scope} scope", counted(targets.len(), "set")),
        _ if design.is_estimate() => format!("{cells} from gradients"),
        _ => format!("{cells} at {scope} scope"),
    };
    let corpus = format!("{} in {}", counted(Size::total(sizes).fed, "token"), counted(sizes.len(), "item"));
    reporter.note(&format!("{what}, on {corpus}: an estimated cost of {runs:.1} plain runs over the corpus."));
    if let Some(runs) = costs.alternative(design, targets) {
        reporter.note(&format!("{METHOD} gradient would estimate the same cells for {runs:.1} plain runs."));
    }
    if let Some(caveat) = caveats::few_samples(design) {
        reporter.note(&format!("warning: {caveat}"));
    }
}
