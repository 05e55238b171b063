//! Chooses the experts to remove: those that a sweep ranks lowest, or those that the user lists.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_base::setting::{BY, KEEP, REMOVE};
use kengine_corpus::open_lines;
use kengine_engine::ModelInfo;
use kengine_store::Guard;
use kengine_store::plan::{Choice, Mode, Ranking};
use serde::Deserialize;

use crate::Cell;
use crate::ablation::check_together;
use crate::statistics::{Draws, Use};
use crate::sweep::{self, CellFigures, Impact};

/// The sweep's figures, by layer and expert.
pub(super) type Evidence = BTreeMap<(usize, usize), CellFigures>;

/// Collects the sweep's figures. For a cell that was measured twice, [`kengine_store::Basis::gives_way`] says which one counts.
pub(super) fn evidence(rows: &[CellFigures]) -> Evidence {
    let mut evidence = Evidence::new();
    for &row in rows {
        let with_check = |first: &mut CellFigures| {
            let (Impact { kl, delta_nll, .. }, basis) = (first.impact, first.basis());
            let best = |first, check| if basis.gives_way(first, check) { check } else { first };
            let (kl, delta_nll) = (best(kl, row.impact.kl), best(delta_nll, row.impact.delta_nll));
            *first = CellFigures { impact: Impact { kl, delta_nll, ..row.impact }, ..row };
        };
        evidence.entry((row.cell.layer, row.cell.expert)).and_modify(with_check).or_insert(row);
    }
    evidence
}

/// Returns the cells to remove, in ascending order. Every layer loses the same number of experts.
pub(super) fn removed(
    choice: &Choice,
    guard: &Guard,
    evidence: &Evidence,
    info: &ModelInfo,
    seed: u64,
) -> Result<Vec<Cell>> {
    let mut removed = match choice {
        &Choice::Keep { count, by } => {
            let ModelInfo { top_k, experts, .. } = *info;
            ensure!(
                (top_k..=experts).contains(&count),
                "{KEEP} is {count}, but must be from {top_k}, which the model chooses, to the {experts} experts that \
                 a layer has"
            );
            let groups = info.expert_groups;
            ensure!(
                count.is_multiple_of(groups),
                "{KEEP} is {count}, but the model's experts compete in {groups} groups, which must each keep as many"
            );
            let spared = if by.is_causal() { unchecked_super_experts(evidence) } else { Vec::new() };
            let worth = |layer, expert| match spared.contains(&Cell { layer, expert, replacement: None }) {
                true => Ok(f64::INFINITY),
                false => worth(by, (layer, expert), evidence, seed),
            };
            weakest(info, count, worth)?
        }
        Choice::Remove(list) => listed(list, info, guard).context(REMOVE)?,
    };
    removed.sort();
    Ok(removed)
}

pub(super) fn super_experts(evidence: &Evidence) -> Vec<Cell> {
    sweep::super_experts(&Vec::from_iter(evidence.values().copied()))
}

/// A gradient or token scope can rank a super expert among the weakest, so none is removed on such a figure.
fn unchecked_super_experts(evidence: &Evidence) -> Vec<Cell> {
    let is_unchecked = |cell: &Cell| evidence[&(cell.layer, cell.expert)].can_miss_super_expert();
    super_experts(evidence).into_iter().filter(is_unchecked).collect()
}

/// Returns the cells that go if each layer keeps its `count` experts of most worth, as many in each group of experts. A
/// tie goes to the lower expert id.
pub(super) fn weakest(
    info: &ModelInfo,
    count: usize,
    worth: impl Fn(usize, usize) -> Result<f64>,
) -> Result<Vec<Cell>> {
    let (mut cells, groups) = (Vec::new(), info.expert_groups);
    for &layer in &info.expert_layers {
        let mut worths: Vec<(usize, f64)> =
            (0..info.experts).map(|expert| Ok((expert, worth(layer, expert)?))).collect::<Result<_>>()?;
        for group in worths.chunks_mut(info.experts / groups) {
            group.sort_by(|a, b| b.1.total_cmp(&a.1));
            cells.extend(group[count / groups..].iter().map(|&(expert, _)| Cell { layer, expert, replacement: None }));
        }
    }
    cells.sort();
    Ok(cells)
}

