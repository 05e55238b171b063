//! Tables in the user's chosen format, written as their rows arrive.

mod csv;
mod jsonl;
mod parquet;
mod parquet_rows;
mod stored;

use std::fs::File;

use anyhow::{Context, Result};
use kengine_host::{Cells, Column, ColumnKind, ColumnSpec, TableWriter};
use serde::Serialize;
use serde_json::{Value as Json, json};

pub(crate) use parquet_rows::ParquetRows;
pub(crate) use stored::{Rows, StoredTable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Parquet,
    Jsonl,
    Csv,
}

impl Format {
    pub(crate) const ALL: [Self; 3] = [Self::Parquet, Self::Jsonl, Self::Csv];

    fn extension(self) -> &'static str {
        match self {
            Self::Parquet => "parquet",
            Self::Jsonl => "jsonl",
            Self::Csv => "csv",
        }
    }

    pub(crate) fn file_name(self, table: &str) -> String {
        format!("{table}.{}", self.extension())
    }

    /// `name` is what errors call the file.
    pub(crate) fn writer(self, file: File, name: String, columns: &[ColumnSpec]) -> Result<Box<dyn TableWriter>> {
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
        self.writer.append(columns).with_context(|| format!("cannot write {}", self.name))
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.writer.close().with_context(|| format!("cannot write {}", self.name))
    }
}

/// JSON has no NaN or infinity and null means "not measured", so those are strings.
fn number_json(value: f64) -> Json {
    match value {
        f64::INFINITY => json!("Infinity"),
        f64::NEG_INFINITY => json!("-Infinity"),
        _ if value.is_nan() => json!("NaN"),
        _ => json!(value),
    }
}

/// A cell for the text formats.
fn cell_json(column: &Column, row: usize) -> Json {
    if column.nulls.binary_search(&(row as u32)).is_ok() {
        return Json::Null;
    }
    match &column.cells {
        Cells::Boolean(cells) => json!(cells[row]),
        Cells::Uint32(cells) => json!(cells[row]),
        Cells::Int64(cells) => json!(cells[row]),
        // Widened, so that a reader of doubles gets the very number that Parquet would give it.
        Cells::Float32(cells) => number_json(cells[row].into()),
        Cells::Float64(cells) => number_json(cells[row]),
        Cells::Text(cells) => json!(cells[row]),
        Cells::Vector(cells) => cells[row].iter().map(|&value| number_json(value.into())).collect(),
        Cells::Integers(cells) => json!(cells[row]),
    }
}

pub(crate) fn specs<N: ToString>(columns: &[(N, ColumnKind)]) -> Vec<ColumnSpec> {
    columns.iter().map(|(name, kind)| ColumnSpec { name: name.to_string(), kind: *kind }).collect()
}

/// One of a job's own tables, written row by row.
pub(crate) struct Table {
    specs: Vec<ColumnSpec>,
    /// `None` once it is closed.
    writer: Option<Box<dyn TableWriter>>,
}

impl Table {
    pub fn new(specs: Vec<ColumnSpec>, writer: Box<dyn TableWriter>) -> Self {
        Self { specs, writer: Some(writer) }
    }

    /// `row` has a field for each column.
    pub fn push(&mut self, row: &impl Serialize) -> Result<()> {
        let row = serde_json::to_value(row)?;
        let column = |ColumnSpec { name, kind }: &ColumnSpec| {
            let value = row.get(name).with_context(|| format!("a row lacks the column {name}"))?;
            single_cell(*kind, value).with_context(|| format!("the column {name}"))
        };
        let columns: Vec<Column> = self.specs.iter().map(column).collect::<Result<_>>()?;
        self.writer.as_mut().context("the table is closed")?.append(&columns)
    }

    pub fn close(mut self) -> Result<()> {
        self.writer.take().map_or(Ok(()), TableWriter::close)
    }
}

/// The rows that were written before a failure stay readable.
impl Drop for Table {
    fn drop(&mut self) {
        // Another error is on its way to the user.
        let _ = self.writer.take().map(TableWriter::close);
    }
}

fn single_cell(kind: ColumnKind, value: &Json) -> Result<Column> {
    fn one<T: serde::de::DeserializeOwned + Default>(value: &Json) -> Result<Vec<T>> {
        Ok(vec![if value.is_null() { T::default() } else { T::deserialize(value)? }])
    }
    let cells = match kind {
        ColumnKind::Boolean => Cells::Boolean(one(value)?),
        ColumnKind::Uint32 => Cells::Uint32(one(value)?),
        ColumnKind::Int64 => Cells::Int64(one(value)?),
        ColumnKind::Float32 => Cells::Float32(one(value)?),
        ColumnKind::Float64 => Cells::Float64(one(value)?),
        ColumnKind::Text => Cells::Text(vec![crate::input::label_text(value)]),
        ColumnKind::Vector => Cells::Vector(one(value)?),
        ColumnKind::Integers => Cells::Integers(one(value)?),
    };
    Ok(Column { cells, nulls: if value.is_null() { vec![0] } else { Vec::new() } })
}
