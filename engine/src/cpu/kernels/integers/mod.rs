//! Products of quantised weights and inputs in 8-bit blocks, summed in integers.
//!
//! The weights and inputs of one group share their scales, so the group's dot product is an exact integer. Its scaled
//! value goes to partial sum `group % SUMS`. All kernels therefore give the same bits, for any number of inputs.

pub(super) mod blocked;
mod instructions;
mod rows;
mod strips;

use std::cell::Cell;

use blocked::{Blocking, Parts};
pub(super) use instructions::ByteInstructions;

use super::SUMS;
use super::quantised::Unpacker;
use super::simd::{Simd, Transpose};
use crate::formats::unpacked::{GROUP, Unpacked};

/// The number of codes in a 32-bit lane.
const WORD: usize = 4;
/// The rows in a tile of [`Multiplication::by_rows`].
const ROWS: usize = 4;

/// The most inputs that [`Multiplication::by_rows`] takes. With more, it pays to transpose the weights.
const FEW_INPUTS: usize = 4;

thread_local! {
    static UNPACKED: Cell<Vec<Unpacked>> = Cell::default();
}

/// Integer arithmetic on the bits of vectors. `SMALL` says that no code of the weights is outside 0 to 15.
pub(super) trait DotBytes<S: Simd>: Copy {
    /// Whether the instruction needs unsigned weights, so that [`Self::add_dots`] sees signed ones plus 128.
    const IS_BIASED: bool = false;

    /// Adds the four products of each lane's bytes to `sums`, at most eight times before [`Self::finish`].
    fn add_dots<const SMALL: bool>(self, sums: S::Vector, weights: S::Vector, inputs: S::Vector) -> S::Vector;

    /// Turns the sums of [`Self::add_dots`] into an i32 for each lane.
    #[inline(always)]
    fn finish<const SMALL: bool>(self, sums: S::Vector) -> S::Vector {
        sums
    }

    /// Returns vector `index` of the codes of a Q4_K block, whose nibbles start at `from`.
    ///
    /// # Safety
    /// A whole block's nibbles must be readable there, and `index` must lie within them.
    #[inline(always)]
    unsafe fn nibbles(self, simd: S, from: *const u8, index: usize) -> S::Vector {
        let (mut codes, first) = ([0u8; WORD * SUMS], index * WORD * S::LANES);
        // SAFETY: the caller promises the bytes, and `codes` has room for a vector.
        unsafe {
            for (at, code) in (first..).zip(&mut codes[..WORD * S::LANES]) {
                *code = *from.add(at / 64 * 32 + at % 32) >> (at / 32 % 2 * 4) & 15;
            }
            simd.load(codes.as_ptr().cast())
        }
    }

    /// Adds neighbouring i32 lanes: those of `low`, and then those of `high`.
    fn add_neighbours(self, low: S::Vector, high: S::Vector) -> S::Vector;
    /// Returns the even lanes of `low`, and then those of `high`.
    fn evens(self, low: S::Vector, high: S::Vector) -> S::Vector;
    fn to_floats(self, integers: S::Vector) -> S::Vector;
}

/// Some rows of weights, and their product's inputs as [`quantise`](blocked::quantise) wrote them.
pub(super) struct Product<'a> {
    pub blocking: Blocking,
    pub weights: Unpacker<'a>,
    pub inputs: &'a [&'a [f32]],
}

/// Computes `outputs[i][j] = inputs[i] . weights[j]`.
#[inline(always)]
fn matmul<S: Transpose>(simd: S, dot: impl DotBytes<S>, product: &Product, outputs: &mut [&mut [f32]]) {
    let Blocking { group, has_offsets, is_small, .. } = product.blocking;
    match (group, has_offsets, is_small) {
        (GROUP, false, _) => by_inputs::<S, GROUP, false, false>(simd, dot, product, outputs),
        (GROUP, true, _) => by_inputs::<S, GROUP, true, true>(simd, dot, product, outputs),
        (_, false, _) => by_inputs::<S, { 2 * GROUP }, false, false>(simd, dot, product, outputs),
        (_, true, false) => by_inputs::<S, { 2 * GROUP }, true, false>(simd, dot, product, outputs),
        (_, true, true) => by_inputs::<S, { 2 * GROUP }, true, true>(simd, dot, product, outputs),
    }
}

/// `SIZE` is the number of weights in a group.
#[inline(always)]
fn by_inputs<S: Transpose, const SIZE: usize, const OFFSETS: bool, const SMALL: bool>(
    simd: S,
    dot: impl DotBytes<S>,
    product: &Product,
    outputs: &mut [&mut [f32]],
) {
    let (parts, is_few) = (product.blocking.parts(product.weights.width), outputs.len() <= FEW_INPUTS);
    assert!(product.inputs.len() == outputs.len() && product.inputs.iter().all(|input| input.len() == parts.end));
    let work = Multiplication::<S, _, SIZE, OFFSETS, SMALL> { simd, dot, product, parts };
    if SIZE > GROUP
        && SMALL
        && let ([output], Some(rows)) = (&mut *outputs, product.weights.q4_k())
    {
        return work.q4_k(rows, product.inputs[0], output);
    }
    let (mut unpacked, size) = (UNPACKED.take(), if is_few { ROWS } else { 2 * S::LANES });
    unpacked.resize_with(size.max(unpacked.len()), Unpacked::default);
    for row in &mut unpacked[..size] {
        // The groups past a row's end add zeros.
        row.resize(parts.groups * SIZE);
        row.scales[product.weights.width / GROUP..].fill(0.0);
        row.offsets[product.weights.width / GROUP..].fill(0.0);
    }
    if is_few {
        work.by_rows(&mut unpacked[..size], outputs)
    } else {
        work.by_strips(&mut unpacked[..size], outputs)
    }
    UNPACKED.set(unpacked);
}

struct Multiplication<'a, S, D, const SIZE: usize, const OFFSETS: bool, const SMALL: bool> {
    simd: S,
    dot: D,
    product: &'a Product<'a>,
    parts: Parts,
}

impl<S: Transpose, D: DotBytes<S>, const SIZE: usize, const OFFSETS: bool, const SMALL: bool>
    Multiplication<'_, S, D, SIZE, OFFSETS, SMALL>
{
    /// Adds one term to `sum`, given the numbers of the weights' groups and of the input's.
    #[inline(always)]
    fn add_term(
        &self,
        sum: S::Vector,
        dots: S::Vector,
        [scale, offset]: [S::Vector; 2],
        [step, total, bias]: [S::Vector; 3],
    ) -> S::Vector {
        let (simd, dots) = (self.simd, self.dot.to_floats(dots));
        let dots = if D::IS_BIASED && !SMALL { simd.add(dots, bias) } else { dots };
        let sum = simd.mul_add(dots, simd.mul(scale, step), sum);
        if OFFSETS { simd.mul_add(offset, total, sum) } else { sum }
    }

    /// Loads the scales or offsets of `LANES` groups. An unpacked row repeats each for every [`GROUP`] weights.
    ///
    /// # Safety
    /// The row must have those groups.
    #[inline(always)]
    unsafe fn of_groups(&self, values: &[f32], first: usize) -> S::Vector {
        // SAFETY: the caller promises the memory.
        unsafe {
            let at = values.as_ptr().add(first * SIZE / GROUP);
            if SIZE == GROUP {
                self.simd.load(at)
            } else {
                self.dot.evens(self.simd.load(at), self.simd.load(at.add(S::LANES)))
            }
        }
    }
}
