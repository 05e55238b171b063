use std::fs::File;

use anyhow::Result;
use kengine_host::{Column, ColumnSpec, TableWriter};
use serde_json::{Map, Value as Json};

use super::cell_json;

pub(super) struct Writer(csv::Writer<File>);

impl Writer {
    pub fn new(file: File, columns: &[ColumnSpec]) -> Result<Self> {
        let mut writer = csv::Writer::from_writer(file);
        writer.write_record(columns.iter().map(|column| escape_formula(column.name.clone())))?;
        Ok(Self(writer))
    }
}

fn is_formula(text: &str) -> bool {
    text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err()
}

/// Puts an apostrophe before text that a spreadsheet would otherwise run as a formula.
fn escape_formula(text: String) -> String {
    if is_formula(&text) { format!("'{text}") } else { text }
}

/// Reads the rows of a table. CSV has no types, so a cell is read as null if it is empty, as a boolean, number or list
/// if that value would be written exactly so, and otherwise as text.
pub(super) fn rows(file: File) -> Result<impl Iterator<Item = Result<Map<String, Json>>>> {
    let text = |cell: &str| cell.strip_prefix('\'').filter(|rest| is_formula(rest)).unwrap_or(cell).to_owned();
    let value = move |cell: &str| match serde_json::from_str::<Json>(cell) {
        _ if cell.is_empty() => Json::Null,
        Ok(value @ (Json::Bool(_) | Json::Number(_) | Json::Array(_))) if value.to_string().as_str() == cell => value,
        _ => text(cell).into(),
    };
    let mut reader = csv::Reader::from_reader(file);
    let names: Vec<String> = reader.headers()?.iter().map(text).collect();
    Ok(reader.into_records().map(move |record| Ok(names.iter().cloned().zip(record?.iter().map(value)).collect())))
}

impl TableWriter for Writer {
    fn append(&mut self, columns: &[Column]) -> Result<()> {
        for row in 0..columns[0].cells.count() {
            self.0.write_record(columns.iter().map(|column| match cell_json(column, row) {
                Json::Null => String::new(),
                Json::String(text) => escape_formula(text),
                other => other.to_string(),
            }))?;
        }
        Ok(())
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        Ok(self.0.flush()?)
    }
}
