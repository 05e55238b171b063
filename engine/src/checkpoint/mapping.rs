//! Weights as they lie in a memory-mapped file.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use half::f16;
use memmap2::Mmap;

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

/// A tensor of a checkpoint, seen as a matrix whose rows run along its last dimension.
#[derive(Clone, Debug)]
pub(crate) struct MappedTensor {
    pub(super) mapping: Arc<Mmap>,
    pub(super) bytes: Range<usize>,
    pub(super) encoding: Encoding,
    pub(super) width: usize,
}

impl MappedTensor {
    pub fn all(&self) -> WeightRows<'_> {
        WeightRows { bytes: &self.mapping[self.bytes.clone()], encoding: self.encoding, width: self.width }
    }
}

/// Consecutive rows of stored weights, at any alignment.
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

    pub fn to_f32(self) -> Vec<f32> {
        let mut values = vec![0.0; self.count() * self.width];
        self.encoding.widen(self.bytes, &mut values);
        values
    }
}
