//! The products of [`matmul`](super::matmul), bit for bit, in a faster order for many inputs on AVX2.
//!
//! Sixteen registers are too few for a tile of dot products with 16 partial sums each. So a strip of
//! weight rows is widened and transposed once, and a vector then holds one partial sum of eight outputs.

use std::arch::x86_64::*;
use std::cell::Cell;
use std::ops::Range;

use super::SUMS;
use super::avx2::Avx2;
use super::matmul::tile_rows;
use super::simd::Simd;
use crate::Matrix;
use crate::formats::{Encoding, WeightRows};

const LANES: usize = Avx2::LANES;

/// A tile has `STRIP` outputs and up to `TILE_INPUTS` inputs. A tile with fewer than `LEAST_INPUTS` repeats its last
/// input.
const STRIP: usize = 2 * LANES;
const TILE_INPUTS: usize = 6;
const LEAST_INPUTS: usize = 4;

/// This padding keeps rows whose length is a power of two from mapping to the same sets of the CPU cache.
const PADDING: usize = 16;
const CACHE_LINE: usize = 64;
const UNROLLED: usize = 4;
const LEVELS: usize = SUMS.ilog2() as usize;

thread_local! {
    static WIDENED: Cell<Matrix> = Cell::default();
}

/// The turn in which a partial sum is computed. In this bit-reversed order, each partial sum can be folded as soon as
/// it is known, just as [`super::total`] folds them. The order is its own inverse.
const fn turn_of(sum: usize) -> usize {
    sum.reverse_bits() >> (usize::BITS as usize - LEVELS)
}

#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Packed(pub(super) Avx2);

impl Packed {
    /// With fewer inputs than this, transposing the weights costs more than it saves.
    pub const MIN_INPUTS: usize = if cfg!(miri) { 7 } else { 24 };
    /// The threshold is lower for bf16 weights, which are transposed two at a time and so cost half the shuffles.
    pub const MIN_INPUTS_FOR_BF16: usize = 7;

    /// Splits the inputs into tiles of nearly equal size, since a last tile of one input would keep the FMA units
    /// waiting.
    pub fn tiles(self, inputs: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let count = inputs.div_ceil(TILE_INPUTS);
        (0..count).map(move |tile| tile * inputs / count..(tile + 1) * inputs / count)
    }

    pub fn tile_width(self, width: usize) -> usize {
        SUMS * turn_length(width, TILE_INPUTS)
    }

    /// Lays a tile's inputs out as `[turn][step][input]`, in a row of [`Self::tile_width`].
    pub fn interleave(self, inputs: &[&[f32]], output: &mut [f32]) {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { interleave(self.0, inputs, output) }
    }

    /// Computes `outputs[i][j] = inputs[i] . weights[j]`, for the inputs that `tiles` hold interleaved.
    pub fn matmul(self, weights: WeightRows, tiles: &[&[f32]], outputs: &mut [&mut [f32]]) {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { matmul(self, weights, tiles, outputs) }
    }
}

