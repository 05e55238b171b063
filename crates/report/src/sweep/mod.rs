//! A sweep's map, for the whole corpus and for each value of a label.

mod cells;
mod contrasts;
mod finding;
mod parts;
mod peaks;

use anyhow::Result;
use kengine_store::names::{CELL_ITEMS, CELLS, CELLS_BY_LABEL, CONTRASTS};
use kengine_store::{StoredRun, StoredTable};
use serde::Serialize;

pub(crate) use finding::sentences;

use crate::packed::Packed;
use cells::Cells;
use parts::{Part, Parts};
use peaks::Peaks;

/// The page holds this many rows of `cells_by_label`, at up to 80 bytes each. That is enough for the 1000 values that a
/// label may have on a model of 768 cells.
const MAX_LABELLED_ROWS: usize = 800_000;

#[derive(Serialize)]
pub(crate) struct Map {
    /// The whole corpus, and then each value of a label that the page has room for.
    parts: Vec<Part>,
    /// The number of values that the page has no room for.
    omitted_parts: usize,
    /// The rows of the table `cells`.
    whole: Packed,
    /// For each row of `whole`, a row for each of the other parts.
    by_label: Option<Packed>,
    contrasts: Option<Packed>,
    peaks: Option<Peaks>,
    #[serde(skip)]
    cells: Cells,
}

/// Returns `None` for a shard that has no cells.
pub(crate) fn gather(run: &StoredRun) -> Result<Option<Map>> {
    let named = |name: &str| StoredTable::named(&run.folder, name, run.format());
    let optional = |name: &str| run.record.outputs.contains(&run.format().file_name(name)).then(|| named(name));
    let (cells, labelled) = (Cells::read(&named(CELLS))?, optional(CELLS_BY_LABEL));
    if cells.rows.is_empty() {
        return Ok(None);
    }
    let parts = Parts::read(run, labelled.as_ref(), cells.rows.len(), MAX_LABELLED_ROWS / cells.rows.len())?;
    let pack_labelled = |table| cells.pack_labelled(table, parts.shown.len() - 1, parts.omitted);
    Ok(Some(Map {
        whole: cells.pack_whole(&named(CELLS))?,
        by_label: labelled.as_ref().map(pack_labelled).transpose()?,
        contrasts: optional(CONTRASTS).map(|table| contrasts::pack(&table, &cells, &parts.shown)).transpose()?,
        peaks: optional(CELL_ITEMS).map(|table| peaks::gather(&run.folder, &table, &cells, &parts)).transpose()?,
        parts: parts.shown,
        omitted_parts: parts.omitted,
        cells,
    }))
}
