//! The tables `tokens` and `choices`.

use anyhow::Result;
use kengine_host::ColumnKind::{Boolean, Float32, Float64, Uint32};
use kengine_host::Pass;
use serde_json::json;

use super::figures::Tally;
use crate::folder::RunFolder;
use crate::measure::Scored;
use crate::table::Table;

pub(crate) const TOKENS: &str = "tokens";
pub(crate) const CHOICES: &str = "choices";

pub(super) struct TokenTable(pub Table);

impl TokenTable {
    pub fn create(folder: &RunFolder) -> Result<Self> {
        let columns = [
            ("item", Uint32),
            ("position", Uint32),
            ("gold", Uint32),
            ("nll", Float64),
            ("margin", Float32),
            ("argmax", Uint32),
            ("correct", Boolean),
            ("untouched_nll", Float64),
            ("untouched_margin", Float32),
            ("untouched_argmax", Uint32),
            ("untouched_correct", Boolean),
            ("kl", Float64),
            ("choice", Uint32),
            ("pass", Uint32),
        ];
        folder.table(TOKENS, &columns).map(Self)
    }

    pub fn push(&mut self, pass: &Pass, choice: Option<usize>, scored: &Scored) -> Result<()> {
        let (prediction, (untouched, change)) = (scored.prediction, scored.untouched.unzip());
        self.0.push(&json!({
            "item": pass.item,
            "position": scored.position,
            "gold": prediction.gold,
            "nll": prediction.nll,
            "margin": prediction.margin,
            "argmax": prediction.argmax,
            "correct": prediction.is_correct(),
            "untouched_nll": untouched.map(|before| before.nll),
            "untouched_margin": untouched.map(|before| before.margin),
            "untouched_argmax": untouched.map(|before| before.argmax),
            "untouched_correct": untouched.map(|before| before.is_correct()),
            "kl": change.map(|change| change.kl),
            "choice": choice,
            "pass": pass.index,
        }))
    }
}

pub(super) struct ChoiceTable(pub Table);

impl ChoiceTable {
    pub fn create(folder: &RunFolder) -> Result<Self> {
        let columns = [
            ("item", Uint32),
            ("choice", Uint32),
            ("is_answer", Boolean),
            ("tokens", Uint32),
            ("total_nll", Float64),
            ("picked", Boolean),
            ("untouched_total_nll", Float64),
            ("untouched_picked", Boolean),
        ];
        folder.table(CHOICES, &columns).map(Self)
    }

    /// Writes an item's choices, and returns the right one's tally with the verdicts in it.
    pub fn judge(&mut self, item: u32, choices: &[Tally], answer: usize) -> Result<Tally> {
        let probed = picks(choices, |tally| Some(tally.probed.nll));
        let untouched = picks(choices, |tally| Some(tally.untouched?.nll));
        for (choice, tally) in choices.iter().enumerate() {
            self.0.push(&json!({
                "item": item,
                "choice": choice,
                "is_answer": choice == answer,
                "tokens": tally.tokens,
                "total_nll": tally.probed.nll,
                "picked": probed.map(|[pick, _]| pick == choice),
                "untouched_total_nll": tally.untouched.map(|sums| sums.nll),
                "untouched_picked": untouched.map(|[pick, _]| pick == choice),
            }))?;
        }
        let mut tally = choices[answer];
        for (sums, picks) in [&mut tally.probed].into_iter().chain(&mut tally.untouched).zip([probed, untouched]) {
            sums.won = picks.map(|picks| picks.map(|pick| pick == answer));
        }
        Ok(tally)
    }
}

/// The choice with the least NLL in all, and per token. A tie goes to the first.
fn picks(choices: &[Tally], nll: impl Fn(&Tally) -> Option<f64>) -> Option<[usize; 2]> {
    let costs = |tally: &Tally| nll(tally).map(|nll| [nll, nll / f64::from(tally.tokens)]);
    let costs: Vec<[f64; 2]> = choices.iter().map(costs).collect::<Option<_>>()?;
    let least = |rule: usize| (0..costs.len()).min_by(|&a, &b| costs[a][rule].total_cmp(&costs[b][rule]));
    Some([least(0)?, least(1)?])
}
