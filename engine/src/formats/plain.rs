//! Weights that are stored as floats.

use std::ops::Range;

use half::f16;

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
