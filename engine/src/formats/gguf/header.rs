//! The start of a GGUF file: its metadata, and where its tensors lie.

use std::io::{ErrorKind, Read, Take};
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value};

use crate::formats::{Config, DOWNLOAD_AGAIN, refuse_lfs_pointer};

/// Limits on a header's size. The largest vocabularies take about a twentieth of them.
const MAX_BYTES: u64 = 256 << 20;
const MAX_VALUES: u64 = 1 << 24;
const MAX_TENSORS: u64 = 1 << 20;
const ARRAY: u32 = 9;

pub(crate) struct Entry {
    pub name: String,
    /// The tensor's shape, outermost dimension first as in safetensors.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// The tensor's byte offset from the start of the data section.
    pub offset: u64,
}

pub struct Header {
    pub(crate) metadata: Config,
    /// Where each key lies in the file, with its value.
    pub(super) spans: Vec<(String, Range<usize>)>,
    pub(crate) tensors: Vec<Entry>,
    pub(crate) alignment: usize,
    pub(crate) data_start: usize,
}

impl Header {
    /// Parses a header, and reads no further than its end.
    pub fn read(source: impl Read) -> Result<Self> {
        let mut reader = Reader { source: source.take(MAX_BYTES), values_left: MAX_VALUES };
        let start: [u8; 8] = reader.bytes()?;
        refuse_lfs_pointer(&start)?;
        match start {
            [b'G', b'G', b'U', b'F', 2 | 3, 0, 0, 0] => {}
            [b'G', b'G', b'U', b'F', ..] => bail!("kengine reads only little-endian GGUF of version 2 or 3"),
            _ => bail!("not a GGUF file; any other model is a folder with config.json and safetensors weights"),
        }
        let (tensor_count, key_count) = (reader.u64()?, reader.u64()?);
        ensure!(tensor_count <= MAX_TENSORS, "it claims {tensor_count} tensors, past the limit of {MAX_TENSORS}");
        reader.spend(key_count)?;
        let (mut metadata, mut spans) = (Map::new(), Vec::new());
        for _ in 0..key_count {
            let (start, key, kind) = (reader.position(), reader.string()?, reader.u32()?);
            let value = reader.value(kind).with_context(|| key.clone())?;
            ensure!(!metadata.contains_key(&key), "{key} is there twice");
            spans.push((key.clone(), start..reader.position()));
            metadata.insert(key, value);
        }
        let tensors = (0..tensor_count).map(|_| reader.entry()).collect::<Result<_>>()?;
        let metadata = Config::from(metadata);
        let alignment = metadata.optional_size("general.alignment")?.unwrap_or(32);
        ensure!(alignment.is_multiple_of(8), "general.alignment is no multiple of 8");
        Ok(Self { metadata, spans, tensors, alignment, data_start: reader.position().next_multiple_of(alignment) })
    }

    /// The shape of the tensor of this name and ggml type, and where the file has its data.
    pub fn locate(&self, name: &str, type_id: u32) -> Option<(&[usize], u64)> {
        let entry = self.tensors.iter().find(|entry| entry.name == name && entry.type_id == type_id)?;
        Some((&entry.shape, entry.offset.saturating_add(self.data_start as u64)))
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.metadata.value(key)?.as_str()
    }
}

struct Reader<R> {
    source: Take<R>,
    values_left: u64,
}

impl<R: Read> Reader<R> {
    fn position(&self) -> usize {
        (MAX_BYTES - self.source.limit()) as usize
    }

    fn ended(&self) -> anyhow::Error {
        match self.source.limit() {
            0 => anyhow!("its header is past the limit of {} MiB", MAX_BYTES >> 20),
            left => anyhow!("truncated at {} bytes: {DOWNLOAD_AGAIN}", MAX_BYTES - left),
        }
    }

    fn spend(&mut self, values: u64) -> Result<()> {
        let left = self.values_left.checked_sub(values);
        self.values_left = left.with_context(|| format!("its metadata is past the limit of {MAX_VALUES} values"))?;
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        match self.source.read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(self.ended()),
            outcome => Ok(outcome.map(|()| bytes)?),
        }
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<String> {
        let (length, mut bytes) = (self.u64()?, Vec::new());
        ensure!(length <= MAX_BYTES, "its header is damaged: it claims a text of {length} bytes");
        if self.source.by_ref().take(length).read_to_end(&mut bytes)? < length as usize {
            return Err(self.ended());
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        // JSON would turn NaN and infinity into null, which counts as absent, so they become strings.
        let float = |number: f64| if number.is_finite() { number.into() } else { number.to_string().into() };
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => self.u32()?.cast_signed().into(),
            6 => float(f32::from_bits(self.u32()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            ARRAY => {
                let (kind, count) = (self.u32()?, self.u64()?);
                ensure!(kind != ARRAY, "lists of lists are not read");
                self.spend(count)?;
                (0..count).map(|_| self.value(kind)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => self.u64()?.cast_signed().into(),
            12 => float(f64::from_bits(self.u64()?)),
            other => bail!("its header is damaged: there is no type {other}"),
        })
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, dimensions) = (self.string()?, self.u32()?);
        ensure!((1..=4).contains(&dimensions), "tensor {name} has {dimensions} dimensions");
        let mut shape = (0..dimensions).map(|_| Ok(usize::try_from(self.u64()?)?)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Entry { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }
}
