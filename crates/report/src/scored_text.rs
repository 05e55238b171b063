//! A score's table `tokens` as text: the first tokens of the corpus, and the costliest of all in their contexts.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use kengine_store::names::{CHOICES, TOKENS};
use kengine_store::{StoredRun, StoredTable, Words};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::inputs;
use crate::packed::{Packed, Packer};
use crate::summaries::Score;

/// The number of tokens whose text is shown by default.
const MAX_TOKENS: usize = 100_000;

/// The page ranks this many tokens by each figure.
const COSTLIEST: usize = 100;

/// The page shows this many of the last characters before an item's first scored token.
const LEAD_CHARACTERS: usize = 500;

#[derive(Serialize)]
pub(crate) struct ScoredText {
    /// The number of rows in the table.
    total: usize,
    /// The number of rows of `tokens` that are the table's first. The others are contexts of costly tokens.
    shown: usize,
    /// The ranking of `tokens` by any figure is that of the whole table for this many places.
    ranked: usize,
    stretches: Vec<Stretch>,
    tokens: Packed,
}

/// Consecutive tokens of one pass.
#[derive(Serialize)]
struct Stretch {
    item: usize,
    choice: Option<Choice>,
    /// The position that predicts the first of the tokens.
    position: usize,
    ids: Vec<u32>,
    /// Whether the stretch begins with the pass's first scored token.
    begins_pass: bool,
    /// The text before that token, or `None` if the run folder does not have it.
    lead: Option<String>,
}

/// A row of the table `choices`.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Choice {
    item: usize,
    choice: usize,
    is_answer: bool,
    picked: Option<bool>,
    untouched_picked: Option<bool>,
}

type Choices = HashMap<(usize, usize), Choice>;

/// Returns the choice that a row of `tokens` belongs to. Its column `choice` is NaN if the item has none.
fn choice_of(choices: &Choices, item: f64, choice: f64) -> Option<Choice> {
    choices.get(&(item as usize, choice as usize)).copied().filter(|_| !choice.is_nan())
}

pub(crate) fn gather(run: &StoredRun, words: &Words, most: Option<usize>) -> Result<ScoredText> {
    let named = |name| StoredTable::named(&run.folder, name, run.format());
    let (table, choices) = (named(TOKENS), read_choices(&named(CHOICES))?);
    let is_compared = run.record.summary_as::<Score>()?.effect.kl.is_some();
    let (total, contexts) = (table.count()? as usize, costliest_contexts(&table, &choices, is_compared)?);
    let shown = most.unwrap_or(MAX_TOKENS).min(total);

    let (mut tokens, mut stretches) = (Packer::new(&["nll", "untouched_nll", "kl"]), Vec::<Stretch>::new());
    let (mut row, mut last_pass, mut was_kept) = (0, None, false);
    let columns = ["pass", "item", "choice", "position", "gold", "nll", "untouched_nll", "kl"];
    table.scan(columns, |[pass, item, choice, position, gold, nll, untouched_nll, kl]| {
        let (begins_pass, is_kept) = (last_pass != Some(pass), row < shown || contexts.contains(&row));
        if is_kept {
            match stretches.last_mut().filter(|_| was_kept && !begins_pass) {
                Some(stretch) => stretch.ids.push(gold as u32),
                None => stretches.push(Stretch {
                    item: item as usize,
                    choice: choice_of(&choices, item, choice),
                    position: position as usize,
                    ids: vec![gold as u32],
                    begins_pass,
                    lead: None,
                }),
            }
            tokens.push([Some(nll), is_compared.then_some(untouched_nll), is_compared.then_some(kl)])?;
        }
        (row, last_pass, was_kept) = (row + 1, Some(pass), is_kept);
        Ok(())
    })?;
    add_leads(run, words, &mut stretches)?;
    Ok(ScoredText { total, shown, ranked: COSTLIEST, stretches, tokens: tokens.finish()? })
}

fn read_choices(table: &StoredTable) -> Result<Choices> {
    let entry = |row: Result<_>| {
        let row = Choice::deserialize(Json::Object(row?));
        row.map(|row| ((row.item, row.choice), row)).with_context(|| format!("{} is damaged", table.path.display()))
    };
    table.rows()?.map(entry).collect()
}

/// Returns the indices of the rows with the largest NLL, change in NLL or KL, and of the rows that lead up to them. As
/// in the summary, a wrong choice does not count.
fn costliest_contexts(table: &StoredTable, choices: &Choices, is_compared: bool) -> Result<BTreeSet<usize>> {
    let (mut rankings, mut row) = (vec![Vec::<(f64, usize)>::new(); if is_compared { 3 } else { 1 }], 0);
    table.scan(["item", "choice", "nll", "untouched_nll", "kl"], |[item, choice, nll, untouched_nll, kl]| {
        if choice_of(choices, item, choice).is_none_or(|choice| choice.is_answer) {
            for (ranking, cost) in rankings.iter_mut().zip([nll, nll - untouched_nll, kl]) {
                // The page sorts NaN as the largest value.
                let cost = if cost.is_nan() { f64::INFINITY } else { cost };
                ranking.insert(ranking.partition_point(|&(other, _)| other >= cost), (cost, row));
                ranking.truncate(COSTLIEST);
            }
        }
        row += 1;
        Ok(())
    })?;
    Ok(rankings.into_iter().flatten().flat_map(|(_, row)| Words::around(row, row + 1)).collect())
}

/// The table has only scored tokens, so the text before them comes from the items that the run folder keeps.
fn add_leads(run: &StoredRun, words: &Words, stretches: &mut [Stretch]) -> Result<()> {
    let mut by_item = HashMap::<usize, Vec<&mut Stretch>>::new();
    for stretch in stretches.iter_mut().filter(|stretch| stretch.begins_pass) {
        by_item.entry(stretch.item).or_default().push(stretch);
    }
    for (index, item) in inputs::items(&run.folder)?.enumerate() {
        let item = item?;
        for stretch in by_item.remove(&index).unwrap_or_default() {
            stretch.lead = lead(&item, stretch, words).map(|lead| last_characters(&lead));
        }
    }
    Ok(())
}

fn lead(item: &Json, stretch: &Stretch, words: &Words) -> Option<String> {
    let scored = words.text(&stretch.ids);
    if let Ok(ids) = Vec::<u32>::deserialize(&item["input_ids"]) {
        Some(words.text(ids.get(..=stretch.position)?))
    } else if let Some(text) = item["text"].as_str() {
        // The stretch may end before the text does, and within a character.
        let before = |start| &text[..start];
        let start = || text.find(scored.trim_end_matches(char::REPLACEMENT_CHARACTER));
        text.strip_suffix(&scored).or_else(|| start().map(before)).map(str::to_owned)
    } else if let Some(prompt) = item["prompt"].as_str() {
        // A space at the prompt's end is usually part of the first scored token.
        Some(prompt.strip_suffix(' ').filter(|_| scored.starts_with(' ')).unwrap_or(prompt).to_owned())
    } else {
        let (_, earlier) = item["messages"].as_array()?.split_last()?;
        let turn = |message: &Json| Some(format!("{}: {}\n", message["role"].as_str()?, message["content"].as_str()?));
        earlier.iter().map(turn).collect()
    }
}

fn last_characters(text: &str) -> String {
    match text.char_indices().nth_back(LEAD_CHARACTERS - 1) {
        Some((start @ 1.., _)) => format!("…{}", &text[start..]),
        _ => text.to_owned(),
    }
}
