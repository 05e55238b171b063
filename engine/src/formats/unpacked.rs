//! The one form that kernels see a quantised row in, whatever its format.

use half::f16;

/// The number of neighbouring weights that share a scale.
pub(crate) const GROUP: usize = 16;

/// The type of a format's unpacked codes. A weight is `code * scale + offset`, rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Codes {
    /// The codes are i8, and there are no offsets.
    Bytes,
    BytesWithOffsets,
    /// The codes are f16, and there are no offsets.
    Halves,
}

#[derive(Default)]
pub(crate) struct Unpacked {
    pub codes: Vec<u8>,
    /// One scale for each group of weights.
    pub scales: Vec<f32>,
    pub offsets: Vec<f32>,
}

impl Unpacked {
    /// Makes room for a row of any format.
    pub fn resize(&mut self, width: usize) {
        self.codes.resize(width * size_of::<f16>(), 0);
        self.scales.resize(width / GROUP, 0.0);
        self.offsets.resize(width / GROUP, 0.0);
    }

    /// Dequantises the row to little-endian f32 in scalar code.
    pub fn widen(&self, codes: Codes, out: &mut [[u8; 4]]) {
        for (at, out) in out.iter_mut().enumerate() {
            let code = match codes {
                Codes::Halves => f16::from_le_bytes(self.codes.as_chunks().0[at]).to_f32(),
                Codes::Bytes | Codes::BytesWithOffsets => self.codes[at].cast_signed().into(),
            };
            let offset = if codes == Codes::BytesWithOffsets { self.offsets[at / GROUP] } else { -0.0 };
            *out = code.mul_add(self.scales[at / GROUP], offset).to_le_bytes();
        }
    }
}
