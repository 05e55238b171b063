//! One tensor of one item: a row for each of some positions, read only when it is asked for.

use std::borrow::Cow;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;

use crate::log_probs;

#[derive(Clone)]
pub(crate) enum Store {
    /// A file, and the byte offset at which the tensor starts.
    File(Arc<Mutex<File>>, u64),
    /// The same, for rows as [`log_probs`] encodes them.
    KlBase(Arc<Mutex<File>>, u64),
    Memory(Arc<Vec<u8>>),
}

#[derive(Clone)]
pub struct Series {
    /// The tensor's name in error messages.
    pub name: String,
    /// The position of each row, in ascending order.
    pub positions: Arc<Vec<u32>>,
    pub width: usize,
    pub(crate) dtype: Dtype,
    pub(crate) store: Store,
}

macro_rules! decode {
    ($series:ident, $bytes:ident as $float:ty) => {
        decode!($series, $bytes, $float;
            F32 f32::from_le_bytes, F64 f64::from_le_bytes,
            BF16 |bytes| bf16::from_le_bytes(bytes).to_f32(), F16 |bytes| f16::from_le_bytes(bytes).to_f32(),
            I64 i64::from_le_bytes, I32 i32::from_le_bytes, I16 i16::from_le_bytes, I8 i8::from_le_bytes,
            U64 u64::from_le_bytes, U32 u32::from_le_bytes, U16 u16::from_le_bytes, U8 u8::from_le_bytes)
    };
    ($series:ident, $bytes:ident, $float:ty; $($dtype:ident $read:expr),*) => {
        match $series.dtype {
            $(Dtype::$dtype => Ok($bytes.as_chunks().0.iter().copied().map($read).map(|value| value as $float).collect()),)*
            other => bail!("{} is of the type {other:?}, which kengine does not read", $series.name),
        }
    };
}

impl Series {
    pub fn row_at(&self, position: u32) -> Option<usize> {
        self.positions.binary_search(&position).ok()
    }

    /// The rows whose positions lie in the range.
    pub fn rows_in(&self, positions: Range<u32>) -> Range<usize> {
        let first_from = |position: u32| self.positions.partition_point(|&own| own < position);
        first_from(positions.start)..first_from(positions.end.max(positions.start))
    }

    pub fn at(&self, position: u32) -> Result<Option<Vec<f32>>> {
        self.row_at(position).map(|row| self.read(row..row + 1)).transpose()
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let bytes = self.bytes(rows)?;
        decode!(self, bytes as f32)
    }

    /// Reads rows as f64, for values that f32 cannot hold exactly, such as hashes.
    pub fn read_wide(&self, rows: Range<usize>) -> Result<Vec<f64>> {
        let bytes = self.bytes(rows)?;
        decode!(self, bytes as f64)
    }

    fn bytes(&self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let read = |file: &Mutex<File>, start: u64, row_bytes: usize| {
            let (mut file, mut bytes) =
                (file.lock().unwrap_or_else(PoisonError::into_inner), vec![0; rows.len() * row_bytes]);
            let read = file
                .seek(SeekFrom::Start(start + (rows.start * row_bytes) as u64))
                .and_then(|_| file.read_exact(&mut bytes));
            read.map(|()| bytes).with_context(|| format!("cannot read {}", self.name))
        };
        let row_bytes = self.width * self.dtype.bitsize() / 8;
        match &self.store {
            Store::Memory(bytes) => Ok(bytes[rows.start * row_bytes..rows.end * row_bytes].into()),
            Store::File(file, start) => Ok(read(file, *start, row_bytes)?.into()),
            Store::KlBase(file, start) => {
                let size = log_probs::row_bytes(self.width);
                let encoded = read(file, *start, size)?;
                ensure!(
                    encoded.chunks(size).all(|row| log_probs::is_sound(row, self.width)),
                    "a row of the base file is damaged: it holds no log-probabilities"
                );
                Ok(encoded
                    .chunks(size)
                    .flat_map(|row| log_probs::decode(row, self.width))
                    .flat_map(f32::to_le_bytes)
                    .collect())
            }
        }
    }
}
