//! Quantised weights. Rows are unpacked into the L1 cache, and widened from there in registers.

use std::cell::Cell;
use std::ops::Range;

use super::matmul::store_totals;
use super::simd::{CACHE_LINE, Simd};
use super::{Kernel, SUMS, direct};
use crate::formats::blocks::{BlockRows, Quantisation};
use crate::formats::unpacked::{Codes, GROUP, Unpacked};
use crate::formats::{Encoding, StoredRows, WeightRows};

const ROWS: usize = 4;
/// Rows are too short for the hardware prefetcher.
const BYTES_AHEAD: usize = 4096;
const _: () = assert!(GROUP == SUMS);

thread_local! {
    static TILE: Cell<[Unpacked; ROWS]> = Cell::default();
    static PANEL: Cell<Vec<[u8; 4]>> = Cell::default();
}

#[inline(always)]
pub(super) fn unpack(simd: impl Simd, rows: &StoredRows, row: usize, out: &mut Unpacked) {
    rows.unpack(row, simd, out);
}

/// Quantised rows that are unpacked in order.
pub(super) struct Unpacker<'a> {
    kernel: Kernel,
    rows: StoredRows<'a>,
    row_bytes: usize,
    pub count: usize,
    pub width: usize,
}

impl<'a> Unpacker<'a> {
    pub fn new(kernel: Kernel, rows: StoredRows<'a>) -> Self {
        let count = rows.count();
        Self { kernel, rows, row_bytes: rows.bytes().len() / count.max(1), count, width: rows.width() }
    }

    pub fn q4_k(&self) -> Option<BlockRows<'a>> {
        if let StoredRows::Blocks(rows @ BlockRows { quantisation: Quantisation::Q4_K, .. }) = self.rows {
            Some(rows)
        } else {
            None
        }
    }

    /// Unpacks the rows from `first` on, and returns how many there were. The rest of `tile` keeps what it held.
    #[inline(always)]
    pub fn unpack(&self, simd: impl Simd, first: usize, tile: &mut [Unpacked]) -> usize {
        let (used, start) = (tile.len().min(self.count - first), self.rows.bytes().as_ptr());
        for (index, row) in (first..).zip(&mut tile[..used]) {
            let ahead = start.wrapping_add(index * self.row_bytes + BYTES_AHEAD);
            for line in 0..self.row_bytes.div_ceil(CACHE_LINE) {
                simd.prefetch(ahead.wrapping_add(line * CACHE_LINE));
            }
            self.kernel.unpack(&self.rows, index, row);
        }
        used
    }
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
    kernel: Kernel,
    weights: StoredRows,
    codes: Codes,
    inputs: &[&[f32]],
    outputs: &mut [&mut [f32]],
) {
    match weights {
        StoredRows::Blocks(rows @ BlockRows { quantisation: Quantisation::Q8_0, .. }) if inputs.len() == 1 => {
            return direct::q8_0(simd, rows, inputs[0], outputs[0]);
        }
        StoredRows::Blocks(rows @ BlockRows { quantisation: Quantisation::Q4_K, .. }) if inputs.len() == 1 => {
            return direct::q4_k(simd, rows, inputs[0], outputs[0]);
        }
        _ => {}
    }
    let weights = &Unpacker::new(kernel, weights);
    // A literal in each arm makes the codes a constant of the inlined loops.
    match codes {
        Codes::Bytes => by_tiles(simd, weights, Codes::Bytes, inputs, outputs),
        Codes::BytesWithOffsets => by_tiles(simd, weights, Codes::BytesWithOffsets, inputs, outputs),
        Codes::Halves => by_tiles(simd, weights, Codes::Halves, inputs, outputs),
    }
}

