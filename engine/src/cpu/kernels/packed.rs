//! The products of [`matmul`](super::matmul), bit for bit, in a faster order for many inputs.
//!
//! A strip of weight rows is widened and transposed once. A vector then holds one partial sum of as many outputs as it
//! has lanes, so that the inner loop has nothing but loads and FMAs.

use std::cell::Cell;
use std::ops::Range;

use super::SUMS;
use super::simd::{CACHE_LINE, Simd, Transpose};
use super::turns::{LEVELS, fold, store_strip, turn_of};
use crate::Matrix;
use crate::formats::{Encoding, WeightRows};

/// A tile has two vectors of outputs for each input. One with fewer inputs than this repeats its last input.
const LEAST_INPUTS: usize = 4;
const MOST_INPUTS: usize = 12;

/// This padding keeps rows whose length is a power of two from mapping to the same sets of the CPU cache.
const PADDING: usize = 16;
const UNROLLED: usize = 4;

thread_local! {
    static WIDENED: Cell<Matrix> = Cell::default();
}

/// How the inputs are cut into tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) struct Packed {
    pub(super) tile_inputs: usize,
}

impl Packed {
    /// Splits the inputs into tiles of nearly equal size, since a last tile of one input would keep the FMA units
    /// waiting.
    pub fn tiles(self, inputs: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let count = inputs.div_ceil(self.tile_inputs);
        (0..count).map(move |tile| tile * inputs / count..(tile + 1) * inputs / count)
    }

    pub fn tile_width(self, width: usize) -> usize {
        SUMS * turn_length(width, self.tile_inputs)
    }
}

/// The number of interleaved values in one turn, with room for a whole vector to be stored at the last step.
fn turn_length(width: usize, inputs: usize) -> usize {
    (width.div_ceil(SUMS) - 1) * inputs.max(LEAST_INPUTS) + SUMS
}

/// Lays a tile's inputs out as `[turn][step][input]`, in a row of [`Packed::tile_width`].
#[inline(always)]
pub(super) fn interleave<S: Transpose>(simd: S, inputs: &[&[f32]], output: &mut [f32]) {
    let (width, size) = (inputs[0].len(), inputs.len().max(LEAST_INPUTS));
    let (whole, length) = (width / SUMS, turn_length(width, size));
    assert!(
        size <= S::PACKED_INPUTS && inputs.iter().all(|input| input.len() == width) && output.len() >= SUMS * length
    );
    let rows: [&[f32]; MOST_INPUTS] = std::array::from_fn(|input| inputs[input.min(inputs.len() - 1)]);
    let mut tails = [[0.0; SUMS]; MOST_INPUTS];
    if whole * SUMS < width {
        for (padded, row) in tails.iter_mut().zip(rows) {
            padded[..width % SUMS].copy_from_slice(&row[whole * SUMS..]);
        }
    }
    for step in 0..width.div_ceil(SUMS) {
        for first_sum in (0..SUMS / S::LANES).map(|part| part * S::LANES) {
            let mut square = [simd.splat(0.0); SUMS];
            for input in 0..S::PACKED_INPUTS {
                let terms =
                    if step < whole { rows[input].as_ptr().wrapping_add(step * SUMS) } else { tails[input].as_ptr() };
                // SAFETY: both a whole step of a row and a padded tail have `SUMS` values.
                square[input] = unsafe { simd.load(terms.add(first_sum)) };
            }
            simd.transpose(&mut square);
            // The lanes past the last input are overwritten by the next step.
            for (sum, &terms) in (first_sum..).zip(&square[..S::LANES]) {
                // SAFETY: a turn has room for a vector at its last step, and the assertion covers all turns.
                unsafe { simd.store(output.as_mut_ptr().add(turn_of(sum) * length + step * size), terms) };
            }
        }
    }
}

