//! Which operations can be recomputed from what the candidate recorded.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kengine_engine::{ModelInfo, Stage};
use kengine_recording::{EXPERTS, StageId, Trace, in_layer};

use crate::compare::{Omissions, Pair, Summary};

pub(super) fn all_stage_ids(info: &ModelInfo) -> Vec<StageId> {
    let layers = info.layer_stages.iter().enumerate();
    let inner = layers.flat_map(|(layer, stages)| stages.iter().map(move |&stage| StageId::In(layer, stage)));
    [StageId::Embed].into_iter().chain(inner).chain([StageId::FinalNorm, StageId::Logits]).collect()
}

/// Returns the stages that the operation which computes `stage_id` reads.
pub(super) fn inputs(stage_id: StageId, info: &ModelInfo) -> Vec<StageId> {
    let stream_before =
        |layer: usize| layer.checked_sub(1).map_or(StageId::Embed, |below| StageId::In(below, Stage::ResidOut));
    let (layer, stage) = match stage_id {
        StageId::Embed => return Vec::new(),
        StageId::FinalNorm => return vec![stream_before(info.layers)],
        StageId::Logits => return vec![StageId::FinalNorm],
        StageId::In(layer, stage) => (layer, stage),
    };
    let has = |layer: usize, stage: Stage| info.layer_stages[layer].contains(&stage);
    let (here, either) =
        (|stage| StageId::In(layer, stage), |own, other| StageId::In(layer, if has(layer, own) { own } else { other }));
    // A layer of a single block has no `resid_mid`.
    let before_last_block = if has(layer, Stage::ResidMid) { here(Stage::ResidMid) } else { stream_before(layer) };
    match stage {
        Stage::AttnIn => vec![stream_before(layer)],
        Stage::AttnPicks => vec![here(Stage::AttnIn)],
        Stage::AttnOut => {
            let indexer = (0..=layer).rfind(|&below| has(below, Stage::AttnPicks));
            [here(Stage::AttnIn)].into_iter().chain(indexer.map(|below| StageId::In(below, Stage::AttnPicks))).collect()
        }
        Stage::AttnPost => vec![here(Stage::AttnOut)],
        Stage::ResidMid => vec![stream_before(layer), either(Stage::AttnPost, Stage::AttnOut)],
        Stage::MoeIn => vec![before_last_block],
        Stage::Router | Stage::MoeShared | Stage::MoeOut => vec![here(Stage::MoeIn)],
        Stage::MoePost => vec![here(Stage::MoeOut)],
        Stage::ResidOut if has(layer, Stage::MoeOut) => vec![before_last_block, either(Stage::MoePost, Stage::MoeOut)],
        Stage::ResidOut => vec![before_last_block, either(Stage::AttnPost, Stage::AttnOut)],
        Stage::Embed | Stage::FinalNorm => Vec::new(),
    }
}

#[derive(Default)]
pub(super) struct Coverage {
    /// The stages that the first item has recorded whole, and that are therefore patched in.
    pub whole: BTreeSet<StageId>,
    /// The stages whose own error can be measured.
    pub checked: BTreeSet<StageId>,
    /// The layers whose choice of experts can be checked.
    pub selections: BTreeSet<usize>,
    pub replayed: BTreeSet<usize>,
    pub unchecked: Omissions,
}

impl Coverage {
    /// Returns the stages that the candidate should record whole next, with their inputs. These are the unchecked
    /// stages in the layers where the runs first diverge or, if those layers are fully checked and there is no suspect,
    /// all unchecked stages.
    pub fn to_dump_whole(&self, comparison: &Summary, has_suspects: bool, info: &ModelInfo) -> BTreeSet<StageId> {
        let firsts = || [&comparison.first_divergence, &comparison.first_beyond_rounding].into_iter().flatten();
        let is_near = |stage_id: &StageId| {
            firsts().any(|first| {
                *stage_id == first.stage_id || (stage_id.layer().is_some() && stage_id.layer() == first.layer)
            })
        };
        let mut wanted: Vec<StageId> =
            all_stage_ids(info).into_iter().filter(|stage_id| !self.checked.contains(stage_id)).collect();
        if has_suspects || firsts().next().is_none() || wanted.iter().any(is_near) {
            wanted.retain(is_near);
        }
        wanted.iter().flat_map(|&stage_id| inputs(stage_id, info)).chain(wanted.iter().copied()).collect()
    }

