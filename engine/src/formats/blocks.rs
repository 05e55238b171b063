//! The block formats of GGUF weights.

use std::ops::Range;

use super::mxfp4;
use super::unpacked::{Codes, Decoder, Unpacked};

/// The values of the codes of IQ4_NL and IQ4_XS, which lie closer together near zero.
const UNEVEN: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// The GGUF block formats that kengine reads. K-quant files hold Q5_0, Q5_1 and Q8_0 too, for tensors whose rows are
/// not a multiple of 256 wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "users know them by these names")]
pub(crate) enum Quantisation {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

impl Quantisation {
    /// Each format, with its number in a GGUF file.
    pub const ALL: [(Self, u32); 13] = [
        (Self::Q8_0, 8),
        (Self::Q6_K, 14),
        (Self::Q5_K, 13),
        (Self::Q5_1, 7),
        (Self::Q5_0, 6),
        (Self::Q4_K, 12),
        (Self::Q4_1, 3),
        (Self::Q4_0, 2),
        (Self::IQ4_NL, 20),
        (Self::IQ4_XS, 23),
        (Self::MXFP4, 39),
        (Self::Q3_K, 11),
        (Self::Q2_K, 10),
    ];

    /// The number of weights in a block, and the block's size in bytes.
    #[inline(always)]
    pub fn block(self) -> (usize, usize) {
        match self {
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::IQ4_XS => (256, 136),
            Self::MXFP4 => (32, 17),
        }
    }

    pub fn codes(self) -> Codes {
        match self {
            Self::Q4_1 | Self::Q5_1 | Self::Q2_K | Self::Q4_K | Self::Q5_K => Codes::BytesWithOffsets,
            _ => Codes::Bytes,
        }
    }
}

/// Consecutive rows of blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockRows<'a> {
    pub bytes: &'a [u8],
    pub quantisation: Quantisation,
    pub width: usize,
}

/// Runs `$body` on each block of a row, with its part of the codes, scales and offsets.
/// A closure would not be compiled for the caller's instruction set.
macro_rules! each_block {
    ($row:ident, $out:ident, $weights:literal, $bytes:literal, |$block:ident, $codes:pat_param, $scales:pat_param, $offsets:pat_param| $body:expr) => {{
        let codes = $out.codes.as_chunks_mut::<$weights>().0.iter_mut();
        let scales = $out.scales.as_chunks_mut::<{ $weights / 16 }>().0.iter_mut();
        let offsets = $out.offsets.as_chunks_mut::<{ $weights / 16 }>().0.iter_mut();
        for (($block, $codes), ($scales, $offsets)) in
            $row.as_chunks::<$bytes>().0.iter().zip(codes).zip(scales.zip(offsets))
        {
            $body
        }
    }};
}

