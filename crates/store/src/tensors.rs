//! A safetensors file whose tensors grow by rows.
//!
//! The format wants each tensor in one piece behind a header, so rows wait in a spool file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kengine_host::TensorWriter;
use serde_json::{Map, json};

/// The most tensors in a file. The limit keeps the header far below the format's limit of 100 MB.
const MAX_TENSORS: usize = 100_000;

/// Rows wait in memory until all tensors together have this many bytes pending. Otherwise a probe that adds a value at
/// a time to two tensors in turn would leave a piece for each value, and joining the pieces would take far longer than
/// the probe's time limit.
const PENDING_BYTES: usize = 256 << 10;

/// A file with many tensors waits for this many bytes per tensor, so that its pieces are not tiny either.
const PENDING_BYTES_PER_TENSOR: usize = 256;

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Floats { width: usize },
    Integers { width: Option<usize> },
}

struct Growing {
    layout: Layout,
    /// Where the tensor's rows lie in the spool.
    pieces: Vec<Range<u64>>,
    /// The rows that follow the pieces, and are not in the spool yet.
    pending: Vec<u8>,
}

pub(crate) struct TensorFile {
    file: File,
    path: PathBuf,
    spool: BufWriter<File>,
    spooled: u64,
    pending_bytes: usize,
    tensors: BTreeMap<String, Growing>,
}

impl TensorFile {
    pub fn new(file: File, path: PathBuf) -> Result<Self> {
        // The spool lies beside the result, because the system's temporary folder may be in memory.
        let spool = tempfile::tempfile_in(path.with_file_name(""))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { file, path, spool: BufWriter::new(spool), spooled: 0, pending_bytes: 0, tensors: BTreeMap::new() })
    }

    fn add(&mut self, name: &str, layout: Layout, bytes: Vec<u8>) -> Result<()> {
        let tensor =
            self.tensors.entry(name.to_owned()).or_insert(Growing { layout, pieces: Vec::new(), pending: Vec::new() });
        ensure!(tensor.layout == layout, "the tensor {name} was begun with another width or type");
        self.pending_bytes += bytes.len();
        tensor.pending.extend(bytes);
        ensure!(self.tensors.len() <= MAX_TENSORS, "a file holds at most {MAX_TENSORS} tensors");
        if self.pending_bytes >= PENDING_BYTES.max(self.tensors.len() * PENDING_BYTES_PER_TENSOR) {
            self.spool_pending().with_context(|| format!("cannot write {}", self.path.display()))?;
        }
        Ok(())
    }

    fn spool_pending(&mut self) -> io::Result<()> {
        for tensor in self.tensors.values_mut().filter(|tensor| !tensor.pending.is_empty()) {
            let (bytes, start) = (std::mem::take(&mut tensor.pending), self.spooled);
            self.spool.write_all(&bytes)?;
            self.spooled += bytes.len() as u64;
            match tensor.pieces.last_mut() {
                Some(last) if last.end == start => last.end = self.spooled,
                _ => tensor.pieces.push(start..self.spooled),
            }
        }
        self.pending_bytes = 0;
        Ok(())
    }

    fn assemble(&mut self) -> io::Result<()> {
        self.spool_pending()?;
        // The wider type goes first, so that every tensor is aligned.
        let mut tensors: Vec<_> = self.tensors.iter().collect();
        tensors.sort_by_key(|(_, tensor)| matches!(tensor.layout, Layout::Floats { .. }));
        let (mut header, mut end) = (Map::new(), 0);
        for (name, Growing { layout, pieces, .. }) in &tensors {
            let bytes: u64 = pieces.iter().map(|piece| piece.end - piece.start).sum();
            let (dtype, shape) = match *layout {
                Layout::Floats { width } => ("F32", vec![bytes / 4 / width as u64, width as u64]),
                Layout::Integers { width: None } => ("I64", vec![bytes / 8]),
                Layout::Integers { width: Some(width) } => ("I64", vec![bytes / 8 / width as u64, width as u64]),
            };
            header
                .insert(name.to_string(), json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes]}));
            end += bytes;
        }
        let mut header = serde_json::to_vec(&header)?;
        header.resize(header.len().next_multiple_of(8), b' ');

        self.spool.flush()?;
        let (mut spool, mut file) = (self.spool.get_ref(), BufWriter::new(&self.file));
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        for piece in tensors.iter().flat_map(|(_, tensor)| &tensor.pieces) {
            spool.seek(SeekFrom::Start(piece.start))?;
            io::copy(&mut spool.take(piece.end - piece.start), &mut file)?;
        }
        file.flush()
    }
}

impl TensorWriter for TensorFile {
    fn append(&mut self, name: &str, width: usize, values: &[f32]) -> Result<()> {
        self.add(name, Layout::Floats { width }, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    fn append_integers(&mut self, name: &str, width: Option<usize>, values: &[i64]) -> Result<()> {
        self.add(name, Layout::Integers { width }, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        self.assemble().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
