//! `kengine score`: how well the model predicts given text, and what the probes do to that.

mod against;
mod figures;
mod kl_base;
mod tables;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Result, ensure};
use kengine_base::Unit;
use kengine_corpus::{Corpus, Group, Item, Purpose};
use kengine_engine::Loss;
use kengine_host::{Discard, Pass, PassKind, Probe, ProbeSet};
use kengine_recording::log_probs;
use kengine_store::names::{CHOICES, LABELS, SHARD_FOLDER, TALLIES_FILE, TOKENS};
use kengine_store::plan::{Plan, ScorePlan, Shard};
use kengine_store::{Destination, Guard, OutputFile, ProbeFolders, RunFolder, RunRecord, Schema, StoredRun, Words};
use serde::Serialize;

pub use figures::Figures;
pub(crate) use figures::Tally;

use crate::job::{Outline, Prepared};
use crate::measure::{Scored, Untouched, Walker};
use crate::passes::{PassRow, write_items};
use crate::shard::{self, Joinable, Phase};
use crate::{LoadedModel, Session, gradients};
use tables::{ChoiceTable, TokenRow};

#[derive(Debug, Serialize)]
pub struct LabelFigures {
    pub label: String,
    pub value: Option<String>,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    #[serde(flatten)]
    pub figures: Figures,
    pub labels: Vec<LabelFigures>,
    /// The other model that the `untouched` figures are of, as the user named it.
    pub against: Option<String>,
    #[serde(skip)]
    pub(crate) probe_seconds: BTreeMap<String, f64>,
}

/// The items that one run scores.
struct Portion {
    items: Range<usize>,
    predictions: u64,
}

impl Portion {
    fn of(shard: Option<Shard>, corpus: &mut Corpus) -> Result<Self> {
        let Some(shard) = shard else {
            return Ok(Self { items: 0..corpus.len() as usize, predictions: corpus.predictions() });
        };
        let costs: Vec<u64> = corpus.items()?.map(|item| Ok(item?.predictions())).collect::<Result<_>>()?;
        let items = shard::stretch(shard, &costs);
        Ok(Self { predictions: costs[items.clone()].iter().sum(), items })
    }
}

pub fn score(session: &Session, plan: &ScorePlan, destination: &Destination) -> Result<Summary> {
    plan.shard.map_or(Ok(()), Shard::check)?;
    let tables = [TOKENS, CHOICES, LABELS].map(|table| plan.format.file_name(table));
    let outline = Outline {
        model: &plan.model,
        input: &plan.input,
        probes: &plan.probes,
        own_probes: &[],
        purpose: Purpose::Score,
        format: plan.format,
        files: tables.into_iter().chain(plan.shard.map(|_| SHARD_FOLDER.into())).collect(),
    };
    let guard = Guard::default();
    let base = plan.kl_base.as_ref().map(|path| kl_base::claim(&guard, plan, path, destination.force)).transpose()?;
    let mut job = Prepared::new(session, &guard, destination, outline)?;
    let (groups, portion) = (groups(&mut job.corpus, &plan.by)?, Portion::of(plan.shard, &mut job.corpus)?);
    if !job.losses.is_empty() {
        gradients::check(&plan.model)?;
    }
    let original = plan.against.as_ref().map(|name| against::load(session, &guard, name, &mut job)).transpose()?;
    let mut record =
        RunRecord { against: original.as_ref().map(LoadedModel::record), ..job.record(Plan::Score(plan.clone()))? };
    if let Some(shard) = plan.shard {
        check_joinable(&job)?;
        record.shard = Some(shard::record(shard, &mut job.corpus, &plan.by)?);
    }
    job.run(session, &guard, destination, record, |mut job, folder| {
        if plan.shard.is_some() {
            shard::keep_items(folder, &mut job.corpus)?;
        }
        let (tallies, probe_seconds) = walk(session, job, plan, original.as_ref(), &portion, base, folder)?;
        if plan.shard.is_some() {
            shard::keep(folder, TALLIES_FILE, tallies.iter().map(Ok))?;
        }
        Ok(Summary { probe_seconds, ..summarise(folder, groups, &tallies, portion.items.start, plan)? })
    })
}

pub(crate) fn merge(parts: &[StoredRun], plan: &ScorePlan, corpus: &mut Corpus, folder: &RunFolder) -> Result<Summary> {
    let mut tallies = Vec::new();
    for part in parts {
        tallies.extend(shard::kept(&part.folder, TALLIES_FILE)?.collect::<Result<Vec<Tally>>>()?);
    }
    ensure!(tallies.len() == corpus.len() as usize, "the shards hold {} of {} items", tallies.len(), corpus.len());

    summarise(folder, groups(corpus, &plan.by)?, &tallies, 0, plan)
}

fn groups(corpus: &mut Corpus, by: &[String]) -> Result<Vec<Group>> {
    if by.is_empty() { corpus.groups() } else { corpus.groups_by(by) }
}

/// Refuses probes whose outputs could not be merged. Most probes that sum over the whole run show this even on a run
/// with no passes, and so are refused before any work.
fn check_joinable(Prepared { model, probes, .. }: &Prepared) -> Result<()> {
    let joinable = Joinable::default();
    ensure!(!probes.iter().any(Probe::is_in_process), "a shard takes only sandboxed probes");
    let rehearsal = ProbeSet::start(probes, &model.view, |probe| joinable.around(probe, Box::new(Discard)));
    joinable.enter(Phase::Finishing);
    // Errors are ignored here, since a probe may well object to having seen no pass.
    let _ = rehearsal.and_then(ProbeSet::finish);
    joinable.verdict()
}

