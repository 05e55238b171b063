//! Weights as they lie in a memory-mapped file.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use half::f16;
use memmap2::Mmap;

use super::fp8::{Blocks, Fp8Rows};
use super::mxfp4::Mxfp4Rows;

#[allow(unsafe_code)]
pub(super) fn map_file(path: &Path) -> Result<Arc<Mmap>> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    // SAFETY: the mapping is read-only and any bytes are valid weights. Like every engine that
    // maps its checkpoint, we rely on no other process rewriting the file during a run.
    let mapping = unsafe { Mmap::map(&file) }.with_context(|| format!("cannot map {}", path.display()))?;
    Ok(Arc::new(mapping))
}

/// How a weight is stored. Each widens to f32 exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Bf16,
    F16,
    F32,
}

impl Encoding {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    #[inline(always)]
    pub fn widen(self, bytes: &[u8], out: &mut [f32]) {
        #[inline(always)]
        fn each<const N: usize>(bytes: &[u8], out: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
            for (value, stored) in out.iter_mut().zip(bytes.as_chunks().0) {
                *value = widen(*stored);
            }
        }
        match self {
            Self::Bf16 => each(bytes, out, |stored| f32::from_bits(u32::from(u16::from_le_bytes(stored)) << 16)),
            Self::F16 => each(bytes, out, |stored| f16::from_le_bytes(stored).to_f32()),
            Self::F32 => each(bytes, out, f32::from_le_bytes),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Span {
    pub mapping: Arc<Mmap>,
    pub bytes: Range<usize>,
}

impl Span {
    pub fn bytes(&self) -> &[u8] {
        &self.mapping[self.bytes.clone()]
    }
}

#[derive(Clone, Debug)]
pub(super) enum Format {
    Plain(Encoding),
    Fp8 { blocks: Blocks, scales: Span, scale_encoding: Encoding },
    Mxfp4 { scales: Span },
}

/// A tensor of a checkpoint, seen as a matrix whose rows run along its last dimension.
#[derive(Clone, Debug)]
pub(crate) struct MappedTensor {
    pub(super) span: Span,
    pub(super) format: Format,
    pub(super) width: usize,
}

impl MappedTensor {
    pub fn all(&self) -> StoredRows<'_> {
        let (bytes, width) = (self.span.bytes(), self.width);
        match self.format {
            Format::Plain(encoding) => StoredRows::Plain(WeightRows { bytes, encoding, width }),
            Format::Mxfp4 { ref scales } => {
                StoredRows::Mxfp4(Mxfp4Rows { codes: bytes, scales: scales.bytes(), width })
            }
            Format::Fp8 { blocks, ref scales, scale_encoding } => {
                let scales = WeightRows {
                    bytes: scales.bytes(),
                    encoding: scale_encoding,
                    width: width.div_ceil(blocks.size[1]),
                };
                StoredRows::Fp8(Fp8Rows { codes: bytes, width, first_row: 0, blocks, scales })
            }
        }
    }

    /// Has the system begin to read these rows from the disk.
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn prefetch(&self, rows: Range<usize>) {
        let bytes = self.all().slice(rows).bytes();
        // Only a hint, so a refusal costs nothing but time.
        #[cfg(unix)]
        let _ = self.span.mapping.advise_range(
            memmap2::Advice::WillNeed,
            bytes.as_ptr().addr() - self.span.mapping.as_ptr().addr(),
            bytes.len(),
        );
    }
}

/// Consecutive rows of a tensor, in any format.
#[derive(Clone, Copy, Debug)]
pub(crate) enum StoredRows<'a> {
    Plain(WeightRows<'a>),
    Fp8(Fp8Rows<'a>),
    Mxfp4(Mxfp4Rows<'a>),
}

impl<'a> StoredRows<'a> {
    /// Without any scales.
    pub fn bytes(&self) -> &'a [u8] {
        let (Self::Plain(WeightRows { bytes, .. })
        | Self::Fp8(Fp8Rows { codes: bytes, .. })
        | Self::Mxfp4(Mxfp4Rows { codes: bytes, .. })) = self;
        bytes
    }

    pub fn width(&self) -> usize {
        let (Self::Plain(WeightRows { width, .. })
        | Self::Fp8(Fp8Rows { width, .. })
        | Self::Mxfp4(Mxfp4Rows { width, .. })) = self;
        *width
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Plain(rows) => rows.count(),
            Self::Fp8(rows) => rows.codes.len() / rows.width,
            Self::Mxfp4(rows) => 2 * rows.codes.len() / rows.width,
        }
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        match self {
            Self::Plain(all) => Self::Plain(all.slice(rows)),
            Self::Fp8(all) => Self::Fp8(all.slice(rows)),
            Self::Mxfp4(all) => Self::Mxfp4(all.slice(rows)),
        }
    }

    /// For a kernel that reads floats. Quantised rows are widened into `room`.
    #[inline(always)]
    pub fn floats<'b>(self, room: &'b mut Vec<[u8; 4]>) -> WeightRows<'b>
    where
        'a: 'b,
    {
        if let Self::Plain(rows) = self {
            return rows;
        }
        room.resize(self.count() * self.width(), [0; 4]);
        match self {
            Self::Plain(_) => {}
            Self::Fp8(rows) => rows.widen(room),
            Self::Mxfp4(rows) => rows.widen(room),
        }
        WeightRows { bytes: room.as_flattened(), encoding: Encoding::F32, width: self.width() }
    }

    pub fn to_f32(self) -> Vec<f32> {
        let (mut values, mut room) = (vec![0.0; self.count() * self.width()], Vec::new());
        let floats = self.floats(&mut room);
        floats.encoding.widen(floats.bytes, &mut values);
        values
    }
}

/// Consecutive rows of plain floats, at any alignment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WeightRows<'a> {
    pub bytes: &'a [u8],
    pub encoding: Encoding,
    pub width: usize,
}

impl WeightRows<'_> {
    pub fn row_bytes(&self) -> usize {
        self.width * self.encoding.bytes()
    }

    pub fn count(&self) -> usize {
        self.bytes.len() / self.row_bytes()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { bytes: &self.bytes[rows.start * self.row_bytes()..rows.end * self.row_bytes()], ..*self }
    }
}
