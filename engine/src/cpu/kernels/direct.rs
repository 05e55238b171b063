//! The most common quantised formats for one input, widened straight from the file. They give the same bits as
//! [`matmul`](super::matmul) on the dequantised weights.

use super::SUMS;
use super::row_tiles::RowTile;
use super::simd::Simd;
use crate::formats::blocks::{BlockRows, k_scales};

const ROWS: usize = 4;

/// The number of neighbouring weights that share a scale.
const RUN: usize = 32;

/// Calls `add_block` with the same block of each row of a tile, its part of the input, and the tile's sums.
#[inline(always)]
fn by_blocks<S: Simd, const WEIGHTS: usize, const BYTES: usize>(
    simd: S,
    weights: BlockRows,
    input: &[f32],
    output: &mut [f32],
    add_block: impl Fn([&[u8; BYTES]; ROWS], &[f32; WEIGHTS], &mut [S::Sums; ROWS]),
) {
    let (input, row_bytes) = (input.as_chunks().0, weights.row_bytes());
    assert!(row_bytes == input.len() * BYTES);
    for tile in RowTile::<ROWS>::all(weights.bytes, row_bytes, output.len()) {
        let mut sums = [simd.zero_sums(); ROWS];
        for (block, values) in input.iter().enumerate() {
            for row in 0..ROWS {
                tile.prefetch(simd, row, block * BYTES, BYTES);
            }
            // SAFETY: each row has a block for each of the input's.
            let of_row = |row: usize| unsafe { &*tile.starts[row].add(block * BYTES).cast() };
            add_block([of_row(0), of_row(1), of_row(2), of_row(3)], values, &mut sums);
        }
        tile.store_totals(simd, sums, output);
    }
}

/// A block is an f16 scale and then its codes.
#[inline(always)]
pub(super) fn q8_0<S: Simd>(simd: S, weights: BlockRows, input: &[f32], output: &mut [f32]) {
    by_blocks::<S, RUN, 34>(
        simd,
        weights,
        input,
        output,
        #[inline(always)]
        |blocks, values, sums| {
            for (block, sums) in blocks.into_iter().zip(sums) {
                let scale = simd.splat_half(u16::from_le_bytes([block[0], block[1]]));
                for part in 0..RUN / S::LANES {
                    let (at, sum) = (part * S::LANES, part % (SUMS / S::LANES));
                    // SAFETY: the block has a code for each of the values.
                    let (codes, values) = unsafe {
                        (simd.widen_bytes(block[2 + at..].as_ptr().cast()), simd.load(values[at..].as_ptr()))
                    };
                    sums[sum] = simd.mul_add(simd.mul(codes, scale), values, sums[sum]);
                }
            }
        },
    );
}

/// A block is 16 bytes of scales and offsets. Each 32 bytes after them hold one run in their low nibbles, and the next
/// in their high ones.
#[inline(always)]
pub(super) fn q4_k<S: Simd>(simd: S, weights: BlockRows, input: &[f32], output: &mut [f32]) {
    by_blocks::<S, 256, 144>(
        simd,
        weights,
        input,
        output,
        #[inline(always)]
        |blocks, values, sums| {
            let mut numbers = [[0.0; 16]; ROWS];
            for row in 0..ROWS {
                numbers[row] = k_scales(simd, blocks[row]);
            }
            // This keeps the numbers in memory, from where broadcasting one takes no shuffle.
            let numbers = std::hint::black_box(&numbers);
            // The rows take turns in each round, so that their sums hide the latency of one another.
            for pair in 0..4 {
                for row in 0..ROWS {
                    // Without this barrier the compiler widens all rows' weights first, and runs out of registers.
                    let (nibbles, values) =
                        (blocks[row][16 + pair * RUN..].as_ptr(), values[2 * pair * RUN..].as_ptr());
                    let values = if S::LANES < SUMS { std::hint::black_box(values) } else { values };
                    for half in 0..2 {
                        let run = 2 * pair + half;
                        let (scale, offset) = (simd.splat(numbers[row][run]), simd.splat(numbers[row][8 + run]));
                        for part in 0..RUN / S::LANES {
                            let (at, sum) = (part * S::LANES, part % (SUMS / S::LANES));
                            // SAFETY: the block has a nibble for each of the values.
                            let (weights, values) = unsafe {
                                (
                                    simd.widen_nibbles(nibbles.add(at), half == 1, scale, offset),
                                    simd.load(values.add(half * RUN + at)),
                                )
                            };
                            sums[row][sum] = simd.mul_add(weights, values, sums[row][sum]);
                        }
                    }
                }
            }
        },
    );
}
