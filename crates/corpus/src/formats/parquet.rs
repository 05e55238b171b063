//! Parquet, in which each row is an item. A NaN is a missing value, as in data frames.

use std::io::Read;

use anyhow::{Context, Result};
use kengine_store::ParquetRows;
use serde_json::Value as Json;

use super::Sink;

pub(super) fn read(mut reader: Box<dyn Read>, sink: &mut Sink) -> Result<()> {
    // Parquet's index is at the end of the file, and neither a pipe nor gzip can seek, so the input is copied first.
    let mut file = tempfile::tempfile().context("cannot make a temporary file (TMPDIR says where)")?;
    let copied = std::io::copy(&mut reader, &mut file).map_err(anyhow::Error::from);
    let rows =
        copied.and_then(|_| ParquetRows::new(file)).with_context(|| format!("cannot read {} as Parquet", sink.name))?;
    for (row, fields) in (1..).zip(rows.json(Json::from)) {
        let is_blank = |value: &Json| value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty());
        if fields.as_ref().is_ok_and(|fields| fields.values().all(is_blank)) {
            sink.notes.insert(format!("{} has blank rows, which were left out", sink.name));
            continue;
        }
        sink.item(format!("{}, row {row}", sink.name), fields)?;
    }
    Ok(())
}