impl BlockRows<'_> {
    #[inline(always)]
    pub fn row_bytes(&self) -> usize {
        let (weights, bytes) = self.quantisation.block();
        (self.width >> weights.ilog2()) * bytes
    }

    #[inline(always)]
    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { bytes: &self.bytes[rows.start * self.row_bytes()..rows.end * self.row_bytes()], ..*self }
    }

    /// Unpacks one row into codes, scales and offsets.
    #[inline(always)]
    pub fn unpack(&self, row: usize, decoder: impl Decoder, out: &mut Unpacked) {
        let row = self.slice(row..row + 1).bytes;
        match self.quantisation {
            Quantisation::Q8_0 => each_block!(row, out, 32, 34, |block, codes, scales, _| {
                (*codes, *scales) = (part(block, 2), [half(decoder, block, 0); 2]);
            }),
            Quantisation::Q4_0 => each_block!(row, out, 32, 18, |block, codes, scales, _| {
                (*codes, *scales) = (small_codes(part(block, 2), [0; 4], 8), [half(decoder, block, 0); 2]);
            }),
            Quantisation::Q5_0 => each_block!(row, out, 32, 22, |block, codes, scales, _| {
                (*codes, *scales) = (small_codes(part(block, 6), part(block, 2), 16), [half(decoder, block, 0); 2]);
            }),
            Quantisation::Q4_1 => each_block!(row, out, 32, 20, |block, codes, scales, offsets| {
                *codes = small_codes(part(block, 4), [0; 4], 0);
                (*scales, *offsets) = ([half(decoder, block, 0); 2], [half(decoder, block, 2); 2]);
            }),
            Quantisation::Q5_1 => each_block!(row, out, 32, 24, |block, codes, scales, offsets| {
                *codes = small_codes(part(block, 8), part(block, 4), 0);
                (*scales, *offsets) = ([half(decoder, block, 0); 2], [half(decoder, block, 2); 2]);
            }),
            Quantisation::Q4_K => each_block!(row, out, 256, 144, |block, codes, scales, offsets| {
                k_codes(&block[16..], [0; 32], codes);
                spread(k_scales(decoder, block), scales, offsets);
            }),
            Quantisation::Q5_K => each_block!(row, out, 256, 176, |block, codes, scales, offsets| {
                k_codes(&block[48..], part(block, 16), codes);
                spread(k_scales(decoder, block), scales, offsets);
            }),
            Quantisation::Q6_K => each_block!(row, out, 256, 210, |block, codes, scales, _| {
                six_bit_codes(block, codes);
                let unit = half(decoder, block, 208);
                *scales = decoder.multiples([unit; 2], part(block, 192));
            }),
            Quantisation::Q2_K => each_block!(row, out, 256, 84, |block, codes, scales, offsets| {
                two_bit_codes(&block[16..], [0xff; 32], codes);
                *scales = decoder.multiples([half(decoder, block, 80); 2], part::<16>(block, 0).map(|both| both & 15));
                *offsets =
                    decoder.multiples([-half(decoder, block, 82); 2], part::<16>(block, 0).map(|both| both >> 4));
            }),
            Quantisation::Q3_K => each_block!(row, out, 256, 110, |block, codes, scales, _| {
                two_bit_codes(&block[32..], part(block, 0), codes);
                *scales = decoder.multiples([half(decoder, block, 108); 2], q3_k_scales(part(block, 96)));
            }),
            Quantisation::IQ4_NL => each_block!(row, out, 32, 18, |block, codes, scales, _| {
                (*codes, *scales) = (decoder.look_up(UNEVEN, part(block, 2)), [half(decoder, block, 0); 2]);
            }),
            Quantisation::IQ4_XS => each_block!(row, out, 256, 136, |block, codes, scales, _| {
                let (high, mut steps) = (u16::from_le_bytes(part(block, 2)), [[0; 2]; 8]);
                for (run, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                    *codes = decoder.look_up(UNEVEN, part(block, 8 + 16 * run));
                    let step = block[4 + run / 2] >> (run % 2 * 4) & 15 | ((high >> (2 * run)) as u8 & 3) << 4;
                    steps[run] = [step.wrapping_sub(32); 2];
                }
                *scales = decoder.multiples([half(decoder, block, 0); 2], part(steps.as_flattened(), 0));
            }),
            Quantisation::MXFP4 => each_block!(row, out, 32, 17, |block, codes, scales, _| {
                *codes = decoder.look_up(mxfp4::DOUBLED, part(block, 1));
                *scales = [mxfp4::scale(block[0]) / 2.0; 2];
            }),
        }
    }
}

#[inline(always)]
fn part<const N: usize>(block: &[u8], start: usize) -> [u8; N] {
    let mut part = [0; N];
    part.copy_from_slice(&block[start..start + N]);
    part
}

#[inline(always)]
fn half(decoder: impl Decoder, block: &[u8], start: usize) -> f32 {
    decoder.half(u16::from_le_bytes(part(block, start)))
}

/// Unpacks the codes of a Q2_K or Q3_K block. Each 32 bytes of `pairs` hold four runs of 32 codes. A code is 4 less if
/// bit `run` of its byte of `third` is clear.
#[inline(always)]
fn two_bit_codes(pairs: &[u8], third: [u8; 32], codes: &mut [u8; 256]) {
    for (half, codes) in codes.as_chunks_mut::<128>().0.iter_mut().enumerate() {
        let pairs: [u8; 32] = part(pairs, 32 * half);
        for at in 0..32 {
            for run in 0..4 {
                let third = third[at] >> (4 * half + run) & 1;
                codes[32 * run + at] = (pairs[at] >> (2 * run) & 3 | third << 2).wrapping_sub(4);
            }
        }
    }
}

