//! Computes the figures of a cell or a set from its sums for each item, over the corpus or a part of it.

use kengine_corpus::Group;
use kengine_store::plan::{Method, Mode, Scope};
use serde::{Deserialize, Serialize};

use super::round::{Round, Size};
use super::sums::{Effect, Usage};
use crate::Cell;
use crate::statistics::intervals;

/// The effect of an ablation. Means are over all scored tokens, in nats, and `None` means not measured.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Impact {
    /// The number of tokens whose experts or routing weights the ablation alters. At token scope, only scored tokens
    /// count.
    pub changed: Option<u64>,
    pub rerun: Option<u64>,
    pub delta_nll: Option<f64>,
    pub delta_nll_low: Option<f64>,
    pub delta_nll_high: Option<f64>,
    pub kl: Option<f64>,
    /// The number of positions whose argmax changed, or an estimate of it if the tokens were sampled.
    pub flips: Option<f64>,
    /// The KL that the shape of the batches alone causes in the same tokens, on a backend whose results depend on it.
    pub noise_kl: Option<f64>,
    /// The first-order part of an estimated `delta_nll`.
    pub first_order_nll: Option<f64>,
    pub kl_low: Option<f64>,
    pub kl_high: Option<f64>,
}

/// Returns the factor that scales these items' sums from the sampled tokens up to all changed tokens. One factor
/// serves, since every changed token had the same chance of being sampled.
pub(super) fn sampling_weight<'a>(effects: impl IntoIterator<Item = &'a Effect>, scope: Scope) -> f64 {
    let add = |sums: (f64, f64), effect: &Effect| (sums.0 + effect.changed, sums.1 + effect.rerun);
    let (changed, rerun) = effects.into_iter().fold((0.0, 0.0), add);
    if scope == Scope::Token && rerun > 0.0 { changed / rerun } else { 1.0 }
}

impl Effect {
    /// Whether the record holds an effect that was measured or estimated.
    pub fn is_known(&self, method: Method) -> bool {
        if method == Method::Gradient { self.changed > 0.0 } else { self.rerun > 0.0 }
    }
}

impl Impact {
    /// Returns each target's impact on `items`. Each of `targets` has an effect for every item of the corpus.
    pub(super) fn of_each(
        targets: &[Vec<Effect>],
        &Round { scope, method, .. }: &Round,
        items: &[usize],
        sizes: &[Size],
        seed: u64,
    ) -> Vec<Self> {
        let counts: Vec<f64> = items.iter().map(|&item| sizes[item].scored as f64).collect();
        let tokens: f64 = counts.iter().sum();
        let weights: Vec<f64> =
            targets.iter().map(|effects| sampling_weight(items.iter().map(|&item| &effects[item]), scope)).collect();
        let interval_of = |field: fn(&Effect) -> f64| {
            let series = |(effects, weight): (&Vec<Effect>, &f64)| {
                items.iter().map(|&item| field(&effects[item]) * weight).collect()
            };
            intervals(&counts, &targets.iter().zip(&weights).map(series).collect::<Vec<_>>(), seed)
        };
        let (delta_intervals, kl_intervals) = (interval_of(|effect| effect.delta_nll), interval_of(|effect| effect.kl));

        let impact = |target: usize| {
            let (effects, weight) = (&targets[target], weights[target]);
            let sum = |field: fn(&Effect) -> f64| items.iter().map(|&item| field(&effects[item])).sum::<f64>();
            let (changed, rerun) = (sum(|effect| effect.changed) as u64, sum(|effect| effect.rerun) as u64);
            let counted = Self { changed: Some(changed), rerun: Some(rerun), ..Self::default() };
            if changed == 0 || (scope == Scope::Token && rerun == 0) {
                return counted;
            }
            let sampled_items = items.iter().filter(|&&item| effects[item].rerun > 0.0).count();
            let [interval, kl_interval] = [&delta_intervals, &kl_intervals]
                .map(|all| all[target].filter(|_| !is_lone_sample(weight, sampled_items)));
            Self {
                delta_nll: Some(sum(|effect| effect.delta_nll) * weight / tokens),
                delta_nll_low: interval.map(|interval| interval.low),
                delta_nll_high: interval.map(|interval| interval.high),
                kl: Some(sum(|effect| effect.kl) * weight / tokens),
                flips: Some(sum(|effect| effect.flips) * weight).filter(|flips| !flips.is_nan()),
                noise_kl: Some(sum(|effect| effect.noise_kl) * weight / tokens).filter(|noise| !noise.is_nan()),
                first_order_nll: (method == Method::Gradient)
                    .then(|| sum(|effect| effect.delta_nll - effect.kl) / tokens),
                kl_low: kl_interval.map(|interval| interval.low),
                kl_high: kl_interval.map(|interval| interval.high),
                ..counted
            }
        };
        (0..targets.len()).map(impact).collect()
    }
}

/// Whether one item holds all of a sample that `weight` scales up. Resampling items then says nothing of the sampling
/// error, so the figure gets no interval.
pub(super) fn is_lone_sample(weight: f64, sampled_items: usize) -> bool {
    weight > 1.0 && sampled_items < 2
}

/// The usual measures of an expert's importance, from the untouched model.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Proxies {
    /// The number of tokens that chose the expert, scored or not.
    pub routed: u64,
    /// The share of all fed tokens that chose the expert.
    pub frequency: f64,
    /// The mean routing weight. This and the next two fields are means over the tokens that chose the expert.
    pub mean_gate: Option<f64>,
    pub mean_norm: Option<f64>,
    pub reap: Option<f64>,
}

impl Proxies {
    pub(super) fn of(usage: &[Usage], items: &[usize], sizes: &[Size]) -> Self {
        let sum = |field: fn(&Usage) -> f64| items.iter().map(|&item| field(&usage[item])).sum::<f64>();
        let routed = sum(|usage| usage.routed);
        let mean = |field| Some(sum(field) / routed).filter(|mean| mean.is_finite());
        Self {
            routed: routed as u64,
            frequency: routed / items.iter().map(|&item| sizes[item].fed).sum::<usize>() as f64,
            mean_gate: mean(|usage| usage.gate),
            mean_norm: mean(|usage| usage.norm),
            reap: mean(|usage| usage.gate_norm),
        }
    }
}

/// A row of the table `cells`. In a sweep of proxies only, the row has no mode, scope or method.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CellFigures {
    #[serde(flatten)]
    pub cell: Cell,
    pub mode: Option<Mode>,
    pub scope: Option<Scope>,
    /// Whether the corpus says nothing about the expert: no token chose it, or `impact.changed` is 0.
    pub unobserved: bool,
    #[serde(flatten)]
    pub impact: Impact,
    #[serde(flatten)]
    pub proxies: Proxies,
    /// The first release had only the exact method, and stored none.
    pub method: Option<Method>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SetFigures {
    /// The number of the set. Set 0 is the user's, and the others are random.
    pub set: usize,
    pub is_random: bool,
    pub cells: String,
    pub mode: Mode,
    pub scope: Scope,
    #[serde(flatten)]
    pub impact: Impact,
    /// The mean routing frequency of the set's cells, over the whole corpus.
    pub frequency: Option<f64>,
}

/// Figures over the items that have one value of a label.
#[derive(Debug, Serialize)]
pub struct Labelled<R> {
    pub label: String,
    pub value: Option<String>,
    #[serde(flatten)]
    pub figures: R,
}

impl<R> Labelled<R> {
    pub(super) fn new(Group { label, value, .. }: &Group, figures: R) -> Self {
        Self { label: label.clone(), value: value.clone(), figures }
    }
}
