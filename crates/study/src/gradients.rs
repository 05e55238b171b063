//! What jobs ask of the `expert-gradients` probe, which does all estimation of effects.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, ensure};
use kengine_base::setting::PRECISION;
use kengine_engine::Precisions;
use kengine_store::plan::ModelPlan;

use crate::probes::OwnProbe;
use crate::tap::Tap;

pub(crate) const PROBE: &str = "expert-gradients";

/// The sums over an item's tokens for one cell. `d` is the ablation's change of a token's MoE output, and `g` is the
/// gradient of a loss at that output. A sum is NaN if its loss was not differentiated.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub changed: f64,
    /// The sums of `g · d` and of its square, for the NLL of the text.
    pub nll: f64,
    pub nll_squares: f64,
    /// The sum of the square for drawn tokens, as a mean over the draws.
    pub draw_squares: f64,
    /// The sum of `g · d` for the KL from the untouched model.
    pub kl: f64,
    /// The token with the largest sum of squares over the NLL and all draws, and that sum.
    pub peak_position: f64,
    pub peak_squares: f64,
}

/// The terms by item, layer and expert. A cell that changes no token of an item has none.
pub(crate) type AllTerms = BTreeMap<[usize; 3], Terms>;

pub(crate) fn check(plan: &ModelPlan) -> Result<()> {
    ensure!(plan.precision == Precisions::F32, "gradients need {PRECISION} f32, whatever format the weights have");
    Ok(())
}

pub(crate) fn probe(options: Vec<(&'static str, String)>) -> OwnProbe {
    OwnProbe { name: PROBE, options }
}

pub(crate) fn tap() -> Tap<AllTerms, 10> {
    let columns = [
        "item",
        "layer",
        "expert",
        "changed",
        "nll",
        "nll_squares",
        "draw_squares",
        "kl",
        "peak_position",
        "peak_squares",
    ];
    Tap::new("gradients", columns, AllTerms::new(), |all, [item, layer, expert, sums @ ..]| {
        let [changed, nll, nll_squares, draw_squares, kl, peak_position, peak_squares] = sums;
        let terms = Terms { changed, nll, nll_squares, draw_squares, kl, peak_position, peak_squares };
        all.insert([item, layer, expert].map(|id| id as usize), terms);
    })
}

/// The most tokens that go through the backward pass at once, unless one item has more. The pass keeps a state for each
/// layer and token, so it takes fewer tokens than a forward batch.
pub(crate) fn group_tokens(plan: &ModelPlan) -> usize {
    plan.batch_tokens.div_ceil(2)
}

/// Splits `items` into the consecutive groups that go through the backward pass together.
pub(crate) fn groups(items: Range<usize>, fed: impl Fn(usize) -> usize, plan: &ModelPlan) -> Vec<Range<usize>> {
    let (mut groups, mut tokens) = (Vec::<Range<usize>>::new(), 0);
    for item in items {
        tokens += fed(item);
        match groups.last_mut() {
            Some(group) if tokens <= group_tokens(plan) => group.end += 1,
            _ => {
                groups.push(item..item + 1);
                tokens = fed(item);
            }
        }
    }
    groups
}
