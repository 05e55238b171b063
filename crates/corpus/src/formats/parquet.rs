//! Parquet, in which each row is an item. A NaN is a missing value, as in data frames.

use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};
use kengine_store::ParquetRows;
use serde_json::Value as Json;

use super::{Body, Sink};

/// Parquet's index is at the end of the file, and neither a pipe nor gzip can seek, so such an input is copied first.
pub(super) fn copied(mut reader: Box<dyn Read>) -> Result<File> {
    let mut file = tempfile::tempfile().context("cannot make a temporary file (TMPDIR says where)")?;
    std::io::copy(&mut reader, &mut file)?;
    Ok(file)
}

pub(super) fn read(file: Result<File>, sink: &mut Sink) -> Result<()> {
    let rows = file.and_then(ParquetRows::new).with_context(|| format!("cannot read {} as Parquet", sink.name))?;
    for (row, fields) in (1..).zip(rows.json(Json::from)) {
        let place = format!("{}, row {row}", sink.name);
        let fields = fields.with_context(|| place.clone())?;
        let is_blank = |value: &Json| value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty());
        if fields.values().all(is_blank) {
            sink.notes.insert(format!("{} has blank rows, which were left out", sink.name));
            continue;
        }
        sink.record(place, Body::Fields { fields: Ok(fields), is_padded: true })?;
        if !sink.wants_more() {
            break;
        }
    }
    Ok(())
}
