//! The products of [`matmul`](super::matmul), bit for bit, in a faster order for many inputs on AVX2.
//!
//! Sixteen registers are too few for a tile of dot products with 16 partial sums each. So a strip of
//! weight rows is widened and transposed once, and a vector then holds one partial sum of eight outputs.

use std::arch::x86_64::*;

use super::SUMS;
use super::avx2::Avx2;
use super::simd::Simd;
use crate::Matrix;
use crate::checkpoint::{Encoding, WeightRows};

const LANES: usize = Avx2::LANES;
/// Outputs and inputs in a tile.
const STRIP: usize = 2 * LANES;
const TILE_INPUTS: usize = 6;
/// Keeps rows whose length is a power of two from sharing sets of the cache.
const PADDING: usize = 16;
const CACHE_LINE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Packed(pub(super) Avx2);

impl Packed {
    /// With fewer, the transposition costs more than it saves.
    pub const MIN_INPUTS: usize = if cfg!(miri) { 7 } else { 24 };

    pub fn interleaved_width(width: usize) -> usize {
        width.next_multiple_of(SUMS) + PADDING
    }

    /// Sorts the terms of an input by partial sum, into zeros of [`Self::interleaved_width`].
    pub fn interleave(self, input: &[f32], output: &mut [f32]) {
        // SAFETY: `self` proves the instructions.
        unsafe { interleave(self.0, input, output) }
    }

    /// `outputs[i][j] = inputs[i] . weights[j]`, for interleaved inputs.
    pub fn matmul(self, weights: WeightRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
        // SAFETY: `self` proves the instructions.
        unsafe { matmul(self.0, weights, inputs, outputs) }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
#[inline]
fn transpose([a, b, c, d, e, f, g, h]: [__m256; LANES]) -> [__m256; LANES] {
    let quarter = |a, b, c, d| {
        let (low, high) = (
            [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)],
            [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)],
        );
        [
            _mm256_shuffle_ps::<0x44>(low[0], low[1]),
            _mm256_shuffle_ps::<0xee>(low[0], low[1]),
            _mm256_shuffle_ps::<0x44>(high[0], high[1]),
            _mm256_shuffle_ps::<0xee>(high[0], high[1]),
        ]
    };
    let (top, bottom, mut columns) = (quarter(a, b, c, d), quarter(e, f, g, h), [a; LANES]);
    for column in 0..4 {
        columns[column] = _mm256_permute2f128_ps::<0x20>(top[column], bottom[column]);
        columns[column + 4] = _mm256_permute2f128_ps::<0x31>(top[column], bottom[column]);
    }
    columns
}

