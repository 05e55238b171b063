//! INT4 and NVFP4 weights: two codes in a byte with the low nibble first, and a scale for each group within a row.

use std::ops::Range;

use super::unpacked::{GROUP, Unpacked};
use super::{Encoding, fp8, mxfp4};

/// The number of NVFP4 weights that share a scale.
pub(crate) const NVFP4_GROUP: usize = 16;

/// The number of INT4 codes in one of the 32-bit words that they are stored in.
pub(crate) const CODES_IN_WORD: usize = 8;

/// INT4 codes and zero points are stored with this added, so that they are not negative.
const OFFSET: u8 = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) enum NibbleKind {
    /// A weight is `(code - zero point) * scale`, and its scale is a float of this encoding.
    Int4(Encoding),
    /// A weight is `code * (scale * multiplier / divisor)`, with an E2M1 code and an E4M3 scale. Model Optimizer stores
    /// the tensor's multiplier, and compressed-tensors its divisor.
    Nvfp4 { multiplier: f32, divisor: f32 },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct NibbleLayout {
    pub kind: NibbleKind,
    pub group: usize,
    /// The bytes in a row, which is padded to whole words.
    pub row_bytes: usize,
}

/// Consecutive rows of such weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NibbleRows<'a> {
    pub codes: &'a [u8],
    pub width: usize,
    pub layout: NibbleLayout,
    /// The index of the first of these rows in their tensor.
    pub first_row: usize,
    /// The scales of the whole tensor, not only of these rows.
    pub scales: &'a [u8],
    /// The zero points of the whole tensor. A word holds those of one group in [`CODES_IN_WORD`] consecutive rows.
    pub zero_points: Option<&'a [u8]>,
}

#[inline(always)]
fn nibble(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 2] >> (index % 2 * 4) & 15
}

impl NibbleRows<'_> {
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let codes = &self.codes[rows.start * self.layout.row_bytes..rows.end * self.layout.row_bytes];
        Self { codes, first_row: self.first_row + rows.start, ..*self }
    }

    pub fn groups(&self) -> usize {
        self.width.div_ceil(self.layout.group)
    }

    pub fn has_whole_groups(&self) -> bool {
        self.width.is_multiple_of(GROUP) && self.layout.group.is_multiple_of(GROUP)
    }

    /// The whole number that a code stands for, before any zero point, as the bits of an i8. NVFP4's values are doubled
    /// to make them whole, so its scales are halved.
    #[inline(always)]
    pub fn integer(&self, code: u8) -> u8 {
        match self.layout.kind {
            NibbleKind::Int4(_) => code.wrapping_sub(OFFSET),
            NibbleKind::Nvfp4 { .. } => mxfp4::doubled(code),
        }
    }

    /// Writes the scale of each group of a row.
    #[inline(always)]
    pub fn scales(&self, row: usize, out: &mut [f32]) {
        let first = (self.first_row + row) * self.groups();
        match self.layout.kind {
            NibbleKind::Int4(encoding) => encoding.widen(&self.scales[first * encoding.bytes()..], out),
            NibbleKind::Nvfp4 { multiplier, divisor } => {
                for (out, &scale) in out.iter_mut().zip(&self.scales[first..]) {
                    *out = fp8::widen(scale) * multiplier / divisor / 2.0;
                }
            }
        }
    }

    #[inline(always)]
    pub fn zero_point(&self, row: usize, group: usize) -> i8 {
        let row = self.first_row + row;
        let index = (row / CODES_IN_WORD * self.groups() + group) * CODES_IN_WORD + row % CODES_IN_WORD;
        self.zero_points.map_or(0, |points| nibble(points, index).wrapping_sub(OFFSET).cast_signed())
    }

    /// Unpacks one row, which requires [`Self::has_whole_groups`].
    #[inline(always)]
    pub fn unpack(&self, row: usize, out: &mut Unpacked) {
        let (codes, group) = (&mut out.codes[..self.width], self.layout.group);
        for (&byte, out) in self.slice(row..row + 1).codes.iter().zip(codes.as_chunks_mut().0) {
            *out = [self.integer(byte & 15), self.integer(byte >> 4)];
        }
        if self.zero_points.is_some() {
            for (index, codes) in codes.chunks_mut(group).enumerate() {
                let zero_point = self.zero_point(row, index).cast_unsigned();
                codes.iter_mut().for_each(|code| *code = code.wrapping_sub(zero_point));
            }
        }
        if group == GROUP {
            return self.scales(row, &mut out.scales);
        }
        // These formats have no offsets, so their buffer serves as scratch space.
        let scales = &mut out.offsets[..self.groups()];
        self.scales(row, scales);
        out.scales.chunks_mut(group / GROUP).zip(scales).for_each(|(out, scale)| out.fill(*scale));
    }

    /// Dequantises rows of any size to little-endian f32.
    pub fn widen(&self, out: &mut [[u8; 4]]) {
        let mut scales = vec![0.0; self.groups()];
        for (row, (codes, out)) in self.codes.chunks(self.layout.row_bytes).zip(out.chunks_mut(self.width)).enumerate()
        {
            self.scales(row, &mut scales);
            for (at, out) in out.iter_mut().enumerate() {
                let group = at / self.layout.group;
                let integer = self.integer(nibble(codes, at)).cast_signed() - self.zero_point(row, group);
                *out = (f32::from(integer) * scales[group]).to_le_bytes();
            }
        }
    }
}
