//! AVX-512: one register holds the partial sums of a dot product.

use std::arch::x86_64::*;

use super::SUMS;
use super::avx2::Avx2;
use super::integers::DotBytes;
use super::pairs::DotPairs;
use super::simd::{Packing, Simd, Transpose};
use crate::formats::Encoding;
use crate::formats::unpacked::Decoder;

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512(pub Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        Avx2::detect().filter(|_| found).map(Self)
    }
}

impl Decoder for Avx512 {
    #[inline(always)]
    fn multiples(self, [first, second]: [f32; 2], steps: [u8; 16]) -> [f32; 16] {
        // SAFETY: `self` proves that the CPU has the instructions, and there is a step for each lane.
        unsafe {
            let units = _mm512_mask_blend_ps(0xff00, self.splat(first), self.splat(second));
            std::mem::transmute::<__m512, [f32; 16]>(self.mul(units, self.widen_bytes(steps.as_ptr().cast())))
        }
    }

    #[inline(always)]
    fn half(self, bits: u16) -> f32 {
        self.0.half(bits)
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], nibbles: [u8; 16]) -> [u8; 32] {
        self.0.look_up(table, nibbles)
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

    /// The sixteen values that a code can have fit in one register, so the codes only choose among them.
    #[inline(always)]
    unsafe fn widen_nibbles(self, from: *const u8, is_high: bool, scale: __m512, offset: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instructions, and the caller promises the bytes.
        unsafe {
            let all = _mm512_cvtepi32_ps(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
            let codes = if is_high { _mm512_srli_epi32::<4>(bytes) } else { bytes };
            _mm512_castsi512_ps(_mm512_permutexvar_epi32(codes, _mm512_castps_si512(self.mul_add(all, scale, offset))))
        }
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

    #[inline(always)]
    fn prefetch_far(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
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

/// Miri is too slow for many inputs, and must still reach the packed kernel.
const LEAST_PACKED: usize = if cfg!(miri) { 7 } else { 64 };

impl Transpose for Avx512 {
    const PACKING: Option<Packing> = Some(Packing {
        tile_inputs: 12,
        least_inputs: LEAST_PACKED,
        least_inputs_for_bf16: 64,
        most_quantised_inputs: LEAST_PACKED - 1,
    });

    #[inline(always)]
    fn transpose(self, square: &mut [__m512; SUMS]) {
        let mut other = *square;
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            // First each 4 x 4 block is transposed, and then the blocks are.
            for at in [0, 4, 8, 12] {
                let [a, b, c, d] = [square[at], square[at + 1], square[at + 2], square[at + 3]];
                let low = [_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d)];
                let high = [_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d)];
                other[at] = _mm512_shuffle_ps::<0x44>(low[0], low[1]);
                other[at + 1] = _mm512_shuffle_ps::<0xee>(low[0], low[1]);
                other[at + 2] = _mm512_shuffle_ps::<0x44>(high[0], high[1]);
                other[at + 3] = _mm512_shuffle_ps::<0xee>(high[0], high[1]);
            }
            for at in 0..4 {
                let [a, b, c, d] = [other[at], other[at + 4], other[at + 8], other[at + 12]];
                let even = [_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0x88>(c, d)];
                let odd = [_mm512_shuffle_f32x4::<0xdd>(a, b), _mm512_shuffle_f32x4::<0xdd>(c, d)];
                square[at] = _mm512_shuffle_f32x4::<0x88>(even[0], even[1]);
                square[at + 4] = _mm512_shuffle_f32x4::<0x88>(odd[0], odd[1]);
                square[at + 8] = _mm512_shuffle_f32x4::<0xdd>(even[0], even[1]);
                square[at + 12] = _mm512_shuffle_f32x4::<0xdd>(odd[0], odd[1]);
            }
        }
    }

    #[inline(always)]
    fn split_pairs(self, pairs: __m512) -> [__m512; 2] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let bits = _mm512_castps_si512(pairs);
            [
                _mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits)),
                _mm512_castsi512_ps(_mm512_and_si512(bits, _mm512_set1_epi32(-1 << 16))),
            ]
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512Vnni(pub Avx512, ());

impl Avx512Vnni {
    pub fn detect() -> Option<Self> {
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512vnni")).map(|simd| Self(simd, ()))
    }

    /// Returns every other lane of `low` and then of `high`, from lane `first` on.
    #[inline(always)]
    fn alternate(self, first: i32, low: __m512, high: __m512) -> __m512i {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let evens = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            let lanes = _mm512_add_epi32(evens, _mm512_set1_epi32(first));
            _mm512_permutex2var_epi32(_mm512_castps_si512(low), lanes, _mm512_castps_si512(high))
        }
    }
}

impl DotBytes<Avx512> for Avx512Vnni {
    const IS_BIASED: bool = true;

    #[inline(always)]
    fn add_dots<const SMALL: bool>(self, sums: __m512, weights: __m512, inputs: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let weights =
                _mm512_xor_si512(_mm512_castps_si512(weights), _mm512_set1_epi8(if SMALL { 0 } else { i8::MIN }));
            _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sums), weights, _mm512_castps_si512(inputs)))
        }
    }

    #[inline(always)]
    unsafe fn nibbles(self, _: Avx512, from: *const u8, index: usize) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instructions, and the caller promises the bytes.
        unsafe {
            let twice = _mm512_broadcast_i64x4(_mm256_loadu_si256(from.add(32 * index).cast()));
            let shifted = _mm512_srlv_epi64(twice, _mm512_setr_epi64(0, 0, 0, 0, 4, 4, 4, 4));
            _mm512_castsi512_ps(_mm512_and_si512(shifted, _mm512_set1_epi8(15)))
        }
    }

    #[inline(always)]
    fn add_neighbours(self, low: __m512, high: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_castsi512_ps(_mm512_add_epi32(self.alternate(0, low, high), self.alternate(1, low, high))) }
    }

    #[inline(always)]
    fn evens(self, low: __m512, high: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_castsi512_ps(self.alternate(0, low, high)) }
    }

    #[inline(always)]
    fn to_floats(self, integers: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(integers)) }
    }
}