/// Computes `outputs[i][j] = inputs[i] . weights[j]`, for the inputs that `tiles` hold interleaved.
#[inline(always)]
pub(super) fn matmul_packed<S: Transpose>(simd: S, weights: WeightRows, tiles: &[&[f32]], outputs: &mut [&mut [f32]]) {
    assert!(S::PACKED_INPUTS > 0);
    let (width, count, size) = (weights.width, weights.count(), 2 * S::LANES);
    let (mut strip, stride) = (WIDENED.take(), strip_steps(width) * size + PADDING);
    if strip.width() < SUMS * stride {
        strip = Matrix::unfilled(1, SUMS * stride);
    }
    let inputs: Vec<Range<usize>> = Packed { tile_inputs: S::PACKED_INPUTS }.tiles(outputs.len()).collect();
    assert!(tiles.len() == inputs.len());
    let mut waiting = [[[simd.splat(0.0); 2]; MOST_INPUTS]; LEVELS + 1];
    for first in (0..count).step_by(size) {
        let (rows, to) = (weights.slice(first..count.min(first + size)), strip.values_mut());
        // A literal in each arm makes the encoding a constant of the inlined loops.
        match weights.encoding {
            Encoding::Bf16 => pack(simd, WeightRows { encoding: Encoding::Bf16, ..rows }, to, stride),
            Encoding::F16 => pack(simd, WeightRows { encoding: Encoding::F16, ..rows }, to, stride),
            Encoding::F32 => pack(simd, WeightRows { encoding: Encoding::F32, ..rows }, to, stride),
        }
        // The next strip is fetched a little at a time while this one is used.
        let (ahead, lines) =
            (rows.bytes.as_ptr_range().end, rows.bytes.len().div_ceil(CACHE_LINE * SUMS * tiles.len()));
        let mut work = Strip { simd, values: to, stride, width, ahead, lines, waiting: &mut waiting };
        for (inputs, interleaved) in inputs.iter().zip(tiles) {
            match inputs.len() {
                ..=4 => work.tile::<4>(interleaved),
                5 => work.tile::<5>(interleaved),
                size if size == 6 || S::PACKED_INPUTS == 6 => work.tile::<6>(interleaved),
                7 => work.tile::<7>(interleaved),
                8 => work.tile::<8>(interleaved),
                9 => work.tile::<9>(interleaved),
                10 => work.tile::<10>(interleaved),
                11 => work.tile::<11>(interleaved),
                _ => work.tile::<MOST_INPUTS>(interleaved),
            }
            store_strip(simd, &work.waiting[LEVELS], &mut outputs[inputs.clone()], first..first + rows.count());
        }
    }
    WIDENED.set(strip);
}

/// The steps that a strip has room for in each turn. They are an even number, since bf16 weights are packed two steps
/// at a time.
fn strip_steps(width: usize) -> usize {
    width.div_ceil(SUMS).next_multiple_of(2)
}

