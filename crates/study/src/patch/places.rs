//! Where a plan patches: its sites, layers, experts and positions, checked against the model.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use kengine_base::setting::{EXPERTS, LAYERS, POSITIONS, SITES, Setting};
use kengine_corpus::Item;
use kengine_engine::{ModelInfo, Site, Stage};
use kengine_host::parse_integers;
use kengine_store::plan::PatchPlan;

use crate::ablation::{check_expert, check_has_experts};

/// The name of the site that stands for the experts' weighted terms.
const EXPERT_TERMS: &str = "experts";

/// A site in one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Stage(Stage, Option<usize>),
    Experts(usize),
}

impl Place {
    pub fn site_name(self) -> &'static str {
        match self {
            Self::Stage(stage, _) => stage.name(),
            Self::Experts(_) => EXPERT_TERMS,
        }
    }

    pub fn layer(self) -> Option<usize> {
        match self {
            Self::Stage(_, layer) => layer,
            Self::Experts(layer) => Some(layer),
        }
    }

    /// The first layer that a patched token must run again.
    pub fn entry(self, info: &ModelInfo) -> usize {
        self.layer().unwrap_or(if self == Self::Stage(Stage::Embed, None) { 0 } else { info.layers })
    }

    /// The first layer in which other tokens can see the patch, through its keys and values.
    pub fn spreads_from(self, info: &ModelInfo) -> Option<usize> {
        let is_before_mixer = matches!(self, Self::Stage(Stage::Embed | Stage::AttnIn, _));
        Some(self.entry(info) + usize::from(!is_before_mixer)).filter(|&layer| layer < info.layers)
    }

    pub fn has(self, site: Site) -> bool {
        match site {
            Site::Stage { stage, layer } => self == Self::Stage(stage, layer),
            Site::Contribution { layer, .. } => self == Self::Experts(layer),
            Site::Logits | Site::Gradient { .. } => false,
        }
    }
}

pub(super) struct Places {
    /// They are in the order of their entry layers.
    pub all: Vec<Place>,
    pub experts: Option<BTreeSet<usize>>,
    positions: Option<BTreeSet<i64>>,
}

fn listed(list: &Option<String>, setting: Setting) -> Result<Option<BTreeSet<i64>>> {
    let numbers = list.as_deref().map(parse_integers).transpose().with_context(|| setting)?;
    ensure!(numbers.as_ref().is_none_or(|numbers| !numbers.is_empty()), "{setting} is empty");
    Ok(numbers.map(BTreeSet::from_iter))
}

fn places_of(site: &str, info: &ModelInfo) -> Result<Vec<Place>> {
    if site == EXPERT_TERMS {
        return check_has_experts(info).map(|()| info.expert_layers.iter().copied().map(Place::Experts).collect());
    }
    // An indexer's picks are positions, which mean something else in another prompt.
    let stages = || info.stages.iter().copied().filter(|&stage| stage != Stage::AttnPicks);
    let stage = stages().find(|stage| stage.name() == site).with_context(|| {
        let known: Vec<&str> = stages().map(Stage::name).chain([EXPERT_TERMS]).collect();
        format!("{SITES} names \"{site}\", but the model's sites are {}", known.join(", "))
    })?;
    if !stage.is_in_layer() {
        return Ok(vec![Place::Stage(stage, None)]);
    }
    let layers = (0..info.layers).filter(|&layer| info.layer_stages[layer].contains(&stage));
    Ok(layers.map(|layer| Place::Stage(stage, Some(layer))).collect())
}

impl Places {
    pub fn new(plan: &PatchPlan, info: &ModelInfo) -> Result<Self> {
        ensure!(!plan.sites.is_empty(), "{SITES} is empty");
        let (layers, mut all) = (listed(&plan.layers, LAYERS)?, Vec::new());
        let is_wanted =
            |place: &Place| layers.as_ref().zip(place.layer()).is_none_or(|(all, own)| all.contains(&(own as i64)));
        for site in &plan.sites {
            let own: Vec<Place> = places_of(site, info)?.into_iter().filter(is_wanted).collect();
            ensure!(
                !own.is_empty(),
                "none of {LAYERS} has the site {site}: the model has layers 0 to {}",
                info.layers - 1
            );
            ensure!(!all.contains(&own[0]), "{SITES} names {site} twice");
            all.extend(own);
        }
        for &layer in layers.iter().flatten() {
            let is_used = all.iter().any(|place| place.layer().is_some_and(|own| own as i64 == layer));
            ensure!(is_used, "layer {layer} has none of the sites: the model has layers 0 to {}", info.layers - 1);
        }
        all.sort_by_key(|place| place.entry(info));
        let experts = listed(&plan.experts, EXPERTS)?;
        ensure!(
            experts.is_none() || plan.sites.contains(&EXPERT_TERMS.into()),
            "{EXPERTS} needs {SITES} {EXPERT_TERMS}"
        );
        let experts =
            experts.map(|all| all.into_iter().map(|expert| check_expert(expert, info)).collect()).transpose()?;
        Ok(Self { all, experts, positions: listed(&plan.positions, POSITIONS)? })
    }

    /// Returns the item's pairs of a position and the donor's that are to be patched.
    pub fn pairs(&self, item: &Item) -> Result<Vec<[usize; 2]>> {
        let length = item.sequences[0].prompt_length as i64;
        let is_wanted = |&[position, _]: &[usize; 2]| {
            let spellings = [position as i64, position as i64 - length];
            self.positions.as_ref().is_none_or(|all| spellings.iter().any(|own| all.contains(own)))
        };
        let pairs: Vec<_> = item.alignment.iter().copied().filter(is_wanted).collect();
        ensure!(!pairs.is_empty(), "none of {POSITIONS} is aligned with the donor: the prompt has {length} tokens");
        Ok(pairs)
    }

    /// Whether the plan names a position that the item lacks, or does not align.
    pub fn misses_any(&self, item: &Item) -> bool {
        let length = item.sequences[0].prompt_length as i64;
        let is_aligned = |&wanted: &i64| {
            let position = if wanted < 0 { wanted + length } else { wanted };
            item.alignment.iter().any(|&[own, _]| own as i64 == position)
        };
        !self.positions.iter().flatten().all(is_aligned)
    }
}
