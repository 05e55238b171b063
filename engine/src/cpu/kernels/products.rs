//! The matrix product behind attention and the backward pass, summed term by term.

use super::SUMS;
use super::simd::{Simd, Transpose};
use crate::formats::WeightRows;

const UNROLLED: usize = 4;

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
            let lefts: [*const f32; ROWS] = std::array::from_fn(|row| left.values.as_ptr().add(row * left.stride));
            let right_at = |term: usize| right.as_ptr().add(term * width + column);
            for round in 0..depth / UNROLLED {
                for step in 0..UNROLLED {
                    let term = round * UNROLLED + step;
                    add_term(simd, lefts, term, right_at(term), &mut sums);
                }
            }
            for term in depth / UNROLLED * UNROLLED..depth {
                add_term(simd, lefts, term, right_at(term), &mut sums);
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

/// # Safety
/// Each row of `left` must have this term, and `VECTORS` vectors must be readable at `right`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant indices keep the sums in registers")]
unsafe fn add_term<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    left: [*const f32; ROWS],
    term: usize,
    right: *const f32,
    sums: &mut [[S::Vector; VECTORS]; ROWS],
) {
    let mut vectors = [simd.splat(0.0); VECTORS];
    // SAFETY: the caller promises the memory.
    unsafe {
        for vector in 0..VECTORS {
            vectors[vector] = simd.load(right.add(vector * S::LANES));
        }
        for row in 0..ROWS {
            let factor = simd.splat(*left[row].add(term));
            for vector in 0..VECTORS {
                sums[row][vector] = simd.mul_add(factor, vectors[vector], sums[row][vector]);
            }
        }
    }
}

/// Widens `weights` into strips of [`strip_width`] columns, which each have room for `terms` rows.
#[inline(always)]
pub(super) fn widen_strips<S: Simd>(simd: S, weights: WeightRows, to: &mut [f32], terms: usize) {
    let (size, encoding) = (strip_width(simd), weights.encoding);
    for (term, row) in weights.bytes.chunks(weights.row_bytes()).enumerate() {
        for (part, strip) in row.chunks(size * encoding.bytes()).zip(to.chunks_exact_mut(terms * size)) {
            let values = &mut strip[term * size..][..size];
            if part.len() < size * encoding.bytes() {
                values.fill(0.0);
                encoding.widen(part, values);
                continue;
            }
            for column in (0..size).step_by(S::LANES) {
                // SAFETY: both `part` and `values` have `size` values, which is a whole number of vectors.
                unsafe {
                    simd.store(
                        values.as_mut_ptr().add(column),
                        simd.widen(encoding, part.as_ptr().add(column * encoding.bytes())),
                    )
                };
            }
        }
    }
}

/// The columns of the widest tile of [`add_products`].
#[inline(always)]
pub(super) fn strip_width<S: Simd>(_: S) -> usize {
    (S::PRODUCTS_TILE.1 * S::LANES).next_multiple_of(SUMS)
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
