use std::fs::File;

use anyhow::Result;
use kengine_host::{Column, ColumnSpec, TableWriter};
use serde_json::Value as Json;

use super::cell_json;

pub(super) struct Writer(csv::Writer<File>);

impl Writer {
    pub fn new(file: File, columns: &[ColumnSpec]) -> Result<Self> {
        let mut writer = csv::Writer::from_writer(file);
        writer.write_record(columns.iter().map(|column| inert(column.name.clone())))?;
        Ok(Self(writer))
    }
}

/// An apostrophe keeps a spreadsheet from running text as a formula.
fn inert(text: String) -> String {
    let is_formula = text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
    if is_formula { format!("'{text}") } else { text }
}

impl TableWriter for Writer {
    fn append(&mut self, columns: &[Column]) -> Result<()> {
        for row in 0..columns[0].cells.count() {
            self.0.write_record(columns.iter().map(|column| match cell_json(column, row) {
                Json::Null => String::new(),
                Json::String(text) => inert(text),
                other => other.to_string(),
            }))?;
        }
        Ok(())
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        Ok(self.0.flush()?)
    }
}
