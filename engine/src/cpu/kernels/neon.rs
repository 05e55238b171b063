//! NEON, which every 64-bit Arm CPU has: four registers hold the partial sums of a dot product.

use std::arch::aarch64::*;
use std::arch::asm;

use super::SUMS;
use super::integers::DotBytes;
use super::simd::{Simd, Transpose};
use crate::formats::Encoding;
use crate::formats::unpacked::Decoder;

#[derive(Clone, Copy, Debug)]
pub(super) struct Neon;

impl Neon {
    /// Converts four f16 values to f32. It uses assembly because Rust has no stable intrinsic for that.
    #[inline(always)]
    fn widen_halves(self, halves: uint16x4_t) -> float32x4_t {
        let floats;
        // SAFETY: the instruction is part of NEON, and touches only these registers.
        unsafe {
            asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack, preserves_flags));
        }
        floats
    }
}

impl Decoder for Neon {
    #[inline(always)]
    fn half(self, bits: u16) -> f32 {
        // SAFETY: the target has NEON.
        unsafe { vgetq_lane_f32::<0>(self.splat_half(bits)) }
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], nibbles: [u8; 16]) -> [u8; 32] {
        let mut entries = [0; 32];
        // SAFETY: the target has NEON, and the arrays have room for each access.
        unsafe {
            let (table, nibbles) = (vld1q_u8(table.as_ptr().cast()), vld1q_u8(nibbles.as_ptr()));
            vst1q_u8(entries.as_mut_ptr(), vqtbl1q_u8(table, vandq_u8(nibbles, vdupq_n_u8(15))));
            vst1q_u8(entries[16..].as_mut_ptr(), vqtbl1q_u8(table, vshrq_n_u8::<4>(nibbles)));
        }
        entries
    }
}

impl Simd for Neon {
    const LANES: usize = 4;
    const MATMUL_TILE: (usize, usize) = (2, 3);
    const PRODUCTS_TILE: (usize, usize) = (6, 4);

    type Vector = float32x4_t;
    type Sums = [float32x4_t; 4];

    #[inline(always)]
    fn zero_sums(self) -> Self::Sums {
        [self.splat(0.0); 4]
    }

    #[inline(always)]
    fn splat(self, value: f32) -> float32x4_t {
        // SAFETY: the target has NEON.
        unsafe { vdupq_n_f32(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t {
        // SAFETY: the target has NEON.
        unsafe { vfmaq_f32(c, a, b) }
    }

    #[inline(always)]
    fn totals(self, sums: [Self::Sums; 4]) -> [f32; 4] {
        let mut totals = [0.0; 4];
        for (total, [a, b, c, d]) in totals.iter_mut().zip(sums) {
            // SAFETY: the target has NEON.
            *total = unsafe {
                let four = vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d));
                vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
            };
        }
        totals
    }

    #[inline(always)]
    unsafe fn widen(self, encoding: Encoding, from: *const u8) -> float32x4_t {
        // SAFETY: the caller promises the bytes that each arm reads, and loads of bytes need no alignment.
        unsafe {
            match encoding {
                Encoding::Bf16 => vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(from)))),
                Encoding::F16 => self.widen_halves(vreinterpret_u16_u8(vld1_u8(from))),
                Encoding::F32 => vreinterpretq_f32_u8(vld1q_u8(from)),
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_bytes(self, from: *const i8) -> float32x4_t {
        // SAFETY: the caller promises the four bytes.
        unsafe {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(from.cast::<u32>().read_unaligned()));
            vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes))))
        }
    }

    #[inline(always)]
    fn splat_half(self, bits: u16) -> float32x4_t {
        // SAFETY: the target has NEON.
        self.widen_halves(unsafe { vdup_n_u16(bits) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, vector: float32x4_t) {
        // SAFETY: the caller promises the room, and a store of bytes needs no alignment.
        unsafe { vst1q_u8(to.cast(), vreinterpretq_u8_f32(vector)) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }
}

impl Transpose for Neon {
    #[inline(always)]
    fn transpose(self, square: &mut [float32x4_t; SUMS]) {
        for _ in 0..2 {
            let [a, b, c, d, ..] = *square;
            // SAFETY: the target has NEON.
            square[..4]
                .copy_from_slice(&unsafe { [vzip1q_f32(a, c), vzip2q_f32(a, c), vzip1q_f32(b, d), vzip2q_f32(b, d)] });
        }
    }

    #[inline(always)]
    fn split_pairs(self, pairs: float32x4_t) -> [float32x4_t; 2] {
        // SAFETY: the target has NEON.
        unsafe {
            let bits = vreinterpretq_u32_f32(pairs);
            [
                vreinterpretq_f32_u32(vshlq_n_u32::<16>(bits)),
                vreinterpretq_f32_u32(vandq_u32(bits, vdupq_n_u32(0xffff_0000))),
            ]
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct NeonDot(());

impl NeonDot {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// This is assembly because Rust has no stable intrinsic for the instruction.
#[target_feature(enable = "dotprod")]
#[inline]
fn signed_dots(mut sums: float32x4_t, weights: float32x4_t, inputs: float32x4_t) -> float32x4_t {
    // SAFETY: the function has the feature, and the instruction touches only these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) weights, in(vreg) inputs, options(pure, nomem, nostack, preserves_flags));
    }
    sums
}

impl DotBytes<Neon> for NeonDot {
    #[inline(always)]
    fn add_dots<const SMALL: bool>(self, sums: float32x4_t, weights: float32x4_t, inputs: float32x4_t) -> float32x4_t {
        // SAFETY: `self` proves that the CPU has the instruction.
        unsafe { signed_dots(sums, weights, inputs) }
    }

    #[inline(always)]
    fn add_neighbours(self, low: float32x4_t, high: float32x4_t) -> float32x4_t {
        // SAFETY: the target has NEON.
        unsafe { vreinterpretq_f32_s32(vpaddq_s32(vreinterpretq_s32_f32(low), vreinterpretq_s32_f32(high))) }
    }

    #[inline(always)]
    fn evens(self, low: float32x4_t, high: float32x4_t) -> float32x4_t {
        // SAFETY: the target has NEON.
        unsafe { vuzp1q_f32(low, high) }
    }

    #[inline(always)]
    fn to_floats(self, integers: float32x4_t) -> float32x4_t {
        // SAFETY: the target has NEON.
        unsafe { vcvtq_f32_s32(vreinterpretq_s32_f32(integers)) }
    }
}
