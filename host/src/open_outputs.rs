//! The files that one probe has open, within its quota.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use wasmtime::component::Resource;

use crate::bindings::output::{ByteStream, TensorFile};
use crate::limits::Quota;
use crate::manifest::check_name;
use crate::{ColumnSpec, Outputs, TableWriter, TensorWriter};

/// Each open output takes a file descriptor. A tensor file takes two, and one may be open for every pass.
const MAX_OPEN_FILES: usize = 384;

/// What a file costs of the quota however little it holds. This also bounds their number.
const FILE_BYTES: usize = 16 * 1024;
pub(crate) const CLOSED: &str = "it used an output that is closed";

/// One probe's open outputs, by handle.
pub(crate) struct OpenOutputs {
    pub sink: Box<dyn Outputs>,
    pub quota: Quota,
    handles_given: u32,
    pub tables: BTreeMap<u32, (Vec<ColumnSpec>, Box<dyn TableWriter>)>,
    pub streams: BTreeMap<u32, Box<dyn Write + Send>>,
    pub tensor_files: BTreeMap<u32, Box<dyn TensorWriter>>,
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
    pub fn open<T: 'static>(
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

    /// Returns the file, once `values` are known to fit the tensor's rows and the quota.
    pub fn tensor_file<T>(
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

pub(crate) fn check_dotted_name(what: &str, name: &str) -> Result<()> {
    ensure!(name.len() <= 200, "a {what} name has at most 200 characters");
    name.split('.').try_for_each(|part| check_name(what, part)).with_context(|| format!("in \"{name}\""))
}
