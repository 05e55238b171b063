//! The tables `tokens` and `choices`.

use anyhow::Result;
use kengine_engine::Prediction;
use kengine_store::names::{CHOICES, TOKENS};
use kengine_store::{RunFolder, Schema, Table};

use super::figures::{ByRule, Tally};
use crate::measure::Scored;

pub(super) struct TokenRow {
    pub pass: u32,
    pub item: u32,
    pub choice: Option<usize>,
    pub scored: Scored,
}

impl TokenRow {
    pub fn table(folder: &RunFolder) -> Result<Table<Self>> {
        let schema = Schema::<Self>::default()
            .column("item", |row| row.item)
            .column("position", |row| row.scored.position)
            .column("gold", |row| row.scored.prediction.gold)
            .column("nll", |row| row.scored.prediction.nll)
            .column("margin", |row| row.scored.prediction.margin)
            .column("argmax", |row| row.scored.prediction.argmax)
            .column("correct", |row| row.scored.prediction.is_correct())
            .column("untouched_nll", |row| Some(row.untouched()?.nll))
            .column("untouched_margin", |row| Some(row.untouched()?.margin))
            .column("untouched_argmax", |row| Some(row.untouched()?.argmax))
            .column("untouched_correct", |row| Some(row.untouched()?.is_correct()))
            .column("kl", |row| row.scored.untouched.map(|(_, change)| change.kl))
            .column("choice", |row| row.choice)
            .column("pass", |row| row.pass);
        folder.table(TOKENS, schema)
    }

    fn untouched(&self) -> Option<Prediction> {
        self.scored.untouched.map(|(prediction, _)| prediction)
    }
}

struct ChoiceRow {
    item: u32,
    choice: usize,
    is_answer: bool,
    tally: Tally,
    picked: Option<bool>,
    untouched_picked: Option<bool>,
}

pub(super) struct ChoiceTable(Table<ChoiceRow>);

impl ChoiceTable {
    pub fn create(folder: &RunFolder) -> Result<Self> {
        let schema = Schema::<ChoiceRow>::default()
            .column("item", |row| row.item)
            .column("choice", |row| row.choice)
            .column("is_answer", |row| row.is_answer)
            .column("tokens", |row| row.tally.tokens)
            .column("total_nll", |row| row.tally.probed.nll)
            .column("picked", |row| row.picked)
            .column("untouched_total_nll", |row| Some(row.tally.untouched?.nll))
            .column("untouched_picked", |row| row.untouched_picked);
        folder.table(CHOICES, schema).map(Self)
    }

    /// Writes the rows of an item's choices. Returns the right choice's tally, with `won` filled in.
    pub fn judge(&mut self, item: u32, choices: &[Tally], answer: usize) -> Result<Tally> {
        let probed = likeliest(choices, |tally| Some(tally.probed.nll));
        let untouched = likeliest(choices, |tally| Some(tally.untouched?.nll));
        for (choice, tally) in choices.iter().enumerate() {
            let [picked, untouched_picked] = [probed, untouched].map(|best| best.map(|best| best.total == choice));
            self.0.push(&ChoiceRow {
                item,
                choice,
                is_answer: choice == answer,
                tally: tally.clone(),
                picked,
                untouched_picked,
            })?;
        }
        let mut tally = choices[answer].clone();
        for (sums, best) in [&mut tally.probed].into_iter().chain(&mut tally.untouched).zip([probed, untouched]) {
            sums.won = best.map(|best| ByRule { total: best.total == answer, per_token: best.per_token == answer });
        }
        Ok(tally)
    }

    pub fn close(self) -> Result<()> {
        self.0.close()
    }
}

/// Returns the index of the choice with the least NLL, in total and per token. A tie goes to the first choice.
fn likeliest(choices: &[Tally], nll: impl Fn(&Tally) -> Option<f64>) -> Option<ByRule<usize>> {
    let totals: Vec<f64> = choices.iter().map(nll).collect::<Option<_>>()?;
    let means: Vec<f64> = totals.iter().zip(choices).map(|(total, tally)| total / f64::from(tally.tokens)).collect();
    let least = |costs: &[f64]| (0..costs.len()).min_by(|&a, &b| costs[a].total_cmp(&costs[b]));
    Some(ByRule { total: least(&totals)?, per_token: least(&means)? })
}
