//! Packs the table `contrasts`.

use anyhow::{Context, Result};
use kengine_store::StoredTable;
use serde_json::Value as Json;

use super::cells::{Cells, Place, number};
use super::parts::Part;
use crate::packed::{Packed, Packer};

const COPIED: [&str; 5] = ["is_estimate", "rest_kl", "contrast", "contrast_low", "contrast_high"];

/// Packs the contrasts of `parts`, in order of part and rank. The column `row` is the row in `cells` of the
/// measurement that the contrast comes from.
pub(super) fn pack(table: &StoredTable, cells: &Cells, parts: &[Part]) -> Result<Packed> {
    let mut packer = Packer::for_rows(&[&["part", "row"][..], &COPIED].concat(), cells.rows.len() * (parts.len() - 1));
    let mut part = 0;
    for fields in table.rows()? {
        let fields = Json::Object(fields?);
        if fields["rank"] == 1 {
            // A value may have no contrasts at all, and the last values may not be shown.
            let Some(next) = (part + 1..parts.len()).find(|&next| parts[next].is_named_in(&fields)) else { break };
            part = next;
        }
        let cell = fields["layer"].as_u64().zip(fields["expert"].as_u64());
        let (layer, expert) = cell.with_context(|| format!("{} is damaged", table.path.display()))?;
        let Place { first, check } = cells.place(layer as usize, expert as usize)?;
        let is_exact_sequence = fields["method"] == "exact" && fields["scope"] == "sequence";
        let place = [part, check.filter(|_| is_exact_sequence).unwrap_or(first)].map(|index| Some(index as f64));
        packer.push(place.into_iter().chain(COPIED.map(|name| number(&fields[name]))))?;
    }
    packer.finish()
}