/// Says how important an expert is. One that is used but was not measured is worth most, and one that no token chose
/// least.
fn worth(by: Ranking, (layer, expert): (usize, usize), evidence: &Evidence, seed: u64) -> Result<f64> {
    if by == Ranking::Random {
        return Ok(Draws::new(seed, Use::Pruning, [layer, expert]).below(u32::MAX as usize) as f64);
    }
    let row = evidence.get(&(layer, expert)).with_context(|| {
        format!("the sweep has no figures for the cell {layer}:{expert}: ranking needs every expert of every layer")
    })?;
    ensure!(!by.is_causal() || row.scope.is_some(), "the sweep has only proxies: use {BY} reap or {BY} frequency");
    let figure = match by {
        Ranking::Kl => row.impact.kl,
        Ranking::DeltaNll => row.impact.delta_nll,
        Ranking::Reap => row.proxies.reap,
        Ranking::MeanNorm => row.proxies.mean_norm,
        Ranking::Frequency | Ranking::Random => Some(row.proxies.frequency),
    };
    Ok(figure.unwrap_or(if row.proxies.routed > 0 { f64::INFINITY } else { f64::NEG_INFINITY }))
}

fn listed(list: &str, info: &ModelInfo, guard: &Guard) -> Result<Vec<Cell>> {
    let is_file = Path::new(list).exists() || !list.contains([':', '[']);
    let cells = if is_file { read_file(list, info, guard)? } else { parse(list, info)? };
    ensure!(!cells.is_empty(), "it lists no experts");
    check_together(Mode::Mask, &cells, info)?;
    let count = |layer: usize| cells.iter().filter(|cell| cell.layer == layer).count();
    for &[layer, next] in info.expert_layers.array_windows() {
        ensure!(
            count(layer) == count(next),
            "it lists {} experts of layer {layer} and {} of layer {next}, but a checkpoint has as many in every layer",
            count(layer),
            count(next)
        );
    }
    Ok(cells)
}

fn read_file(path: &str, info: &ModelInfo, guard: &Guard) -> Result<Vec<Cell>> {
    let (name, mut lines) = open_lines(Some(Path::new(path)), "list of experts", guard)?;
    let (mut cells, mut json) = (Vec::new(), String::new());
    let mut read_all = || {
        while let Some(line) = lines.next_filled()? {
            if !json.is_empty() || (cells.is_empty() && line.starts_with(['[', '{'])) {
                json += &line;
            } else {
                cells.extend(parse(&line, info)?);
            }
        }
        anyhow::Ok(())
    };
    read_all().with_context(|| format!("{name}, line {}", lines.number()))?;
    if json.is_empty() { Ok(cells) } else { parse(&json, info).context(name) }
}

/// Parses cells that are separated by commas or spaces, or JSON pairs, either bare or as in `pruning.json`.
fn parse(text: &str, info: &ModelInfo) -> Result<Vec<Cell>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected [layer, expert] pairs, by themselves or under \"removed\"")]
    enum Pairs {
        Bare(Vec<[i64; 2]>),
        Named { removed: Vec<[i64; 2]> },
    }
    if text.starts_with(['[', '{']) {
        let (Pairs::Bare(pairs) | Pairs::Named { removed: pairs }) = serde_json::from_str(text)?;
        return pairs.into_iter().map(|[layer, expert]| Cell::checked(layer, expert, info)).collect();
    }
    let cells = text.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|cell| !cell.is_empty());
    cells.map(|cell| Cell::parse(cell, info)).collect()
}
