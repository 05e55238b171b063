//! A product's input in blocks of 8-bit codes, rounded as llama.cpp rounds it on x86 for each type of weights.

use half::f16;

use crate::cpu::kernels::SUMS;
use crate::cpu::kernels::simd::Simd;
use crate::formats::StoredRows;
use crate::formats::blocks::Quantisation;
use crate::formats::unpacked::{Codes, GROUP};

/// The blocks of ggml's Q8_0 and Q8_1, and those of its Q8_K.
const SHORT_BLOCK: usize = 32;
const LONG_BLOCK: usize = 256;
/// Adding this leaves a small number's nearest integer in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

/// How an input is quantised for one type of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) struct Blocking {
    /// The number of inputs that share a scale, and the number of weights that do.
    block: usize,
    pub(super) group: usize,
    pub(super) has_offsets: bool,
    /// Whether every code of the weights is from 0 to 15.
    pub(super) is_small: bool,
}

/// Where the parts of a quantised input start, in 32-bit words. Its codes come first.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Parts {
    /// The number of groups, with zeros up to a multiple of [`SUMS`].
    pub(super) groups: usize,
    pub(super) scales: usize,
    /// The sum of each group's values, which the weights' offset multiplies.
    pub(super) sums: usize,
    /// Each group's correction for an instruction that sees every weight plus 128.
    pub(super) biases: usize,
    pub end: usize,
}

impl Blocking {
    /// Returns `None` for weights that llama.cpp has no integer product for.
    pub fn of(weights: StoredRows) -> Option<Self> {
        use Quantisation::*;
        let quantisation = match weights {
            StoredRows::Blocks(rows) => rows.quantisation,
            StoredRows::Mxfp4(_) => MXFP4,
            StoredRows::Plain(_) | StoredRows::Fp8(_) | StoredRows::Nibbles(_) => return None,
        };
        Some(Self {
            block: quantisation.block().0,
            group: if matches!(quantisation, Q2_K | Q3_K | Q6_K) { GROUP } else { 2 * GROUP },
            has_offsets: quantisation.codes() == Codes::BytesWithOffsets,
            is_small: matches!(quantisation, Q2_K | Q4_1 | Q4_K),
        })
    }

    pub fn parts(self, width: usize) -> Parts {
        let groups = (width / self.group).next_multiple_of(SUMS);
        let scales = groups * self.group / size_of::<f32>();
        Parts { groups, scales, sums: scales + groups, biases: scales + 2 * groups, end: scales + 3 * groups }
    }
}

/// Writes `input` to `output`, which must be as long as [`Parts::end`]. A NaN makes its block's scale NaN.
#[inline(always)]
pub(in crate::cpu::kernels) fn quantise(_: impl Simd, blocking: Blocking, input: &[f32], output: &mut [f32]) {
    match (blocking.block, blocking.group) {
        (SHORT_BLOCK, _) => by_blocks::<SHORT_BLOCK, SHORT_BLOCK>(blocking, input, output),
        (_, GROUP) => by_blocks::<LONG_BLOCK, GROUP>(blocking, input, output),
        (_, _) => by_blocks::<LONG_BLOCK, SHORT_BLOCK>(blocking, input, output),
    }
}

#[inline(always)]
fn by_blocks<const BLOCK: usize, const SIZE: usize>(blocking: Blocking, input: &[f32], output: &mut [f32]) {
    let parts = blocking.parts(input.len());
    output.fill(0.0);
    let (codes, numbers) = output.split_at_mut(parts.scales);
    let codes = bytemuck::cast_slice_mut::<f32, i8>(codes).as_chunks_mut::<BLOCK>().0;
    for (block, (values, codes)) in input.as_chunks::<BLOCK>().0.iter().zip(codes).enumerate() {
        let largest = f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())));
        let factor = if largest == 0.0 { 0.0 } else { 127.0 / largest };
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * factor + ROUNDER).to_bits() as i8;
        }
        // Short blocks keep their scale and their sum as f16.
        let is_long = BLOCK == LONG_BLOCK;
        let step = if is_long && largest != 0.0 { 1.0 / factor } else { largest / 127.0 };
        let kept = |value: f32| if is_long { value } else { f16::from_f32_const(value).to_f32() };
        for (group, codes) in (block * BLOCK / SIZE..).zip(codes.as_chunks::<SIZE>().0) {
            let sum = codes.iter().map(|&code| i32::from(code)).sum::<i32>() as f32;
            numbers[group] = kept(step);
            numbers[parts.groups + group] = if blocking.has_offsets { kept(step * sum) } else { 0.0 };
            numbers[2 * parts.groups + group] = -128.0 * sum;
        }
    }
}