#[target_feature(enable = "avx2,fma,f16c")]
fn interleave(simd: Avx2, input: &[f32], output: &mut [f32]) {
    let steps = input.len().div_ceil(SUMS);
    let (blocks, rest) = input.as_chunks::<{ LANES * SUMS }>();
    for (index, block) in blocks.iter().enumerate() {
        for first_sum in [0, LANES] {
            let mut rows = [simd.splat(0.0); LANES];
            for (row, terms) in rows.iter_mut().zip(block.as_chunks::<SUMS>().0) {
                // SAFETY: the slice has `LANES` values.
                *row = unsafe { simd.load(terms[first_sum..][..LANES].as_ptr()) };
            }
            for (sum, terms) in (first_sum..).zip(transpose(rows)) {
                // SAFETY: as above.
                unsafe { simd.store(output[sum * steps + index * LANES..][..LANES].as_mut_ptr(), terms) };
            }
        }
    }
    for (at, &value) in (input.len() - rest.len()..).zip(rest) {
        output[at % SUMS * steps + at / SUMS] = value;
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn matmul(simd: Avx2, weights: WeightRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
    let (steps, count) = (weights.width.div_ceil(SUMS), weights.count());
    let mut strip = Matrix::zeros(SUMS, steps * STRIP + PADDING);
    let mut partial = [[[simd.splat(0.0); 2]; TILE_INPUTS]; SUMS];
    let tiles = inputs.len().div_ceil(TILE_INPUTS);
    for first in (0..count).step_by(STRIP) {
        let rows = weights.slice(first..count.min(first + STRIP));
        // A literal in each arm makes the encoding a constant of the inlined loops.
        match weights.encoding {
            Encoding::Bf16 => pack(simd, WeightRows { encoding: Encoding::Bf16, ..rows }, &mut strip),
            Encoding::F16 => pack(simd, WeightRows { encoding: Encoding::F16, ..rows }, &mut strip),
            Encoding::F32 => pack(simd, WeightRows { encoding: Encoding::F32, ..rows }, &mut strip),
        }
        // The next strip is fetched a little at a time while this one is used.
        let lines = rows.bytes.len().div_ceil(CACHE_LINE * SUMS * tiles);
        let mut ahead = Prefetch { next: rows.bytes.as_ptr_range().end, lines };
        let mut done = 0;
        for tiles_left in (1..=tiles).rev() {
            let size = (inputs.len() - done).div_ceil(tiles_left);
            let (inputs, outputs, columns) =
                (&inputs[done..][..size], &mut outputs[done..], first..first + rows.count());
            match size {
                ..=4 => tile::<4>(simd, &strip, inputs, outputs, columns, &mut ahead, &mut partial),
                5 => tile::<5>(simd, &strip, inputs, outputs, columns, &mut ahead, &mut partial),
                _ => tile::<6>(simd, &strip, inputs, outputs, columns, &mut ahead, &mut partial),
            }
            done += size;
        }
    }
}

/// Row `sum` of `strip` becomes `[step][output]`. Past the last weight row, that row is repeated.
#[inline(always)]
fn pack(simd: Avx2, weights: WeightRows, strip: &mut Matrix) {
    let (encoding, step_bytes) = (weights.encoding, SUMS * weights.encoding.bytes());
    let (whole, stride) = (weights.width / SUMS, strip.width());
    assert!(strip.row_count() == SUMS && weights.width.div_ceil(SUMS) * STRIP <= stride);
    let rows: [&[u8]; STRIP] = std::array::from_fn(|row| {
        let row = row.min(weights.count() - 1);
        weights.slice(row..row + 1).bytes
    });
    let to = strip.values_mut().as_mut_ptr();
    for step in 0..whole {
        // SAFETY: each row has `whole` steps, and the assertion covers the strip.
        unsafe {
            pack_step(simd, encoding, rows.map(|row| row.as_ptr().add(step * step_bytes)), to.add(step * STRIP), stride)
        };
    }
    if !weights.width.is_multiple_of(SUMS) {
        let mut tails = [[0u8; SUMS * size_of::<f32>()]; STRIP];
        for (padded, row) in tails.iter_mut().zip(rows) {
            padded[..row.len() - whole * step_bytes].copy_from_slice(&row[whole * step_bytes..]);
        }
        // SAFETY: the padded copies hold a step of the widest encoding, and the assertion covers the strip.
        unsafe { pack_step(simd, encoding, tails.each_ref().map(|row| row.as_ptr()), to.add(whole * STRIP), stride) };
    }
}

/// # Safety
/// `SUMS` values must be readable at each of `rows`, and `STRIP` writable at `to` and `SUMS - 1` strides after it.
#[inline(always)]
unsafe fn pack_step(simd: Avx2, encoding: Encoding, rows: [*const u8; STRIP], to: *mut f32, stride: usize) {
    for (first_output, first_sum) in [(0, 0), (LANES, 0), (0, LANES), (LANES, LANES)] {
        let mut block = [simd.splat(0.0); LANES];
        // SAFETY: `simd` proves the instructions, and the caller promises the memory.
        unsafe {
            for (vector, row) in block.iter_mut().zip(&rows[first_output..]) {
                *vector = simd.widen(encoding, row.add(first_sum * encoding.bytes()));
            }
            for (sum, vector) in (first_sum..).zip(transpose(block)) {
                simd.store(to.add(sum * stride + first_output), vector);
            }
        }
    }
}

/// Of a tile, by sum and input. All tiles share one, since clearing it would cost a twentieth of their time.
type PartialSums = [[[__m256; 2]; TILE_INPUTS]; SUMS];

struct Prefetch {
    next: *const u8,
    /// For each partial sum of each tile.
    lines: usize,
}

/// At most `INPUTS` inputs against a strip. If there are fewer the last is repeated, and those results are dropped.
#[target_feature(enable = "avx2,fma,f16c")]
fn tile<const INPUTS: usize>(
    simd: Avx2,
    strip: &Matrix,
    inputs: &[&[f32]],
    outputs: &mut [&mut [f32]],
    columns: std::ops::Range<usize>,
    ahead: &mut Prefetch,
    partial: &mut PartialSums,
) {
    let steps = (strip.width() - PADDING) / STRIP;
    let starts: [*const f32; INPUTS] =
        std::array::from_fn(|input| inputs[input.min(inputs.len() - 1)][..SUMS * steps].as_ptr());
    for (sum, weights) in strip.rows().enumerate() {
        for _ in 0..ahead.lines {
            _mm_prefetch::<_MM_HINT_T1>(ahead.next.cast());
            ahead.next = ahead.next.wrapping_add(CACHE_LINE);
        }
        let mut sums = [[simd.splat(0.0); 2]; INPUTS];
        for step in 0..steps {
            // SAFETY: a row of the strip has `steps * STRIP` values, and the slicing above has checked the inputs.
            unsafe {
                let from = weights.as_ptr().add(step * STRIP);
                let (low, high) = (simd.load(from), simd.load(from.add(LANES)));
                for input in 0..INPUTS {
                    let value = simd.splat(*starts[input].add(sum * steps + step));
                    sums[input] = [simd.mul_add(low, value, sums[input][0]), simd.mul_add(high, value, sums[input][1])];
                }
            }
        }
        partial[sum][..INPUTS].copy_from_slice(&sums);
    }
    for input in 0..inputs.len().min(INPUTS) {
        for (half, output) in outputs[input][columns.clone()].chunks_mut(LANES).enumerate().take(2) {
            // The order of `super::total`.
            let eight = |at: usize| _mm256_add_ps(partial[at][input][half], partial[at + 8][input][half]);
            let four = |at: usize| _mm256_add_ps(eight(at), eight(at + 4));
            let total = _mm256_add_ps(_mm256_add_ps(four(0), four(2)), _mm256_add_ps(four(1), four(3)));
            let mut last = [0.0; LANES];
            let is_whole = output.len() == LANES;
            // SAFETY: either has room for `LANES` values.
            unsafe { simd.store(if is_whole { output.as_mut_ptr() } else { last.as_mut_ptr() }, total) };
            if !is_whole {
                output.copy_from_slice(&last[..output.len()]);
            }
        }
    }
}
