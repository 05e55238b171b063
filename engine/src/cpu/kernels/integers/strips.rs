//! The integer kernel for many inputs.

use std::cell::Cell;
use std::ops::Range;

use super::{DotBytes, FEW_INPUTS, Multiplication, WORD};
use crate::Matrix;
use crate::cpu::kernels::SUMS;
use crate::cpu::kernels::simd::Transpose;
use crate::cpu::kernels::turns::{LEVELS, fold, store_strip, turn_of};
use crate::formats::unpacked::Unpacked;

/// The most inputs in a tile of a strip.
const MOST_INPUTS: usize = 8;

thread_local! {
    static STRIP: Cell<Matrix> = Cell::default();
}

#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
impl<S: Transpose, D: DotBytes<S>, const SIZE: usize, const OFFSETS: bool, const SMALL: bool>
    Multiplication<'_, S, D, SIZE, OFFSETS, SMALL>
{
    /// The number of values that a strip holds for each group: its codes, its scales and its offsets.
    const STRIP_GROUP: usize = (SIZE / WORD + 2) * 2 * S::LANES;

    /// A lane holds one row of a transposed strip, which suits many inputs.
    #[inline(always)]
    pub(super) fn by_strips(&self, rows: &mut [Unpacked], outputs: &mut [&mut [f32]]) {
        let mut strip = STRIP.take();
        let waiting = &mut [[[self.simd.splat(0.0); 2]; MOST_INPUTS]; LEVELS + 1];
        if strip.width() < self.parts.groups * Self::STRIP_GROUP {
            strip = Matrix::unfilled(1, self.parts.groups * Self::STRIP_GROUP);
        }
        for first in (0..self.product.weights.count).step_by(rows.len()) {
            let used = self.product.weights.unpack(self.simd, first, rows);
            self.transpose(rows, strip.values_mut());
            let size = if S::LANES == SUMS { MOST_INPUTS } else { FEW_INPUTS };
            for (inputs, outputs) in self.product.inputs.chunks(size).zip(outputs.chunks_mut(size)) {
                if S::LANES == SUMS && inputs.len() > FEW_INPUTS {
                    self.tile::<MOST_INPUTS>(strip.values(), inputs, outputs, first..first + used, waiting);
                } else {
                    self.tile::<FEW_INPUTS>(strip.values(), inputs, outputs, first..first + used, waiting);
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

    /// Multiplies up to `INPUTS` inputs by a strip. With fewer, the first one is repeated, and those results are
    /// dropped.
    #[inline(always)]
    fn tile<const INPUTS: usize>(
        &self,
        strip: &[f32],
        inputs: &[&[f32]],
        outputs: &mut [&mut [f32]],
        columns: Range<usize>,
        waiting: &mut [[[S::Vector; 2]; MOST_INPUTS]; LEVELS + 1],
    ) {
        let (simd, dot, parts, groups) = (self.simd, self.dot, self.parts, self.product.weights.width / SIZE);
        assert!(strip.len() >= groups * Self::STRIP_GROUP);
        let (zero, mut starts) = (simd.splat(0.0), [inputs[0].as_ptr(); INPUTS]);
        starts.iter_mut().zip(inputs).for_each(|(start, input)| *start = input.as_ptr());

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
            fold(simd, turn, sums, waiting);
        }
        store_strip(simd, &waiting[LEVELS], outputs, columns);
    }
}
