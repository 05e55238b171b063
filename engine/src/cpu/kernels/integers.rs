//! Products of quantised weights and inputs in 8-bit blocks, summed in integers.
//!
//! The weights and inputs of one group share their scales, so the group's dot product is an exact integer. Its scaled
//! value goes to partial sum `group % SUMS`. All kernels therefore give the same bits, for any number of inputs.

use std::cell::Cell;
use std::ops::Range;

use super::SUMS;
use super::blocked::{Blocking, Parts};
use super::matmul::store_totals;
use super::quantised::Unpacker;
use super::simd::{Simd, Transpose};
use super::turns::{LEVELS, fold, store_strip, turn_of};
use crate::Matrix;
use crate::formats::unpacked::{GROUP, Unpacked};

/// The number of codes in a 32-bit lane.
const WORD: usize = 4;
/// The rows in a tile of [`by_rows`].
const ROWS: usize = 4;

/// The most inputs that [`by_rows`] takes. With more, it pays to transpose the weights.
const FEW_INPUTS: usize = 4;

thread_local! {
    static UNPACKED: Cell<Vec<Unpacked>> = Cell::default();
    static STRIP: Cell<Matrix> = Cell::default();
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

    /// Adds neighbouring i32 lanes: those of `low`, and then those of `high`.
    fn add_neighbours(self, low: S::Vector, high: S::Vector) -> S::Vector;
    /// Returns the even lanes of `low`, and then those of `high`.
    fn evens(self, low: S::Vector, high: S::Vector) -> S::Vector;
    fn to_floats(self, integers: S::Vector) -> S::Vector;
}

/// Some rows of weights, and their product's inputs as [`quantise`](super::blocked::quantise) wrote them.
pub(super) struct Product<'a> {
    pub blocking: Blocking,
    pub weights: Unpacker<'a>,
    pub inputs: &'a [&'a [f32]],
}

/// Computes `outputs[i][j] = inputs[i] . weights[j]`.
#[inline(always)]
pub(super) fn matmul<S: Transpose>(simd: S, dot: impl DotBytes<S>, product: &Product, outputs: &mut [&mut [f32]]) {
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
    let (mut unpacked, size) = (UNPACKED.take(), if is_few { ROWS } else { 2 * S::LANES });
    unpacked.resize_with(size.max(unpacked.len()), Unpacked::default);
    for row in &mut unpacked[..size] {
        // The groups past a row's end add zeros.
        row.resize(parts.groups * SIZE);
        row.scales[product.weights.width / GROUP..].fill(0.0);
        row.offsets[product.weights.width / GROUP..].fill(0.0);
    }
    let kernel = Kernel::<S, _, SIZE, OFFSETS, SMALL> { simd, dot, product, parts };
    if is_few {
        kernel.by_rows(&mut unpacked[..size], outputs)
    } else {
        kernel.by_strips(&mut unpacked[..size], outputs)
    }
    UNPACKED.set(unpacked);
}

struct Kernel<'a, S, D, const SIZE: usize, const OFFSETS: bool, const SMALL: bool> {
    simd: S,
    dot: D,
    product: &'a Product<'a>,
    parts: Parts,
}

