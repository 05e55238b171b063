//! What the generic kernels need from an instruction set.

use std::ops::IndexMut;

use crate::formats::Encoding;

/// A value of such a type proves that the CPU has the instructions.
pub(super) trait Simd: Copy {
    /// The number of f32 values in a register.
    const LANES: usize;
    /// The numbers of weight rows and of inputs in a tile of `matmul`, chosen to fill the registers.
    const MATMUL_TILE: (usize, usize);
    /// The numbers of rows, and of vectors in each row, in a tile of `add_products`.
    const PRODUCTS_TILE: (usize, usize);

    type Vector: Copy;
    /// The vectors that hold the partial sums of one dot product.
    type Sums: Copy + IndexMut<usize, Output = Self::Vector>;

    fn zero_sums(self) -> Self::Sums;

    fn splat(self, value: f32) -> Self::Vector;

    /// Computes `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// Reduces the partial sums of four dot products, each in the order of [`super::total`].
    fn totals(self, sums: [Self::Sums; 4]) -> [f32; 4];

    /// # Safety
    /// `LANES` values in `encoding` must be readable at `from`, which need not be aligned.
    unsafe fn widen(self, encoding: Encoding, from: *const u8) -> Self::Vector;

    /// # Safety
    /// `LANES` values must be readable at `from`.
    unsafe fn widen_bytes(self, from: *const i8) -> Self::Vector;

    /// Converts the bits of an f16 to f32.
    fn half(self, bits: u16) -> f32;

    #[inline(always)]
    fn splat_half(self, bits: u16) -> Self::Vector {
        self.splat(self.half(bits))
    }

    /// # Safety
    /// `LANES` values must be writable at `to`, which need not be aligned.
    unsafe fn store(self, to: *mut f32, vector: Self::Vector);

    /// Asks the CPU to fetch a cache line. This is only a hint, so the address need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}

    /// # Safety
    /// `LANES` values must be readable at `from`.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::Vector {
        // SAFETY: the caller's promise is the one that `widen` needs.
        unsafe { self.widen(Encoding::F32, from.cast()) }
    }
}
