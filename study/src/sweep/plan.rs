//! What the user asks of a sweep, and the targets that it comes to on a model.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use kengine_engine::ModelInfo;
use kengine_host::parse_integers;
use serde::{Deserialize, Serialize};

use crate::ablation::{check_expert, check_has_experts, check_layer, check_together};
use crate::statistics::{Draws, Use};
use crate::{Cell, Destination, Input, Mode, ModelSettings};

/// Then the search gives up, since there may be fewer different sets than were asked for.
const DRAWS_FOR_A_SET: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    /// At every position at once.
    Sequence,
    /// At one token at a time, while those before it stay untouched.
    Token,
}

impl std::fmt::Display for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    /// As it was typed, for the record.
    pub command: Vec<String>,
    pub model: ModelSettings,
    pub destination: Destination,
    pub input: Input,
    /// The labels to give figures for.
    pub by: Vec<String>,
    pub design: Design,
    pub shard: Option<crate::shard::Shard>,
}

/// All that decides the numbers, besides the model and the corpus.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Design {
    pub mode: Mode,
    pub scope: Scope,
    /// Lists such as `0-3,7`. `None` is all.
    pub layers: Option<String>,
    pub experts: Option<String>,
    /// For a swap. `None` draws one for each cell.
    pub replacement: Option<usize>,
    /// The most tokens to compute again for a target, at token scope.
    pub samples: Option<usize>,
    /// How many of the strongest cells to measure again at sequence scope.
    pub confirm: usize,
    /// Cells such as `3:7,5:1` to ablate at once, instead of making a map.
    pub together: Option<String>,
    pub random_sets: usize,
    pub proxies_only: bool,
    pub seed: u64,
}

/// Cells that are ablated at once, ascending. There is at least one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Target(pub Vec<Cell>);

impl Target {
    pub fn first_layer(&self) -> usize {
        self.0[0].layer
    }

    pub fn by_layer(&self) -> impl Iterator<Item = &[Cell]> {
        self.0.chunk_by(|a, b| a.layer == b.layer)
    }
}

impl Design {
    pub(super) fn check(&self) -> Result<()> {
        let is_token = self.scope == Scope::Token;
        ensure!(is_token || self.samples.is_none(), "--samples needs --scope token");
        ensure!(is_token || self.confirm == 0, "--confirm needs --scope token");
        ensure!(self.mode == Mode::Swap || self.replacement.is_none(), "--replacement needs --mode swap");
        Ok(())
    }

    /// A target for each cell of the map, or else the user's set and then the random ones.
    pub(super) fn targets(&self, info: &ModelInfo) -> Result<Vec<Target>> {
        check_has_experts(info)?;
        if let Some(replacement) = self.replacement {
            check_expert(replacement as i64, info).context("--replacement")?;
        }
        ensure!(self.mode != Mode::Swap || info.experts > 1, "a swap needs a second expert");
        let sets = match &self.together {
            Some(cells) => self.sets(cells, info).context("--together")?,
            None => self.map(info)?,
        };
        let target = |cells: Vec<Cell>| {
            let mut cells: Vec<Cell> = cells.into_iter().map(|cell| self.with_replacement(cell, info)).collect();
            cells.sort();
            check_together(self.mode, &cells, info).with_context(|| format!("--mode {}", self.mode))?;
            Ok(Target(cells))
        };
        sets.into_iter().map(target).collect()
    }

    fn map(&self, info: &ModelInfo) -> Result<Vec<Vec<Cell>>> {
        let layers = chosen(&self.layers, &info.expert_layers, |id| check_layer(id, info)).context("--layers")?;
        let all: Vec<usize> = (0..info.experts).collect();
        let mut experts = chosen(&self.experts, &all, |id| check_expert(id, info)).context("--experts")?;
        experts.retain(|&expert| Some(expert) != self.replacement);
        ensure!(!experts.is_empty(), "--experts names only the replacement, which cannot replace itself");
        let in_layer = |layer| experts.iter().map(move |&expert| vec![Cell { layer, expert, replacement: None }]);
        Ok(layers.into_iter().flat_map(in_layer).collect())
    }

    /// A random set has as many experts in each layer as the user's, and may share some with it. No two are equal.
    fn sets(&self, cells: &str, info: &ModelInfo) -> Result<Vec<Vec<Cell>>> {
        let given: Vec<Cell> = cells.split(',').map(|cell| Cell::parse(cell, info)).collect::<Result<_>>()?;
        let as_ablated: Vec<Cell> = given.iter().map(|&cell| self.with_replacement(cell, info)).collect();
        check_together(self.mode, &as_ablated, info)?;
        let mut counts = BTreeMap::<usize, usize>::new();
        given.iter().for_each(|cell| *counts.entry(cell.layer).or_default() += 1);
        let pool: Vec<usize> = (0..info.experts).filter(|&expert| Some(expert) != self.replacement).collect();
        let random = |set: usize| {
            let in_layer = |(&layer, &count): (&usize, &usize)| {
                let drawn = Draws::new(self.seed, Use::Set, [set, layer]).subset(count, pool.len());
                drawn.into_iter().map(|at| Cell { layer, expert: pool[at], replacement: None }).collect::<Vec<_>>()
            };
            counts.iter().flat_map(in_layer).collect()
        };
        let mut seen = BTreeSet::from([given.iter().copied().collect::<BTreeSet<Cell>>()]);
        let is_new = |set: &Vec<Cell>| seen.insert(set.iter().copied().collect());
        let others: Vec<_> =
            (1..=DRAWS_FOR_A_SET * self.random_sets).map(random).filter(is_new).take(self.random_sets).collect();
        Ok([vec![given], others].concat())
    }

    fn with_replacement(&self, cell: Cell, info: &ModelInfo) -> Cell {
        let draw = || {
            let step = Draws::new(self.seed, Use::Replacement, [cell.layer, cell.expert]).below(info.experts - 1);
            (cell.expert + 1 + step) % info.experts
        };
        Cell { replacement: (self.mode == Mode::Swap).then(|| self.replacement.unwrap_or_else(draw)), ..cell }
    }
}

fn chosen(list: &Option<String>, all: &[usize], check: impl Fn(i64) -> Result<usize>) -> Result<BTreeSet<usize>> {
    let Some(list) = list else { return Ok(all.iter().copied().collect()) };
    let ids: BTreeSet<usize> = parse_integers(list)?.into_iter().map(check).collect::<Result<_>>()?;
    ensure!(!ids.is_empty(), "the list is empty");
    Ok(ids)
}