#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
impl<S: Transpose, D: DotBytes<S>, const SIZE: usize, const OFFSETS: bool, const SMALL: bool>
    Kernel<'_, S, D, SIZE, OFFSETS, SMALL>
{
    /// Adds one term to `sum`. `weights` are the groups' scales and offsets, and `input` their scales, sums and biases.
    #[inline(always)]
    fn add_term(&self, sum: S::Vector, dots: S::Vector, weights: [S::Vector; 2], input: [S::Vector; 3]) -> S::Vector {
        let (simd, dots) = (self.simd, self.dot.to_floats(dots));
        let dots = if D::IS_BIASED && !SMALL { simd.add(dots, input[2]) } else { dots };
        let sum = simd.mul_add(dots, simd.mul(weights[0], input[0]), sum);
        if OFFSETS { simd.mul_add(weights[1], input[1], sum) } else { sum }
    }

    /// A lane holds a group of one row, which suits few inputs.
    #[inline(always)]
    fn by_rows(&self, tile: &mut [Unpacked], outputs: &mut [&mut [f32]]) {
        let (simd, parts) = (self.simd, self.parts);
        for first in (0..self.product.weights.count).step_by(ROWS) {
            let used = self.product.weights.unpack(self.simd, first, tile);
            for (input, output) in self.product.inputs.iter().zip(outputs.iter_mut()) {
                let mut sums = [simd.zero_sums(); ROWS];
                for round in 0..parts.groups / SUMS {
                    for part in 0..SUMS / S::LANES {
                        let group = round * SUMS + part * S::LANES;
                        // SAFETY: the input and the rows have `parts.groups` groups.
                        unsafe {
                            let at = input.as_ptr().add(group);
                            let own = [
                                simd.load(at.add(parts.scales)),
                                simd.load(at.add(parts.sums)),
                                simd.load(at.add(parts.biases)),
                            ];
                            for row in 0..ROWS {
                                let Unpacked { codes, scales, offsets } = &tile[row];
                                let dots = self
                                    .dots(codes.as_ptr().add(group * SIZE), input.as_ptr().add(group * SIZE / WORD));
                                let weights = [self.of_groups(scales, group), self.of_groups(offsets, group)];
                                sums[row][part] = self.add_term(sums[row][part], dots, weights, own);
                            }
                        }
                    }
                }
                store_totals(simd, sums, &mut output[first..first + used]);
            }
        }
    }

    /// Returns the dot products of `LANES` groups.
    ///
    /// # Safety
    /// That many groups must be readable at both addresses.
    #[inline(always)]
    unsafe fn dots(&self, weights: *const u8, inputs: *const f32) -> S::Vector {
        let (simd, dot) = (self.simd, self.dot);
        let mut words = [simd.splat(0.0); 2 * GROUP / WORD];
        for at in 0..SIZE / WORD {
            // SAFETY: the caller promises the memory.
            let (weights, inputs) =
                unsafe { (simd.load(weights.cast::<f32>().add(at * S::LANES)), simd.load(inputs.add(at * S::LANES))) };
            words[at] = dot.finish::<SMALL>(dot.add_dots::<SMALL>(simd.splat(0.0), weights, inputs));
        }
        for level in (0..(SIZE / WORD).ilog2()).rev() {
            for at in 0..1 << level {
                words[at] = dot.add_neighbours(words[2 * at], words[2 * at + 1]);
            }
        }
        words[0]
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

    /// The number of values that a strip holds for each group: its codes, its scales and its offsets.
    const STRIP_GROUP: usize = (SIZE / WORD + 2) * 2 * S::LANES;

    /// A lane holds one row of a transposed strip, which suits many inputs.
    #[inline(always)]
    fn by_strips(&self, rows: &mut [Unpacked], outputs: &mut [&mut [f32]]) {
        let mut strip = STRIP.take();
        if strip.width() < self.parts.groups * Self::STRIP_GROUP {
            strip = Matrix::unfilled(1, self.parts.groups * Self::STRIP_GROUP);
        }
        for first in (0..self.product.weights.count).step_by(rows.len()) {
            let used = self.product.weights.unpack(self.simd, first, rows);
            self.transpose(rows, strip.values_mut());
            let size = if S::LANES == SUMS { 8 } else { 4 };
            for (inputs, outputs) in self.product.inputs.chunks(size).zip(outputs.chunks_mut(size)) {
                if S::LANES == SUMS && inputs.len() > 4 {
                    self.tile::<8>(strip.values(), inputs, outputs, first..first + used);
                } else {
                    self.tile::<4>(strip.values(), inputs, outputs, first..first + used);
                }
            }
        }
        STRIP.set(strip);
    }

    /// Lays two vectors' worth of rows out as `[group][word, then scale and offset][row]`.
    #[inline(always)]
    fn transpose(&self, rows: &[Unpacked], strip: &mut [f32]) {
        let (simd, words) = (self.simd, SIZE / WORD);
        assert!(rows.len() == 2 * S::LANES && strip.len() >= self.parts.groups * Self::STRIP_GROUP);
        for (half, rows) in rows.chunks_exact(S::LANES).enumerate() {
            let to = strip[half * S::LANES..].as_mut_ptr();
            let place = |group: usize, slot: usize| to.wrapping_add(group * Self::STRIP_GROUP + slot * 2 * S::LANES);
            let mut square = [simd.splat(0.0); SUMS];
            // SAFETY: the rows and the strip have `parts.groups` groups, which is a multiple of `LANES`.
            unsafe {
                for first in (0..self.product.weights.width / WORD).step_by(S::LANES) {
                    for row in 0..S::LANES {
                        square[row] = simd.load(rows[row].codes.as_ptr().cast::<f32>().add(first));
                    }
                    simd.transpose(&mut square);
                    for word in 0..S::LANES {
                        simd.store(place((first + word) / words, (first + word) % words), square[word]);
                    }
                }
                for kind in 0..1 + usize::from(OFFSETS) {
                    for first in (0..self.parts.groups).step_by(S::LANES) {
                        for row in 0..S::LANES {
                            square[row] =
                                self.of_groups(if kind == 0 { &rows[row].scales } else { &rows[row].offsets }, first);
                        }
                        simd.transpose(&mut square);
                        for group in 0..S::LANES {
                            simd.store(place(first + group, words + kind), square[group]);
                        }
                    }
                }
            }
        }
    }

    /// Multiplies up to `INPUTS` inputs by a strip. With fewer, the first one is repeated, and those results are dropped.
    #[inline(always)]
    fn tile<const INPUTS: usize>(
        &self,
        strip: &[f32],
        inputs: &[&[f32]],
        outputs: &mut [&mut [f32]],
        columns: Range<usize>,
    ) {
        let (simd, dot, parts, groups) = (self.simd, self.dot, self.parts, self.product.weights.width / SIZE);
        assert!(strip.len() >= groups * Self::STRIP_GROUP);
        let (zero, mut starts) = (simd.splat(0.0), [inputs[0].as_ptr(); INPUTS]);
        starts.iter_mut().zip(inputs).for_each(|(start, input)| *start = input.as_ptr());
        // Each partial sum is finished before the next, so that it can be folded as `total` folds it.
        let mut waiting = [[[zero; 2]; INPUTS]; LEVELS + 1];
        for turn in 0..SUMS {
            let mut sums = [[zero; 2]; INPUTS];
            for group in (turn_of(turn)..groups).step_by(SUMS) {
                let mut dots = [[zero; 2]; INPUTS];
                // SAFETY: the strip and the inputs have `groups` groups.
                unsafe {
                    let from = strip.as_ptr().add(group * Self::STRIP_GROUP);
                    for word in 0..SIZE / WORD {
                        let weights =
                            [simd.load(from.add(2 * word * S::LANES)), simd.load(from.add((2 * word + 1) * S::LANES))];
                        for input in 0..INPUTS {
                            let codes = simd.splat(*starts[input].add(group * SIZE / WORD + word));
                            for half in 0..2 {
                                dots[input][half] = dot.add_dots::<SMALL>(dots[input][half], weights[half], codes);
                            }
                        }
                    }
                    for input in 0..INPUTS {
                        let at = starts[input].add(group);
                        let own = [
                            simd.splat(*at.add(parts.scales)),
                            simd.splat(*at.add(parts.sums)),
                            simd.splat(*at.add(parts.biases)),
                        ];
                        for half in 0..2 {
                            let scales = from.add((2 * SIZE / WORD + half) * S::LANES);
                            let weights = [simd.load(scales), simd.load(scales.add(2 * S::LANES))];
                            sums[input][half] =
                                self.add_term(sums[input][half], dot.finish::<SMALL>(dots[input][half]), weights, own);
                        }
                    }
                }
            }
            fold(simd, turn, sums, &mut waiting);
        }
        store_strip(simd, &waiting[LEVELS], outputs, columns);
    }
}