/// Unpacks the sixteen six-bit scales of a Q3_K block: eight bytes of low nibbles, and four bytes of high pairs.
#[inline(always)]
fn q3_k_scales(packed: [u8; 12]) -> [u8; 16] {
    let (words, mut steps) = (packed.as_chunks().0, [[0; 4]; 4]);
    for (index, steps) in steps.iter_mut().enumerate() {
        let low = u32::from_le_bytes(words[index % 2]) >> (index / 2 * 4) & 0x0f0f_0f0f;
        *steps = (low | (u32::from_le_bytes(words[2]) >> (2 * index) & 0x0303_0303) << 4).to_le_bytes();
    }
    part::<16>(steps.as_flattened(), 0).map(|step| step.wrapping_sub(32))
}

/// Unpacks the 32 codes of a Q4 or Q5 block, and subtracts `zero` from each. All low nibbles come before the high
/// nibbles, and `fifth` holds each code's fifth bit.
#[inline(always)]
fn small_codes(nibbles: [u8; 16], fifth: [u8; 4], zero: u8) -> [u8; 32] {
    let mut codes = [0; 32];
    for at in 0..16 {
        (codes[at], codes[at + 16]) = (nibbles[at] & 15, nibbles[at] >> 4);
    }
    for (at, code) in codes.iter_mut().enumerate() {
        *code = (*code | if fifth[at / 8] & 1 << (at % 8) == 0 { 0 } else { 16 }).wrapping_sub(zero);
    }
    codes
}

/// Unpacks the codes of a Q4_K or Q5_K block. Each 32 bytes of `nibbles` hold two runs of 32 codes, and bit `run` of
/// each byte of `fifth` is a code's fifth bit.
#[inline(always)]
fn k_codes(nibbles: &[u8], fifth: [u8; 32], codes: &mut [u8; 256]) {
    for (pair, codes) in codes.as_chunks_mut::<64>().0.iter_mut().enumerate() {
        let nibbles: [u8; 32] = part(nibbles, 32 * pair);
        for at in 0..32 {
            codes[at] = nibbles[at] & 15 | if fifth[at] & 1 << (2 * pair) == 0 { 0 } else { 16 };
            codes[32 + at] = nibbles[at] >> 4 | if fifth[at] & 2 << (2 * pair) == 0 { 0 } else { 16 };
        }
    }
}

/// Returns the scales and then the offsets of the eight runs of a Q4_K or Q5_K block. Each is six bits times a unit.
/// The first four of each kind have a byte each. The other four take their top two bits from those bytes, and their low
/// four bits from the last four bytes.
#[inline(always)]
pub(crate) fn k_scales(decoder: impl Decoder, block: &[u8]) -> [f32; 16] {
    let [scales, offsets, shared] =
        [u32::from_le_bytes(part(block, 4)), u32::from_le_bytes(part(block, 8)), u32::from_le_bytes(part(block, 12))];
    let steps = |own: u32, shared: u32| {
        u64::from(own & 0x3f3f_3f3f) | u64::from(shared & 0x0f0f_0f0f | own >> 2 & 0x3030_3030) << 32
    };
    let steps = bytemuck::cast([steps(scales, shared).to_le_bytes(), steps(offsets, shared >> 4).to_le_bytes()]);
    decoder.multiples([half(decoder, block, 0), -half(decoder, block, 2)], steps)
}

/// Gives each run's scale and offset to both of its groups.
#[inline(always)]
fn spread(numbers: [f32; 16], scales: &mut [f32; 16], offsets: &mut [f32; 16]) {
    for group in 0..16 {
        (scales[group], offsets[group]) = (numbers[group / 2], numbers[8 + group / 2]);
    }
}

/// Unpacks the codes of a Q6_K block. Each half of the block has 64 bytes of low bits and 32 bytes of high bits, for
/// four runs of 32 codes.
#[inline(always)]
fn six_bit_codes(block: &[u8; 210], codes: &mut [u8; 256]) {
    for (half, codes) in codes.as_chunks_mut::<128>().0.iter_mut().enumerate() {
        let (low, high): ([u8; 64], [u8; 32]) = (part(block, 64 * half), part(block, 128 + 32 * half));
        let join = |low: u8, high: u8| (low & 15 | high & 0x30).wrapping_sub(32);
        // The four runs are spelt out, because vectors of bytes shift quickly only by a constant.
        for at in 0..32 {
            codes[at] = join(low[at], high[at] << 4);
            codes[32 + at] = join(low[32 + at], high[at] << 2);
            codes[64 + at] = join(low[at] >> 4, high[at]);
            codes[96 + at] = join(low[32 + at] >> 4, high[at] >> 2);
        }
    }
}
