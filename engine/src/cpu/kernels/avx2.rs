//! AVX2 with FMA and F16C: two registers hold the partial sums of a dot product.

use std::arch::x86_64::*;

use super::simd::Simd;
use crate::formats::Encoding;

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

/// A byte shuffle that puts eight bf16 values in the upper halves of eight lanes, and zeros below.
const BF16_TO_F32: [u32; 8] = {
    let mut lanes = [0; 8];
    let mut lane = 0;
    while lane < 8 {
        lanes[lane] = u32::from_le_bytes([0x80, 0x80, 2 * lane as u8, 2 * lane as u8 + 1]);
        lane += 1;
    }
    lanes
};

impl Simd for Avx2 {
    const LANES: usize = 8;
    const MATMUL_TILE: (usize, usize) = (2, 3);
    const PRODUCTS_TILE: (usize, usize) = (6, 2);

    type Vector = __m256;
    type Sums = [__m256; 2];

    #[inline(always)]
    fn zero_sums(self) -> Self::Sums {
        [self.splat(0.0); 2]
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { _mm256_set1_ps(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { _mm256_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn totals(self, sums: [Self::Sums; 4]) -> [f32; 4] {
        let mut totals = [0.0; 4];
        for (total, [low, high]) in totals.iter_mut().zip(sums) {
            // SAFETY: `self` proves that the CPU has the instructions.
            *total = unsafe {
                let eight = _mm256_add_ps(low, high);
                let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
                let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
                _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
            };
        }
        totals
    }

    #[inline(always)]
    unsafe fn widen(self, encoding: Encoding, from: *const u8) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instructions, and the caller promises the bytes that each arm
        // reads.
        unsafe {
            match encoding {
                Encoding::Bf16 => {
                    let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
                    _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, _mm256_loadu_si256(BF16_TO_F32.as_ptr().cast())))
                }
                Encoding::F16 => _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
                Encoding::F32 => _mm256_loadu_ps(from.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_bytes(self, from: *const i8) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instructions, and the caller promises the bytes.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))) }
    }

    #[inline(always)]
    fn half(self, bits: u16) -> f32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(bits.into()))) }
    }

    #[inline(always)]
    fn splat_half(self, bits: u16) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm256_cvtph_ps(_mm_set1_epi16(bits.cast_signed())) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: __m256) {
        // SAFETY: `self` proves that the CPU has the instruction, and the caller promises the room.
        unsafe { _mm256_storeu_ps(to, vector) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}
