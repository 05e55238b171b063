//! Computes the figures of a set of items from their scored tokens.

use kengine_store::Schema;
use serde::{Deserialize, Serialize};

use crate::measure::{Change, Scored};
use crate::statistics::{intervals, quantile};

/// One model's sums over a sequence.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Sums {
    pub nll: f64,
    correct: u32,
    /// Whether the right answer of a multiple-choice item had the least NLL.
    pub won: Option<ByRule<bool>>,
}

/// A value for each of the two ways of comparing choices. Shards store it as a pair.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(from = "(T, T)", into = "(T, T)", bound(serialize = "T: Clone + Serialize"))]
pub(crate) struct ByRule<T> {
    pub total: T,
    pub per_token: T,
}

impl<T> From<(T, T)> for ByRule<T> {
    fn from((total, per_token): (T, T)) -> Self {
        Self { total, per_token }
    }
}

impl<T> From<ByRule<T>> for (T, T) {
    fn from(both: ByRule<T>) -> Self {
        (both.total, both.per_token)
    }
}

/// The sums over one sequence, which for a multiple-choice item is that of the right choice.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub tokens: u32,
    pub probed: Sums,
    pub untouched: Option<Sums>,
    change: Change,
    /// The KL at each token. A shard of the first release lacks them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    kls: Vec<f64>,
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
                tally.kls.push(change.kl);
            }
        }
        tally
    }
}

/// The figures of a set of items. Means are over scored tokens, and NLL and KL are in nats.
#[derive(Clone, Debug, Serialize)]
pub struct Figures {
    pub items: usize,
    pub tokens: u64,
    pub nll: f64,
    pub perplexity: f64,
    pub token_accuracy: f64,
    /// The number of multiple-choice items, if any were judged.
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
    /// The median of the tokens' KLs, and their 99th and 99.9th percentiles.
    pub kl_median: Option<f64>,
    pub kl_p99: Option<f64>,
    pub kl_p999: Option<f64>,
    /// The share of the tokens at which both models find the same token likeliest.
    pub same_top: Option<f64>,
}

impl Figures {
    pub(crate) fn schema() -> Schema<Self> {
        Schema::<Self>::default()
            .column("items", |row| row.items)
            .column("tokens", |row| row.tokens)
            .column("nll", |row| row.nll)
            .column("perplexity", |row| row.perplexity)
            .column("token_accuracy", |row| row.token_accuracy)
            .column("questions", |row| row.questions)
            .column("choice_accuracy", |row| row.choice_accuracy)
            .column("choice_accuracy_per_token", |row| row.choice_accuracy_per_token)
            .column("untouched_nll", |row| row.untouched_nll)
            .column("untouched_perplexity", |row| row.untouched_perplexity)
            .column("untouched_token_accuracy", |row| row.untouched_token_accuracy)
            .column("untouched_choice_accuracy", |row| row.untouched_choice_accuracy)
            .column("untouched_choice_accuracy_per_token", |row| row.untouched_choice_accuracy_per_token)
            .column("delta_nll", |row| row.delta_nll)
            .column("delta_nll_low", |row| row.delta_nll_low)
            .column("delta_nll_high", |row| row.delta_nll_high)
            .column("kl", |row| row.kl)
            .column("flips", |row| row.flips)
            .column("kl_median", |row| row.kl_median)
            .column("kl_p99", |row| row.kl_p99)
            .column("kl_p999", |row| row.kl_p999)
            .column("same_top", |row| row.same_top)
    }

    pub(crate) fn of(tallies: &[Tally], seed: u64) -> Self {
        let tokens: u64 = tallies.iter().map(|tally| u64::from(tally.tokens)).sum();
        let mean = |sums: &[Sums], value: fn(&Sums) -> f64| sums.iter().map(value).sum::<f64>() / tokens as f64;
        let questions = tallies.iter().filter(|tally| tally.probed.won.is_some()).count();
        let accuracy = |sums: &[Sums], rule: fn(ByRule<bool>) -> bool| {
            let right = sums.iter().filter(|sums| sums.won.is_some_and(rule)).count();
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
        let mut kls = Vec::from_iter(tallies.iter().flat_map(|tally| tally.kls.iter().copied()));
        kls.sort_unstable_by(f64::total_cmp);
        let [kl_median, kl_p99, kl_p999] =
            [0.5, 0.99, 0.999].map(|share| (tokens > 0 && kls.len() as u64 == tokens).then(|| quantile(&kls, share)));
        Self {
            items: tallies.len(),
            tokens,
            nll,
            perplexity: perplexity(nll),
            token_accuracy: mean(&probed, |sums| sums.correct.into()),
            questions: (questions > 0).then_some(questions),
            choice_accuracy: accuracy(&probed, |won| won.total),
            choice_accuracy_per_token: accuracy(&probed, |won| won.per_token),
            untouched_nll,
            untouched_perplexity: untouched_nll.map(perplexity),
            untouched_token_accuracy: untouched.map(|sums| mean(sums, |sums| sums.correct.into())),
            untouched_choice_accuracy: untouched.and_then(|sums| accuracy(sums, |won| won.total)),
            untouched_choice_accuracy_per_token: untouched.and_then(|sums| accuracy(sums, |won| won.per_token)),
            delta_nll: change.map(|change| change.delta_nll / tokens as f64),
            delta_nll_low: interval.map(|interval| interval.low),
            delta_nll_high: interval.map(|interval| interval.high),
            kl: change.map(|change| change.kl / tokens as f64),
            flips: change.map(|change| change.flips),
            kl_median,
            kl_p99,
            kl_p999,
            same_top: change.map(|change| 1.0 - change.flips as f64 / tokens as f64),
        }
    }
}

/// Uses a correctly rounded exponential, so that a rerun on any system finds the same figure.
fn perplexity(nll: f64) -> f64 {
    pxfm::f_exp(nll)
}
