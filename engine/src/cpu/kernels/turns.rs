//! The order of the kernels whose lanes are outputs. They compute one partial sum in each turn, and fold it as soon as
//! it is known, just as [`super::total`] folds them.

use std::ops::Range;

use super::SUMS;
use super::simd::Simd;

pub(super) const LEVELS: usize = SUMS.ilog2() as usize;

/// The turn in which a partial sum is computed. This bit-reversed order is its own inverse.
#[inline(always)]
pub(super) const fn turn_of(sum: usize) -> usize {
    const TURNS: [usize; SUMS] = [0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15];
    TURNS[sum]
}

/// Takes a turn's sums, two vectors for each input. At each level of `waiting`, folded sums wait for as many more. The
/// last level ends up with the totals.
#[inline(always)]
pub(super) fn fold<S: Simd, const INPUTS: usize, const ROOM: usize>(
    simd: S,
    turn: usize,
    mut sums: [[S::Vector; 2]; INPUTS],
    waiting: &mut [[[S::Vector; 2]; ROOM]; LEVELS + 1],
) {
    let folds = (turn.trailing_ones() as usize).min(LEVELS);
    for earlier in &waiting[..folds] {
        for input in 0..INPUTS {
            sums[input] = [simd.add(earlier[input][0], sums[input][0]), simd.add(earlier[input][1], sums[input][1])];
        }
    }
    waiting[folds][..INPUTS].copy_from_slice(&sums);
}

/// Writes each input's totals to the `columns` of its output, which may be fewer than two vectors hold.
#[inline(always)]
pub(super) fn store_strip<S: Simd>(
    simd: S,
    totals: &[[S::Vector; 2]],
    outputs: &mut [&mut [f32]],
    columns: Range<usize>,
) {
    let mut last = [0.0; 2 * SUMS];
    for (output, &[low, high]) in outputs.iter_mut().zip(totals) {
        let output = &mut output[columns.clone()];
        let to = if output.len() == 2 * S::LANES { output.as_mut_ptr() } else { last.as_mut_ptr() };
        // SAFETY: both a whole strip of `output` and `last` have room for two vectors.
        unsafe { (simd.store(to, low), simd.store(to.add(S::LANES), high)) };
        if output.len() < 2 * S::LANES {
            output.copy_from_slice(&last[..output.len()]);
        }
    }
}
