//! The tokens that each cell of a sweep matters most for.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};

use anyhow::{Context, Result};
use kengine_store::names::{CELL_ITEMS, CORPUS_FILE};
use kengine_store::plan::Design;
use kengine_store::{Sequence, StoredRun, StoredTable, Words, plain_file};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::summaries;

const FOR_A_CELL: usize = 5;

/// In a sweep with more cells than this, each cell gets fewer peaks.
const MANY_CELLS: usize = 4096;
const FOR_ONE_OF_MANY: usize = 3;

#[derive(Serialize, Deserialize)]
pub(crate) struct Peak {
    layer: usize,
    expert: usize,
    scope: String,
    method: Option<String>,
    item: usize,
    #[serde(alias = "peak_position")]
    position: usize,
    #[serde(alias = "peak_kl")]
    kl: f64,
}

/// Collects each cell's tokens with the largest KL, and adds the text around them to `words`.
pub(crate) fn gather(run: &StoredRun, words: &mut Words) -> Result<Vec<Peak>> {
    let StoredRun { folder, record } = run;
    if !record.sweep.as_ref().is_some_and(Design::has_map_of_effects) {
        return Ok(Vec::new());
    }
    let table = StoredTable::named(folder, CELL_ITEMS, run.format());
    let is_large = record.summary_as::<summaries::Sweep>()?.cells > MANY_CELLS;
    let mut by_cell = BTreeMap::<_, Vec<Peak>>::new();
    for row in table.rows()? {
        let Some(row) = Some(row?).filter(|row| row.get("peak_position").is_some_and(Json::is_u64)) else { continue };
        let peak =
            Peak::deserialize(Json::Object(row)).with_context(|| format!("{} is damaged", table.path.display()))?;
        let best = by_cell.entry((peak.layer, peak.expert, peak.scope.clone(), peak.method.clone())).or_default();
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
