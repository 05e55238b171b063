//! The integer kernels for few inputs.

use super::{DotBytes, Multiplication, ROWS, WORD};
use crate::cpu::kernels::SUMS;
use crate::cpu::kernels::matmul::store_totals;
use crate::cpu::kernels::row_tiles::RowTile;
use crate::cpu::kernels::simd::Transpose;
use crate::formats::blocks::{BlockRows, k_scales};
use crate::formats::unpacked::{GROUP, Unpacked};

#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
impl<S: Transpose, D: DotBytes<S>, const SIZE: usize, const OFFSETS: bool, const SMALL: bool>
    Multiplication<'_, S, D, SIZE, OFFSETS, SMALL>
{
    /// A lane holds a group of one row, which suits few inputs.
    #[inline(always)]
    pub(super) fn by_rows(&self, tile: &mut [Unpacked], outputs: &mut [&mut [f32]]) {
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
                            for row in 0..ROWS {
                                let (Unpacked { codes: bytes, scales, offsets }, mut codes) =
                                    (&tile[row], [simd.splat(0.0); 2 * GROUP / WORD]);
                                for at in 0..SIZE / WORD {
                                    codes[at] =
                                        simd.load(bytes.as_ptr().add(group * SIZE).cast::<f32>().add(at * S::LANES));
                                }
                                let weights = [self.of_groups(scales, group), self.of_groups(offsets, group)];
                                sums[row][part] = self.add_groups(sums[row][part], codes, weights, input, group);
                            }
                        }
                    }
                }
                store_totals(simd, sums, &mut output[first..first + used]);
            }
        }
    }

    /// Does the work of [`Self::by_rows`] for one input and the most common format, straight from the file.
    #[inline(always)]
    pub(super) fn q4_k(&self, weights: BlockRows, input: &[f32], output: &mut [f32]) {
        const BLOCK_BYTES: usize = 144;
        const GROUPS: usize = 8;
        let (simd, parts, row_bytes) = (self.simd, self.parts, weights.row_bytes());
        let vectors = GROUPS * SIZE / WORD / S::LANES;
        for tile in RowTile::<ROWS>::all(weights.bytes, row_bytes, output.len()) {
            let mut sums = [simd.zero_sums(); ROWS];
            for round in 0..parts.groups / SUMS {
                // Past the row's end its last block is repeated, and meets the input's zeros.
                let starts = [2 * round * BLOCK_BYTES, ((2 * round + 1) * BLOCK_BYTES).min(row_bytes - BLOCK_BYTES)];
                for row in 0..ROWS {
                    tile.prefetch(simd, row, starts[0], 2 * BLOCK_BYTES);
                    // SAFETY: the row has both blocks, and the input `parts.groups` groups.
                    unsafe {
                        let blocks: [&[u8; BLOCK_BYTES]; 2] =
                            [&*tile.starts[row].add(starts[0]).cast(), &*tile.starts[row].add(starts[1]).cast()];
                        let [[low_scales, low_offsets], [high_scales, high_offsets]]: [[[f32; GROUPS]; 2]; 2] =
                            bytemuck::cast([k_scales(simd, blocks[0]), k_scales(simd, blocks[1])]);
                        let numbers: [[f32; SUMS]; 2] =
                            bytemuck::cast([low_scales, high_scales, low_offsets, high_offsets]);
                        for part in 0..SUMS / S::LANES {
                            let mut codes = [simd.splat(0.0); 2 * GROUP / WORD];
                            for (index, codes) in (part * SIZE / WORD..).zip(&mut codes) {
                                *codes =
                                    self.dot.nibbles(simd, blocks[index / vectors][16..].as_ptr(), index % vectors);
                            }
                            let weights = [
                                simd.load(numbers[0][part * S::LANES..].as_ptr()),
                                simd.load(numbers[1][part * S::LANES..].as_ptr()),
                            ];
                            sums[row][part] =
                                self.add_groups(sums[row][part], codes, weights, input, round * SUMS + part * S::LANES);
                        }
                    }
                }
            }
            tile.store_totals(simd, sums, output);
        }
    }

    /// Adds the terms of `LANES` groups from `group` on to `sum`, given the weights' codes, scales and offsets.
    ///
    /// # Safety
    /// The input must have those groups.
    #[inline(always)]
    unsafe fn add_groups(
        &self,
        sum: S::Vector,
        mut codes: [S::Vector; 2 * GROUP / WORD],
        weights: [S::Vector; 2],
        input: &[f32],
        group: usize,
    ) -> S::Vector {
        let (simd, dot, parts) = (self.simd, self.dot, self.parts);
        // SAFETY: the caller promises the groups.
        let (words, own) = unsafe {
            let at = input.as_ptr().add(group);
            (
                input.as_ptr().add(group * SIZE / WORD),
                [simd.load(at.add(parts.scales)), simd.load(at.add(parts.sums)), simd.load(at.add(parts.biases))],
            )
        };
        for at in 0..SIZE / WORD {
            // SAFETY: as above.
            let inputs = unsafe { simd.load(words.add(at * S::LANES)) };
            codes[at] = dot.finish::<SMALL>(dot.add_dots::<SMALL>(simd.splat(0.0), codes[at], inputs));
        }
        for level in (0..(SIZE / WORD).ilog2()).rev() {
            for at in 0..1 << level {
                codes[at] = dot.add_neighbours(codes[2 * at], codes[2 * at + 1]);
            }
        }
        self.add_term(sum, codes[0], weights, own)
    }
}
