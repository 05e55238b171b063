use std::fs::File;
use std::io::{BufWriter, Write};

use anyhow::Result;
use kengine_host::{Column, ColumnSpec, TableWriter};
use serde_json::json;

use super::cell_json;

pub(super) struct Writer {
    file: BufWriter<File>,
    /// The text that comes before each column's value: a brace or a comma, and the column's key.
    keys: Vec<String>,
}

impl Writer {
    pub fn new(file: File, columns: &[ColumnSpec]) -> Self {
        let key = |(index, column): (usize, &ColumnSpec)| {
            format!("{}{}:", if index == 0 { '{' } else { ',' }, json!(column.name))
        };
        Self { file: BufWriter::new(file), keys: columns.iter().enumerate().map(key).collect() }
    }
}

impl TableWriter for Writer {
    fn append(&mut self, columns: &[Column]) -> Result<()> {
        for row in 0..columns[0].cells.count() {
            for (key, column) in self.keys.iter().zip(columns) {
                self.file.write_all(key.as_bytes())?;
                serde_json::to_writer(&mut self.file, &cell_json(column, row))?;
            }
            self.file.write_all(b"}\n")?;
        }
        Ok(())
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        Ok(self.file.flush()?)
    }
}
