//! The block formats of GGUF weights.

use std::array::from_fn;
use std::ops::Range;

use crate::formats::unpacked::{Codes, Unpacked};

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
    Q4_K,
    Q5_K,
    Q6_K,
}

impl Quantisation {
    /// The number of weights in a block, and the block's size in bytes.
    pub fn block(self) -> (usize, usize) {
        match self {
            Self::Q4_0 => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
        }
    }

    pub fn codes(self) -> Codes {
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::Q6_K => Codes::Bytes,
            Self::Q4_1 | Self::Q5_1 | Self::Q4_K | Self::Q5_K => Codes::BytesWithOffsets,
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
    pub fn row_bytes(&self) -> usize {
        let (weights, bytes) = self.quantisation.block();
        self.width / weights * bytes
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { bytes: &self.bytes[rows.start * self.row_bytes()..rows.end * self.row_bytes()], ..*self }
    }

    /// Unpacks one row into codes, scales and offsets. `half` converts an f16 to f32.
    #[inline(always)]
    pub fn unpack(&self, row: usize, half: impl Fn([u8; 2]) -> f32, out: &mut Unpacked) {
        let row = self.slice(row..row + 1).bytes;
        match self.quantisation {
            Quantisation::Q8_0 => each_block!(row, out, 32, 34, |block, codes, scales, _| {
                (*codes, *scales) = (part(block, 2), [half(part(block, 0)); 2]);
            }),
            Quantisation::Q4_0 => each_block!(row, out, 32, 18, |block, codes, scales, _| {
                (*codes, *scales) = (small_codes(part(block, 2), [0; 4], 8), [half(part(block, 0)); 2]);
            }),
            Quantisation::Q5_0 => each_block!(row, out, 32, 22, |block, codes, scales, _| {
                (*codes, *scales) = (small_codes(part(block, 6), part(block, 2), 16), [half(part(block, 0)); 2]);
            }),
            Quantisation::Q4_1 => each_block!(row, out, 32, 20, |block, codes, scales, offsets| {
                *codes = small_codes(part(block, 4), [0; 4], 0);
                (*scales, *offsets) = ([half(part(block, 0)); 2], [half(part(block, 2)); 2]);
            }),
            Quantisation::Q5_1 => each_block!(row, out, 32, 24, |block, codes, scales, offsets| {
                *codes = small_codes(part(block, 8), part(block, 4), 0);
                (*scales, *offsets) = ([half(part(block, 0)); 2], [half(part(block, 2)); 2]);
            }),
            Quantisation::Q4_K => each_block!(row, out, 256, 144, |block, codes, scales, offsets| {
                k_codes(&block[16..], [0; 32], codes);
                k_scales([half(part(block, 0)), -half(part(block, 2))], part(block, 4), [scales, offsets]);
            }),
            Quantisation::Q5_K => each_block!(row, out, 256, 176, |block, codes, scales, offsets| {
                k_codes(&block[48..], part(block, 16), codes);
                k_scales([half(part(block, 0)), -half(part(block, 2))], part(block, 4), [scales, offsets]);
            }),
            Quantisation::Q6_K => each_block!(row, out, 256, 210, |block, codes, scales, _| {
                six_bit_codes(block, codes);
                let unit = half(part(block, 208));
                *scales = part::<16>(block, 192).map(|scale| unit * f32::from(scale.cast_signed()));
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
    for (run, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let nibbles: [u8; 32] = part(nibbles, run / 2 * 32);
        for at in 0..32 {
            codes[at] = nibbles[at] >> (run % 2 * 4) & 15 | if fifth[at] & 1 << run == 0 { 0 } else { 16 };
        }
    }
}

/// Unpacks the six-bit scale and offset of each of eight runs, and multiplies them by their `units`. The first four
/// scales and offsets have a byte each. The other four take their top two bits from those bytes, and their low four
/// bits from the last four bytes.
#[inline(always)]
fn k_scales(units: [f32; 2], packed: [u8; 12], outputs: [&mut [f32; 16]; 2]) {
    let words = packed.as_chunks().0;
    for (kind, output) in outputs.into_iter().enumerate() {
        let (own, shared) = (u32::from_le_bytes(words[kind]), u32::from_le_bytes(words[2]) >> (4 * kind));
        let (first, last) = (own & 0x3f3f_3f3f, shared & 0x0f0f_0f0f | own >> 2 & 0x3030_3030);
        let steps = (u64::from(first) | u64::from(last) << 32).to_le_bytes();
        *output = from_fn(|group| units[kind] * f32::from(steps[group / 2]));
    }
}

/// Unpacks the codes of a Q6_K block. Each half of the block has 64 bytes of low bits and 32 bytes of high bits, for
/// four runs of 32 codes.
#[inline(always)]
fn six_bit_codes(block: &[u8; 210], codes: &mut [u8; 256]) {
    for (index, codes) in codes.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let (half, run) = (index / 4, index % 4);
        let (low, high): ([u8; 32], [u8; 32]) = (part(block, 64 * half + run % 2 * 32), part(block, 128 + 32 * half));
        for at in 0..32 {
            codes[at] = (low[at] >> (run / 2 * 4) & 15 | (high[at] >> (2 * run) & 3) << 4).wrapping_sub(32);
        }
    }
}