/// The number of interleaved values in one turn, with room for a whole vector to be stored at the last step.
fn turn_length(width: usize, inputs: usize) -> usize {
    (width.div_ceil(SUMS) - 1) * inputs.max(LEAST_INPUTS) + LANES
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
fn interleave(simd: Avx2, inputs: &[&[f32]], output: &mut [f32]) {
    let (width, size) = (inputs[0].len(), inputs.len().max(LEAST_INPUTS));
    let (whole, length) = (width / SUMS, turn_length(width, size));
    assert!(size <= TILE_INPUTS && inputs.iter().all(|input| input.len() == width) && output.len() >= SUMS * length);
    let rows: [&[f32]; TILE_INPUTS] = std::array::from_fn(|input| inputs[input.min(inputs.len() - 1)]);
    let mut tails = [[0.0; SUMS]; TILE_INPUTS];
    for (padded, row) in tails.iter_mut().zip(rows) {
        padded[..width % SUMS].copy_from_slice(&row[whole * SUMS..]);
    }
    for step in 0..width.div_ceil(SUMS) {
        for first_sum in [0, LANES] {
            let mut block = [simd.splat(0.0); LANES];
            for input in 0..TILE_INPUTS {
                let terms =
                    if step < whole { rows[input].as_ptr().wrapping_add(step * SUMS) } else { tails[input].as_ptr() };
                // SAFETY: both a whole step of a row and a padded tail have `SUMS` values.
                block[input] = unsafe { simd.load(terms.add(first_sum)) };
            }
            // The lanes past the last input are overwritten by the next step.
            for (sum, terms) in (first_sum..).zip(transpose(block)) {
                // SAFETY: a turn has room for a vector at its last step, and the assertion covers all turns.
                unsafe { simd.store(output.as_mut_ptr().add(turn_of(sum) * length + step * size), terms) };
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn matmul(packed @ Packed(simd): Packed, weights: WeightRows, tiles: &[&[f32]], outputs: &mut [&mut [f32]]) {
    let (width, count) = (weights.width, weights.count());
    let (mut strip, stride) = (WIDENED.take(), width.div_ceil(SUMS) * STRIP + PADDING);
    if strip.width() < SUMS * stride {
        strip = Matrix::unfilled(1, SUMS * stride);
    }
    let inputs: Vec<Range<usize>> = packed.tiles(outputs.len()).collect();
    let mut waiting = [[[simd.splat(0.0); 2]; TILE_INPUTS]; LEVELS + 1];
    for first in (0..count).step_by(STRIP) {
        let (rows, to) = (weights.slice(first..count.min(first + STRIP)), strip.values_mut());
        // A literal in each arm makes the encoding a constant of the inlined loops.
        match weights.encoding {
            Encoding::Bf16 => pack(simd, WeightRows { encoding: Encoding::Bf16, ..rows }, to, stride),
            Encoding::F16 => pack(simd, WeightRows { encoding: Encoding::F16, ..rows }, to, stride),
            Encoding::F32 => pack(simd, WeightRows { encoding: Encoding::F32, ..rows }, to, stride),
        }
        // The next strip is fetched a little at a time while this one is used.
        let lines = rows.bytes.len().div_ceil(CACHE_LINE * SUMS * tiles.len());
        let mut work = Strip {
            values: to,
            stride,
            width,
            columns: first..first + rows.count(),
            ahead: rows.bytes.as_ptr_range().end,
            lines,
            waiting: &mut waiting,
        };
        for (inputs, interleaved) in inputs.iter().zip(tiles) {
            match (inputs.len(), &mut outputs[inputs.clone()]) {
                (..=4, outputs) => tile::<4>(simd, &mut work, interleaved, outputs),
                (5, outputs) => tile::<5>(simd, &mut work, interleaved, outputs),
                (_, outputs) => tile::<6>(simd, &mut work, interleaved, outputs),
            }
        }
    }
    WIDENED.set(strip);
}

/// Widens and transposes weight rows into `strip` as `[turn][step][output]`. The last row is repeated to fill the
/// strip.
#[inline(always)]
fn pack(simd: Avx2, weights: WeightRows, strip: &mut [f32], stride: usize) {
    let (encoding, step_bytes) = (weights.encoding, SUMS * weights.encoding.bytes());
    let whole = weights.width / SUMS;
    assert!(strip.len() >= SUMS * stride && weights.width.div_ceil(SUMS) * STRIP <= stride);
    let (count, row_bytes) = (weights.count(), weights.row_bytes());
    let rows = tile_rows::<STRIP>(weights.bytes, row_bytes, 0, count);
    let to = strip.as_mut_ptr();
    for step in 0..whole {
        // SAFETY: each row has `whole` steps, and the assertion covers the strip.
        unsafe { pack_step(simd, encoding, rows.map(|row| row.add(step * step_bytes)), to.add(step * STRIP), stride) };
    }
    if !weights.width.is_multiple_of(SUMS) {
        let mut tails = [[0u8; SUMS * size_of::<f32>()]; STRIP];
        for (row, padded) in tails.iter_mut().enumerate() {
            let row = &weights.bytes[row.min(count - 1) * row_bytes..][..row_bytes];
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
    if encoding == Encoding::Bf16 {
        // Two neighbouring bf16 values move as one 32-bit lane, which halves the shuffles.
        for first_output in [0, LANES] {
            let mut block = [simd.splat(0.0); LANES];
            // SAFETY: `simd` proves that the CPU has the instructions, and the caller promises the memory.
            unsafe {
                for (vector, row) in block.iter_mut().zip(&rows[first_output..]) {
                    *vector = simd.load(row.cast());
                }
                for (pair, vector) in transpose(block).into_iter().enumerate() {
                    let bits = _mm256_castps_si256(vector);
                    let (even, odd) =
                        (_mm256_slli_epi32::<16>(bits), _mm256_and_si256(bits, _mm256_set1_epi32(-1 << 16)));
                    simd.store(to.add(turn_of(2 * pair) * stride + first_output), _mm256_castsi256_ps(even));
                    simd.store(to.add(turn_of(2 * pair + 1) * stride + first_output), _mm256_castsi256_ps(odd));
                }
            }
        }
        return;
    }
    for (first_output, first_sum) in [(0, 0), (LANES, 0), (0, LANES), (LANES, LANES)] {
        let mut block = [simd.splat(0.0); LANES];
        // SAFETY: `simd` proves that the CPU has the instructions, and the caller promises the memory.
        unsafe {
            for (vector, row) in block.iter_mut().zip(&rows[first_output..]) {
                *vector = simd.widen(encoding, row.add(first_sum * encoding.bytes()));
            }
            for (sum, vector) in (first_sum..).zip(transpose(block)) {
                simd.store(to.add(turn_of(sum) * stride + first_output), vector);
            }
        }
    }
}

struct Strip<'a> {
    values: &'a [f32],
    stride: usize,
    width: usize,
    columns: Range<usize>,
    /// The next address to prefetch. `lines` cache lines are prefetched in each turn.
    ahead: *const u8,
    lines: usize,
    /// At each level, a tile's folded sums that wait to be folded with as many more. The last level ends up with the
    /// totals. All tiles share this buffer, so that it need not be cleared for each.
    waiting: &'a mut [[[__m256; 2]; TILE_INPUTS]; LEVELS + 1],
}

/// Multiplies one tile of inputs by a strip of weights. There may be fewer `outputs` than `INPUTS`.
#[target_feature(enable = "avx2,fma,f16c")]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
fn tile<const INPUTS: usize>(simd: Avx2, strip: &mut Strip, interleaved: &[f32], outputs: &mut [&mut [f32]]) {
    let (steps, length) = (strip.width.div_ceil(SUMS), turn_length(strip.width, INPUTS));
    assert!(
        interleaved.len() >= SUMS * length
            && strip.values.len() >= SUMS * strip.stride
            && strip.stride >= steps * STRIP
    );
    let waiting = &mut *strip.waiting;
    for turn in 0..SUMS {
        for _ in 0..strip.lines {
            _mm_prefetch::<_MM_HINT_T1>(strip.ahead.cast());
            strip.ahead = strip.ahead.wrapping_add(CACHE_LINE);
        }
        let mut sums = [[simd.splat(0.0); 2]; INPUTS];
        let (weights, inputs) = (strip.values[turn * strip.stride..].as_ptr(), interleaved[turn * length..].as_ptr());
        let mut add_step = |step: usize| {
            // SAFETY: the assertion covers every step of every turn.
            unsafe {
                let (low, high) = (simd.load(weights.add(step * STRIP)), simd.load(weights.add(step * STRIP + LANES)));
                for input in 0..INPUTS {
                    let value = simd.splat(*inputs.add(step * INPUTS + input));
                    sums[input] = [simd.mul_add(low, value, sums[input][0]), simd.mul_add(high, value, sums[input][1])];
                }
            }
        };
        for first in (0..steps / UNROLLED).map(|round| round * UNROLLED) {
            for step in 0..UNROLLED {
                add_step(first + step);
            }
        }
        for step in steps / UNROLLED * UNROLLED..steps {
            add_step(step);
        }
        let folds = (turn.trailing_ones() as usize).min(LEVELS);
        for earlier in &waiting[..folds] {
            for input in 0..INPUTS {
                sums[input] = [
                    _mm256_add_ps(earlier[input][0], sums[input][0]),
                    _mm256_add_ps(earlier[input][1], sums[input][1]),
                ];
            }
        }
        waiting[folds][..INPUTS].copy_from_slice(&sums);
    }
    for (output, &[low, high]) in outputs.iter_mut().zip(&waiting[LEVELS]) {
        let (output, mut last) = (&mut output[strip.columns.clone()], [0.0; STRIP]);
        let to = if output.len() == STRIP { output.as_mut_ptr() } else { last.as_mut_ptr() };
        // SAFETY: both a whole strip of `output` and `last` have room for two vectors.
        unsafe { (simd.store(to, low), simd.store(to.add(LANES), high)) };
        if output.len() < STRIP {
            output.copy_from_slice(&last[..output.len()]);
        }
    }
}
