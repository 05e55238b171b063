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
/// The probe routes the untouched scores again and the outcomes are compared, since an expert that was not chosen
/// can still affect the routing weights. `pass` must be open in `ablator`.
pub(super) fn changes(
    baseline: &Baseline,
    target: &Target,
    mode: Mode,
    pass: u32,
    ablator: &mut ProbeSet,
) -> Result<Vec<Option<usize>>> {
    let rows: Vec<Row> = baseline.tokens.iter().map(|token| Row { pass, ..token.row }).collect();
    let mut changes = vec![None; rows.len()];
    for cells in target.by_layer() {
        let layer = cells[0].layer;
        let routings = baseline.routings(layer)?;
        // Zeroing leaves the routing as it is, so it changes exactly the tokens that chose the expert.
        let is_zeroed =
            |slot: &Slot| mode == Mode::Zero && cells.iter().any(|&Cell { expert, .. }| expert == slot.expert as usize);
        for ((before, rows), changes) in
            routings.iter().zip(rows.chunks(baseline.batch)).zip(changes.chunks_mut(baseline.batch))
        {
            let after = before.scores().clone().route_with(ablator, layer, rows)?;
            let [before, after] = [before, &after].map(|routing| routing.slots().chunks_exact(routing.top_k()));
            for ((before, after), change) in before.zip(after).zip(changes) {
                if before != after || before.iter().flatten().any(is_zeroed) {
                    change.get_or_insert(layer);
                }
            }
        }
    }
    Ok(changes)
}
