//! Plain Rust, for any CPU. The compiler vectorises it where FMA is part of the base target.

use super::simd::Simd;
use super::{SUMS, total};
use crate::formats::Encoding;

#[derive(Clone, Copy, Debug)]
pub(super) struct Portable;

const LANES: usize = 4;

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
    fn half(self, bits: u16) -> f32 {
        half::f16::from_bits(bits).to_f32()
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: Self::Vector) {
        // SAFETY: the caller promises that these values are writable.
        unsafe { to.cast::<Self::Vector>().write_unaligned(vector) }
    }
}
