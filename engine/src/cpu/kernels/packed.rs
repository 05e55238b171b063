//! The products of [`matmul`](super::matmul), bit for bit, in a faster order for many inputs on x86.
//!
//! A tile of dot products spends its registers on 16 partial sums each, and widens its weights again for every few
//! inputs. So a strip of weight rows is widened and transposed once, and a vector then holds one partial sum of many
//! outputs.

use std::arch::x86_64::*;
use std::cell::Cell;
use std::ops::Range;

use super::SUMS;
use super::avx2::Avx2;
use super::avx512::Avx512;
use super::matmul::tile_rows;
use super::simd::Simd;
use crate::Matrix;
use crate::formats::{Encoding, StoredRows, WeightRows};

const LANES: usize = Avx2::LANES;

/// The rows of weights that are transposed together. A strip is one such group with AVX2, and four with AVX-512.
const GROUP: usize = 2 * LANES;
const WIDE_STRIP: usize = 4 * Avx512::LANES;

/// A tile has a strip of outputs and up to `TILE_INPUTS` inputs. A tile with fewer than `LEAST_INPUTS` repeats its last
/// input.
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

/// AVX2 does the transposing, and the products too unless there is AVX-512.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Packed(pub(super) Avx2, pub(super) Option<Avx512>);

static TUNE: std::sync::LazyLock<usize> =
    std::sync::LazyLock::new(|| std::env::var("TUNE").map_or(24, |v| v.parse().unwrap()));

impl Packed {
    /// With fewer inputs than this, transposing the weights costs more than it saves.
    const MIN_INPUTS: usize = if cfg!(miri) { 7 } else { 24 };
    /// AVX2 needs fewer for bf16 weights, which are transposed two at a time and so cost half the shuffles.
    const MIN_INPUTS_FOR_BF16: usize = 7;
    /// A wide strip of longer rows than this takes more than half of an L2 cache of 1 MiB.
    const MAX_WIDTH_FOR_AVX512: usize = 2048;

    pub(super) fn pays(self, inputs: usize, weights: StoredRows) -> bool {
        match (self.1, weights) {
            (Some(_), _) => inputs >= *TUNE && weights.width() <= Self::MAX_WIDTH_FOR_AVX512,
            (None, StoredRows::Plain(rows)) if rows.encoding == Encoding::Bf16 => inputs >= Self::MIN_INPUTS_FOR_BF16,
            (None, _) => inputs >= Self::MIN_INPUTS,
        }
    }

