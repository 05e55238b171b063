//! MXFP4 weights: two E2M1 codes in a byte, and a power of two for each run of 32.

use std::ops::Range;

use super::unpacked::{Decoder, GROUP, Unpacked};

/// The suffixes of the two tensors, codes and scales, that make up one MXFP4 weight.
pub(crate) const CODES_SUFFIX: &str = "_blocks";
pub(crate) const SCALES_SUFFIX: &str = "_scales";
pub(crate) const RUN: usize = 32;

/// Twice the value of each code.
pub(super) const DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Returns twice a code's value, as the bits of an i8. Unlike indexing [`DOUBLED`], this arithmetic vectorises.
#[inline(always)]
pub(super) fn doubled(code: u8) -> u8 {
    let step = code & 7;
    let magnitude = step + step.saturating_sub(4) + 2 * step.saturating_sub(6);
    if code < 8 { magnitude } else { magnitude.wrapping_neg() }
}

/// Decodes an E8M0 scale, which is `2^(exponent - 127)`, except that 255 is NaN.
#[inline(always)]
pub(crate) fn scale(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(exponent) << 23),
    }
}

/// Consecutive rows of MXFP4 weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mxfp4Rows<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [u8],
    pub width: usize,
}

impl Mxfp4Rows<'_> {
    pub fn slice(&self, rows: Range<usize>) -> Self {
        let part =
            |values_in_byte: usize| rows.start * self.width / values_in_byte..rows.end * self.width / values_in_byte;
        Self { codes: &self.codes[part(2)], scales: &self.scales[part(RUN)], ..*self }
    }

    /// Unpacks one row. Twice a code's value is a whole number, so the codes are doubled and the scales halved.
    #[inline(always)]
    pub fn unpack(&self, row: usize, decoder: impl Decoder, out: &mut Unpacked) {
        let Self { codes, scales, .. } = self.slice(row..row + 1);
        for (bytes, out) in codes.as_chunks::<{ RUN / 2 }>().0.iter().zip(out.codes.as_chunks_mut::<RUN>().0) {
            let codes = decoder.look_up(DOUBLED, *bytes);
            for at in 0..RUN / 2 {
                (out[2 * at], out[2 * at + 1]) = (codes[at], codes[RUN / 2 + at]);
            }
        }
        for (&exponent, out) in scales.iter().zip(out.scales.as_chunks_mut::<{ RUN / GROUP }>().0) {
            out.fill(scale(exponent) / 2.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_and_scale_has_the_value_that_the_format_defines() {
        let value = |code: u8| {
            [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code % 8)] * [1.0, -1.0][usize::from(code / 8)]
        };
        for byte in 0..=255 {
            assert_eq!(DOUBLED[usize::from(byte & 15)], doubled(byte & 15).cast_signed());
            assert_eq!(
                [byte & 15, byte >> 4].map(|code| f32::from(doubled(code).cast_signed()) / 2.0),
                [value(byte % 16), value(byte / 16)]
            );
            assert!(if byte == 255 {
                scale(byte).is_nan()
            } else {
                f64::from(scale(byte)) == 2f64.powi(i32::from(byte) - 127)
            });
        }
    }
}
