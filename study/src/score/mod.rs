//! `kengine score`: how well the model predicts given text, and what the probes do to that.

mod figures;
mod tables;

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kengine_host::ColumnKind::Text;
use kengine_host::{Discard, Pass, PassKind, ProbeSet};
use serde::Serialize;
use serde_json::json;

pub use figures::Figures;
pub(crate) use figures::Tally;
pub(crate) use tables::{CHOICES, TOKENS};

use crate::folder::{ProbeFolders, RunFolder};
use crate::input::{Corpus, Group, Item, Purpose};
use crate::job::{Job, Outline};
use crate::measure::{Scored, Untouched, Walker};
use crate::passes::{PassTable, write_items};
use crate::report::Words;
use crate::shard::{self, Joinable, PART, Part, Phase, Shard};
use crate::{Input, Reporter, Settings, Unit};
use tables::{ChoiceTable, TokenTable};

const LABELS: &str = "labels";
/// Of a shard's items.
const TALLIES_FILE: &str = "tallies.jsonl";

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    pub input: Input,
    /// The labels to give figures for. If empty, all that look like categories.
    pub by: Vec<String>,
    /// Of the intervals.
    pub seed: u64,
    pub shard: Option<Shard>,
}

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
}

/// The items that one run scores.
struct Share {
    items: Range<usize>,
    predictions: u64,
}

impl Share {
    fn of(shard: Option<Shard>, corpus: &mut Corpus) -> Result<Self> {
        let Some(shard) = shard else {
            return Ok(Self { items: 0..corpus.len() as usize, predictions: corpus.predictions() });
        };
        let costs: Vec<u64> = corpus.items()?.map(|item| Ok(item?.predictions())).collect::<Result<_>>()?;
        let items = shard.stretch(&costs);
        Ok(Self { predictions: costs[items.clone()].iter().sum(), items })
    }
}

pub fn score(plan: &Plan, reporter: &Arc<dyn Reporter>) -> Result<Summary> {
    let tables = [TOKENS, CHOICES, LABELS].map(|table| plan.settings.destination.format.file_name(table));
    let mut outline = Outline {
        name: "score",
        purpose: Purpose::Score,
        own_probes: &[],
        files: &tables.into_iter().chain(plan.shard.map(|_| PART.into())).collect::<Vec<_>>(),
        record: json!({"scoring": {"by": plan.by, "seed": plan.seed}}),
    };
    let mut job = Job::check(&plan.settings, &plan.input, &outline, reporter.as_ref())?;
    let (groups, share) = (groups(&mut job.corpus, &plan.by)?, Share::of(plan.shard, &mut job.corpus)?);
    if let Some(shard) = plan.shard {
        check_joinable(&job)?;
        outline.record["shard"] = shard.record(&mut job.corpus, &plan.by)?;
    }
    job.create_folder(&plan.settings, outline)?.conclude(|folder| {
        if plan.shard.is_some() {
            shard::keep_items(folder, &mut job.corpus)?;
        }
        let tallies = walk(job, &share, plan.shard.is_some(), folder, reporter)?;
        if plan.shard.is_some() {
            shard::keep(folder, TALLIES_FILE, tallies.iter().map(Ok))?;
        }
        summarise(folder, groups, &tallies, share.items.start, plan.seed)
    })
}

pub(crate) fn merge(parts: &[Part], by: &[String], corpus: &mut Corpus, folder: &RunFolder) -> Result<Summary> {
    let mut tallies = Vec::new();
    for part in parts {
        tallies.extend(shard::kept(&part.folder, TALLIES_FILE)?.collect::<Result<Vec<Tally>>>()?);
    }
    ensure!(tallies.len() == corpus.len() as usize, "the shards hold {} of {} items", tallies.len(), corpus.len());
    let seed = parts[0].record["scoring"]["seed"].as_u64().context("the shard's record has no seed")?;
    summarise(folder, groups(corpus, by)?, &tallies, 0, seed)
}

fn groups(corpus: &mut Corpus, by: &[String]) -> Result<Vec<Group>> {
    if by.is_empty() { corpus.groups() } else { corpus.groups_by(by) }
}

