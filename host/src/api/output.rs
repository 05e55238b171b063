use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use anyhow::{Context, Result, ensure};
use wasmtime::component::Resource;

use crate::bindings::output::{self, ByteStream, HostByteStream, HostTable, HostTensorFile, Table, TensorFile};
use crate::limits::Quota;
use crate::manifest::check_name;
use crate::state::State;
use crate::{Column, ColumnSpec, Outputs, TableWriter, TensorWriter};

/// Each takes a file descriptor. A tensor file takes two, and one may be open for every pass.
const MAX_OPEN_FILES: usize = 384;

/// Each buffers rows in the host's memory.
const MAX_OPEN_TABLES: usize = 32;
const MAX_COLUMNS: usize = 1024;

/// What a file costs of the quota however little it holds. This also bounds their number.
const FILE_BYTES: usize = 16 * 1024;
const CLOSED: &str = "it used an output that is closed";

/// One probe's open outputs, by handle.
pub(crate) struct OpenOutputs {
    pub sink: Box<dyn Outputs>,
    quota: Quota,
    handles_given: u32,
    tables: BTreeMap<u32, (Vec<ColumnSpec>, Box<dyn TableWriter>)>,
    streams: BTreeMap<u32, Box<dyn Write + Send>>,
    tensor_files: BTreeMap<u32, Box<dyn TensorWriter>>,
}

impl OpenOutputs {
    pub fn new(sink: Box<dyn Outputs>, quota: Quota) -> Self {
        Self {
            sink,
            quota,
            handles_given: 0,
            tables: BTreeMap::new(),
            streams: BTreeMap::new(),
            tensor_files: BTreeMap::new(),
        }
    }

    /// Closes all, and reports the first that failed.
    pub fn close(&mut self) -> Result<()> {
        let tables = std::mem::take(&mut self.tables).into_values().map(|(_, table)| table.close());
        let streams = std::mem::take(&mut self.streams).into_values().map(|mut stream| Ok(stream.flush()?));
        let tensor_files = std::mem::take(&mut self.tensor_files).into_values().map(TensorWriter::close);
        tables.chain(streams).chain(tensor_files).collect::<Vec<_>>().into_iter().collect()
    }

    /// A limit that is passed stops the probe. Any other refusal by `open` goes back to it.
    fn open<T: 'static>(
        &mut self,
        open: impl FnOnce(&mut Self, u32) -> Result<()>,
    ) -> Result<Result<Resource<T>, String>> {
        let files = self.tables.len() + self.streams.len() + self.tensor_files.len();
        ensure!(files < MAX_OPEN_FILES, "it has {MAX_OPEN_FILES} outputs open, which is the limit");
        self.quota.spend(FILE_BYTES)?;
        self.handles_given += 1;
        let handle = self.handles_given;
        Ok(open(self, handle).map(|()| Resource::new_own(handle)).map_err(|error| format!("{error:#}")))
    }

    pub fn append_bytes(&mut self, stream: &Resource<ByteStream>, bytes: &[u8]) -> Result<()> {
        self.quota.spend(bytes.len())?;
        self.streams.get_mut(&stream.rep()).context(CLOSED)?.write_all(bytes).context("cannot write its stream")
    }

    pub fn append_tensor(
        &mut self,
        file: &Resource<TensorFile>,
        name: &str,
        width: usize,
        values: &[f32],
        positions: Option<&[i64]>,
    ) -> Result<()> {
        self.quota.spend(positions.map_or(0, size_of_val))?;
        let file = self.tensor_file(file, name, width, values)?;
        file.append(name, width, values)?;
        positions.map_or(Ok(()), |positions| file.append_integers(&format!("{name}.positions"), None, positions))
    }

    /// Once `values` are known to fit the tensor's rows and the quota.
    fn tensor_file<T>(
        &mut self,
        file: &Resource<TensorFile>,
        name: &str,
        width: usize,
        values: &[T],
    ) -> Result<&mut Box<dyn TensorWriter>> {
        check_dotted_name("tensor", name)?;
        let count = values.len();
        ensure!(
            width > 0 && count.is_multiple_of(width),
            "it saved {count} values, which is no whole number of rows of {width}"
        );
        self.quota.spend(size_of_val(values))?;
        self.tensor_files.get_mut(&file.rep()).context(CLOSED)
    }
}

fn check_dotted_name(what: &str, name: &str) -> Result<()> {
    ensure!(name.len() <= 200, "a {what} name has at most 200 characters");
    name.split('.').try_for_each(|part| check_name(what, part)).with_context(|| format!("in \"{name}\""))
}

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