    pub fn of(pair: &Pair, info: &ModelInfo) -> Result<Self> {
        let (stage_ids, first) = (all_stage_ids(info), pair.runs[1].trace(0)?);
        let whole: BTreeSet<StageId> =
            stage_ids.iter().copied().filter(|stage_id| first.has(&stage_id.tensor())).collect();
        let replayed: BTreeSet<usize> =
            info.expert_layers.iter().copied().filter(|&layer| first.has(&in_layer(layer, EXPERTS))).collect();
        let (mut reasons, mut selection_reasons) = (BTreeMap::new(), BTreeMap::new());
        for index in pair.indices() {
            let trace = pair.runs[1].trace(index)?;
            let rows = Rows { trace: &trace, whole: &whole, replayed: &replayed };
            for &stage_id in &stage_ids {
                reasons.extend(rows.obstacle(stage_id, info)?.map(|why| (stage_id, why)));
            }
            for &layer in &info.expert_layers {
                selection_reasons.extend(rows.obstacle_to_selection(layer)?.map(|why| (layer, why)));
            }
        }
        let mut unchecked = Omissions::default();
        reasons.iter().for_each(|(stage_id, why)| unchecked.add(stage_id.stage(), stage_id.layer(), why, 1, "stage"));
        selection_reasons
            .iter()
            .for_each(|(&layer, why)| unchecked.add("the choice of experts", Some(layer), why, 1, "router"));
        Ok(Self {
            checked: stage_ids.into_iter().filter(|stage_id| !reasons.contains_key(stage_id)).collect(),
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
    whole: &'a BTreeSet<StageId>,
    replayed: &'a BTreeSet<usize>,
}

impl Rows<'_> {
    fn of(&self, name: &str, is_used: bool) -> Result<Vec<u32>> {
        Ok(self.trace.series(name)?.filter(|_| is_used).map_or(Vec::new(), |series| series.positions.to_vec()))
    }

    fn of_stage(&self, stage_id: StageId) -> Result<Vec<u32>> {
        self.of(&stage_id.tensor(), self.whole.contains(&stage_id))
    }

    fn of_experts(&self, layer: usize) -> Result<Vec<u32>> {
        self.of(&in_layer(layer, EXPERTS), self.replayed.contains(&layer))
    }

    fn obstacle(&self, stage_id: StageId, info: &ModelInfo) -> Result<Option<String>> {
        let rows = self.of_stage(stage_id)?;
        let Some(&last) = rows.last() else { return Ok(Some("it is not recorded whole".into())) };
        for input in inputs(stage_id, info) {
            let attends = matches!(
                (stage_id, input),
                (StageId::In(_, Stage::AttnOut | Stage::AttnPicks), StageId::In(_, Stage::AttnIn))
            );
            let needed = if attends { (0..=last).collect() } else { rows.clone() };
            if !covers(&self.of_stage(input)?, &needed) {
                return Ok(Some(format!("its input {} is not recorded whole", input.stage())));
            }
        }
        Ok(match stage_id {
            StageId::In(layer, Stage::MoeOut)
                if info.expert_layers.contains(&layer) && !covers(&self.of_experts(layer)?, &rows) =>
            {
                Some("its experts are not recorded".into())
            }
            _ => None,
        })
    }

    fn obstacle_to_selection(&self, layer: usize) -> Result<Option<String>> {
        let rows = self.of_experts(layer)?;
        let [logits, input] = [Stage::Router, Stage::MoeIn].map(|stage| self.of_stage(StageId::In(layer, stage)));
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
