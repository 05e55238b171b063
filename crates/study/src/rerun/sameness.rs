//! Whether a rerun's file says what the earlier run's did. A later release may add columns and fields to its own files.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Result, ensure};
use kengine_store::names::SWEEP_FILE;
use kengine_store::{ParquetRows, StoredRun, StoredTable, read_json};
use serde_json::Value as Json;

pub(super) fn still_holds(before: &StoredRun, now: &StoredRun, path: &Path) -> Result<bool> {
    let (earlier, later) = (before.folder.join(path), now.folder.join(path));
    if have_same_bytes(&earlier, &later)? {
        return Ok(true);
    }
    if path == Path::new(SWEEP_FILE) {
        return Ok(is_part_of(&read_json(&earlier)?, &read_json(&later)?));
    }
    let is_probes = path.components().count() > 1;
    match StoredTable::at(earlier.clone(), before.format()).zip(StoredTable::at(later.clone(), now.format())) {
        Some((earlier, later)) if !is_probes => {
            let rows = |table: StoredTable| anyhow::Ok(table.rows()?.map(|row| row.map(Json::Object)));
            all_pairs(rows(earlier)?, rows(later)?, is_part_of)
        }
        // Equal Parquet files may have other bytes, since each names the version of the library that wrote it.
        _ if path.extension().is_some_and(|extension| extension == "parquet") => {
            // The rows are compared as text, in which NaN equals NaN.
            let rows = |path: &Path| {
                anyhow::Ok(ParquetRows::new(File::open(path)?)?.rows().map(|row| Ok(format!("{:?}", row?))))
            };
            all_pairs(rows(&earlier)?, rows(&later)?, String::eq)
        }
        _ => Ok(false),
    }
}

/// Whether `later` is `earlier` with perhaps more fields in its objects.
pub(super) fn is_part_of(earlier: &Json, later: &Json) -> bool {
    match (earlier, later) {
        (Json::Object(earlier), Json::Object(later)) => {
            earlier.iter().all(|(key, value)| later.get(key).is_some_and(|other| is_part_of(value, other)))
        }
        (Json::Array(earlier), Json::Array(later)) => {
            earlier.len() == later.len() && earlier.iter().zip(later).all(|(value, other)| is_part_of(value, other))
        }
        _ => earlier == later,
    }
}

fn all_pairs<T>(
    mut earlier: impl Iterator<Item = Result<T>>,
    mut later: impl Iterator<Item = Result<T>>,
    agree: fn(&T, &T) -> bool,
) -> Result<bool> {
    loop {
        match (earlier.next().transpose()?, later.next().transpose()?) {
            (Some(a), Some(b)) if agree(&a, &b) => {}
            (a, b) => return Ok(a.is_none() && b.is_none()),
        }
    }
}

fn have_same_bytes(ours: &Path, theirs: &Path) -> Result<bool> {
    ensure!(ours.is_file() && theirs.is_file(), "it is no file");
    let (mut ours, mut theirs) = (BufReader::new(File::open(ours)?), BufReader::new(File::open(theirs)?));
    loop {
        let (a, b) = (ours.fill_buf()?, theirs.fill_buf()?);
        let length = a.len().min(b.len());
        if length == 0 || a[..length] != b[..length] {
            return Ok(a.is_empty() && b.is_empty());
        }
        ours.consume(length);
        theirs.consume(length);
    }
}
