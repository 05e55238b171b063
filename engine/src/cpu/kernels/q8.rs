//! The kernel for Q8_0 weights, whose codes are already bytes and so are widened straight from the file.

use super::SUMS;
use super::matmul::tile_rows;
use super::simd::Simd;
use crate::formats::blocks::BlockRows;

const ROWS: usize = 4;

/// A block is an f16 scale and then its codes.
const CODES: usize = 32;
const BLOCK_BYTES: usize = 2 + CODES;
const CACHE_LINE: usize = 64;

/// Gives the same bits as [`matmul`](super::matmul) on the dequantised weights. It suits few inputs.
#[inline(always)]
pub(super) fn matmul<S: Simd>(simd: S, weights: BlockRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
    let (blocks, row_bytes) = (weights.width / CODES, weights.width / CODES * BLOCK_BYTES);
    assert!(row_bytes == weights.row_bytes() && inputs.iter().all(|input| input.len() == weights.width));
    let count = weights.bytes.len() / row_bytes;
    for first in (0..count).step_by(ROWS) {
        let rows = tile_rows::<ROWS>(weights.bytes, row_bytes, first, count);
        let (next_tile, used) = (rows[0].wrapping_add(ROWS * row_bytes), ROWS.min(count - first));
        for (input, output) in inputs.iter().zip(outputs.iter_mut()) {
            let mut sums = [simd.zero_sums(); ROWS];
            for block in 0..blocks {
                for line in 0..(ROWS * BLOCK_BYTES).div_ceil(CACHE_LINE) {
                    simd.prefetch(next_tile.wrapping_add(block * ROWS * BLOCK_BYTES + line * CACHE_LINE));
                }
                for row in 0..ROWS {
                    // SAFETY: each row has `blocks` blocks, and the input a value for each of their codes.
                    unsafe {
                        let start = rows[row].add(block * BLOCK_BYTES);
                        let scale = simd.splat_half(u16::from_le_bytes(start.cast::<[u8; 2]>().read()));
                        for part in 0..CODES / S::LANES {
                            let (at, sum) = (part * S::LANES, part % (SUMS / S::LANES));
                            let weights =
                                simd.mul_add(simd.widen_bytes(start.add(2 + at).cast()), scale, simd.splat(-0.0));
                            let values = simd.load(input.as_ptr().add(block * CODES + at));
                            sums[row][sum] = simd.mul_add(weights, values, sums[row][sum]);
                        }
                    }
                }
            }
            let totals = simd.totals(sums);
            match output[first..].first_chunk_mut::<ROWS>() {
                Some(whole) => *whole = totals,
                None => output[first..].copy_from_slice(&totals[..used]),
            }
        }
    }
}
