//! Finds the tokens that an ablation changes, without running the model.

use anyhow::Result;
use kengine_engine::{Row, Slot};
use kengine_host::ProbeSet;
use kengine_store::plan::Mode;

use super::targets::Target;
use crate::Cell;
use crate::measure::Baseline;

/// Returns, for each token, the lowest layer in which `target` alters what the untouched model did.
///
/// The probe routes the untouched scores of the tokens within reach again, and the outcomes are compared, since an expert that was not chosen
/// can still affect the routing weights. `pass` must be open in `ablator`.
pub(super) fn changes(
    baseline: &Baseline,
    target: &Target,
    mode: Mode,
    pass: u32,
    ablator: &mut ProbeSet,
) -> Result<Vec<Option<usize>>> {
    let (mut changes, size) = (vec![None; baseline.tokens.len()], baseline.batch);
    for cells in target.by_layer() {
        let layer = cells[0].layer;
        let routings = baseline.routings(layer)?;
        // Zeroing leaves the routing as it is, so it changes exactly the tokens that chose the expert.
        let is_zeroed =
            |slot: &Slot| mode == Mode::Zero && cells.iter().any(|&Cell { expert, .. }| expert == slot.expert as usize);
        let reach =
            baseline.reach(layer, cells.iter().map(|cell| cell.expert), matches!(mode, Mode::Mask | Mode::RouteAround));
        for tokens in reach.chunk_by(|a, b| a / size == b / size) {
            let (before, places) =
                (&routings[tokens[0] / size], Vec::from_iter(tokens.iter().map(|token| token % size)));
            let rows = Vec::from_iter(tokens.iter().map(|&token| Row { pass, ..baseline.tokens[token].row }));
            let (after, top_k) = (before.scores().of_rows(&places).route_with(ablator, layer, &rows)?, before.top_k());
            for (&token, after) in tokens.iter().zip(after.slots().chunks_exact(top_k)) {
                let before = &before.slots()[token % size * top_k..][..top_k];
                if before != after || before.iter().flatten().any(is_zeroed) {
                    changes[token].get_or_insert(layer);
                }
            }
        }
    }
    Ok(changes)
}
