//! One token's step of a recurrent head, and its adjoint, in scalar code that the compiler vectorises.
//!
//! The columns of a state are independent of each other, so a step works on [`TILE`] of them and sums down each column
//! term by term.

use super::elementwise::{dot, silu};
use super::simd::Simd;

/// The number of columns in a step. With keys of 128 elements they fill 32 kB, which stays in the L1 cache.
pub(crate) const TILE: usize = 64;

/// Some columns of one row of a state, or of a value. Columns past the value's size hold 0.
pub(crate) type Tile = [f32; TILE];

/// What one token gives one tile of a head.
pub(crate) struct HeadInput<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: Tile,
    pub decay: f32,
    /// The factor on what is written to the state.
    pub strength: f32,
    /// Whether the value that the state already holds for the key is taken away first, as in the delta rule.
    pub corrects: bool,
}

/// The sums that an adjoint adds the gradient of each part of a [`HeadInput`] to.
pub(crate) struct HeadGradient<'a> {
    pub query: &'a mut [f32],
    pub key: &'a mut [f32],
    pub value: &'a mut [f32],
    pub decay: &'a mut f32,
    pub strength: &'a mut f32,
}

/// Adds one position's term of a depthwise convolution.
#[inline(always)]
pub(super) fn add_tap(_: impl Simd, total: &mut [f32], weights: &[f32], input: &[f32]) {
    for ((total, weight), &input) in total.iter_mut().zip(weights).zip(input) {
        *total = weight.mul_add(input, *total);
    }
}

#[inline(always)]
pub(super) fn apply_silu(_: impl Simd, values: &mut [f32]) {
    for value in values {
        *value = silu(*value);
    }
}

/// Computes `factor * row + addend`.
#[inline(always)]
fn scaled_sum(factor: f32, row: &Tile, addend: &Tile) -> Tile {
    let mut sum = [0.0; TILE];
    for column in 0..TILE {
        sum[column] = factor.mul_add(row[column], addend[column]);
    }
    sum
}

#[inline(always)]
fn scaled(factor: f32, row: &Tile) -> Tile {
    let mut product = *row;
    for value in &mut product {
        *value *= factor;
    }
    product
}

/// Returns what the state holds for the key, before its decay, and the value that the token has to add to that.
#[inline(always)]
fn recall(state: &[Tile], input: &HeadInput) -> (Tile, Tile) {
    let mut held = [0.0; TILE];
    if !input.corrects {
        return (held, input.value);
    }
    for (row, &key) in state.iter().zip(input.key) {
        held = scaled_sum(key, row, &held);
    }
    (held, scaled_sum(-input.decay, &held, &input.value))
}

/// Returns a token's output. The state takes the token in only if it `advances`, and the output is the same either way.
#[inline(always)]
pub(super) fn recur(_: impl Simd, state: &mut [Tile], input: &HeadInput, advances: bool) -> Tile {
    let (written, mut output) = (scaled(input.strength, &recall(state, input).1), [0.0; TILE]);
    for ((row, &key), &query) in state.iter_mut().zip(input.key).zip(input.query) {
        let updated = scaled_sum(key, &written, &scaled(input.decay, row));
        output = scaled_sum(query, &updated, &output);
        if advances {
            *row = updated;
        }
    }
    output
}

/// The adjoint of [`recur`]. It turns `by_state` from the gradient of the state after the token into that of `before`.
#[inline(always)]
pub(super) fn recur_back(
    simd: impl Simd,
    before: &[Tile],
    by_state: &mut [Tile],
    input: &HeadInput,
    by_output: &Tile,
    gradient: HeadGradient,
) {
    let ((held, novel), decay) = (recall(before, input), input.decay);
    let (mut by_written, mut by_decay) = ([0.0; TILE], [0.0; TILE]);
    for (((by_row, row), &key), &query) in by_state.iter_mut().zip(before).zip(input.key).zip(input.query) {
        *by_row = scaled_sum(query, by_output, by_row);
        by_written = scaled_sum(key, by_row, &by_written);
        for column in 0..TILE {
            by_decay[column] = by_row[column].mul_add(row[column], by_decay[column]);
        }
    }
    let (written, by_novel) = (scaled(input.strength, &novel), scaled(input.strength, &by_written));
    let by_held = scaled(if input.corrects { -decay } else { 0.0 }, &by_novel);
    gradient.value.iter_mut().zip(by_novel).for_each(|(total, part)| *total += part);
    *gradient.strength += dot(simd, &by_written, &novel);
    *gradient.decay += dot(simd, &by_decay, &[1.0; TILE]) - dot(simd, &by_novel, &held);

    let read_back = dot(simd, &written, by_output);
    for (at, (by_row, row)) in by_state.iter_mut().zip(before).enumerate() {
        gradient.query[at] += decay * dot(simd, row, by_output) + input.key[at] * read_back;
        gradient.key[at] += dot(simd, by_row, &written) + dot(simd, row, &by_held);
        *by_row = scaled_sum(input.key[at], &by_held, &scaled(decay, by_row));
    }
}