    /// The number of outputs in a strip.
    pub fn strip(self) -> usize {
        if self.1.is_some() { WIDE_STRIP } else { GROUP }
    }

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
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2(packed: Packed, weights: WeightRows, tiles: &[&[f32]], outputs: &mut [&mut [f32]]) {
            matmul::<_, { GROUP / LANES }>(packed.0, packed, weights, tiles, outputs);
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512(
            simd: Avx512,
            packed: Packed,
            weights: WeightRows,
            tiles: &[&[f32]],
            outputs: &mut [&mut [f32]],
        ) {
            matmul::<_, { WIDE_STRIP / Avx512::LANES }>(simd, packed, weights, tiles, outputs);
        }
        match self.1 {
            // SAFETY: `simd` proves that the CPU has the instructions.
            Some(simd) => unsafe { with_avx512(simd, self, weights, tiles, outputs) },
            // SAFETY: `self` proves that the CPU has the instructions.
            None => unsafe { with_avx2(self, weights, tiles, outputs) },
        }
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

#[inline(always)]
fn matmul<S: Simd, const VECTORS: usize>(
    simd: S,
    packed: Packed,
    weights: WeightRows,
    tiles: &[&[f32]],
    outputs: &mut [&mut [f32]],
) {
    let (width, count, size) = (weights.width, weights.count(), VECTORS * S::LANES);
    let (mut buffer, stride) = (WIDENED.take(), width.div_ceil(SUMS) * size + PADDING);
    if buffer.width() < SUMS * stride + 2 * WIDE_STRIP {
        buffer = Matrix::unfilled(1, SUMS * stride + 2 * WIDE_STRIP);
    }
    // A vector that straddles two cache lines costs two loads.
    let start = buffer.values().as_ptr().align_offset(CACHE_LINE).min(WIDE_STRIP);
    let values = &mut buffer.values_mut()[start..];
    let inputs: Vec<Range<usize>> = packed.tiles(outputs.len()).collect();
    let mut waiting = [[[simd.splat(0.0); VECTORS]; TILE_INPUTS]; LEVELS + 1];
    for first in (0..count).step_by(size) {
        let rows = weights.slice(first..count.min(first + size));
        for group in (0..rows.count()).step_by(GROUP) {
            let (rows, to) = (rows.slice(group..rows.count().min(group + GROUP)), &mut values[group..]);
            // A literal in each arm makes the encoding a constant of the inlined loops.
            match weights.encoding {
                Encoding::Bf16 => pack(packed.0, WeightRows { encoding: Encoding::Bf16, ..rows }, to, size, stride),
                Encoding::F16 => pack(packed.0, WeightRows { encoding: Encoding::F16, ..rows }, to, size, stride),
                Encoding::F32 => pack(packed.0, WeightRows { encoding: Encoding::F32, ..rows }, to, size, stride),
            }
        }
        // The next strip is fetched a little at a time while this one is used.
        let lines = rows.bytes.len().div_ceil(CACHE_LINE * SUMS * tiles.len());
        let mut work = Strip {
            values,
            stride,
            width,
            columns: first..first + rows.count(),
            ahead: rows.bytes.as_ptr_range().end,
            lines,
            waiting: &mut waiting,
        };
        for (inputs, interleaved) in inputs.iter().zip(tiles) {
            match (inputs.len(), &mut outputs[inputs.clone()]) {
                (..=4, outputs) => tile::<S, 4, VECTORS>(simd, &mut work, interleaved, outputs),
                (5, outputs) => tile::<S, 5, VECTORS>(simd, &mut work, interleaved, outputs),
                (_, outputs) => tile::<S, 6, VECTORS>(simd, &mut work, interleaved, outputs),
            }
        }
    }
    WIDENED.set(buffer);
}

/// Widens and transposes a group of weight rows into a `strip` of `size` outputs, as `[turn][step][output]`. The last
/// row is repeated to fill the group.
#[inline(always)]
fn pack(simd: Avx2, weights: WeightRows, strip: &mut [f32], size: usize, stride: usize) {
    let (encoding, step_bytes) = (weights.encoding, SUMS * weights.encoding.bytes());
    let whole = weights.width / SUMS;
    assert!(strip.len() >= SUMS * stride && weights.width.div_ceil(SUMS) * size <= stride && size >= GROUP);
    let (count, row_bytes) = (weights.count(), weights.row_bytes());
    let rows = tile_rows::<GROUP>(weights.bytes, row_bytes, 0, count);
    let to = strip.as_mut_ptr();
    for step in 0..whole {
        // SAFETY: each row has `whole` steps, and the assertion covers the strip.
        unsafe { pack_step(simd, encoding, rows.map(|row| row.add(step * step_bytes)), to.add(step * size), stride) };
    }
    if !weights.width.is_multiple_of(SUMS) {
        let mut tails = [[0u8; SUMS * size_of::<f32>()]; GROUP];
        for (row, padded) in tails.iter_mut().enumerate() {
            let row = &weights.bytes[row.min(count - 1) * row_bytes..][..row_bytes];
            padded[..row.len() - whole * step_bytes].copy_from_slice(&row[whole * step_bytes..]);
        }
        // SAFETY: the padded copies hold a step of the widest encoding, and the assertion covers the strip.
        unsafe { pack_step(simd, encoding, tails.each_ref().map(|row| row.as_ptr()), to.add(whole * size), stride) };
    }
}

/// # Safety
/// `SUMS` values must be readable at each of `rows`, and `GROUP` writable at `to` and `SUMS - 1` strides after it.
#[inline(always)]
unsafe fn pack_step(simd: Avx2, encoding: Encoding, rows: [*const u8; GROUP], to: *mut f32, stride: usize) {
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

struct Strip<'a, V, const VECTORS: usize> {
    values: &'a [f32],
    stride: usize,
    width: usize,
    columns: Range<usize>,
    /// The next address to prefetch. `lines` cache lines are prefetched in each turn.
    ahead: *const u8,
    lines: usize,
    /// At each level, a tile's folded sums that wait to be folded with as many more. The last level ends up with the
    /// totals. All tiles share this buffer, so that it need not be cleared for each.
    waiting: &'a mut [[[V; VECTORS]; TILE_INPUTS]; LEVELS + 1],
}

/// Multiplies one tile of inputs by a strip of weights. There may be fewer `outputs` than `INPUTS`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
fn tile<S: Simd, const INPUTS: usize, const VECTORS: usize>(
    simd: S,
    strip: &mut Strip<S::Vector, VECTORS>,
    interleaved: &[f32],
    outputs: &mut [&mut [f32]],
) {
    let (steps, length, size) = (strip.width.div_ceil(SUMS), turn_length(strip.width, INPUTS), VECTORS * S::LANES);
    assert!(interleaved.len() >= SUMS * length && size <= WIDE_STRIP);
    assert!(strip.values.len() >= SUMS * strip.stride && strip.stride >= steps * size);
    let waiting = &mut *strip.waiting;
    for turn in 0..SUMS {
        for _ in 0..strip.lines {
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(strip.ahead.cast()) };
            strip.ahead = strip.ahead.wrapping_add(CACHE_LINE);
        }
        let mut sums = [[simd.splat(0.0); VECTORS]; INPUTS];
        let (weights, inputs) = (strip.values[turn * strip.stride..].as_ptr(), interleaved[turn * length..].as_ptr());
        // SAFETY: the assertions cover every step of every turn.
        unsafe {
            for round in 0..steps / UNROLLED {
                for offset in 0..UNROLLED {
                    let step = round * UNROLLED + offset;
                    add_step(simd, weights.add(step * size), inputs.add(step * INPUTS), &mut sums);
                }
            }
            for step in steps / UNROLLED * UNROLLED..steps {
                add_step(simd, weights.add(step * size), inputs.add(step * INPUTS), &mut sums);
            }
        }
        let folds = (turn.trailing_ones() as usize).min(LEVELS);
        for earlier in &waiting[..folds] {
            for input in 0..INPUTS {
                for vector in 0..VECTORS {
                    sums[input][vector] = simd.mul_add(earlier[input][vector], simd.splat(1.0), sums[input][vector]);
                }
            }
        }
        for input in 0..INPUTS {
            waiting[folds][input] = sums[input];
        }
    }
    for (output, totals) in outputs.iter_mut().zip(&waiting[LEVELS]) {
        let (output, mut last) = (&mut output[strip.columns.clone()], [0.0; WIDE_STRIP]);
        let to = if output.len() == size { output.as_mut_ptr() } else { last.as_mut_ptr() };
        for vector in 0..VECTORS {
            // SAFETY: both a whole strip of `output` and `last` have room for `VECTORS` vectors.
            unsafe { simd.store(to.add(vector * S::LANES), totals[vector]) };
        }
        if output.len() < size {
            output.copy_from_slice(&last[..output.len()]);
        }
    }
}

/// # Safety
/// `VECTORS` vectors must be readable at `weights`, and `INPUTS` values at `inputs`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn add_step<S: Simd, const INPUTS: usize, const VECTORS: usize>(
    simd: S,
    weights: *const f32,
    inputs: *const f32,
    sums: &mut [[S::Vector; VECTORS]; INPUTS],
) {
    let mut terms = [simd.splat(0.0); VECTORS];
    // SAFETY: the caller promises the memory.
    unsafe {
        for vector in 0..VECTORS {
            terms[vector] = simd.load(weights.add(vector * S::LANES));
        }
        for input in 0..INPUTS {
            let value = simd.splat(*inputs.add(input));
            for vector in 0..VECTORS {
                sums[input][vector] = simd.mul_add(terms[vector], value, sums[input][vector]);
            }
        }
    }
}
