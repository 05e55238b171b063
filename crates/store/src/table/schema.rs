//! A job's own tables. One [`Schema`] gives both a table's columns and the cells of each row, so they cannot disagree.

use std::rc::Rc;

use anyhow::{Context, Result};
use kengine_host::{Cells, Column, ColumnKind, ColumnSpec, TableWriter};
use serde_json::Value as Json;

use crate::label_text;

/// A type whose values fill a column of one kind.
pub trait CellValue {
    const KIND: ColumnKind;

    /// Returns a column of one cell, or `None` for a null.
    fn into_cells(self) -> Result<Option<Cells>>;
}

macro_rules! cell_values {
    ($($kind:ident: $($source:ty),*;)*) => {$($(
        impl CellValue for $source {
            const KIND: ColumnKind = ColumnKind::$kind;

            fn into_cells(self) -> Result<Option<Cells>> {
                Ok(Some(Cells::$kind(vec![self.try_into()?])))
            }
        }
    )*)*};
}

cell_values! {
    Boolean: bool;
    Uint32: u32, usize;
    Int64: i64, u64;
    Float32: f32;
    Float64: f64;
    Text: String, &str;
}

impl<T: CellValue> CellValue for Option<T> {
    const KIND: ColumnKind = T::KIND;

    fn into_cells(self) -> Result<Option<Cells>> {
        self.map_or(Ok(None), T::into_cells)
    }
}

pub(super) fn null_cell(kind: ColumnKind) -> Column {
    let cells = match kind {
        ColumnKind::Boolean => Cells::Boolean(vec![false]),
        ColumnKind::Uint32 => Cells::Uint32(vec![0]),
        ColumnKind::Int64 => Cells::Int64(vec![0]),
        ColumnKind::Float32 => Cells::Float32(vec![0.0]),
        ColumnKind::Float64 => Cells::Float64(vec![0.0]),
        ColumnKind::Text => Cells::Text(vec![String::new()]),
        ColumnKind::Vector => Cells::Vector(vec![Vec::new()]),
        ColumnKind::Integers => Cells::Integers(vec![Vec::new()]),
    };
    Column { cells, nulls: vec![0] }
}

type Reader<R> = Box<dyn Fn(&R) -> Result<Option<Cells>>>;

/// The columns of a table whose rows are values of `R`, in order.
pub struct Schema<R>(Vec<(ColumnSpec, Reader<R>)>);

impl<R> Default for Schema<R> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<R: 'static> Schema<R> {
    /// Adds a column, whose kind follows from the type that `value` returns.
    pub fn column<T: CellValue>(mut self, name: &str, value: impl Fn(&R) -> T + 'static) -> Self {
        self.0.push((ColumnSpec { name: name.into(), kind: T::KIND }, Box::new(move |row| value(row).into_cells())));
        self
    }

    /// Adds a column for one of the user's labels, all of whose values `kind` can hold.
    pub fn label(self, name: &str, kind: ColumnKind, value: impl Fn(&R) -> Option<&Json> + 'static) -> Self {
        match kind {
            ColumnKind::Boolean => self.column(name, move |row| value(row).and_then(Json::as_bool)),
            ColumnKind::Int64 => self.column(name, move |row| value(row).and_then(Json::as_i64)),
            ColumnKind::Float64 => self.column(name, move |row| value(row).and_then(Json::as_f64)),
            _ => self.column(name, move |row| value(row).filter(|value| !value.is_null()).map(label_text)),
        }
    }

    /// Adds all columns of `schema`, for the part of a row that `part` returns.
    pub fn include<P: 'static>(mut self, schema: Schema<P>, part: impl Fn(&R) -> &P + 'static) -> Self {
        let part = Rc::new(part);
        for (spec, read) in schema.0 {
            let part = part.clone();
            self.0.push((spec, Box::new(move |row| read(part(row)))));
        }
        self
    }
}

impl<R> Schema<R> {
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(spec, _)| spec.name == name)
    }

    pub(crate) fn specs(&self) -> Vec<ColumnSpec> {
        self.0.iter().map(|(spec, _)| spec.clone()).collect()
    }
}

/// A table that is written row by row.
pub struct Table<R> {
    schema: Schema<R>,
    /// The writer is `None` once the table is closed.
    writer: Option<Box<dyn TableWriter>>,
}

impl<R> Table<R> {
    pub(crate) fn new(schema: Schema<R>, writer: Box<dyn TableWriter>) -> Self {
        Self { schema, writer: Some(writer) }
    }

    pub fn push(&mut self, row: &R) -> Result<()> {
        let cell = |(ColumnSpec { name, kind }, read): &(ColumnSpec, Reader<R>)| {
            let cells = read(row).with_context(|| format!("the column {name}"))?;
            Ok(cells.map_or_else(|| null_cell(*kind), |cells| Column { cells, nulls: Vec::new() }))
        };
        let columns: Vec<Column> = self.schema.0.iter().map(cell).collect::<Result<_>>()?;
        self.writer.as_mut().context("the table is closed")?.append(&columns)
    }

    pub fn close(mut self) -> Result<()> {
        self.writer.take().map_or(Ok(()), TableWriter::close)
    }

    /// Writes the remaining rows and closes the table.
    pub fn close_with(mut self, rows: &[R]) -> Result<()> {
        rows.iter().try_for_each(|row| self.push(row))?;
        self.close()
    }
}

/// Dropping a table closes its file, so that the rows that were written before a failure stay readable.
impl<R> Drop for Table<R> {
    fn drop(&mut self) {
        // An error in closing is ignored, since another error is already on its way to the user.
        let _ = self.writer.take().map(TableWriter::close);
    }
}
