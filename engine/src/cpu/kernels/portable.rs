//! Plain Rust, for any CPU. The compiler vectorises it where FMA is part of the base target.

use bytemuck::cast;

use super::integers::DotBytes;
use super::simd::{Simd, Transpose};
use super::{SUMS, total};
use crate::formats::Encoding;
use crate::formats::unpacked::Decoder;

#[derive(Clone, Copy, Debug)]
pub(super) struct Portable;

const LANES: usize = 4;

impl Decoder for Portable {}

impl Simd for Portable {
    const LANES: usize = LANES;
    const MATMUL_TILE: (usize, usize) = (2, 3);
    const PRODUCTS_TILE: (usize, usize) = (4, 4);

    type Vector = [f32; LANES];
    type Sums = [Self::Vector; SUMS / LANES];

    #[inline(always)]
    fn zero_sums(self) -> Self::Sums {
        Default::default()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        std::array::from_fn(|lane| a[lane].mul_add(b[lane], c[lane]))
    }

    #[inline(always)]
    fn totals(self, sums: [Self::Sums; 4]) -> [f32; 4] {
        sums.map(|sums| total(std::array::from_fn(|index| sums[index / LANES][index % LANES])))
    }

    #[inline(always)]
    unsafe fn widen(self, encoding: Encoding, from: *const u8) -> Self::Vector {
        let mut vector = [0.0; LANES];
        // SAFETY: the caller promises that these bytes are readable.
        encoding.widen(unsafe { std::slice::from_raw_parts(from, LANES * encoding.bytes()) }, &mut vector);
        vector
    }

    #[inline(always)]
    unsafe fn widen_bytes(self, from: *const i8) -> Self::Vector {
        // SAFETY: the caller promises that these bytes are readable.
        unsafe { from.cast::<[i8; LANES]>().read() }.map(f32::from)
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: Self::Vector) {
        // SAFETY: the caller promises that these values are writable.
        unsafe { to.cast::<Self::Vector>().write_unaligned(vector) }
    }
}

type Vector = [f32; LANES];

impl Transpose for Portable {
    #[inline(always)]
    fn transpose(self, square: &mut [Vector; SUMS]) {
        let rows = *square;
        for (column, vector) in square[..LANES].iter_mut().enumerate() {
            *vector = std::array::from_fn(|row| rows[row][column]);
        }
    }

    #[inline(always)]
    fn split_pairs(self, pairs: Vector) -> [Vector; 2] {
        [16, 0].map(|shift| pairs.map(|pair| f32::from_bits(pair.to_bits() << shift & 0xffff_0000)))
    }
}

impl DotBytes<Portable> for Portable {
    #[inline(always)]
    fn add_dots<const SMALL: bool>(self, sums: Vector, weights: Vector, inputs: Vector) -> Vector {
        let (mut sums, [weights, inputs]): ([i32; LANES], [[i8; 4 * LANES]; 2]) = (cast(sums), cast([weights, inputs]));
        for at in 0..4 * LANES {
            sums[at / 4] += i32::from(weights[at]) * i32::from(inputs[at]);
        }
        cast(sums)
    }

    #[inline(always)]
    fn add_neighbours(self, low: Vector, high: Vector) -> Vector {
        cast(cast::<_, [[i32; 2]; LANES]>([low, high]).map(|[even, odd]| even + odd))
    }

    #[inline(always)]
    fn evens(self, low: Vector, high: Vector) -> Vector {
        [low[0], low[2], high[0], high[2]]
    }

    #[inline(always)]
    fn to_floats(self, integers: Vector) -> Vector {
        cast::<_, [i32; LANES]>(integers).map(|integer| integer as f32)
    }
}
