//! The matrix product behind attention and the backward pass, summed term by term.

use super::SUMS;
use super::simd::{Simd, Transpose};

/// Rows that lie `stride` apart.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Strided<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}

impl Strided<'_> {
    pub fn from(self, row: usize, column: usize) -> Self {
        Self { values: &self.values[row * self.stride + column..], ..self }
    }
}

/// Computes `out[i][c] += left[i][j] * right[j][c]` for `count` rows `i`, taking each row `j` of `right` in turn.
/// `width` is the width of `right` and of `out`, and must be a multiple of [`SUMS`].
#[inline(always)]
pub(super) fn add_products<S: Simd>(
    simd: S,
    count: usize,
    left: Strided,
    right: &[f32],
    width: usize,
    out: &mut [f32],
    out_stride: usize,
) {
    assert!(width.is_multiple_of(SUMS) && right.len().is_multiple_of(width));
    let mut first = 0;
    while first < count {
        let (left, out) = (left.from(first, 0), &mut out[first * out_stride..]);
        first += match (count - first).min(S::PRODUCTS_TILE.0) {
            1 => by_columns::<S, 1>(simd, left, right, width, out, out_stride),
            2 | 3 => by_columns::<S, 2>(simd, left, right, width, out, out_stride),
            4 | 5 => by_columns::<S, 4>(simd, left, right, width, out, out_stride),
            _ => by_columns::<S, 6>(simd, left, right, width, out, out_stride),
        };
    }
}

/// Computes the first `ROWS` rows of the output, and returns `ROWS`.
#[inline(always)]
fn by_columns<S: Simd, const ROWS: usize>(
    simd: S,
    left: Strided,
    right: &[f32],
    width: usize,
    out: &mut [f32],
    out_stride: usize,
) -> usize {
    let mut column = 0;
    while column < width {
        // Few rows leave registers free for more columns.
        let most = if ROWS <= 2 { 4 } else { S::PRODUCTS_TILE.1 };
        let tile = Tile { left, right, width, column, out_stride };
        column += match ((width - column) / S::LANES).min(most) {
            1 => tile.add::<S, ROWS, 1>(simd, out),
            2 | 3 => tile.add::<S, ROWS, 2>(simd, out),
            _ => tile.add::<S, ROWS, 4>(simd, out),
        };
    }
    ROWS
}

struct Tile<'a> {
    left: Strided<'a>,
    right: &'a [f32],
    width: usize,
    column: usize,
    out_stride: usize,
}

impl Tile<'_> {
    /// Adds the products of one tile to `out`, and returns the number of columns that it covered.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
    fn add<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S, out: &mut [f32]) -> usize {
        let Self { left, right, width, column, out_stride } = self;
        let (depth, end) = (right.len() / width, column + VECTORS * S::LANES);
        assert!(end <= width && (ROWS - 1) * out_stride + end <= out.len());
        assert!((ROWS - 1) * left.stride + depth <= left.values.len());
        let out = out.as_mut_ptr();
        let out_at = |row: usize, vector: usize| out.wrapping_add(row * out_stride + column + vector * S::LANES);

        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        // SAFETY: the assertions above cover the last row and column of `out`, `left` and `right`.
        unsafe {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = simd.load(out_at(row, vector));
                }
            }
            for term in 0..depth {
                let mut vectors = [simd.splat(0.0); VECTORS];
                for vector in 0..VECTORS {
                    vectors[vector] = simd.load(right.as_ptr().add(term * width + column + vector * S::LANES));
                }
                for row in 0..ROWS {
                    let factor = simd.splat(*left.values.get_unchecked(row * left.stride + term));
                    for vector in 0..VECTORS {
                        sums[row][vector] = simd.mul_add(factor, vectors[vector], sums[row][vector]);
                    }
                }
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    simd.store(out_at(row, vector), sums[row][vector]);
                }
            }
        }
        VECTORS * S::LANES
    }
}

/// Writes the columns of `rows` as rows, padded with zeros to a multiple of [`SUMS`]. `width` must be such a multiple.
#[inline(always)]
pub(super) fn transpose<S: Transpose>(simd: S, rows: &[f32], width: usize, out: &mut [f32]) {
    let (count, stride) = (rows.len() / width, (rows.len() / width).next_multiple_of(SUMS));
    assert!(width.is_multiple_of(SUMS) && out.len() >= width * stride);
    for first in (0..stride).step_by(S::LANES) {
        for column in (0..width).step_by(S::LANES) {
            let mut square = [simd.splat(0.0); SUMS];
            for (row, vector) in (first..).zip(&mut square[..S::LANES]) {
                if row < count {
                    // SAFETY: the row exists, and has a whole vector from this column on.
                    *vector = unsafe { simd.load(rows.as_ptr().add(row * width + column)) };
                }
            }
            simd.transpose(&mut square);
            for (column, &vector) in (column..).zip(&square[..S::LANES]) {
                // SAFETY: the assertion covers every column.
                unsafe { simd.store(out.as_mut_ptr().add(column * stride + first), vector) };
            }
        }
    }
}
