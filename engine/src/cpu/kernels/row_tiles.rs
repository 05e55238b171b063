//! The order in which the kernels for few inputs read weight rows straight from the mapped file.

use super::simd::{CACHE_LINE, Simd};

/// The hardware prefetcher stops at each page's end, so the kernels fetch this far ahead themselves.
const BYTES_AHEAD: usize = 1024;

/// Weight rows that are multiplied together.
///
/// The weights are cut into `ROWS` parts, and a tile has one row of each. Successive tiles therefore read `ROWS`
/// unbroken streams, which memory delivers faster than neighbouring rows in turns.
pub(super) struct RowTile<const ROWS: usize> {
    pub indices: [usize; ROWS],
    pub starts: [*const u8; ROWS],
}

impl<const ROWS: usize> RowTile<ROWS> {
    /// Returns the tiles that cover `count` rows. A part that runs past the end repeats the last row.
    #[inline(always)]
    pub fn all(bytes: &[u8], row_bytes: usize, count: usize) -> impl Iterator<Item = Self> {
        assert!(count * row_bytes <= bytes.len());
        let tiles = count.div_ceil(ROWS);
        (0..tiles).map(
            #[inline(always)]
            move |first| {
                // This is a loop because `array::from_fn` would not be inlined, and would cost a call in every tile.
                let mut tile = Self { indices: [0; ROWS], starts: [bytes.as_ptr(); ROWS] };
                for row in 0..ROWS {
                    tile.indices[row] = (first + row * tiles).min(count - 1);
                    tile.starts[row] = bytes.as_ptr().wrapping_add(tile.indices[row] * row_bytes);
                }
                tile
            },
        )
    }

    /// Keeps the prefetching ahead of a kernel that now reads `length` bytes of one row, from byte `offset` on.
    #[inline(always)]
    pub fn prefetch(&self, simd: impl Simd, row: usize, offset: usize, length: usize) {
        for line in 0..length.div_ceil(CACHE_LINE) {
            simd.prefetch(self.starts[row].wrapping_add(offset + BYTES_AHEAD + line * CACHE_LINE));
        }
    }

    /// Writes the total of each row's partial sums to that row's place in `output`.
    #[inline(always)]
    pub fn store_totals<S: Simd>(&self, simd: S, sums: [S::Sums; ROWS], output: &mut [f32]) {
        let totals = simd.totals([sums[0], sums[1 % ROWS], sums[2 % ROWS], sums[3 % ROWS]]);
        for row in 0..ROWS {
            output[self.indices[row]] = totals[row];
        }
    }
}
