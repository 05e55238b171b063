//! AVX-512: one register holds the partial sums of a dot product.

use std::arch::x86_64::*;

use super::pairs::DotPairs;
use super::simd::Simd;
use crate::formats::Encoding;

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        found.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const MATMUL_TILE: (usize, usize) = (4, 6);
    const PRODUCTS_TILE: (usize, usize) = (6, 4);

    type Vector = __m512;
    type Sums = [__m512; 1];

    #[inline(always)]
    fn zero_sums(self) -> Self::Sums {
        [self.splat(0.0)]
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn totals(self, [[a], [b], [c], [d]]: [Self::Sums; 4]) -> [f32; 4] {
        let mut totals = [0.0; 4];
        // SAFETY: `self` proves that the CPU has the instructions, and `totals` has room for the store.
        unsafe {
            // Each fold also merges two registers, until a quarter of one holds each product.
            let ab = _mm512_add_ps(_mm512_shuffle_f32x4::<0x44>(a, b), _mm512_shuffle_f32x4::<0xee>(a, b));
            let cd = _mm512_add_ps(_mm512_shuffle_f32x4::<0x44>(c, d), _mm512_shuffle_f32x4::<0xee>(c, d));
            let four = _mm512_add_ps(_mm512_shuffle_f32x4::<0x88>(ab, cd), _mm512_shuffle_f32x4::<0xdd>(ab, cd));
            let two = _mm512_add_ps(four, _mm512_permute_ps::<0xee>(four));
            let one = _mm512_add_ps(two, _mm512_movehdup_ps(two));
            // The permutation is done on integers, which Miri supports. The lanes are listed lowest first.
            let lanes = _mm512_setr_epi32(0, 4, 8, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
            let firsts = _mm512_castsi512_ps(_mm512_permutexvar_epi32(lanes, _mm512_castps_si512(one)));
            _mm_storeu_ps(totals.as_mut_ptr(), _mm512_castps512_ps128(firsts));
        }
        totals
    }

    #[inline(always)]
    unsafe fn widen(self, encoding: Encoding, from: *const u8) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instructions, and the caller promises the bytes that each arm
        // reads.
        unsafe {
            match encoding {
                Encoding::Bf16 => {
                    _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()))))
                }
                Encoding::F16 => _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
                Encoding::F32 => _mm512_loadu_ps(from.cast()),
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_bytes(self, from: *const i8) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instructions, and the caller promises the bytes.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    fn half(self, bits: u16) -> f32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(bits.into()))) }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: __m512) {
        // SAFETY: `self` proves that the CPU has the instruction, and the caller promises the room.
        unsafe { _mm512_storeu_ps(to, vector) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512Bf16(pub Avx512, ());

impl Avx512Bf16 {
    pub fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512bf16")).map(|simd| Self(simd, ()))
    }
}

impl DotPairs<Avx512> for Avx512Bf16 {
    #[inline(always)]
    fn dot_pairs(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instruction, and both vector types are any 512 bits.
        unsafe {
            _mm512_dpbf16_ps(
                sums,
                std::mem::transmute::<__m512, __m512bh>(a),
                std::mem::transmute::<__m512, __m512bh>(b),
            )
        }
    }
}
