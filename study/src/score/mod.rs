//! `kengine score`: how well the model predicts given text, and what the probes do to that.

mod figures;
mod tables;

use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use kengine_host::ColumnKind::Text;
use kengine_host::{Pass, PassKind, ProbeSet};
use serde::Serialize;
use serde_json::json;

pub use figures::Figures;
pub(crate) use figures::Tally;

use crate::folder::{ProbeFolders, RunFolder};
use crate::input::{Group, Item, Purpose};
use crate::job::{Job, Outline};
use crate::measure::{Scored, Untouched, Walker};
use crate::passes::{PassTable, write_items};
use crate::{Input, Reporter, Settings, Unit};
use tables::{CHOICES, ChoiceTable, TOKENS, TokenTable};

const LABELS: &str = "labels";

#[derive(Clone, Debug)]
pub struct Plan {
    pub settings: Settings,
    pub input: Input,
    /// The labels to give figures for. If empty, all that look like categories.
    pub by: Vec<String>,
    /// Of the intervals.
    pub seed: u64,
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

pub fn score(plan: &Plan, reporter: &Arc<dyn Reporter>) -> Result<Summary> {
    let outline = Outline {
        name: "score",
        purpose: Purpose::Score,
        own_probes: &[],
        files: &[TOKENS, CHOICES, LABELS].map(|table| plan.settings.destination.format.file_name(table)),
        record: json!({"scoring": {"by": plan.by, "seed": plan.seed}}),
    };
    let mut job = Job::check(&plan.settings, &plan.input, &outline, reporter.as_ref())?;
    let groups = if plan.by.is_empty() { job.corpus.groups()? } else { job.corpus.groups_by(&plan.by)? };
    job.create_folder(&plan.settings, outline)?.conclude(|folder| {
        let tallies = walk(job, folder, reporter)?;
        let labels = write_labels(folder, groups, &tallies, plan.seed)?;
        Ok(Summary { out: folder.path().display().to_string(), figures: Figures::of(&tallies, plan.seed), labels })
    })
}

/// Returns a tally for each item.
fn walk(job: Job, folder: &RunFolder, reporter: &Arc<dyn Reporter>) -> Result<Vec<Tally>> {
    let Job { mut subject, probes, mut corpus } = job;
    write_items(folder, &mut corpus)?;
    let (mut pass_table, mut token_table) = (PassTable::create(folder)?, TokenTable::create(folder)?);
    let mut choice_table = ChoiceTable::create(folder)?;
    let folders = ProbeFolders::new(folder, reporter);
    let mut hooks = ProbeSet::start(&probes, &subject.view, |probe| folders.outputs(probe))?;
    let writes = probes.iter().any(|probe| probe.manifest().writes());
    if writes {
        subject.warn_of_rounding(reporter.as_ref());
    }
    let untouched = writes.then(|| Untouched::new(folder.path())).transpose()?;

    reporter.task_begins("Scoring", Unit::Work, 0, corpus.predictions());
    let sequences = corpus.items()?.flat_map(|item| match item.map(Rc::new) {
        Ok(item) => (0..item.sequences.len()).map(|sequence| Ok((item.clone(), sequence))).collect(),
        Err(error) => vec![Err(error)],
    });
    let passes = (0..).zip(sequences).map(|(index, sequence)| {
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
    hooks.finish()?;
    pass_table.close()?;
    token_table.0.close()?;
    choice_table.0.close()?;
    Ok(tallies)
}

fn write_labels(folder: &RunFolder, groups: Vec<Group>, tallies: &[Tally], seed: u64) -> Result<Vec<LabelFigures>> {
    let mut table = folder.table(LABELS, &[&[("label", Text), ("value", Text)], &Figures::COLUMNS[..]].concat())?;
    let figures = |Group { label, value, items }| {
        let tallies: Vec<Tally> = items.into_iter().map(|item| tallies[item]).collect();
        LabelFigures { label, value, figures: Figures::of(&tallies, seed) }
    };
    let labels: Vec<LabelFigures> = groups.into_iter().map(figures).collect();
    labels.iter().try_for_each(|row| table.push(row))?;
    table.close().map(|()| labels)
}
