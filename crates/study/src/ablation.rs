//! What jobs ask of the `ablate` probe, which does all ablation.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use kengine_engine::ModelInfo;
use kengine_host::{PassOption, Probe};
use kengine_store::plan::Mode;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Session;
use crate::probes::OwnProbe;

/// One expert of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cell {
    pub layer: usize,
    pub expert: usize,
    /// The expert that runs in place of this one. Only a swap has one.
    pub replacement: Option<usize>,
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.layer, self.expert)?;
        self.replacement.map_or(Ok(()), |replacement| write!(f, ":{replacement}"))
    }
}

impl Cell {
    pub(crate) fn checked(layer: i64, expert: i64, info: &ModelInfo) -> Result<Self> {
        Ok(Self { layer: check_layer(layer, info)?, expert: check_expert(expert, info)?, replacement: None })
    }

    /// Parses `layer:expert`, and checks that the model has that expert.
    pub(crate) fn parse(text: &str, info: &ModelInfo) -> Result<Self> {
        let numbers: Option<Vec<i64>> = text.split(':').map(|number| number.trim().parse().ok()).collect();
        let Some(&[layer, expert]) = numbers.as_deref() else { bail!("\"{text}\" is not layer:expert, such as 3:7") };
        Self::checked(layer, expert, info)
    }
}

pub(crate) fn check_has_experts(info: &ModelInfo) -> Result<()> {
    ensure!(!info.expert_layers.is_empty(), "the model has no experts");
    Ok(())
}

pub(crate) fn check_layer(layer: i64, info: &ModelInfo) -> Result<usize> {
    check_has_experts(info)?;
    let layers = &info.expert_layers;
    usize::try_from(layer).ok().filter(|layer| layers.contains(layer)).with_context(|| {
        let (first, last) = (layers.first().unwrap_or(&0), layers.last().unwrap_or(&0));
        format!("layer {layer} has no experts: the model has them in layers {first} to {last}")
    })
}

pub(crate) fn check_expert(expert: i64, info: &ModelInfo) -> Result<usize> {
    check_has_experts(info)?;
    let known = usize::try_from(expert).ok().filter(|&expert| expert < info.experts);
    known.with_context(|| format!("expert {expert} does not exist: a layer has experts 0 to {}", info.experts - 1))
}

/// Fails unless `cells` can be ablated at once.
pub(crate) fn check_together(mode: Mode, cells: &[Cell], info: &ModelInfo) -> Result<()> {
    let mut seen = BTreeSet::new();
    for &Cell { layer, expert, replacement } in cells {
        ensure!(seen.insert((layer, expert)), "the cell {layer}:{expert} is given twice");
        ensure!(replacement != Some(expert), "expert {expert} cannot be its own replacement");
    }
    let seen: Vec<_> = seen.into_iter().collect();
    for in_layer in seen.chunk_by(|a, b| a.0 == b.0) {
        let (layer, left) = (in_layer[0].0, info.experts - in_layer.len());
        ensure!(
            mode != Mode::Mask || left >= info.top_k,
            "that leaves {left} experts in layer {layer}, but the model chooses {}",
            info.top_k
        );
    }
    Ok(())
}

/// Formats cells as the probe's option `cells` takes them. After `most` cells the list ends in dots.
pub(crate) fn spell(cells: &[Cell], most: usize) -> String {
    let shown = cells.iter().take(most).map(Cell::to_string);
    shown.chain((cells.len() > most).then(|| "...".into())).collect::<Vec<_>>().join(",")
}

/// Loads the `ablate` probe for passes that each set their own cells. Without a `mode`, each pass sets that too.
pub(crate) fn load_probe(session: &Session, mode: Option<Mode>) -> Result<Probe> {
    let mut probe = OwnProbe { name: "ablate", options: Vec::new() }.load(session)?;
    probe.let_vary("cells");
    match mode {
        Some(mode) => probe.set("mode", &mode.to_string())?,
        None => probe.let_vary("mode"),
    }
    Ok(probe)
}

/// Loads the `ablate` probe so that the model runs as a checkpoint without these cells would.
pub(crate) fn masking_probe(session: &Session, cells: &[Cell]) -> Result<Probe> {
    let options = vec![("mode", Mode::Mask.to_string()), ("cells", spell(cells, usize::MAX))];
    OwnProbe { name: "ablate", options }.load(session)
}

pub(crate) fn pass_options(probe: &Probe, mode: Mode, cells: &[Cell]) -> Result<Vec<PassOption>> {
    Ok(vec![probe.pass_option("mode", &json!(mode))?, probe.pass_option("cells", &json!(spell(cells, usize::MAX)))?])
}
