//! A folder's tables by column, cut to what a page can hold.

use std::collections::{BinaryHeap, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use kengine_store::names::{
    ALIGNMENT, BASELINES, CELL_ITEMS, CORPUS_FILE, FLIPS, GENERATIONS_FILE, LABELS, LAYERS, MATCHED_SETS,
    MATCHED_SETS_BY_LABEL, OWN_ERRORS, PATCHES, SETS, SETS_BY_LABEL, STAGES,
};
use kengine_store::{Format, Rows, StoredRun, StoredTable, Words, files_under};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value as Json};

use crate::routes;

const MAX_ROWS: usize = Words::SHOWN_ROWS;
const MAX_BYTES: usize = 2 << 20;

/// The tables that charts and rankings are made from, which therefore have a far higher limit on rows.
const CHARTED: [&str; 11] = [
    PATCHES,
    BASELINES,
    ALIGNMENT,
    LABELS,
    SETS,
    SETS_BY_LABEL,
    MATCHED_SETS,
    MATCHED_SETS_BY_LABEL,
    STAGES,
    LAYERS,
    OWN_ERRORS,
];
const MAX_CHARTED_ROWS: usize = 200_000;
const MAX_CHARACTERS: usize = 2000;
const MAX_ELEMENTS: usize = 64;

/// JavaScript would round a larger integer, so such a value is sent as a string.
const MAX_EXACT_INTEGER: u64 = 1 << 53;

#[derive(Serialize)]
pub(crate) struct Shown {
    name: String,
    probe: Option<String>,
    rows: u64,
    columns: Vec<String>,
    /// Each column as a JSON array, which as text takes a tenth of the memory that its values would.
    values: Vec<Box<RawValue>>,
}

pub(crate) fn gather(run: &StoredRun) -> Result<Vec<Shown>> {
    let (StoredRun { folder, record }, format, mut shown) = (run, run.format(), Vec::new());
    for entry in &record.outputs {
        if let Some(probe) =
            record.probes.iter().find(|probe| probe.name == *entry && !probe.is_built_in(routes::PROBE))
        {
            let files = files_under(folder, Path::new(&entry))?.into_iter();
            // A file that does not parse as a table is a raw stream with a table's extension, and is skipped.
            let tables = files.filter_map(|path| StoredTable::at(folder.join(path), format));
            shown.extend(tables.filter_map(|table| show(&table, Some(&probe.name)).ok()));
        } else if entry != CORPUS_FILE && *entry != format.file_name(CELL_ITEMS) {
            let format = if entry == GENERATIONS_FILE { Format::Jsonl } else { format };
            shown.extend(StoredTable::at(folder.join(entry), format).map(|table| show(&table, None)).transpose()?);
        }
    }
    Ok(shown)
}

fn show(table: &StoredTable, probe: Option<&str>) -> Result<Shown> {
    let name = table.path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let is_charted = probe.is_none() && CHARTED.contains(&&name[..]);
    let is_shown =
        |column: &&String| probe.is_some() || !(table.path.ends_with(GENERATIONS_FILE) && column.ends_with("_ids"));
    let (mut columns, mut values, mut bytes) = (Vec::new(), Vec::new(), 0);
    let (count, mut rows) = (table.count()?, table.rows()?);
    if probe.is_none() && name == FLIPS && count > MAX_ROWS as u64 {
        let is_hard =
            |row: &Result<Map<String, Json>>| row.as_ref().is_ok_and(|row| row.get("hard") == Some(&true.into()));
        rows = Box::new(rows.filter(is_hard).chain(table.rows()?.filter(move |row| !is_hard(row))));
    }
    if probe.is_some() {
        rows = earliest(table).unwrap_or(rows);
    }
    for row in rows.take(if is_charted { MAX_CHARTED_ROWS } else { MAX_ROWS }) {
        let mut row = row?;
        if columns.is_empty() {
            columns = row.keys().filter(is_shown).cloned().collect();
            values = vec![String::new(); columns.len()];
        }
        for (column, values) in columns.iter().zip(&mut values) {
            let cell = shortened(row.get_mut(column).map(Json::take).unwrap_or_default()).to_string();
            bytes += if is_charted { 0 } else { cell.len() };
            values.extend([if values.is_empty() { "" } else { "," }, &cell]);
        }
        if bytes > MAX_BYTES {
            break;
        }
    }
    let values = values.iter().map(|cells| RawValue::from_string(format!("[{cells}]"))).collect::<Result<_, _>>()?;
    Ok(Shown { name, probe: probe.map(str::to_owned), rows: count, columns, values })
}

/// Returns a table's first rows by pass and position, since the order in a probe's file depends on the batches.
fn earliest(table: &StoredTable) -> Result<Rows> {
    let first = table.rows()?.next().context("it is empty")??;
    let find = |names: &[&'static str]| names.iter().copied().find(|name| first.get(*name).is_some_and(Json::is_u64));
    let pass = find(&["pass", "item"]).context("it is not by pass")?;
    let (mut keys, mut index) = (BinaryHeap::new(), 0);
    table.scan([pass, find(&["position"]).unwrap_or(pass)], |key| {
        keys.push((key.map(|part| part as u64), index));
        index += 1;
        if keys.len() > MAX_ROWS {
            keys.pop();
        }
        Ok(())
    })?;
    let places: HashMap<usize, usize> = keys.into_sorted_vec().into_iter().map(|(_, index)| index).zip(0..).collect();
    let mut rows = vec![Map::new(); places.len()];
    for (index, row) in table.rows()?.enumerate().take(places.keys().max().map_or(0, |last| last + 1)) {
        if let Some(&place) = places.get(&index) {
            rows[place] = row?.into_iter().map(|(name, cell)| (name, shortened(cell))).collect();
        }
    }
    Ok(Box::new(rows.into_iter().map(Ok)))
}

fn shortened(cell: Json) -> Json {
    match cell {
        Json::String(text) if text.chars().nth(MAX_CHARACTERS).is_some() => {
            text.chars().take(MAX_CHARACTERS).chain(['…']).collect::<String>().into()
        }
        Json::Array(list) => {
            let more = (list.len() > MAX_ELEMENTS).then(|| "…".into());
            list.into_iter().take(MAX_ELEMENTS).map(shortened).chain(more).collect()
        }
        Json::Number(number)
            if number.as_i128().is_some_and(|whole| whole.unsigned_abs() > MAX_EXACT_INTEGER.into()) =>
        {
            number.to_string().into()
        }
        Json::Object(_) => shortened(cell.to_string().into()),
        other => other,
    }
}
