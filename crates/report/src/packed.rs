//! Tables of numbers that are too long to put on the page as JSON. `page/data/packed.js` reads them.

use std::io::{BufWriter, Write};

use anyhow::Result;
use base64::display::Base64Display;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::{Serialize, Serializer};

/// This number stands for null, because NaN is a figure that a job can measure. Both widths hold it exactly.
const NULL: f32 = f32::MIN;

/// A table with more rows than this is stored in f32, which halves the page.
const MAX_WIDE_ROWS: usize = 100_000;

/// Compresses bytes as they come, so that only the compressed ones are ever in memory.
pub(crate) struct Compressor(BufWriter<GzEncoder<Vec<u8>>>);

impl Compressor {
    pub fn new() -> Self {
        Self(BufWriter::new(GzEncoder::new(Vec::new(), Compression::new(2))))
    }

    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.write_all(bytes)?)
    }

    pub fn finish(self) -> Result<Compressed> {
        Ok(Compressed(self.0.into_inner().map_err(|error| error.into_error())?.finish()?))
    }
}

/// Gzipped bytes, which are serialised in base 64.
pub(crate) struct Compressed(Vec<u8>);

impl Serialize for Compressed {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Base64Display::new(&self.0, &STANDARD))
    }
}

/// A table whose columns are each a compressed array of little-endian floats.
#[derive(Serialize)]
pub(crate) struct Packed {
    rows: usize,
    /// Whether the floats are f64 rather than f32.
    is_wide: bool,
    columns: Vec<(&'static str, Compressed)>,
}

pub(crate) struct Packer {
    rows: usize,
    is_wide: bool,
    columns: Vec<(&'static str, Compressor)>,
}

impl Packer {
    /// Begins a table that keeps every digit.
    pub fn new(columns: &[&'static str]) -> Self {
        Self { rows: 0, is_wide: true, columns: columns.iter().map(|&name| (name, Compressor::new())).collect() }
    }

    /// Begins a table of about this many rows, which keeps only seven digits if it is long.
    pub fn for_rows(columns: &[&'static str], rows: usize) -> Self {
        Self { is_wide: rows <= MAX_WIDE_ROWS, ..Self::new(columns) }
    }

    /// Adds a row, which has a value for each column.
    pub fn push<V: Into<Option<f64>>>(&mut self, row: impl IntoIterator<Item = V>) -> Result<()> {
        for ((_, column), value) in self.columns.iter_mut().zip(row) {
            let value = value.into().unwrap_or(NULL.into());
            if self.is_wide {
                column.push(&value.to_le_bytes())?;
            } else {
                column.push(&(value as f32).to_le_bytes())?;
            }
        }
        self.rows += 1;
        Ok(())
    }

    pub fn finish(self) -> Result<Packed> {
        let columns = self.columns.into_iter().map(|(name, column)| Ok((name, column.finish()?)));
        Ok(Packed { rows: self.rows, is_wide: self.is_wide, columns: columns.collect::<Result<_>>()? })
    }
}