/// Most probes that sum over the whole run show it on a run of nothing, and so are refused before any work.
fn check_joinable(Job { subject, probes, .. }: &Job) -> Result<()> {
    let joinable = Joinable::default();
    let rehearsal = ProbeSet::start(probes, &subject.view, |probe| joinable.around(probe, Box::new(Discard)));
    joinable.enter(Phase::Finishing);
    // A probe may well object to having seen no pass.
    let _ = rehearsal.and_then(ProbeSet::finish);
    joinable.verdict()
}

/// Returns a tally for each item of the share.
fn walk(
    job: Job,
    share: &Share,
    is_shard: bool,
    folder: &RunFolder,
    reporter: &Arc<dyn Reporter>,
) -> Result<Vec<Tally>> {
    let Job { mut subject, probes, mut corpus } = job;
    write_items(folder, &mut corpus)?;
    Words::of(subject.view.tokenizer.as_deref(), corpus.tokens()?).write(folder)?;
    let (mut pass_table, mut token_table) = (PassTable::create(folder)?, TokenTable::create(folder)?);
    let mut choice_table = ChoiceTable::create(folder)?;
    let folders = ProbeFolders::new(folder, reporter);
    let joinable = Joinable::default();
    let mut hooks = ProbeSet::start(&probes, &subject.view, |probe| match folders.outputs(probe) {
        outputs if is_shard => joinable.around(probe, outputs),
        outputs => outputs,
    })?;
    joinable.enter(Phase::Walking);
    let writes = probes.iter().any(|probe| probe.manifest().writes());
    if writes {
        subject.warn_of_rounding(reporter.as_ref());
    }
    let untouched = writes.then(|| Untouched::new(folder.path())).transpose()?;

    reporter.task_begins("Scoring", Unit::Work, 0, share.predictions);
    let sequences = corpus.items()?.flat_map(|item| match item.map(Rc::new) {
        Ok(item) => (0..item.sequences.len()).map(|sequence| Ok((item.clone(), sequence))).collect(),
        Err(error) => vec![Err(error)],
    });
    let is_own = |(_, sequence): &(u32, Result<(Rc<Item>, usize)>)| {
        sequence.as_ref().map_or(true, |(item, _)| share.items.contains(&(item.index as usize)))
    };
    let passes = (0..).zip(sequences).filter(is_own).map(|(index, sequence)| {
        let (item, sequence) = sequence?;
        Ok((item.pass(index, sequence, PassKind::Forced, &probes)?, (item, sequence)))
    });

    let (mut tallies, mut choices) = (Vec::new(), Vec::new());
    let on_end = |pass: Pass, (item, sequence): (Rc<Item>, usize), tokens: Vec<Scored>| {
        tokens.iter().try_for_each(|scored| token_table.push(&pass, item.answer.map(|_| sequence), scored))?;
        choices.push(Tally::of(&tokens));
        if choices.len() == item.sequences.len() {
            tallies
                .push(item.answer.map_or(Ok(choices[0]), |answer| choice_table.judge(item.index, &choices, answer))?);
            choices.clear();
        }
        pass_table.push(&pass, &item, sequence)
    };
    Walker { subject: &mut subject, hooks: &mut hooks, untouched, feeds_last: false, reporter: reporter.as_ref() }
        .run(passes, |_, scored, _| Ok(scored), on_end)?;
    reporter.task_ends();
    joinable.enter(Phase::Finishing);
    hooks.finish()?;
    joinable.verdict()?;
    pass_table.close()?;
    token_table.0.close()?;
    choice_table.0.close()?;
    Ok(tallies)
}

/// `tallies` are those of the items from `first` on.
fn summarise(folder: &RunFolder, groups: Vec<Group>, tallies: &[Tally], first: usize, seed: u64) -> Result<Summary> {
    let mut table = folder.table(LABELS, &[&[("label", Text), ("value", Text)], &Figures::COLUMNS[..]].concat())?;
    let figures = |Group { label, value, items }| {
        let own: Vec<Tally> =
            items.into_iter().filter_map(|item: usize| tallies.get(item.checked_sub(first)?).copied()).collect();
        own.first().map(|_| LabelFigures { label, value, figures: Figures::of(&own, seed) })
    };
    let labels: Vec<LabelFigures> = groups.into_iter().filter_map(figures).collect();
    labels.iter().try_for_each(|row| table.push(row))?;
    table.close()?;
    Ok(Summary { out: folder.path().display().to_string(), figures: Figures::of(tallies, seed), labels })
}
