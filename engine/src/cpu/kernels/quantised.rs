//! Quantised weights. Rows are unpacked into the L1 cache, and widened from there in registers.

use std::cell::Cell;

use super::SUMS;
use super::simd::Simd;
use crate::formats::blocks::{BlockRows, Quantisation};
use crate::formats::unpacked::{Codes, GROUP, Unpacked};
use crate::formats::{Encoding, StoredRows, WeightRows};

const ROWS: usize = 4;
const CACHE_LINE: usize = 64;
const _: () = assert!(GROUP == SUMS);

thread_local! {
    static TILE: Cell<[Unpacked; ROWS]> = Cell::default();
    static PANEL: Cell<Vec<[u8; 4]>> = Cell::default();
}

#[inline(always)]
fn unpack(simd: impl Simd, rows: StoredRows, row: usize, out: &mut Unpacked) {
    rows.unpack(
        row,
        #[inline(always)]
        |bytes| simd.half(u16::from_le_bytes(bytes)),
        out,
    );
}

/// Dequantises one SIMD vector of a group.
///
/// # Safety
/// The row must have that group, and `part` must be below `GROUP / LANES`.
#[inline(always)]
unsafe fn widen<S: Simd>(simd: S, codes: Codes, row: &Unpacked, group: usize, part: usize) -> S::Vector {
    let at = group * GROUP + part * S::LANES;
    // SAFETY: for each group that it has, a row has a scale, an offset, and room for the widest codes.
    unsafe {
        let values = match codes {
            Codes::Halves => simd.widen(Encoding::F16, row.codes.as_ptr().add(2 * at)),
            Codes::Bytes | Codes::BytesWithOffsets => simd.widen_bytes(row.codes.as_ptr().add(at).cast()),
        };
        let offset = if codes == Codes::BytesWithOffsets { *row.offsets.get_unchecked(group) } else { -0.0 };
        simd.mul_add(values, simd.splat(*row.scales.get_unchecked(group)), simd.splat(offset))
    }
}

/// Gives the same bits as [`matmul`](super::matmul) on the dequantised weights, without storing them. It suits few
/// inputs.
#[inline(always)]
pub(super) fn matmul_quantised(
    simd: impl Simd,
    weights: StoredRows,
    codes: Codes,
    inputs: &[&[f32]],
    outputs: &mut [&mut [f32]],
) {
    if let StoredRows::Blocks(rows @ BlockRows { quantisation: Quantisation::Q8_0, .. }) = weights {
        return super::q8::matmul(simd, rows, inputs, outputs);
    }
    // A literal in each arm makes the codes a constant of the inlined loops.
    match codes {
        Codes::Bytes => by_tiles(simd, weights, Codes::Bytes, inputs, outputs),
        Codes::BytesWithOffsets => by_tiles(simd, weights, Codes::BytesWithOffsets, inputs, outputs),
        Codes::Halves => by_tiles(simd, weights, Codes::Halves, inputs, outputs),
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
fn by_tiles<S: Simd>(simd: S, weights: StoredRows, codes: Codes, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
    let (count, width, mut tile) = (weights.count(), weights.width(), TILE.take());
    assert!(width.is_multiple_of(GROUP) && inputs.iter().all(|input| input.len() == width));
    tile.iter_mut().for_each(|row| row.resize(width));
    let tile_bytes = weights.bytes().len() / count.max(1) * ROWS;
    let stride = tile_bytes.div_ceil(width / GROUP);
    for first in (0..count).step_by(ROWS) {
        // Past the last row the tile keeps what it held, and those results are dropped.
        let used = ROWS.min(count - first);
        for row in 0..used {
            unpack(simd, weights, first + row, &mut tile[row]);
        }
        let next_tile = weights.bytes().as_ptr().wrapping_add((first / ROWS + 1) * tile_bytes);
        for (input, output) in inputs.iter().zip(outputs.iter_mut()) {
            let mut sums = [simd.zero_sums(); ROWS];
            for group in 0..width / GROUP {
                simd.prefetch(next_tile.wrapping_add(group * stride));
                for part in 0..GROUP / S::LANES {
                    // SAFETY: the input and each row of the tile have `width` values.
                    unsafe {
                        let values = simd.load(input.as_ptr().add(group * GROUP + part * S::LANES));
                        for row in 0..ROWS {
                            sums[row][part] =
                                simd.mul_add(widen(simd, codes, &tile[row], group, part), values, sums[row][part]);
                        }
                    }
                }
            }
            output[first..first + used].copy_from_slice(&simd.totals(sums)[..used]);
        }
    }
    TILE.set(tile);
}

/// Calls `work` with the rows as floats. Quantised ones are widened into the L2 cache.
#[inline(always)]
pub(super) fn with_floats(simd: impl Simd, rows: StoredRows, work: &mut dyn FnMut(WeightRows)) {
    let mut panel = PANEL.take();
    match rows.codes() {
        None => work(rows.floats(&mut panel)),
        Some(Codes::Bytes) => work(widen_panel(simd, rows, Codes::Bytes, &mut panel)),
        Some(Codes::BytesWithOffsets) => work(widen_panel(simd, rows, Codes::BytesWithOffsets, &mut panel)),
        Some(Codes::Halves) => work(widen_panel(simd, rows, Codes::Halves, &mut panel)),
    }
    PANEL.set(panel);
}

#[inline(always)]
fn widen_panel<'a, S: Simd>(simd: S, rows: StoredRows, codes: Codes, room: &'a mut Vec<[u8; 4]>) -> WeightRows<'a> {
    let (count, width, mut tile) = (rows.count(), rows.width(), TILE.take());
    tile[0].resize(width);
    room.resize(room.len().max(count * width + GROUP), [0; 4]);
    let start = room.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
    let panel = &mut room[start..start + count * width];
    for (row, out) in panel.chunks_exact_mut(width).enumerate() {
        unpack(simd, rows, row, &mut tile[0]);
        for (group, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            for part in 0..GROUP / S::LANES {
                // SAFETY: the unpacked row is as wide as the panel's, and a group has room for each of its parts.
                unsafe {
                    simd.store(out.as_mut_ptr().add(part * S::LANES).cast(), widen(simd, codes, &tile[0], group, part))
                };
            }
        }
    }
    TILE.set(tile);
    WeightRows { bytes: panel.as_flattened(), encoding: Encoding::F32, width }
}
