//! The tokens that each cell matters most for, in each part of the corpus, and the text that leads up to them.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use kengine_store::names::CORPUS_FILE;
use kengine_store::plan::{Method, Scope};
use kengine_store::{Figure, Sequence, StoredTable, Words};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::cells::{Cells, Place};
use super::parts::Parts;
use crate::inputs;
use crate::packed::{Packed, Packer};

/// A cell has at most this many peaks in each part. A large map has fewer, so that it stays near [`IN_ALL`].
const FOR_A_CELL: usize = 5;
const IN_ALL: usize = 300_000;

#[derive(Serialize)]
pub(super) struct Peaks {
    /// The peaks in order of their row in `cells`, and then with the largest KL first.
    places: Packed,
    /// The tokens around all peaks, in order of item and position.
    excerpts: Packed,
}

/// A row of the table `cell_items`.
#[derive(Deserialize)]
struct CellItem {
    layer: usize,
    expert: usize,
    scope: Scope,
    method: Option<Method>,
    item: u32,
    peak_position: Option<u32>,
    peak_kl: Figure,
}

impl CellItem {
    /// Returns the index of the row in `cells` that this item is a term of.
    fn row(&self, cells: &Cells) -> Result<usize> {
        let Place { first, check } = cells.place(self.layer, self.expert)?;
        let basis = cells.rows[first].basis;
        Ok(check.filter(|_| (basis.scope, basis.method) != (Some(self.scope), self.method)).unwrap_or(first))
    }
}

struct Peak {
    item: u32,
    position: u32,
    kl: f64,
}

/// Keeps the strongest peaks of one row of `cells` after another.
struct Chooser<'a> {
    parts: &'a Parts,
    for_a_cell: usize,
    places: Packer,
    /// The item and position of each peak that was kept.
    kept: BTreeSet<(u32, u32)>,
}

impl Chooser<'_> {
    fn choose(&mut self, row: usize, peaks: &mut Vec<Peak>) -> Result<()> {
        peaks.sort_by(|a, b| b.kl.total_cmp(&a.kl));
        let mut counts = vec![0; self.parts.shown.len()];
        for Peak { item, position, kl } in peaks.drain(..) {
            for part in self.parts.of_item(item as usize) {
                counts[part] += 1;
                if counts[part] <= self.for_a_cell {
                    self.places.push([row as f64, part as f64, item.into(), position.into(), kl])?;
                    self.kept.insert((item, position));
                }
            }
        }
        Ok(())
    }
}

pub(super) fn gather(folder: &Path, table: &StoredTable, cells: &Cells, parts: &Parts) -> Result<Peaks> {
    let maps = cells.rows.len() * parts.shown.len();
    let for_a_cell = (IN_ALL / maps).clamp(1, FOR_A_CELL);
    let places = Packer::for_rows(&["row", "part", "item", "position", "kl"], maps * for_a_cell);
    let mut chooser = Chooser { parts, for_a_cell, places, kept: BTreeSet::new() };
    let (mut row, mut peaks) = (0, Vec::new());
    for fields in table.rows()? {
        let damaged = || format!("{} is damaged", table.path.display());
        let term = CellItem::deserialize(Json::Object(fields?)).with_context(damaged)?;
        let own_row = term.row(cells).with_context(damaged)?;
        ensure!(own_row >= row, "{} is out of order", table.path.display());
        if own_row > row {
            chooser.choose(row, &mut peaks)?;
            row = own_row;
        }
        peaks.extend(term.peak_position.map(|position| Peak { item: term.item, position, kl: term.peak_kl.0 }));
    }
    chooser.choose(row, &mut peaks)?;
    Ok(Peaks { excerpts: excerpts(folder, &chooser.kept)?, places: chooser.places.finish()? })
}

/// Packs the context of each peak. A token that is in several contexts is packed once.
fn excerpts(folder: &Path, peaks: &BTreeSet<(u32, u32)>) -> Result<Packed> {
    let mut packer = Packer::for_rows(&["item", "position", "token"], peaks.len());
    for (item, sequence) in (0..).zip(inputs::json_lines::<Sequence>(&folder.join(CORPUS_FILE))?) {
        let tokens = sequence?.tokens;
        let own = peaks.range((item, 0)..=(item, u32::MAX));
        let positions: BTreeSet<usize> =
            own.flat_map(|&(_, peak)| Words::around(peak as usize, tokens.len())).collect();
        for position in positions {
            packer.push([item.into(), position as f64, tokens[position].into()])?;
        }
    }
    packer.finish()
}
