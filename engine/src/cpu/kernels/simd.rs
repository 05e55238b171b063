//! What the generic kernels need from an instruction set.

use std::ops::IndexMut;

use super::SUMS;
use crate::formats::Encoding;
use crate::formats::unpacked::Decoder;

/// The bytes that one prefetch brings.
pub(super) const CACHE_LINE: usize = 64;

/// A value of such a type proves that the CPU has the instructions.
pub(super) trait Simd: Decoder {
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

    /// Computes `code * scale + offset` for the low or the high nibble of each byte. `scale` and `offset` are splats.
    ///
    /// # Safety
    /// `LANES` bytes must be readable at `from`.
    #[inline(always)]
    unsafe fn widen_nibbles(
        self,
        from: *const u8,
        is_high: bool,
        scale: Self::Vector,
        offset: Self::Vector,
    ) -> Self::Vector {
        let mut codes = [0; SUMS];
        // SAFETY: the caller promises the bytes, and `codes` has room for as many.
        unsafe {
            for (lane, code) in codes[..Self::LANES].iter_mut().enumerate() {
                *code = (*from.add(lane) >> (4 * u8::from(is_high)) & 15).cast_signed();
            }
            self.mul_add(self.widen_bytes(codes.as_ptr()), scale, offset)
        }
    }

    /// The compiler turns this and [`Self::mul`] into plain instructions.
    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.mul_add(a, self.splat(1.0), b)
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.mul_add(a, b, self.splat(-0.0))
    }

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

    /// Like [`Self::prefetch`], but for a line that is needed later, and so should come no nearer than the L2 cache.
    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        self.prefetch(address);
    }

    /// # Safety
    /// `LANES` values must be readable at `from`.
    #[inline(always)]
    unsafe fn load(self, from: *const f32) -> Self::Vector {
        // SAFETY: the caller's promise is the one that `widen` needs.
        unsafe { self.widen(Encoding::F32, from.cast()) }
    }
}

/// When and how the packed kernel is used.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    /// The most inputs in a tile.
    pub tile_inputs: usize,
    /// With fewer inputs, transposing the weights costs more than it saves.
    pub least_inputs: usize,
    /// Weights in bf16 are transposed two at a time, which may pay sooner.
    pub least_inputs_for_bf16: usize,
    /// The most inputs that are multiplied by quantised weights directly. With more, it pays to dequantise a panel once.
    pub most_quantised_inputs: usize,
}

#[inline(always)]
pub(super) fn packing<S: Transpose>(_: S) -> Option<Packing> {
    S::PACKING
}

/// The shuffles of the kernels that transpose their weights.
pub(super) trait Transpose: Simd {
    const PACKING: Option<Packing> = None;
    const PACKED_INPUTS: usize = if let Some(packing) = Self::PACKING { packing.tile_inputs } else { 0 };

    /// Transposes the first `LANES` vectors.
    fn transpose(self, square: &mut [Self::Vector; SUMS]);

    /// Widens the two bf16 values in each lane. The lower ones come first.
    fn split_pairs(self, pairs: Self::Vector) -> [Self::Vector; 2];
}
