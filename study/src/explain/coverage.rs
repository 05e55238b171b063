//! Which operations can be recomputed from what the candidate recorded.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kengine_engine::{ModelInfo, Stage};

use crate::compare::{Omissions, Pair, Summary};
use crate::recording::{EXPERTS, Spot, Trace, in_layer};

pub(super) fn all_spots(info: &ModelInfo) -> Vec<Spot> {
    let layers = info.layer_stages.iter().enumerate();
    let inner = layers.flat_map(|(layer, stages)| stages.iter().map(move |&stage| Spot::In(layer, stage)));
    [Spot::Embed].into_iter().chain(inner).chain([Spot::FinalNorm, Spot::Logits]).collect()
}

/// The stages that an operation reads.
pub(super) fn inputs(spot: Spot, info: &ModelInfo) -> Vec<Spot> {
    let stream_before =
        |layer: usize| layer.checked_sub(1).map_or(Spot::Embed, |below| Spot::In(below, Stage::ResidOut));
    let (layer, stage) = match spot {
        Spot::Embed => return Vec::new(),
        Spot::FinalNorm => return vec![stream_before(info.layers)],
        Spot::Logits => return vec![Spot::FinalNorm],
        Spot::In(layer, stage) => (layer, stage),
    };
    let has = |layer: usize, stage: Stage| info.layer_stages[layer].contains(&stage);
    let (here, either) =
        (|stage| Spot::In(layer, stage), |own, other| Spot::In(layer, if has(layer, own) { own } else { other }));
    match stage {
        Stage::AttnIn => vec![stream_before(layer)],
        Stage::AttnPicks => vec![here(Stage::AttnIn)],
        Stage::AttnOut => {
            let indexer = (0..=layer).rfind(|&below| has(below, Stage::AttnPicks));
            [here(Stage::AttnIn)].into_iter().chain(indexer.map(|below| Spot::In(below, Stage::AttnPicks))).collect()
        }
        Stage::AttnPost => vec![here(Stage::AttnOut)],
        Stage::ResidMid => vec![stream_before(layer), either(Stage::AttnPost, Stage::AttnOut)],
        Stage::MoeIn => vec![here(Stage::ResidMid)],
        Stage::Router | Stage::MoeShared | Stage::MoeOut => vec![here(Stage::MoeIn)],
        Stage::MoePost => vec![here(Stage::MoeOut)],
        Stage::ResidOut => vec![here(Stage::ResidMid), either(Stage::MoePost, Stage::MoeOut)],
        Stage::Embed | Stage::FinalNorm => Vec::new(),
    }
}

#[derive(Default)]
pub(super) struct Coverage {
    /// Those that the first item has whole, and that are therefore patched in.
    pub whole: BTreeSet<Spot>,
    /// Those whose own error can be told.
    pub checked: BTreeSet<Spot>,
    /// The layers whose choice of experts can be.
    pub selections: BTreeSet<usize>,
    pub replayed: BTreeSet<usize>,
    pub unchecked: Omissions,
}

impl Coverage {
    /// The layers of the first divergence, with their inputs from below. If those are cleared, all that is unchecked.
    pub fn to_dump_whole(&self, comparison: &Summary, has_suspects: bool, info: &ModelInfo) -> BTreeSet<Spot> {
        let firsts = || [&comparison.first_divergence, &comparison.first_beyond_rounding].into_iter().flatten();
        let is_near = |spot: &Spot| {
            firsts().any(|first| *spot == first.spot || (spot.layer().is_some() && spot.layer() == first.layer))
        };
        let mut wanted: Vec<Spot> = all_spots(info).into_iter().filter(|spot| !self.checked.contains(spot)).collect();
        if has_suspects || firsts().next().is_none() || wanted.iter().any(is_near) {
            wanted.retain(is_near);
        }
        wanted.iter().flat_map(|&spot| inputs(spot, info)).chain(wanted.iter().copied()).collect()
    }

