//! The one form that kernels see a quantised row in, whatever its format.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use half::f16;

/// The number of neighbouring weights that share a scale.
pub(crate) const GROUP: usize = 16;

/// The type of a format's unpacked codes. A weight is `code * scale + offset`, rounded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Codes {
    /// The codes are i8, and there are no offsets.
    Bytes,
    BytesWithOffsets,
    /// The codes are f16, and there are no offsets.
    Halves,
}

/// The steps of unpacking that a compiler does not turn into single instructions, so that a kernel brings its own.
pub(crate) trait Decoder: Copy {
    /// Converts the bits of an f16 to f32.
    #[inline(always)]
    fn half(self, bits: u16) -> f32 {
        f16::from_bits(bits).to_f32()
    }

    /// Multiplies the first eight `steps`, which are signed, by the first unit, and the others by the second.
    #[inline(always)]
    fn multiples(self, units: [f32; 2], steps: [u8; 16]) -> [f32; 16] {
        std::array::from_fn(|at| units[at / 8] * f32::from(steps[at].cast_signed()))
    }

    /// Returns the entry in `table` for each low nibble, and then for each high one.
    #[inline(always)]
    fn look_up(self, table: [i8; 16], nibbles: [u8; 16]) -> [u8; 32] {
        std::array::from_fn(|at| table[usize::from(nibbles[at % 16] >> (at / 16 * 4) & 15)].cast_unsigned())
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Scalar;

impl Decoder for Scalar {}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Values that start on a cache line, so that no vector straddles two.
#[derive(Default)]
pub(crate) struct Aligned<T>(Vec<CacheLine>, PhantomData<T>);

impl<T: Pod> Aligned<T> {
    fn resize(&mut self, count: usize) {
        self.0.resize((count * size_of::<T>()).div_ceil(size_of::<CacheLine>()), CacheLine::zeroed());
    }
}

impl<T: Pod> Deref for Aligned<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }
}

impl<T: Pod> DerefMut for Aligned<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

#[derive(Default)]
pub(crate) struct Unpacked {
    pub codes: Aligned<u8>,
    /// One scale for each group of weights.
    pub scales: Aligned<f32>,
    pub offsets: Aligned<f32>,
}

impl Unpacked {
    /// Makes room for a row of any format.
    pub fn resize(&mut self, width: usize) {
        self.codes.resize(width * size_of::<f16>());
        self.scales.resize(width / GROUP);
        self.offsets.resize(width / GROUP);
    }

    /// Dequantises the row to little-endian f32 in scalar code.
    pub fn widen(&self, codes: Codes, out: &mut [[u8; 4]]) {
        for (at, out) in out.iter_mut().enumerate() {
            let code = match codes {
                Codes::Halves => f16::from_le_bytes(self.codes.as_chunks().0[at]).to_f32(),
                Codes::Bytes | Codes::BytesWithOffsets => self.codes[at].cast_signed().into(),
            };
            let offset = if codes == Codes::BytesWithOffsets { self.offsets[at / GROUP] } else { -0.0 };
            *out = code.mul_add(self.scales[at / GROUP], offset).to_le_bytes();
        }
    }
}
