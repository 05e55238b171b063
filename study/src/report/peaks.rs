//! The tokens that each cell of a sweep matters most for.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::Words;
use crate::folder::{plain_file, table_format};
use crate::input::Sequence;
use crate::sweep::{CELL_ITEMS, CORPUS_FILE};
use crate::table::StoredTable;

const FOR_A_CELL: usize = 5;
/// Past this many cells, each has fewer.
const MANY_CELLS: usize = 4096;
const FOR_ONE_OF_MANY: usize = 3;

#[derive(Serialize, Deserialize)]
pub(super) struct Peak {
    layer: usize,
    expert: usize,
    scope: String,
    item: usize,
    #[serde(alias = "peak_position")]
    position: usize,
    #[serde(alias = "peak_kl")]
    kl: f64,
}

/// Adds their contexts to `words`.
pub(super) fn gather(folder: &Path, record: &Json, words: &mut Words) -> Result<Vec<Peak>> {
    let table = StoredTable::named(folder, CELL_ITEMS, table_format(record));
    if record["job"] != "sweep" || !record["sweep"]["together"].is_null() || record["sweep"]["proxies_only"] == true {
        return Ok(Vec::new());
    }
    let is_large = record["summary"]["cells"].as_u64().is_some_and(|cells| cells > MANY_CELLS as u64);
    let mut by_cell = BTreeMap::<_, Vec<Peak>>::new();
    for row in table.rows()? {
        let Some(row) = Some(row?).filter(|row| row.get("peak_position").is_some_and(Json::is_u64)) else { continue };
        let peak =
            Peak::deserialize(Json::Object(row)).with_context(|| format!("{} is damaged", table.path.display()))?;
        let best = by_cell.entry((peak.layer, peak.expert, peak.scope.clone())).or_default();
        best.insert(best.partition_point(|other| other.kl >= peak.kl), peak);
        best.truncate(if is_large { FOR_ONE_OF_MANY } else { FOR_A_CELL });
    }
    let peaks: Vec<Peak> = by_cell.into_values().flatten().collect();

    let mut positions = BTreeMap::<usize, Vec<usize>>::new();
    peaks.iter().for_each(|peak| positions.entry(peak.item).or_default().push(peak.position));
    let mut add_contexts = || {
        for (item, line) in BufReader::new(plain_file(&folder.join(CORPUS_FILE))?).lines().enumerate() {
            let Some(positions) = positions.get(&item) else { continue };
            let Sequence { tokens, .. } = serde_json::from_str(&line?)?;
            positions.iter().for_each(|&position| words.add_context(item, position, &tokens));
        }
        anyhow::Ok(())
    };
    add_contexts().with_context(|| format!("cannot read {}", folder.join(CORPUS_FILE).display())).map(|()| peaks)
}