    pub fn of(pair: &Pair, info: &ModelInfo) -> Result<Self> {
        let (spots, first) = (all_spots(info), pair.runs[1].trace(0)?);
        let whole: BTreeSet<Spot> = spots.iter().copied().filter(|spot| first.has(&spot.tensor())).collect();
        let replayed: BTreeSet<usize> =
            info.expert_layers.iter().copied().filter(|&layer| first.has(&in_layer(layer, EXPERTS))).collect();
        let (mut reasons, mut selection_reasons) = (BTreeMap::new(), BTreeMap::new());
        for index in pair.indices() {
            let trace = pair.runs[1].trace(index)?;
            let rows = Rows { trace: &trace, whole: &whole, replayed: &replayed };
            for &spot in &spots {
                reasons.extend(rows.obstacle(spot, info)?.map(|why| (spot, why)));
            }
            for &layer in &info.expert_layers {
                selection_reasons.extend(rows.obstacle_to_selection(layer)?.map(|why| (layer, why)));
            }
        }
        let mut unchecked = Omissions::default();
        reasons.iter().for_each(|(spot, why)| unchecked.add(spot.stage(), spot.layer(), why, 1, "stage"));
        selection_reasons
            .iter()
            .for_each(|(&layer, why)| unchecked.add("the choice of experts", Some(layer), why, 1, "router"));
        Ok(Self {
            checked: spots.into_iter().filter(|spot| !reasons.contains_key(spot)).collect(),
            selections: info
                .expert_layers
                .iter()
                .copied()
                .filter(|layer| !selection_reasons.contains_key(layer))
                .collect(),
            whole,
            replayed,
            unchecked,
        })
    }
}

struct Rows<'a> {
    trace: &'a Trace,
    whole: &'a BTreeSet<Spot>,
    replayed: &'a BTreeSet<usize>,
}

impl Rows<'_> {
    fn of(&self, name: &str, is_used: bool) -> Result<Vec<u32>> {
        Ok(self.trace.series(name)?.filter(|_| is_used).map_or(Vec::new(), |series| series.positions.to_vec()))
    }

    fn of_spot(&self, spot: Spot) -> Result<Vec<u32>> {
        self.of(&spot.tensor(), self.whole.contains(&spot))
    }

    fn of_experts(&self, layer: usize) -> Result<Vec<u32>> {
        self.of(&in_layer(layer, EXPERTS), self.replayed.contains(&layer))
    }

    fn obstacle(&self, spot: Spot, info: &ModelInfo) -> Result<Option<String>> {
        let rows = self.of_spot(spot)?;
        let Some(&last) = rows.last() else { return Ok(Some("it is not recorded whole".into())) };
        for input in inputs(spot, info) {
            let attends =
                matches!((spot, input), (Spot::In(_, Stage::AttnOut | Stage::AttnPicks), Spot::In(_, Stage::AttnIn)));
            let needed = if attends { (0..=last).collect() } else { rows.clone() };
            if !covers(&self.of_spot(input)?, &needed) {
                return Ok(Some(format!("its input {} is not recorded whole", input.stage())));
            }
        }
        Ok(match spot {
            Spot::In(layer, Stage::MoeOut)
                if info.expert_layers.contains(&layer) && !covers(&self.of_experts(layer)?, &rows) =>
            {
                Some("its experts are not recorded".into())
            }
            _ => None,
        })
    }

    fn obstacle_to_selection(&self, layer: usize) -> Result<Option<String>> {
        let rows = self.of_experts(layer)?;
        let [logits, input] = [Stage::Router, Stage::MoeIn].map(|stage| self.of_spot(Spot::In(layer, stage)));
        Ok(match covers(&logits?, &rows) || covers(&input?, &rows) {
            _ if rows.is_empty() => Some("it is not recorded".into()),
            false => Some("neither router nor moe_in is recorded whole".into()),
            true => None,
        })
    }
}

fn covers(present: &[u32], needed: &[u32]) -> bool {
    needed.iter().all(|position| present.binary_search(position).is_ok())
}
