//! Expands a sweep's design into its targets on a given model.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use kengine_base::setting::{EXPERTS, LAYERS, MODE, REPLACEMENT, TOGETHER};
use kengine_engine::ModelInfo;
use kengine_host::parse_integers;
use kengine_store::plan::{Design, Mode};
use serde::{Deserialize, Serialize};

use crate::Cell;
use crate::ablation::{check_expert, check_has_experts, check_layer, check_together};
use crate::statistics::{Draws, Use};

/// The search for random sets gives up after this many draws per set, since there may be fewer different sets than were
/// asked for.
pub(super) const DRAWS_FOR_A_SET: usize = 50;

/// The cells that are ablated at once, in ascending order. A target has at least one cell.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Target(pub Vec<Cell>);

impl Target {
    pub fn new(cells: Vec<Cell>, design: &Design, info: &ModelInfo) -> Result<Self> {
        let mut cells: Vec<Cell> = cells.into_iter().map(|cell| with_replacement(design, cell, info)).collect();
        cells.sort();
        check_together(design.mode, &cells, info).with_context(|| format!("{MODE} {}", design.mode))?;
        Ok(Self(cells))
    }

    /// Fails unless the model has the cells of a target that was read from a file.
    pub fn check(&self, info: &ModelInfo) -> Result<()> {
        self.0.iter().try_for_each(|cell| Cell::checked(cell.layer as i64, cell.expert as i64, info).map(drop))
    }

    pub fn first_layer(&self) -> usize {
        self.0[0].layer
    }

    pub fn by_layer(&self) -> impl Iterator<Item = &[Cell]> {
        self.0.chunk_by(|a, b| a.layer == b.layer)
    }
}

/// A target's place in the unsharded sweep.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Place {
    /// The target's index among all.
    pub number: usize,
    /// Whether the target is a random set that was matched to the user's in routing frequency.
    #[serde(default)]
    pub is_matched: bool,
    /// The mean routing frequency of a set's cells, if the sweep has measured it.
    #[serde(default)]
    pub frequency: Option<f64>,
}

/// All targets of a sweep, or those of a shard.
pub(super) struct Work {
    pub targets: Vec<Target>,
    pub places: Vec<Place>,
}

impl Work {
    pub fn select(&self, indices: &[usize]) -> Self {
        let (targets, places) = indices.iter().map(|&index| (self.targets[index].clone(), self.places[index])).unzip();
        Self { targets, places }
    }

    /// Returns the cells of the map. A test of sets has none.
    pub fn cells(&self, design: &Design) -> Vec<Cell> {
        if design.together.is_some() { Vec::new() } else { self.targets.iter().map(|target| target.0[0]).collect() }
    }
}

/// Returns a target for each cell of the map, or else the user's set and then the random ones.
pub(super) fn targets(design: &Design, info: &ModelInfo) -> Result<Work> {
    check_has_experts(info)?;
    if let Some(replacement) = design.replacement {
        check_expert(replacement as i64, info).context(REPLACEMENT)?;
    }
    ensure!(design.mode != Mode::Swap || info.experts > 1, "a swap needs a second expert");
    let chosen = match &design.together {
        Some(cells) => sets(design, cells, info).context(TOGETHER)?,
        None => map(design, info)?,
    };
    let targets: Vec<Target> =
        chosen.into_iter().map(|cells| Target::new(cells, design, info)).collect::<Result<_>>()?;
    Ok(Work { places: (0..targets.len()).map(|number| Place { number, ..Place::default() }).collect(), targets })
}

fn map(design: &Design, info: &ModelInfo) -> Result<Vec<Vec<Cell>>> {
    let layers = chosen(&design.layers, &info.expert_layers, |id| check_layer(id, info)).context(LAYERS)?;
    let all: Vec<usize> = (0..info.experts).collect();
    let mut experts = chosen(&design.experts, &all, |id| check_expert(id, info)).context(EXPERTS)?;
    experts.retain(|&expert| Some(expert) != design.replacement);
    ensure!(!experts.is_empty(), "{EXPERTS} names only the replacement, which cannot replace itself");
    let in_layer = |layer| experts.iter().map(move |&expert| vec![Cell { layer, expert, replacement: None }]);
    Ok(layers.into_iter().flat_map(in_layer).collect())
}

/// Returns the user's set and then the random sets. A random set has as many experts in each layer as the user's, and
/// may share some with it. No two sets are equal.
fn sets(design: &Design, cells: &str, info: &ModelInfo) -> Result<Vec<Vec<Cell>>> {
    let given: Vec<Cell> = cells.split(',').map(|cell| Cell::parse(cell, info)).collect::<Result<_>>()?;
    let as_ablated: Vec<Cell> = given.iter().map(|&cell| with_replacement(design, cell, info)).collect();
    check_together(design.mode, &as_ablated, info)?;
    let mut counts = BTreeMap::<usize, usize>::new();
    given.iter().for_each(|cell| *counts.entry(cell.layer).or_default() += 1);
    let pool: Vec<usize> = (0..info.experts).filter(|&expert| Some(expert) != design.replacement).collect();
    let random = |set: usize| {
        let in_layer = |(&layer, &count): (&usize, &usize)| {
            let drawn = Draws::new(design.seed, Use::Set, [set, layer]).subset(count, pool.len());
            drawn.into_iter().map(|at| Cell { layer, expert: pool[at], replacement: None }).collect::<Vec<_>>()
        };
        counts.iter().flat_map(in_layer).collect()
    };
    let mut seen = BTreeSet::from([given.iter().copied().collect::<BTreeSet<Cell>>()]);
    let is_new = |set: &Vec<Cell>| seen.insert(set.iter().copied().collect());
    let others: Vec<_> =
        (1..=DRAWS_FOR_A_SET * design.random_sets).map(random).filter(is_new).take(design.random_sets).collect();
    Ok([vec![given], others].concat())
}

fn with_replacement(design: &Design, cell: Cell, info: &ModelInfo) -> Cell {
    let draw = || {
        let step = Draws::new(design.seed, Use::Replacement, [cell.layer, cell.expert]).below(info.experts - 1);
        (cell.expert + 1 + step) % info.experts
    };
    Cell { replacement: (design.mode == Mode::Swap).then(|| design.replacement.unwrap_or_else(draw)), ..cell }
}

fn chosen(list: &Option<String>, all: &[usize], check: impl Fn(i64) -> Result<usize>) -> Result<BTreeSet<usize>> {
    let Some(list) = list else { return Ok(all.iter().copied().collect()) };
    let ids: BTreeSet<usize> = parse_integers(list)?.into_iter().map(check).collect::<Result<_>>()?;
    ensure!(!ids.is_empty(), "the list is empty");
    Ok(ids)
}
