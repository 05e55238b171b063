//! From scored tokens to the figures of a set of items.

use kengine_host::ColumnKind::{self, Float64, Int64, Uint32};
use serde::{Deserialize, Serialize};

use crate::measure::{Change, Scored};
use crate::statistics::intervals;

/// One model's sums over a sequence.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Sums {
    pub nll: f64,
    correct: u32,
    /// For a multiple-choice item: whether its answer won by total NLL, and by NLL per token.
    pub won: Option<[bool; 2]>,
}

/// Of a sequence, which for a multiple-choice item is that of the right choice.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub tokens: u32,
    pub probed: Sums,
    pub untouched: Option<Sums>,
    change: Change,
}

impl Tally {
    pub fn of(tokens: &[Scored]) -> Self {
        let mut tally = Self { tokens: tokens.len() as u32, ..Self::default() };
        for Scored { prediction, untouched, .. } in tokens {
            tally.probed.nll += prediction.nll;
            tally.probed.correct += u32::from(prediction.is_correct());
            if let Some((prediction, change)) = untouched {
                let sums = tally.untouched.get_or_insert_default();
                sums.nll += prediction.nll;
                sums.correct += u32::from(prediction.is_correct());
                tally.change += *change;
            }
        }
        tally
    }
}

/// Means are over scored tokens, in nats.
#[derive(Clone, Debug, Serialize)]
pub struct Figures {
    pub items: usize,
    pub tokens: u64,
    pub nll: f64,
    pub perplexity: f64,
    pub token_accuracy: f64,
    /// The multiple-choice items, if any were judged.
    pub questions: Option<usize>,
    pub choice_accuracy: Option<f64>,
    pub choice_accuracy_per_token: Option<f64>,
    pub untouched_nll: Option<f64>,
    pub untouched_perplexity: Option<f64>,
    pub untouched_token_accuracy: Option<f64>,
    pub untouched_choice_accuracy: Option<f64>,
    pub untouched_choice_accuracy_per_token: Option<f64>,
    pub delta_nll: Option<f64>,
    pub delta_nll_low: Option<f64>,
    pub delta_nll_high: Option<f64>,
    pub kl: Option<f64>,
    pub flips: Option<u64>,
}

impl Figures {
    pub(crate) const COLUMNS: [(&str, ColumnKind); 18] = [
        ("items", Uint32),
        ("tokens", Int64),
        ("nll", Float64),
        ("perplexity", Float64),
        ("token_accuracy", Float64),
        ("questions", Uint32),
        ("choice_accuracy", Float64),
        ("choice_accuracy_per_token", Float64),
        ("untouched_nll", Float64),
        ("untouched_perplexity", Float64),
        ("untouched_token_accuracy", Float64),
        ("untouched_choice_accuracy", Float64),
        ("untouched_choice_accuracy_per_token", Float64),
        ("delta_nll", Float64),
        ("delta_nll_low", Float64),
        ("delta_nll_high", Float64),
        ("kl", Float64),
        ("flips", Int64),
    ];

    pub(crate) fn of(tallies: &[Tally], seed: u64) -> Self {
        let tokens: u64 = tallies.iter().map(|tally| u64::from(tally.tokens)).sum();
        let mean = |sums: &[Sums], value: fn(&Sums) -> f64| sums.iter().map(value).sum::<f64>() / tokens as f64;
        let questions = tallies.iter().filter(|tally| tally.probed.won.is_some()).count();
        let accuracy = |sums: &[Sums], rule: usize| {
            let right = sums.iter().filter(|sums| sums.won.is_some_and(|won| won[rule])).count();
            (questions > 0).then(|| right as f64 / questions as f64)
        };
        let probed: Vec<Sums> = tallies.iter().map(|tally| tally.probed).collect();
        let untouched: Option<Vec<Sums>> = tallies.iter().map(|tally| tally.untouched).collect();
        let untouched = untouched.as_deref();
        let (nll, untouched_nll) = (mean(&probed, |sums| sums.nll), untouched.map(|sums| mean(sums, |sums| sums.nll)));

        let mut change = Change::default();
        tallies.iter().for_each(|tally| change += tally.change);
        let change = untouched.map(|_| change);
        let (counts, deltas): (Vec<f64>, Vec<f64>) =
            tallies.iter().map(|tally| (f64::from(tally.tokens), tally.change.delta_nll)).unzip();
        let interval = change.and_then(|_| intervals(&counts, &[deltas], seed)[0]);
        Self {
            items: tallies.len(),
            tokens,
            nll,
            perplexity: nll.exp(),
            token_accuracy: mean(&probed, |sums| sums.correct.into()),
            questions: (questions > 0).then_some(questions),
            choice_accuracy: accuracy(&probed, 0),
            choice_accuracy_per_token: accuracy(&probed, 1),
            untouched_nll,
            untouched_perplexity: untouched_nll.map(f64::exp),
            untouched_token_accuracy: untouched.map(|sums| mean(sums, |sums| sums.correct.into())),
            untouched_choice_accuracy: untouched.and_then(|sums| accuracy(sums, 0)),
            untouched_choice_accuracy_per_token: untouched.and_then(|sums| accuracy(sums, 1)),
            delta_nll: change.map(|change| change.delta_nll / tokens as f64),
            delta_nll_low: interval.map(|[low, _]| low),
            delta_nll_high: interval.map(|[_, high]| high),
            kl: change.map(|change| change.kl / tokens as f64),
            flips: change.map(|change| change.flips),
        }
    }
}
