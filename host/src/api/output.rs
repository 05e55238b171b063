use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use wasmtime::component::Resource;

use crate::bindings::output::{self, ByteStream, HostByteStream, HostTable, HostTensorFile, Table, TensorFile};
use crate::manifest::check_name;
use crate::open_outputs::{CLOSED, check_dotted_name};
use crate::state::State;
use crate::{Column, ColumnSpec};

/// Each open table buffers rows in the host's memory.
const MAX_OPEN_TABLES: usize = 32;
const MAX_COLUMNS: usize = 1024;

fn check_columns(columns: &[ColumnSpec]) -> Result<()> {
    ensure!(
        (1..=MAX_COLUMNS).contains(&columns.len()),
        "a table has 1 to {MAX_COLUMNS} columns, not {}",
        columns.len()
    );
    let mut names = BTreeSet::new();
    for column in columns {
        check_name("column", &column.name)?;
        ensure!(names.insert(&column.name), "the column {} is declared twice", column.name);
    }
    Ok(())
}

impl output::Host for State {
    fn open_table(&mut self, name: String, columns: Vec<ColumnSpec>) -> Result<Result<Resource<Table>, String>> {
        self.model()?;
        ensure!(
            self.outputs.tables.len() < MAX_OPEN_TABLES,
            "it has {MAX_OPEN_TABLES} tables open, which is the limit"
        );
        self.outputs.open(|outputs, handle| {
            check_name("table", &name)?;
            check_columns(&columns)?;
            let writer = outputs.sink.open_table(&name, &columns)?;
            outputs.tables.insert(handle, (columns, writer));
            Ok(())
        })
    }

    fn open_stream(&mut self, name: String) -> Result<Result<Resource<ByteStream>, String>> {
        self.model()?;
        self.outputs.open(|outputs, handle| {
            check_dotted_name("stream", &name)?;
            outputs.streams.insert(handle, outputs.sink.open_stream(&name)?);
            Ok(())
        })
    }

    fn open_tensors(&mut self, name: String) -> Result<Result<Resource<TensorFile>, String>> {
        self.model()?;
        self.outputs.open(|outputs, handle| {
            check_name("tensor file", &name)?;
            outputs.tensor_files.insert(handle, outputs.sink.open_tensors(&name)?);
            Ok(())
        })
    }

    fn log(&mut self, message: String) -> Result<()> {
        Ok(self.log.append((message + "\n").as_bytes())?)
    }
}

impl HostTable for State {
    fn append(&mut self, table: Resource<Table>, mut columns: Vec<Column>) -> Result<()> {
        let (specs, writer) = self.outputs.tables.get_mut(&table.rep()).context(CLOSED)?;
        ensure!(columns.len() == specs.len(), "it appended {} columns to a table of {}", columns.len(), specs.len());
        let rows = columns[0].cells.count();
        for (ColumnSpec { name, kind }, Column { cells, nulls }) in specs.iter().zip(&mut columns) {
            ensure!(cells.kind() == *kind, "it appended {:?} to the column {name}, which is {kind:?}", cells.kind());
            ensure!(
                cells.count() == rows,
                "it appended {} cells to the column {name}, and {rows} to the first",
                cells.count()
            );
            nulls.sort_unstable();
            nulls.dedup();
            ensure!(
                nulls.last().is_none_or(|&null| (null as usize) < rows),
                "a null of the column {name} lies past its cells"
            );
            self.outputs.quota.spend(cells.bytes())?;
        }
        writer.append(&columns)
    }

    fn drop(&mut self, table: Resource<Table>) -> Result<()> {
        self.outputs.tables.remove(&table.rep()).context(CLOSED)?.1.close()
    }
}

impl HostByteStream for State {
    fn append(&mut self, stream: Resource<ByteStream>, bytes: Vec<u8>) -> Result<()> {
        self.outputs.append_bytes(&stream, &bytes)
    }

    fn append_text(&mut self, stream: Resource<ByteStream>, text: String) -> Result<()> {
        self.outputs.append_bytes(&stream, text.as_bytes())
    }

    fn drop(&mut self, stream: Resource<ByteStream>) -> Result<()> {
        self.outputs.streams.remove(&stream.rep()).context(CLOSED)?.flush().context("cannot write its stream")
    }
}

impl HostTensorFile for State {
    fn append(&mut self, file: Resource<TensorFile>, name: String, width: u32, values: Vec<f32>) -> Result<()> {
        self.outputs.append_tensor(&file, &name, width as usize, &values, None)
    }

    fn append_integers(
        &mut self,
        file: Resource<TensorFile>,
        name: String,
        width: Option<u32>,
        values: Vec<i64>,
    ) -> Result<()> {
        let width = width.map(|width| width as usize);
        self.outputs.tensor_file(&file, &name, width.unwrap_or(1), &values)?.append_integers(&name, width, &values)
    }

    fn drop(&mut self, file: Resource<TensorFile>) -> Result<()> {
        self.outputs.tensor_files.remove(&file.rep()).context(CLOSED)?.close()
    }
}
