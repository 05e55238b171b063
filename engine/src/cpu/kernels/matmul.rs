//! Dot products of f32 inputs with stored weight rows, which are widened in registers.

use super::SUMS;
use super::row_tiles::RowTile;
use super::simd::Simd;
use crate::formats::{Encoding, WeightRows};

/// Computes `outputs[i][j] = inputs[i] . weights[j]`.
#[inline(always)]
pub(super) fn matmul<S: Simd>(simd: S, weights: WeightRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
    assert!(inputs.len() == outputs.len() && inputs.iter().all(|input| input.len() == weights.width));
    assert!(outputs.iter().all(|output| output.len() == weights.count()));
    // A literal in each arm makes the encoding a constant of the inlined loops.
    match weights.encoding {
        Encoding::Bf16 => by_inputs(simd, WeightRows { encoding: Encoding::Bf16, ..weights }, inputs, outputs),
        Encoding::F16 => by_inputs(simd, WeightRows { encoding: Encoding::F16, ..weights }, inputs, outputs),
        Encoding::F32 => by_inputs(simd, WeightRows { encoding: Encoding::F32, ..weights }, inputs, outputs),
    }
}

/// Takes the inputs a few at a time, so that they stay in the L1 cache while all the weights stream past them.
#[inline(always)]
fn by_inputs<S: Simd>(simd: S, weights: WeightRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
    // Up to six inputs take a single pass, so that the arithmetic hides behind the reading of the weights. That does
    // not help f32 rows, which are mostly in the CPU cache already.
    match (S::MATMUL_TILE.0, inputs.len()) {
        _ if weights.encoding == Encoding::F32 => {}
        (2, 4) => return by_weights::<S, 1, 4>(simd, weights, inputs, outputs),
        (2, 5) => return by_weights::<S, 1, 5>(simd, weights, inputs, outputs),
        (2, 6) => return by_weights::<S, 1, 6>(simd, weights, inputs, outputs),
        _ => {}
    }
    let mut first = 0;
    // The tiles are of nearly equal size, since a last tile of one input would keep the FMA units waiting.
    for tiles_left in (1..=inputs.len().div_ceil(S::MATMUL_TILE.1)).rev() {
        let count = (inputs.len() - first).div_ceil(tiles_left);
        let (inputs, outputs) = (&inputs[first..], &mut outputs[first..]);
        match (S::MATMUL_TILE.0, count) {
            (_, 1) => by_weights::<S, 4, 1>(simd, weights, inputs, outputs),
            (2, 2) => by_weights::<S, 2, 2>(simd, weights, inputs, outputs),
            (2, _) => by_weights::<S, 2, 3>(simd, weights, inputs, outputs),
            (_, 2) => by_weights::<S, 4, 2>(simd, weights, inputs, outputs),
            (_, 3) => by_weights::<S, 4, 3>(simd, weights, inputs, outputs),
            (_, 4) => by_weights::<S, 4, 4>(simd, weights, inputs, outputs),
            (_, 5) => by_weights::<S, 4, 5>(simd, weights, inputs, outputs),
            (_, _) => by_weights::<S, 4, 6>(simd, weights, inputs, outputs),
        }
        first += count;
    }
}

/// Multiplies the first `INPUTS` inputs by all weight rows, `ROWS` rows at a time.
#[inline(always)]
fn by_weights<S: Simd, const ROWS: usize, const INPUTS: usize>(
    simd: S,
    weights: WeightRows,
    inputs: &[&[f32]],
    outputs: &mut [&mut [f32]],
) {
    let (encoding, row_bytes) = (weights.encoding, weights.row_bytes());
    let (steps, tail) = (weights.width / SUMS, weights.width % SUMS);
    let input_starts: [*const f32; INPUTS] = std::array::from_fn(|input| inputs[input].as_ptr());
    let step_bytes = SUMS * encoding.bytes();

    for tile in RowTile::<ROWS>::all(weights.bytes, row_bytes, weights.count()) {
        let mut sums = [[simd.zero_sums(); ROWS]; INPUTS];
        for step in 0..steps {
            for row in 0..ROWS {
                tile.prefetch(simd, row, step * step_bytes, step_bytes);
            }
            // SAFETY: rows and inputs hold `weights.width` values, at least `steps * SUMS`.
            unsafe { add_step(simd, encoding, tile.starts, input_starts, step * SUMS, &mut sums) };
        }
        if tail > 0 {
            let mut row_tails = [[0u8; SUMS * size_of::<f32>()]; ROWS];
            for (row, padded) in tile.indices.into_iter().zip(&mut row_tails) {
                let row = &weights.bytes[row * row_bytes..][..row_bytes];
                padded[..tail * encoding.bytes()].copy_from_slice(&row[steps * step_bytes..]);
            }
            let mut input_tails = [[0.0; SUMS]; INPUTS];
            for (padded, input) in input_tails.iter_mut().zip(inputs) {
                padded[..tail].copy_from_slice(&input[steps * SUMS..]);
            }
            let (rows, inputs) =
                (row_tails.each_ref().map(|row| row.as_ptr()), input_tails.each_ref().map(|input| input.as_ptr()));
            // SAFETY: the padded copies hold `SUMS` values of the widest encoding.
            unsafe { add_step(simd, encoding, rows, inputs, 0, &mut sums) };
        }
        for input in 0..INPUTS {
            tile.store_totals(simd, sums[input], outputs[input]);
        }
    }
}

/// Writes the totals of four dot products to the start of `output`, or as many as it has room for.
#[inline(always)]
pub(super) fn store_totals<S: Simd>(simd: S, sums: [S::Sums; 4], output: &mut [f32]) {
    let totals = simd.totals(sums);
    match output.first_chunk_mut() {
        Some(whole) => *whole = totals,
        None => output.copy_from_slice(&totals[..output.len()]),
    }
}

/// Adds one term to each partial sum of a tile.
///
/// # Safety
/// Every row and input must hold `offset + SUMS` values.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn add_step<S: Simd, const ROWS: usize, const INPUTS: usize>(
    simd: S,
    encoding: Encoding,
    rows: [*const u8; ROWS],
    inputs: [*const f32; INPUTS],
    offset: usize,
    sums: &mut [[S::Sums; ROWS]; INPUTS],
) {
    for part in 0..SUMS / S::LANES {
        let at = offset + part * S::LANES;
        let mut weights = [simd.splat(0.0); ROWS];
        for row in 0..ROWS {
            // SAFETY: `at + LANES <= offset + SUMS`, which the caller promises.
            weights[row] = unsafe { simd.widen(encoding, rows[row].add(at * encoding.bytes())) };
        }
        for input in 0..INPUTS {
            // SAFETY: as above.
            let values = unsafe { simd.load(inputs[input].add(at)) };
            for row in 0..ROWS {
                sums[input][row][part] = simd.mul_add(weights[row], values, sums[input][row][part]);
            }
        }
    }
}
