//! Finds the experts whose output dwarfs that of the others in their layer.
//!
//! Such a super expert writes the massive activations that attention sinks rest on. Without it all later tokens
//! collapse, which neither a gradient nor token scope can see.

use kengine_store::caveats::SUPER_EXPERT_REAP;
use kengine_store::plan::{Method, Scope};

use super::CellFigures;
use crate::Cell;
use crate::statistics::median;

impl CellFigures {
    pub(crate) fn can_miss_super_expert(&self) -> bool {
        self.method == Some(Method::Gradient) || self.scope == Some(Scope::Token)
    }
}

/// Returns the super experts of a map, whose rows must be in the order of their layers.
pub(crate) fn super_experts(map: &[CellFigures]) -> Vec<Cell> {
    let mut found = Vec::new();
    for layer in map.chunk_by(|a, b| a.cell.layer == b.cell.layer) {
        let least = median(layer.iter().filter_map(|row| row.proxies.reap)).map(|reap| reap * SUPER_EXPERT_REAP);
        let is_super = |row: &&CellFigures| least.is_some() && row.proxies.reap > least;
        found.extend(layer.iter().filter(is_super).map(|row| Cell { replacement: None, ..row.cell }));
    }
    found
}

/// Returns the layer and the expert of each super expert whose effect the map may understate, and that no row of
/// `measured` has measured again.
pub(super) fn unchecked(map: &[CellFigures], measured: &[CellFigures]) -> Vec<[usize; 2]> {
    let is_checked = |cell: &[usize; 2]| measured.iter().any(|row| [row.cell.layer, row.cell.expert] == *cell);
    let cells = if map.iter().any(CellFigures::can_miss_super_expert) { super_experts(map) } else { Vec::new() };
    cells.into_iter().map(|cell| [cell.layer, cell.expert]).filter(|cell| !is_checked(cell)).collect()
}
