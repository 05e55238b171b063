//! What a sweep's work costs, in plain runs over its corpus. No timing goes into it, so all shards agree on it.

use anyhow::Result;
use kengine_engine::{Description, ModelInfo, Overview};
use kengine_store::plan::{Design, Mode, Scope};

use super::round::Size;
use super::targets::Target;

pub(super) struct Costs {
    /// For each layer, the weights that a token is multiplied by from there on, as a share of all. One more entry is the
    /// head's alone.
    shares: Vec<f64>,
    /// The share of one expert in every layer that has experts.
    expert_share: f64,
    /// The chance that a token chooses a given expert, if all are equally popular.
    chance: f64,
    top_k: usize,
    size: Size,
}

impl Costs {
    pub fn new(description: &Description, size: Size) -> Result<Self> {
        let (overview, ModelInfo { top_k, experts, .. }) =
            (Overview::of_description(description, None)?, description.info());
        let share = |weights: usize| weights as f64 / overview.active_parameters as f64;
        Ok(Self {
            shares: overview.active_from_layer.iter().copied().map(share).collect(),
            expert_share: share(overview.expert_parameters * overview.expert_layers.len()),
            chance: *top_k as f64 / *experts as f64,
            top_k: *top_k,
            size,
        })
    }

    /// The cost of measuring a target exactly, once the untouched model has run.
    pub fn of_target(&self, target: &Target, scope: Scope, samples: Option<usize>) -> f64 {
        let (layer, fed) = (target.first_layer(), self.size.fed as f64);
        let spared: f64 = target.0.iter().map(|_| 1.0 - self.chance).product();
        let (changed, own, above) =
            ((1.0 - spared) * self.size.scored as f64, self.shares[layer], self.shares[layer + 1]);
        let is_last = layer + 2 == self.shares.len();
        let work = if scope == Scope::Sequence && !is_last {
            fed * above + changed * (own - above)
        } else {
            samples.map_or(changed, |most| changed.min(most as f64)) * own
        };
        work / fed
    }

    /// The cost of estimating all `targets`. After the forward pass, the layers from the lowest target up run again, and
    /// then backwards for each loss. Only the NLL's gradient goes through the whole head.
    pub fn of_estimate(&self, targets: &[Target], mode: Mode, draws: usize) -> f64 {
        let head = self.shares[self.shares.len() - 1];
        let layers = targets.iter().map(|target| self.shares[target.first_layer()] - head).fold(0.0, f64::max);
        let standby = match mode {
            Mode::Mask => self.expert_share,
            // Each chosen expert has a replacement of its own, unless the token has chosen that too.
            Mode::Swap => self.expert_share * self.top_k as f64 * (1.0 - self.chance),
            Mode::Zero | Mode::RouteAround => 0.0,
        };
        1.0 + head + layers * (2 + draws) as f64 + standby
    }

    /// The cost of the round that makes the map, or that measures the sets.
    pub fn of_main(&self, design: &Design, targets: &[Target]) -> f64 {
        if design.is_estimate() {
            return self.of_estimate(targets, design.mode, design.draws);
        }
        let ablations: f64 = targets.iter().map(|target| self.of_target(target, design.scope, design.samples)).sum();
        1.0 + f64::from(design.samples.is_some()) + if design.proxies_only { 0.0 } else { ablations }
    }

    /// The cost of measuring `count` of the targets exactly. Which ones is not known yet, so each counts as the mean.
    pub fn of_checks(&self, targets: &[Target], count: usize) -> f64 {
        let all: f64 = targets.iter().map(|target| self.of_target(target, Scope::Sequence, None)).sum();
        match count.min(targets.len()) {
            0 => 0.0,
            count => 1.0 + all * count as f64 / targets.len() as f64,
        }
    }

    /// What the gradient method would cost, if the design is an exact map that is dear enough to say so.
    pub fn alternative(&self, design: &Design, targets: &[Target]) -> Option<f64> {
        const DEAR: f64 = 100.0;
        let is_dear = !design.is_estimate() && design.together.is_none() && self.of_main(design, targets) > DEAR;
        is_dear.then(|| self.of_estimate(targets, design.mode, Design::DEFAULT_DRAWS))
    }
}
