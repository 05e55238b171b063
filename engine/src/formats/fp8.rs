//! FP8 (E4M3) weights, with a scale for each block of a matrix.

use std::ops::Range;

use super::WeightRows;
use super::unpacked::{GROUP, Unpacked};

/// Converts an E4M3 code to f32 exactly. It has no branch, so that a loop over it vectorises.
#[inline(always)]
pub(crate) fn widen(code: u8) -> f32 {
    let (sign, magnitude) = (u32::from(code >> 7) << 31, u32::from(code & 0x7f));
    let normal = f32::from_bits((magnitude << 20) + ((127 - 7) << 23));
    let value = if magnitude < 8 { magnitude as i32 as f32 / 512.0 } else { normal };
    f32::from_bits(sign | if magnitude == 0x7f { f32::NAN } else { value }.to_bits())
}

/// How the rows of a stack of matrices share scales. Blocks at the edges of each matrix may be partial.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocks {
    pub matrix_rows: usize,
    /// The rows and columns in a block, neither of which exceeds the matrix's own.
    pub size: [usize; 2],
}

impl Blocks {
    pub fn scale_row(&self, row: usize) -> usize {
        row / self.matrix_rows * self.matrix_rows.div_ceil(self.size[0]) + row % self.matrix_rows / self.size[0]
    }
}

/// Consecutive rows of FP8 weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Fp8Rows<'a> {
    pub codes: &'a [u8],
    pub width: usize,
    /// The index of the first of these rows in their tensor.
    pub first_row: usize,
    pub blocks: Blocks,
    /// The scales of the whole tensor, not only of these rows.
    pub scales: WeightRows<'a>,
}

impl Fp8Rows<'_> {
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let codes = &self.codes[rows.start * self.width..rows.end * self.width];
        Self { codes, first_row: self.first_row + rows.start, ..*self }
    }

    pub fn has_whole_groups(&self) -> bool {
        self.width.is_multiple_of(GROUP) && self.blocks.size[1].is_multiple_of(GROUP)
    }

    /// Unpacks one row into f16 codes and their scales, which requires [`Self::has_whole_groups`]. Shifted left by
    /// seven bits, a code is the f16 for a 256th of its value, so the scales are multiplied by 256.
    #[inline(always)]
    pub fn unpack(&self, row: usize, out: &mut Unpacked) {
        for (&code, out) in self.slice(row..row + 1).codes.iter().zip(out.codes.as_chunks_mut().0) {
            let (sign, magnitude) = (u16::from(code & 0x80), u16::from(code & 0x7f));
            let not_a_number = (magnitude + 1) & 0x80;
            *out = (sign << 8 | (magnitude | not_a_number) << 7).to_le_bytes();
        }
        // FP8 has no offsets, so their buffer serves as scratch space.
        let (scale_row, scales) = (self.blocks.scale_row(self.first_row + row), &mut out.offsets[..self.scales.width]);
        self.scales.encoding.widen(self.scales.slice(scale_row..scale_row + 1).bytes, scales);
        for (out, scale) in out.scales.chunks_mut(self.blocks.size[1] / GROUP).zip(scales) {
            out.fill(*scale * 256.0);
        }
    }

    /// Dequantises the rows. Each weight is its code times its scale, rounded once to a little-endian f32.
    #[inline(always)]
    pub fn widen(&self, out: &mut [[u8; 4]]) {
        let (mut scales, mut loaded, columns) = (vec![0.0; self.scales.width], None, self.blocks.size[1]);
        for (row, (codes, out)) in (self.first_row..).zip(self.codes.chunks(self.width).zip(out.chunks_mut(self.width)))
        {
            let scale_row = self.blocks.scale_row(row);
            if loaded.replace(scale_row) != Some(scale_row) {
                self.scales.encoding.widen(self.scales.slice(scale_row..scale_row + 1).bytes, &mut scales);
            }
            for ((codes, out), scale) in codes.chunks(columns).zip(out.chunks_mut(columns)).zip(&scales) {
                for (&code, out) in codes.iter().zip(out) {
                    *out = (widen(code) * scale).to_le_bytes();
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_has_the_value_that_the_format_defines() {
        for code in 0..=255u8 {
            let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
            let magnitude =
                if exponent == 0 { fraction * 2f32.powi(-6) } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
            let expected = if code < 128 { magnitude } else { -magnitude };
            assert!(
                if code & 0x7f == 0x7f { widen(code).is_nan() } else { widen(code).to_bits() == expected.to_bits() },
                "{code}"
            );
        }
    }
}
