//! AVX2 with FMA and F16C: two registers hold the partial sums of a dot product.

use std::arch::x86_64::*;

use super::SUMS;
use super::integers::DotBytes;
use super::simd::{Packing, Simd, Transpose};
use crate::formats::Encoding;
use crate::formats::unpacked::Decoder;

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

impl Decoder for Avx2 {
    #[inline(always)]
    fn half(self, bits: u16) -> f32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(bits.into()))) }
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], nibbles: [u8; 16]) -> [u8; 32] {
        // SAFETY: `self` proves that the CPU has the instructions.
        bytemuck::cast(unsafe {
            let nibbles = bytemuck::cast(nibbles);
            let codes = _mm256_and_si256(_mm256_set_m128i(_mm_srli_epi16::<4>(nibbles), nibbles), _mm256_set1_epi8(15));
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytemuck::cast(table)), codes)
        })
    }
}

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
    unsafe fn widen_nibbles(self, from: *const u8, is_high: bool, scale: __m256, offset: __m256) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instructions, and the caller promises the bytes.
        unsafe {
            let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
            let codes =
                if is_high { _mm256_srli_epi32::<4>(bytes) } else { _mm256_and_si256(bytes, _mm256_set1_epi32(15)) };
            self.mul_add(_mm256_cvtepi32_ps(codes), scale, offset)
        }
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

    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

impl Transpose for Avx2 {
    const PACKING: Option<Packing> = Some(Packing {
        tile_inputs: 6,
        least_inputs: if cfg!(miri) { 7 } else { 24 },
        least_inputs_for_bf16: 7,
        most_quantised_inputs: 2,
    });

    #[inline(always)]
    fn transpose(self, square: &mut [__m256; SUMS]) {
        let mut other = *square;
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            // First each 4 x 4 block is transposed, and then the blocks are.
            for at in [0, 4] {
                let [a, b, c, d] = [square[at], square[at + 1], square[at + 2], square[at + 3]];
                let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
                let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
                other[at] = _mm256_shuffle_ps::<0x44>(low[0], low[1]);
                other[at + 1] = _mm256_shuffle_ps::<0xee>(low[0], low[1]);
                other[at + 2] = _mm256_shuffle_ps::<0x44>(high[0], high[1]);
                other[at + 3] = _mm256_shuffle_ps::<0xee>(high[0], high[1]);
            }
            for at in 0..4 {
                square[at] = _mm256_permute2f128_ps::<0x20>(other[at], other[at + 4]);
                square[at + 4] = _mm256_permute2f128_ps::<0x31>(other[at], other[at + 4]);
            }
        }
    }

    #[inline(always)]
    fn split_pairs(self, pairs: __m256) -> [__m256; 2] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let bits = _mm256_castps_si256(pairs);
            [
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits)),
                _mm256_castsi256_ps(_mm256_and_si256(bits, _mm256_set1_epi32(-1 << 16))),
            ]
        }
    }
}

/// `maddubs` takes unsigned weights and gives 16-bit sums. Small codes can go on in 16 bits. Others pass their signs to
/// the inputs, and are widened at once.
impl DotBytes<Avx2> for Avx2 {
    #[inline(always)]
    fn add_dots<const SMALL: bool>(self, sums: __m256, weights: __m256, inputs: __m256) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let (sums, weights, inputs) =
                (_mm256_castps_si256(sums), _mm256_castps_si256(weights), _mm256_castps_si256(inputs));
            _mm256_castsi256_ps(if SMALL {
                _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs))
            } else {
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
                _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            })
        }
    }

    #[inline(always)]
    fn finish<const SMALL: bool>(self, sums: __m256) -> __m256 {
        if !SMALL {
            return sums;
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm256_castsi256_ps(_mm256_madd_epi16(_mm256_castps_si256(sums), _mm256_set1_epi16(1))) }
    }

    #[inline(always)]
    fn add_neighbours(self, low: __m256, high: __m256) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let (even, odd) = (_mm256_shuffle_ps::<0x88>(low, high), _mm256_shuffle_ps::<0xdd>(low, high));
            let sums = _mm256_add_epi32(_mm256_castps_si256(even), _mm256_castps_si256(odd));
            _mm256_castsi256_ps(_mm256_permute4x64_epi64::<0xd8>(sums))
        }
    }

    #[inline(always)]
    fn evens(self, low: __m256, high: __m256) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            _mm256_castpd_ps(_mm256_permute4x64_pd::<0xd8>(_mm256_castps_pd(_mm256_shuffle_ps::<0x88>(low, high))))
        }
    }

    #[inline(always)]
    fn to_floats(self, integers: __m256) -> __m256 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm256_cvtepi32_ps(_mm256_castps_si256(integers)) }
    }
}