/// Scores the items of the portion, and returns a tally for each and the seconds that each probe took.
fn walk(
    session: &Session,
    job: Prepared,
    plan: &ScorePlan,
    original: Option<&LoadedModel>,
    portion: &Portion,
    mut base: Option<OutputFile>,
    folder: &RunFolder,
) -> Result<(Vec<Tally>, BTreeMap<String, f64>)> {
    let (Prepared { model, probes, mut corpus, .. }, reporter) = (job, session.reporter());
    write_items(folder, &mut corpus)?;
    base.as_mut().map_or(Ok(()), |file| kl_base::begin(file, &mut corpus, model.info().vocab_size))?;
    Words::of(model.tokenizer(), corpus.tokens()?).write(folder)?;
    let (mut pass_table, mut token_table) = (PassRow::table(folder)?, TokenRow::table(folder)?);
    let mut choice_table = ChoiceTable::create(folder)?;
    let folders = ProbeFolders::new(folder, &session.reporter);
    let joinable = Joinable::default();
    let mut hooks = ProbeSet::start(&probes, &model.view, |probe| match folders.outputs(probe) {
        outputs if plan.shard.is_some() => joinable.around(probe, outputs),
        outputs => outputs,
    })?;
    joinable.enter(Phase::Walking);
    let writes = probes.iter().any(|probe| probe.manifest().writes());
    if writes {
        model.warn_of_rounding(reporter);
    }
    let compares = (writes && !plan.probed_only) || original.is_some() || hooks.losses().contains(&Loss::Kl);
    let untouched = compares.then(|| Untouched::new(folder.path(), &model)).transpose()?;
    let untouched = if original.is_some() { untouched.map(Untouched::off_gpu) } else { untouched };

    reporter.task_begins("Scoring", Unit::Tokens, 0, portion.predictions);
    let sequences = corpus.items()?.flat_map(|item| match item.map(Rc::new) {
        Ok(item) => (0..item.sequences.len()).map(|sequence| Ok((item.clone(), sequence))).collect(),
        Err(error) => vec![Err(error)],
    });
    let is_own = |(_, sequence): &(u32, Result<(Rc<Item>, usize)>)| {
        sequence.as_ref().map_or(true, |(item, _)| portion.items.contains(&(item.index as usize)))
    };
    let passes = (0..).zip(sequences).filter(is_own).map(|(index, sequence)| {
        let (item, sequence) = sequence?;
        Ok((item.pass(index, sequence, PassKind::Forced, &probes)?, (item, sequence)))
    });

    let (mut tallies, mut choices) = (Vec::new(), Vec::new());
    let mut on_end = |pass: Pass, (item, sequence): (Rc<Item>, usize), tokens: Vec<Scored>| {
        let choice = item.answer.map(|_| sequence);
        for &scored in &tokens {
            token_table.push(&TokenRow { pass: pass.index, item: pass.item, choice, scored })?;
        }
        choices.push(Tally::of(&tokens));
        if choices.len() == item.sequences.len() {
            tallies.push(
                item.answer
                    .map_or(Ok(choices[0].clone()), |answer| choice_table.judge(item.index, &choices, answer))?,
            );
            choices.clear();
        }
        pass_table.push(&PassRow::new(&pass, &item, sequence))
    };
    let walker = Walker { untouched, original, seed: plan.seed, ..Walker::new(&model, &mut hooks, reporter) };
    match &mut base {
        None => walker.run(passes, |scored| scored, on_end)?,
        Some(file) => walker.run_with_logits(
            passes,
            |_, scored, logits| Ok((scored, log_probs::encode(logits, scored.prediction.log_total))),
            |pass, tag, rows| {
                file.write(|to| rows.iter().try_for_each(|(_, row)| to.write_all(row)))?;
                on_end(pass, tag, rows.into_iter().map(|(scored, _)| scored).collect())
            },
        )?,
    }
    reporter.task_ends();
    joinable.enter(Phase::Finishing);
    let seconds = probes.iter().map(|probe| probe.name().to_owned()).zip(hooks.seconds()).collect();
    hooks.finish()?;
    joinable.verdict()?;
    pass_table.close()?;
    token_table.close()?;
    choice_table.close()?;
    base.map_or(Ok(()), OutputFile::publish)?;
    Ok((tallies, seconds))
}

/// Writes the table `labels` and returns the summary. `tallies` are those of the items from index `first` on.
fn summarise(
    folder: &RunFolder,
    groups: Vec<Group>,
    tallies: &[Tally],
    first: usize,
    plan: &ScorePlan,
) -> Result<Summary> {
    let (seed, against) = (plan.seed, plan.against.clone());
    let figures = |Group { label, value, items }| {
        let own: Vec<Tally> =
            items.into_iter().filter_map(|item: usize| tallies.get(item.checked_sub(first)?).cloned()).collect();
        own.first().map(|_| LabelFigures { label, value, figures: Figures::of(&own, seed) })
    };
    let labels: Vec<LabelFigures> = groups.into_iter().filter_map(figures).collect();
    let schema = Schema::<LabelFigures>::default()
        .column("label", |row| row.label.clone())
        .column("value", |row| row.value.clone())
        .include(Figures::schema(), |row| &row.figures);
    folder.table(LABELS, schema)?.close_with(&labels)?;
    Ok(Summary {
        out: folder.path().display().to_string(),
        figures: Figures::of(tallies, seed),
        labels,
        against,
        probe_seconds: BTreeMap::new(),
    })
}
