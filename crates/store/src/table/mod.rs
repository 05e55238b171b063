//! Tables in the user's chosen format, written as their rows arrive.

mod csv;
mod jsonl;
mod parquet;
mod parquet_rows;
mod schema;
mod stored;

use std::fs::File;

use anyhow::{Context, Result};
use kengine_base::{Classify, ErrorKind};
use kengine_host::{Cells, Column, ColumnSpec, TableWriter};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::json::number_json;

pub use parquet_rows::ParquetRows;
pub use schema::{Schema, Table};
pub use stored::{Rows, StoredTable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Parquet,
    Jsonl,
    Csv,
}

impl Format {
    pub const ALL: [Self; 3] = [Self::Parquet, Self::Jsonl, Self::Csv];

    pub fn extension(self) -> &'static str {
        match self {
            Self::Parquet => "parquet",
            Self::Jsonl => "jsonl",
            Self::Csv => "csv",
        }
    }

    pub fn file_name(self, table: &str) -> String {
        format!("{table}.{}", self.extension())
    }

    /// Returns a writer of this format for `file`. Error messages refer to the file as `name`.
    pub fn writer(self, file: File, name: String, columns: &[ColumnSpec]) -> Result<Box<dyn TableWriter>> {
        let writer: Box<dyn TableWriter> = match self {
            Self::Parquet => Box::new(parquet::Writer::new(file, columns)?),
            Self::Jsonl => Box::new(jsonl::Writer::new(file, columns)),
            Self::Csv => Box::new(csv::Writer::new(file, columns)?),
        };
        Ok(Box::new(Named { writer, name }))
    }
}

struct Named {
    writer: Box<dyn TableWriter>,
    name: String,
}

impl TableWriter for Named {
    fn append(&mut self, columns: &[Column]) -> Result<()> {
        self.writer.append(columns).with_context(|| format!("cannot write {}", self.name)).classify(ErrorKind::Output)
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.writer.close().with_context(|| format!("cannot write {}", self.name)).classify(ErrorKind::Output)
    }
}

/// Converts one cell to JSON, for the text formats.
fn cell_json(column: &Column, row: usize) -> Json {
    if column.nulls.binary_search(&(row as u32)).is_ok() {
        return Json::Null;
    }
    match &column.cells {
        Cells::Boolean(cells) => json!(cells[row]),
        Cells::Uint32(cells) => json!(cells[row]),
        Cells::Int64(cells) => json!(cells[row]),
        // The f32 is widened, so that a reader of doubles gets the very number that Parquet would give it.
        Cells::Float32(cells) => number_json(cells[row].into()),
        Cells::Float64(cells) => number_json(cells[row]),
        Cells::Text(cells) => json!(cells[row]),
        Cells::Vector(cells) => cells[row].iter().map(|&value| number_json(value.into())).collect(),
        Cells::Integers(cells) => json!(cells[row]),
    }
}