/// Widens and transposes weight rows into `strip` as `[turn][step][output]`. The last row is repeated to fill the
/// strip.
#[inline(always)]
fn pack<S: Transpose>(simd: S, weights: WeightRows, strip: &mut [f32], stride: usize) {
    let (encoding, count, row_bytes) = (weights.encoding, weights.count(), weights.row_bytes());
    let (steps, size) = (weights.width.div_ceil(SUMS), 2 * S::LANES);
    assert!(strip.len() >= SUMS * stride && strip_steps(weights.width) * size <= stride);
    // Two neighbouring bf16 values move as one lane, which halves the shuffles.
    let columns = if encoding == Encoding::Bf16 { 2 * S::LANES } else { S::LANES };
    for first_output in [0, S::LANES] {
        let mut rows: [&[u8]; SUMS] = [&[]; SUMS];
        for (index, row) in (first_output..).zip(&mut rows) {
            *row = &weights.bytes[index.min(count - 1) * row_bytes..][..row_bytes];
        }
        let mut tails = [[0u8; SUMS * size_of::<f32>()]; SUMS];
        for first in (0..steps * SUMS).step_by(columns) {
            let (start, mut square) = (first * encoding.bytes(), [simd.splat(0.0); SUMS]);
            let is_whole = first + columns <= weights.width;
            if !is_whole {
                for (row, padded) in rows.iter().zip(&mut tails) {
                    let rest = row.get(start..).unwrap_or_default();
                    padded.fill(0);
                    padded[..rest.len()].copy_from_slice(rest);
                }
            }
            for row in 0..S::LANES {
                let from = if is_whole { rows[row].as_ptr().wrapping_add(start) } else { tails[row].as_ptr() };
                // SAFETY: both the row and its padded tail have `columns` values here.
                square[row] =
                    unsafe { simd.widen(if encoding == Encoding::Bf16 { Encoding::F32 } else { encoding }, from) };
            }
            simd.transpose(&mut square);
            let to = strip.as_mut_ptr().wrapping_add(first / SUMS * size + first_output);
            let first_sum = if columns < SUMS { first % SUMS } else { 0 };
            let place =
                |column: usize| to.wrapping_add(turn_of(first_sum + column % SUMS) * stride + column / SUMS * size);
            for (lane, &values) in square[..S::LANES].iter().enumerate() {
                // SAFETY: the assertion covers every step of every turn.
                unsafe {
                    if encoding == Encoding::Bf16 {
                        let [even, odd] = simd.split_pairs(values);
                        simd.store(place(2 * lane), even);
                        simd.store(place(2 * lane + 1), odd);
                    } else {
                        simd.store(place(lane), values);
                    }
                }
            }
        }
    }
}

struct Strip<'a, S: Simd> {
    simd: S,
    values: &'a [f32],
    stride: usize,
    width: usize,
    /// The next address to prefetch. `lines` cache lines are prefetched in each turn.
    ahead: *const u8,
    lines: usize,
    /// All tiles share this buffer for their folds, so that it need not be cleared for each.
    waiting: &'a mut [[[S::Vector; 2]; MOST_INPUTS]; LEVELS + 1],
}

impl<S: Simd> Strip<'_, S> {
    /// Multiplies one tile of inputs by the strip, and leaves the totals in the last level of `waiting`.
    #[inline(always)]
    fn tile<const INPUTS: usize>(&mut self, interleaved: &[f32]) {
        let (simd, steps, length) = (self.simd, self.width.div_ceil(SUMS), turn_length(self.width, INPUTS));
        assert!(
            interleaved.len() >= SUMS * length
                && self.values.len() >= SUMS * self.stride
                && self.stride >= steps * 2 * S::LANES
        );
        for turn in 0..SUMS {
            for _ in 0..self.lines {
                simd.prefetch_far(self.ahead);
                self.ahead = self.ahead.wrapping_add(CACHE_LINE);
            }
            let mut sums = [[simd.splat(0.0); 2]; INPUTS];
            let (weights, inputs) = (self.values[turn * self.stride..].as_ptr(), interleaved[turn * length..].as_ptr());
            // SAFETY: the assertion covers every step of every turn.
            unsafe {
                for round in 0..steps / UNROLLED {
                    for step in 0..UNROLLED {
                        add_step(simd, weights, inputs, round * UNROLLED + step, &mut sums);
                    }
                }
                for step in steps / UNROLLED * UNROLLED..steps {
                    add_step(simd, weights, inputs, step, &mut sums);
                }
            }
            fold(simd, turn, sums, self.waiting);
        }
    }
}

/// # Safety
/// A turn's weights and inputs must have this step.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn add_step<S: Simd, const INPUTS: usize>(
    simd: S,
    weights: *const f32,
    inputs: *const f32,
    step: usize,
    sums: &mut [[S::Vector; 2]; INPUTS],
) {
    // SAFETY: the caller promises the memory.
    unsafe {
        let (low, high) =
            (simd.load(weights.add(2 * step * S::LANES)), simd.load(weights.add((2 * step + 1) * S::LANES)));
        for input in 0..INPUTS {
            let value = simd.splat(*inputs.add(step * INPUTS + input));
            sums[input] = [simd.mul_add(low, value, sums[input][0]), simd.mul_add(high, value, sums[input][1])];
        }
    }
}