#[inline(always)]
fn by_tiles<S: Simd>(simd: S, weights: &Unpacker, codes: Codes, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
    let mut tile = TILE.take();
    assert!(weights.width.is_multiple_of(GROUP) && inputs.iter().all(|input| input.len() == weights.width));
    tile.iter_mut().for_each(|row| row.resize(weights.width));
    // A tile takes more inputs only where one register holds a product's partial sums.
    let most = if S::LANES == SUMS { S::MATMUL_TILE.1 } else { 1 };
    let size = inputs.len().div_ceil(inputs.len().div_ceil(most));
    for first in (0..weights.count).step_by(ROWS) {
        let columns = first..first + weights.unpack(simd, first, &mut tile);
        for (inputs, outputs) in inputs.chunks(size).zip(outputs.chunks_mut(size)) {
            match inputs.len().min(most) {
                ..=1 => multiply::<S, 1>(simd, codes, &tile, inputs, outputs, columns.clone()),
                2 => multiply::<S, 2>(simd, codes, &tile, inputs, outputs, columns.clone()),
                3 => multiply::<S, 3>(simd, codes, &tile, inputs, outputs, columns.clone()),
                4 => multiply::<S, 4>(simd, codes, &tile, inputs, outputs, columns.clone()),
                5 => multiply::<S, 5>(simd, codes, &tile, inputs, outputs, columns.clone()),
                _ => multiply::<S, 6>(simd, codes, &tile, inputs, outputs, columns.clone()),
            }
        }
    }
    TILE.set(tile);
}

/// Multiplies `INPUTS` inputs by a tile, whose first rows give the outputs' `columns`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
fn multiply<S: Simd, const INPUTS: usize>(
    simd: S,
    codes: Codes,
    tile: &[Unpacked; ROWS],
    inputs: &[&[f32]],
    outputs: &mut [&mut [f32]],
    columns: Range<usize>,
) {
    let (mut sums, inputs) = ([[simd.zero_sums(); ROWS]; INPUTS], &inputs[..INPUTS]);
    for group in 0..inputs[0].len() / GROUP {
        for part in 0..GROUP / S::LANES {
            let mut weights = [simd.splat(0.0); ROWS];
            // SAFETY: each input and each row of the tile have the weights' width.
            unsafe {
                for row in 0..ROWS {
                    weights[row] = widen(simd, codes, &tile[row], group, part);
                }
                for input in 0..INPUTS {
                    let values = simd.load(inputs[input].as_ptr().add(group * GROUP + part * S::LANES));
                    for row in 0..ROWS {
                        sums[input][row][part] = simd.mul_add(weights[row], values, sums[input][row][part]);
                    }
                }
            }
        }
    }
    for input in 0..INPUTS {
        store_totals(simd, sums[input], &mut outputs[input][columns.clone()]);
    }
}

/// Calls `work` with the rows as floats. Quantised ones are widened into the L2 cache.
#[inline(always)]
pub(super) fn call_with_floats(simd: impl Simd, kernel: Kernel, rows: StoredRows, work: &mut dyn FnMut(WeightRows)) {
    let mut panel = PANEL.take();
    match rows.codes() {
        None => work(rows.floats(&mut panel)),
        Some(Codes::Bytes) => work(widen_panel(simd, kernel, rows, Codes::Bytes, &mut panel)),
        Some(Codes::BytesWithOffsets) => work(widen_panel(simd, kernel, rows, Codes::BytesWithOffsets, &mut panel)),
        Some(Codes::Halves) => work(widen_panel(simd, kernel, rows, Codes::Halves, &mut panel)),
    }
    PANEL.set(panel);
}

#[inline(always)]
fn widen_panel<'a, S: Simd>(
    simd: S,
    kernel: Kernel,
    rows: StoredRows,
    codes: Codes,
    room: &'a mut Vec<[u8; 4]>,
) -> WeightRows<'a> {
    let (count, width, mut tile) = (rows.count(), rows.width(), TILE.take());
    tile[0].resize(width);
    let unpacker = Unpacker::new(kernel, rows);
    room.resize(room.len().max(count * width + GROUP), [0; 4]);
    let start = room.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
    let panel = &mut room[start..start + count * width];
    for (row, out) in panel.chunks_exact_mut(width).enumerate() {
        unpacker.unpack(simd, row, &mut tile[..1]);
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
