//! Products of bf16 inputs and bf16 weights, for CPUs with a dot-product instruction.
//!
//! Two neighbouring values fill one 32-bit lane, so [`matmul`] serves unchanged: it sees rows of half the
//! width, and a `mul_add` that adds both products. The order of sums is fixed, but not that of other kernels.

use super::matmul::matmul;
use super::simd::Simd;
use crate::formats::unpacked::Decoder;
use crate::formats::{Encoding, WeightRows};

/// A bf16 dot-product instruction. Holding a value of such a type proves that the CPU has the instruction.
pub(super) trait DotPairs<S: Simd>: Copy {
    /// Adds to each lane of `sums` the two products of that lane's bf16 values.
    fn dot_pairs(self, a: S::Vector, b: S::Vector, sums: S::Vector) -> S::Vector;
}

/// Runs [`matmul`] on `inputs` that hold a pair of bf16 values in each f32. `weights` must be bf16 and of even width.
#[inline(always)]
pub(super) fn matmul_pairs<S: Simd>(
    simd: S,
    dot: impl DotPairs<S>,
    weights: WeightRows,
    inputs: &[&[f32]],
    outputs: &mut [&mut [f32]],
) {
    assert!(weights.encoding == Encoding::Bf16 && weights.width.is_multiple_of(2));
    matmul(
        Paired(simd, dot),
        WeightRows { encoding: Encoding::F32, width: weights.width / 2, ..weights },
        inputs,
        outputs,
    );
}

#[derive(Clone, Copy)]
struct Paired<S, D>(S, D);

impl<S: Simd, D: DotPairs<S>> Decoder for Paired<S, D> {}

impl<S: Simd, D: DotPairs<S>> Simd for Paired<S, D> {
    const LANES: usize = S::LANES;
    const MATMUL_TILE: (usize, usize) = S::MATMUL_TILE;
    const PRODUCTS_TILE: (usize, usize) = S::PRODUCTS_TILE;

    type Vector = S::Vector;
    type Sums = S::Sums;

    #[inline(always)]
    fn zero_sums(self) -> S::Sums {
        self.0.zero_sums()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> S::Vector {
        self.0.splat(value)
    }

    #[inline(always)]
    fn mul_add(self, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector {
        self.1.dot_pairs(a, b, c)
    }

    #[inline(always)]
    fn totals(self, sums: [S::Sums; 4]) -> [f32; 4] {
        self.0.totals(sums)
    }

    #[inline(always)]
    unsafe fn widen(self, encoding: Encoding, from: *const u8) -> S::Vector {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.widen(encoding, from) }
    }

    #[inline(always)]
    unsafe fn widen_bytes(self, from: *const i8) -> S::Vector {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.widen_bytes(from) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: S::Vector) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.store(to, vector) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }
}

/// Emulates the instruction as its manual defines it, so that the code around it is tested on any CPU.
#[cfg(test)]
#[derive(Clone, Copy)]
pub(super) struct Emulated;

#[cfg(test)]
impl DotPairs<super::portable::Portable> for Emulated {
    fn dot_pairs(self, a: [f32; 4], b: [f32; 4], sums: [f32; 4]) -> [f32; 4] {
        let [upper, lower] =
            [0, 16].map(|shift| move |pair: f32| f32::from_bits(pair.to_bits() << shift & 0xffff_0000));
        std::array::from_fn(|at| lower(a[at]).mul_add(lower(b[at]), upper(a[at]).mul_add(upper(b[at]), sums[at])))
    }
}
